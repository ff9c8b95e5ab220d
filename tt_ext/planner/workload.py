"""The documents that a run will read: all of them, a random sample, or stand-ins for data that is not here."""

import dataclasses
import functools
import heapq
import math
import random
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tt_ext.config.blocks import DataConfig, teacher_configs, val_source
from tt_ext.config.schema import DEFAULT_TEACHER, Component, Config
from tt_ext.data import row_selection
from tt_ext.data.corpus import Corpus, PackedDataset, permutation
from tt_ext.data.io.readers import Note
from tt_ext.data.io.sources import is_hub_data
from tt_ext.data.loader import Microbatches
from tt_ext.data.prepare import prepare_data
from tt_ext.data.samples import Document, document
from tt_ext.data.tokenising import DatasetSpec
from tt_ext.errors import UserError
from tt_ext.planner.simulation import Progress, max_seq_len
from tt_ext.training.preflight.tokens import checked_tokenizer
from tt_ext.training.run import Models

_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 5000, 2**23
_MIN_SAMPLE_ROWS = 32  # of each data set, however small its share or long its rows
_ROWS_PER_REPORT = 10_000
_LONG_DOCUMENT = 4096  # tokens, from which attention is a notable part of a step


@dataclass(frozen=True)
class DataFacts:
    """What the user says of the data, in tokens."""

    tokens: int | None = None
    document_length: int | None = None
    answer_length: int | None = None

    def check(self, config: Config) -> None:
        limit = max_seq_len(config)
        for option, length in (("document", self.document_length), ("answer", self.answer_length)):
            if length and length > limit:
                raise UserError(
                    f"--{option}-length is {length:,}, but tokenizer.max_seq_len cuts every document at {limit:,}. "
                    "Give the mean length after that cut, or raise tokenizer.max_seq_len."
                )
        if self.document_length and self.document_length <= (self.answer_length or 1):
            raise UserError(
                "--document-length must exceed the answer's length, since it includes the prompt."
            )

    def cut_at(self, limit: int | None) -> "DataFacts":
        """As if the same tokens were divided into documents of at most `limit`."""
        if limit is None:
            return self
        length, answer = self.document_length, self.answer_length
        return DataFacts(self.tokens, length and min(length, limit), answer and min(answer, limit - 1))


@dataclass(frozen=True)
class Packs:
    """A data set of `count` packs, or unpacked documents. `known` gives `num_known` of them, reused for the rest."""

    known: Callable[[int], list[Document]]
    num_known: int
    count: int
    tokens: float

    @classmethod
    def of(cls, dataset: PackedDataset, scale: float) -> "Packs":
        tokens = int(dataset.corpus.lengths.sum())
        known, count = len(dataset), float(len(dataset))
        if scale != 1 and dataset.capacity and known > 1:
            # The last pack is seldom full, and only one of the whole data set is like it.
            known -= 1
            count = known * tokens / (tokens - sum(len(doc.tokens) for doc in dataset[known]))
        elif scale > 1 and dataset.capacity:
            pack = dataset[0] * int(min(scale, dataset.capacity // tokens))
            return cls(lambda _: pack, 1, math.ceil(scale * len(dataset[0]) / len(pack)), scale * tokens)
        return cls(
            functools.cache(dataset.__getitem__), known, math.ceil(scale * count - 1e-6), scale * tokens
        )

    def take(self, batches: Iterable[Sequence[int]]) -> Microbatches:
        """The documents of each batch of packs. One that comes again gets other ids, or it would be a shared prefix."""
        copies = Counter[int]()

        def distinct(doc: Document) -> Document:
            shift, copies[id(doc)] = np.int32(copies[id(doc)] % 2**11 * 2**20), copies[id(doc)] + 1
            view = doc.teacher_view and doc.teacher_view._replace(tokens=doc.teacher_view.tokens + shift)
            return doc._replace(tokens=doc.tokens + shift, teacher_view=view) if shift else doc

        return [
            [distinct(doc) for n in numbers for doc in self.known(n % self.num_known)] for numbers in batches
        ]


@dataclass(frozen=True)
class Workload:
    train: Packs
    validation: Packs | None  # with answers
    validation_prompts: Packs | None  # which the student answers
    is_packed: bool
    notes: tuple[str, ...]  # where the lengths come from


def read_workload(
    config: DataConfig, tokenizer_block: Component, run: Models, tokens: int | None, progress: Progress
) -> Workload:
    """Prepares local data as the run would. With `tokens`, that data stands for a data set of so many."""
    sampler, notes = _RowSampler(progress), []
    if (source := val_source(config.val_data)) and not _is_local(source):
        notes.append(f"Validation is left out, since {source} is not a local file or folder.")
        config = dataclasses.replace(config, val_data=None)
    tokenizer = checked_tokenizer(tokenizer_block, run)
    # The temporary folder can be deleted at once, since memory-mapped files stay readable.
    with tempfile.TemporaryDirectory() as scratch:
        data = prepare_data(
            config,
            tokenizer,
            run.teachers.renderers(tokenizer),
            Path(scratch) / "tokens",
            run.world,
            choose_rows=sampler,
        )
    (sampled, rows), (val_sampled, val_rows) = sampler.sizes[0], sampler.sizes[-1]
    train, held_out = data.train, (data.validation, data.validation_prompts)
    fraction = held_out_fraction(config)
    scale, val_scale = rows / sampled, val_rows / val_sampled
    if tokens:
        scale = (1 - fraction) * tokens / int(train.corpus.lengths.sum())
    elif fraction and scale != 1:
        scale *= (1 - fraction) / (1 - min(sampled - 1, max(1, round(fraction * sampled))) / sampled)
    if fraction and scale != 1:
        # A sample holds out too few rows to tell their lengths, and the training rows are like them.
        def packs_of(corpus: Corpus | None) -> PackedDataset | None:
            if not corpus:
                return None
            # A row's documents stay together, as they share a prefix.
            rows = corpus.row_starts().cumsum() - 1
            shuffled = corpus.select(np.argsort(permutation(rows[-1] + 1, 0)[rows], kind="stable"))
            return PackedDataset(shuffled, train.capacity, False, config.on_policy.max_new_tokens)

        prompts = row_selection.validation_prompts(train.corpus, config)[0]
        held_out = packs_of(train.corpus.answered()), packs_of(prompts)
        val_scale = scale * fraction / (1 - fraction)
    which = f"all {rows:,}" if sampled == rows else f"a random {sampled:,} of the {rows:,}"
    stand_for = f", which stand for {tokens:,} tokens" if tokens else ""
    notes.insert(0, f"The lengths are those of {which} rows of the data{stand_for}.")
    answered, sampled_on = (None if each is None else Packs.of(each, val_scale) for each in held_out)
    return Workload(Packs.of(train, scale), answered, sampled_on, train.capacity is not None, tuple(notes))


def why_not_read(config: Config) -> str | None:
    for block in config.dataset_blocks:
        if not _is_local(source := block.get("source")) and (not source or is_hub_data(source)):
            return f"{source or block['_component_']} is not a local file or folder, and the planner downloads no data"
    return None


def held_out_fraction(config: Config | DataConfig) -> float:
    return 0 if isinstance(config.val_data, str | dict) else config.val_data or 0


def _is_local(source: Any) -> bool:
    return isinstance(source, str) and Path(source).expanduser().exists()


def assumed_workload(config: Config, tokens: float, facts: DataFacts) -> Workload:
    """Documents of one length, which share no prefix. By default they are the longest, and all supervised."""
    capacity = max_seq_len(config)
    length = facts.document_length or capacity
    answer = min(length - 1, facts.answer_length or length)
    is_packed = all(block.get("packed") for block in config.dataset_blocks)
    count = capacity // length if is_packed else 1
    names = list(teacher_configs(config)) or [DEFAULT_TEACHER]
    pack = [document(np.full(length, index), np.arange(length) >= length - answer) for index in range(count)]
    by_teacher = [[doc._replace(teacher_id=name) for doc in pack] for name in names]

    def packs(tokens: float) -> Packs:
        return Packs(by_teacher.__getitem__, len(names), math.ceil(tokens / (count * length) - 1e-6), tokens)

    notes = [f"Each document is taken to have {length:,} tokens, of which {answer:,} are supervised."]
    if _LONG_DOCUMENT <= length < capacity:
        notes.append("Mixed lengths with that mean need more attention. Give a part of the data to count it.")
    if len(names) > 1:
        notes.append("Each teacher is taken to have as many documents.")
    if source := val_source(config.val_data):
        notes.append(f"Validation is left out, since the size of {source} is not known.")
    fraction = held_out_fraction(config)
    validation = packs(fraction * tokens) if fraction else None
    return Workload(packs((1 - fraction) * tokens), validation, None, is_packed, tuple(notes))


class _RowSampler:
    """Reads every row once, to count them, and leaves a random sample of large data to be tokenised."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.sizes: list[tuple[int, int]] = []  # for each call: the rows of the sample, and all rows

    def __call__(self, specs: list[DatasetSpec]) -> list[DatasetSpec]:
        samples, counts = zip(*map(self._shuffled_rows, specs), strict=True)
        rows = sum(counts)
        characters = sum(
            count * np.mean([len(str(value)) for _, _, value in sample])
            for sample, count in zip(samples, counts, strict=True)
            if count
        )
        rate = min(_SAMPLE_ROWS / max(1, rows), _SAMPLE_CHARACTERS / max(1, characters))
        samples = tuple(
            sample[: max(_MIN_SAMPLE_ROWS, round(rate * count))]
            for sample, count in zip(samples, counts, strict=True)
        )
        self.sizes.append((sum(map(len, samples)), rows))
        self.progress(f"tokenising {self.sizes[-1][0]:,} rows")
        # Whole data sets keep their fingerprints, and so fill the cache that the run then uses.
        return specs if self.sizes[-1][0] == rows else list(map(_with_only, specs, samples))

    def _shuffled_rows(self, spec: DatasetSpec) -> tuple[list[tuple[int, int, Any]], int]:
        """A sample in random order, as each row's part, number and value, and the number of all rows."""
        count, draw = 0, random.Random(0).random

        def rows() -> Iterator[tuple[int, int, Any]]:
            nonlocal count
            for index, part in enumerate(spec.parts):
                for number, value in part.rows():
                    if not isinstance(value, Note):
                        count += 1
                        if count % _ROWS_PER_REPORT == 0:
                            self.progress(f"counting the data's rows, {count:,} so far")
                        yield index, number, value

        return heapq.nsmallest(_SAMPLE_ROWS, rows(), key=lambda _: draw()), count


def _with_only(spec: DatasetSpec, sample: Sequence[tuple[int, int, Any]]) -> DatasetSpec:
    by_part: list[list[tuple[int, Any]]] = [[] for _ in spec.parts]
    for index, number, value in sorted(sample, key=lambda row: row[:2]):
        by_part[index].append((number, value))
    parts = [
        dataclasses.replace(part, fingerprint=None, rows=rows.__iter__)
        for part, rows in zip(spec.parts, by_part, strict=True)
    ]
    return dataclasses.replace(spec, parts=parts)
