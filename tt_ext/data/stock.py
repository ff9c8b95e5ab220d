"""Documents in the item formats of torchtune's own recipes. tt_ext's recipes do not use this module."""

from typing import Any

import numpy as np
import torch

from tt_ext.data.samples import IGNORE, Document, document


def as_sample(doc: Document) -> dict[str, Any]:
    """An item as torchtune's recipes take it. They shift the labels themselves."""
    return {
        "tokens": doc.tokens.tolist(),
        "labels": np.where(doc.supervised, doc.tokens, IGNORE).tolist(),
    }


def as_pack(documents: list[Document], length: int, pad_id: int) -> dict[str, torch.Tensor]:
    """An item of torchtune's `PackedDataset`, in which the padding counts as a last document."""
    if padding := length - sum(len(doc.tokens) for doc in documents):
        documents = [*documents, document([pad_id] * padding, [False] * padding)]
    samples, lengths = [as_sample(doc) for doc in documents], [len(doc.tokens) for doc in documents]
    pack = {key: torch.tensor([n for sample in samples for n in sample[key]]) for key in ("tokens", "labels")}
    return pack | {
        "input_pos": torch.cat([torch.arange(n) for n in lengths]),
        "seq_lens": torch.tensor(lengths),
    }
