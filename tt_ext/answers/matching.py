"""Exact match: `answer_pattern` extracts the final answer from a text, and equal strings or numbers match.

A form with two readings, such as 1,5 (a decimal or a list), is found whole but has no value: it equals only itself.
Answers in LaTeX are compared by math-verify.
"""

import decimal
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from tt_ext.answers import math_worker
from tt_ext.answers.responses import without_inline_reasoning
from tt_ext.errors import UserError

# No product is rounded, and unlike with `Fraction`, 1e999999999 costs no more than 1.
_EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)

_MINUS = "-\u2212\u2013\uff0d"  # also the Unicode minus, the en dash and the full-width hyphen
_SIGN = rf"[{_MINUS}+]"
_CURRENCY = r"\\?[$€£¥₹]"
_THIN_SPACE = r"(?:[\u00a0\u2009\u202f]|\\,)"
_VULGAR = {"½": "1/2", "⅓": "1/3", "⅔": "2/3", "¼": "1/4", "¾": "3/4", "⅕": "1/5", "⅛": "1/8"}
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")

_DIGITS = rf"(?:\d++(?:(?:[.,]|\{{,\}}|,\\!|(?:{_THIN_SPACE}|')(?=\d{{3}}(?!\d)))\d++)*+|(?<![\w.])\.\d++)"
_POWER = rf"(?:\^(?:\{{{_SIGN}?\d++\}}|{_SIGN}?\d++)|⁻?[⁰¹²³⁴-⁹]++)"
_TIMES = r" ?(?:[\u00d7x*·]|\\times|\\cdot) ?"
_TERM = rf"{_DIGITS}(?:[eE]{_SIGN}?\d++|{_TIMES}10{_POWER}|{_POWER})?"
_LATEX_FRACTION = rf"\\[dt]?frac(?:\{{({_SIGN}?{_DIGITS})\}}|(\d))(?:\{{({_DIGITS})\}}|(\d))"
_FRACTION = rf"(?:{_LATEX_FRACTION}|[{''.join(_VULGAR)}])"
# After a word or a bracket, a dash is a subtraction, a range or a hyphen.
_NUMBER = re.compile(
    rf"(?:(?<![\w)\]}}%-]){_SIGN}(?:{_CURRENCY})?)?"
    rf"(?:(?:\d++ ?)?{_FRACTION}|(?:\d++ (?=\d++/\d))?{_TERM}(?:[/\u2044]{_TERM})*+)(?:\\?%)?"
)

_PARTS = re.compile(
    rf"(?P<sign>{_SIGN}?)(?P<before>{_CURRENCY} ?)?(?P<late_sign>{_SIGN}?)(?P<size>.+?)"
    rf"(?: ?(?P<after>{_CURRENCY}|\\?%))?"
)
_MIXED = re.compile(r"(\d{1,100}) (\d{1,100})/(\d{1,100})")
_SCIENTIFIC = re.compile(rf"(.+?)(?:(?:[eE]|{_TIMES}10\^)\{{?([-+]?\d{{1,12}})\}}?)?")
# Each has the whole part, with its separators, and then any decimals.
_DECIMAL_FORMS = [
    re.compile(form)
    for form in (
        r"(?=\.?\d)(\d*)(?:\.(\d+))?",
        r"((?!0)\d{1,3}([, '])\d{3}(?:\2\d{3})*)(?:\.(\d+))?",
        r"((?!0)\d{1,2}(?:,\d\d)+,\d{3})(?:\.(\d+))?",  # Indian
        r"((?!0)\d{1,3}([. ])\d{3}(?:\2\d{3})*),(\d+)",  # European. With no comma, 1.000 is one.
    )
]
_WRAPPERS = (("**", "**"), ("$", "$"), ("\\(", "\\)"), ("`", "`"), ("\\boxed{", "}"))

MATH = "math"  # as `answer_pattern`, in place of a regular expression
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BETWEEN_BOXES = re.compile(r"(?:[ $,]|\\[(), ]|\\quad|\\text|[{}]|and|or)*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # An escaped brace opens no group.
_LATEX = re.compile(r"\\[a-zA-Z{]|[\^_]\{")
_COMMAND = re.compile(r"\\(?:text\w*|mathrm|mbox|begin|end)\{[^{}]*\}|\\[a-zA-Z]+")
_PROSE = re.compile(r"[^\W\d_]{2}[:,.]?\s+[\w$\\]|[\w$]\s+[^\W\d_]{2}|[\u3040-\u9fff]|\n")
_WORD = re.compile(r"(?:\\text\w*\{)? *([A-Za-z]{3,}) *\}?")
_GSM8K_ANSWER = re.compile(r"^#### *(.+)\Z", re.MULTILINE)


class _Number(NamedTuple):
    numerator: Decimal
    denominator: Decimal
    unit: str  # a currency's sign, "%", or nothing


def is_number(text: str) -> bool:
    return _parse(text) is not None


def are_equal_numbers(text: str, other: str) -> bool:
    """One side may leave the unit out. Data sets write 50% both as 50 and as 0.5, so it equals either."""
    a, b = _parse(text), _parse(other)
    if a is None or b is None or (a.unit and b.unit and a.unit != b.unit):
        return False
    if b.unit:
        a, b = b, a
    left, right = _EXACT.multiply(a.numerator, b.denominator), _EXACT.multiply(b.numerator, a.denominator)
    return left == right or ((a.unit, b.unit) == ("%", "") and left == _EXACT.multiply(right, 100))


def number_around(text: str, position: int) -> tuple[int, int]:
    """The span of the number that a cut at `position` would split. It is empty if there is none."""
    line_start = text.rfind("\n", 0, position) + 1
    for found in _NUMBER.finditer(text, line_start):
        if found.end() > position:
            return found.span() if found.start() < position else (position, position)
    return position, position


def _parse(text: str) -> _Number | None:
    text = text.strip().removesuffix(".").removesuffix(",")
    for opening, closing in _WRAPPERS:
        if text.startswith(opening) and text.endswith(closing):
            text = text[len(opening) : -len(closing)].strip().removesuffix(".")
    parts = _PARTS.fullmatch(_in_ascii(text))
    if parts is None or (parts["sign"] and parts["late_sign"]) or (parts["before"] and parts["after"]):
        return None
    size = parts["size"].strip()
    if mixed := _MIXED.fullmatch(size):
        whole, top, bottom = map(int, mixed.groups())
        size = f"{whole * bottom + top}/{bottom}" if top < bottom else ""
    above, slash, below = size.partition("/")
    numerator, denominator = _decimal(above.strip()), _decimal(below.strip() if slash else "1")
    if numerator is None or not denominator:
        return None
    is_negative = "-" in (parts["sign"], parts["late_sign"])
    unit = (parts["before"] or parts["after"] or "").strip("\\ ")
    return _Number(numerator.copy_negate() if is_negative else numerator, denominator, unit)


def _in_ascii(text: str) -> str:
    """Rewrites LaTeX and typography. NFKC would not do: it turns 2² into 22, and 1½ into 11/2."""

    def as_slash(found: re.Match[str]) -> str:
        fraction = _VULGAR.get(found[0]) or "/".join(part for part in found.groups() if part)
        return f" {fraction}" if text[found.start() - 1 : found.start()].isdecimal() else fraction

    plain = re.sub(_FRACTION, as_slash, text).replace("\u2044", "/")
    plain = re.sub("⁻?[⁰¹²³⁴-⁹]+", lambda found: f"^{found[0].translate(_SUPERSCRIPTS)}", plain)
    plain = re.sub(r"\{,\}|,\\!", ",", re.sub(f"[{_MINUS}]", "-", plain))
    return re.sub(_THIN_SPACE, " ", plain)


def _decimal(text: str) -> Decimal | None:
    parts = _SCIENTIFIC.fullmatch(f"1*{text}" if text.startswith("10^") else text)
    found = parts and next(filter(None, (form.fullmatch(parts[1]) for form in _DECIMAL_FORMS)), None)
    if not parts or not found:
        return None
    whole, decimals = re.sub(r"\D", "", found[1]), found.groups()[-1] or ""
    return Decimal(f"{whole}.{decimals}e{parts[2] or 0}")


class AnswerPattern:
    def __init__(self, pattern: str) -> None:
        try:
            self._regex = re.compile(pattern)
        except (re.error, OverflowError) as error:
            raise UserError(
                f"answer_pattern is {pattern}, which is not a regular expression: {error}. "
                "Correct it, and quote it for the shell, as in 'answer_pattern=-?\\d+'."
            ) from error
        # If so, it is meant for any text that is only a number, such as a reference, however that is written.
        self._takes_bare_numbers = self._regex.fullmatch("1234567890") is not None
        self.pattern = pattern

    def extract(self, text: str | None) -> str | None:
        """The last match after any reasoning: its first group that matched, or all of it if it has no group."""
        text = without_inline_reasoning(text or "")
        if self.pattern == MATH:
            return _mathematical_answer(text.strip())
        if self._takes_bare_numbers and is_number(text):
            return text.strip()
        groups = range(1, self._regex.groups + 1) or [0]
        for found in reversed(list(self._regex.finditer(text))):
            if (group := next((each for each in groups if (found[each] or "").strip()), None)) is not None:
                return (_with_whole_braces(found, group) or _with_whole_numbers(found, group)).strip()
        return None

    def matches(self, text: str | None, reference: str | None) -> bool:
        given, expected = self.extract(text), self.extract(reference)
        if given is None or expected is None:
            return False
        if given == expected:
            return True
        if is_number(given) and is_number(expected):  # math-verify rounds, so 1e-7 would equal 2e-7.
            return are_equal_numbers(given, expected)
        is_latex = self.pattern == MATH or "boxed" in self.pattern or _LATEX.search(f"{given} {expected}")
        if not is_latex:
            return False
        word, other = _WORD.fullmatch(given), _WORD.fullmatch(expected)
        if word and other:  # math-verify reads a word as a product, which equals its anagrams.
            return word[1].casefold() == other[1].casefold()
        return math_worker.are_equal(given, expected)

    def describe_miss(self, reference: str) -> str:
        """For a message about references in which the pattern finds no answer."""
        return (
            f"The pattern is {self._regex.pattern}, and one such reference ends with {reference[-80:]!r}. "
            "It must match the references as well as the models' answers."
        )


def default_pattern(texts: Sequence[str | None]) -> AnswerPattern | None:
    """The pattern for references or a teacher's answers, if most of those that exist put their result in a box."""
    boxed = [bool(_BOX.search(without_inline_reasoning(text))) for text in texts if text]
    return AnswerPattern(MATH) if 2 * sum(boxed) > len(boxed) else None


def _mathematical_answer(text: str) -> str | None:
    """math-verify searches only where no answer is marked: it would take `2\\sqrt{3}`, with no `$`, for 2."""
    if boxes := list(_BOX.finditer(text)):
        return _last_boxes(text, boxes)
    if (marked := _GSM8K_ANSWER.search(text)) and is_number(marked[1]):
        return marked[1]
    if text.count("$") - text.count("\\$") <= 2 and not _PROSE.search(_COMMAND.sub("#", text)):
        bare = text.removesuffix(".") if not text.endswith("\\right.") else text
        for opening, closing in (("$", "$"), ("\\(", "\\)"), ("\\[", "\\]")):
            if bare.startswith(opening) and bare.endswith(closing):
                bare = bare[len(opening) : -len(closing)]
        return bare.strip() or None
    return math_worker.find_answer(text)


def _last_boxes(text: str, boxes: Sequence[re.Match[str]]) -> str | None:
    """Boxes in a row, as in "\\boxed{1} or \\boxed{2}", are one answer. One that never closes is none."""
    contents: list[str] = []
    next_start = None
    for box in reversed(boxes):
        end = _closing_brace(text, box.end())
        if end is None or (
            next_start and not (end < next_start and _BETWEEN_BOXES.fullmatch(text, end, next_start))
        ):
            break
        contents.insert(0, text[box.end() : end].strip())
        next_start = box.start()
    return ", ".join(dict.fromkeys(filter(None, contents))) or None


def _closing_brace(text: str, start: int, depth: int = 1) -> int | None:
    """The position of the brace that closes the outermost of the `depth` groups that are open at `start`."""
    for token in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return token.start()
    return None


def _open_braces(text: str) -> int:
    tokens = _BRACE.findall(text)
    return tokens.count("{") - tokens.count("}")


def _with_whole_braces(found: re.Match[str], group: int) -> str | None:
    """The group's text up to the right brace, if the pattern took an inner one for it, as `\\{(.*?)\\}` does."""
    text, (start, end) = found.string, found.span(group)
    depth, is_escaped = _open_braces(found[group]), found[group].endswith("\\")
    if (
        (depth > 0 or is_escaped)
        and text[end : end + 1] == "}"
        and _open_braces(text[found.start() : start]) > 0
    ):
        closing = _closing_brace(text, start)
        return text[start:closing] if closing else None
    if depth > 0 and found[group].endswith("}") and (closing := _closing_brace(text, end, depth)):
        return text[start : closing + 1]
    return None


def _with_whole_numbers(found: re.Match[str], group: int) -> str:
    """The group's text, with the rest of a number that it cuts: `\\d+` must not read 27.0 as 0.

    A cut stays where the pattern asks for it: between two digits, or before text that it matches, as in `(\\d+)/10`.
    """
    text, (start, end) = found.string, found.span(group)
    if any(character.isdecimal() for character in found[group]):
        if start == found.start() and not text[max(start - 1, 0) : start + 1].isdecimal():
            start = number_around(text, start)[0]
        if end == found.end() and not text[end - 1 : end + 1].isdecimal():
            end = number_around(text, end)[1]
    return text[start:end]
