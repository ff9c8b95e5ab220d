"""A vocabulary from the files themselves: tokenizer.json, vocab.json with merges, SentencePiece or tiktoken."""

import base64
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers

from tt_ext.errors import UserError, first_line
from tt_ext.runtime.files import read_json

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
