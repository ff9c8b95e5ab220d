"""The commands and their flags. Each command's code is imported only when it runs: importing torch is slow."""

import argparse
import math
import pkgutil
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tt_ext.cli.recipe_arguments import ArgumentParser
from tt_ext.config.counts import parse_count
from tt_ext.errors import UserError
from tt_ext.runtime.console import print_error, print_traceback
from tt_ext.runtime.versions import version_problems


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    namespace, rest = parser.parse_known_args(argv)
    arguments = vars(namespace)
    if "overrides" in arguments and not any(word.startswith("-") for word in rest):
        arguments["overrides"] += rest  # argparse misses overrides that come after a later flag.
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        pkgutil.resolve_name(f"tt_ext.{arguments.pop('run')}")(**arguments)
    except UserError as error:
        print_error(f"Error: {error}")
        raise SystemExit(error.exit_status) from None
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except Exception as error:
        sys.excepthook = print_traceback
        if isinstance(error, ImportError) and (problems := version_problems()):
            raise SystemExit(
                "Error: the installed libraries do not work together.\n" + "\n".join(problems)
            ) from None
        raise


def _positive_int(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def _positive_float(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"'{text}' is not a number above 0, such as 500 or 0.5")


def _count(text: str) -> int:
    count = parse_count(text) or 0
    if count < 1 or count != int(count):
        raise argparse.ArgumentTypeError(
            f"'{text}' is not a whole number above 0, such as 2000000, 2M or 2e6"
        )
    return int(count)


def _price(text: str) -> tuple[float, str]:
    """The amount, and the currency's sign or code if there is one."""
    currency = r"([$€£¥₹]|[A-Z]{3}|usd|eur|gbp)?"
    found = re.fullmatch(rf"{currency} ?(\d*)([.,]?)(\d+) ?{currency}(?: ?/ ?(?:h|hr|hour))?", text.strip())
    if found is None or (found[1] and found[5]):
        raise argparse.ArgumentTypeError(f"'{text}' is not a price. Give one such as 2.49 or '$2.49/hr'")
    before, whole, mark, rest, after = found.groups(default="")
    if mark and not whole and not before:
        raise argparse.ArgumentTypeError(
            f"'{text}' may be what the shell left of a price such as $2{text}. Leave out the $, or write 0{text}"
        )
    if mark == "," and len(rest) == 3 and int(whole or 0):
        raise argparse.ArgumentTypeError(
            f"'{text}' may mean {whole}{rest} or {whole}.{rest}. Write one of these"
        )
    amount = float(whole + ("." if mark else "") + rest)
    if not 0 < amount < math.inf:
        raise argparse.ArgumentTypeError(f"'{text}' is not a price above 0")
    return amount, (before or after).upper()


def _parser() -> argparse.ArgumentParser:
    parser = ArgumentParser(
        prog="tt-ext",
        description="Knowledge distillation for torchtune.",
        epilog="The recipes are tt_ext/compress, tt_ext/kd_distributed, tt_ext/prune, tt_ext/generate, "
        "tt_ext/cache_teacher and tt_ext/evaluate. Start one with `tune run RECIPE --config NAME`, and add --help to "
        "that to see its arguments.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser

    def add_overrides(subparser: argparse.ArgumentParser) -> None:
        subparser.add_argument("overrides", nargs="*", metavar="key=value")

    command("ls", "cli.commands:list_configs", "list the shipped configs")

    copy = command("cp", "cli.commands:copy_config", "copy a shipped config, to change it")
    copy.add_argument("name", metavar="NAME")
    copy.add_argument("file", metavar="FILE", type=Path)

    check = command("check", "cli.check:check", "check a run before it starts; exits with 0 if it can start")
    plan = command(
        "plan", "cli.plan:plan", "estimate a run's memory, hours and cost, with no GPU and no weights"
    )
    plan.add_argument("--gpu", help="such as h100, a100_40gb or rtx4090, or any GPU's memory, such as 96GB")
    plan.add_argument("--tflops", type=_positive_float, help="one GPU's dense peak, if the planner lacks it")
    plan.add_argument("--bandwidth", type=_positive_float, help="one GPU's memory bandwidth, in GB/s")
    plan.add_argument(
        "--tokens", type=_count, help="the data's size, such as 2B, if not all of it is on this disk"
    )
    plan.add_argument(
        "--document-length",
        type=_count,
        metavar="TOKENS",
        help="a document's mean length; no data is then read",
    )
    plan.add_argument(
        "--answer-length",
        type=_count,
        metavar="TOKENS",
        help="the mean length of the student's samples, and of the answers in data that is not read",
    )
    plan.add_argument(
        "--server-gpus",
        type=_positive_int,
        metavar="N",
        help="of the vLLM server at on_policy.url; default: 1",
    )
    prices = plan.add_mutually_exclusive_group()
    prices.add_argument("--price", type=_price, help="of ONE GPU for an hour, such as 2.49")
    prices.add_argument(
        "--total-price", type=_price, metavar="PRICE", help="of ALL the run's GPUs for an hour"
    )
    for subparser in (check, plan):
        subparser.add_argument(
            "--config", required=True, help="a YAML file, or a name from `tt-ext ls` or `tune ls`"
        )
        subparser.add_argument("--ranks", type=_positive_int, help="how many GPUs; default: sized_for.ranks")
        subparser.add_argument(
            "--recipe",
            choices=["kd_distributed", "compress"],
            help="default: compress if the config has prune or compress keys",
        )
        subparser.add_argument("--json", action="store_true", dest="as_json", help="print JSON, for scripts")
        add_overrides(subparser)

    replay = command("replay", "training.replay:replay", "run an incident again and find its cause")
    replay.add_argument("folder", metavar="INCIDENT_DIR", type=Path)
    replay.add_argument(
        "--trust-components",
        action="store_true",
        help="allow importing the components that the incident names",
    )
    add_overrides(replay)

    report = command("report", "cli.commands:report", "write report.html; several runs are overlaid")
    report.add_argument("folders", metavar="OUTPUT_DIR", type=Path, nargs="+")
    report.add_argument("--output", metavar="FILE", type=Path)

    export = command("export", "cli.commands:export", "write any checkpoint as a model folder or a GGUF file")
    export.add_argument("folder", metavar="OUTPUT_DIR", type=Path)
    export.add_argument(
        "--step", metavar="N|best|last", help="default: the step that the run exported, else last"
    )
    export.add_argument("--to", metavar="DIR|FILE.gguf", type=Path, required=True, dest="target")
    add_overrides(export)

    drill = command("drill", "cli.drill:drill", "inject each kind of fault, and check the guard's verdicts")
    drill.add_argument("--config", help="default: toy models")
    drill.add_argument("--ranks", type=_positive_int, default=1)
    drill.add_argument("--output-dir", type=Path, help="default: a temporary folder")
    drill.add_argument(
        "--as-rank", action="store_true", help=argparse.SUPPRESS
    )  # how it starts its own ranks
    add_overrides(drill)

    bench = command("bench", "attention.benchmark:bench", "time the attention back ends on this device")
    bench.add_argument("subject", choices=["attention"])
    bench.add_argument("--lengths", type=_positive_int, nargs="+", default=[2048, 8192])
    bench.add_argument(
        "--document", type=_positive_int, default=500, help="the typical document length, in tokens"
    )
    bench.add_argument(
        "--heads", type=_positive_int, nargs=3, default=[9, 3, 64], metavar=("QUERY", "KEY", "DIM")
    )
    bench.add_argument("--dtype", choices=["bf16", "fp16", "fp32"])
    bench.add_argument("--repeats", type=_positive_int, default=3)

    patch = command("patch", "stock.patch.fixes:patch", "commit tt_ext's fixes to a torchtune checkout")
    patch.add_argument("checkout", metavar="CHECKOUT", type=Path)
    patch.add_argument("--only", nargs="+", metavar="FIX", help="default: all")
    return parser
