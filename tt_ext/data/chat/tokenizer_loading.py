"""Loads a transformers tokenizer, and checks it against its own tokenizer.json."""

from pathlib import Path
from typing import Any

import tokenizers

from tt_ext.errors import UserError, first_line
from tt_ext.runtime.logging import logger
from tt_ext.runtime.versions import installed_version

# Ordinary text only. Sound tokenizer classes differ from their files in rare places, such as a space after a special
# token (Llama) or several spaces before a digit (SmolLM2), and there the student should see what it will at inference.
_PROBES = (
    "Hello, world! It's 2024, and I'M here.",
    "two  spaces,   three\n\n\tand a tab\r\n",
    "def f(x):\n    return x + 1234567\n",
    "你好，世界 😀 café नमस्ते",  # noqa: RUF001
)
_SPECIAL_TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")


def has_tokenizer(folder: Path) -> bool:
    # tekken.json alone is not enough: transformers converts it to a tokenizer with no bos or eos.
    return any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "tokenizer.model"))


def load_tokenizer(folder: Path, source: str, follow_file: bool = True) -> Any:
    """`AutoTokenizer`'s result, unless it splits text differently from tokenizer.json.

    A tokenizer class keeps the file's vocabulary, but brings its own rules for splitting text. If
    tokenizer_config.json names the wrong class, the model gets tokens that it never saw, or text with no spaces.
    """
    # Imported here: it is slow, and stock configs do not need it.
    from transformers import AutoTokenizer

    hint = "Set tokenizer.source to a checkpoint with a tokenizer.json."
    if not has_tokenizer(folder):
        raise UserError(f"{source} holds no tokenizer. {hint}")
    try:
        # With mistral_common installed, transformers would pick its tokenizer, which has no Jinja template.
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
        _without_limits(tokenizer.backend_tokenizer)
        if follow_file and (folder / "tokenizer.json").is_file():
            tokenizer = _following_file(tokenizer, folder, source)
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise UserError(f"Cannot load the tokenizer of {source}: {first_line(error)}.\n{hint}") from error
    return tokenizer


def _following_file(loaded: Any, folder: Path, source: str) -> Any:
    from transformers import PreTrainedTokenizerFast

    in_file = _without_limits(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")))
    differing = [text for text in _PROBES if _ids(loaded.backend_tokenizer, text) != _ids(in_file, text)]
    if not differing:
        return loaded
    logger.info(
        f"Data: transformers {installed_version('transformers')} loads the tokenizer of {source} as "
        f"{type(loaded).__name__}, which splits {differing[0]!r} differently from its tokenizer.json. This run "
        "follows the file."
    )
    # The class may have supplied special tokens that no file names.
    special_tokens = {
        role: token
        for role in _SPECIAL_TOKEN_ROLES
        if (token := getattr(loaded, role)) is not None and in_file.token_to_id(token) is not None
    }
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, **special_tokens)
    _without_limits(tokenizer.backend_tokenizer)
    tokenizer.config_corrections = {"tokenizer_class": "PreTrainedTokenizerFast", **special_tokens}
    return tokenizer


def config_corrections(tokenizer: Any) -> dict[str, str]:
    """The entries of tokenizer_config.json under which `AutoTokenizer` splits text as this loaded tokenizer does."""
    return vars(tokenizer).get("config_corrections", {})


def _without_limits(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    backend.no_truncation()
    backend.no_padding()
    return backend


def _ids(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    return backend.encode(text, add_special_tokens=False).ids
