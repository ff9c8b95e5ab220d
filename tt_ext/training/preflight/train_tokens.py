"""From `model.train_tokens` to the ids whose embedding and head rows are trained."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.corpus import Corpus
from tt_ext.errors import UserError
from tt_ext.models.token_rows import unlearned_tokens
from tt_ext.models.torchtune.causal_lm import Model

_BLOCK_TOKENS = 2**24


def resolve_train_tokens(student: Model, tokenizer: Any, corpora: Sequence[Corpus]) -> list[int]:
    """`auto` reads the student's embeddings, and so may download its weights."""
    if student.train_tokens == "auto":
        return unlearned_tokens(student.weights, _in_data(_added_tokens(tokenizer), corpora))
    return sorted({_token_id(token, tokenizer, student.vocabulary) for token in student.train_tokens or ()})


def token_names(ids: Sequence[int], tokenizer: Any) -> str:
    added = _added_tokens(tokenizer)
    names = [f"{added.get(token) or tokenizer.decode([token])!r} ({token})" for token in ids[:10]]
    return ", ".join(names) + (f" and {len(ids) - 10:,} more" if len(ids) > 10 else "")


def _added_tokens(tokenizer: Any) -> dict[int, str]:
    """Special and added tokens, which are those that a template can add to the vocabulary of pretraining."""
    if isinstance(tokenizer, HFTokenizer):
        return {number: str(token) for number, token in tokenizer.hf.added_tokens_decoder.items()}
    return {number: token for token, number in getattr(tokenizer, "special_tokens", {}).items()}


def _in_data(added: dict[int, str], corpora: Sequence[Corpus]) -> list[int]:
    found: set[int] = set()
    for store in {store for corpus in corpora for store in corpus.stores}:
        for start in range(0, len(store.tokens), _BLOCK_TOKENS):
            found.update(np.flatnonzero(np.bincount(store.tokens[start : start + _BLOCK_TOKENS])).tolist())
    return sorted(found & added.keys())


def _token_id(token: str | int, tokenizer: Any, vocab_size: int) -> int:
    if isinstance(token, str):
        if isinstance(tokenizer, HFTokenizer):
            number = tokenizer.hf.backend_tokenizer.token_to_id(token)
        else:
            number = getattr(tokenizer, "special_tokens", {}).get(token)
        if number is None:
            raise UserError(
                f"model.train_tokens holds {token!r}, which is not one token of the student's vocabulary. "
                "Spell it as tokenizer.json does, or give its id."
            )
        token = number
    if not 0 <= token < vocab_size:
        raise UserError(
            f"model.train_tokens holds the id {token}, but the student's ids are 0 to {vocab_size - 1:,}."
        )
    return token
