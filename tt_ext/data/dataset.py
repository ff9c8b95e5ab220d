"""The `dataset` component for data in the user's own files or on the hub."""

import codecs
import dataclasses
import functools
import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torchtune.datasets import PackedDataset as StockPackedDataset

from tt_ext.data import stock
from tt_ext.data.accounting import counted_corpus
from tt_ext.data.chat import layouts as formats
from tt_ext.data.chat.messages import EMPTY_ANSWER, Findings
from tt_ext.data.chat.text_rows import TextEncoder, foreign_marker_warnings
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.corpus import Corpus, PackedDataset
from tt_ext.data.io.readers import Reading
from tt_ext.data.io.sources import TRAINING_SPLITS, find_parts
from tt_ext.data.labels_v1 import jobs as jobs_v1
from tt_ext.data.labels_v1 import layouts as layouts_v1
from tt_ext.data.labels_v1.tokenizer import Tokenizer as TokenizerV1
from tt_ext.data.samples import LABELS_VERSION, LONGEST_CHAT, BadRow, Chat, Document, Encoded, document
from tt_ext.data.tokenising import Job, Overlong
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
    labels_version: int = LABELS_VERSION

    def job(self, default_splits: Sequence[str] = TRAINING_SPLITS) -> Job:
        splits = (self.split,) if self.split else tuple(default_splits)
        encode: Callable[[Any], Encoded]
        if self.labels_version == 1:
            is_header, tokenizer = layouts_v1.is_header, jobs_v1.fingerprint(self.tokenizer)
            encode = functools.partial(jobs_v1.encode_row, self.tokenizer, self.columns, self.train_on_input)
        else:
            is_header, tokenizer = formats.is_header, stock.tokenizer_fingerprint(self.tokenizer)
            encode = self._encode
        reading = Reading(
            functools.partial(is_header, columns=self.columns), self.encoding, splits, self.labels_version
        )
        parts, left_out = find_parts(self.source, self.name, reading)
        options = (self.columns, self.train_on_input, self.encoding, splits, self.labels_version)
        settings = tokenizer and repr((tokenizer, *options))
        return Job(
            parts, encode, settings, self.tokenizer.max_seq_len, self.overlong, self.skip_bad_rows, left_out
        )

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> dict[str, Any]:
        documents = self.items[range(len(self))[index]]
        if self.packed:
            return stock.as_pack(documents, self.tokenizer.max_seq_len, self.tokenizer.pad_id)
        return stock.as_sample(documents[0])

    @functools.cached_property
    def items(self) -> PackedDataset:
        with tempfile.TemporaryDirectory() as scratch:  # A mapped file outlives its name.
            corpus: Corpus = counted_corpus("Data", [self.job()], Path(scratch))
        capacity = self.tokenizer.max_seq_len if self.packed else None
        return PackedDataset(corpus, capacity, mix=True, keep_rows_together=self.labels_version > 1)

    @functools.cached_property
    def _text_encoder(self) -> TextEncoder | None:
        """None for one of torchtune's tokenizers, which has no chat template to recognise."""
        return TextEncoder(self.tokenizer) if isinstance(self.tokenizer, HFTokenizer) else None

    def _encode(self, value: Any) -> Encoded:
        sample, findings, is_text_pair = formats.parse(value, self.columns)
        if sample is None:
            return Encoded([], is_marked_bad=True)
        if isinstance(sample, Document):
            encoded = Encoded([sample])
        elif isinstance(sample, Chat):
            _check_length(sample)
            encoded = self._encode_pair(sample, findings) if is_text_pair else self._encode_chat(sample)
            if self.train_on_input:
                encoded = encoded._replace(documents=_supervise_inputs(encoded.documents))
        elif self._text_encoder:
            encoded = self._text_encoder.encode_text(sample)
        else:
            encoded = Encoded(
                [stock.Encoder(self.tokenizer).encode_text(sample)], False, foreign_marker_warnings(sample)
            )
        return encoded._replace(
            warnings=(*findings.warnings, *encoded.warnings), unread_columns=tuple(findings.unread_columns)
        )

    def _encode_pair(self, chat: Chat, findings: Findings) -> Encoded:
        *system, question, answer = chat.messages
        prompt, completion = question["content"], answer["content"]
        if encoder := self._text_encoder:
            if encoder.is_rendered(prompt + completion):
                # Whatever the template should have written of these is in the prompt by now, or nowhere.
                extras = {"system": system, "tools": chat.tools, "chat_template_kwargs": chat.template_kwargs}
                findings.unread_columns += [name for name, value in extras.items() if value]
                return Encoded([encoder.encode_rendered_pair(prompt, completion)], True)
            prompt, completion = encoder.without_ends(prompt, completion)
        findings.warnings += foreign_marker_warnings(prompt)
        if not completion.strip():
            return Encoded([], True, (EMPTY_ANSWER,))
        messages = [*system, question | {"content": prompt}, answer | {"content": completion}]
        return self._encode_chat(dataclasses.replace(chat, messages=messages))

    def _encode_chat(self, chat: Chat) -> Encoded:
        has_answer = any(message["role"] == "assistant" for message in chat.messages)
        if not (any(chat.trained) or (self.train_on_input and has_answer)):
            return Encoded([], True)
        if self.train_on_input:
            chat = dataclasses.replace(chat, trained=[m["role"] == "assistant" for m in chat.messages])
        encoder = self.tokenizer if self._text_encoder else stock.Encoder(self.tokenizer)
        return encoder.encode_chat(chat)


def _check_length(chat: Chat) -> None:
    length = sum(len(m["content"]) + len(m.get("reasoning_content", "")) for m in chat.messages)
    calls = [m["tool_calls"] for m in chat.messages if "tool_calls" in m]
    if calls or chat.tools:
        length += len(json.dumps([calls, chat.tools], ensure_ascii=False, default=str))
    if length > LONGEST_CHAT:
        raise BadRow(f"it is longer than the limit of {LONGEST_CHAT:,} characters for a chat")


def _supervise_inputs(documents: Sequence[Document]) -> list[Document]:
    """Supervises every token. The prefix that a split chat's documents share is trained only in the first."""
    result, previous = [], np.empty(0, dtype=np.int32)
    for tokens, supervised, _ in documents:
        shared = np.logical_and.accumulate(tokens[: len(previous)] == previous[: len(tokens)]).sum()
        result.append(document(tokens, supervised | (np.arange(len(tokens)) >= shared)))
        previous = tokens
    return result


class _PackedAutoDataset(AutoDataset, StockPackedDataset):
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
    # The user's own component may build on this one, in a run that keeps its old labels.
    version = 1 if isinstance(tokenizer, TokenizerV1) else LABELS_VERSION
    return (_PackedAutoDataset if packed else AutoDataset)(
        tokenizer,
        source,
        packed,
        named,
        split,
        name,
        train_on_input,
        overlong,
        encoding,
        skip_bad_rows,
        version,
    )


def check_packing(tokenizer: Any, packed: bool) -> None:
    if packed and tokenizer.max_seq_len is None:
        raise UserError("Packing needs tokenizer.max_seq_len. Set it, or set dataset.packed=False.")
