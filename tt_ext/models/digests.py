"""Digests of a model's files, kept under `TT_EXT_CACHE` so that a file is read again only if it has changed."""

import itertools
import json
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from tt_ext.errors import UserError, first_line
from tt_ext.models.weights import Shape, Weights, read_tensor, shapes_in, without_wrappers
from tt_ext.runtime.console import progress
from tt_ext.runtime.files import cache_root

_CHUNK_VALUES = 2**24  # Stored digests depend on it.
_READERS = 4  # threads, so that a network file system's latency overlaps
_PROGRESS_DELAY = 2  # seconds. A small model needs no progress bar.

_in_memory: dict[str, dict[str, Any]] = {}  # by stamp, for a cache folder that cannot be written


class ChangedWhileRead(UserError):
    pass


def stamp_of(paths: Sequence[Path]) -> str:
    """Changes whenever one of the files does, at the cost of a few small reads.

    An edit can keep a file's size and put its mtime back, but not its ctime. The samples are for read-only
    images, whose files may all have one fixed time.
    """
    digest = xxhash.xxh3_128()
    for path in paths:
        try:
            stat = path.stat()
            digest.update(repr((path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
            with path.open("rb", buffering=0) as stream:
                for part in range(8):
                    stream.seek(stat.st_size * part // 8)
                    digest.update(stream.read(2**12))
        except OSError as error:
            raise UserError(f"Cannot read {path}: {first_line(error)}. Check the path.") from error
    return digest.hexdigest()


def cached(kind: str, paths: Sequence[Path], compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The result of `compute`, which reads `paths`. It runs once for as long as they stay as they are."""
    stamp = stamp_of(paths)
    entry = cache_root() / "digests" / f"{kind}-{stamp}.json"
    if str(entry) in _in_memory:
        return _in_memory[str(entry)]
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(entry.read_bytes())
        if stored["checksum"] == _digest_of_json(stored["value"]):
            return stored["value"]
    _wait_for_next_timestamp(paths)
    value = compute()
    if stamp_of(paths) != stamp:
        raise ChangedWhileRead(
            f"The model in {paths[0].parent} changed while it was read. Wait until it is written, and start again."
        )
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        # Jobs that share the folder may write the same entry at once, so each has a draft of its own.
        with tempfile.TemporaryDirectory(dir=entry.parent) as folder:
            draft = Path(folder) / entry.name
            draft.write_text(json.dumps({"value": value, "checksum": _digest_of_json(value)}))
            draft.replace(entry)
    except OSError:
        _in_memory[str(entry)] = value
    return value


def _wait_for_next_timestamp(paths: Sequence[Path]) -> None:
    """Two writes within one tick of the file system's clock get the same ctime, so a read must not fall between."""
    newest = max(path.stat().st_ctime_ns for path in paths)
    tick = 0.02 if newest % 10**9 else 2.0
    time.sleep(min(tick, max(0.0, newest / 1e9 + tick - time.time())))


def digest_of_files(paths: Sequence[Path], label: str) -> str:
    """Covers every value of every tensor. It does not depend on the files' names, format or sharding."""
    digests: dict[str, str] = {}
    sizes = [path.stat().st_size for path in paths]
    with progress(
        f"Hashing {label}", total=sum(sizes), unit="B", unit_scale=True, delay=_PROGRESS_DELAY
    ) as bar:
        # Each file has its own entry, so an interrupted start keeps what it has read.
        for path, end in zip(paths, itertools.accumulate(sizes), strict=True):
            digests |= cached("tensors", [path], partial(_digests_in, path, bar.update))
            bar.update(end - bar.n)
    return _combined(digests)


def digest_of_weights(weights: Weights) -> str:
    """As `digest_of_files`, for a checkpointer that does not name its files."""
    return _combined(_tensor_digests(weights.shapes, weights.read))


def _digests_in(path: Path, count_bytes: Callable[[int], object]) -> dict[str, str]:
    if path.suffix.lower() == ".gguf":
        digest = xxhash.xxh3_128()
        with path.open("rb") as stream:  # Not `hashlib.file_digest`, which shows no progress.
            while block := stream.read(2**24):
                digest.update(block)
                count_bytes(len(block))
        return {digest.hexdigest(): "GGUF"}
    shapes = shapes_in(path)

    def read(key: str, rows: slice) -> Tensor:
        values = read_tensor(path, key, shapes[key], rows)
        count_bytes(values.nbytes)
        return values

    return _tensor_digests(shapes, read)


def _tensor_digests(shapes: Mapping[str, Shape], read: Callable[[str, slice], Tensor]) -> dict[str, str]:
    def digest_of(name: str) -> str:
        shape = shapes[name]
        digest = xxhash.xxh3_128(str(shape).encode())
        rows = max(1, _CHUNK_VALUES // max(1, torch.Size(shape[1:]).numel()))
        for start in range(0, shape[0] if shape else 1, rows):
            values = _in_common_dtype(read(name, slice(start, start + rows)).detach().reshape(-1))
            digest.update(values.contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    with ThreadPoolExecutor(_READERS) as pool:
        return dict(zip(map(without_wrappers, shapes), pool.map(digest_of, shapes), strict=True))


def _in_common_dtype(values: Tensor) -> Tensor:
    """So that a copy in a wider dtype is the same model. bf16, the usual case, needs no conversion."""
    if values.dtype not in (torch.float16, torch.float32, torch.float64):
        return values
    for dtype in (torch.bfloat16, torch.float32):
        if dtype == values.dtype or torch.equal(values.to(dtype).to(values.dtype), values):
            return values.to(dtype)
    return values


def _combined(digests: Mapping[str, str]) -> str:
    """Leaves out what transformers drops when it saves a model again: RoPE's table, and the copy of a tied head."""
    others = {name: x for name, x in digests.items() if not name.endswith(("inv_freq", "lm_head.weight"))}
    heads = {
        name: x for name, x in digests.items() if name.endswith("lm_head.weight") and x not in others.values()
    }
    return _digest_of_json(others | heads)


def _digest_of_json(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def file_fingerprint(file: Path) -> str:
    """A hash of the size, the first 32 MiB, which hold a GGUF file's tokenizer, and 256 samples of the rest."""
    size = file.stat().st_size
    digest = xxhash.xxh3_128(str(size).encode())
    with file.open("rb") as stream:
        digest.update(stream.read(2**25))
        for part in range(256):
            stream.seek(size * part // 256)
            digest.update(stream.read(2**16))
    return digest.hexdigest()
