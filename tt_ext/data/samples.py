"""The forms that a row takes on its way to tokens, and the limits on its size."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

IGNORE = -100

# The version of the rules that turn rows into tokens and labels. Runs and teacher caches record it, and keep
# the version that they began with. labels_v1/ has the rules of version 1.
LABELS_VERSION = 2

# These limits bound memory, and are far above any real row: LONGEST_ROW is about four million tokens.
LONGEST_ROW = 2**24  # characters
LONGEST_CHAT = 2**22  # characters. A chat is tokenised in one call, at about 200 bytes per character.
DEEPEST_NESTING = 64
TOO_LONG = f"is longer than the limit of {LONGEST_ROW:,} characters"


class BadRow(Exception):
    """Says what is wrong with a row. The caller that catches it adds the file and the row number."""


@dataclass(frozen=True)
class Chat:
    # As chat templates take them. Each has a role and content (a str), and may have reasoning_content,
    # tool_calls (with arguments as an object), name and tool_call_id.
    messages: list[dict[str, Any]]
    trained: list[bool]  # for each message, whether it is a supervised answer
    tools: list[Any] | None = None
    template_kwargs: dict[str, Any] | None = None  # the row's own, which override the tokenizer's


class Document(NamedTuple):
    """One token sequence. Attention never crosses from one document to another."""

    tokens: np.ndarray  # int32
    supervised: np.ndarray  # bool: whether the token is a target of the loss. The first never is.
    origin: str = ""  # the file and row number, for messages


class Encoded(NamedTuple):
    """What one row becomes."""

    documents: Sequence[Document]
    is_chat: bool = False
    # Each completes the sentence "N rows ..." and says how to fix it. Equal ones are counted and logged once.
    warnings: tuple[str, ...] = ()
    unread_columns: tuple[str, ...] = ()
    is_marked_bad: bool = False  # The row's `label` column is false, so it is left out.


def document(tokens: Any, supervised: Any) -> Document:
    flags = np.array(supervised, dtype=bool)
    flags[:1] = False
    return Document(np.asarray(tokens, dtype=np.int32), flags)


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
