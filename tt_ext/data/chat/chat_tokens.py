"""Turns a chat's rendered documents into tokens, and marks those of its completions as supervised.

The text of a special token inside a message, such as <|im_end|>, does not end or start a turn. It becomes a
placeholder before the chat is rendered, so that every special token in the rendered text is the template's own.
It is then restored, and encoded as ordinary text.

At inference the prompt is tokenised alone. In the whole text its end may be tokenised differently, as when the
line break that ends it merges with an answer's indentation. Such an answer is tokenised separately from its prompt.
It then ends its document, since the next prompt holds it with the tokens of the whole text.
"""

import bisect
import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from tt_ext.data.chat.template import any_of
from tt_ext.data.chat.turns import Completion, RenderedDocument
from tt_ext.data.samples import BadRow, Chat, Document, check_split, document

WARNING = "spell a control token inside a message. It is read as ordinary text, so it ends no turn."

# Letters and digits only, so that no template escapes a placeholder.
_PREFIX = "ttextcontrol"
_PLACEHOLDER = re.compile(rf"{_PREFIX}(\d+)x")

Span = tuple[int, int]

# Only the end of a prompt can depend on what follows. So many of its tokens are compared, and twice as many are
# encoded again, since the first of those are taken for the start of a text.
_COMPARED_TOKENS = 8


class _ControlText:
    """Added tokens that are not special, such as <tool_call>, are meant to be written, and stay tokens."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._by_id = {n: t.content for n, t in backend.get_added_tokens_decoder().items() if t.special}
        # The prefix gets a placeholder too, so that a row's own text is never taken for one.
        self._spellings = [_PREFIX, *self._by_id.values()]
        self._numbers = {spelling: number for number, spelling in enumerate(self._spellings)}
        self._pattern = any_of(frozenset(self._spellings))

    def masked(self, chat: Chat, reasoning_tags: Collection[str]) -> tuple[Chat, set[str]]:
        """The chat with placeholders, and the special tokens they replace. Answers keep `reasoning_tags`."""
        spelled: set[str] = set()

        def mask(value: Any, kept: Collection[str] = ()) -> Any:
            if isinstance(value, str):
                return self._pattern.sub(lambda found: placeholder(found[0], kept), value)
            if isinstance(value, dict):
                return {mask(key): mask(item) for key, item in value.items()}
            return [mask(item) for item in value] if isinstance(value, list) else value

        def placeholder(spelling: str, kept: Collection[str]) -> str:
            if any(spelling in tag for tag in kept):
                return spelling
            spelled.add(spelling)
            return f"{_PREFIX}{self._numbers[spelling]}x"

        messages = [
            {
                key: mask(value, reasoning_tags if (message["role"], key) == ("assistant", "content") else ())
                for key, value in message.items()
            }
            for message in chat.messages
        ]
        return dataclasses.replace(chat, messages=messages, tools=mask(chat.tools)), spelled - {_PREFIX}

    def restored(self, masked_text: str) -> tuple[str, list[Span]]:
        """Replaces the placeholders by their original text, and returns the spans of that text too."""
        text, spans = "", []
        for number, part in enumerate(_PLACEHOLDER.split(masked_text)):
            if number % 2:
                part = self._spellings[int(part)]
                spans.append((len(text), len(text) + len(part)))
            text += part
        return text, spans

    def spelled_out(
        self, ids: list[int], offsets: list[Span], spelled: list[Span], text: str
    ) -> list[list[int]]:
        """Each token of `text` in a list, but a control token within `spelled` as its ordinary tokens."""
        starts = {start for start, _ in spelled}
        return [
            self._plain.encode(text[slice(*span)], add_special_tokens=False).ids
            # A token's span includes any white space that it strips.
            if token in self._by_id and text.find(self._by_id[token], *span) in starts
            else [token]
            for token, span in zip(ids, offsets, strict=True)
        ]

    def restored_offsets(self, masked_text: str) -> Callable[[int], int]:
        """Maps an offset in `masked_text` to the same place in its restored text."""
        found = list(_PLACEHOLDER.finditer(masked_text))
        ends = [each.end() for each in found]
        shifts = [
            0,
            *itertools.accumulate(len(self._spellings[int(each[1])]) - len(each[0]) for each in found),
        ]
        return lambda offset: offset + shifts[bisect.bisect_right(ends, offset)]

    @functools.cached_property
    def _plain(self) -> Any:
        plain = tokenizers.Tokenizer.from_str(self._backend.to_str())
        plain.encode_special_tokens = True
        return plain


class _Text(NamedTuple):
    text: str
    spelled: list[Span]  # the control tokens that are a message's own text
    ids: list[int]
    offsets: list[Span]

    def token_at(self, offset: int) -> int:
        """The first token that ends after `offset`."""
        return bisect.bisect_right(self.offsets, offset, key=lambda span: span[1])

    def token_from(self, offset: int) -> int:
        """The first token that starts at `offset` or later."""
        return bisect.bisect_left(self.offsets, offset, key=lambda span: span[0])


class _Answer(NamedTuple):
    completion: Completion
    first: int  # its first token


_NO_TEXT = _Text("", [], [], [])


def encode(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> Any:
    try:
        return backend.encode(text, add_special_tokens=add_special_tokens)
    except (TypeError, UnicodeError) as error:
        raise BadRow("its text holds half of a surrogate pair, which is not valid Unicode") from error


class ChatTokens:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self.control_text = _ControlText(backend)
        added = backend.get_added_tokens_decoder()
        # The tokenizer first splits the raw text at these tokens, so encoding can restart at any of them.
        self._boundary_ids = {n for n, token in added.items() if not (token.normalized or token.single_word)}

    def documents(self, rendered: list[RenderedDocument]) -> Iterator[tuple[Document, list[int]]]:
        """Each document, with the messages that its answers come from."""
        whole, count, characters = _NO_TEXT, 0, 0
        for masked_text, completions in rendered:
            whole = self._encoded(*self.control_text.restored(masked_text), reused=whole)
            if whole.spelled:
                new_offset = self.control_text.restored_offsets(masked_text)
                completions = [each.moved(new_offset) for each in completions]
            for tokens, answers in self._divided(whole, completions):
                count += 1
                check_split(count, characters)
                characters += len(tokens.text)
                yield self._labelled(tokens, answers), [each.completion.message for each in answers]

    def completed(self, prompt: str, completion: str, trailer: str) -> Document:
        """For text that is rendered already, whose control tokens are meant as such."""
        whole = self._encoded(prompt + completion + trailer, [])
        span = Completion(len(prompt), len(prompt) + len(completion), len(prompt), 0)
        ((tokens, answers),) = self._divided(whole, [span])
        return self._labelled(tokens, answers)

    def _encoded(self, text: str, spelled: list[Span], reused: _Text = _NO_TEXT) -> _Text:
        """The documents of a split chat share their history, which is tokenised only once."""
        previous, _, ids, offsets = reused
        shared = bisect.bisect_left(offsets, True, key=lambda span: not text.startswith(previous[: span[1]]))
        kept = next((index for index in reversed(range(shared)) if ids[index] in self._boundary_ids), 0)
        if not kept:
            encoding = encode(self._backend, text)
            return _Text(text, spelled, encoding.ids, encoding.offsets)
        at = offsets[kept][0]
        encoding = encode(self._backend, text[at:])
        return _Text(text, spelled, ids[:kept] + encoding.ids, offsets[:kept] + _moved(encoding.offsets, at))

    def _before(self, whole: _Text, end: int) -> _Text:
        return self._encoded(whole.text[:end], whole.spelled, reused=whole)

    def _divided(self, whole: _Text, completions: list[Completion]) -> Iterator[tuple[_Text, list[_Answer]]]:
        """The text's tokens with their answers. An answer that is tokenised separately ends a document."""
        answers: list[_Answer] = []
        for completion in completions:
            first = whole.token_at(completion.start)
            if self._ends_as_alone(whole, first, completion.start):
                answers.append(_Answer(completion, first))
                continue
            context = self._before(whole, completion.start)
            answers.append(_Answer(completion, len(context.ids)))
            # They are equal if the prompt's last token absorbs the white space after it.
            if context.ids != whole.ids[: len(context.ids)]:
                end = len(whole.text) if completion is completions[-1] else completion.end
                yield self._continued(context, whole, end), answers
                answers = []
        if answers or not completions:
            yield whole, answers

    def _ends_as_alone(self, whole: _Text, count: int, end: int) -> bool:
        """Whether the first `count` tokens end as the text up to `end` does, when nothing follows it."""
        start = whole.offsets[count - 2 * _COMPARED_TOKENS][0] if count > 2 * _COMPARED_TOKENS else 0
        alone = encode(self._backend, whole.text[start:end]).ids
        return alone[-_COMPARED_TOKENS:] == whole.ids[max(0, count - _COMPARED_TOKENS) : count]

    def _continued(self, context: _Text, whole: _Text, end: int) -> _Text:
        """The context's tokens, and after them those of the rest of `whole`, up to `end`."""
        start, stop = len(context.text), whole.token_from(end) if end < len(whole.text) else len(whole.ids)
        later = range(whole.token_from(start), stop)
        kept = next((index for index in later if whole.ids[index] in self._boundary_ids), stop)
        text = whole.text[start : whole.offsets[kept][0] if kept < stop else end]
        encoding = encode(self._without_prefix_space, text)
        return _Text(
            whole.text[:end],
            whole.spelled,
            context.ids + encoding.ids + whole.ids[kept:stop],
            context.offsets + _moved(encoding.offsets, start) + whole.offsets[kept:stop],
        )

    @functools.cached_property
    def _without_prefix_space(self) -> tokenizers.Tokenizer:
        """Many tokenizers put a space before a text. An answer continues its prompt, and must get none."""
        fields = json.loads(self._backend.to_str())
        steps = [fields["normalizer"], fields["pre_tokenizer"]]
        for step in filter(None, steps):  # The list grows by the steps of each `Sequence`.
            steps += step.get("normalizers") or step.get("pretokenizers") or []
            unset = {"prepend": "", "prepend_scheme": "never", "add_prefix_space": False, "strip_left": False}
            step.update({name: value for name, value in unset.items() if name in step})
        return tokenizers.Tokenizer.from_str(json.dumps(fields))

    def _labelled(self, tokens: _Text, answers: list[_Answer]) -> Document:
        ids, starts = self._spelled_out(tokens)
        supervised, prompts = np.zeros(len(ids), dtype=bool), {}
        for (start, end, prompt_end, _), first in answers:
            supervised[starts[first] : starts[tokens.token_from(end)]] = True
            if prompt_end is not None and prompt_end != start:
                prompts[int(starts[first])] = self._prompt(tokens, prompt_end, ids, starts)
        return document(ids, supervised)._replace(prompts=prompts)

    def _prompt(
        self, tokens: _Text, end: int, ids: np.ndarray, starts: np.ndarray
    ) -> Callable[[], np.ndarray]:
        count = tokens.token_at(end)
        if self._ends_as_alone(tokens, count, end):
            return ids[: starts[count]].copy
        return self._spelled_out(self._before(tokens, end))[0].copy

    def _spelled_out(self, tokens: _Text) -> tuple[np.ndarray, np.ndarray]:
        """The final ids, and the index in them of each of `tokens` and of the end."""
        if not tokens.spelled:
            return np.array(tokens.ids, dtype=np.int32), np.arange(len(tokens.ids) + 1)
        pieces = self.control_text.spelled_out(tokens.ids, tokens.offsets, tokens.spelled, tokens.text)
        ids = np.array(list(itertools.chain(*pieces)), dtype=np.int32)
        return ids, np.cumsum([0, *map(len, pieces)])


def _moved(offsets: list[Span], by: int) -> list[Span]:
    return [(start + by, end + by) for start, end in offsets]
