"""Does a token id mean the same to the teacher as to the student?"""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field

from tt_ext.errors import UserError
from tt_ext.teacher.interface import ModelProfile
from tt_ext.teacher.tokenizer_files import Vocabulary, read_chat_template, read_vocabulary
from tt_ext.utils.logging import logger

_PROBES = (
    "The quick brown fox doesn't jump; I'LL say it's 1234567890 o'clock, or 3.14159 in 2024.",
    "  two spaces,   three\tand a tab\r\n\r\nWindows lines\n\n\nend ",
    "def f(x_1):\n    return {'a': x_1 ** 2}  # ok!!!\n",
    "caf\u00e9 cafe\u0301 \ufb01n \uff21\uff22 Stra\u00dfe"
    " \u041f\u0440\u0438\u0432\u0435\u0442 \u4f60\u597d \U0001f600",
)
_HINT = "Choose a teacher from the student's own family, with the same tokenizer."


@dataclass(frozen=True)
class VocabMatch:
    """How the ids of a teacher that passed the check relate to the student's."""

    shared_vocab_size: (
        int | None
    )  # The divergence is over this many logits. None if the heads are the same size.
    num_real_tokens: int  # Ids from here on are padding, or unknown to one of the two.
    conflicts: dict[int, str] = field(default_factory=dict)  # ids that the data must not use, and why

    def shared_ids(self) -> list[int]:
        """The ids that mean the same to both models, and so may be sampled."""
        return [token for token in range(self.num_real_tokens) if token not in self.conflicts]


def check_pair(
    student: ModelProfile, teacher: ModelProfile, ours: Vocabulary | None, max_seq_len: int | None
) -> VocabMatch:
    """Reads configs and tokenizer files only. `ours` is the vocabulary that the data is tokenised with."""
    theirs = read_vocabulary(teacher.folder)
    narrower = min(student.vocab_size, teacher.vocab_size)
    same_width = student.vocab_size == teacher.vocab_size
    if ours is not None and theirs is not None:
        conflicts = compare(ours, theirs, f"the student {student.label}", f"the teacher {teacher.label}")
        # A tiktoken file may stand alone, without the special tokens that follow its own.
        sizes = [v.size for v in (ours, theirs) if v.special] or [narrower]
        real = min(narrower, *sizes)
    elif same_width:
        logger.warning(
            f"{(teacher if ours else student).label} has no tokenizer files, so only the sizes were compared."
        )
        conflicts, real = {}, narrower
    else:
        raise UserError(
            f"The student {student.label} has {student.vocab_size:,} output rows and the teacher {teacher.label} "
            f"{teacher.vocab_size:,}, and {(teacher if ours else student).label} has no tokenizer files to show "
            "that the rest is padding. Download its tokenizer into that folder."
        )
    if not same_width:
        logger.info(
            f"Vocabulary: the same tokens, but heads of {student.vocab_size:,} (student) and "
            f"{teacher.vocab_size:,} (teacher) rows. The divergence is over the {real:,} real tokens, not the padding."
        )
    if conflicts:
        logger.warning(
            f"{len(conflicts)} special or added tokens differ, so the data must not use them: {_few(conflicts)}."
        )
    _warn_of_odd_pairs(student, teacher, max_seq_len)
    return VocabMatch(None if same_width else real, real, conflicts)


def compare(ours: Vocabulary, theirs: Vocabulary, our_name: str, their_name: str) -> dict[int, str]:
    """Refuses different tokenizers. Returns the special or added ids that differ."""

    def difference(number: int) -> str:
        mine, other = (repr(v.tokens[number]) if number in v.tokens else "no token" for v in (ours, theirs))
        return (
            f"id {number} is {mine} to the {our_name.split()[1]} but {other} to the {their_name.split()[1]}"
        )

    def is_ordinary(number: int) -> bool:
        return any(number in v.tokens and number not in v.special for v in (ours, theirs))

    differing = sorted(
        n for n in ours.tokens.keys() | theirs.tokens.keys() if ours.tokens.get(n) != theirs.tokens.get(n)
    )
    if ordinary := [number for number in differing if is_ordinary(number)]:
        raise UserError(
            f"The tokenizers differ: {our_name} has {len(ours.tokens):,} tokens, {their_name} has "
            f"{len(theirs.tokens):,}, and {len(ordinary):,} ids mean different things:\n"
            + "".join(f"  {difference(number)}\n" for number in ordinary[:4])
            + _HINT
        )
    _compare_splitting(ours, theirs, our_name, their_name)
    is_listed = all(v.special or v.kind != "tiktoken" for v in (ours, theirs))
    return {number: difference(number) for number in differing if is_listed}


def _compare_splitting(ours: Vocabulary, theirs: Vocabulary, our_name: str, their_name: str) -> None:
    """By what the two do to text: files that are written differently often split alike."""
    refusal = (
        f"{our_name} and {their_name} have the same {len(ours.tokens):,} tokens, but split text differently"
    )
    comparable = type(ours.rules) is type(theirs.rules) is list or ours.kind == theirs.kind
    same_rules = not comparable or ours.rules is None or theirs.rules is None or ours.rules == theirs.rules
    if ours.kind != theirs.kind or ours.encode is None or theirs.encode is None:
        if not same_rules and {ours.kind, theirs.kind} == {"tokenizer.json", "vocab.json"}:
            raise UserError(f"The tokenizers differ: {refusal}: their merges are not the same.\n{_HINT}")
        return
    for text in _probe_texts(ours, thorough=not same_rules):
        if (mine := ours.encode(text)) != (other := theirs.encode(text)):
            at = next((i for i, pair in enumerate(zip(mine, other, strict=False)) if pair[0] != pair[1]), 0)
            shown = [
                [v.tokens.get(n) for n in ids[at : at + 4]] for v, ids in ((ours, mine), (theirs, other))
            ]
            raise UserError(f"The tokenizers differ: {refusal}:\n  {shown[0]} against {shown[1]}\n{_HINT}")
    if not same_rules:
        logger.warning(
            f"the merges in {ours.file} and {theirs.file} differ, though no text was found that they split apart."
        )


def _probe_texts(vocabulary: Vocabulary, thorough: bool) -> Iterator[str]:
    yield from _PROBES
    assert vocabulary.decode is not None
    # Text made of the tokens themselves reaches rules that no fixed sentence does.
    ordinary = sorted(vocabulary.tokens.keys() - vocabulary.special)
    random.Random(0).shuffle(ordinary)
    chosen = (ordinary * 8)[: max(20_000, len(ordinary))] if thorough else ordinary[:2000]
    yield from (vocabulary.decode(chosen[start : start + 50]) for start in range(0, len(chosen), 50))
    if thorough:
        yield from (vocabulary.decode([number]) for number in ordinary)


def _warn_of_odd_pairs(student: ModelProfile, teacher: ModelProfile, max_seq_len: int | None) -> None:
    if (
        student.folder.resolve() == teacher.folder.resolve()
        and student.adapter_folder == teacher.adapter_folder
    ):
        logger.warning(
            f"the teacher is the student's own checkpoint, {teacher.label}, so it has nothing to teach."
        )
    elif teacher.num_params and student.num_params and teacher.num_params < student.num_params:
        logger.warning(
            f"the teacher ({teacher.num_params:,} parameters) is smaller than the student ({student.num_params:,}). "
            "Are they the wrong way round?"
        )
    templates = [read_chat_template(model.folder) for model in (student, teacher)]
    if all(templates) and templates[0] != templates[1]:
        logger.warning(
            "the chat templates differ. Both models read chats in the student's, which is new to the teacher."
        )
    if max_seq_len and teacher.max_positions and teacher.max_positions < max_seq_len:
        logger.warning(
            f"the teacher's context is {teacher.max_positions:,} tokens, less than max_seq_len {max_seq_len:,}. "
            "It will teach badly past that point: lower tokenizer.max_seq_len."
        )


def _few(conflicts: dict[int, str]) -> str:
    shown, rest = list(conflicts.values())[:3], [str(number) for number in conflicts][3:]
    return "; ".join(shown) + (f"; also ids {', '.join(rest[:8])}" + " ..." * (len(rest) > 8) if rest else "")
