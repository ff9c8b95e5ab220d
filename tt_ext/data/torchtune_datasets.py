"""Reads a data set that torchtune's builders, or the user's own component, have already tokenised."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from tt_ext.compat.tune import dataset_fingerprint
from tt_ext.config.secrets import without_credentials
from tt_ext.data.chat.encoder import encoder_for
from tt_ext.data.chat.tokenizer import ONLY_LAST_DOCUMENT, HFTokenizer
from tt_ext.data.chat.torchtune_tokenizer import without_truncation
from tt_ext.data.interface import Tokenizer
from tt_ext.data.io.sources import Part
from tt_ext.data.samples import BadRow, Document, Encoded, from_token_ids
from tt_ext.data.tokenising import Job, Overlong
from tt_ext.errors import UserError, first_line


def dataset_job(dataset: Any, block: Mapping[str, Any], tokenizer: Tokenizer) -> Job:
    """For a data set whose items have `tokens` and unshifted `labels`."""
    name = block["_component_"]
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UserError(f"{name} must give a data set with a length and items by index.")
    pad_id = getattr(tokenizer, "pad_id", None)
    # Where the pad token is also BOS, stripping padding would strip the start of every sample.
    pad_id = None if pad_id == getattr(tokenizer, "bos_id", None) else pad_id

    def encode(index: int) -> Encoded:
        recording: Any = tokenizer.recording() if isinstance(tokenizer, HFTokenizer) else nullcontext([])
        try:
            with without_truncation(tokenizer), recording as chats:
                item = dataset[index]
            tokens, labels = item["tokens"], item["labels"]
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            raise BadRow(f"cannot get its tokens and labels: {first_line(error)}") from error
        if "seq_lens" not in item:
            doc = from_token_ids(tokens, labels, item.get("attention_mask"), pad_id)
            return _with_split_answers(doc, chats) if chats else Encoded([doc], "mask" in item)
        # The item is one of torchtune's packs. Split it back into its documents.
        boundaries = np.cumsum(np.asarray(item["seq_lens"]))[:-1]
        docs = zip(
            np.split(np.asarray(tokens), boundaries), np.split(np.asarray(labels), boundaries), strict=True
        )
        return Encoded([doc for pair in docs if len((doc := from_token_ids(*pair, None, pad_id)).tokens)])

    fingerprint = dataset_fingerprint(dataset) if name.startswith("torchtune.") else None
    label = without_credentials(str(block.get("data_files") or block.get("source") or name))
    part = Part(label, fingerprint, lambda: enumerate(range(len(dataset)), 1))
    settings = encoder_for(tokenizer).fingerprint
    overlong: Overlong = "split" if block.get("split_across_pack") else "truncate"
    return Job([part], encode, settings and repr((settings, block)), tokenizer.max_seq_len, overlong)


def _with_split_answers(doc: Document, chats: list[Encoded]) -> Encoded:
    """Adds the earlier documents of a split chat, since an item holds only the last."""
    warnings = tuple(dict.fromkeys(warning for chat in chats for warning in chat.warnings))
    *earlier, last = chats[-1].documents
    # If the data set changed the tokens or labels, as train_on_input does, keep only its own item.
    same_tokens = np.array_equal(doc.tokens, last.tokens)
    if len(chats) == 1 and same_tokens and np.array_equal(doc.supervised, last.supervised):
        return Encoded([*earlier, doc], True, warnings)
    is_split = any(len(chat.documents) > 1 for chat in chats)
    return Encoded([doc], True, (*warnings, ONLY_LAST_DOCUMENT) if is_split else warnings)
