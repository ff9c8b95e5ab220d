"""Decides what is supervised in a chat, as text, and finds the parts of it that its template leaves out.

There is one rule. An answer's context is the prompt that inference would build from the messages before it.
Its completion is all that the model must then write, through its stop token. Answers share a document for as
long as each one's context and completion are a prefix of the next one's context.
"""

import dataclasses
import itertools
import json
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from tt_ext.data.chat import reasoning, tool_calls
from tt_ext.data.chat.reasoning import THINK, tags_of
from tt_ext.data.chat.template import (
    ANSWER,
    PROBE_ANSWER,
    PROBE_QUESTION,
    QUESTION,
    ChatTemplate,
    Message,
    answer_end,
    cached_probe,
    marker,
    text_after,
)
from tt_ext.data.chat.tool_calls import call_format
from tt_ext.data.samples import BadRow, Chat, check_split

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
_WINDOW = 8  # answers; see `_Renderer.in_windows`


def _answer_warnings(
    template: ChatTemplate, answer: Message, completion: str, rendered: str
) -> Iterator[str]:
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
    warnings = list(_call_warnings(template, answer))
    if content.startswith((tags.start, THINK.start)) and tags.end not in content and THINK.end not in content:
        yield UNCLOSED_REASONING
    elif content not in completion and TEXT_BESIDE_CALLS not in warnings:
        yield ANSWER_TEXT
    if not all(_holds(completion, call["function"]["name"]) for call in calls or ()):
        yield SOME_CALLS
    yield from warnings


def _call_warnings(template: ChatTemplate, answer: Message) -> Iterator[str]:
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


def _context_warnings(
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
        return False  # Inference also drops what came with an earlier call, and `_call_warnings` has seen it.
    if message["role"] not in _KINDS:
        return True  # Answers repeat tool results, so finding the text shows nothing.
    return content not in prompt or (message["role"] == "system" and len(content) < _DISTINCTIVE_LENGTH)


def _holds(prompt: str, value: Any) -> bool:
    text = str(value).strip()
    return text in prompt or json.dumps(text, ensure_ascii=False)[1:-1] in prompt


class Completion(NamedTuple):
    """Where a supervised span lies in a document's text."""

    start: int
    end: int
    # Where its generation prompt ends, which is before `start` if an empty reasoning block lies between them.
    # None if the text does not hold that prompt, because the chat's reasoning has turned thinking on.
    prompt_end: int | None
    message: int  # the answer's index in the chat

    def moved(self, new_offset: Callable[[int], int]) -> "Completion":
        prompt_end = None if self.prompt_end is None else new_offset(self.prompt_end)
        return Completion(new_offset(self.start), new_offset(self.end), prompt_end, self.message)


class RenderedDocument(NamedTuple):
    text: str
    completions: list[Completion]


class _Turn(NamedTuple):
    context: str
    completion: str
    trailer: str  # what the template writes after the stop token
    prompt_end: int | None
    message: int


def render_chat(template: ChatTemplate, chat: Chat) -> tuple[list[RenderedDocument], list[str]]:
    """The chat's documents, and warnings about whatever the template left out."""
    renderer = _Renderer(template, chat)
    return renderer.documents(), renderer.warnings


def render_prompt(template: ChatTemplate, chat: Chat) -> tuple[list[RenderedDocument], list[str]]:
    """Like `render_chat`, for the one document that inference would build to have the chat answered."""
    renderer = _Renderer(template, dataclasses.replace(chat, trained=[False] * len(chat.messages)))
    prompt = renderer.prompt(renderer.history)
    omitted = _context_warnings(template, renderer.history, renderer.tools, prompt)
    return [RenderedDocument(prompt, [])], [*renderer.warnings, *omitted]


class _Renderer:
    """Renders one chat."""

    def __init__(self, template: ChatTemplate, chat: Chat) -> None:
        self.chat = chat
        self.warnings: list[str] = []
        self.trained = [
            i for i, m in enumerate(chat.messages) if m["role"] == "assistant" and chat.trained[i]
        ]
        self.answers = {
            index: reasoning.split_reasoning(template, message)
            for index, message in enumerate(chat.messages)
            if message["role"] == "assistant"
        }
        has_reasoning = any(self.answers[index][1].text for index in self.trained)
        self.switch = switch = reasoning.thinking_switch(template) if has_reasoning else None
        if switch:
            template = template.with_kwargs({switch: True})
            self.warnings.append(THINKING_TURNED_ON.format(switch=switch))
        self.template = template
        self.tools = tool_calls.adapt_tools(template, chat.tools)

        # Earlier answers carry their reasoning in `reasoning_content`, as a server would pass it. It stays
        # inline only if it uses the model's own tags and the template does not read that field.
        history = list(chat.messages)
        for index, (answer, thought) in self.answers.items():
            if not thought.as_written or reasoning.reads_field(template):
                history[index] = reasoning.with_reasoning(answer, thought)
            if not chat.trained[index]:
                self.warnings += _call_warnings(template, history[index])
        self.history = tool_calls.adapt_messages(template, history)

    def documents(self) -> list[RenderedDocument]:
        if not self.trained:
            return [RenderedDocument(self.template.render(self.history, self.tools), [])]
        *earlier, last = self.trained
        whole = self.in_windows() if len(earlier) > 2 * _WINDOW else None
        if whole is None:
            check_split(answers=len(self.trained))
        last_turn = self.last_turn
        self.warnings += _context_warnings(self.template, self.history[:last], self.tools, last_turn.context)

        documents = [whole] if whole else _merge(itertools.chain(self.earlier_turns(earlier), [last_turn]))
        if last + 1 < len(self.history):
            # Messages after the last answer count only where every token is supervised.
            text, completions = documents[-1]
            whole_chat = self.template.probe(self.history, self.tools)
            if whole_chat.startswith(text[: completions[-1].end]):
                documents[-1] = RenderedDocument(whole_chat, completions)
        return documents

    @cached_property
    def last_turn(self) -> _Turn:
        return self.turn(self.history[: self.trained[-1]], self.trained[-1])

    def earlier_turns(self, indices: list[int]) -> Iterable[_Turn]:
        for index in indices:
            try:
                yield self.turn(self.history[:index], index)
            except BadRow:
                # The template takes the whole chat, but not this prefix, such as a greeting before any question.
                self.warnings.append(NO_PROMPT)

    def in_windows(self) -> RenderedDocument | None:
        """A long chat as one document, in linear time; None if it must be rendered answer by answer.

        Rendering each answer after all messages before it takes quadratic time. Here a few answers at a time
        are rendered right after the chat's opening messages, and what each window adds is joined. The result
        is used only if it equals the last answer's true context and completion.
        """
        opening = self.history[: min(self.answers)]
        text = ""
        completions: list[Completion] = []
        for at in range(0, len(self.trained) - 1, _WINDOW):
            window = self.trained[at : at + _WINDOW + 1]  # It starts with the previous window's last answer.
            first = window[0] if at else len(opening)
            try:
                merged = _merge(self.turn(opening + self.history[first:index], index) for index in window)
            except BadRow:
                return None
            if len(merged) > 1:
                return None
            window_text, found = merged[0]
            known = found.pop(0).end if at else 0
            shift = len(text) - known
            text += window_text[known : found[-1].end]
            completions += [each.moved(partial(operator.add, shift)) for each in found]
        last_turn = self.last_turn
        if text != last_turn.context + last_turn.completion:
            return None
        return RenderedDocument(text + last_turn.trailer, completions)

    def turn(self, before: list[Message], index: int) -> _Turn:
        template = self.template
        prompt = self.prompt(before)
        prefill = reasoning.prefill_of(template, prompt)
        answer, thought = self.answers[index]
        if thought.text and prefill.is_closed:
            thought = reasoning.Reasoning()
            self.warnings.append(THINKING_OFF)

        given = reasoning.with_reasoning(answer, thought)
        (message,) = tool_calls.adapt_messages(template, [given])
        has_calls = bool(message.get("tool_calls"))
        if has_calls:
            message["tool_calls"] = self.history[index]["tool_calls"]  # Keeps the chat-wide call ids.
        rendered = template.render([*before, message], self.tools)
        stem = prompt.removesuffix(prefill.text)
        turn = rendered.removeprefix(stem) if rendered.startswith(stem) else self.turn_alone(message)

        is_rendered = bool(thought.text) and reasoning.renders_field(template, has_calls)
        masked, completion = reasoning.continue_prompt(template, prefill, turn, thought, is_rendered)
        completion, trailer = _through_stop_token(template, completion, has_calls)
        self.warnings += _answer_warnings(template, given, completion, rendered)
        return _Turn(prompt + masked, completion, trailer, None if self.switch else len(prompt), index)

    def prompt(self, before: list[Message]) -> str:
        if before:
            prompt = self.template.render(before, self.tools, add_generation_prompt=True)
            return prompt + _missing_header(self.template)
        # Inference builds no prompt from no messages, so an opening answer follows what precedes it.
        return self.template.render([PROBE_ANSWER], self.tools).partition(ANSWER)[0].rstrip(" ")

    def turn_alone(self, message: Message) -> str:
        """An assistant turn after its header, for a template that rewrites the history once it is added.

        Mistral v0.3 then drops the system text, and gpt-oss the reasoning of earlier tool calls.
        """
        header = text_after(QUESTION, self.prompt([PROBE_QUESTION]))
        header = header.removesuffix(reasoning.prefill_of(self.template, header).text)
        turn = text_after(QUESTION, self.template.render([PROBE_QUESTION, message], self.tools))
        return turn[self.template.common_prefix_length(turn, header) :]


def _merge(turns: Iterable[_Turn]) -> list[RenderedDocument]:
    documents: list[RenderedDocument] = []
    written, total = None, 0
    for turn in turns:
        continues = written is not None and turn.context.startswith(written)
        completions: Sequence[Completion] = documents.pop().completions if continues else []
        total += 0 if continues else len(written or "")
        check_split(characters=total)
        written = turn.context + turn.completion
        completion = Completion(len(turn.context), len(written), turn.prompt_end, turn.message)
        documents.append(RenderedDocument(written + turn.trailer, [*completions, completion]))
    return documents


def _through_stop_token(template: ChatTemplate, turn: str, has_calls: bool) -> tuple[str, str]:
    """Splits a turn after its stop token, which is added if the template omits it."""
    end = answer_end(template)
    stop, closing = tool_calls.call_end(template) if has_calls else (end.stop_token, end.stop_token)
    if closing != stop:
        # Such a template closes the turn after every call but the first. The model closes it once.
        return turn.replace(closing, "") + closing, ""
    completion = turn.removesuffix(end.trailer).rstrip()
    if completion.endswith((stop, *template.configured_stops)):
        return completion, turn[len(completion) :]
    return turn + closing, ""


@cached_probe
def _missing_header(template: ChatTemplate) -> str:
    """The assistant's header, for a template with no generation prompt. Inference code must append it."""
    if "add_generation_prompt" in template.text:
        return ""
    after_question = text_after(QUESTION, template.probe([PROBE_QUESTION]))
    before_answer = text_after(QUESTION, template.probe([PROBE_QUESTION, PROBE_ANSWER]).partition(ANSWER)[0])
    header = before_answer[template.common_prefix_length(before_answer, after_question) :]
    # A space before the answer is part of its first token.
    return header.removesuffix(reasoning.prefill_of(template, header).text).rstrip(" ")
