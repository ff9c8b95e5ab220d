"""One teacher, as the rest of tt_ext knows it: it takes the student's documents, and reads its own view of them."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from tt_ext.data.batch import Batch, supervised_count
from tt_ext.data.chat.pairing import TemplatePair
from tt_ext.data.chat.teacher_view import TeacherRenderer
from tt_ext.data.chat.tokenizer import HFTokenizer, has_tokenizer
from tt_ext.data.corpus import Corpus
from tt_ext.data.samples import Document, Tokenizer, document
from tt_ext.losses.objective import HiddenStates, TeacherOutput, TopK
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World
from tt_ext.teacher.end_tokens import EndTokens
from tt_ext.teacher.interface import ModelProfile, TeacherBackend
from tt_ext.teacher.vocabulary import (
    VocabMatch,
    Vocabulary,
    check_own_ids,
    check_pair,
    check_shared_ids,
    read_chat_template,
)


class Teacher:
    """For one vocabulary: both views supervise the same tokens, so the outputs correspond one to one.

    Call `pair_with`, or `restore`, before it gives outputs.
    """

    has_student_tokenizer = True

    def __init__(self, backend: TeacherBackend) -> None:
        self.backend, self.config, self.profile = backend, backend.config, backend.profile
        self.vocab = VocabMatch(None, self.profile.vocab_size)
        self.templates: TemplatePair | None = None
        self._student_vocab_size = self.profile.vocab_size
        self._stop_ids: tuple[int, int] | None = None  # the student's and the teacher's, if they differ
        self.end_tokens = EndTokens()

    def pair_with(
        self, student: ModelProfile, tokenizer: Tokenizer, vocabulary: Vocabulary | None, keeps_template: bool
    ) -> None:
        """Checks that ids mean the same to both, and finds out which chat template the teacher reads.

        `vocabulary` is that of `tokenizer`. `keeps_template` says that the user has set one template for all models.
        """
        self.vocab, self._student_vocab_size = (
            check_pair(student, self.profile, vocabulary),
            student.vocab_size,
        )
        if isinstance(tokenizer, HFTokenizer) and not keeps_template:
            if tokenizer.template is None:
                tokenizer.borrow_template(self.profile.folder, self.profile.label)
            elif own := _with_other_template(self.profile, tokenizer):
                logger.info(
                    f"Data: the {self.config.role} has another chat template than the student, and reads chats in "
                    "its own."
                )
                self.templates = TemplatePair(tokenizer, own)
                self._stop_ids = self.templates.stop_ids
        if isinstance(tokenizer, HFTokenizer):
            size = self.shared_vocab_size or min(student.vocab_size, self.profile.vocab_size)
            self.end_tokens = EndTokens.of(tokenizer, self.profile.folder, size, self._stop_ids is not None)
        logger.info(
            f"The {self.config.role}'s vocabulary matches the student's, over {self.vocab.num_real_tokens:,} tokens."
        )

    def restore(
        self, student: ModelProfile, shared_vocab_size: int | None, documents: Sequence[Document]
    ) -> None:
        """In place of `pair_with`, for a replay or a plan, which has no tokenizer."""
        self.vocab, self._student_vocab_size = (
            VocabMatch(shared_vocab_size, student.vocab_size),
            student.vocab_size,
        )
        # The views of finished answers end with the teacher's stop token.
        for doc, view in zip(documents, teacher_views(documents), strict=True):
            own, other = doc.tokens[doc.supervised][-1:].tolist(), view.tokens[view.supervised][-1:].tolist()
            if own and other and own != other:
                self._stop_ids = own[0], other[0]

    @property
    def shared_vocab_size(self) -> int | None:
        """How many logits the divergence is over. None for all."""
        top_k_size = self.backend.top_k_vocab_size
        return min(top_k_size, self._student_vocab_size) if top_k_size else self.vocab.shared_vocab_size

    def own_tokenizer(self) -> HFTokenizer | None:
        """The one whose chat template and stop tokens its views have, unless that is the student's."""
        return self.templates.teacher if self.templates else None

    def renderer(self, tokenizer: Tokenizer) -> TeacherRenderer:
        """Gives each row its view, as the data is tokenised with the student's `tokenizer`."""
        return TeacherRenderer(
            tokenizer, None, self.config.prompt, self.profile.max_positions, self.templates
        )

    def check_data(self, tokenizer: Tokenizer, corpora: Sequence[Corpus]) -> None:
        """Can each model read its own view of these documents, and does the teacher have outputs for them?"""
        views, name = [corpus.for_teacher() for corpus in corpora], self.config.name
        smaller_size = min(self._student_vocab_size, self.profile.vocab_size)
        # The teacher's own template may use tokens that the student lacks. Answers are in the student's.
        check_shared_ids(corpora if self.templates else [*corpora, *views], name, self.vocab, smaller_size)
        if self.templates:
            check_own_ids(views, name, "teacher", self.profile.vocab_size)
        self.backend.check_data(tokenizer, views)

    def check_loss(self, takes_logits: bool) -> None:
        """`takes_logits` says that the loss has no fused form."""

    def report_alignment(
        self, corpus: Corpus, load: Callable[[], None], world: World, mode: ExecutionMode
    ) -> None:
        """For `tt-ext check`: how much of its probability the student can learn from, if not all."""

    def num_aligned(self, documents: Sequence[Document]) -> int:
        """How many of their supervised tokens it teaches."""
        return supervised_count(documents)

    def prefetch(self, step: Hashable, documents: Sequence[Document]) -> None:
        self.backend.prefetch(step, teacher_views(documents))

    def release(self, step: Hashable) -> None:
        self.backend.release(step)

    def output(self, batch: Batch, mode: ExecutionMode) -> tuple[TeacherOutput, int]:
        """At the supervised tokens of the student's batch, and the FLOPs that it costs here."""
        if any(doc.teacher_view is not None for doc in batch.documents):
            batch = Batch.of(teacher_views(batch.documents), batch.tokens.device)
        output = self.backend.output(batch, mode)
        flops = self._flops(batch, output)
        # Otherwise the student would learn to end its turn with a token that its own template never stops on.
        return (output if self._stop_ids is None else _with_swapped_ids(output, *self._stop_ids)), flops

    def _flops(self, batch: Batch, output: TeacherOutput) -> int:
        if (flops := self.backend.flops) is not None:
            return flops.of_batch(batch.tokens.shape[1], len(batch.targets), batch.lengths)
        # Cached or served hidden states still go through the teacher's head here. Top-k outputs cost nothing.
        return 2 * output.hidden.numel() * self.profile.vocab_size if isinstance(output, HiddenStates) else 0

    def with_answer(self, prompt: Document, completion_ids: Sequence[int]) -> Document:
        """The prompt followed by the student's sample, in both views. Only the sample is supervised.

        `prompt.is_prompt` is False for the start of a plain text.
        """
        if prompt.teacher_view is None and self.templates is None:
            return _followed_by(prompt, prompt.tokens, completion_ids)
        context, teacher_ids = self._in_teacher_ids(prompt, completion_ids)
        if (limit := self.profile.max_positions) is not None:
            context, teacher_ids = context[:limit], teacher_ids[: max(0, limit - len(context))]
        ids = completion_ids[: len(teacher_ids)] if self.has_student_tokenizer else completion_ids
        sample, view = (
            _followed_by(prompt, *each) for each in ((prompt.tokens, ids), (context, teacher_ids))
        )
        is_same = self.templates is not None and np.array_equal(sample.tokens, view.tokens)
        return sample if is_same else sample._replace(teacher_view=view)

    def _in_teacher_ids(self, prompt: Document, ids: Sequence[int]) -> tuple[np.ndarray, Sequence[int]]:
        """The prompt and the sample, as the teacher reads them."""
        context = prompt.for_teacher.tokens
        if self.templates is None or not prompt.is_prompt:
            return context, ids
        context = self.templates.teachers_context(prompt.tokens, context, ids)
        return context, self.templates.teachers_answer(ids).tolist()


class NoTeacher(Teacher):
    def pair_with(
        self, student: ModelProfile, tokenizer: Tokenizer, vocabulary: Vocabulary | None, keeps_template: bool
    ) -> None:
        self.vocab = VocabMatch.of_student(student, vocabulary)
        logger.info(f"The student's vocabulary has {self.vocab.num_real_tokens:,} tokens.")

    def renderer(self, tokenizer: Tokenizer) -> TeacherRenderer:
        return TeacherRenderer(tokenizer, prompt=self.config.prompt)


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


def _with_swapped_ids(output: TeacherOutput, one: int, other: int) -> TeacherOutput:
    if isinstance(output, TopK):
        if max(one, other) >= output.vocab_size:
            return output  # That token's probability is in the tail.
        ids = torch.where(output.ids == one, other, torch.where(output.ids == other, one, output.ids))
        return dataclasses.replace(output, ids=ids)
    assert isinstance(output, HiddenStates)
    head = output.head

    def swapped(hidden: Tensor) -> Tensor:
        logits = head(hidden)
        if max(one, other) < logits.shape[1]:
            logits[:, one], logits[:, other] = logits[:, other].clone(), logits[:, one].clone()
        return logits

    return dataclasses.replace(output, head=swapped)


def teacher_views(documents: Sequence[Document]) -> list[Document]:
    """In the same order, also in a `Batch`, which sorts by `teacher_id`."""
    views = [doc.for_teacher._replace(teacher_id=doc.teacher_id) for doc in documents]
    # The guard's `no_labels` fault clears only the student's labels, and the teacher's must follow.
    return [
        view if doc.supervised.any() else view._replace(supervised=np.zeros_like(view.supervised))
        for doc, view in zip(documents, views, strict=True)
    ]


def _followed_by(prompt: Document, context: np.ndarray, completion_ids: Sequence[int]) -> Document:
    tokens = np.concatenate([context, np.asarray(completion_ids, dtype=np.int32)])
    sample = document(tokens, np.arange(len(tokens)) >= len(context))
    return sample._replace(origin=prompt.origin, teacher_id=prompt.teacher_id)
