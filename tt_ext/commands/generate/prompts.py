"""Reads the rows that the teacher answers. Each rank encodes only its own share of them."""

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from tt_ext.commands.generate.matching import AnswerPattern
from tt_ext.config import components
from tt_ext.config.schema import Config
from tt_ext.data.chat import layouts
from tt_ext.data.chat.messages import EMPTY_ANSWER, quote
from tt_ext.data.chat.teacher_view import TeacherRenderer
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.dataset import AutoDataset, auto_dataset
from tt_ext.data.interface import Tokenizer
from tt_ext.data.io import folders
from tt_ext.data.io.readers import Note
from tt_ext.data.samples import LONGEST_CHAT, BadRow, Chat
from tt_ext.distributed.world import World
from tt_ext.errors import UserError
from tt_ext.utils.console import progress
from tt_ext.utils.logging import logger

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


@dataclass
class _Findings:
    """What one rank found in its rows."""

    prompts: int = 0
    digest: int = 0  # a sum, so that it does not depend on how the rows are divided
    warnings: dict[str, list[Any]] = field(default_factory=dict)  # each with a count, and its first row
    unread_columns: set[str] = field(default_factory=set)
    unmatched_reference: str | None = None
    error: tuple[int, str] | None = None

    def warn(self, sentence: str, number: int, origin: str) -> None:
        self.warnings.setdefault(sentence, [0, (number, origin)])[0] += 1


def auto_datasets(config: Config, tokenizer: Tokenizer) -> list[AutoDataset | None]:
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


def read_prompts(
    config: Config, tokenizer: HFTokenizer, max_positions: int | None, world: World
) -> tuple[list[Prompt], str]:
    """This rank's prompts, and a digest of those of all ranks. This is a collective."""
    renderer = TeacherRenderer(tokenizer, prompt=config.teacher_prompt)
    pattern = AnswerPattern(config.answer_pattern or "") if config.generate.only_correct else None
    prompts, found, rows = [], _Findings(), 0
    with world.watchdog.paused():
        for number, (dataset, origin, value) in enumerate(_rows(config, tokenizer)):
            rows += 1
            if number % world.size != world.rank:
                continue
            try:
                prompt, warnings, unread_columns = _prompt(number, value, dataset, renderer)
            except BadRow as error:
                if not dataset.skip_bad_rows:
                    found.error = (
                        number,
                        f"{origin}: {error}.\nFix the row, or set dataset.skip_bad_rows=True.",
                    )
                    break
                found.warn("are skipped as bad.", number, f"{origin}: {error}")
                continue
            found.unread_columns.update(unread_columns)
            if prompt is not None:
                text = json.dumps([number, prompt.row, prompt.reference], default=str)
                found.digest += xxhash.xxh3_64_intdigest(text.encode() + prompt.tokens.tobytes())
                if max_positions is not None and len(prompt.tokens) >= max_positions:
                    warnings.append(_TOO_LONG.format(limit=max_positions))
                elif pattern is not None and pattern.extract(prompt.reference) is None:
                    warnings.append(_NO_REFERENCE)
                    found.unmatched_reference = found.unmatched_reference or prompt.reference
                else:
                    prompts.append(prompt)
            for sentence in dict.fromkeys(warnings):
                found.warn(sentence, number, origin)
    found.prompts = len(prompts)
    by_rank = world.gather(found)
    _report(by_rank, rows, pattern)
    return prompts, f"{sum(each.digest for each in by_rank) % 2**64:016x}"


def _rows(config: Config, tokenizer: HFTokenizer) -> Iterator[tuple[AutoDataset, str, Any]]:
    with progress("Reading", unit=" rows", delay=2, leave=False) as bar:
        for dataset in auto_datasets(config, tokenizer):
            if dataset is None:
                raise UserError(
                    "generate needs the rows as messages, but another data set component gives only tokens. Pass "
                    "'~dataset' data=FILE_OR_HUB_ID, which reads them with tt_ext.data.auto_dataset."
                )
            job = dataset.job()
            folders.log_files("Prompts", [part.name for part in job.parts], job.left_out)
            for part in job.parts:
                for number, value in part.rows():
                    if isinstance(value, Note):
                        logger.info(f"Prompts: {value}")
                    else:
                        bar.update()
                        yield dataset, f"{part.name}, row {number}", value


def _prompt(
    number: int, value: Any, dataset: AutoDataset, renderer: TeacherRenderer
) -> tuple[Prompt | None, list[str], list[str]]:
    """The prompt, unless the row is left out; the row's warnings; and its unread columns."""
    parsed = layouts.parse(value, dataset.columns)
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
    encoded = renderer.encode_prompt(asked, parsed.teacher_prompt)
    row = _as_row(dataclasses.replace(asked, trained=parsed.sample.trained[: len(asked.messages)]))
    warnings = [each for each in (*parsed.findings.warnings, *encoded.warnings) if each != EMPTY_ANSWER]
    prompt = Prompt(number, encoded.documents[0].tokens, row, reference_of(parsed))
    return prompt, warnings, parsed.findings.unread_columns


def _as_row(chat: Chat) -> dict[str, Any]:
    messages = [
        message | {"weight": 0} if message["role"] == "assistant" and not is_trained else message
        for message, is_trained in zip(chat.messages, chat.trained, strict=True)
    ]
    extras = {"tools": chat.tools, "chat_template_kwargs": chat.template_kwargs}
    return {"messages": messages} | {name: value for name, value in extras.items() if value}


def _report(by_rank: list[_Findings], rows: int, pattern: AnswerPattern | None) -> None:
    """Every rank raises the same error."""
    if errors := [each.error for each in by_rank if each.error]:
        raise UserError(min(errors)[1])
    if columns := sorted(set().union(*(each.unread_columns for each in by_rank))):
        logger.info(f"Prompts: columns that are not written: {', '.join(map(quote, columns))}.")
    for sentence in sorted({sentence for each in by_rank for sentence in each.warnings}):
        counts, firsts = zip(*(e.warnings[sentence] for e in by_rank if sentence in e.warnings), strict=True)
        logger.warning(f"{sum(counts):,} rows {sentence} The first is {min(firsts)[1]}.")
    if total := sum(each.prompts for each in by_rank):
        logger.info(f"Prompts: {total:,} of {rows:,} rows.")
        return
    if pattern is None or not any(_NO_REFERENCE in each.warnings for each in by_rank):
        raise UserError(
            f"None of the data's {rows:,} rows is a prompt that the teacher can answer. Check data=."
        )
    if reference := next((each.unmatched_reference for each in by_rank if each.unmatched_reference), None):
        raise UserError(f"answer_pattern matches no reference answer. {pattern.describe_miss(reference)}")
    raise UserError(
        "generate.only_correct needs reference answers, but no row has one. "
        "Name their column, as in dataset.columns.prompt=question dataset.columns.reference=answer."
    )
