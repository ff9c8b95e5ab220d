"""Finds the parts of a row that its chat template leaves out. Each warning completes "N rows ..."."""

import json
from collections.abc import Iterator
from typing import Any

from tt_ext.data.chat.reasoning import THINK, tags_of
from tt_ext.data.chat.template import ChatTemplate, Message, answer_end, marker
from tt_ext.data.chat.tool_calls import call_format

_OTHER_TEMPLATE = "or pass a template that renders it as tokenizer.chat_template=FILE."

REASONING = (
    "hold reasoning that the chat template has no place for, so it is not trained. To keep it, write it at "
    f"the start of the answer as <think>...</think>, {_OTHER_TEMPLATE}"
)
THINKING_OFF = (
    "hold reasoning, but their prompt has thinking turned off, so it is not trained. To keep it, turn thinking "
    "on in tokenizer.chat_template_kwargs and in the rows' own chat_template_kwargs."
)
THINKING_TURNED_ON = (
    "hold reasoning, so they are rendered with {switch}=true, which is not the chat template's default. Serve "
    "the student with that setting, or set tokenizer.chat_template_kwargs.{switch}=false to leave the "
    "reasoning out."
)
UNCLOSED_REASONING = (
    "hold reasoning with no end tag, which teaches the student to stop before it answers. To avoid that, "
    "complete or remove those answers."
)
ANSWER_TEXT = (
    "hold an answer that the chat template shortens or rewrites, so it is not trained as written. To keep it, "
    f"remove the template's own tags from the answer, {_OTHER_TEMPLATE}"
)
TEXT_BESIDE_CALLS = (
    "hold text beside a tool call, which the chat template has no place for, so it is not trained. To keep "
    f"it, move it to an assistant message of its own, {_OTHER_TEMPLATE}"
)
CALLS_AS_TEXT = (
    "hold tool calls, which the chat template has no syntax for, so each is written as a line of JSON. For "
    "another syntax, pass a template that renders tool_calls as tokenizer.chat_template=FILE."
)
SOME_CALLS = (
    "hold tool calls that the chat template leaves out, so they are not trained. To keep them, give each call "
    "its own assistant message, followed by its result."
)
TOOLS = (
    "hold tool definitions that the chat template leaves out, so the student does not see them. To keep the "
    f"list, write it in the system message, {_OTHER_TEMPLATE}"
)
MESSAGE = (
    "hold a {kind} that the chat template leaves out, so the student does not see it. To keep it, move its "
    f"text into a user message that is rendered, {_OTHER_TEMPLATE}"
)
NAME = (
    "hold a speaker's name that the chat template leaves out, so the student does not see it. To keep it, "
    f"write it in the message's content, {_OTHER_TEMPLATE}"
)
NO_STOP_TOKEN = (
    "hold an answer that no token ends, since the chat template writes none and the tokenizer has no eos. To "
    "teach the student to stop, set eos_token in the checkpoint's tokenizer_config.json."
)
NO_PROMPT = (
    "hold an answer for which the chat template can build no prompt, so it is context and is not trained. To "
    "train it, put a user message before it."
)
UNREAD_KWARGS = (
    "are rendered with chat_template_kwargs that the chat template never reads, so these have no effect. "
    "Check their names against the template."
)

_KINDS = {"system": "system message", "user": "user message", "assistant": "previous answer"}
# A system message shorter than this may appear in the prompt by chance.
_DISTINCTIVE_LENGTH = 16


def answer_warnings(template: ChatTemplate, answer: Message, completion: str, rendered: str) -> Iterator[str]:
    """`answer` is a trained message, with any reasoning in its field. `rendered` is the chat up to its end."""
    if not _holds(rendered, answer.get("name", "")):
        yield NAME
    thought, content = answer.get("reasoning_content", "").strip(), answer["content"].strip()
    # Search for the reasoning only before the answer, since either often repeats the other.
    before_content = completion.rpartition(content)[0] if content and content in completion else completion
    calls = answer.get("tool_calls")
    if thought not in (completion if calls else before_content):
        yield REASONING
    tags = tags_of(template) or THINK
    warnings = list(call_warnings(template, answer))
    if content.startswith((tags.start, THINK.start)) and tags.end not in content and THINK.end not in content:
        yield UNCLOSED_REASONING
    elif content not in completion and TEXT_BESIDE_CALLS not in warnings:
        yield ANSWER_TEXT
    if not all(_holds(completion, call["function"]["name"]) for call in calls or ()):
        yield SOME_CALLS
    yield from warnings


def call_warnings(template: ChatTemplate, answer: Message) -> Iterator[str]:
    """Warns of what the template's tool syntax cannot express, in a trained answer or in the history."""
    if not answer.get("tool_calls"):
        return
    form = call_format(template)
    if form is None:
        yield CALLS_AS_TEXT
        return
    if answer["content"].strip() and not form.has_place_for_content(answer):
        yield TEXT_BESIDE_CALLS
    if len(answer["tool_calls"]) > 1 and not form.keeps_parallel_calls:
        yield SOME_CALLS


def context_warnings(
    template: ChatTemplate, messages: list[Message], tools: list[Any] | None, prompt: str
) -> Iterator[str]:
    """`prompt` is the rendering of `messages`, which are all those before the last trained answer."""
    if not answer_end(template).stop_token:
        yield NO_STOP_TOKEN
    if any(name not in template.text for name in template.kwargs):
        yield UNREAD_KWARGS
    if tools:
        names = [tool.get("function", tool).get("name", "") for tool in tools if isinstance(tool, dict)]
        unchanged = template.probe(messages, add_generation_prompt=True) == template.probe(
            messages, tools, True
        )
        if (unchanged and tools != template.kwargs.get("tools")) or not all(_holds(prompt, n) for n in names):
            yield TOOLS
    if any(m["role"] in _KINDS and not _holds(prompt, m.get("name", "")) for m in messages):
        yield NAME

    # A message that is not found verbatim is either escaped or left out. Rendering a marker instead tells which.
    doubtful = {index for index, message in enumerate(messages) if _is_doubtful(message, prompt)}
    if doubtful:
        marked = [{**m, "content": marker(i)} if i in doubtful else m for i, m in enumerate(messages)]
        text = template.probe(marked, tools, add_generation_prompt=True) or prompt
        for index in sorted(doubtful):
            if marker(index) not in text and not (
                text is prompt and _holds(prompt, messages[index]["content"])
            ):
                yield MESSAGE.format(kind=_KINDS.get(messages[index]["role"], "tool result"))


def _is_doubtful(message: Message, prompt: str) -> bool:
    content = (message["content"] or "").strip()
    if not content or message.get("tool_calls"):
        return False  # Inference also drops what came with an earlier call, and `call_warnings` has seen it.
    if message["role"] not in _KINDS:
        return True  # Answers repeat tool results, so finding the text proves nothing.
    return content not in prompt or (message["role"] == "system" and len(content) < _DISTINCTIVE_LENGTH)


def _holds(prompt: str, value: Any) -> bool:
    text = str(value).strip()
    return text in prompt or json.dumps(text, ensure_ascii=False)[1:-1] in prompt
