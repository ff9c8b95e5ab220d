"""What `generate` wrote, in a few figures and examples. Its memory does not grow with the number of answers."""

import heapq
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from tt_ext.answers.journal import Entry
from tt_ext.answers.metrics import repeats_itself
from tt_ext.runtime.logging import logger

_MOST_TRACKED = 2**18  # distinct answers. Beyond that, duplicates are estimated.
_MOST_COMMON = 64  # candidates for the commonest answer
_EXAMPLES = 3
_SHOWN = 300  # characters of a text
_WORRYING_SHARE = 0.1


@dataclass(frozen=True)
class GenerateResult:
    """Of the answers that are in `output`. Every rank gets the same."""

    output: Path
    written: int
    left_out: dict[str, int]  # by reason
    duplicates: int  # answers that equal an earlier one, but for white space and reasoning
    duplicates_are_estimated: bool
    repetitive: int  # answers that repeat themselves
    lengths: dict[str, float]  # `min`, `median`, `mean`, `p95` and `max`, in the teacher's tokens
    examples: list[dict[str, Any]]  # a few rows, as they are written


class Summary:
    def __init__(self) -> None:
        self._written = self._repetitive = 0
        self._lengths: Counter[int] = Counter()
        # The hashes whose lowest `_level` bits are 0. Each stands for 2**_level distinct answers.
        self._hashes: set[int] = set()
        self._level = 0
        self._common: Counter[int] = Counter()
        self._texts: dict[int, str] = {}
        self._examples: list[tuple[int, int, str]] = []

    def add(self, entry: Entry, line: str) -> None:
        """`line` is its row, as it is written."""
        self._written += 1
        self._lengths[entry.length] += 1
        text = _text_of(entry.answer)
        self._repetitive += repeats_itself(text) or repeats_itself(entry.answer.get("reasoning_content", ""))
        key = xxhash.xxh3_64_intdigest(text.encode(errors="backslashreplace"))
        self._count_distinct(key)
        self._count_common(key, text)
        # A draw that is the same whenever the file is.
        draw = xxhash.xxh3_64_intdigest(str(self._written).encode())
        push = heapq.heappush if len(self._examples) < _EXAMPLES else heapq.heappushpop
        push(self._examples, (draw, self._written, line))

    def _count_distinct(self, key: int) -> None:
        if key % 2**self._level == 0:
            self._hashes.add(key)
        if len(self._hashes) > _MOST_TRACKED:
            self._level += 1
            self._hashes = {each for each in self._hashes if each % 2**self._level == 0}

    def _count_common(self, key: int, text: str) -> None:
        """Misra and Gries's method, whose counts are lower bounds."""
        self._common[key] += 1
        self._texts.setdefault(key, text[: _SHOWN + 1])
        if len(self._common) > _MOST_COMMON:
            self._common -= Counter(self._common.keys())
            self._texts = {each: self._texts[each] for each in self._common}

    def result(self, output: Path, left_out: dict[str, int]) -> GenerateResult:
        lengths, count = self._lengths, self._written
        return GenerateResult(
            output=output,
            written=count,
            left_out=left_out,
            duplicates=max(0, count - len(self._hashes) * 2**self._level),
            duplicates_are_estimated=self._level > 0,
            repetitive=self._repetitive,
            lengths={
                "min": min(lengths),
                "median": self._quantile(0.5),
                "mean": sum(length * times for length, times in lengths.items()) / count,
                "p95": self._quantile(0.95),
                "max": max(lengths),
            },
            examples=[
                json.loads(line) for _, _, line in sorted(self._examples, key=lambda example: example[1])
            ],
        )

    def _quantile(self, share: float) -> int:
        seen = 0
        return next(
            n for n in sorted(self._lengths) if (seen := seen + self._lengths[n]) >= share * self._written
        )

    def log(self, result: GenerateResult) -> None:
        for row in result.examples:
            asked = next((x for x in reversed(row["messages"]) if x["role"] == "user"), row["messages"][0])
            logger.info(
                f"\nPrompt: {_short(_text_of(asked))}\nAnswer: {_short(_text_of(row['messages'][-1]))}"
            )
        lengths, total = result.lengths, result.written
        logger.info(
            f"\nThe written answers have {lengths['min']:,} to {lengths['max']:,} tokens. The median is "
            f"{lengths['median']:,}, and 95% have at most {lengths['p95']:,}."
        )
        about = "about " if result.duplicates_are_estimated else ""
        duplicates = f"{about}{result.duplicates:,} of {total:,} answers are duplicates of an earlier one."
        for key, times in self._common.most_common(1):
            if times > 1:
                duplicates += f" This one is there at least {times:,} times: {_short(self._texts[key])!r}."
        if result.duplicates > _WORRYING_SHARE * total:
            logger.warning(
                f"{duplicates} Unless the task has few possible answers, vary the prompts or raise "
                "generate.temperature."
            )
        else:
            logger.info(duplicates[0].upper() + duplicates[1:])
        repetitive = f"{result.repetitive:,} of {total:,} answers repeat themselves."
        if result.repetitive > _WORRYING_SHARE * total:
            logger.warning(f"{repetitive} The student would learn that. Try another temperature or teacher.")
        else:
            logger.info(repetitive)


def _text_of(message: dict[str, Any]) -> str:
    calls = [json.dumps(call.get("function"), ensure_ascii=False) for call in message.get("tool_calls") or ()]
    return " ".join(" ".join([message["content"], *calls]).split())


def _short(text: str) -> str:
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."
