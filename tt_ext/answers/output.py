"""Writes the answers that pass the filters to `generate.output`, and accounts for the others."""

import filecmp
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from tt_ext.answers.journal import DISK_HINT, Entry, Index, Journal
from tt_ext.answers.kept_columns import as_json, with_safe_names
from tt_ext.answers.matching import AnswerPattern
from tt_ext.answers.prompts import PromptReader
from tt_ext.answers.responses import trains_reasoning_field, without_inline_reasoning
from tt_ext.answers.summary import GenerateResult, Summary
from tt_ext.config import components
from tt_ext.config.blocks import AnswersConfig
from tt_ext.data.chat.reasoning import with_inline_reasoning
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.errors import UserError
from tt_ext.runtime import files
from tt_ext.runtime.logging import logger

_WRONG = "wrong by answer_pattern"
_UNFINISHED = "unfinished (raise generate.max_new_tokens, or set generate.keep_unfinished=True)"


def exists_error(output: Path) -> UserError:
    return UserError(
        f"{output} exists, and is never overwritten. Move it, or choose another generate.output."
    )


def write_output(
    config: AnswersConfig, journal: Journal, stored: Index, reader: PromptReader, output: Path
) -> GenerateResult:
    """The file appears whole or not at all. The other columns come from the data, so the journal need not hold them."""
    summary, renamed, binary = Summary(), dict[str, str](), set[str]()
    pattern = AnswerPattern(config.answer_pattern) if config.answer_pattern else None
    counts: Counter[str] = Counter()
    left_out: Counter[str] = Counter()
    is_inline, draft = None, files.draft_of(journal.folder / "output")
    max_seq_len = config.tokenizer.get("max_seq_len")
    files.check_claim(draft)
    with files.writing(output, DISK_HINT):
        draft.unlink(missing_ok=True)  # After a kill, it may be a second name of the output.
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for entry, cells in zip(stored.entries(), reader.other_columns(stored.numbers()), strict=True):
                counts.update(answers=1, tokens=entry.length)
                is_right = pattern is not None and pattern.matches(entry.answer["content"], entry.reference)
                if pattern is not None and pattern.extract(entry.reference) is not None:
                    counts.update(scored=1, right=int(is_right))
                if reason := _reason_to_leave_out(config, entry, is_right):
                    left_out[reason] += 1
                    continue
                if is_inline is None and "reasoning_content" in entry.answer:
                    is_inline = _needs_inline_reasoning(config)
                answer = with_inline_reasoning(entry.answer) if is_inline else entry.answer
                row = entry.row | {"messages": [*entry.row["messages"], answer]}
                kept = _kept_as_json(cells, renamed, binary)
                file.write(line := "{" + kept + json.dumps(row, ensure_ascii=False)[1:] + "\n")
                summary.add(entry, line)
                counts.update(
                    written=1,
                    unfinished=int(not entry.stopped),
                    had_control_tokens=int(entry.had_control_tokens),
                    too_long=int(max_seq_len is not None and entry.length > max_seq_len),
                )
        files.check_claim(draft)
        try:
            _log_counts(counts, left_out, pattern)
            if not counts["written"]:
                reasons = "; ".join(f"{count:,} are {reason}" for reason, count in left_out.items())
                raise UserError(f"No answer is left, so {output} is not written: {reasons}.")
            _publish(draft, output)
        finally:
            draft.unlink(missing_ok=True)
    summary.log(result := summary.result(output, dict(left_out)))
    if renamed:
        changes = ", ".join(f"{name!r} to {written!r}" for name, written in renamed.items())
        logger.info(f"These columns are renamed, so that training does not read them: {changes}.")
    if binary:
        logger.warning(
            f"JSON cannot hold bytes, so these columns are not written: {', '.join(sorted(binary))}."
        )
    logger.info(
        f"{counts['written']:,} answers are in {output}. Train with data={output}\n"
        f"{journal.folder} holds all answers, to filter them again. You may delete it."
    )
    return result


def _kept_as_json(cells: dict[str, Any], renamed: dict[str, str], binary: set[str]) -> str:
    """The start of the row's object. It notes the columns that get another name, and those that are left out."""
    text = ""
    for name, written in with_safe_names(cells).items():
        try:
            text += f"{as_json(written)}: {as_json(cells[name])}, "
        except TypeError:
            binary.add(name)
        else:
            renamed |= {name: written} if written != name else {}
    return text


def _publish(draft: Path, output: Path) -> None:
    files.sync(draft)
    try:
        output.hardlink_to(draft)  # Unlike a rename, it fails if the name is taken.
    except OSError:
        if not os.path.lexists(output):  # Some file systems have no hard links.
            draft.rename(output)
        elif not (output.is_file() and filecmp.cmp(draft, output, shallow=False)):
            raise exists_error(output) from None


def _reason_to_leave_out(config: AnswersConfig, entry: Entry, is_right: bool) -> str | None:
    if not entry.stopped and not config.generate.keep_unfinished:
        return _UNFINISHED
    if entry.has_unreadable_call:
        return "tool calls that cannot be parsed"
    content = entry.answer["content"]
    if not (entry.answer.get("tool_calls") or without_inline_reasoning(content).strip()):
        has_reasoning = content.strip() or "reasoning_content" in entry.answer
        return "reasoning with no answer after it" if has_reasoning else "empty"
    if config.generate.only_correct and not is_right:
        return _WRONG
    return None


def _needs_inline_reasoning(config: AnswersConfig) -> bool:
    """Whether training the student would leave `reasoning_content` out. This reads only its tokenizer."""
    try:
        tokenizer = components.instantiate("tokenizer", config.tokenizer)
    except UserError:
        return True  # Any template trains inline reasoning.
    if not isinstance(tokenizer, HFTokenizer):
        return True
    # A student with no template takes the teacher's.
    if tokenizer.template is None or trains_reasoning_field(tokenizer.template):
        return False
    logger.info(
        "The student's chat template has no place for reasoning, so it is written inline, in <think> tags."
    )
    return True


def _log_counts(counts: Counter[str], left_out: Counter[str], pattern: AnswerPattern | None) -> None:
    total = counts["answers"]
    logger.info(f"The teacher gave {total:,} answers, of {counts['tokens'] / total:,.1f} tokens on average.")
    if scored := counts["scored"]:
        logger.info(f"Exact match: {counts['right'] / scored:.1%} of the {scored:,} that have a reference.")
    elif pattern is not None:
        logger.warning("answer_pattern finds an answer in no reference, so the answers are not scored.")
    for reason, count in left_out.items():
        log = logger.info if reason == _WRONG else logger.warning  # The user asked for that filter.
        log(f"{count:,} of {total:,} answers are left out as {reason}.")
    warnings = {
        "unfinished": "are unfinished and kept. Training on them teaches the student to stop midway.",
        "had_control_tokens": "held special tokens inside their text, which are removed.",
        "too_long": "are longer than tokenizer.max_seq_len, even without their prompts. Raise it before you train.",
    }
    for key, sentence in warnings.items():
        if counts[key]:
            logger.warning(f"{counts[key]:,} answers {sentence}")
