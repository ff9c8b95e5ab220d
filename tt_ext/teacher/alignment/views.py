"""Gives a live, cached or served teacher the `teacher_view` of each document, in place of the student's."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from tt_ext.data.batch import Batch
from tt_ext.data.corpus import Corpus
from tt_ext.data.interface import Tokenizer
from tt_ext.data.samples import Document, document
from tt_ext.distributed.world import World
from tt_ext.losses.objective import TeacherOutput
from tt_ext.models.identity import ModelIdentity
from tt_ext.models.interface import LoadOptions
from tt_ext.teacher.interface import Teacher
from tt_ext.utils.execution_mode import ExecutionMode


class ViewTeacher:
    """For one tokenizer: both views supervise the same tokens, so the inner teacher's output serves as it is."""

    has_student_tokenizer = True

    def __init__(self, inner: Teacher) -> None:
        self.inner = inner
        self.profile, self.model = inner.profile, inner.model
        self.top_k_vocab_size, self.lookahead = inner.top_k_vocab_size, inner.lookahead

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
        return self.inner.output(batch, mode)

    def with_answer(self, prompt: Document, completion_ids: Sequence[int]) -> Document:
        """The prompt followed by the student's sample, in both views. Only the sample is supervised."""
        if prompt.teacher_view is None:
            return _followed_by(prompt.tokens, completion_ids, prompt.origin)
        context, teacher_ids = self._in_teacher_ids(prompt, completion_ids)
        if (limit := self.profile.max_positions) is not None:
            teacher_ids = teacher_ids[: max(0, limit - len(context))]
        ids = teacher_ids if self.has_student_tokenizer else completion_ids
        view = _followed_by(context, teacher_ids, prompt.teacher_view.origin)
        return _followed_by(prompt.tokens, ids, prompt.origin)._replace(teacher_view=view)

    def _in_teacher_ids(self, prompt: Document, ids: Sequence[int]) -> tuple[np.ndarray, Sequence[int]]:
        """The prompt and the sample, as the teacher reads them."""
        return prompt.for_teacher.tokens, ids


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
