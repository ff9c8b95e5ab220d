"""A teacher cache on disk. docs/teacher.md has the format."""

import functools
from collections.abc import Sequence
from contextlib import suppress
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
from tt_ext.runtime import files
from tt_ext.teacher.interface import TeacherUnavailable

FORMAT_VERSION = 4
REBUILD = "Run `tune run tt_ext/cache_teacher` with the same config: it keeps what is intact."
_RECORD_KEYS = {"complete", "teacher", "profile", "data", "top_k", "bytes"}  # Every released format has them.

Index = dict[
    str, Tensor
]  # "keys", "shards" and "rows": one entry for each sample, in the order of the shards


class Damaged(TeacherUnavailable):
    def __init__(self, file: Path, cause: str) -> None:
        super().__init__(f"The teacher cache is damaged: {file}: {cause}.\n{REBUILD}")


def read_record(folder: Path) -> dict[str, Any] | None:
    """cache.json, or None if there is none."""
    if not (file := folder / "cache.json").is_file():
        return None
    record = files.read_versioned(file, FORMAT_VERSION)
    if not record.keys() >= _RECORD_KEYS:
        raise UserError(f"{file} is not the record of a teacher cache. Choose another teacher_cache folder.")
    return record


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
        files.check_claim(file)
        draft.unlink(missing_ok=True)
        draft.touch()
        mode = draft.stat().st_mode  # what the umask allows; safetensors makes its files private
        save_file(tensors, draft)
        with suppress(OSError):  # Some mounts have fixed modes.
            draft.chmod(mode)
        files.sync(draft)
        files.check_claim(file)
        draft.replace(file)
    except (OSError, SafetensorError) as error:
        files.check_claim(file)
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

    def __init__(self, folder: Path, record: dict[str, Any], index: Index | None = None) -> None:
        """`index` is the one to use in place of the stored one."""
        self.folder = folder
        self.fields = ("log_probabilities", "ids") if record["top_k"] else ("hidden",)
        # So that a shard of another teacher fails its checksums, as when a cache is replaced under a running job.
        self._salt: int = record.get("salt", 0)
        self.index = index or load_checked(folder / "index.safetensors")
        # "rows" is the stored name for a sample's number of supervised tokens.
        self.keys, self.shard_of, self.num_tokens = (
            self.index[x].numpy() for x in ("keys", "shards", "rows")
        )
        self.numbers: list[int] = np.unique(self.shard_of).tolist()
        self._first_sample_of = np.searchsorted(self.shard_of, np.arange(self.numbers[-1] + 2))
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
        sums = [checksum(sample) ^ key ^ self._salt for sample, key in zip(samples, keys, strict=True)]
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
        if stored != checksum(values) ^ int(self.keys[sample]) ^ self._salt:
            raise Damaged(self.file(shard), "a checksum is wrong")
        return values

    def verify(self, shard: int, every_sample: bool) -> None:
        samples = self.samples_in(shard)
        try:
            for sample in samples if every_sample else samples[-1:]:
                self.read(sample)
        finally:
            self._open.cache_clear()

    def is_intact(self, shard: int) -> bool:
        try:
            self.verify(shard, every_sample=True)
        except Damaged:
            return False
        return True

    def _open_file(self, shard: int) -> Any:
        return safe_open(self.file(shard), "pt")
