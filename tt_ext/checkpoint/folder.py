"""Finds checkpoints/step_N/, checks it for damage, and loads it. docs/checkpoints.md has the format."""

import io
import json
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint import FileSystemReader, Metadata
from torch.distributed.checkpoint.api import CheckpointException

from tt_ext.errors import UserError, first_line
from tt_ext.guard.policy import GuardStats
from tt_ext.runtime import files
from tt_ext.runtime.files import checksum
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World

# BytesStorageMetadata is left out: torch would unpickle such an entry without limits.
_ALLOWED = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(
                f"its index names {module}.{name}, which no checkpoint of ours holds"
            )
        return super().find_class(module, name)


class SafeReader(FileSystemReader):
    def read_metadata(self, *_args: Any, **_kwargs: Any) -> Metadata:
        with (Path(self.path) / ".metadata").open("rb") as file:
            return _Unpickler(file).load()


CHECKSUMS_FILE = "checksums.json"


def checksums_of(files: Iterable[Path]) -> dict[str, str]:
    return {file.name: checksum(file) for file in files}


def find_damage(folder: Path, rank: int, world_size: int) -> str | None:
    """What is wrong with this rank's share of the files, or None."""
    try:
        if (folder / CHECKSUMS_FILE).exists():
            return _check_files(folder, rank, world_size)
        if json.loads((folder / "state.json").read_bytes())["format_version"] != 1:
            return f"{CHECKSUMS_FILE} is missing"
        return _check_version_1(folder, rank, world_size)
    except Exception as error:  # Damaged JSON, pickles and archives raise almost any type.
        return first_line(error)


def _check_files(folder: Path, rank: int, world_size: int) -> str | None:
    stored = json.loads((folder / CHECKSUMS_FILE).read_bytes())
    for name in sorted({"state.json", ".metadata", *stored})[rank::world_size]:
        if checksum(folder / name) != stored.get(name):
            return f"the checksum of {name} is wrong"
    return None


def _check_version_1(folder: Path, rank: int, world_size: int) -> str | None:
    """Version 1 has no checksums.json, but torch stores each tensor as a zip archive with a CRC."""
    locations = list(SafeReader(folder).read_metadata().storage_data.values())
    for location in locations[rank::world_size]:
        with (folder / location.relative_path).open("rb") as file:
            file.seek(location.offset)
            archive = zipfile.ZipFile(io.BytesIO(file.read(location.length)))
        if archive.testzip() is not None:
            return f"a checksum in {location.relative_path} is wrong"
    return None


FORMAT_VERSION = 3
_OWN_FILES = re.compile(r"state\.json|checksums\.json|\.metadata|__\d+_\d+\.distcp")


class Checkpoints:
    """Methods that check or load are collectives. The others only read the disk."""

    def __init__(self, output_dir: Path, world: World) -> None:
        self.folder, self.world = output_dir / "checkpoints", world

    def steps(self) -> list[int]:
        """Oldest first. Half-written, damaged and diverged checkpoints have other names, and are not listed."""
        names = (re.fullmatch(r"step_(\d+)", path.name) for path in self.folder.glob("step_*"))
        return sorted(int(found[1]) for found in names if found)

    def path(self, step: int) -> Path:
        return self.folder / f"step_{step}"

    def state(self, step: int) -> dict[str, Any]:
        return files.read_versioned(self.path(step) / "state.json", FORMAT_VERSION)

    def trained_steps(self) -> list[int]:
        """Those that hold an update. One that was saved after a rollback to the initial weights does not."""
        found = []
        for step in self.steps():
            with suppress(UserError, LookupError, TypeError):
                if GuardStats.from_json(self.state(step)["guard"]["tally"]).updates:
                    found.append(step)
        return found

    def last_good_step(self) -> int | None:
        """The newest checkpoint that scored well when it was saved."""
        for step in reversed(self.steps()):
            with suppress(UserError, LookupError, TypeError):  # A damaged one is not good.
                state = self.state(step)
                # Format version 1 has no score, but says whether the steps before it were skipped.
                if state["is_good"] if state["format_version"] > 1 else not state["guard"]["tally"]["streak"]:
                    return step
        return None

    def damage(self, step: int) -> str | None:
        found = self.world.gather(find_damage(self.path(step), self.world.rank, self.world.size))
        return next(filter(None, found), None)

    def newest_intact(self) -> tuple[int | None, dict[int, str]]:
        """Its step, if there is one, and what is wrong with each newer checkpoint."""
        damaged: dict[int, str] = {}
        for step in reversed(self.world.on_main(self.steps)):
            if (cause := self.damage(step)) is None:
                return step, damaged
            damaged[step] = cause
        return None, damaged

    def set_aside(self, step: int, cause: str) -> None:
        """Renames a damaged checkpoint, so that it is neither loaded nor counted, and nothing is deleted."""
        source = self.path(step)
        target = self.world.on_main(lambda: files.unused_name(source.with_name(f"damaged_{source.name}")))
        logger.warning(
            f"the checkpoint {source} is damaged ({cause}), so it is passed over and renamed {target.name}."
        )
        if self.world.is_main:
            with files.writing(target, "Check the folder's permissions."):
                files.check_claim(source)
                source.rename(target)
        self.world.barrier()

    def load(
        self, step: int, trainable: dict[str, nn.Parameter], optimizer: torch.optim.Optimizer | None
    ) -> None:
        """Works on any number of ranks. The optimizer's state is loaded; its hyperparameters stay the config's."""
        folder, world = self.path(step), self.world
        if optimizer is not None:
            _init_optimizer_state(optimizer, trainable, self.state(step)["optimizer_slots"])
        tensors, _ = tensors_to_store(trainable, optimizer)
        try:
            reader = SafeReader(folder)
            reader.read_metadata()  # Inside `load`, torch 2.11 swallows what is wrong with it.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")
                dcp.load(
                    tensors, storage_reader=reader, process_group=world.cpu_group, no_dist=world.mesh is None
                )
        except (CheckpointException, OSError, EOFError, pickle.UnpicklingError) as error:
            raise UserError(
                f"Cannot load {folder}: {cause_of(error)}.\nDelete that folder to resume from the one before."
            ) from error


def remove_checkpoint(folder: Path) -> None:
    others = [path.name for path in folder.glob("*") if not _OWN_FILES.fullmatch(path.name)]
    if kept := files.remove(folder, others):
        logger.info(f"The checkpoint {folder} is no longer kept. What you had put there is now in {kept}.")


def _init_optimizer_state(
    optimizer: torch.optim.Optimizer, trainable: dict[str, nn.Parameter], slots: dict[str, Any]
) -> None:
    """Runs one step with zero gradients, so that the optimizer allocates the state to load into.

    The step may move the weights, but loading then overwrites them.
    """
    optimizer.state.clear()
    for name, parameter in trainable.items():
        parameter.grad = torch.zeros_like(parameter) if name in slots else None
    optimizer.step()
    optimizer.zero_grad()
    for name, plain_values in slots.items():
        optimizer.state[trainable[name]].update(plain_values)


def tensors_to_store(
    trainable: dict[str, nn.Parameter], optimizer: torch.optim.Optimizer | None
) -> tuple[dict[str, Tensor], dict[str, dict[str, Any]]]:
    """The tensors by stored name, and for each parameter that has optimizer state, the part that is no tensor."""
    tensors: dict[str, Tensor] = {
        f"model.{name}": parameter.detach() for name, parameter in trainable.items()
    }
    slots: dict[str, dict[str, Any]] = {}
    for name, parameter in trainable.items():
        if optimizer is not None and (state := optimizer.state.get(parameter)):
            tensors |= {f"optimizer.{name}.{key}": x for key, x in state.items() if isinstance(x, Tensor)}
            slots[name] = {key: x for key, x in state.items() if not isinstance(x, Tensor)}
    return tensors, slots


def cause_of(error: BaseException) -> str:
    if isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    # torch's writer reports a full disk as a wrong position, with the real error behind it.
    return first_line(error.__context__ if isinstance(error.__context__, OSError) else error)
