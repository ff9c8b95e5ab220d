"""Do the tokenizer, the models and the data agree on each token id, and which ids has the student yet to learn?"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tt_ext.config import components
from tt_ext.config.schema import Component
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.corpus import Corpus
from tt_ext.data.samples import Tokenizer
from tt_ext.errors import UserError
from tt_ext.models.adapters import AdaptedWeights
from tt_ext.models.interface import CausalLM
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World
from tt_ext.teacher.vocabulary import (
    Vocabulary,
    compare,
    read_vocabulary,
)
from tt_ext.training.run import Models


def checked_tokenizer(block: Component, models: Models) -> Tokenizer:
    """Also pairs each teacher with the student."""
    student = models.student
    tokenizer = components.instantiate("tokenizer", _tokenizer_block(block, student))
    vocabulary = _data_vocabulary(block, tokenizer, student)
    models.teachers.pair_with(student, tokenizer, vocabulary, keeps_template=bool(block.get("chat_template")))
    return tokenizer


def _tokenizer_block(block: Component, student: CausalLM) -> Component:
    """A PEFT adapter with no tokenizer of its own has that of its base model."""
    weights = student.weights
    if not isinstance(weights, AdaptedWeights) or block.get("source") != weights.name:
        return block
    if weights.tokenizer_folder == weights.adapter.folder:
        return block
    template = weights.adapter.folder / "chat_template.jinja"
    if template.is_file() and block.get("chat_template") is None:
        block = block | {"chat_template": str(template)}
    return block | {"source": weights.label, "revision": weights.revision}


def _data_vocabulary(block: Component, tokenizer: Tokenizer, student: CausalLM) -> Vocabulary | None:
    """The vocabulary that the data is tokenised with, after checking that it is the student's."""
    weights = student.weights
    of_student = read_vocabulary(weights.tokenizer_folder)
    if isinstance(tokenizer, HFTokenizer):
        source = Path(tokenizer.hf.name_or_path)
    else:
        source = Path(block.get("path") or weights.tokenizer_folder)
    if (
        source.resolve() == weights.tokenizer_folder.resolve()
        or (of_tokenizer := read_vocabulary(source)) is None
    ):
        return of_student
    if of_student is not None:
        compare(of_tokenizer, of_student, {"tokenizer": str(source), "student": weights.name})
    # torchtune's tokenizers define their special tokens in code, so the checkpoint's files are more complete.
    return of_tokenizer if isinstance(tokenizer, HFTokenizer) else of_student or of_tokenizer


def check_lengths(corpora: Sequence[Corpus], student: CausalLM) -> None:
    longest = max(int(corpus.lengths.max()) for corpus in corpora)
    if student.spec.has_position_table and longest > student.spec.max_positions:
        raise UserError(
            f"A document has {longest:,} tokens, but the student takes {student.spec.max_positions:,}. "
            "Lower tokenizer.max_seq_len."
        )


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
        return student.unlearned_tokens(_in_data(_added_tokens(tokenizer), corpora))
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
