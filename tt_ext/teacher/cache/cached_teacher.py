"""A teacher whose outputs come from a cache, so that none of its layers is loaded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tt_ext.config.schema import Config
from tt_ext.data.batch import Batch
from tt_ext.data.corpus import Corpus
from tt_ext.data.interface import Tokenizer
from tt_ext.data.samples import Document
from tt_ext.distributed.world import World
from tt_ext.errors import UserError
from tt_ext.losses.objective import HiddenStates, TeacherOutput, TopK
from tt_ext.models.identity import ModelIdentity
from tt_ext.models.interface import CausalLM, LoadOptions
from tt_ext.teacher.cache import identity as cache_identity
from tt_ext.teacher.cache.storage import FORMAT_VERSION, REBUILD, Shards, key_of, load_checked
from tt_ext.teacher.interface import ModelProfile
from tt_ext.teacher.prefetch import Prefetcher, PrefetchingTeacher
from tt_ext.utils.execution_mode import ExecutionMode, computing_on
from tt_ext.utils.files import read_versioned
from tt_ext.utils.logging import logger

_VERIFY_AT_START = 8e9  # bytes. In a larger cache each sample is checked as it is read.
_READERS = 4  # threads, so that a network file system's latency overlaps


def fields_of(top_k: dict[str, Any] | None) -> tuple[str, ...]:
    return ("log_probabilities", "ids") if top_k else ("hidden",)


def keys_of(corpus: Corpus) -> np.ndarray:
    return np.fromiter((key_of(corpus[n]) for n in range(len(corpus))), np.int64, len(corpus))


def refusal(folder: Path, differences: list[str]) -> UserError:
    return UserError(
        f"The teacher cache {folder} was made for another run. What differs:\n"
        + "".join(f"  {difference}\n" for difference in differences)
        + "Build a new one in another folder with `tune run tt_ext/cache_teacher`, or set teacher_cache=null."
    )


class CachedTeacher(PrefetchingTeacher):
    model: CausalLM | None = None
    lookahead = 1

    def __init__(self, config: Config, dtype: torch.dtype) -> None:
        self.folder, self.dtype = Path(str(config.teacher_cache)).expanduser(), dtype
        if not (self.folder / "cache.json").is_file():
            raise UserError(
                f"teacher_cache is {self.folder}, which holds no cache. Build it first: "
                "`tune run tt_ext/cache_teacher` with the same config."
            )
        self.record = record = read_versioned(self.folder / "cache.json", FORMAT_VERSION)
        if not record["complete"]:
            raise UserError(f"The teacher cache {self.folder} is not finished. {REBUILD}")
        if differences := cache_identity.teacher_differences(
            record["teacher"], cache_identity.teacher_identity(config)
        ):
            raise refusal(self.folder, differences)
        self.top_k: dict[str, Any] | None = record["top_k"]
        if (
            self.top_k
            and (temperature := config.kd_loss.get("temperature", 1.0)) != self.top_k["temperature"]
        ):
            stored = self.top_k["temperature"]
            raise refusal(
                self.folder,
                [f"kd_loss.temperature: a top-k cache serves only its own, {stored}, not {temperature}"],
            )
        self.profile = ModelProfile.from_json(
            record["teacher"]["name"], self.folder / "teacher", record["profile"]
        )
        self.top_k_vocab_size: int | None = self.top_k["width"] if self.top_k else None
        self.shards = Shards(self.folder, fields_of(self.top_k))

    def identity(self, world: World, known: ModelIdentity | None = None) -> ModelIdentity | None:
        return ModelIdentity.from_json(self.record["teacher"])

    def check_data(self, tokenizer: Tokenizer, corpora: Sequence[Corpus]) -> None:
        for corpus in (each.answered() for each in corpora):
            missing = np.flatnonzero(self.shards.find(keys_of(corpus)) < 0)
            if len(missing):
                now = cache_identity.data_identity(tokenizer, corpora)
                reasons = cache_identity.data_differences(self.record["data"], now)
                first = corpus[missing[0]].origin
                count = f"{len(missing):,} of {len(corpus):,} samples are not in it, such as {first}"
                raise refusal(self.folder, [*reasons, count])

    def load(self, options: LoadOptions) -> None:
        world = options.world
        for shard in range(world.rank, self.shards.count, world.size):
            self.shards.verify(shard, every_sample=self.record["bytes"] <= _VERIFY_AT_START)
        self._head: list[Tensor] = []
        self._scale_and_cap: dict[str, float] = {}  # Formats 1 and 2 have neither: their heads are linear.
        if not self.top_k:
            head = load_checked(self.folder / "head.safetensors")
            self._head = [
                head[name].to(world.device, self.dtype) for name in ("weight", "bias") if name in head
            ]
            self._scale_and_cap = {name: head[name].item() for name in ("scale", "soft_cap") if name in head}
        self.prefetcher = Prefetcher(self._read, _READERS, world)
        kind = f"top {self.top_k['k']} tokens" if self.top_k else "exact"
        logger.info(f"Teacher: from the cache {self.folder} ({kind}), so its layers are not loaded.")

    def output(self, batch: Batch, mode: ExecutionMode) -> TeacherOutput:
        columns = self.prefetcher.columns(batch.documents)
        if self.top_k and columns:
            log_probs, ids = columns
            return TopK(ids, log_probs, self.top_k["width"], self.top_k["temperature"])
        hidden = columns[0] if columns else torch.empty(0, device=batch.tokens.device)
        return with_head(hidden, self._head, mode, **self._scale_and_cap)

    def _read(self, doc: Document) -> list[Tensor]:
        (sample,) = self.shards.find(np.array([key_of(doc)], dtype=np.int64))
        if sample < 0:
            raise refusal(self.folder, [f"{doc.origin or 'a sample'} is not in it"])
        return self.shards.read(sample)


def with_head(
    hidden: Tensor, head: list[Tensor], mode: ExecutionMode, scale: float = 1.0, soft_cap: float | None = None
) -> HiddenStates:
    """`head` is a weight, and perhaps a bias. `Head` says what `scale` and `soft_cap` do."""

    def logits(hidden: Tensor) -> Tensor:
        with computing_on(mode, hidden.device):
            out = F.linear(hidden.to(head[0].dtype) if mode.precision == "stored" else hidden.float(), *head)
        # In the live teacher's order of operations, so that half precision rounds alike.
        if soft_cap is not None:
            return out.mul_(scale / soft_cap).tanh_().mul_(soft_cap)
        return out if scale == 1 else out.mul_(scale)

    return HiddenStates(hidden, logits)
