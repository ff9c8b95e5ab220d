"""torchtune's tokenizers and data sets, and the user's own, as sources of documents; and documents as its items."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from datasets.fingerprint import Hasher
from torchtune.data import Message

from tt_ext.compat.tune import dataset_fingerprint
from tt_ext.config.secrets import without_credentials
from tt_ext.data.chat.tokenizer import ONLY_LAST_DOCUMENT, HFTokenizer
from tt_ext.data.io.sources import Part
from tt_ext.data.samples import (
    IGNORE,
    BadRow,
    Chat,
    Document,
    Encoded,
    document,
    from_token_ids,
    text_with_calls,
)
from tt_ext.data.tokenising import Job
from tt_ext.errors import UserError, first_line


@dataclass(frozen=True)
class Encoder:
    """Gives one of torchtune's tokenizers the two methods of ours that `auto_dataset` calls."""

    tokenizer: Any

    def encode_chat(self, chat: Chat) -> Encoded:
        messages = [_message(*pair) for pair in zip(chat.messages, chat.trained, strict=True)]
        try:
            with _no_limit(self.tokenizer):
                sample = self.tokenizer({"messages": messages})
        except (ValueError, KeyError, RuntimeError) as error:
            raise BadRow(f"the tokenizer refuses it: {first_line(error)}") from error
        return Encoded([document(sample["tokens"], np.logical_not(sample["mask"]))], True, _losses(chat))

    def encode_text(self, text: str) -> Document:
        ids = self.tokenizer.encode(text, add_bos=True, add_eos=True) if text.strip() else []
        return document(ids, np.ones(len(ids)))


def tokenizer_fingerprint(tokenizer: Any) -> str | None:
    """None for the user's own class, whose code may have changed since the last run."""
    if isinstance(tokenizer, HFTokenizer):
        return tokenizer.fingerprint
    parts = [tokenizer, getattr(tokenizer, "prompt_template", None) or tokenizer]
    is_stock = all(type(part).__module__.startswith("torchtune.") for part in parts)
    return Hasher.hash(tokenizer) if is_stock else None


def dataset_job(dataset: Any, block: Mapping[str, Any], tokenizer: Any) -> Job:
    """For a data set whose items have `tokens` and unshifted `labels`."""
    name = block["_component_"]
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UserError(f"{name} must give a data set with a length and items by index.")
    pad_id = getattr(tokenizer, "pad_id", None)
    pad_id = None if pad_id == getattr(tokenizer, "bos_id", None) else pad_id

    def encode(index: int) -> Encoded:
        recording: Any = tokenizer.recording() if isinstance(tokenizer, HFTokenizer) else nullcontext([])
        try:
            with _no_limit(tokenizer), recording as chats:
                item = dataset[index]
            tokens, labels = item["tokens"], item["labels"]
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            raise BadRow(f"cannot get its tokens and labels: {first_line(error)}") from error
        if "seq_lens" not in item:
            doc = from_token_ids(tokens, labels, item.get("attention_mask"), pad_id)
            return _with_split_answers(doc, chats) if chats else Encoded([doc], "mask" in item)
        cuts = np.cumsum(np.asarray(item["seq_lens"]))[:-1]
        docs = zip(np.split(np.asarray(tokens), cuts), np.split(np.asarray(labels), cuts), strict=True)
        return Encoded([doc for pair in docs if len((doc := from_token_ids(*pair, None, pad_id)).tokens)])

    fingerprint = dataset_fingerprint(dataset) if name.startswith("torchtune.") else None
    label = without_credentials(str(block.get("data_files") or block.get("source") or name))
    part = Part(label, fingerprint, lambda: enumerate(range(len(dataset)), 1))
    settings = tokenizer_fingerprint(tokenizer)
    overlong = "split" if block.get("split_across_pack") else "truncate"
    return Job([part], encode, settings and repr((settings, block)), tokenizer.max_seq_len, overlong)  # type: ignore[arg-type]


def as_sample(doc: Document) -> dict[str, Any]:
    """An item as torchtune's recipes take it. They shift the labels themselves."""
    return {
        "tokens": doc.tokens.tolist(),
        "labels": np.where(doc.supervised, doc.tokens, IGNORE).tolist(),
    }


def as_pack(documents: list[Document], length: int, pad_id: int) -> dict[str, torch.Tensor]:
    if room := length - sum(len(doc.tokens) for doc in documents):
        documents = [*documents, document([pad_id] * room, [False] * room)]
    samples, lengths = [as_sample(doc) for doc in documents], [len(doc.tokens) for doc in documents]
    pack = {key: torch.tensor([n for sample in samples for n in sample[key]]) for key in ("tokens", "labels")}
    return pack | {
        "input_pos": torch.cat([torch.arange(n) for n in lengths]),
        "seq_lens": torch.tensor(lengths),
    }


def _with_split_answers(doc: Document, chats: list[Encoded]) -> Encoded:
    """An item holds only the last document of a chat that was split. This brings back the others."""
    warnings = tuple(dict.fromkeys(warning for chat in chats for warning in chat.warnings))
    *earlier, last = chats[-1].documents
    # The data set may have changed the sample, or may train on the input too. Then its own word stands.
    same_tokens = np.array_equal(doc.tokens, last.tokens)
    if len(chats) == 1 and same_tokens and np.array_equal(doc.supervised, last.supervised):
        return Encoded([*earlier, doc], True, warnings)
    is_split = any(len(chat.documents) > 1 for chat in chats)
    return Encoded([doc], True, (*warnings, ONLY_LAST_DOCUMENT) if is_split else warnings)


def _losses(chat: Chat) -> tuple[str, ...]:
    """What a torchtune message has no place for."""
    answers = [message for message, trained in zip(chat.messages, chat.trained, strict=True) if trained]
    found = {
        "hold reasoning in a field, which is not trained": any(m.get("reasoning_content") for m in answers),
        "hold tool calls, each of which is written as a line of JSON": any(
            message.get("tool_calls") for message in chat.messages
        ),
        "hold tool definitions, which are left out": chat.tools,
        "hold a speaker's name, which is left out": any(
            message.get("name") and message["role"] != "tool" for message in chat.messages
        ),
        "set chat_template_kwargs, which have no effect": chat.template_kwargs,
    }
    hint = "To render them with the model's chat template, use tt_ext.data.hf_tokenizer."
    return tuple(f"{loss} with a torchtune tokenizer. {hint}" for loss, holds in found.items() if holds)


def _message(message: Mapping[str, Any], trained: bool) -> Message:
    return Message(message["role"].replace("tool", "ipython"), text_with_calls(message), masked=not trained)


@contextmanager
def _no_limit(tokenizer: Any) -> Iterator[None]:
    """torchtune cuts a long row in silence, and may put an end token there. We cut it, and count it."""
    limit, tokenizer.max_seq_len = tokenizer.max_seq_len, None
    try:
        yield
    finally:
        tokenizer.max_seq_len = limit
