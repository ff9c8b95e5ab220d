"""The forms that a row takes on its way to tokens, the limits on its size, and what a tokenizer must provide."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from tt_ext.config.schema import DEFAULT_TEACHER

IGNORE = -100

# These limits bound memory, and are far above any real row: LONGEST_ROW is about four million tokens.
LONGEST_ROW = 2**24  # characters
LONGEST_CHAT = 2**22  # characters. A chat is tokenised in one call, at about 200 bytes per character.
# Every document of a split chat repeats the history, so time and memory grow with the square of its length.
MOST_SPLIT_ANSWERS = 500
LONGEST_SPLIT = 8 * LONGEST_ROW  # characters
DEEPEST_NESTING = 64
TOO_LONG = f"is longer than the limit of {LONGEST_ROW:,} characters"


class BadRow(Exception):
    """Says what is wrong with a row. The caller that catches it adds the file and the row number."""


class UnknownTeacher(BadRow):
    """It is never skipped: the fault is as likely in the config, and would then cost all of a teacher's rows."""


def check_split(answers: int = 0, characters: int = 0) -> None:
    """Refuses a chat whose answers each need a document, if they are too many or together too long."""
    start, hint = "its answers each need a copy of the history", "Divide the chat into shorter ones"
    if answers > MOST_SPLIT_ANSWERS:
        raise BadRow(f"{start}, and such a chat may have at most {MOST_SPLIT_ANSWERS:,} answers. {hint}")
    if characters > LONGEST_SPLIT:
        raise BadRow(f"{start}, and together exceed {LONGEST_SPLIT:,} characters. {hint}")


@dataclass(frozen=True)
class Chat:
    # As chat templates take them. Each has a role and content (a str), and may have reasoning_content,
    # tool_calls (with arguments as an object), name and tool_call_id.
    messages: list[dict[str, Any]]
    trained: list[bool]  # for each message, whether it is a supervised answer
    tools: list[Any] | None = None
    template_kwargs: dict[str, Any] | None = None  # the row's own, which override the tokenizer's

    @property
    def is_prompt(self) -> bool:
        """Whether it ends with a turn that awaits an answer."""
        last = self.messages[-1:]
        return any(m["role"] == "tool" or (m["role"] == "user" and m["content"].strip()) for m in last)

    def before_last_answer(self) -> "Chat":
        """The messages that the last answer replies to. For a prompt, that is all of them."""
        end = len(self.messages)
        while end and self.messages[end - 1]["role"] == "assistant":
            end -= 1
        return self.before(end)

    def before(self, message: int) -> "Chat":
        messages = self.messages[:message]
        return replace(self, messages=messages, trained=[False] * len(messages))


class Document(NamedTuple):
    """One token sequence. Attention never crosses from one document to another."""

    tokens: np.ndarray  # int32
    supervised: np.ndarray  # bool: whether the token is a target of the loss. The first never is.
    origin: str = ""  # the file and row number, for messages
    # The same answers as the teacher reads them, if it has its own tokenizer, template or prompt. The n-th run of
    # supervised tokens is the same answer in both. With one vocabulary, only its stop token may differ.
    teacher_view: "Document | None" = None
    # A row with no answer: the tokens end with the generation prompt, and none is supervised.
    is_prompt: bool = False
    # The generation prompts that are not simply the tokens before an answer, by the index of its first token.
    # They are functions, since only that of the last answer that fits `max_seq_len` is ever needed.
    prompts: Mapping[int, Callable[[], np.ndarray]] = {}
    teacher_id: str = DEFAULT_TEACHER  # the name of the teacher that scores it

    @property
    def for_teacher(self) -> "Document":
        return self if self.teacher_view is None else self.teacher_view

    @property
    def prompt(self) -> np.ndarray:
        """The tokens from which inference would write the last answer. For plain text, only the first token.

        An answer's context may hold more, such as the empty reasoning block of Qwen3's answers with no reasoning.
        """
        if not (spans := answer_spans(self)):
            return self.tokens
        last = spans[-1]
        # Under `train_on_input`, one span holds all of the answers.
        start = max((start for start in self.prompts if last.start <= start < last.stop), default=None)
        found = self.tokens[:0] if start is None else self.prompts[start]()
        return found if len(found) else self.tokens[: last.start]

    def window(self, start: int, stop: int, head: Sequence[int] | np.ndarray = ()) -> "Document":
        """Its tokens from `start` to `stop`, with no teacher's view, after the unsupervised tokens `head`."""
        front = np.asarray(head, dtype=np.int32)

        def moved(prompt: Callable[[], np.ndarray]) -> np.ndarray:
            return np.concatenate([front, prompt()[start:]])

        prompts = {
            at - start + len(front): partial(moved, prompt)
            for at, prompt in self.prompts.items()
            if start < at < stop
        }
        tokens = np.concatenate([front, self.tokens[start:stop]])
        supervised = np.concatenate([np.zeros(len(front), dtype=bool), self.supervised[start:stop]])
        return document(tokens, supervised)._replace(prompts=prompts)


class Encoded(NamedTuple):
    """What one row becomes."""

    documents: Sequence[Document]
    is_chat: bool = False
    # Each completes the sentence "N rows ..." and says how to fix it. Equal ones are counted and logged once.
    warnings: tuple[str, ...] = ()
    unread_columns: tuple[str, ...] = ()
    is_marked_bad: bool = False  # The row's `label` column is false, so it is left out.
    # For each document, the message that each run of supervised tokens comes from. They are counted from the
    # chat's end, so that a system turn in front changes nothing. Empty if the tokenizer cannot tell.
    answers: Sequence[Sequence[int]] = ()
    unpaired_answers: int = 0  # left out, because the teacher's rendering does not hold them
    # The tokens with which the teacher's views begin in all rows that have this row's teacher prompt.
    teacher_prefix: Sequence[int] = ()
    teacher_id: str = DEFAULT_TEACHER


def document(tokens: Any, supervised: Any) -> Document:
    flags = np.array(supervised, dtype=bool)
    flags[:1] = False
    return Document(np.asarray(tokens, dtype=np.int32), flags)


def answer_spans(doc: Document) -> list[slice]:
    """Each stretch of consecutive supervised tokens."""
    edges = np.flatnonzero(np.diff(doc.supervised, prepend=False, append=False))
    return [slice(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def prompt_document(tokens: Any) -> Document:
    return document(tokens, np.zeros(len(tokens), dtype=bool))._replace(is_prompt=True)


def with_rendered_prompts(encoded: Encoded, chat: Chat, encode_prompt: Callable[[Chat], Encoded]) -> Encoded:
    """For a chat whose answers changed how all of it was rendered, so that its documents hold no prompt."""

    def prompt(message: int) -> np.ndarray:
        try:
            return encode_prompt(chat.before(message)).documents[0].tokens
        except BadRow:  # The template takes these messages only as they were rendered.
            return np.empty(0, dtype=np.int32)

    documents = []
    for doc, messages in zip(encoded.documents, encoded.answers, strict=True):
        # From the end, since two answers with no token between them are one span.
        answers = zip(reversed(answer_spans(doc)), reversed(messages), strict=False)
        prompts = {span.start: partial(prompt, at) for span, at in answers if at > -len(chat.messages)}
        documents.append(doc._replace(prompts=prompts))
    return encoded._replace(documents=documents)


def with_supervised_inputs(documents: Sequence[Document]) -> list[Document]:
    """Supervises every token. The prefix that a split chat's documents share is trained only in the first."""
    result, previous = [], np.empty(0, dtype=np.int32)
    for doc in documents:
        is_new = np.arange(len(doc.tokens)) >= common_prefix_length(doc.tokens, previous)
        prompts = {span.start: doc.tokens[: span.start].copy for span in answer_spans(doc)} | dict(
            doc.prompts
        )
        whole = document(doc.tokens, doc.supervised | is_new)._replace(prompts=prompts)
        result.append(doc if doc.is_prompt else whole)
        previous = doc.tokens
    return result


def without_prompts(microbatches: Sequence[Sequence[Document]]) -> list[list[Document]]:
    return [[doc for doc in documents if not doc.is_prompt] for documents in microbatches]


def common_prefix_length(tokens: Any, other: Any) -> int:
    length = min(len(tokens), len(other))
    return int(np.logical_and.accumulate(np.equal(tokens[:length], other[:length])).sum())


def from_token_ids(
    tokens: Any, labels: Any = None, attention_mask: Any = None, pad_id: int | None = None
) -> Document:
    """A document from a pre-tokenised row with unshifted labels. Padding on either side is removed."""
    try:
        ids = np.asarray(tokens, dtype=np.int32)
        targets = ids if labels is None else np.asarray(labels, dtype=np.int32)
        real = None if attention_mask is None else np.asarray(attention_mask, dtype=bool)
    except (TypeError, ValueError, OverflowError) as error:
        raise BadRow("its token ids, labels and attention mask must be lists of whole numbers") from error
    if ids.ndim != 1 or targets.shape != ids.shape or (real is not None and real.shape != ids.shape):
        raise BadRow("its token ids, labels and attention mask must be flat lists of one length")
    supervised = targets != IGNORE
    if (targets != ids)[supervised].any():
        raise BadRow(f"each label must be its own token or {IGNORE}. Do not shift them: the recipe does")
    if real is None:
        content = np.flatnonzero(supervised | (ids != pad_id))
        real = np.zeros(len(ids), dtype=bool)
        if len(content):
            real[content[0] : content[-1] + 1] = True
    return document(ids[real], supervised[real])


def text_with_calls(message: Mapping[str, Any]) -> str:
    """The message's text with each tool call as a line of JSON, for templates with no tool syntax."""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))


class Tokenizer(Protocol):
    max_seq_len: int | None
    pad_id: int

    def encode(self, text: str, add_bos: bool = True, add_eos: bool = True) -> list[int]: ...

    def decode(self, token_ids: list[int]) -> str: ...

    def __call__(self, sample: Mapping[str, Any], inference: bool = False) -> dict[str, Any]:
        """Turns `sample["messages"]`, a list of torchtune's `Message`, into `tokens` and `mask`."""
