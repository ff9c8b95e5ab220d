"""Runs the teacher once over all of the data.

Each shard is written atomically, so a killed build loses at most one shard per rank.
"""

import filecmp
import itertools
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tt_ext.config.schema import Config
from tt_ext.data.batch import Batch, in_batches
from tt_ext.data.corpus import Corpus
from tt_ext.data.interface import Tokenizer
from tt_ext.data.samples import Document
from tt_ext.distributed import shards
from tt_ext.distributed.world import World
from tt_ext.errors import UserError
from tt_ext.losses.objective import HiddenStates, TopK
from tt_ext.models.interface import CausalLM, forward
from tt_ext.teacher.cache import identity as cache_identity
from tt_ext.teacher.cache.cached_teacher import fields_of, keys_of, refusal
from tt_ext.teacher.cache.storage import (
    FORMAT_VERSION,
    REBUILD,
    Damaged,
    Shards,
    checksum,
    load_checked,
    save_checked,
)
from tt_ext.teacher.interface import Teacher
from tt_ext.teacher.prefetch import prefetching
from tt_ext.teacher.served.served_teacher import served_teacher_in
from tt_ext.utils import files
from tt_ext.utils.console import progress, size_in_words
from tt_ext.utils.execution_mode import ExecutionMode, safe_mode
from tt_ext.utils.logging import logger
from tt_ext.utils.tensors import is_finite

_CONFIG_AND_TOKENIZER_FILES = (
    "config.json",
    "tokenizer*",
    "vocab.json",
    "merges.txt",
    "*tokens*.json",
    "*.jinja",
    "*.tiktoken",
)
_MIN_SHARDS = 64
_MAX_SHARD_TOKENS = 2**17


class CacheBuilder:
    def __init__(
        self,
        config: Config,
        teacher: Teacher,
        corpus: Corpus,
        num_real_tokens: int,
        world: World,
    ) -> None:
        """`teacher` runs here or on a server. `corpus` has the documents as the teacher sees them."""
        self.config, self.corpus, self.world, self.profile = config, corpus, world, teacher.profile
        self.served, self.model = served_teacher_in(teacher), teacher.model
        source = self.served or self.model
        assert source is not None
        self.dtype = source.dtype
        self.folder = Path(str(config.teacher_cache)).expanduser()
        self.keys = keys_of(corpus)
        self._by_key = dict(zip(self.keys.tolist(), itertools.count()))  # Equal samples are stored once.
        self.top_k: dict[str, Any] | None = None
        if config.teacher_cache_top_k:
            k, temperature = (
                min(config.teacher_cache_top_k, num_real_tokens),
                config.kd_loss.get("temperature", 1.0),
            )
            self.top_k = {"k": k, "temperature": temperature, "width": num_real_tokens}

    def plan(self, tokenizer: Tokenizer) -> list[int]:
        """Starts the cache or checks the one that is there, and states its size. Returns the shards to make."""
        self.world.on_main(lambda: self._start(tokenizer))
        self.record = files.read_versioned(self.folder / "cache.json", FORMAT_VERSION)
        self.shards = Shards(self.folder, fields_of(self.top_k))
        local_shards = [
            n for n in range(self.world.rank, self.shards.count, self.world.size) if not self._is_intact(n)
        ]
        missing = sorted(itertools.chain(*self.world.gather(local_shards)))
        logger.info(
            f"Teacher cache: {len(self.shards.keys):,} samples and "
            f"{self.shards.num_tokens.sum():,} supervised tokens take "
            f"{size_in_words(self.record['bytes'])} in {self.folder}. "
            f"{self.shards.count - len(missing)} of {self.shards.count} shards are there already."
        )
        needed, free = (
            self.record["bytes"] * len(missing) / self.shards.count,
            shutil.disk_usage(self.folder).free,
        )
        if needed > free:
            raise UserError(
                f"The teacher cache needs {size_in_words(needed)} more, but the disk has {size_in_words(free)} free. "
                "Choose another teacher_cache folder, or the small cache: teacher_cache_top_k=64."
            )
        return missing

    def needs_teacher(self, missing: list[int]) -> bool:
        if missing or not self.record["complete"]:
            return True
        try:
            if not self.top_k:
                load_checked(self.folder / "head.safetensors")
        except Damaged:
            return True
        return False

    def build(self, missing: list[int], mode: ExecutionMode, batch_tokens: int) -> None:
        """The teacher must be loaded. Under FSDP2 every rank must run every forward pass, so idle ranks run padding."""
        world = self.world
        if not self.top_k:
            self._save_head(mode)
        local_shards = missing[world.rank :: world.size]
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
        world.on_main(lambda: files.write_json(self.folder / "cache.json", self.record | {"complete": True}))

    def _save_head(self, mode: ExecutionMode) -> None:
        head = self.served.checkpoint.head if self.served else self._model.head(mode)
        tensors = {"weight": head.weight} | ({} if head.bias is None else {"bias": head.bias})
        gathered = {name: shards.whole(tensor).cpu().contiguous() for name, tensor in tensors.items()}
        if self.served:
            gathered = {name: tensor.to(self.dtype) for name, tensor in gathered.items()}
        for name, value in {"scale": head.scale, "soft_cap": head.soft_cap}.items():
            if value is not None:
                gathered[name] = torch.tensor([value], dtype=torch.float64)
        if self.world.is_main:
            save_checked(gathered, self.folder / "head.safetensors")

    @property
    def _model(self) -> CausalLM:
        assert self.model is not None
        return self.model

    def _start(self, tokenizer: Tokenizer) -> None:
        if self.model is not None:
            self.model.weights.shapes  # noqa: B018 (downloads the weights, which the identity covers)
        teacher = cache_identity.teacher_identity(self.config)
        data = cache_identity.data_identity(tokenizer, [self.corpus])
        is_started = (self.folder / "cache.json").is_file()
        if is_started:
            self._check_same(files.read_versioned(self.folder / "cache.json", FORMAT_VERSION), teacher, data)
        elif {path.name for path in self.folder.glob("[!.]*")} - {"teacher", "index.safetensors"}:
            raise UserError(
                f"teacher_cache is {self.folder}, which holds other files. Choose an empty folder."
            )
        profile = self.profile
        names = [
            file.name
            for pattern in _CONFIG_AND_TOKENIZER_FILES
            for file in profile.folder.glob(pattern)
            if file.is_file()
        ]
        _, changed, absent = filecmp.cmpfiles(profile.folder, self.folder / "teacher", names, shallow=False)
        if changed or absent or not is_started:
            with files.atomic_folder(self.folder / "teacher", REBUILD) as draft:
                files.copy_matching(profile.folder, _CONFIG_AND_TOKENIZER_FILES, draft)
        index = self._index()
        save_checked(index, self.folder / "index.safetensors")
        if is_started:
            return  # The record stays as it is, so that a finished cache is usable whenever this process dies.
        record = {
            "format_version": FORMAT_VERSION,
            "complete": False,
            "teacher": teacher,
            "profile": profile.to_json(),
            "data": data | {"samples": self._samples_digest()},
            "top_k": self.top_k,
            "bytes": self._bytes(int(index["rows"].sum())),
        }
        files.write_json(self.folder / "cache.json", record)

    def _check_same(self, record: dict[str, Any], teacher: dict[str, Any], data: dict[str, Any]) -> None:
        differences = cache_identity.teacher_differences(record["teacher"], teacher)
        if record["data"]["samples"] != self._samples_digest():
            differences += cache_identity.data_differences(record["data"], data)
        if record["top_k"] != self.top_k:
            differences.append(f"teacher_cache_top_k or kd_loss.temperature: it has {record['top_k']}")
        if differences:
            raise refusal(self.folder, differences)

    def _samples_digest(self) -> int:
        return checksum([torch.tensor(sorted(self._by_key))])

    def _index(self) -> dict[str, Tensor]:
        """Sorted by key, so that it is the same for any order of the data and any number of ranks."""
        keys = sorted(self._by_key)
        numbers = [self._by_key[key] for key in keys]
        lengths = self.corpus.lengths[numbers]
        per_shard = min(_MAX_SHARD_TOKENS, max(4096, math.ceil(lengths.sum() / _MIN_SHARDS)))
        _, shard_of = np.unique((lengths.cumsum() - lengths) // per_shard, return_inverse=True)
        num_tokens = [int(self.corpus[number].supervised.sum()) for number in numbers]
        return {
            "keys": torch.tensor(keys),
            "shards": torch.from_numpy(shard_of),
            "rows": torch.tensor(num_tokens),
        }

    def _bytes(self, num_tokens: int) -> int:
        if self.top_k:
            return num_tokens * (8 * self.top_k["k"] + 4)
        hidden_size = (self.served.checkpoint if self.served else self._model.spec).hidden_size
        return (num_tokens + self.profile.vocab_size) * hidden_size * self.dtype.itemsize

    def _is_intact(self, shard: int) -> bool:
        try:
            self.shards.verify(shard, every_sample=True)
        except Damaged:
            return False
        return True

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
                    f"The teacher gives NaN or infinity on {doc.origin}. Remove that row, or use dtype=fp32."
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
