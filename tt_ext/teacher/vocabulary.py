"""Does a token id mean the same to the teacher as to the student?

A vocabulary is read from the files themselves: tokenizer.json, vocab.json with merges, SentencePiece or tiktoken.
"""

import base64
import functools
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
import tokenizers

from tt_ext.data.corpus import Corpus
from tt_ext.errors import UserError, first_line
from tt_ext.runtime.files import read_json
from tt_ext.runtime.logging import logger
from tt_ext.teacher.interface import ModelProfile

_CANDIDATES = ("tokenizer.json", "vocab.json", "tokenizer.model", "*.tiktoken", "original/tokenizer.model")
# An empty file that marks a tokenizer.json as converted from a GGUF file.
FROM_GGUF = "tokenizer_from_gguf"


@dataclass(frozen=True)
class Vocabulary:
    file: Path
    tokens: dict[int, str]  # every token; raw bytes are written as byte-level BPE writes them
    special: set[int]  # control and added tokens
    kind: str  # the file format; only encoders of the same format are compared on text
    rules: Any = None  # merges or scores
    encode: Callable[[str], list[int]] | None = field(default=None, repr=False)
    decode: Callable[[list[int]], str] | None = field(default=None, repr=False)

    @property
    def size(self) -> int:
        return max(self.tokens) + 1


def find_tokenizer_file(folder: Path) -> Path | None:
    return next((file for pattern in _CANDIDATES for file in sorted(folder.glob(pattern))), None)


def read_vocabulary(path: Path) -> Vocabulary | None:
    """From a file, or from the most informative one in a folder. None if there is none."""
    file = path if path.is_file() else find_tokenizer_file(path)
    if file is None:
        return None
    try:
        vocabulary = _reader_of(file)(file)
        added = _added_beside(file)
        if not vocabulary.tokens:
            raise ValueError("it holds no token")
    except UserError:
        raise
    except Exception as error:  # tokenizers and sentencepiece raise bare Exceptions.
        raise UserError(
            f"Cannot read the tokenizer {file}: {first_line(error)}. Download it again."
        ) from error
    vocabulary.tokens.update(
        {number: text for number, text in added.items() if number not in vocabulary.tokens}
    )
    vocabulary.special.update(added)
    return vocabulary


def read_chat_template(folder: Path) -> Any:
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8")
    settings = folder / "tokenizer_config.json"
    return read_json(settings).get("chat_template") if settings.is_file() else None


def _reader_of(file: Path) -> Callable[[Path], Vocabulary]:
    if file.suffix == ".json":
        return _vocab_and_merges if "vocab" in file.name else _tokenizer_json
    with file.open("rb") as stream:
        return _tiktoken if re.fullmatch(rb"[\w+/=]+ \d+\s*", stream.readline(200)) else _sentencepiece


def _tokenizer_json(file: Path) -> Vocabulary:
    fields = read_json(file)
    model, added = (
        fields["model"],
        {token["id"]: token["content"] for token in fields.get("added_tokens") or ()},
    )
    if isinstance(model["vocab"], list):
        tokens, rules = {number: piece for number, (piece, _) in enumerate(model["vocab"])}, model["vocab"]
    else:
        tokens = {number: piece for piece, number in model["vocab"].items()}
        rules = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.get("merges") or ()]
    tokenizer = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    if file.with_name(FROM_GGUF).is_file():
        # Such a file has the right tokens, but transformers has to guess some of the rules for splitting text.
        return _with_encoder(file, tokens | added, set(added), "gguf", None, tokenizer)
    return _with_encoder(file, tokens | added, set(added), "tokenizer.json", rules, tokenizer)


def _vocab_and_merges(file: Path) -> Vocabulary:
    ids, merges_file = read_json(file), file.with_name("merges.txt")
    tokens = {number: piece for piece, number in ids.items()}
    control = {number for number, piece in tokens.items() if re.fullmatch(r"<\|.+\|>", piece)}
    if not merges_file.is_file():
        return Vocabulary(file, tokens, control, "vocab.json")
    lines = merges_file.read_text(encoding="utf-8-sig").splitlines()
    merges = [line for line in lines if line and not line.startswith("#version")]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, [line.partition(" ")[::2] for line in merges])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return _with_encoder(file, tokens, control, "vocab.json", merges, tokenizer)


def _with_encoder(
    file: Path, tokens: dict[int, str], special: set[int], kind: str, rules: Any, tokenizer: Any
) -> Vocabulary:
    tokenizer.no_truncation()
    tokenizer.no_padding()

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False).ids

    return Vocabulary(file, tokens, special, kind, rules, encode, tokenizer.decode)


def _sentencepiece(file: Path) -> Vocabulary:
    model = sentencepiece.SentencePieceProcessor(model_file=str(file))
    ids = range(model.get_piece_size())
    special = {n for n in ids if model.is_control(n) or model.is_unknown(n) or model.is_unused(n)}
    tokens, scores = {n: model.id_to_piece(n) for n in ids}, tuple(model.get_score(n) for n in ids)
    return Vocabulary(file, tokens, special, "sentencepiece", scores, model.encode, model.decode)


def _tiktoken(file: Path) -> Vocabulary:
    """A token's rank is also its merge priority, so two files with the same tokens have the same merges."""
    letters = _byte_letters()
    pairs = (line.split() for line in file.read_bytes().splitlines() if line.strip())
    tokens = {int(rank): "".join(letters[byte] for byte in base64.b64decode(piece)) for piece, rank in pairs}
    return Vocabulary(file, tokens, set(), "tiktoken")


@functools.cache
def _byte_letters() -> dict[int, str]:
    """Byte-level BPE writes a printable byte as itself, and the others, in order, from U+0100."""
    unprintable = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    return {byte: chr(256 + unprintable.index(byte) if byte in unprintable else byte) for byte in range(256)}


def _added_beside(file: Path) -> dict[int, str]:
    added: dict[int, str] = {}
    if (listing := file.with_name("added_tokens.json")).is_file():
        added |= {number: text for text, number in read_json(listing).items()}
    if (settings := file.with_name("tokenizer_config.json")).is_file():
        entries = read_json(settings).get("added_tokens_decoder") or {}
        added |= {int(number): entry["content"] for number, entry in entries.items()}
    return added


_PROBES = (
    "The quick brown fox doesn't jump; I'LL say it's 1234567890 o'clock, or 3.14159 in 2024.",
    "  two spaces,   three\tand a tab\r\n\r\nWindows lines\n\n\nend ",
    "def f(x_1):\n    return {'a': x_1 ** 2}  # ok!!!\n",
    "caf\u00e9 cafe\u0301 \ufb01n \uff21\uff22 Stra\u00dfe"
    " \u041f\u0440\u0438\u0432\u0435\u0442 \u4f60\u597d \U0001f600",
)
_BLOCK_TOKENS = 2**24  # of a token store, checked at once
_HINT = (
    "Choose a teacher with the student's tokenizer, or distil across tokenizers with teacher_alignment=bytes."
)


@dataclass(frozen=True)
class VocabMatch:
    """How the ids of a teacher that passed the check relate to the student's."""

    # The divergence is over this many logits. None if the heads are the same size.
    shared_vocab_size: int | None
    num_real_tokens: int  # Ids from here on are padding, or unknown to one of the two.
    conflicts: dict[int, str] = field(default_factory=dict)  # ids that the data must not use, and why

    @classmethod
    def of_student(cls, student: ModelProfile, vocabulary: Vocabulary | None) -> "VocabMatch":
        """Where no teacher reads the student's ids."""
        return cls(None, min(student.vocab_size, vocabulary.size) if vocabulary else student.vocab_size)

    def shared_ids(self) -> list[int]:
        """The ids that mean the same to both models, and so may be sampled."""
        return [token for token in range(self.num_real_tokens) if token not in self.conflicts]


def check_pair(student: ModelProfile, teacher: ModelProfile, student_vocab: Vocabulary | None) -> VocabMatch:
    """Reads configs and tokenizer files only. `student_vocab` is the vocabulary that the data is tokenised with."""
    teacher_vocab = read_vocabulary(teacher.folder)
    no_tokenizer = f"{(teacher if student_vocab else student).label} has no tokenizer files"
    smaller_size = min(student.vocab_size, teacher.vocab_size)
    same_size = student.vocab_size == teacher.vocab_size
    if student_vocab is not None and teacher_vocab is not None:
        conflicts = compare(
            student_vocab, teacher_vocab, {"student": student.label, "teacher": teacher.label}
        )
        # A tiktoken file may stand alone, without the special tokens that follow its own.
        sizes = [v.size for v in (student_vocab, teacher_vocab) if v.special] or [smaller_size]
        real = min(smaller_size, *sizes)
    elif same_size:
        logger.warning(f"{no_tokenizer}, so only the sizes were compared.")
        conflicts, real = {}, smaller_size
    else:
        raise UserError(
            f"The student {student.label} has {student.vocab_size:,} logits and the teacher {teacher.label} "
            f"{teacher.vocab_size:,}, and {no_tokenizer} to show "
            "that the rest is padding. Download its tokenizer into that folder."
        )
    if not same_size:
        logger.info(
            f"Vocabulary: the same tokens, but heads of {student.vocab_size:,} (student) and "
            f"{teacher.vocab_size:,} (teacher) logits. The divergence is over the "
            f"{real:,} real tokens, not the padding."
        )
    if conflicts:
        logger.info(
            f"Vocabulary: {len(conflicts)} special or added tokens differ, so they are never sampled, and data that "
            f"uses them is refused: {_summarize(conflicts)}."
        )
    warn_if_smaller(student, teacher)
    return VocabMatch(None if same_size else real, real, conflicts)


def compare(first: Vocabulary, second: Vocabulary, labels: dict[str, str]) -> dict[int, str]:
    """Refuses different tokenizers. Returns the special or added ids that differ.

    `labels` has each one's role, such as "student", and its source, in the order of the arguments.
    """
    first_role, second_role = labels
    first_name, second_name = (f"the {role} {label}" for role, label in labels.items())

    def difference(number: int) -> str:
        in_first, in_second = (
            repr(v.tokens[number]) if number in v.tokens else "no token" for v in (first, second)
        )
        return f"id {number} is {in_first} to the {first_role} but {in_second} to the {second_role}"

    def is_ordinary(number: int) -> bool:
        return any(number in v.tokens and number not in v.special for v in (first, second))

    differing = sorted(
        n for n in first.tokens.keys() | second.tokens.keys() if first.tokens.get(n) != second.tokens.get(n)
    )
    if ordinary := [number for number in differing if is_ordinary(number)]:
        raise UserError(
            f"The tokenizers differ: {first_name} has {len(first.tokens):,} tokens, {second_name} has "
            f"{len(second.tokens):,}, and {len(ordinary):,} ids mean different things:\n"
            + "".join(f"  {difference(number)}\n" for number in ordinary[:4])
            + _HINT
        )
    _compare_splitting(first, second, first_name, second_name)
    is_listed = all(v.special or v.kind != "tiktoken" for v in (first, second))
    return {number: difference(number) for number in differing if is_listed}


def _compare_splitting(first: Vocabulary, second: Vocabulary, first_name: str, second_name: str) -> None:
    """Compares how both tokenise text, since files that are written differently often tokenise alike."""
    refusal = f"{first_name} and {second_name} have the same {len(first.tokens):,} tokens, but split text differently"
    comparable = type(first.rules) is type(second.rules) is list or first.kind == second.kind
    same_rules = not comparable or first.rules is None or second.rules is None or first.rules == second.rules
    if first.kind != second.kind or first.encode is None or second.encode is None:
        if not same_rules and {first.kind, second.kind} == {"tokenizer.json", "vocab.json"}:
            raise UserError(f"The tokenizers differ: {refusal}: their merges are not the same.\n{_HINT}")
        return
    for text in _probe_texts(first, thorough=not same_rules):
        if (in_first := first.encode(text)) != (in_second := second.encode(text)):
            at = next(
                (i for i, pair in enumerate(zip(in_first, in_second, strict=False)) if pair[0] != pair[1]), 0
            )
            shown = [
                [v.tokens.get(n) for n in ids[at : at + 4]]
                for v, ids in ((first, in_first), (second, in_second))
            ]
            raise UserError(f"The tokenizers differ: {refusal}:\n  {shown[0]} against {shown[1]}\n{_HINT}")
    if not same_rules:
        logger.warning(
            f"the merges in {first.file} and {second.file} differ, though no text was found that shows it."
        )


def _probe_texts(vocabulary: Vocabulary, thorough: bool) -> Iterator[str]:
    yield from _PROBES
    assert vocabulary.decode is not None
    # Text made of the vocabulary's own tokens exercises merge rules that fixed sentences would miss.
    ordinary = sorted(vocabulary.tokens.keys() - vocabulary.special)
    random.Random(0).shuffle(ordinary)
    chosen = (ordinary * 8)[: max(20_000, len(ordinary))] if thorough else ordinary[:2000]
    yield from (vocabulary.decode(chosen[start : start + 50]) for start in range(0, len(chosen), 50))
    if thorough:
        yield from (vocabulary.decode([number]) for number in ordinary)


def check_own_ids(corpora: Sequence[Corpus], teacher_id: str, role: str, vocab_size: int) -> None:
    """For one teacher's documents, in the tokens of a model that has a tokenizer or template of its own."""
    if found := first_unknown_id(corpora, teacher_id, vocab_size):
        raise UserError(
            f"{found[1]} has id {found[0]} in the {role}'s tokenizer, but the {role} has only {vocab_size:,} "
            "embeddings. Use the tokenizer that came with its weights."
        )


def check_shared_ids(corpora: Sequence[Corpus], teacher_id: str, match: VocabMatch, vocab_size: int) -> None:
    """`vocab_size` is the smaller of the two models'."""
    if found := first_unknown_id(corpora, teacher_id, vocab_size, list(match.conflicts)):
        token, origin = found
        reason = match.conflicts.get(token, f"id {token} is outside the {vocab_size:,} that both models have")
        raise UserError(
            f"{origin} uses a token that the two models do not share: {reason}.\n"
            "Use models with the same special tokens (both base, or both instruct), data without it, or "
            "teacher_alignment=bytes."
        )


def first_unknown_id(
    corpora: Sequence[Corpus], teacher_id: str, vocab_size: int, others: Sequence[int] = ()
) -> tuple[int, str] | None:
    """An id that is outside the vocabulary or among `others`, and its row. Other teachers' documents do not count."""
    for store in dict.fromkeys(store for corpus in corpora for store in corpus.stores):
        if not others and store.id_range[0] >= 0 and store.id_range[1] < vocab_size:
            continue
        is_own = store.is_for(teacher_id)
        for start in range(0, len(store.tokens), _BLOCK_TOKENS):
            block = store.tokens[start : start + _BLOCK_TOKENS]
            bad = start + np.flatnonzero(np.isin(block, others) | (block >= vocab_size) | (block < 0))
            holders = store.holders_of(bad)
            for at in np.flatnonzero(is_own[holders])[:1]:
                return int(store.tokens[bad[at]]), store[holders[at]].origin
    return None


def warn_if_smaller(student: ModelProfile, teacher: ModelProfile) -> None:
    if teacher.num_params and student.num_params and teacher.num_params < student.num_params:
        logger.warning(
            f"the teacher ({teacher.num_params:,} parameters) is smaller than the student ({student.num_params:,}). "
            "Are they the wrong way round?"
        )


def _summarize(conflicts: dict[int, str]) -> str:
    shown, rest = list(conflicts.values())[:3], [str(number) for number in conflicts][3:]
    return "; ".join(shown) + (f"; also ids {', '.join(rest[:8])}" + " ..." * (len(rest) > 8) if rest else "")
