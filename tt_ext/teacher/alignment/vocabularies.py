"""Two vocabularies side by side: the classes that their tokens fall into, and what can follow each prefix."""

import bisect
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.losses.alignment import NUM_SYMBOLS, SPECIAL, SortedVocabulary, Vocabularies
from tt_ext.teacher.alignment.token_bytes import SpecialSymbols, spell_tokens, token_names

_CACHED_PREFIXES = 2**18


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
        student_names, teacher_names = map(token_names, (student, teacher), vocab_sizes)
        # With other stop tokens, the teacher would teach the student an ending that its template never writes.
        has_same_tokens = sorted(student_names.values()) == sorted(teacher_names.values()) and (
            student_names.get(student.end_of_turn_id) == teacher_names.get(teacher.end_of_turn_id)  # type: ignore[arg-type]
        )
        specials = SpecialSymbols()
        of_student = spell_tokens(student, student_names, specials)
        of_teacher = spell_tokens(teacher, teacher_names, specials)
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
