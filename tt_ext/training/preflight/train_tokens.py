"""From `model.train_tokens` to the ids whose embedding and head rows are trained."""

from collections.abc import Sequence

import numpy as np

from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.corpus import Corpus
from tt_ext.data.samples import Tokenizer
from tt_ext.errors import UserError
from tt_ext.models.interface import CausalLM
from tt_ext.models.token_rows import unlearned_tokens
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World

_BLOCK_TOKENS = 2**24


def choose_train_tokens(
    student: CausalLM,
    tokenizer: Tokenizer,
    corpora: Sequence[Corpus],
    world: World,
    recorded_ids: list[int] | None,
) -> list[int]:
    """A resumed run passes the ids that it has trained so far."""
    is_auto = student.spec.train_tokens == "auto"
    ids = (
        recorded_ids
        if is_auto and recorded_ids is not None
        else world.on_main(lambda: _resolve(student, tokenizer, corpora))
    )
    if recorded_ids is not None and ids != recorded_ids:
        raise UserError(
            f"Cannot resume: model.train_tokens gives the ids {ids}, but the run has trained "
            f"{recorded_ids}. Set model.train_tokens=auto to go on with those, or start anew in "
            "another output_dir."
        )
    if ids:
        reason = ", which the checkpoint never learned" if is_auto else ""
        logger.info(
            f"Tokens: training the embedding and head rows of {_token_names(ids, tokenizer)}{reason}."
        )
    return ids


def _resolve(student: CausalLM, tokenizer: Tokenizer, corpora: Sequence[Corpus]) -> list[int]:
    """`auto` reads the student's embeddings, and so may download its weights."""
    if student.spec.train_tokens == "auto":
        return unlearned_tokens(student.weights, _in_data(_added_tokens(tokenizer), corpora))
    return sorted(
        {_token_id(token, tokenizer, student.spec.vocab_size) for token in student.spec.train_tokens or ()}
    )


def _token_names(ids: Sequence[int], tokenizer: Tokenizer) -> str:
    added = _added_tokens(tokenizer)
    names = [f"{added.get(token) or tokenizer.decode([token])!r} ({token})" for token in ids[:10]]
    return ", ".join(names) + (f" and {len(ids) - 10:,} more" if len(ids) > 10 else "")


def _added_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    """Special and added tokens: a chat template may use these although pretraining never did."""
    if isinstance(tokenizer, HFTokenizer):
        return {number: str(token) for number, token in tokenizer.hf.added_tokens_decoder.items()}
    return {number: token for token, number in getattr(tokenizer, "special_tokens", {}).items()}


def _in_data(added: dict[int, str], corpora: Sequence[Corpus]) -> list[int]:
    found: set[int] = set()
    for store in {store for corpus in corpora for store in corpus.stores}:
        for start in range(0, len(store.tokens), _BLOCK_TOKENS):
            found.update(np.flatnonzero(np.bincount(store.tokens[start : start + _BLOCK_TOKENS])).tolist())
    return sorted(found & added.keys())


def _token_id(token: str | int, tokenizer: Tokenizer, vocab_size: int) -> int:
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
