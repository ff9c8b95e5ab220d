"""A teacher whose outputs come from a cache, so that none of its layers is loaded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from tt_ext.config.blocks import TeacherConfig
from tt_ext.data.batch import Batch
from tt_ext.data.chat.tokenizer import has_tokenizer
from tt_ext.data.corpus import Corpus
from tt_ext.data.samples import Document, Tokenizer
from tt_ext.errors import UserError
from tt_ext.losses.objective import HiddenStates, TeacherOutput, TopK
from tt_ext.models.identity import ModelIdentity, identify
from tt_ext.models.interface import LoadOptions
from tt_ext.runtime.execution_mode import ExecutionMode, computing_on
from tt_ext.runtime.hub import downloaded_folder
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World
from tt_ext.teacher.cache.storage import FORMAT_VERSION, REBUILD, Shards, key_of, load_checked, read_record
from tt_ext.teacher.interface import ModelProfile
from tt_ext.teacher.prefetch import Prefetcher, PrefetchingTeacher
from tt_ext.teacher.vocabulary import read_chat_template

_VERIFY_AT_START = 8e9  # bytes. In a larger cache each sample is checked as it is read.
_READERS = 4  # threads, so that a network file system's latency overlaps
_ADD = (
    "Run `tune run tt_ext/cache_teacher` with the same config: it adds what is missing, and keeps the rest."
)


def keys_of(corpus: Corpus) -> np.ndarray:
    return np.fromiter((key_of(corpus[n]) for n in range(len(corpus))), np.int64, len(corpus))


def refusal(folder: Path, differences: list[str]) -> UserError:
    return UserError(
        f"The teacher cache {folder} was made for another run. What differs:\n"
        + "".join(f"  {difference}\n" for difference in differences)
        + "Build a new one in another folder with `tune run tt_ext/cache_teacher`, or set teacher_cache=null."
    )


def describe_data(tokenizer: Tokenizer, corpora: Sequence[Corpus]) -> dict[str, Any]:
    """What a cache records of its data. It only serves to say why some documents are not in the cache."""

    def digest(text: str) -> str:
        return xxhash.xxh3_64_hexdigest(text.encode())

    template = getattr(tokenizer, "template", None)
    return {
        "tokenizer": digest(
            repr(tokenizer.encode("Is 12 + 345 = 357?  Yes,\nit's so: caf\u00e9 \u4f60\u597d"))
        ),
        "template": digest(
            template.text if template else type(getattr(tokenizer, "prompt_template", None)).__name__
        ),
        "max_seq_len": tokenizer.max_seq_len,
        "sources": sorted({part for corpus in corpora for store in corpus.stores for part in store.parts}),
    }


def _data_differences(record: dict[str, Any], now: dict[str, Any]) -> list[str]:
    stored, names = record["data"], {"tokenizer": "the tokenizer", "template": "the chat template"}
    found = [name for key, name in names.items() if stored[key] != now[key]]
    if stored["max_seq_len"] != now["max_seq_len"]:
        found.append(
            f"max_seq_len, which truncates long documents: it was {stored['max_seq_len']}, and is {now['max_seq_len']}"
        )
    if stored["sources"] != now["sources"]:
        found.append(f"the data set: it was {', '.join(stored['sources'][:3])}")
    found = found or [
        "the data set's rows or settings, the teacher's chat template, teacher_prompt or teacher_alignment"
    ]
    if record["format_version"] < FORMAT_VERSION:
        found.append("perhaps the tokens or labels of some rows, since an earlier release built the cache")
    return found


class CachedTeacher(PrefetchingTeacher):
    lookahead = 1

    def __init__(self, config: TeacherConfig, dtype: torch.dtype, world: World) -> None:
        self.config, self.folder, self.dtype = config, Path(str(config.cache)).expanduser(), dtype
        if (record := read_record(self.folder)) is None:
            raise UserError(
                f"teacher_cache is {self.folder}, which holds no cache. Build it first: "
                "`tune run tt_ext/cache_teacher` with the same config."
            )
        if not record["complete"]:
            raise UserError(f"The teacher cache {self.folder} is not finished. {REBUILD}")
        self.record = record
        self._identity = stored = ModelIdentity.from_json(record["teacher"])
        if differences := stored.differences(identify(config.model, world, known=stored), "teacher"):
            raise refusal(self.folder, differences)
        self.top_k: dict[str, Any] | None = record["top_k"]
        if self.top_k and (temperature := config.temperature) != self.top_k["temperature"]:
            own = self.top_k["temperature"]
            raise refusal(
                self.folder,
                [f"kd_loss.temperature: a top-k cache serves only its own, {own}, not {temperature}"],
            )
        self.profile = ModelProfile.from_json(
            record["teacher"]["name"], self._tokenizer_folder(), record["profile"]
        )
        self.top_k_vocab_size = self.top_k["width"] if self.top_k else None
        self.num_top_tokens = self.top_k["k"] if self.top_k else None
        self.shards = Shards(self.folder, record)

    def _tokenizer_folder(self) -> Path:
        """The cache's copy, unless the teacher is on this disk with another chat template: it would read that one."""
        copy, block = self.folder / "teacher", self.config.model.component
        folder = downloaded_folder(block["source"], block.get("revision")) if block.get("source") else None
        if folder is None or not ((folder / "config.json").is_file() and has_tokenizer(folder)):
            return copy
        return copy if read_chat_template(folder) in (None, read_chat_template(copy)) else folder

    def identity(self, world: World, known: ModelIdentity | None = None) -> ModelIdentity | None:
        return self._identity

    def check_data(self, tokenizer: Tokenizer, corpora: Sequence[Corpus]) -> None:
        answered = [corpus.answered() for corpus in corpora]
        missing = [np.flatnonzero(self.shards.find(keys_of(corpus)) < 0) for corpus in answered]
        if count := sum(map(len, missing)):
            first = next(corpus[at[0]] for corpus, at in zip(answered, missing, strict=True) if len(at))
            reasons = _data_differences(self.record, describe_data(tokenizer, corpora))
            raise UserError(
                f"The teacher cache {self.folder} lacks {count:,} of {sum(map(len, answered)):,} documents, "
                f"such as {first.origin}. What differs:\n"
                + "".join(f"  {reason}\n" for reason in reasons)
                + _ADD
            )

    def load(self, options: LoadOptions) -> None:
        world = options.world
        for shard in self.shards.numbers[world.rank :: world.size]:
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

    def why_only_top_k(self) -> str | None:
        if not self.top_k:
            return None
        return (
            f"a top-k cache cannot give the true KL. Add {self.config.key('cache')}=null to run the teacher"
        )

    def why_no_answers(self) -> str:
        return f"a cache cannot generate. Add {self.config.key('cache')}=null."

    def _read(self, doc: Document) -> list[Tensor]:
        (sample,) = self.shards.find(np.array([key_of(doc)], dtype=np.int64))
        if sample < 0:
            raise UserError(f"The teacher cache {self.folder} lacks {doc.origin or 'a document'}. {_ADD}")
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
