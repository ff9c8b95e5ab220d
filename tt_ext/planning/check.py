"""`tt-ext check`: everything that can be known before a weight loads."""

import io
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.planning.hardware import hardware_for
from tt_ext.planning.plan import make_plan
from tt_ext.runtime.compatibility import version_problems
from tt_ext.runtime.console import say
from tt_ext.runtime.machine import card_of, choose_dtypes, versions
from tt_ext.runtime.world import World, pick_device
from tt_ext.training import output_dir
from tt_ext.training.datasets import prepare_data
from tt_ext.training.disk import check_disk
from tt_ext.training.pair import Pair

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
        say(
            ", ".join(
                f"{name} {found[name]}"
                for name in ("torch", "torchtune", "torchao", "triton", "transformers")
            )
        )

    def config(self) -> None:
        self._config = load_config(self._name, self._overrides)
        say("Every key is known, and of the right type.")

    def device(self) -> None:
        self._device = pick_device(self._config.device)
        card = card_of(self._device)
        say(f"{card.name if card else 'CPU'}, computing in {choose_dtypes(self._config.dtype, card)[1]}.")

    def models(self) -> None:
        self._pair = Pair(self._config, card_of(self._device))
        for role, model in self._pair.models.items():
            say(f"The {role} {model.weights.label} has {model.size:,} parameters.")
            model.check_files()

    def vocabulary(self) -> None:
        self._tokenizer = self._pair.checked_tokenizer()
        self._pair.objectives(self._device)
        say(f"The teacher fits the student, over {self._pair.fit.real_tokens:,} tokens.")

    def attention(self) -> None:
        self._pair.choose_attention(World(self._device))

    def memory(self) -> None:
        try:
            plan = make_plan(
                self._config, hardware_for(self._config, ranks=self._ranks), look_for_spare=False
            )
        except UserError as error:
            say(f"Warning: no estimate. {error}")
            return
        if not plan.fits:
            raise UserError(f"{plan.verdict}\n{plan.way_out}")
        say(plan.verdict)

    def disk(self) -> None:
        output_dir.check_is_free(
            Path(self._config.output_dir).expanduser(), self._config.resume_from_checkpoint
        )
        check_disk(self._pair)

    def data(self) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            data = prepare_data(self._config, self._tokenizer, Path(scratch) / "tokens", World(_CPU))
            self._pair.check_data(self._tokenizer, data.corpora)
