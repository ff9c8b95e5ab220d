"""The `dataset` component for data in the user's own files or on the hub."""

import codecs
import functools
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torchtune.datasets import PackedDataset

from tt_ext.data import formats, stock
from tt_ext.data.accounting import counted_corpus
from tt_ext.data.corpus import Corpus, Items
from tt_ext.data.readers import Reading
from tt_ext.data.samples import Chat, Document, Encoded, document
from tt_ext.data.sources import TRAINING_SPLITS, find_parts
from tt_ext.data.tokenising import Job, Overlong
from tt_ext.data.tokenizer import HFTokenizer
from tt_ext.errors import UserError


@dataclass(frozen=True)
class AutoDataset:
    """What to read and how. Nothing is read until our recipe runs its job, or a stock one asks for an item."""

    tokenizer: Any
    source: str
    packed: bool
    columns: dict[str, str] | None
    split: str | None
    name: str | None
    train_on_input: bool
    overlong: Overlong | None
    encoding: str | None
    skip_bad_rows: bool

    def job(self, default_splits: Sequence[str] = TRAINING_SPLITS) -> Job:
        reading = Reading(functools.partial(formats.is_header, columns=self.columns), self.encoding)
        parts = find_parts(self.source, self.name, [self.split] if self.split else default_splits, reading)
        tokenizer = stock.tokenizer_fingerprint(self.tokenizer)
        settings = tokenizer and repr((tokenizer, self.columns, self.train_on_input, self.encoding))
        return Job(
            parts, self._encode, settings, self.tokenizer.max_seq_len, self.overlong, self.skip_bad_rows
        )

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> dict[str, Any]:
        documents = self.items[range(len(self))[index]]
        if self.packed:
            return stock.as_pack(documents, self.tokenizer.max_seq_len, self.tokenizer.pad_id)
        return stock.as_sample(documents[0])

    @functools.cached_property
    def items(self) -> Items:
        with tempfile.TemporaryDirectory() as scratch:  # A mapped file outlives its name.
            corpus: Corpus = counted_corpus("Data", [self.job()], Path(scratch))
        return Items(corpus, self.tokenizer.max_seq_len if self.packed else None, mix=True)

    def _encode(self, value: Any) -> Encoded:
        sample = formats.parse(value, self.columns)
        if isinstance(sample, Document):
            return Encoded([sample])
        is_ours = isinstance(self.tokenizer, HFTokenizer)
        encoder = self.tokenizer if is_ours else stock.Encoder(self.tokenizer)
        if not isinstance(sample, Chat):
            return Encoded([encoder.encode_text(sample)])
        encoded: Any = encoder.encode_chat(sample) if sample.messages else document([], [])
        if isinstance(encoded, Document):
            spelled = is_ours and self.tokenizer.control_text.occurs_in(sample)
            warning = (
                "spell a control token inside a message. It is read as ordinary text, so it ends no turn."
            )
            encoded = Encoded([encoded], True, (warning,) if spelled else ())
        if self.train_on_input:
            documents = [document(doc.tokens, np.ones(len(doc.tokens))) for doc in encoded.documents]
            encoded = encoded._replace(documents=documents)
        return encoded


class _PackedAutoDataset(AutoDataset, PackedDataset):
    """In a list of data sets, torchtune tells a packed one by its class."""


def auto_dataset(
    tokenizer: Any,
    source: str,
    packed: bool = False,
    columns: dict[str, str] | None = None,
    split: str | None = None,
    name: str | None = None,
    train_on_input: bool = False,
    overlong: Overlong | None = None,
    encoding: str | None = None,
    skip_bad_rows: bool = False,
) -> AutoDataset:
    """Chats or text in any of the usual layouts. docs/data.md lists them.

    Args:
        tokenizer: passed by the recipe.
        source: a file, a folder of files, a `save_to_disk` folder or a hub id.
        packed: fill rows of `tokenizer.max_seq_len` tokens with whole documents.
        columns: which column holds what, where detection is not enough.
        split: of a source that has several; `train` unless set.
        name: the subset of a hub data set.
        train_on_input: supervise every token of a chat, not only the answers.
        overlong: for a row over `max_seq_len`. Unless set, chats are truncated and text is split.
        encoding: of a text file that is neither Unicode nor Windows-1252.
        skip_bad_rows: count and leave out the rows that cannot be read, where one would stop the run.
    """
    check_packing(tokenizer, packed)
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError as error:
        raise UserError(
            f"dataset.encoding is '{encoding}', which is unknown. Use a name like cp1251."
        ) from error
    named = formats.explicit_columns(columns) if columns else None
    return (_PackedAutoDataset if packed else AutoDataset)(
        tokenizer, source, packed, named, split, name, train_on_input, overlong, encoding, skip_bad_rows
    )


def check_packing(tokenizer: Any, packed: bool) -> None:
    if packed and tokenizer.max_seq_len is None:
        raise UserError("Packing needs tokenizer.max_seq_len. Set it, or set dataset.packed=False.")
