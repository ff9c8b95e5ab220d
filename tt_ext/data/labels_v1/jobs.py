"""How labels version 1 encodes one row of `auto_dataset`, or one item of any other data set."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torchtune.data import Message

from tt_ext.data import torchtune_datasets
from tt_ext.data.chat.encoder import encoder_for
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.chat.torchtune_tokenizer import without_truncation
from tt_ext.data.labels_v1 import layouts
from tt_ext.data.labels_v1.template import text_with_calls
from tt_ext.data.labels_v1.tokenizer import Tokenizer
from tt_ext.data.samples import BadRow, Chat, Document, Encoded, document, from_token_ids
from tt_ext.data.tokenising import Job
from tt_ext.errors import first_line


def old_tokenizer(tokenizer: Any) -> Any:
    return Tokenizer(tokenizer) if isinstance(tokenizer, HFTokenizer) else tokenizer


def fingerprint(tokenizer: Any) -> str | None:
    return tokenizer.fingerprint if isinstance(tokenizer, Tokenizer) else encoder_for(tokenizer).fingerprint


def encode_row(tokenizer: Any, columns: Mapping[str, str] | None, train_on_input: bool, row: Any) -> Encoded:
    sample = layouts.parse(row, columns)
    if isinstance(sample, Document):
        return Encoded([sample])
    if isinstance(sample, str):
        ids = tokenizer.encode(sample, add_bos=True, add_eos=True) if sample.strip() else []
        return Encoded([document(ids, np.ones(len(ids)))])
    if not sample.messages:
        return Encoded([], True)
    chat = (
        tokenizer.encode_chat(sample) if isinstance(tokenizer, Tokenizer) else _stock_chat(tokenizer, sample)
    )
    return Encoded([document(chat.tokens, np.ones(len(chat.tokens))) if train_on_input else chat], True)


def _stock_chat(tokenizer: Any, chat: Chat) -> Document:
    messages = [
        Message(message["role"].replace("tool", "ipython"), text_with_calls(message), masked=not trained)
        for message, trained in zip(chat.messages, chat.trained, strict=True)
    ]
    try:
        with without_truncation(tokenizer):
            sample = tokenizer({"messages": messages})
    except (ValueError, KeyError, RuntimeError) as error:
        raise BadRow(f"the tokenizer refuses it: {first_line(error)}") from error
    return document(sample["tokens"], np.logical_not(sample["mask"]))


def dataset_job(dataset: Any, block: Mapping[str, Any], tokenizer: Any) -> Job:
    """For a data set whose items have `tokens` and unshifted `labels`."""
    pad_id = getattr(tokenizer, "pad_id", None)
    pad_id = None if pad_id == getattr(tokenizer, "bos_id", None) else pad_id

    def encode(index: int) -> Encoded:
        try:
            with without_truncation(tokenizer):
                item = dataset[index]
            tokens, labels = item["tokens"], item["labels"]
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            raise BadRow(f"cannot get its tokens and labels: {first_line(error)}") from error
        if "seq_lens" not in item:
            return Encoded(
                [from_token_ids(tokens, labels, item.get("attention_mask"), pad_id)], "mask" in item
            )
        cuts = np.cumsum(np.asarray(item["seq_lens"]))[:-1]
        docs = zip(np.split(np.asarray(tokens), cuts), np.split(np.asarray(labels), cuts), strict=True)
        return Encoded([doc for pair in docs if len((doc := from_token_ids(*pair, None, pad_id)).tokens)])

    parts = torchtune_datasets.dataset_job(dataset, block, tokenizer).parts
    known = fingerprint(tokenizer)
    settings = known and repr(("labels_v1", known, block))
    return Job(
        parts,
        encode,
        settings,
        tokenizer.max_seq_len,
        "split" if block.get("split_across_pack") else "truncate",
    )
