"""Parses a model's completion into an assistant message: its reasoning, its text and its tool calls.

Few checkpoints declare their output format. For the others, it is read off the chat template, by rendering
an answer whose parts are markers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tt_ext.answers.tool_calls import UnreadableCall, probe_completion, split_calls, with_plain_types
from tt_ext.data.chat import reasoning
from tt_ext.data.chat.template import (
    ANSWER,
    PROBE_ANSWER,
    ChatTemplate,
    Message,
    any_of,
    cached_probe,
    marker,
    without_nulls,
)
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.samples import Tokenizer
from tt_ext.generation.interface import Completion

_THOUGHT = marker("reasoning")
_PROMPT_TAIL = 64  # tokens: enough to hold the start of a reasoning block


class Response(NamedTuple):
    message: Message
    has_unreadable_call: bool = False  # If so, the call is still in the message's text.
    had_control_tokens: bool = False  # in its text, from which they are removed


class ResponseParser:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.hf.added_tokens_decoder.values() if isinstance(tokenizer, HFTokenizer) else ()
        self._special = any_of(frozenset(token.content for token in added if token.special))

    def parse(
        self,
        prompt: Sequence[int],
        completion: Completion,
        tools: list[Any] | None = None,
        template_kwargs: dict[str, Any] | None = None,
    ) -> Response:
        tokenizer = self._tokenizer
        text = tokenizer.decode(completion.tokens[:-1] if completion.stopped else completion.tokens)
        thought, is_unreadable = "", False
        calls: list[dict[str, Any]] = []
        if isinstance(tokenizer, HFTokenizer) and tokenizer.template is not None:
            template = tokenizer.template.with_kwargs(without_nulls(template_kwargs))
            prefill = reasoning.prefill_of(template, tokenizer.decode(prompt[-_PROMPT_TAIL:]))
            thought, text = _split_reasoning(template, prefill, text)
            try:
                text, calls = split_calls(template, text, tools) if tools else (text, [])
            except UnreadableCall:
                calls = self._declared_calls(prompt, completion, tools or [])
                text, is_unreadable = "" if calls else text, not calls
            text = _without_wrapping(template, text)
        has_special = bool(self._special.search(thought + text))
        message: Message = {"role": "assistant", "content": self._special.sub("", text)}
        if thought.strip():
            message["reasoning_content"] = self._special.sub("", thought).strip("\n")
        if calls:
            message["tool_calls"] = calls
        return Response(message, is_unreadable, has_special)

    def _declared_calls(
        self, prompt: Sequence[int], completion: Completion, tools: list[Any]
    ) -> list[dict[str, Any]]:
        """By transformers, for a checkpoint that declares a `response_template`."""
        assert isinstance(self._tokenizer, HFTokenizer)
        hf = self._tokenizer.hf
        if getattr(hf, "response_template", None) is None:
            return []
        try:
            prefix = [int(token) for token in prompt]
            parsed = hf.parse_response(completion.tokens, prefix=prefix, tools=with_plain_types(tools))
        except (ValueError, LookupError):
            return []
        return parsed.get("tool_calls") or []


def _split_reasoning(template: ChatTemplate, prefill: reasoning.Prefill, text: str) -> tuple[str, str]:
    """The reasoning, and what follows it. A block that never ends is all reasoning."""
    if prefill.is_closed:
        return "", text
    # As control tokens, the tags would be removed from the text, and the reasoning would pass for the answer.
    in_vocabulary = reasoning.THINK if reasoning.THINK.start in template.control_tokens else None
    tags = reasoning.tags_of(template) or _probed_tags(template) or in_vocabulary
    if tags is None:
        return "", text
    if reasoning.tags_of(template) is None and not text.lstrip().startswith(tags.start):
        return "", text  # Probed tags end with a control token that ends other messages too.
    lacks_start = prefill.is_open and not text.lstrip().startswith(tags.start)
    return _split_block(tags, tags.start + text if lacks_start else text)


def _split_block(tags: reasoning.Tags, text: str) -> tuple[str, str]:
    """Only a text's beginning can be reasoning. Tags that come later are mentioned, and stay in the text."""
    thought, end, rest = text.partition(tags.end)
    # Some models leave the start tag out. They do not write the end tag as a word of a sentence.
    ends_block = end and tags.start not in thought and not thought.endswith(tuple(" `'\"("))
    if ends_block or thought.lstrip().startswith(tags.start):
        return thought.lstrip().removeprefix(tags.start), rest.lstrip("\n")
    return "", text


def without_inline_reasoning(text: str) -> str:
    """A model whose template knows no reasoning may still write a block, and may never close it."""
    return _split_block(reasoning.THINK, text)[1]


@cached_probe
def _probed_tags(template: ChatTemplate) -> reasoning.Tags | None:
    """For a model that reasons in a message of its own, as gpt-oss does."""
    opening, found, rest = probe_completion(template, _with_thought()).partition(_THOUGHT)
    ends = template.find_control_tokens(rest.partition(ANSWER)[0])
    return reasoning.Tags(opening, ends[0][0]) if found and opening.strip() and ends else None


def _without_wrapping(template: ChatTemplate, text: str) -> str:
    """Removes what the model writes around an answer's text, such as gpt-oss's channel header."""
    headers, closing = _wrapping(template)
    header = next((header for header in headers if text.startswith(header)), "")
    return text.removeprefix(header).removesuffix(closing)


@cached_probe
def _wrapping(template: ChatTemplate) -> tuple[list[str], str]:
    """The headers of an answer after reasoning and of one without, the longer first, and the closing text."""
    tags = reasoning.tags_of(template) or _probed_tags(template)
    probes = [probe_completion(template, message) for message in (_with_thought(), PROBE_ANSWER)]
    headers = [probe.partition(ANSWER)[0] for probe in probes if ANSWER in probe]
    if tags is not None:
        headers = [h.rpartition(tags.end)[2].lstrip("\n") if tags.end in h else h for h in headers]
    return sorted(headers, key=len, reverse=True), probes[1].partition(ANSWER)[2]


def _with_thought() -> Message:
    return PROBE_ANSWER | {"reasoning_content": _THOUGHT}


def trains_reasoning_field(template: ChatTemplate) -> bool:
    """Whether training with this template supervises an answer's `reasoning_content`."""
    return reasoning.tags_of(template) is not None or reasoning.reads_field(template)
