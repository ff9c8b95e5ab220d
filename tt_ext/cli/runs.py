"""The commands that look at a run, or at the machine for one."""

import dataclasses
import textwrap
from pathlib import Path

from tt_ext.attention.bench import bench_attention
from tt_ext.attention.ladder import Heads
from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.planning.check import run_checks
from tt_ext.planning.hardware import hardware_for
from tt_ext.planning.plan import make_plan
from tt_ext.report.page import write_report
from tt_ext.runtime.console import say
from tt_ext.runtime.files import to_json
from tt_ext.runtime.machine import card_of, choose_dtypes
from tt_ext.runtime.world import pick_device


def check(config: str, overrides: list[str], ranks: int | None, as_json: bool) -> None:
    results = []
    for result in run_checks(config, overrides, ranks):
        results.append(result)
        if not as_json:
            say(f"{result.status:8}{result.name:12}{textwrap.indent(result.detail, ' ' * 20).lstrip()}")
    go = all(result.status != "failed" for result in results)
    if as_json:
        print(to_json({"go": go, "checks": [dataclasses.asdict(result) for result in results]}, indent=2))
    else:
        say("Go." if go else "No go: see what failed above.")
    if not go:
        raise SystemExit(1)


def plan(config: str, overrides: list[str], gpu: str | None, ranks: int | None, as_json: bool) -> None:
    settings = load_config(config, overrides)
    found = make_plan(settings, hardware_for(settings, gpu, ranks))
    print(to_json(found.as_json(), indent=2) if as_json else found)


def report(folders: list[Path], output: Path | None) -> None:
    say(f"The report is in {write_report(folders, output)}")


def bench(
    subject: str, lengths: list[int], document: int, heads: list[int], dtype: str | None, repeats: int
) -> None:
    queries, keys, dim = heads
    if queries % keys:
        raise UserError(f"--heads: {queries} query heads cannot share {keys} key heads. Give a multiple.")
    device = pick_device(None)
    shape = Heads(queries, keys, dim, choose_dtypes(dtype, card_of(device))[1], backward=True)
    bench_attention(shape, device, lengths, document, repeats)
