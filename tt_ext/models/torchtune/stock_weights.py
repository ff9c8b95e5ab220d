"""Weights that one of torchtune's checkpointers reads."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torchtune.training import FormattedCheckpointFiles

from tt_ext.config.components import instantiate
from tt_ext.config.schema import Component
from tt_ext.errors import UserError, first_line
from tt_ext.models.weights import Shape, Weights


class CheckpointerWeights(Weights):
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
        del self._tensors
