"""For the planner, which has no tokenizers: an alignment with the sizes of a real one, and no meaning."""

import numpy as np
import torch

from tt_ext.data.batch import Batch
from tt_ext.losses.alignment import NUM_SYMBOLS, Alignment, SortedVocabulary, Vocabularies
from tt_ext.losses.objective import AlignedStates, HiddenStates
from tt_ext.teacher.alignment.views import ViewTeacher
from tt_ext.teacher.interface import Teacher
from tt_ext.utils.execution_mode import ExecutionMode


class AlignedStandIn(ViewTeacher):
    """The teacher has as many tokens as the student, and every position has a term of each kind."""

    def __init__(self, inner: Teacher, student_vocab_size: int) -> None:
        super().__init__(inner)
        self.vocab_sizes = student_vocab_size, inner.profile.vocab_size

    def output(self, batch: Batch, mode: ExecutionMode) -> AlignedStates:
        states, count = self.inner.output(batch, mode), len(batch.targets)
        assert isinstance(states, HiddenStates)
        positions = np.arange(count).repeat(2).reshape(count, 2)
        # The widest prefix is a space, which begins over half of a vocabulary. At most every other token is one.
        range_sizes = np.broadcast_to(np.array(self.vocab_sizes) // 3, positions.shape)
        zeros = np.zeros_like(positions)
        student, teacher = map(_vocabulary, self.vocab_sizes)
        alignment = Alignment.of(
            Vocabularies(student, teacher, _indices(min(self.vocab_sizes) + 1)),
            count,
            positions,
            np.zeros((count, NUM_SYMBOLS), bool),
            np.stack([positions, positions, zeros, range_sizes, zeros], axis=-1),
            np.zeros((count, NUM_SYMBOLS + 1), bool),
        )
        return AlignedStates(states, batch.targets, alignment)


def _vocabulary(size: int) -> SortedVocabulary:
    return SortedVocabulary(*map(_indices, (size, size, 2 * size, size, size, NUM_SYMBOLS)))


def _indices(size: int) -> torch.Tensor:
    return torch.zeros(size, dtype=torch.long)
