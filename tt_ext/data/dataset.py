"""The `dataset` component for data in the user's own files or on the hub."""

import codecs
import dataclasses
import functools
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchtune.datasets import PackedDataset as StockPackedDataset

from tt_ext.data.accounting import load_corpus, only_prompts_error
from tt_ext.data.chat import layouts
from tt_ext.data.chat.encoder import RowEncoder, encoder_for
from tt_ext.data.chat.pairing import Overlong
from tt_ext.data.chat.teacher_view import TeacherRenderers
from tt_ext.data.corpus import PackedDataset
from tt_ext.data.io.readers import ReadOptions
from tt_ext.data.io.sources import TRAINING_SPLITS, find_parts
from tt_ext.data.samples import IGNORE, Document, Encoded, Tokenizer, document
from tt_ext.data.tokenising import DatasetSpec
from tt_ext.errors import UserError
from tt_ext.runtime.logging import logger


def as_sample(doc: Document) -> dict[str, Any]:
    """An item as torchtune's recipes take it. They shift the labels themselves."""
    return {
        "tokens": doc.tokens.tolist(),
        "labels": np.where(doc.supervised, doc.tokens, IGNORE).tolist(),
    }


def as_pack(documents: list[Document], length: int, pad_id: int) -> dict[str, torch.Tensor]:
    """An item of torchtune's `PackedDataset`, in which the padding counts as a last document."""
    if padding := length - sum(len(doc.tokens) for doc in documents):
        documents = [*documents, document([pad_id] * padding, [False] * padding)]
    samples, lengths = [as_sample(doc) for doc in documents], [len(doc.tokens) for doc in documents]
    pack = {key: torch.tensor([n for sample in samples for n in sample[key]]) for key in ("tokens", "labels")}
    return pack | {
        "input_pos": torch.cat([torch.arange(n) for n in lengths]),
        "seq_lens": torch.tensor(lengths),
    }


@dataclass(frozen=True)
class AutoDataset:
    """What to read, and how. tt_ext's recipes call `spec`; torchtune's recipes index it like any data set."""

    tokenizer: Tokenizer
    source: str
    packed: bool
    columns: dict[str, str] | None
    split: str | None
    name: str | None
    train_on_input: bool
    overlong: Overlong | None
    encoding: str | None
    skip_bad_rows: bool
    weight: float | None = None
    teacher_id: str | None = None
    teachers: TeacherRenderers | None = None  # set by tt_ext's recipes

    def spec(self, default_splits: Sequence[str] = TRAINING_SPLITS) -> DatasetSpec:
        """Finds the files, and says how to encode their rows. It reads no row."""
        splits = (self.split,) if self.split else tuple(default_splits)
        teachers = self.teachers or TeacherRenderers.for_student(self.tokenizer)
        options = ReadOptions(
            functools.partial(layouts.is_header, columns=self.columns), self.encoding, splits
        )
        if layouts.is_detected(self.columns):
            options = dataclasses.replace(options, is_prompt_header=layouts.is_prompt_header)
        parts, left_out = find_parts(self.source, self.name, options)
        fingerprint = encoder_for(self.tokenizer).fingerprint
        key = (fingerprint, self.columns, self.train_on_input, self.encoding, splits, self.teacher_id)
        settings = repr((key, teachers.fingerprint)) if fingerprint else None
        encoders = {
            name: RowEncoder(self.tokenizer, self.train_on_input, x) for name, x in teachers.by_name.items()
        }

        def encode(row: Any) -> Encoded:
            parsed = layouts.parse(row, self.columns)
            name = self.teacher_of(parsed, teachers)
            return encoders[name](parsed)._replace(teacher_id=name)

        return DatasetSpec(
            parts,
            encode,
            settings,
            self.tokenizer.max_seq_len,
            self.overlong,
            self.skip_bad_rows,
            left_out,
            teachers.pairings,
        )

    def teacher_of(self, row: layouts.Parsed, teachers: TeacherRenderers) -> str:
        return teachers.choose(row.teacher_id or self.teacher_id)

    # The rest serves only torchtune's own recipes.

    def __len__(self) -> int:
        return len(self.packs)

    def __getitem__(self, index: int) -> dict[str, Any]:
        documents = self.packs[range(len(self))[index]]
        if self.packed:
            assert self.tokenizer.max_seq_len is not None  # See `check_packing`.
            return as_pack(documents, self.tokenizer.max_seq_len, self.tokenizer.pad_id)
        return as_sample(documents[0])

    @functools.cached_property
    def packs(self) -> PackedDataset:
        for key in (key for key in ("weight", "teacher_id") if getattr(self, key) is not None):
            raise UserError(
                f"dataset.{key} works only in tt_ext's recipes. Remove it, or run tt_ext/kd_distributed."
            )
        with tempfile.TemporaryDirectory() as scratch:  # A memory-mapped file stays readable once deleted.
            corpus = load_corpus("Data", [self.spec()], Path(scratch))
        if corpus.has_teacher_views:
            raise UserError(
                f"{self.source} has a teacher_prompt column, but torchtune's recipes give both models the same "
                "tokens. Run tt_ext/kd_distributed, or remove the column."
            )
        if corpus.counts.prompts:
            logger.warning(f"{corpus.counts.prompts:,} rows have no answer, so this recipe leaves them out.")
        if len(corpus := corpus.answered()) == 0:
            raise only_prompts_error(self.source, corpus)
        capacity = self.tokenizer.max_seq_len if self.packed else None
        return PackedDataset(corpus, capacity, shuffle=True)


class _PackedAutoDataset(AutoDataset, StockPackedDataset):
    """torchtune's `ConcatDataset` recognises a packed data set by its class."""


def auto_dataset(
    tokenizer: Tokenizer,
    source: str,
    packed: bool = False,
    columns: dict[str, Any] | None = None,
    split: str | None = None,
    name: str | None = None,
    train_on_input: bool = False,
    overlong: Overlong | None = None,
    encoding: str | None = None,
    skip_bad_rows: bool = False,
    weight: float | None = None,
    teacher_id: str | int | None = None,
) -> AutoDataset:
    """Chats or text in any of the usual layouts. docs/data.md lists them.

    Args:
        tokenizer: Passed by the recipe.
        source: A file, a folder of files, a `save_to_disk` folder or a hub id.
        packed: Fill packs of `tokenizer.max_seq_len` tokens with whole documents.
        columns: Maps a role, such as `prompt`, to its column or to a dotted path. By default the layout is detected.
        split: The split to read, if the source has several. The default is `train`.
        name: The subset of a hub data set.
        train_on_input: Supervise every token of a chat, not only the answers.
        overlong: What to do with a row over `max_seq_len` or the teacher's context. By default chats are truncated
            and text is split.
        encoding: The encoding of a text file. Unicode and Windows-1252 are detected.
        skip_bad_rows: Count and skip the rows that cannot be read. Otherwise the first one stops the run.
        weight: In a list of data sets, this one's share of an epoch's rows, relative to the other weights.
        teacher_id: The name of its teacher, in `teachers`. A column of that name overrides it for a row.
    """
    check_packing(tokenizer, packed)
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError as error:
        raise UserError(
            f"dataset.encoding is '{encoding}', which is unknown. Use a name like cp1251."
        ) from error
    named = layouts.explicit_columns(columns) if columns else None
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
        weight,
        None if teacher_id is None else str(teacher_id),
    )


def validation_dataset(
    val_data: str | dict[str, Any], first_dataset: Any, tokenizer: Tokenizer
) -> AutoDataset:
    """`val_data` is read with the options of the first training set, such as its columns, unless it has its own."""
    given = val_data if isinstance(val_data, dict) else {"source": val_data}
    own = auto_dataset(tokenizer, **given)
    if not isinstance(first_dataset, AutoDataset):
        return own
    return dataclasses.replace(first_dataset, **{key: getattr(own, key) for key in (*given, "split")})


def check_packing(tokenizer: Tokenizer, packed: bool) -> None:
    if packed and tokenizer.max_seq_len is None:
        raise UserError("Packing needs tokenizer.max_seq_len. Set it, or set dataset.packed=False.")
