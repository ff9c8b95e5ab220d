"""checkpoints/step_N/: trained weights, optimizer state and state.json. docs/checkpoints.md has the format."""

import pickle
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException

from tt_ext.checkpoint.safe_reader import SafeReader
from tt_ext.errors import UserError, first_line
from tt_ext.runtime import files
from tt_ext.runtime.world import World

FORMAT_VERSION = 1


class Checkpoints:
    def __init__(self, output_dir: Path, world: World, keep: int | None) -> None:
        self.folder, self.world, self.keep = output_dir / "checkpoints", world, keep

    def steps(self) -> list[int]:
        """Of the whole checkpoints, oldest first. A draft has another name."""
        names = (re.fullmatch(r"step_(\d+)", path.name) for path in self.folder.glob("step_*"))
        return sorted(int(found[1]) for found in names if found)

    def path(self, step: int) -> Path:
        return self.folder / f"step_{step}"

    def state(self, step: int) -> dict[str, Any]:
        return files.read_versioned(self.path(step) / "state.json", FORMAT_VERSION)

    def save(
        self,
        step: int,
        state: dict[str, Any],
        trained: dict[str, nn.Parameter],
        optimizer: torch.optim.Optimizer,
    ) -> None:
        target = self.path(step)
        tensors, slots = _gather_state(trained, optimizer)
        way_out = "Earlier checkpoints are whole. Free some space, then add resume_from_checkpoint=True."
        with files.writing(target, way_out), _quiet():
            self.world.on_first(lambda: self._start(target))
            try:
                writer = dcp.FileSystemWriter(files.draft_of(target))
                dcp.save(tensors, storage_writer=writer, **self._group())
            except CheckpointException as error:
                raise OSError(_cause(error)) from error
            record = {"format_version": FORMAT_VERSION, "step": step, **state, "optimizer_slots": slots}
            self.world.on_first(lambda: self._finish(target, record))

    def load(
        self, step: int, trained: dict[str, nn.Parameter], optimizer: torch.optim.Optimizer | None
    ) -> None:
        """Onto any number of ranks. The optimizer keeps the config's settings, and gets only its state."""
        folder, slots = self.path(step), self.state(step)["optimizer_slots"]
        if optimizer is not None:
            _make_state(optimizer, trained, slots)
        tensors, _ = _gather_state(trained, optimizer)
        try:
            reader = SafeReader(folder)
            reader.read_metadata()  # Inside `load`, torch 2.11 swallows what is wrong with it.
            with _quiet():
                dcp.load(tensors, storage_reader=reader, **self._group())
        except (CheckpointException, OSError, EOFError, pickle.UnpicklingError) as error:
            raise UserError(
                f"Cannot load {folder}: {_cause(error)}.\nDelete that folder to resume from the one before."
            ) from error

    def _group(self) -> dict[str, Any]:
        return {"process_group": self.world.hosts, "no_dist": self.world.mesh is None}

    def _start(self, target: Path) -> None:
        for leftover in self.folder.glob(".step_*"):
            shutil.rmtree(leftover, ignore_errors=True)
        files.start_draft(target)

    def _finish(self, target: Path, record: dict[str, Any]) -> None:
        files.write_json(files.draft_of(target) / "state.json", record)
        files.publish(target)
        for step in self.steps()[: -self.keep] if self.keep else ():
            files.remove(self.path(step))


def _make_state(
    optimizer: torch.optim.Optimizer, trained: dict[str, nn.Parameter], slots: dict[str, Any]
) -> None:
    """One idle step makes state of the optimizer's own kind to load into. The weights are loaded over too."""
    optimizer.state.clear()
    for name, parameter in trained.items():
        parameter.grad = torch.zeros_like(parameter) if name in slots else None
    optimizer.step()
    optimizer.zero_grad()
    for name, plain_values in slots.items():
        optimizer.state[trained[name]].update(plain_values)


def _gather_state(
    trained: dict[str, nn.Parameter], optimizer: torch.optim.Optimizer | None
) -> tuple[dict[str, Tensor], dict[str, dict[str, Any]]]:
    """The tensors to store, and for each parameter that has optimizer state, the part that is no tensor."""
    tensors: dict[str, Tensor] = {f"model.{name}": parameter.detach() for name, parameter in trained.items()}
    slots: dict[str, dict[str, Any]] = {}
    for name, parameter in trained.items():
        if optimizer is not None and (state := optimizer.state.get(parameter)):
            tensors |= {f"optimizer.{name}.{key}": x for key, x in state.items() if isinstance(x, Tensor)}
            slots[name] = {key: x for key, x in state.items() if not isinstance(x, Tensor)}
    return tensors, slots


def _cause(error: BaseException) -> str:
    if isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    # torch's writer reports a full disk as a wrong position, with the real error behind it.
    return first_line(error.__context__ if isinstance(error.__context__, OSError) else error)


@contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")
        yield
