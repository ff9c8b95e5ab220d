"""Where a model's pretrained tensors come from. Nothing is downloaded or opened until it is asked for."""

import abc
import errno
import functools
import math
import os
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torchtune.training import FormattedCheckpointFiles

from tt_ext.config.components import instantiate
from tt_ext.config.schema import Component
from tt_ext.errors import UserError, first_line
from tt_ext.runtime.files import read_json
from tt_ext.runtime.hub import downloaded_folder, model_folder

Shape = tuple[int, ...]

MISMATCH_HINT = "The model's settings and its weights do not belong together: check both, or download again."
# What torch.compile, DDP, activation checkpointing and FSDP1 put into the names of the modules that they wrap.
_WRAPPERS = ("_orig_mod", "module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_fpw_module")


class Weights(abc.ABC):
    label: str  # the checkpoint's folder or hub id

    @property
    def name(self) -> str:
        """The model as the user named it. For a PEFT adapter, `label` is its base model."""
        return self.label

    @property
    def tokenizer_folder(self) -> Path:
        return self.folder

    @property
    @abc.abstractmethod
    def folder(self) -> Path:
        """Holds config.json and the tokenizer, if the checkpoint has them."""

    @property
    @abc.abstractmethod
    def shapes(self) -> Mapping[str, Shape]:
        """By stored name."""

    @property
    @abc.abstractmethod
    def files(self) -> list[Path]:
        """Those that hold the tensors. Empty if that cannot be known."""

    @abc.abstractmethod
    def read(self, stored_name: str, rows: slice = slice(None)) -> Tensor:
        """`rows` is a slice of dim 0."""

    def release(self) -> None:  # noqa: B027
        """Frees any memory that reading took."""

    @functools.cached_property
    def stored_dtype(self) -> torch.dtype:
        """That of the largest tensor. config.json may name none, or another."""
        largest = max(sorted(self.shapes), key=lambda name: math.prod(self.shapes[name]))
        return self.read(largest, slice(1)).dtype

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the first million values of each tensor, which releases up to 0.2 stored. See `ModelIdentity`."""
        digest = xxhash.xxh3_128()
        for name, shape in sorted(self.shapes.items()):
            rows = max(1, 2**20 // max(1, torch.Size(shape[1:]).numel()))
            digest.update(f"{name}{shape}".encode())
            digest.update(self.read(name, slice(rows)).float().contiguous().numpy().tobytes())
        return digest.hexdigest()


class _Location(NamedTuple):
    file: Path
    key: str  # the name in that file, which may have a wrapper's prefix
    shape: Shape


class HFWeights(Weights):
    """A Hugging Face folder, read a slice of a tensor at a time."""

    def __init__(self, source: str, revision: str | None = None) -> None:
        self.label, self.revision = source, revision

    @property
    def folder(self) -> Path:
        return model_folder(self.label, revision=self.revision)

    @property
    def is_downloaded(self) -> bool:
        if Path(self.label).expanduser().is_dir():
            return True
        folder = downloaded_folder(self.label, self.revision)
        return folder is not None and any(folder.glob("model*.safetensors"))

    @functools.cached_property
    def _locations(self) -> dict[str, _Location]:
        locations: dict[str, _Location] = {}
        for file in self.files:
            for key, shape in shapes_in(file).items():
                name = without_wrappers(key)
                if name in locations and locations[name].key != key:
                    raise UserError(
                        f"{self.label} holds both {locations[name].key} and {key}, which name the same "
                        "tensor. Save the model again, with one of them."
                    )
                locations[name] = _Location(file, key, shape)
        return locations

    @functools.cached_property
    def shapes(self) -> Mapping[str, Shape]:
        return {name: location.shape for name, location in self._locations.items()}

    def read(self, stored_name: str, rows: slice = slice(None)) -> Tensor:
        return read_tensor(*self._locations[stored_name], rows)

    @property
    def files(self) -> list[Path]:
        folder = model_folder(self.label, weights=True, revision=self.revision)
        for single in ("model.safetensors", "pytorch_model.bin"):
            if (folder / single).is_file():
                return [folder / single]
            if (index := folder / f"{single}.index.json").is_file():
                return [
                    folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))
                ]
        raise UserError(
            f"{self.label} holds no model.safetensors, pytorch_model.bin or index of shards. Download its weights."
        )


class CheckpointerWeights(Weights):
    """Those that one of torchtune's checkpointers reads, under torchtune's names."""

    def __init__(self, key: str, block: Component) -> None:
        self.key, self.block = key, block
        self.label = str(block.get("checkpoint_dir", key))

    @property
    def folder(self) -> Path:
        return Path(self.label)

    @property
    def files(self) -> list[Path]:
        names = self.block.get("checkpoint_files") or []
        if isinstance(names, dict):
            names = FormattedCheckpointFiles.from_dict(names).build_checkpoint_filenames()
        paths = [self.folder / name for name in names]
        return paths if all(path.is_file() for path in paths) else []

    @functools.cached_property
    def checkpointer(self) -> Any:
        if "checkpoint_dir" in self.block and not self.folder.is_dir():
            raise UserError(
                f"{self.key}.checkpoint_dir is {self.label}, which is not a folder. Run `tune download`."
            )
        return instantiate(self.key, self.block)

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        checkpointer = self.checkpointer
        try:
            return checkpointer.load_checkpoint()["model"]
        except UserError:
            raise
        except Exception as error:  # torchtune's converters raise bare Exceptions.
            raise UserError(
                f"{self.key} cannot load {self.label}: {first_line(error)}.\n"
                "Check its checkpoint_files and model_type."
            ) from error

    @functools.cached_property
    def shapes(self) -> Mapping[str, Shape]:
        return {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}

    def read(self, stored_name: str, rows: slice = slice(None)) -> Tensor:
        return self._tensors[stored_name][rows]

    def release(self) -> None:
        self.fingerprint, self.stored_dtype  # noqa: B018 (computed and cached before the tensors are freed)
        vars(self).pop("_tensors", None)


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def row_blocks(rows: int) -> list[slice]:
    """For work on a matrix as large as the embeddings, whose temporaries must stay small."""
    return [slice(start, start + 8192) for start in range(0, rows, 8192)]


def gguf_parts(file: Path) -> list[Path]:
    """All files of a GGUF model, given the first."""
    if (split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", file.name)) is None:
        return [file]
    return [file.with_name(f"{split[1]}-{n:05}-of-{split[2]}.gguf") for n in range(1, int(split[2]) + 1)]


def read_tensor(file: Path, key: str, shape: Shape, rows: slice) -> Tensor:
    if file.suffix != ".safetensors":
        return _load_bin(file)[key][rows] if shape else _load_bin(file)[key]
    start, stop, _ = rows.indices(shape[0] if shape else 1)
    if start >= stop:
        return torch.empty(0, *shape[1:], device="cpu")
    # Opened each time, so that pages that have been read do not stay mapped.
    with torch.device("cpu"), safe_open(file, "pt") as tensors:
        return tensors.get_slice(key)[start:stop] if shape else tensors.get_tensor(key)


def shapes_in(file: Path) -> dict[str, Shape]:
    if not file.is_file():
        raise UserError(f"{file} is missing, though the index lists it. Download it again.")
    try:
        if file.suffix != ".safetensors":
            return {name: tuple(tensor.shape) for name, tensor in _load_bin(file).items()}
        with safe_open(file, "pt") as tensors:
            return {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.keys()}  # noqa: SIM118
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{file} holds more than tensors, so it is unsafe to load. Use safetensors."
        ) from error
    except (SafetensorError, OSError, RuntimeError, EOFError) as error:
        if os.strerror(errno.ENOMEM) in str(error):  # torch reports it as a RuntimeError.
            raise UserError(
                f"{file} is too large to be mapped into this machine's memory. Save the model in shards, as "
                "save_pretrained(max_shard_size='5GB') does, or use a machine with more memory."
            ) from error
        raise UserError(f"{file} is truncated or damaged: {first_line(error)}. Download it again.") from error


def _load_bin(file: Path) -> Any:
    return _load_bin_of(file, file.stat().st_ctime_ns)


@functools.lru_cache(maxsize=1)
def _load_bin_of(file: Path, _ctime: int) -> Any:
    return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
