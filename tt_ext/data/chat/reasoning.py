"""Puts an answer's reasoning where the model writes it, whether or not its chat template renders it there."""

import re
from typing import NamedTuple

from tt_ext.data.chat.template import (
    PROBE_ANSWER,
    PROBE_QUESTION,
    ChatTemplate,
    Message,
    cached_probe,
    marker,
)
from tt_ext.data.chat.tool_calls import probe_call

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_LONGEST_PREFILL = 64  # characters


class Tags(NamedTuple):
    """The delimiters of a reasoning block, with the white space that models write around them."""

    opening: str
    closing: str

    @property
    def start(self) -> str:
        return self.opening.strip()

    @property
    def end(self) -> str:
        return self.closing.strip()


THINK = Tags("<think>\n", "\n</think>\n\n")
_KNOWN_TAGS = (
    THINK,
    Tags("<|channel>thought\n", "\n<channel|>"),  # Gemma 4
    Tags("[THINK]", "[/THINK]"),  # Mistral
    Tags("<seed:think>", "</seed:think>"),  # Seed-OSS
    Tags("<thought>\n", "\n</thought>\n\n"),  # EXAONE Deep
)


class Reasoning(NamedTuple):
    text: str = ""
    # For inline reasoning in the model's own tags: the row's text from after the start tag up to the answer.
    as_written: str = ""


class Prefill(NamedTuple):
    """The part of a reasoning block that a generation prompt ends with."""

    text: str = ""
    is_open: bool = False  # the model goes on inside the block
    is_closed: bool = False  # thinking is off


@cached_probe
def tags_of(template: ChatTemplate) -> Tags | None:
    """The model's reasoning tags, inferred from the kind of block that its template writes or deletes."""
    return next((t for t in _KNOWN_TAGS if t.start in template.text or t.end in template.text), None)


@cached_probe
def renders_field(template: ChatTemplate, with_calls: bool) -> bool:
    """Whether the template renders the `reasoning_content` of a chat's last message."""
    text = marker("reasoning")
    if with_calls:
        return text in probe_call(template, **_as_fields(text))
    return text in template.probe([PROBE_QUESTION, PROBE_ANSWER | _as_fields(text)])


def reads_field(template: ChatTemplate) -> bool:
    return renders_field(template, False) or renders_field(template, True)


@cached_probe
def thinking_switch(template: ChatTemplate) -> str | None:
    """The kwarg that turns thinking on, if the template has it off by default and the user has not set it."""

    def is_off(variant: ChatTemplate) -> bool:
        return prefill_of(variant, variant.probe([PROBE_QUESTION], add_generation_prompt=True)).is_closed

    if template.kwargs.keys() & {*_THINKING_SWITCHES, "thinking_mode"} or not is_off(template):
        return None
    return next((name for name in _THINKING_SWITCHES if not is_off(template.with_kwargs({name: True}))), None)


def split_reasoning(template: ChatTemplate, message: Message) -> tuple[Message, Reasoning]:
    """An assistant message without its reasoning, and that reasoning.

    For a model that does not reason, inline reasoning is ordinary text, and stays in the content.
    """
    reasoning = Reasoning(message.get("reasoning_content") or "")
    answer = {key: value for key, value in message.items() if key != "reasoning_content"}
    own_tags = tags_of(template)
    for tags in (own_tags or THINK, THINK):
        before, found, after = message["content"].partition(tags.end)
        if not found or not (own_tags or reads_field(template)):
            continue
        # The start tag is often missing, since the prompt held it when the answer was generated.
        has_start = before.lstrip().startswith(tags.start)
        if not has_start and (tags.start in before or reasoning.text.strip()):
            continue  # The answer only mentions the tags.
        inline = before.lstrip().removeprefix(tags.start)
        answer["content"] = after.lstrip("\n")
        if reasoning.text.strip() in ("", inline.strip()):
            as_written = inline + found + after.removesuffix(answer["content"])
            reasoning = Reasoning(inline.strip("\n"), as_written if tags == own_tags else "")
        else:
            reasoning = Reasoning(f"{reasoning.text}\n\n{inline.strip()}")
        break
    return answer, reasoning if reasoning.text.strip() else Reasoning()


def with_reasoning(answer: Message, reasoning: Reasoning) -> Message:
    return answer | _as_fields(reasoning.text) if reasoning.text else answer


def prefill_of(template: ChatTemplate, prompt: str) -> Prefill:
    tags = tags_of(template)
    if tags is None:
        return Prefill()
    pattern = rf"({re.escape(tags.start)}\s*)?({re.escape(tags.end)}\s*)?\Z"
    found = re.search(pattern, prompt[-_LONGEST_PREFILL:])
    assert found  # The pattern matches an empty string.
    return Prefill(found[0], is_open=bool(found[1] and not found[2]), is_closed=bool(found[2]))


def empty_block(template: ChatTemplate, turn: str) -> str:
    """The empty reasoning block that a rendered turn starts with, if any. Some are only an end tag."""
    tags = tags_of(template)
    found = tags and re.match(rf"\s*({re.escape(tags.start)})?\s*{re.escape(tags.end)}\n*", turn)
    return found[0] if found else ""


def continue_prompt(
    template: ChatTemplate, prefill: Prefill, turn: str, reasoning: Reasoning, is_rendered: bool
) -> tuple[str, str]:
    """Splits what follows a generation prompt into text that is still context, and the model's completion.

    Args:
        template: the chat template.
        prefill: what the prompt already holds of the turn.
        turn: the template's rendering of the turn, from where the prefill starts.
        reasoning: the turn's reasoning.
        is_rendered: whether the template renders this kind of turn's reasoning.
    """
    tags = tags_of(template)
    if tags is None:
        return "", turn
    empty = empty_block(template, turn)
    answer = turn.removeprefix(empty)

    if reasoning.text and is_rendered and not empty:
        if turn.startswith(prefill.text):
            return "", turn.removeprefix(prefill.text)
        return "", turn.lstrip().removeprefix(tags.start).lstrip("\n")
    if not reasoning.text and prefill.is_open and answer.lstrip().startswith(tags.start):
        # The row's own block was cut off before its end tag. It continues the one that the prompt opened.
        return "", answer.lstrip().removeprefix(tags.start).lstrip("\n")
    if not reasoning.text and not prefill.text:
        # Qwen3 turns thinking off with an empty block. Training on it would teach the model not to think.
        return empty, answer
    if not reasoning.text and empty:
        if turn.startswith(prefill.text):
            return "", turn.removeprefix(prefill.text)
        return "", turn[turn.index(tags.end) :] if prefill.is_open else answer
    if prefill.is_closed:
        return "", answer

    # The template leaves out the block that the model writes, so it is written here.
    opening = prefill.text or (tags.start if reasoning.as_written else tags.opening)
    spacing = opening.removeprefix(tags.start)
    if reasoning.as_written:
        block = reasoning.as_written.removeprefix(spacing)
    else:
        block = (reasoning.text.strip("\n") + (tags.closing if spacing else tags.end)).lstrip("\n")
    return "", opening.removeprefix(prefill.text) + block + answer


def _as_fields(text: str) -> dict[str, str]:
    """Templates read either name, or `thinking`, which `ChatTemplate` adds."""
    return {"reasoning_content": text, "reasoning": text}


def is_empty_answer(content: str) -> bool:
    """True of white space, and of an empty reasoning block with nothing after it."""
    text = content.strip()
    return not text or any(text.removeprefix(tags.start).lstrip() == tags.end for tags in _KNOWN_TAGS)


def with_inline_reasoning(message: Message) -> Message:
    """A model that knows no reasoning learns an inline block as ordinary text."""
    if "reasoning_content" not in message:
        return message
    block = THINK.opening + message["reasoning_content"].strip("\n") + THINK.closing
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    return rest | {"content": block + message["content"]}
