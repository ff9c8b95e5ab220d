"""Do the tokenizer, both models and the data agree on what each token id means?"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tt_ext.config import components
from tt_ext.config.schema import Component, Config
from tt_ext.data.chat.pairing import TemplatePair
from tt_ext.data.chat.tokenizer import HFTokenizer, has_tokenizer
from tt_ext.data.corpus import Corpus
from tt_ext.data.samples import Tokenizer
from tt_ext.errors import UserError
from tt_ext.models.adapters import AdaptedWeights
from tt_ext.models.interface import CausalLM
from tt_ext.runtime.logging import logger
from tt_ext.teacher.alignment.aligned_teacher import AlignedTeacher
from tt_ext.teacher.interface import ModelProfile, Teacher
from tt_ext.teacher.views import ViewTeacher
from tt_ext.teacher.vocabulary import (
    VocabMatch,
    Vocabulary,
    check_pair,
    compare,
    read_chat_template,
    read_vocabulary,
    warn_if_smaller,
)

_BLOCK_TOKENS = 2**24


def checked_tokenizer(config: Config, student: CausalLM, teacher: Teacher) -> tuple[Tokenizer, VocabMatch]:
    tokenizer = components.instantiate("tokenizer", _tokenizer_block(config, student))
    vocabulary = _data_vocabulary(config, tokenizer, student)
    if isinstance(teacher, AlignedTeacher):
        if not isinstance(tokenizer, HFTokenizer):
            raise UserError(
                "teacher_alignment needs the student's Hugging Face tokenizer. "
                "Set the tokenizer block to tt_ext.data.hf_tokenizer."
            )
        teacher.pair_with(tokenizer, student.spec.vocab_size)
        warn_if_smaller(ModelProfile.of(student), teacher.profile)
    if isinstance(teacher, AlignedTeacher) or not config.has_teacher:
        vocab_size = student.spec.vocab_size
        return tokenizer, VocabMatch(None, min(vocab_size, vocabulary.size) if vocabulary else vocab_size)
    match = check_pair(ModelProfile.of(student), teacher.profile, vocabulary)
    if isinstance(tokenizer, HFTokenizer) and not config.tokenizer.get("chat_template"):
        if tokenizer.template is None:
            tokenizer.borrow_template(teacher.profile.folder, teacher.profile.label)
        elif isinstance(teacher, ViewTeacher) and (own := _with_other_template(teacher.profile, tokenizer)):
            logger.info(
                "Data: the teacher has another chat template than the student, and reads chats in its own."
            )
            teacher.use_own_template(TemplatePair(tokenizer, own))
    return tokenizer, match


def _with_other_template(teacher: ModelProfile, student: HFTokenizer) -> HFTokenizer | None:
    """The teacher's tokenizer, if it has a chat template that is not the student's."""
    text, own = read_chat_template(teacher.folder), student.template
    assert own is not None
    # One text renders differently where it reads `bos_token` or `eos_token`. Loading a tokenizer is slow.
    if not text or (text == own.text and "_token" not in text) or not has_tokenizer(teacher.folder):
        return None
    tokenizer = HFTokenizer(str(teacher.folder), None)
    tokenizer.source, other = teacher.label, tokenizer.template
    if other is None:
        return None
    own_tokens, other_tokens = (
        [t for t in each.special_tokens if t[0] in each.text] for each in (own, other)
    )
    return None if (own.text, own_tokens) == (other.text, other_tokens) else tokenizer


def describe_vocabulary(config: Config, teacher: Teacher, match: VocabMatch) -> str:
    tokens_found = f"{match.num_real_tokens:,} tokens"
    if isinstance(teacher, AlignedTeacher):
        pair = teacher.pair
        return (
            f"The student has {tokens_found} and the teacher {len(pair.teacher.ids):,}. They are aligned by their "
            f"bytes, and {len(pair.same_tokens or pair.shared):,} are in both."
        )
    if config.has_teacher:
        return f"The teacher's vocabulary matches the student's, over {tokens_found}."
    return f"The student's vocabulary has {tokens_found}."


def pair_for_replay(student: CausalLM, teacher: AlignedTeacher) -> None:
    """An incident has no tokenizer block, so the student's checkpoint supplies the tokenizer."""
    teacher.pair_with(HFTokenizer(str(student.weights.tokenizer_folder), None), student.spec.vocab_size)


def _tokenizer_block(config: Config, student: CausalLM) -> Component:
    """A PEFT adapter with no tokenizer of its own has that of its base model."""
    block, weights = config.tokenizer, student.weights
    if not isinstance(weights, AdaptedWeights) or block.get("source") != weights.name:
        return block
    if weights.tokenizer_folder == weights.adapter.folder:
        return block
    template = weights.adapter.folder / "chat_template.jinja"
    if template.is_file() and block.get("chat_template") is None:
        block = block | {"chat_template": str(template)}
    return block | {"source": weights.label, "revision": weights.revision}


def _data_vocabulary(config: Config, tokenizer: Tokenizer, student: CausalLM) -> Vocabulary | None:
    """The vocabulary that the data is tokenised with, after checking that it is the student's."""
    weights = student.weights
    of_student = read_vocabulary(weights.tokenizer_folder)
    if isinstance(tokenizer, HFTokenizer):
        source = Path(tokenizer.hf.name_or_path)
    else:
        source = Path(config.tokenizer.get("path") or weights.tokenizer_folder)
    if (
        source.resolve() == weights.tokenizer_folder.resolve()
        or (of_tokenizer := read_vocabulary(source)) is None
    ):
        return of_student
    if of_student is not None:
        compare(of_tokenizer, of_student, {"tokenizer": str(source), "student": weights.name})
    # torchtune's tokenizers define their special tokens in code, so the checkpoint's files are more complete.
    return of_tokenizer if isinstance(tokenizer, HFTokenizer) else of_student or of_tokenizer


def check_tokens(corpora: Sequence[Corpus], match: VocabMatch, student: CausalLM, teacher: Teacher) -> None:
    """Can each model read its own view of the data?"""
    views = [corpus.for_teacher() for corpus in corpora]
    sizes = student.spec.vocab_size, teacher.profile.vocab_size
    if isinstance(teacher, AlignedTeacher):
        _check_own_ids("student", corpora, sizes[0])
        _check_own_ids("teacher", views, sizes[1])
    elif isinstance(teacher, ViewTeacher) and teacher.templates:
        # The teacher's template may use tokens that the student lacks. Answers are in the student's.
        check_ids(corpora, match, min(sizes))
        _check_own_ids("teacher", views, sizes[1])
    else:
        check_ids([*corpora, *views], match, min(sizes))
    check_lengths(corpora, {"student": student})


def _check_own_ids(role: str, corpora: Sequence[Corpus], vocab_size: int) -> None:
    for store in {store for corpus in corpora for store in corpus.stores}:
        if (token := store.id_range[1]) >= vocab_size:
            raise UserError(
                f"{store.holder_of(int(store.tokens.argmax())).origin} has id {token} in the {role}'s tokenizer, but "
                f"the {role} has only {vocab_size:,} embeddings. Use the tokenizer that came with its weights."
            )


def check_ids(corpora: Sequence[Corpus], match: VocabMatch, vocab_size: int) -> None:
    """`vocab_size` is the smaller of the two models'."""
    for store in {store for corpus in corpora for store in corpus.stores}:
        if not match.conflicts and store.id_range[0] >= 0 and store.id_range[1] < vocab_size:
            continue
        for start in range(0, len(store.tokens), _BLOCK_TOKENS):
            block = store.tokens[start : start + _BLOCK_TOKENS]
            bad = np.flatnonzero(np.isin(block, list(match.conflicts)) | (block >= vocab_size) | (block < 0))
            if len(bad):
                token, origin = int(block[bad[0]]), store.holder_of(start + bad[0]).origin
                reason = match.conflicts.get(
                    token, f"id {token} is outside the {vocab_size:,} that both models have"
                )
                raise UserError(
                    f"{origin} uses a token that the two models do not share: {reason}.\n"
                    "Use models with the same special tokens (both base, or both instruct), data without it, or "
                    "teacher_alignment=bytes."
                )


def check_lengths(corpora: Sequence[Corpus], models: Mapping[str, CausalLM]) -> None:
    longest = max(int(corpus.lengths.max()) for corpus in corpora)
    for role, model in models.items():
        if model.spec.has_position_table and longest > model.spec.max_positions:
            raise UserError(
                f"A document has {longest:,} tokens, but the {role} takes {model.spec.max_positions:,}. "
                "Lower tokenizer.max_seq_len."
            )


def teacher_data_options(config: Config, teacher: Teacher) -> dict[str, Any]:
    """The arguments of `prepare_data` that say how the teacher tokenises a document."""
    return {
        "teacher_tokenizer": teacher.tokenizer if isinstance(teacher, AlignedTeacher) else None,
        "teacher_max_positions": teacher.profile.max_positions if config.has_teacher else None,
        "templates": teacher.templates if isinstance(teacher, ViewTeacher) else None,
    }
