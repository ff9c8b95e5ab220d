"""Tokens for rows that need no chat template: plain text, and text that a template has rendered already."""

import functools
import itertools
import re
from typing import Any, NamedTuple

import jinja2
import numpy as np

from tt_ext.data.chat.chat_tokens import encode
from tt_ext.data.chat.tokenizer import PLAIN_TEMPLATE, HFTokenizer
from tt_ext.data.samples import BadRow, Chat, Document, Encoded, document, prompt_document

# The tokenizers library takes about 200 bytes for each character of one call.
_CHUNK = 2**18  # characters
_CONTEXT = 64  # characters before a chunk that are encoded with it; see `_ids`
_MARKER = re.compile(r"<[^<>]+>|\[[^\[\]]+\]|\S+")
_ANY_TEMPLATE = re.compile(r"\s*(<s>|<bos>)?\s*(<[|\uff5c][^<>\s]+[|\uff5c]>|\[INST\]|<start_of_turn>)")
_QUESTION, _ANSWER = "tt_ext-question", "tt_ext-answer"

_RENDERED_TEXT = (
    "hold text that the chat template has already rendered. It is not wrapped again, and all of it is "
    "supervised, the user's turns too. Give messages, or a prompt and a completion, to train on answers only."
)
_FOREIGN_MARKERS = (
    "start with a chat marker, but not as this tokenizer's chat template writes a chat, so they are read as "
    "ordinary text. If another model's template rendered them, give the plain messages instead."
)


class _TemplateMarkers(NamedTuple):
    """The markers that the chat template writes around the first user message."""

    writes_bos: bool
    openings: tuple[str, ...]  # the first marker of a chat, without and with a system turn
    has_bare_system: bool  # The system text comes first, with no marker, as in DeepSeek's templates.
    after_question: str


def _first_marker(text: str) -> str:
    found = _MARKER.search(text)
    return found[0] if found else ""


def foreign_marker_warnings(text: str) -> tuple[str, ...]:
    return (_FOREIGN_MARKERS,) if _ANY_TEMPLATE.match(text) else ()


class HFEncoder:
    """The `Encoder` for an `HFTokenizer`. Chats go straight to the tokenizer; this class handles text."""

    def __init__(self, tokenizer: HFTokenizer) -> None:
        self._tokenizer = tokenizer
        self._backend = tokenizer.hf.backend_tokenizer
        self._bos: str = (tokenizer.template_owner or tokenizer.hf).bos_token or ""
        # Find the special tokens, such as BOS, that the tokenizer adds before and after any text.
        probe = self._backend.encode("a")
        inside = [n for n, is_added in enumerate(probe.special_tokens_mask) if not is_added] or [len(probe)]
        self._prefix: list[int] = probe.ids[: inside[0]]
        self._suffix: list[int] = probe.ids[inside[-1] + 1 :]

    @property
    def fingerprint(self) -> str:
        return self._tokenizer.fingerprint

    def encode_chat(self, chat: Chat) -> Encoded:
        return self._tokenizer.encode_chat(chat)

    def encode_prompt(self, chat: Chat) -> Encoded:
        return self._tokenizer.encode_prompt(chat)

    def encode_text(self, text: str) -> Encoded:
        """Every token is supervised. A start or end token is added only where the text has none."""
        if not text.strip():
            return Encoded([])
        is_rendered = self.is_rendered(text)
        ids = self._ids(self._with_bos(text) if is_rendered else text)
        if not is_rendered and ids[: len(self._prefix)] != self._prefix:
            ids = self._prefix + ids
        if not text.rstrip().endswith(self._stops):
            end = self._tokenizer.end_of_turn_id if is_rendered else self._tokenizer.eos_id
            ids += [] if is_rendered else self._suffix
            ids += [end] if end is not None and ids[-1:] != [end] else []
        warnings = (_RENDERED_TEXT,) if is_rendered else foreign_marker_warnings(text.removeprefix(self._bos))
        return Encoded([document(ids, np.ones(len(ids), dtype=bool))], is_rendered, warnings)

    def encode_rendered_pair(self, prompt: str, completion: str) -> Document | None:
        """Supervises the completion through its stop token, which is added if it has none."""
        if not self.is_rendered(prompt + completion):
            return None
        has_stop = completion.rstrip().endswith(self._stops)
        answer = completion.rstrip() if has_stop else completion
        doc = self._tokenizer.chat_tokens.completed(self._with_bos(prompt), answer, completion[len(answer) :])
        if has_stop or (stop := self._tokenizer.end_of_turn_id) is None:
            return doc
        return document([*doc.tokens, stop], [*doc.supervised, True])

    def encode_rendered_prompt(self, prompt: str) -> Document | None:
        return prompt_document(self._ids(self._with_bos(prompt))) if self.is_rendered(prompt) else None

    def is_rendered(self, text: str) -> bool:
        """Whether the text opens a chat, and closes a user turn, with this template's markers."""
        markers = self._markers
        if markers is None or markers.after_question not in text:
            return False
        if markers.has_bare_system:
            return markers.openings[0] in text.partition(markers.after_question)[0]
        return text.lstrip().removeprefix(self._bos).lstrip().startswith(markers.openings)

    def without_bos_and_eos(self, prompt: str, completion: str) -> tuple[str, str]:
        stop = next((stop for stop in self._stops if completion.rstrip().endswith(stop)), None)
        answer = completion.rstrip().removesuffix(stop) if stop else completion
        if self._markers and self._markers.writes_bos:
            prompt = prompt.removeprefix(self._bos)
        return prompt, answer

    def _with_bos(self, text: str) -> str:
        needs_bos = self._markers and self._markers.writes_bos and not text.lstrip().startswith(self._bos)
        return self._bos + text if needs_bos else text

    @functools.cached_property
    def _stops(self) -> tuple[str, ...]:
        try:
            ids = self._tokenizer.stop_tokens
        except BadRow:  # Plain text must load even under a template that renders no simple chat.
            ids = [] if self._tokenizer.eos_id is None else [self._tokenizer.eos_id]
        added = self._backend.get_added_tokens_decoder()
        return tuple(added[number].content for number in ids if number in added)

    @functools.cached_property
    def _markers(self) -> _TemplateMarkers | None:
        if self._tokenizer.template is not None and self._tokenizer.template.text.endswith(PLAIN_TEMPLATE):
            return None  # Its markers are ordinary words, which any text may hold.
        question = {"role": "user", "content": _QUESTION}
        prompt = self._render([question], add_generation_prompt=True)
        chat = self._render([question, {"role": "assistant", "content": _ANSWER}])
        with_system = self._render([{"role": "system", "content": _ANSWER}, question])
        before, _, after = prompt.partition(_QUESTION)
        between = chat.partition(_QUESTION)[2].partition(_ANSWER)[0]
        shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(after, between, strict=False))
        after_question = ("".join(character for character, _ in shared) if after.strip() else between).strip()
        before_system = with_system.partition(_ANSWER)[0] if _ANSWER in with_system else before
        user, system = (_first_marker(start.removeprefix(self._bos)) for start in (before, before_system))
        if not after_question:
            return None
        return _TemplateMarkers(
            writes_bos=bool(self._bos) and before.startswith(self._bos),
            openings=(user, system),
            has_bare_system=not system,
            # What follows a control token may depend on the template's arguments, as a <think> does.
            after_question=_first_marker(after_question) if after_question[0] in "<[" else after_question,
        )

    def _render(self, messages: list[dict[str, str]], **options: Any) -> str:
        """Empty if there is no template, or it refuses these turns."""
        template, owner = self._tokenizer.template, self._tokenizer.template_owner
        if template is None:
            return ""
        try:
            return owner.apply_chat_template(messages, chat_template=template.text, tokenize=False, **options)
        except (jinja2.TemplateError, TypeError, ValueError):
            return ""

    def _ids(self, text: str) -> list[int]:
        """Encodes a long text in chunks that end between words, so that memory stays in proportion."""
        ids: list[int] = []
        start = 0
        while start < len(text):
            end = start + _CHUNK
            if end < len(text) and (
                word := re.match(r".*[^\W_](?= [^\W_])|.*\S\n(?=\S)", text[start:end], re.DOTALL)
            ):
                end = start + word.end()
            # The text before the chunk goes first and is then removed, so that the chunk is not taken for
            # the start of a text, to which SentencePiece adds a space.
            before = text[max(0, start - _CONTEXT) : start]
            context = encode(self._backend, before).ids if before else []
            chunk = encode(self._backend, before + text[start:end]).ids
            if chunk[: len(context)] == context:
                ids += chunk[len(context) :]
            else:
                ids += encode(self._backend, text[start:end]).ids
            start = end
        return ids
