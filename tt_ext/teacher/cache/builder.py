"""Runs the teacher once over each document that the cache lacks.

Each shard is written atomically, so a killed build loses at most one shard per rank. Documents are added in new
shards, and a finished cache gets its new index last, so it stays usable whenever this process dies.
"""

import dataclasses
import filecmp
import itertools
import json
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from tt_ext.attention.tiles import dtype_name
from tt_ext.data.batch import Batch, in_batches
from tt_ext.data.corpus import Corpus
from tt_ext.data.samples import Document, Tokenizer
from tt_ext.errors import UserError
from tt_ext.losses.objective import HiddenStates, TopK
from tt_ext.models.identity import ModelIdentity
from tt_ext.models.interface import CausalLM, LoadOptions, forward
from tt_ext.runtime import files, sharding
from tt_ext.runtime.console import progress, size_in_words
from tt_ext.runtime.device import is_finite
from tt_ext.runtime.execution_mode import ExecutionMode, safe_mode
from tt_ext.runtime.logging import captured_logs, logger
from tt_ext.runtime.world import World
from tt_ext.teacher.cache.cached_teacher import CachedTeacher, describe_data, keys_of, refusal
from tt_ext.teacher.cache.storage import (
    FORMAT_VERSION,
    REBUILD,
    Damaged,
    Index,
    Shards,
    load_checked,
    read_record,
    save_checked,
)
from tt_ext.teacher.interface import TeacherBackend
from tt_ext.teacher.prefetch import prefetching
from tt_ext.teacher.served.served_teacher import ServedTeacher
from tt_ext.teacher.served.verification import servers_difference
from tt_ext.teacher.teacher import Teacher

_CONFIG_AND_TOKENIZER_FILES = (
    "config.json",
    "generation_config.json",
    "chat_template.json",
    "tekken.json",
    "tokenizer*",
    "vocab.json",
    "merges.txt",
    "*tokens*.json",
    "*.jinja",
    "*.tiktoken",
)
DEFAULT_BATCH_TOKENS = 2048  # for a tokenizer with no max_seq_len
_MIN_SHARDS = 64
_MAX_SHARD_TOKENS = 2**17


def check_is_cache_or_empty(folder: Path) -> None:
    """A cache's record is its first file. So in a folder without one, every visible file is the user's."""
    is_foreign = folder.is_dir() and read_record(folder) is None
    if is_foreign and (names := sorted(path.name for path in folder.iterdir() if path.name[0] != ".")):
        raise UserError(
            f"teacher_cache is {folder}, which holds other files, such as {names[0]}. "
            f"Choose a new or empty folder, as in teacher_cache={files.unused_name(folder / 'cache')}"
        )


def read_from_cache(
    teacher: Teacher,
    corpus: Corpus,
    tokenizer: Tokenizer,
    folder: Path,
    load: Callable[[], None],
    options: LoadOptions,
    mode: ExecutionMode,
) -> None:
    """Makes a live teacher a cached one, for `corpus` as it reads that. `load` is called if `folder` lacks anything."""
    live, world = teacher.backend, options.world
    live.config = config = dataclasses.replace(live.config, cache=str(folder), cache_top_k=None)
    world.on_main(lambda: folder.mkdir(parents=True, exist_ok=True))
    builder = CacheBuilder(live, corpus, teacher.vocab.num_real_tokens, world)
    with captured_logs():  # They speak of a cache that the user has asked for.
        is_needed = builder.plan(tokenizer)
    if is_needed:
        load()
        builder.build(mode, tokenizer.max_seq_len or DEFAULT_BATCH_TOKENS)
    builder.finish()
    with captured_logs():
        teacher.backend = CachedTeacher(config, builder.dtype, world)
        teacher.backend.load(options)


class CacheBuilder:
    """Every rank calls `plan`, then `build` if the teacher is needed, and then `finish`."""

    def __init__(self, teacher: TeacherBackend, corpus: Corpus, num_real_tokens: int, world: World) -> None:
        """`teacher` runs here or on a server. `corpus` has the documents as the teacher sees them."""
        self.corpus, self.world, self.teacher, config = corpus, world, teacher, teacher.config
        self.served, self.model = teacher if isinstance(teacher, ServedTeacher) else None, teacher.model
        source = self.served or self.model
        assert source is not None
        self.dtype = source.dtype
        self.folder = Path(str(config.cache)).expanduser()
        # Equal samples are stored once.
        self._by_key = dict(zip(keys_of(corpus).tolist(), itertools.count()))
        self.top_k: dict[str, Any] | None = None
        if config.cache_top_k:
            k = min(config.cache_top_k, num_real_tokens)
            self.top_k = {"k": k, "temperature": config.temperature, "width": num_real_tokens}

    def plan(self, tokenizer: Tokenizer) -> bool:
        """Starts the cache or checks the one that is there, and states its size. True if the teacher is needed."""
        world = self.world
        stored = world.on_main(self._read_record)
        known = ModelIdentity.from_json(stored["teacher"]) if stored else None
        identity = self.teacher.identity(world, known)
        assert identity is not None
        self._now = self._describe(identity, tokenizer)
        self.record = stored or self._now
        if known is not None:
            self._refuse(known.differences(identity, "teacher") + self._other_top_k())

        earlier = self._stored_shards() if stored else None
        intact = self._intact(earlier, earlier.numbers) if earlier else set()
        self.shards = Shards(self.folder, self.record, self._index(earlier, intact))
        self._has_new_index = earlier is None or not all(
            map(
                torch.equal,
                *([each.index[name] for name in self.shards.index] for each in (earlier, self.shards)),
            )
        )
        # A start that was killed may have written shards that the stored index does not have yet.
        intact |= self._intact(self.shards, [n for n in self.shards.numbers if n not in intact])
        self._missing = [n for n in self.shards.numbers if n not in intact]
        needs_teacher = bool(self._missing) or not (self.top_k or world.on_main(self._has_head))
        if needs_teacher:
            self._refuse(world.on_main(lambda: self._other_source(intact)))
        self._state_size()
        world.on_main(self._start)
        return needs_teacher

    def finish(self) -> None:
        def write() -> None:
            files.check_claim(self.folder)
            if self._has_new_index:
                save_checked(self.shards.index, self.folder / "index.safetensors")
            latest = {key: self._now[key] for key in ("profile", "data")}
            self._write_record(latest | {"complete": True, "bytes": self._size()})

        self.world.barrier()
        self.world.on_main(write)

    def build(self, mode: ExecutionMode, batch_tokens: int) -> None:
        """The teacher must be loaded. Under FSDP2 every rank must run every forward pass, so idle ranks run padding."""
        world = self.world
        if not self.top_k:
            self._save_head(mode)
        # A cache of an earlier release recorded less of its teacher. From here on it is held to this one.
        unknown = {key: self._now[key] for key in ("dtype", "servers") if key not in self.record}
        if self._now["teacher"]["digest"] and not self.record["teacher"].get("digest"):
            unknown["teacher"] = self._now["teacher"]
        world.on_main(lambda: self._write_record(unknown | {"format_version": FORMAT_VERSION}))
        local_shards = self._missing[world.rank :: world.size]
        work: Iterator[tuple[int, list[Document]]] = (
            (shard, batch)
            for shard in local_shards
            for batch in in_batches(self._documents(shard), batch_tokens)
        )
        if self.served is not None:
            work = (item for _, item in prefetching(self.served, work, lambda item: item[1]))
        done: list[list[Tensor]] = []
        with progress("Caching", total=len(local_shards), unit=" shards") as bar:
            while True:
                world.watchdog.progress("caching")
                shard, documents = next(work, (-1, []))
                if not world.sum_counts([len(documents)])[0]:
                    break
                done += self._values(Batch.of(documents, world.device), mode)
                if documents and len(done) == len(self.shards.samples_in(shard)):
                    self.shards.write(shard, done)
                    done = []
                    bar.update()

    def _save_head(self, mode: ExecutionMode) -> None:
        head = self.served.checkpoint.head if self.served else self._model.head(mode)
        tensors = {"weight": head.weight} | ({} if head.bias is None else {"bias": head.bias})
        gathered = {name: sharding.whole(tensor).cpu().contiguous() for name, tensor in tensors.items()}
        if self.served:
            gathered = {name: tensor.to(self.dtype) for name, tensor in gathered.items()}
        for name, value in {"scale": head.scale, "soft_cap": head.soft_cap}.items():
            if value is not None:
                gathered[name] = torch.tensor([value], dtype=torch.float64)
        self._refuse(self.world.on_main(lambda: self._store_head(gathered)))

    def _store_head(self, head: dict[str, Tensor]) -> list[str]:
        """Earlier releases identified a teacher by the start of each tensor. The stored head shows more of it."""
        file = self.folder / "head.safetensors"
        with suppress(Damaged):
            if len(self._missing) < len(self.shards.numbers) and not self.record["teacher"].get("digest"):
                stored = load_checked(file)["weight"]
                if not torch.equal(stored, head["weight"].to(stored.dtype)):
                    return ["the teacher: its head has other weights"]
        save_checked(head, file)
        return []

    @property
    def _model(self) -> CausalLM:
        assert self.model is not None
        return self.model

    def _read_record(self) -> dict[str, Any] | None:
        """None too if an earlier start stored no output, so that one that failed early binds no later one."""
        record = read_record(self.folder)
        return (
            record
            if record and (record["complete"] or any(self.folder.glob("shard_*.safetensors")))
            else None
        )

    def _write_record(self, changes: dict[str, Any]) -> None:
        self.record = self.record | changes
        with files.writing(self.folder / "cache.json", REBUILD):
            files.write_json(self.folder / "cache.json", self.record)
            files.sync(self.folder / "cache.json")

    def _describe(self, identity: ModelIdentity, tokenizer: Tokenizer) -> dict[str, Any]:
        """The record of a cache that begins with this start."""
        source = [identity.digest or identity.name, identity.adapter, identity.config, identity.quantize]
        salt = xxhash.xxh32_intdigest(
            json.dumps([source, str(self.dtype), self.top_k], sort_keys=True).encode()
        )
        return {
            "format_version": FORMAT_VERSION,
            "complete": False,
            "teacher": identity.to_json(),
            "dtype": dtype_name(self.dtype),
            "servers": self.teacher.server_fingerprints(),
            "salt": salt,
            "profile": self.teacher.profile.to_json(),
            "data": describe_data(tokenizer, [self.corpus]),
            "top_k": self.top_k,
            "bytes": 0,
        }

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            raise refusal(self.folder, differences)

    def _other_top_k(self) -> list[str]:
        was, now = (
            f"the top {each['k']} of {each['width']} tokens at temperature {each['temperature']}"
            if each
            else "exact"
            for each in (self.record["top_k"], self.top_k)
        )
        is_same = self.record["top_k"] == self.top_k
        return [] if is_same else [f"teacher_cache_top_k or kd_loss.temperature: it was {was}, and is {now}"]

    def _other_source(self, intact: set[int]) -> list[str]:
        """What would make the outputs that this start adds unlike those that are there."""
        record, now, found = self.record, self._now, []
        dtype = record.get("dtype")
        if (
            dtype is None and intact and not self.top_k
        ):  # Earlier releases show it only in their hidden states.
            dtype = dtype_name(self.shards.read(self.shards.samples_in(min(intact))[0])[0].dtype)
        if dtype not in (None, now["dtype"]):
            found.append(
                f"dtype: it began in {dtype}, and this is {now['dtype']}. To go on, add dtype={dtype}"
            )
        if "servers" in record and bool(record["servers"]) != bool(now["servers"]):
            began = "on a server, whose quantization may differ" if record["servers"] else "with no server"
            found.append(f"teacher_url: it began {began}")
        elif why := servers_difference(record.get("servers"), now["servers"]):
            found.append(f"the teacher's server runs another model or quantization than at first: {why}")
        return found

    def _has_head(self) -> bool:
        try:
            load_checked(self.folder / "head.safetensors")
        except Damaged:
            return False
        return True

    def _stored_shards(self) -> Shards | None:
        """Without its index, a cache is planned anew. Of the same data, that finds the same shards again."""
        with suppress(Damaged):
            return Shards(self.folder, self.record)
        return None

    def _intact(self, among: Shards, numbers: Sequence[int]) -> set[int]:
        with self.world.watchdog.paused():
            own = [n for n in numbers[self.world.rank :: self.world.size] if among.is_intact(n)]
        return set(itertools.chain(*self.world.gather(own)))

    def _index(self, earlier: Shards | None, intact: set[int]) -> Index:
        """The stored samples, without any that are lost and no longer in the data, and then the new ones.

        These are sorted by key, so that the index is the same for any order of the data and any number of ranks.
        """
        keys = np.array(sorted(self._by_key), dtype=np.int64)
        new_keys = keys if earlier is None else keys[earlier.find(keys) < 0]
        numbers = [self._by_key[key] for key in new_keys.tolist()]
        lengths = self.corpus.lengths[numbers]
        per_shard = min(_MAX_SHARD_TOKENS, max(4096, math.ceil(lengths.sum() / _MIN_SHARDS)))
        _, shard_of = np.unique((lengths.cumsum() - lengths) // per_shard, return_inverse=True)
        num_tokens = np.array([self.corpus[number].supervised.sum() for number in numbers], dtype=np.int64)
        index = {"keys": new_keys, "shards": shard_of, "rows": num_tokens}
        if earlier is not None:
            stays = np.isin(earlier.shard_of, list(intact)) | np.isin(earlier.keys, keys)
            index["shards"] = shard_of + earlier.numbers[-1] + 1
            index = {
                name: np.concatenate([earlier.index[name].numpy()[stays], x]) for name, x in index.items()
            }
        return {name: torch.from_numpy(column) for name, column in index.items()}

    def _size(self) -> int:
        num_tokens = int(self.shards.num_tokens.sum())
        if self.top_k:
            return num_tokens * (8 * self.top_k["k"] + 4)
        return (num_tokens + self.teacher.profile.vocab_size) * self.teacher.hidden_size * self.dtype.itemsize

    def _state_size(self) -> None:
        shards, size = self.shards, self._size()
        is_missing = np.isin(shards.shard_of, self._missing)
        logger.info(
            f"Teacher cache: {len(shards.keys):,} documents and {shards.num_tokens.sum():,} supervised tokens take "
            f"{size_in_words(size)} in {self.folder}. {(~is_missing).sum():,} documents are there already."
        )
        needed = size * shards.num_tokens[is_missing].sum() / shards.num_tokens.sum()
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise UserError(
                f"The teacher cache needs {size_in_words(needed)} more, but the disk has {size_in_words(free)} free. "
                "Choose another teacher_cache folder, or the small cache: teacher_cache_top_k=64."
            )

    def _start(self) -> None:
        if not self.record["complete"]:
            self._write_record({})
            save_checked(self.shards.index, self.folder / "index.safetensors")
        source, copies = self.teacher.profile.folder, self.folder / "teacher"
        patterns = _CONFIG_AND_TOKENIZER_FILES
        names = {file.name for pattern in patterns for file in source.glob(pattern) if file.is_file()}
        same, _, _ = filecmp.cmpfiles(source, copies, names, shallow=False)
        if set(same) != names | files.read_manifest(copies).keys():
            with files.atomic_folder(copies, REBUILD) as draft:
                files.copy_matching(source, patterns, draft)

    def _documents(self, shard: int) -> Iterator[Document]:
        for sample in self.shards.samples_in(shard):
            yield self.corpus[self._by_key[int(self.shards.keys[sample])]]

    @torch.no_grad()
    def _values(self, batch: Batch, mode: ExecutionMode) -> list[list[Tensor]]:
        """For each document, one tensor for each field."""
        output = self.served.output(batch, mode) if self.served else self._forward(batch, mode)
        assert isinstance(output, HiddenStates | TopK)
        if not (counts := [int(doc.supervised.sum()) for doc in batch.documents]):
            return []
        if isinstance(output, TopK):
            columns = [output.log_probs, output.ids]
        else:
            columns = self._top_k(output) if self.top_k else [output.hidden.to(self.dtype)]
        return [
            list(sample) for sample in zip(*(column.cpu().split(counts) for column in columns), strict=True)
        ]

    def _forward(self, batch: Batch, mode: ExecutionMode) -> HiddenStates:
        output = forward(self._model, batch, mode)
        if self.world.sum_counts([not is_finite(output.hidden)])[0]:
            output = forward(self._model, batch, safe_mode(mode))
        counts = [int(doc.supervised.sum()) for doc in batch.documents]
        for doc, hidden in zip(batch.documents, output.hidden.split(counts) if counts else (), strict=True):
            if not is_finite(hidden):
                raise UserError(
                    f"The teacher gives NaN or infinity on {doc.origin}. Remove that row, or build a new cache "
                    "with dtype=fp32."
                )
        return output

    def _top_k(self, output: HiddenStates) -> list[Tensor]:
        assert self.top_k is not None
        k, temperature, vocab_size = (self.top_k[name] for name in ("k", "temperature", "width"))
        starts = range(0, len(output.hidden), 256)
        chunks = [
            TopK.of(output.logits(slice(at, at + 256))[:, :vocab_size], k, temperature) for at in starts
        ]
        return [torch.cat([chunk.log_probs for chunk in chunks]), torch.cat([chunk.ids for chunk in chunks])]
