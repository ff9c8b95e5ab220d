"""A tokenizer, its chat template and its end tokens, in the keys that llama.cpp reads.

A file holds no rules for splitting text, only the name of a set that is built into llama.cpp. Its converter finds
that name from a hash of one text's tokens, which a new vocabulary changes. Here the rules themselves are compared.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

import gguf
import jinja2
from gguf import TokenType

from tt_ext.errors import UserError

_GPT2 = "ByteLevel's own pattern"
_DIGITS = "each digit alone"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By the steps that split text, and by `ignore_merges`: whether a word that is a token skips the merges.
PRE_TOKENIZERS = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGITS, _GPT2), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "smaug-bpe",
    ((_QWEN2,), False): "qwen2",
    ((_TEKKEN,), True): "tekken",
}
# llama.cpp stops at these by their text. For other end tokens it has two keys, beside that of the eos token.
_KNOWN_ENDS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
)
_SPACE = "▁"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_CHAT = [
    {"role": "user", "content": "Hello there"},
    {"role": "assistant", "content": "Good day"},
    {"role": "user", "content": "Tell me more"},
]


class Vocabulary:
    """Refuses a tokenizer whose splitting llama.cpp cannot reproduce.

    Args:
        tokenizer: transformers' tokenizer.
        size: the number of embedding rows.
        ends: every token that ends an answer; first, the one that the student writes.
        bos: config.json's, for a tokenizer that names none.
    """

    def __init__(self, tokenizer: Any, size: int, ends: Sequence[int], bos: int | None, label: str) -> None:
        self.tokenizer, self.label, self.bos = tokenizer, label, bos
        self.ends = [number for number in dict.fromkeys(ends) if 0 <= number < size]
        self._rules = json.loads(tokenizer.backend_tokenizer.to_str())
        self._model, self._added = self._rules["model"], self._rules["added_tokens"]
        self._check_model()
        self._merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in self._model["merges"]]
        self.is_sentencepiece = self._model["byte_fallback"]
        self.tokens, self.types = self._token_list(size)
        self.templates = self._templates()
        self._chat = self._rendered_chat()
        if self.is_sentencepiece:
            self._check_sentencepiece()
            self.pre_tokenizer, (self.adds_space, lead) = "default", self._leading_spaces()
            self.templates = {name: lead + text for name, text in self.templates.items()}
        else:
            self.pre_tokenizer = self._pre_tokenizer()
        self._other_ends = [number for number in self.ends[1:] if self.tokens[number] not in _KNOWN_ENDS]
        if not self.ends or len(self._other_ends) > 2:
            raise UserError(
                f"llama.cpp takes one to three end tokens beside those that it knows by name, but {label} has "
                f"{[self.tokens[number] for number in self.ends]}. Correct eos_token_id in its generation_config.json."
            )

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        tokenizer = self.tokenizer
        writer.add_tokenizer_model("llama" if self.is_sentencepiece else "gpt2")
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        if self.is_sentencepiece:
            writer.add_token_scores(self._scores())
            writer.add_add_space_prefix(self.adds_space)
        else:
            writer.add_token_merges([" ".join(pair) for pair in self._merges])
        # Without a bos token, llama.cpp would take an ordinary one for it.
        bos = next(each for each in (tokenizer.bos_token_id, self.bos, self.ends[0]) if each is not None)
        for add, number in [
            (writer.add_bos_token_id, bos),
            (writer.add_eos_token_id, self.ends[0]),
            (writer.add_unk_token_id, tokenizer.unk_token_id),
            (writer.add_pad_token_id, tokenizer.pad_token_id),
            *zip((writer.add_eom_token_id, writer.add_eot_token_id), self._other_ends, strict=False),
        ]:
            if number is not None and number < len(self.tokens):
                add(number)
        writer.add_array("tokenizer.ggml.eos_token_ids", self.ends)  # Ollama's key
        # llama.cpp would put it before a chat too, but training has only what the template prints.
        is_in_chat = self._chat is None or self._chat.startswith(self.tokens[bos])
        writer.add_add_bos_token(tokenizer.encode("a")[0] == tokenizer.bos_token_id and is_in_chat)
        writer.add_add_eos_token(False)
        writer.add_chat_template([{"name": name, "template": text} for name, text in self.templates.items()])

    def _token_list(self, size: int) -> tuple[list[str], list[TokenType]]:
        entries = {number: (f"[PAD{number}]", TokenType.UNUSED) for number in range(size)}
        for token, number in self._model["vocab"].items():
            is_byte = self.is_sentencepiece and _BYTE.fullmatch(token)
            entries[number] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
        for added in self._added:
            token, number = added["content"], added["id"]
            if added["special"]:
                entries[number] = token, TokenType.CONTROL
            # Gemma lists its runs of spaces here, but text reaches them through the merges.
            elif not (self.is_sentencepiece and _SPACE in token and token in self._model["vocab"]):
                entries[number] = token, TokenType.USER_DEFINED
        tokens, types = zip(*(entries[number] for number in range(size)), strict=True)
        return list(tokens), list(types)

    def _templates(self) -> dict[str, str]:
        template = self.tokenizer.chat_template
        return {"default": template} if isinstance(template, str) else dict(template or {})

    def _rendered_chat(self) -> str | None:
        try:
            return self.tokenizer.apply_chat_template(_CHAT, tokenize=False, add_generation_prompt=True)
        except (ValueError, TypeError, jinja2.TemplateError):  # There is no template, or it needs more.
            return None

    def _steps(self, stage: str) -> list[dict[str, Any]]:
        def flat(step: dict[str, Any] | None) -> list[dict[str, Any]]:
            if step is None or step["type"] != "Sequence":
                return [] if step is None else [step]
            return [
                each
                for inner in step.get("normalizers", []) + step.get("pretokenizers", [])
                for each in flat(inner)
            ]

        return flat(self._rules[stage])

    def _check_model(self) -> None:
        model = self._model
        if model["type"] != "BPE":
            raise self._refusal(f"it is a {model['type']} model, not BPE")
        for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if model[option]:
                raise self._refusal(f"it sets {option}")
        for added in self._added:
            if options := [key for key in ("lstrip", "rstrip", "single_word") if added[key]]:
                raise self._refusal(f"its token {added['content']} sets {options[0]}")

    def _pre_tokenizer(self) -> str:
        # llama.cpp composes no accents either. Qwen's files live with that, since nearly all text is in NFC.
        if other := [step for step in self._steps("normalizer") if step["type"] != "NFC"]:
            raise self._refusal(f"it has the normalizer {other[0]['type']}")
        steps, splits = self._steps("pre_tokenizer"), []
        for step in steps:
            match step:
                case {"type": "ByteLevel", "add_prefix_space": False} if step is steps[-1]:
                    splits += [_GPT2] * step["use_regex"]
                case {"type": "Digits", "individual_digits": True}:
                    splits.append(_DIGITS)
                case {
                    "type": "Split",
                    "behavior": "Isolated",
                    "invert": False,
                    "pattern": {"Regex": pattern},
                }:
                    splits.append(pattern)
                case _:
                    splits.append(json.dumps(step))
        name = PRE_TOKENIZERS.get((tuple(splits), self._model["ignore_merges"]))
        if name is None or steps[-1]["type"] != "ByteLevel":
            raise self._refusal(
                f"its pre_tokenizer, with ignore_merges={self._model['ignore_merges']}, is not that of GPT-2, SmolLM, "
                f"Llama 3, Qwen2 or Mistral's Tekken: {json.dumps(steps)}"
            )
        return name

    def _check_sentencepiece(self) -> None:
        """llama.cpp replaces the spaces, and then merges any two neighbours that make a token, in the whole text."""
        for step in self._steps("normalizer") + self._steps("pre_tokenizer"):
            match step:
                case {"type": "Prepend", "prepend": "▁"} | {
                    "type": "Metaspace",
                    "replacement": "▁",
                    "split": False,
                }:
                    pass
                case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                    pass
                case {"type": "Split", "pattern": {"String": " "}}:  # Gemma's, which finds no space left
                    pass
                case _:
                    raise self._refusal(f"it has the step {json.dumps(step, ensure_ascii=False)}")
        model, vocab = self.tokenizer.backend_tokenizer.model, self._model["vocab"]
        if not all(f"<0x{byte:02X}>" in vocab or (byte < 128 and chr(byte) in vocab) for byte in range(256)):
            raise self._refusal("it has no token for some bytes")
        for token, kind in zip(self.tokens, self.types, strict=True):
            parts = [each.value for each in model.tokenize(token)] if kind == TokenType.NORMAL else []
            if len(parts) == 2 and "".join(parts) == token:
                raise self._refusal(f"it has the token {token!r}, but no merge that makes it from {parts}")

    def _leading_spaces(self) -> tuple[bool, str]:
        """Whether llama.cpp is to add a space at the start and after each special token, and how the template starts.

        transformers has finer rules, so this takes the choice that gives a chat the tokens that it has in training.
        """
        text = self._chat or "Hello there"
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        pieces = (
            bytes([int(token[3:5], 16)]) if _BYTE.fullmatch(token) else token.encode()
            for token in self.tokenizer.convert_ids_to_tokens(ids)
        )
        wanted = b"".join(pieces).decode().replace(_SPACE, " ")
        kinds = (TokenType.CONTROL, TokenType.USER_DEFINED)
        whole = [
            token
            for token, kind in zip(self.tokens, self.types, strict=True)
            if kind in kinds and token in text
        ]
        parts = re.split(
            f"({'|'.join(map(re.escape, sorted(whole, key=len, reverse=True))) or '(?!)'})", text
        )
        spaced = "".join(f" {part}" if part and not place % 2 else part for place, part in enumerate(parts))
        for choice, result in {
            (True, ""): spaced,
            (False, ""): text,
            (False, "{{ ' ' }}"): f" {text}",
        }.items():
            if result.replace(_SPACE, " ") == wanted:
                return choice
        raise self._refusal(f"it reads the chat {text!r} as {wanted!r}")

    def _scores(self) -> list[float]:
        """llama.cpp merges first the pair whose token has the highest score."""
        ranks: dict[str, int] = {}
        for left, right in self._merges:
            ranks.setdefault(left + right, len(ranks))
        return [-float(ranks.get(token, len(ranks))) for token in self.tokens]

    def _refusal(self, reason: str) -> UserError:
        return UserError(
            f"llama.cpp cannot split text as the tokenizer of {self.label} does: {reason}. A GGUF file would get other "
            "tokens than the student is trained on. Use another student, or serve it with vLLM: qat.scheme=w4a16."
        )
