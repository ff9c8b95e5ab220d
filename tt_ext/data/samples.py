"""One sample, on its way from a row to tokens."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

IGNORE = -100

# Which rules turn rows into tokens and labels. Runs and teacher caches record it, and keep the rules that
# they began with. data/labels_v1 has those of version 1.
LABELS_VERSION = 2

# Far above any real row: the longest is some four million tokens.
LONGEST_ROW = 2**24  # characters
LONGEST_CHAT = 2**22  # characters. A chat is tokenised in one call, which takes about 200 bytes for each.
DEEPEST_NESTING = 64
TOO_LONG = f"is longer than the limit of {LONGEST_ROW:,} characters"


class BadRow(Exception):
    """Says what is wrong with a row; whoever catches it knows the file and the row's number."""


@dataclass(frozen=True)
class Chat:
    # As chat templates take them. Each has a role and content (a str), and may have reasoning_content,
    # tool_calls (with arguments as an object), name and tool_call_id.
    messages: list[dict[str, Any]]
    trained: list[bool]  # by message: is it an answer to learn from?
    tools: list[Any] | None = None
    template_kwargs: dict[str, Any] | None = None  # the row's own, which override the tokenizer's


class Document(NamedTuple):
    """Tokens that attend to one another."""

    tokens: np.ndarray  # int32
    supervised: np.ndarray  # bool: this token is predicted from those before it. Never the first.
    origin: str = ""  # where the user finds it


class Encoded(NamedTuple):
    """What one row becomes."""

    documents: Sequence[Document]
    is_chat: bool = False
    # Fixed sentences that complete "N rows ..." and give the way out. Each is counted, and printed once.
    warnings: tuple[str, ...] = ()
    unread_columns: tuple[str, ...] = ()
    is_marked_bad: bool = False  # Its label says that it must not be trained on.


def document(tokens: Any, supervised: Any) -> Document:
    flags = np.array(supervised, dtype=bool)
    flags[:1] = False
    return Document(np.asarray(tokens, dtype=np.int32), flags)


def from_token_ids(
    tokens: Any, labels: Any = None, attended: Any = None, pad_id: int | None = None
) -> Document:
    """A sample that comes tokenised, with unshifted labels. Padding on either side is removed."""
    try:
        ids = np.asarray(tokens, dtype=np.int32)
        targets = ids if labels is None else np.asarray(labels, dtype=np.int32)
        real = None if attended is None else np.asarray(attended, dtype=bool)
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
    """For a tokenizer or template that has no place for tool calls: each is a line of JSON."""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))
