"""Gives a live, cached or served teacher the `teacher_view` of each document, in place of the student's."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from tt_ext.data.batch import Batch
from tt_ext.data.chat.pairing import TemplatePair
from tt_ext.data.corpus import Corpus
from tt_ext.data.samples import Document, Tokenizer, document
from tt_ext.losses.objective import HiddenStates, TeacherOutput, TopK
from tt_ext.models.identity import ModelIdentity
from tt_ext.models.interface import LoadOptions
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.world import World
from tt_ext.teacher.interface import Teacher


class ViewTeacher:
    """For one vocabulary: both views supervise the same tokens, so the outputs correspond one to one."""

    has_student_tokenizer = True

    def __init__(self, inner: Teacher) -> None:
        self.inner = inner
        self.profile, self.model = inner.profile, inner.model
        self.top_k_vocab_size, self.lookahead = inner.top_k_vocab_size, inner.lookahead
        self.templates: TemplatePair | None = None
        self._stop_ids: tuple[int, int] | None = None  # the student's and the teacher's, if they differ

    def use_own_template(self, templates: TemplatePair) -> None:
        self.templates, self._stop_ids = templates, templates.stop_ids

    def find_stop_ids(self, documents: Sequence[Document]) -> None:
        """For a replay, which has no tokenizer: the views of finished answers end with the teacher's stop token."""
        for doc, view in zip(documents, teacher_views(documents), strict=True):
            own, other = doc.tokens[doc.supervised][-1:].tolist(), view.tokens[view.supervised][-1:].tolist()
            if self.has_student_tokenizer and own and other and own != other:
                self._stop_ids = own[0], other[0]

    def own_tokenizer(self) -> Tokenizer | None:
        return self.templates.teacher if self.templates else None

    def identity(self, world: World, known: ModelIdentity | None = None) -> ModelIdentity | None:
        return self.inner.identity(world, known)

    def check_data(self, tokenizer: Tokenizer, corpora: Sequence[Corpus]) -> None:
        self.inner.check_data(tokenizer, [corpus.for_teacher() for corpus in corpora])

    def load(self, options: LoadOptions) -> None:
        self.inner.load(options)

    def prefetch(self, step: Hashable, documents: Sequence[Document]) -> None:
        self.inner.prefetch(step, teacher_views(documents))

    def wait(self, step: Hashable, should_stop: Callable[[], bool] = lambda: False) -> None:
        self.inner.wait(step, should_stop)

    def release(self, step: Hashable) -> None:
        self.inner.release(step)

    def output(self, batch: Batch, mode: ExecutionMode) -> TeacherOutput:
        if any(doc.teacher_view is not None for doc in batch.documents):
            batch = Batch.of(teacher_views(batch.documents), batch.tokens.device)
        output = self.inner.output(batch, mode)
        # Otherwise the student would learn to end its turn with a token that its own template never stops on.
        return output if self._stop_ids is None else _with_swapped_ids(output, *self._stop_ids)

    def with_answer(self, prompt: Document, completion_ids: Sequence[int]) -> Document:
        """The prompt followed by the student's sample, in both views. Only the sample is supervised.

        `prompt.is_prompt` is False for the start of a plain text.
        """
        if prompt.teacher_view is None and self.templates is None:
            return _followed_by(prompt.tokens, completion_ids, prompt.origin)
        context, teacher_ids = self._in_teacher_ids(prompt, completion_ids)
        if (limit := self.profile.max_positions) is not None:
            context, teacher_ids = context[:limit], teacher_ids[: max(0, limit - len(context))]
        ids = completion_ids[: len(teacher_ids)] if self.has_student_tokenizer else completion_ids
        sample, view = (
            _followed_by(*each, prompt.origin) for each in ((prompt.tokens, ids), (context, teacher_ids))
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


def tokenizer_of(teacher: Teacher, student_tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer whose chat template and stop tokens the teacher's views have."""
    return (teacher.own_tokenizer() if isinstance(teacher, ViewTeacher) else None) or student_tokenizer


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


def unwrapped(teacher: Teacher) -> Teacher:
    """The live, cached or served teacher itself."""
    return teacher.inner if isinstance(teacher, ViewTeacher) else teacher


def teacher_views(documents: Sequence[Document]) -> list[Document]:
    # The guard's `no_labels` fault clears only the student's labels, and the teacher's must follow.
    return [
        doc.for_teacher
        if doc.supervised.any()
        else doc.for_teacher._replace(supervised=np.zeros_like(doc.for_teacher.supervised))
        for doc in documents
    ]


def _followed_by(prompt: np.ndarray, completion_ids: Sequence[int], origin: str) -> Document:
    tokens = np.concatenate([prompt, np.asarray(completion_ids, dtype=np.int32)])
    return document(tokens, np.arange(len(tokens)) >= len(prompt))._replace(origin=origin)
