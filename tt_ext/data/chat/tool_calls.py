"""Gives tool definitions, calls and results to a chat template in the form that it takes."""

import dataclasses
import itertools
import json
from collections.abc import Sequence
from typing import Any

from tt_ext.data.chat.template import (
    ANSWER,
    PROBE_ANSWER,
    PROBE_QUESTION,
    ChatTemplate,
    Message,
    answer_end,
    cached_probe,
    implied_stop_token,
    marker,
    text_after,
)
from tt_ext.data.samples import text_with_calls

_FUNCTION, _RESULT = marker("function"), marker("result")
_FIRST_VALUE, _SECOND_VALUE = marker("first"), marker("second")
_RESULT_ROLES = ("tool", "ipython", "environment", "observation", "function")


@dataclasses.dataclass(frozen=True)
class _CallFormat:
    """How a template wants an assistant message that calls tools."""

    json_arguments: bool  # a JSON string in place of an object
    null_content: bool  # None in place of an empty string
    needs_ids: bool  # it refuses a call or a result that has no id
    keeps_content: bool = True  # it renders text and calls in one message
    keeps_content_with_reasoning: bool = True
    keeps_parallel_calls: bool = True

    def has_place_for_content(self, message: Message) -> bool:
        return self.keeps_content_with_reasoning if "reasoning_content" in message else self.keeps_content

    def adapt(self, message: Message) -> Message:
        calls = message["tool_calls"]
        if self.json_arguments:
            calls = [_with_json_arguments(call) for call in calls]
        content = message["content"] if self.has_place_for_content(message) else ""
        return {**message, "tool_calls": calls, "content": content or (None if self.null_content else "")}


@cached_probe
def call_format(template: ChatTemplate) -> _CallFormat | None:
    """None if the template has no syntax for tool calls."""
    for needs_ids, null_content, json_arguments in itertools.product((False, True), repeat=3):
        form = _CallFormat(json_arguments, null_content, needs_ids)
        text = _probe_calls(template, form, [_FIRST_VALUE])
        # A template that prints the arguments verbatim needs a JSON string: a dict would print as its repr.
        if _FUNCTION not in text or _FIRST_VALUE not in text or repr({"key": _FIRST_VALUE}) in text:
            continue
        if not needs_ids and not _probe_calls(template, form, [_FIRST_VALUE], result_role="tool"):
            with_ids = dataclasses.replace(form, needs_ids=True)
            form = with_ids if _probe_calls(template, with_ids, [_FIRST_VALUE], result_role="tool") else form
        with_content = _probe_calls(template, form, [_FIRST_VALUE], content=ANSWER)
        with_both = _probe_calls(template, form, [_FIRST_VALUE], content=ANSWER, reasoning_content="Hm.")
        parallel = _probe_calls(template, form, [_FIRST_VALUE, _SECOND_VALUE])
        return dataclasses.replace(
            form,
            keeps_content=ANSWER in with_content and _FIRST_VALUE in with_content,
            keeps_content_with_reasoning=ANSWER in with_both and _FIRST_VALUE in with_both,
            keeps_parallel_calls=_FIRST_VALUE in parallel and _SECOND_VALUE in parallel,
        )
    return None


def adapt_messages(template: ChatTemplate, messages: Sequence[Message]) -> list[Message]:
    if not any(message.get("tool_calls") or message["role"] == "tool" for message in messages):
        return list(messages)
    form = call_format(template)
    adapted = []
    for message in _with_ids(messages) if form and form.needs_ids else messages:
        if message["role"] == "tool":
            message = {**message, "role": _result_role(template)}
        elif message.get("tool_calls") and form:
            message = form.adapt(message)
        elif message.get("tool_calls"):
            message = {**message, "content": text_with_calls(message)}
            del message["tool_calls"]
        adapted.append(message)
    return adapted


def adapt_tools(template: ChatTemplate, tools: list[Any] | None) -> list[Any] | None:
    """Wraps bare function schemas in {"type": "function", ...}, for a template that requires it."""
    if not tools or _reads_bare_schemas(template):
        return tools
    return [
        {"type": "function", "function": tool} if isinstance(tool, dict) and "name" in tool else tool
        for tool in tools
    ]


def probe_call(template: ChatTemplate, **fields: str) -> str:
    """A rendered probe chat whose last message has one call, and `fields`."""
    form = call_format(template)
    return _probe_calls(template, form, [_FIRST_VALUE], **fields) if form else ""


@cached_probe
def call_end(template: ChatTemplate) -> tuple[str, str]:
    """The stop token of a turn that calls tools, and the text to add if the template leaves that turn open."""
    form, end = call_format(template), answer_end(template)
    if form is None:
        return end.stop_token, end.stop_token
    after_one = text_after(_FIRST_VALUE, _probe_calls(template, form, [_FIRST_VALUE]))
    if not end.is_rendered:
        with_result = _probe_calls(template, form, [_FIRST_VALUE], result_role=_result_role(template))
        stop = implied_stop_token(template, text_after(_FIRST_VALUE, with_result).removeprefix(after_one))
        return stop, stop

    after_one = after_one.removesuffix(end.trailer)
    after_two = text_after(_SECOND_VALUE, _probe_calls(template, form, [_FIRST_VALUE, _SECOND_VALUE]))
    if after_one.endswith(end.stop_token):
        return end.stop_token, end.stop_token
    if after_two.startswith(after_one) and after_two.endswith(end.stop_token):
        # DeepSeek-R1's distilled models have a template that closes the turn only after a second call.
        return end.stop_token, after_two.removeprefix(after_one)
    # gpt-oss and Gemma 4 end a tool call with a different stop token than an answer.
    tokens = template.find_control_tokens(after_one)
    stop = tokens[-1][0] if tokens and not after_one[tokens[-1].end() :].strip() else end.stop_token
    return stop, stop


@cached_probe
def _result_role(template: ChatTemplate) -> str:
    form = call_format(template)
    for role in _RESULT_ROLES:
        if form:
            text = _probe_calls(template, form, [_FIRST_VALUE], result_role=role)
        else:
            text = template.probe([PROBE_QUESTION, PROBE_ANSWER, {"role": role, "content": _RESULT}])
        if _RESULT in text and (role == "tool" or role in template.text):
            return role
    return "tool"


@cached_probe
def _reads_bare_schemas(template: ChatTemplate) -> bool:
    schema = {"name": _FUNCTION, "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
    return _FUNCTION in template.probe([PROBE_QUESTION], [schema], add_generation_prompt=True)


def _probe_calls(
    template: ChatTemplate, form: _CallFormat, values: list[str], result_role: str = "", **fields: str
) -> str:
    calls = [{"type": "function", "function": {"name": _FUNCTION, "arguments": {"key": v}}} for v in values]
    messages = [
        PROBE_QUESTION,
        form.adapt({"role": "assistant", "content": "", "tool_calls": calls, **fields}),
    ]
    if result_role:
        messages.append({"role": result_role, "content": _RESULT})
    return template.probe(_with_ids(messages) if form.needs_ids else messages)


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _with_ids(messages: Sequence[Message]) -> list[Message]:
    """Numbers the calls that have no id, and pairs results that name no call with the calls in order."""
    numbers = itertools.count(1)
    unanswered: list[dict[str, Any]] = []
    linked = []
    for message in messages:
        if message.get("tool_calls"):
            # Mistral's templates insist on nine letters or digits.
            calls = [{"id": f"call{next(numbers):05d}", **call} for call in message["tool_calls"]]
            message, unanswered = {**message, "tool_calls": calls}, list(calls)
        elif message["role"] in _RESULT_ROLES and unanswered:
            message = {"tool_call_id": unanswered.pop(0)["id"], **message}
        linked.append(message)
    return linked
