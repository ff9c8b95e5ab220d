"""Two vocabularies side by side: each token's bytes, the classes that tokens fall into, and what can follow a prefix.

A token is spelled as a str of symbols, so that it sorts, slices and hashes quickly: chr(0) to chr(255) are
bytes, `STOP_SYMBOL` is any of the model's stop tokens, and each other special token has a later one.
"""

import bisect
import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.errors import UserError
from tt_ext.losses.alignment import NUM_SYMBOLS, SPECIAL, STOP, SortedVocabulary, Vocabularies

STOP_SYMBOL = chr(STOP)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_CACHED_PREFIXES = 2**18


class SpecialSymbols(dict[str, str]):
    """From a special token's name to its symbol. Two models use one of these, so that equal names match."""

    def __missing__(self, name: str) -> str:
        self[name] = chr(SPECIAL + len(self))
        return self[name]


def to_symbols(text: str) -> str:
    return text.encode().decode("latin-1")


def _token_names(tokenizer: HFTokenizer, vocab_size: int) -> dict[int, str]:
    """By id, as the tokenizer's file writes them. The head's other rows are padding."""
    vocabulary = tokenizer.hf.backend_tokenizer.get_vocab(with_added_tokens=True)
    return {number: name for name, number in vocabulary.items() if number < vocab_size}


def _spell_tokens(tokenizer: HFTokenizer, names: dict[int, str], specials: SpecialSymbols) -> dict[int, str]:
    # Imported here: transformers is slow to import, and stock configs do not need it.
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    backend = tokenizer.hf.backend_tokenizer
    steps = {
        step["type"]: step
        for part in (backend.normalizer, backend.pre_tokenizer, backend.decoder)
        if part is not None
        for step in _steps(json.loads(part.__getstate__()))
    }
    is_byte_level = "ByteLevel" in steps
    has_byte_fallback = "ByteFallback" in steps or getattr(backend.model, "byte_fallback", False)
    marks_words = any(
        getattr(backend.model, name, None) for name in ("continuing_subword_prefix", "end_of_word_suffix")
    )
    if marks_words or not (is_byte_level or has_byte_fallback or "Metaspace" in steps):
        raise UserError(
            f"teacher_alignment=bytes cannot tell the bytes of the tokens of {tokenizer.source}: "
            "its tokenizer is neither byte-level BPE nor SentencePiece. Choose another model."
        )
    space = steps.get("Metaspace", {}).get("replacement", "\u2581")
    letters = {ord(letter): byte for byte, letter in bytes_to_unicode().items()}
    added, stops = backend.get_added_tokens_decoder(), set(tokenizer.stop_tokens)

    def spell(number: int, name: str) -> str:
        if number in stops:
            return STOP_SYMBOL
        # Some files list the byte tokens among the added ones too.
        if not is_byte_level and has_byte_fallback and (byte := _BYTE_TOKEN.fullmatch(name)):
            return chr(int(byte[1], 16))
        if not name or (number in added and added[number].special):
            return specials[name]
        if not is_byte_level:
            return to_symbols(name.replace(space, " "))
        # An added token that is not special, such as <think> or a run of spaces, is its own text.
        if number in added or not letters.keys() >= set(map(ord, name)):
            return to_symbols(name)
        return name.translate(letters)

    return {number: spell(number, name) for number, name in sorted(names.items())}


def _steps(part: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield part
    for key in ("normalizers", "pretokenizers", "decoders"):
        for step in part.get(key, ()):
            yield from _steps(step)


def shown(symbols: str, specials: SpecialSymbols) -> str:
    """For a person: quoted, with control characters and the bytes of partial characters escaped."""
    if symbols == STOP_SYMBOL:
        return "<stop>"
    if symbols > STOP_SYMBOL:
        return repr(next(name for name, symbol in specials.items() if symbol == symbols))
    text = repr(symbols.encode("latin-1").decode(errors="surrogateescape"))
    # surrogateescape writes the byte 0xNN as U+DCNN. The first alternative skips an escaped backslash.
    return re.sub(r"\\\\|\\udc(..)", lambda found: f"\\x{found[1]}" if found[1] else found[0], text)


class Prefix(NamedTuple):
    """The tokens that begin with some bytes. The sets of symbols are bit masks."""

    first: int  # in the sorted vocabulary
    num_tokens: int
    is_token: bool
    next_symbols: int  # those that follow it in any token
    completing_symbols: int  # those that make a whole token when added to it


class ByteVocabulary:
    """One model's tokens by their symbols."""

    def __init__(self, spelled: dict[int, str], vocab_size: int, unknown: str) -> None:
        """`unknown` stands for a padding id in the data, and matches nothing of the other model's."""
        self.spelled = spelled
        self._by_id = [spelled.get(number, unknown) for number in range(vocab_size)]
        self.ids = sorted(spelled, key=spelled.__getitem__)
        self._sorted = [spelled[number] for number in self.ids]
        self._lengths = np.array([len(token) for token in self._sorted])
        self._starts = (self._lengths + 1).cumsum() - (self._lengths + 1)
        joined = "".join(token + "\0" for token in self._sorted).encode("utf-32-le", "surrogatepass")
        self._symbols = np.frombuffer(joined, np.int32).clip(max=SPECIAL).astype(np.int16)
        self._symbols[self._starts + self._lengths] = -1
        self.prefix = functools.lru_cache(_CACHED_PREFIXES)(self._prefix)

    def spell(self, ids: Sequence[int]) -> list[str]:
        return [self._by_id[number] for number in ids]

    def id_of(self, symbols: str) -> int | None:
        prefix = self.prefix(symbols)
        return self.ids[prefix.first] if prefix.is_token else None

    def tables(self, classes: dict[int, int]) -> SortedVocabulary:
        first_symbols = self._symbols[self._starts].astype(np.int64)
        arrays = (
            np.array(self.ids),
            np.array([classes[number] for number in self.ids]),
            self._symbols,
            self._starts,
            first_symbols,
            np.bincount(first_symbols, minlength=NUM_SYMBOLS),
        )
        return SortedVocabulary(*map(torch.from_numpy, arrays))

    def _prefix(self, symbols: str) -> Prefix:
        first = bisect.bisect_left(self._sorted, symbols)
        tokens = slice(first, bisect.bisect_left(self._sorted, symbols + chr(0x10FFFF), first))
        following = self._symbols[self._starts[tokens] + len(symbols)]
        completing = following[self._lengths[tokens] == len(symbols) + 1]
        is_token = len(following) > 0 and bool(following[0] < 0)
        return Prefix(first, len(following), is_token, _bit_mask(following), _bit_mask(completing))


def _bit_mask(symbols: np.ndarray) -> int:
    return sum(1 << symbol for symbol in set(symbols.tolist()) if symbol >= 0)


class VocabularyPair:
    """A class is a token that both models have. Every token belongs to the longest class that it begins with."""

    def __init__(
        self,
        student: dict[int, str],
        teacher: dict[int, str],
        vocab_sizes: tuple[int, int],
        specials: SpecialSymbols,
        same_tokens: dict[int, int] | None = None,
    ) -> None:
        """`student` and `teacher` spell each id.

        `same_tokens` maps the student's ids to the teacher's, if the vocabularies differ in nothing else. Each
        token is then a class of its own, even if another has the same bytes or is a stop token too.
        """
        self.student = ByteVocabulary(student, vocab_sizes[0], specials["<no token of the student>"])
        self.teacher = ByteVocabulary(teacher, vocab_sizes[1], specials["<no token of the teacher>"])
        self.specials, self.same_tokens = specials, same_tokens
        self.shared = set(student.values()) & set(teacher.values())
        if same_tokens is None:
            class_names = sorted(self.shared)
            numbers = {name: number for number, name in enumerate(class_names)}
            student_classes, teacher_classes = (
                {token: numbers.get(self.class_of(name), len(numbers)) for token, name in spelled.items()}
                for spelled in (student, teacher)
            )
        else:
            class_names = [student[token] for token in same_tokens]
            student_classes = {token: number for number, token in enumerate(same_tokens)}
            teacher_classes = {token: number for number, token in enumerate(same_tokens.values())}
        self.tables = Vocabularies(
            self.student.tables(student_classes),
            self.teacher.tables(teacher_classes),
            torch.tensor([*(min(ord(name[0]), SPECIAL) for name in class_names), SPECIAL]),
        )

    @classmethod
    def of(cls, student: HFTokenizer, teacher: HFTokenizer, vocab_sizes: tuple[int, int]) -> "VocabularyPair":
        """`vocab_sizes` are those of the student's and the teacher's heads."""
        student_names, teacher_names = map(_token_names, (student, teacher), vocab_sizes)
        # With other stop tokens, the teacher would teach the student an ending that its template never writes.
        has_same_tokens = sorted(student_names.values()) == sorted(teacher_names.values()) and (
            student_names.get(student.end_of_turn_id) == teacher_names.get(teacher.end_of_turn_id)  # type: ignore[arg-type]
        )
        specials = SpecialSymbols()
        of_student = _spell_tokens(student, student_names, specials)
        of_teacher = _spell_tokens(teacher, teacher_names, specials)
        if not has_same_tokens:
            return cls(of_student, of_teacher, vocab_sizes, specials)

        teacher_ids = {name: number for number, name in teacher_names.items()}
        same_tokens = {number: teacher_ids[name] for number, name in sorted(student_names.items())}
        if vocab_sizes[0] == vocab_sizes[1]:  # The ordinary loss then compares the padding too.
            padding = (
                sorted(set(range(vocab_sizes[0])) - names.keys()) for names in (student_names, teacher_names)
            )
            for in_student, in_teacher in zip(*padding, strict=True):
                of_student[in_student], same_tokens[in_student] = (
                    specials[f"<padding {in_student}>"],
                    in_teacher,
                )
        # One spelling for both, whichever further stop tokens each checkpoint lists.
        of_teacher = {same_tokens[number]: symbols for number, symbols in of_student.items()}
        return cls(of_student, of_teacher, vocab_sizes, specials, same_tokens)

    def class_of(self, token: str) -> str:
        """Its longest prefix that both models have as a token. Empty for the residual class."""
        while token and token not in self.shared:
            token = token[:-1]
        return token
