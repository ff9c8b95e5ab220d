"""`tt-ext check`: everything that can be known before a weight loads."""

import dataclasses
import io
import tempfile
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from tt_ext.checkpoint import output_dir
from tt_ext.commands.plan.hardware import hardware_for
from tt_ext.commands.plan.plan import make_plan
from tt_ext.config.loading import load_config
from tt_ext.data.prepare import prepare_data
from tt_ext.distributed.world import World, pick_device
from tt_ext.errors import UserError
from tt_ext.training.preflight.disk import check_disk
from tt_ext.training.setup import Pair
from tt_ext.utils.device import choose_dtypes, gpu_info, versions
from tt_ext.utils.files import to_json
from tt_ext.utils.logging import logger
from tt_ext.utils.versions import version_problems

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Result:
    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str


def run_checks(name: str, overrides: Sequence[str], ranks: int | None) -> Iterator[Result]:
    """One failure does not hide the next: only the checks that build on it are skipped."""
    checks = _Checks(name, overrides, ranks)
    steps: list[tuple[Callable[[], None], tuple[str, ...]]] = [
        (checks.versions, ()),
        (checks.config, ()),
        (checks.device, ("config",)),
        (checks.models, ("config",)),
        (checks.vocabulary, ("models",)),
        (checks.attention, ("device", "models")),
        (checks.memory, ("config",)),
        (checks.disk, ("models",)),
        (checks.data, ("vocabulary",)),
    ]
    passed = set()
    for check, needs in steps:
        if unmet := [need for need in needs if need not in passed]:
            yield Result(check.__name__, "skipped", f"It needs the check of the {unmet[0]}.")
            continue
        try:
            with redirect_stdout(io.StringIO()) as said:
                check()
        except UserError as error:
            yield Result(check.__name__, "failed", f"{said.getvalue()}{error}")
            continue
        passed.add(check.__name__)
        lines = said.getvalue().splitlines()
        has_warning = any(line.startswith("Warning: ") for line in lines)
        yield Result(check.__name__, "warning" if has_warning else "ok", "\n".join(lines))


class _Checks:
    """Each says what it finds, or raises."""

    def __init__(self, name: str, overrides: Sequence[str], ranks: int | None) -> None:
        self._name, self._overrides, self._ranks = name, overrides, ranks
        self._device = _CPU

    def versions(self) -> None:
        if problems := version_problems():
            raise UserError("\n".join(problems))
        found = versions(_CPU)
        logger.info(
            ", ".join(
                f"{name} {found[name]}"
                for name in ("torch", "torchtune", "torchao", "triton", "transformers")
            )
        )

    def config(self) -> None:
        self._config = load_config(self._name, self._overrides)
        logger.info("Every key is known, and of the right type.")

    def device(self) -> None:
        self._device = pick_device(self._config.device)
        gpu = gpu_info(self._device)
        logger.info(
            f"{gpu.name if gpu else 'CPU'}, computing in {choose_dtypes(self._config.dtype, gpu)[1]}."
        )

    def models(self) -> None:
        self._pair = Pair(self._config, gpu_info(self._device))
        for role, model in self._pair.models.items():
            logger.info(f"The {role} {model.weights.label} has {model.size:,} parameters.")
            model.check_files()

    def vocabulary(self) -> None:
        self._tokenizer = self._pair.checked_tokenizer()
        self._pair.objectives(self._device)
        logger.info(f"The teacher fits the student, over {self._pair.fit.real_tokens:,} tokens.")

    def attention(self) -> None:
        self._pair.choose_attention(World(self._device))

    def memory(self) -> None:
        try:
            plan = make_plan(
                self._config, hardware_for(self._config, ranks=self._ranks), look_for_spare=False
            )
        except UserError as error:
            logger.info(f"Warning: no estimate. {error}")
            return
        if not plan.fits:
            raise UserError(f"{plan.verdict}\n{plan.hint}")
        logger.info(plan.verdict)

    def disk(self) -> None:
        output_dir.check_is_free(
            Path(self._config.output_dir).expanduser(), self._config.resume_from_checkpoint
        )
        check_disk(self._pair)

    def data(self) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            data = prepare_data(self._config, self._tokenizer, Path(scratch) / "tokens", World(_CPU))
            self._pair.check_data(self._tokenizer, data.corpora)


def check(config: str, overrides: list[str], ranks: int | None, as_json: bool) -> None:
    results = []
    for result in run_checks(config, overrides, ranks):
        results.append(result)
        if not as_json:
            logger.info(
                f"{result.status:8}{result.name:12}{textwrap.indent(result.detail, ' ' * 20).lstrip()}"
            )
    go = all(result.status != "failed" for result in results)
    if as_json:
        print(to_json({"go": go, "checks": [dataclasses.asdict(result) for result in results]}, indent=2))
    else:
        logger.info("Go." if go else "No go: see what failed above.")
    if not go:
        raise SystemExit(1)
