"""Each token's bytes, from the vocabulary itself. `decode` would drop dummy spaces and garble partial characters.

A token is spelled as a str of symbols, so that it sorts, slices and hashes quickly: chr(0) to chr(255) are
bytes, `STOP_SYMBOL` is any of the model's stop tokens, and each other special token has a later one.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.errors import UserError
from tt_ext.losses.alignment import SPECIAL, STOP

STOP_SYMBOL = chr(STOP)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class SpecialSymbols(dict[str, str]):
    """From a special token's name to its symbol. Two models use one of these, so that equal names match."""

    def __missing__(self, name: str) -> str:
        self[name] = chr(SPECIAL + len(self))
        return self[name]


def to_symbols(text: str) -> str:
    return text.encode().decode("latin-1")


def token_names(tokenizer: HFTokenizer, vocab_size: int) -> dict[int, str]:
    """By id, as the tokenizer's file writes them. The head's other rows are padding."""
    vocabulary = tokenizer.hf.backend_tokenizer.get_vocab(with_added_tokens=True)
    return {number: name for name, number in vocabulary.items() if number < vocab_size}


def spell_tokens(tokenizer: HFTokenizer, names: dict[int, str], specials: SpecialSymbols) -> dict[int, str]:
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
