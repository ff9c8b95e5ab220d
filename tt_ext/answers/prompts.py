"""Reads the rows that the teacher answers. A row is encoded only when its turn comes, and only by its own rank."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tt_ext.answers.journal import Index
from tt_ext.answers.kept_columns import folded, other_columns
from tt_ext.answers.matching import AnswerPattern
from tt_ext.config import components
from tt_ext.config.blocks import AnswersConfig
from tt_ext.config.schema import DEFAULT_TEACHER
from tt_ext.data.chat import layouts
from tt_ext.data.chat.messages import EMPTY_ANSWER, quote
from tt_ext.data.chat.teacher_view import TeacherRenderers
from tt_ext.data.dataset import AutoDataset, auto_dataset
from tt_ext.data.io import sources
from tt_ext.data.io.readers import Note
from tt_ext.data.samples import LONGEST_CHAT, BadRow, Chat, Tokenizer, UnknownTeacher
from tt_ext.errors import UserError
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World

_READ_FIRST = (
    1000  # prompts of each rank. A mistake in the settings shows in these, before the teacher loads.
)
_OTHER_PROMPTS = "the prompts, as the teacher reads them"
_MARKED_BAD = "are left out because the label is false."
_TOO_LONG = "fill the teacher's {limit:,} positions, so they are left out."
_NO_REFERENCE = (
    "have no reference in which answer_pattern finds an answer, so generate.only_correct leaves them out."
)


@dataclass(frozen=True)
class Prompt:
    number: int  # of its row, counted from 0 over all files. It seeds the samples.
    tokens: np.ndarray  # as the teacher reads it, with any `teacher_prompt`
    row: dict[str, Any]  # as it is written, before the answer is added
    reference: str | None
    source_hash: int  # of its row as the file holds it, and of the tokenizer and the columns

    @property
    def hash(self) -> int:
        """Unlike `source_hash`, it does not depend on the file's format, but it needs the row encoded."""
        text = json.dumps([self.number, self.row, self.reference], default=str)
        return xxhash.xxh3_64_intdigest(text.encode() + self.tokens.tobytes())


_Wanted = tuple[
    Prompt | None, Sequence[int]
]  # None for a row that is left out, and the samples that it lacks


class _Row(NamedTuple):
    number: int
    origin: str
    value: Any
    dataset: AutoDataset
    settings_hash: int

    @property
    def source_hash(self) -> int:
        return xxhash.xxh3_64_intdigest(repr(self.value).encode(), self.settings_hash)


@dataclass
class _Findings:
    """What one rank has found in the rows that it has encoded."""

    left_out: int = 0
    is_complete: bool = False  # It has reached the end of the data.
    warnings: dict[str, list[Any]] = field(default_factory=dict)  # each with a count, and its first row
    unread_columns: set[str] = field(default_factory=set)
    unmatched_reference: str | None = None
    error: tuple[int, str] | None = None

    def warn(self, sentence: str, number: int, origin: str) -> None:
        self.warnings.setdefault(sentence, [0, (number, origin)])[0] += 1


def auto_datasets(config: AnswersConfig, tokenizer: Tokenizer) -> list[AutoDataset | None]:
    """For each `dataset` block. None stands for another component, which gives tokens and not rows."""
    return [
        components.instantiate("dataset", block, tokenizer, packed=False)
        if components.resolve("dataset", block) is auto_dataset
        else None
        for block in config.dataset_blocks
    ]


def reference_of(parsed: layouts.Parsed) -> str | None:
    """A chat's last answer without its reasoning, or the reference column of a row with no answer."""
    chat = parsed.sample
    if isinstance(chat, Chat) and chat.messages and chat.messages[-1]["role"] == "assistant":
        return chat.messages[-1]["content"]
    return parsed.reference


class PromptReader:
    """Reads the rows of one teacher. Each public method is a collective."""

    def __init__(self, config: AnswersConfig, teachers: TeacherRenderers, name: str, world: World) -> None:
        self._teachers, self._name, self._world, renderer = teachers, name, world, teachers.by_name[name]
        self._max_positions, tokenizer = renderer.pairing.max_positions, renderer.tokenizer
        self._pattern = AnswerPattern(config.answer_pattern or "") if config.generate.only_correct else None
        self._unknown_teacher: tuple[int, str] | None = None  # the first such row's number, and the error
        self._datasets, self._notes, self._said = [], set[str](), set[str]()
        self.rows, self._found = 0, _Findings()  # The count is of all ranks and all teachers.
        self.own_rows = self.own_answers = 0  # of this rank and this teacher, and the answers that they have
        for dataset in auto_datasets(config, tokenizer):
            if dataset is None:
                raise UserError(
                    "generate needs the rows as messages, but another data set component gives only tokens. Pass "
                    "'~dataset' data=FILE_OR_HUB_ID, which reads them with tt_ext.data.auto_dataset."
                )
            spec = dataset.spec()
            if name == next(iter(teachers.by_name)):
                sources.log_files("Prompts", [part.name for part in spec.parts], spec.left_out)
            self._datasets.append((dataset, spec))

    def differences(self, stored: Index) -> list[str]:
        """How the rows that have answers differ from those that were answered. This also counts the rows."""
        changed, self.own_rows, self.own_answers = None, 0, 0
        for row in self._own_rows():
            self.own_rows += 1
            self.own_answers += stored.samples - len(stored.missing_samples(row.number))
            # 0 stands for a row with no answer, or with one of format version 1.
            was = int(stored.source_hashes[row.number]) if row.number < stored.rows else 0
            if was not in (0, row.source_hash) and self._hash_of(row) != int(
                stored.prompt_hashes[row.number]
            ):
                changed = row.number, row.origin
                break
        if unknown := list(filter(None, self._world.gather(self._unknown_teacher))):
            raise UserError(min(unknown)[1])
        if changes := list(filter(None, self._world.gather(changed))):
            return [f"{_OTHER_PROMPTS}: the first that differs is {min(changes)[1]}"]
        if stored.rows > self.rows:
            return [f"{_OTHER_PROMPTS}: the data had at least {stored.rows:,} rows, and has {self.rows:,}"]
        return []

    def differences_from_version_1(self, digest: str) -> list[str]:
        total = sum(self._world.gather(sum(self._hash_of(row) for row in self._own_rows())))
        return [] if f"{total % 2**64:016x}" == digest else [_OTHER_PROMPTS]

    def unanswered(self, stored: Index) -> Iterator[tuple[Prompt, int]] | None:
        """This rank's prompts, once for each sample that is missing. None if no rank has any."""
        self._found = _Findings()
        rest, first = self._unanswered(stored), list[_Wanted]()
        while len(first) < _READ_FIRST and not self._found.error and (wanted := next(rest, None)):
            first += [wanted] if wanted[0] else []
        by_rank = self._world.gather(self._found)
        if errors := [each.error for each in by_rank if each.error]:
            hint = "Correct the row in its place" if len(stored) else "Fix the row"
            kept = f" The {len(stored):,} answers so far are kept." if len(stored) else ""
            raise UserError(f"{min(errors)[1]}.\n{hint}, or set dataset.skip_bad_rows=True.{kept}")
        self._log(by_rank)
        if any(self._world.gather(bool(first))):
            return self._by_sample(itertools.chain(first, rest))
        if not len(stored):
            raise _no_prompt_error(by_rank, self.rows, self._pattern)
        return None

    def prompts_by_rank(self) -> list[int]:
        """The rows of each rank, less those that it has left out so far."""
        return self._world.gather(self.own_rows - self._found.left_out)

    def other_columns(self, numbers: Iterable[int]) -> Iterator[dict[str, Any]]:
        """For each of these rows, which are in order, and may be any teacher's. This alone is no collective."""
        rows, cells, current = self._all_rows(), dict[str, Any](), -1
        for number in numbers:
            if number != current:
                try:
                    row = next(row for row in rows if row.number == number)
                    columns, current = row.dataset.columns, number
                    cells = other_columns(row.value, layouts.parse(row.value, columns), columns)
                except (StopIteration, BadRow):
                    raise UserError(
                        "The data changed while it was read, so no output is written. Put it back as it was, and "
                        "run the same command again."
                    ) from None
            yield cells

    def log_findings(self) -> None:
        self._log(self._world.gather(self._found))

    def _unanswered(self, stored: Index) -> Iterator[_Wanted]:
        """It goes on past a bad row, so that a long job gets done."""
        for row in self._own_rows():
            if samples := stored.missing_samples(row.number):
                prompt = self._to_answer(row)
                self._found.left_out += prompt is None
                yield prompt, samples
        self._found.is_complete = True

    def _by_sample(self, wanted: Iterator[_Wanted]) -> Iterator[tuple[Prompt, int]]:
        for prompt, samples in wanted:
            self._world.watchdog.progress("answering")  # Many rows in a row may be left out.
            if prompt is not None:
                yield from ((prompt, sample) for sample in samples)

    def _own_rows(self) -> Iterator[_Row]:
        return (
            row
            for row in self._all_rows(self._world.rank, self._world.size)
            if self._teacher_of(row) == self._name
        )

    def _all_rows(self, first: int = 0, stride: int = 1) -> Iterator[_Row]:
        number = 0
        for dataset, spec in self._datasets:
            settings_hash = xxhash.xxh3_64_intdigest(repr(spec.settings).encode())
            for part in spec.parts:
                for in_part, value in part.rows():
                    if isinstance(value, Note):
                        self._notes.add(value)
                        continue
                    if number % stride == first:
                        yield _Row(number, f"{part.name}, row {in_part}", value, dataset, settings_hash)
                    number += 1
        self.rows = number

    def _teacher_of(self, row: _Row) -> str | None:
        """A row that cannot be read goes to the first teacher, which reports it."""
        first, *others = self._teachers.by_name
        try:
            # With one teacher, a row is parsed only when its turn comes.
            return (
                row.dataset.teacher_of(layouts.parse(row.value, row.dataset.columns), self._teachers)
                if others
                else first
            )
        except UnknownTeacher as error:
            self._unknown_teacher = self._unknown_teacher or (row.number, f"{row.origin}: {error}.")
            return None
        except BadRow:
            return first

    def _hash_of(self, row: _Row) -> int:
        """0 for a row that gives no prompt."""
        with suppress(BadRow):
            if (prompt := _prompt(row, self._teachers)[0]) is not None:
                return prompt.hash
        return 0

    def _to_answer(self, row: _Row) -> Prompt | None:
        found, limit = self._found, self._max_positions
        try:
            prompt, warnings, unread_columns = _prompt(row, self._teachers)
        except BadRow as error:
            if row.dataset.skip_bad_rows and not isinstance(error, UnknownTeacher):
                found.warn("are skipped as bad.", row.number, f"{row.origin}: {error}")
            else:
                found.error = found.error or (row.number, f"{row.origin}: {error}")
            return None
        found.unread_columns.update(unread_columns)
        if prompt and limit is not None and len(prompt.tokens) >= limit:
            warnings.append(_TOO_LONG.format(limit=limit))
            prompt = None
        elif prompt and self._pattern is not None and self._pattern.extract(prompt.reference) is None:
            warnings.append(_NO_REFERENCE)
            found.unmatched_reference = found.unmatched_reference or prompt.reference
            prompt = None
        for sentence in dict.fromkeys(warnings):
            found.warn(sentence, row.number, row.origin)
        return prompt

    def _log(self, by_rank: list[_Findings]) -> None:
        """Says nothing twice, although the rows that are left out are encoded again in each round."""
        so_far = "" if all(each.is_complete for each in by_rank) else "At least "
        lines = [(logger.info, f"Prompts: {note}") for note in sorted(self._notes)]
        if columns := sorted(set().union(*(each.unread_columns for each in by_rank))):
            lines.append(
                (logger.info, f"Prompts: fields that are not written: {', '.join(map(quote, columns))}.")
            )
        for sentence in sorted({sentence for each in by_rank for sentence in each.warnings}):
            counts, firsts = zip(
                *(e.warnings[sentence] for e in by_rank if sentence in e.warnings), strict=True
            )
            lines.append(
                (logger.warning, f"{so_far}{sum(counts):,} rows {sentence} The first is {min(firsts)[1]}.")
            )
        for log, line in lines:
            if line not in self._said:
                self._said.add(line)
                log(line)


def _prompt(row: _Row, teachers: TeacherRenderers) -> tuple[Prompt | None, list[str], list[str]]:
    """The prompt, unless the row is left out; the row's warnings; and what of it is not written."""
    parsed = layouts.parse(row.value, row.dataset.columns)
    if parsed.sample is None:
        return None, [_MARKED_BAD], []
    if not isinstance(parsed.sample, Chat):
        raise BadRow(
            "it holds plain text, and no prompt. If each text is a prompt, set dataset.columns.prompt=text"
            if isinstance(parsed.sample, str)
            else "it holds token ids, and no prompt. Name the column: dataset.columns.prompt=NAME"
        )
    asked = parsed.sample.before_last_answer()
    if not asked.is_prompt:
        raise BadRow("it has no user turn to answer")
    if sum(len(message["content"]) for message in asked.messages) > LONGEST_CHAT:
        raise BadRow(f"it is longer than the limit of {LONGEST_CHAT:,} characters for a chat")
    name = row.dataset.teacher_of(parsed, teachers)
    encoded = teachers.by_name[name].encode_prompt(asked, parsed.teacher_prompt)
    written = _as_row(dataclasses.replace(asked, trained=parsed.sample.trained[: len(asked.messages)]))
    written |= {} if name == DEFAULT_TEACHER else {"teacher_id": name}  # so that the same teacher scores it
    warnings = [each for each in (*parsed.findings.warnings, *encoded.warnings) if each != EMPTY_ANSWER]
    prompt = Prompt(row.number, encoded.documents[0].tokens, written, reference_of(parsed), row.source_hash)
    unread = parsed.findings.unread_columns
    kept = (
        {folded(name) or "(no name)" for name in other_columns(row.value, parsed, row.dataset.columns)}
        if unread
        else ()
    )
    return (
        prompt,
        warnings,
        [name for name in unread if name not in kept and name.partition(".")[0] not in kept],
    )


def _as_row(chat: Chat) -> dict[str, Any]:
    messages = [
        message | {"weight": 0} if message["role"] == "assistant" and not is_trained else message
        for message, is_trained in zip(chat.messages, chat.trained, strict=True)
    ]
    extras = {"tools": chat.tools, "chat_template_kwargs": chat.template_kwargs}
    return {"messages": messages} | {name: value for name, value in extras.items() if value}


def _no_prompt_error(by_rank: list[_Findings], rows: int, pattern: AnswerPattern | None) -> UserError:
    if pattern is None or not any(_NO_REFERENCE in each.warnings for each in by_rank):
        return UserError(
            f"None of the data's {rows:,} rows is a prompt that the teacher can answer. Check data=."
        )
    if reference := next((each.unmatched_reference for each in by_rank if each.unmatched_reference), None):
        return UserError(f"answer_pattern matches no reference answer. {pattern.describe_miss(reference)}")
    return UserError(
        "generate.only_correct needs reference answers, but no row has one. "
        "Name their column, as in dataset.columns.reference=answer."
    )
