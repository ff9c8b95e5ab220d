"""A teacher cache on disk. docs/teacher.md has the format."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from tt_ext.data.samples import Document
from tt_ext.errors import UserError, first_line
from tt_ext.teacher.interface import TeacherUnavailable
from tt_ext.utils import files

FORMAT_VERSION = 3
REBUILD = "Run `tune run tt_ext/cache_teacher` with the same config: it keeps what is intact."


class Damaged(TeacherUnavailable):
    def __init__(self, file: Path, cause: str) -> None:
        super().__init__(f"The teacher cache is damaged: {file}: {cause}.\n{REBUILD}")


def key_of(doc: Document) -> int:
    """A sample's key depends only on its tokens and labels."""
    return _signed(xxhash.xxh3_64(doc.tokens.astype("<i4").tobytes() + doc.supervised.tobytes()))


def checksum(tensors: Sequence[Tensor]) -> int:
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return _signed(digest)


def _signed(digest: Any) -> int:
    return int.from_bytes(digest.digest(), "big", signed=True)


def _save_atomically(tensors: dict[str, Tensor], file: Path) -> None:
    draft = files.draft_of(file)
    try:
        save_file(tensors, draft)
        files.sync(draft)
        draft.replace(file)
    except (OSError, SafetensorError) as error:
        draft.unlink(missing_ok=True)
        raise UserError(f"Cannot write {file}: {first_line(error)}. Free some space. {REBUILD}") from error


def save_checked(tensors: dict[str, Tensor], file: Path) -> None:
    _save_atomically(
        tensors | {"checksum": torch.tensor([checksum([tensors[n] for n in sorted(tensors)])])}, file
    )


def load_checked(file: Path) -> dict[str, Tensor]:
    try:
        tensors = load_file(file)
    except (OSError, SafetensorError) as error:
        raise Damaged(file, first_line(error)) from error
    stored = tensors.pop("checksum", torch.zeros(1))
    if stored.item() != checksum([tensors[name] for name in sorted(tensors)]):
        raise Damaged(file, "its checksum is wrong")
    return tensors


class Shards:
    """The index, and the shard files that it points into."""

    def __init__(self, folder: Path, fields: Sequence[str]) -> None:
        self.folder, self.fields = folder, fields
        index = {name: tensor.numpy() for name, tensor in load_checked(folder / "index.safetensors").items()}
        # One entry for each sample. "rows" is the stored name for its number of supervised tokens.
        self.keys, self.shard_of, self.num_tokens = index["keys"], index["shards"], index["rows"]
        self.count = int(self.shard_of[-1]) + 1
        self._first_sample_of = np.searchsorted(self.shard_of, np.arange(self.count + 1))
        self._starts = self.num_tokens.cumsum() - self.num_tokens
        self._by_key = np.argsort(self.keys)
        self._sorted_keys = self.keys[self._by_key]
        self._open = functools.lru_cache(maxsize=256)(self._open_file)

    def file(self, shard: int) -> Path:
        return self.folder / f"shard_{shard:06}.safetensors"

    def samples_in(self, shard: int) -> range:
        return range(self._first_sample_of[shard], self._first_sample_of[shard + 1])

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's sample number, or -1."""
        at = np.searchsorted(self._sorted_keys, keys).clip(max=len(self.keys) - 1)
        return np.where(self._sorted_keys[at] == keys, self._by_key[at], -1)

    def write(self, shard: int, samples: Sequence[Sequence[Tensor]]) -> None:
        """Each sample has one tensor for each field."""
        columns = {field: torch.cat([sample[n] for sample in samples]) for n, field in enumerate(self.fields)}
        keys = self.keys[self.samples_in(shard)].tolist()
        sums = [checksum(sample) ^ key for sample, key in zip(samples, keys, strict=True)]
        _save_atomically(columns | {"checksums": torch.tensor(sums)}, self.file(shard))

    def read(self, sample: int) -> list[Tensor]:
        shard = int(self.shard_of[sample])
        first = int(self._first_sample_of[shard])
        start = int(self._starts[sample] - self._starts[first])
        try:
            tensors = self._open(shard)
            values = [
                tensors.get_slice(field)[start : start + int(self.num_tokens[sample])]
                for field in self.fields
            ]
            stored = tensors.get_slice("checksums")[sample - first : sample - first + 1].item()
        except (OSError, SafetensorError, RuntimeError, IndexError) as error:
            raise Damaged(self.file(shard), first_line(error)) from error
        if stored != checksum(values) ^ int(self.keys[sample]):
            raise Damaged(self.file(shard), "a checksum is wrong")
        return values

    def verify(self, shard: int, every_sample: bool) -> None:
        samples = self.samples_in(shard)
        try:
            for sample in samples if every_sample else samples[-1:]:
                self.read(sample)
        finally:
            self._open.cache_clear()

    def _open_file(self, shard: int) -> Any:
        return safe_open(self.file(shard), "pt")
