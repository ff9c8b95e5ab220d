"""For the planner, which has no cache, server or tokenizer: teachers whose outputs have real sizes and no values."""

import numpy as np
import torch

from tt_ext.data.batch import Batch
from tt_ext.losses.alignment import NUM_SYMBOLS, Alignment, SortedVocabulary, Vocabularies
from tt_ext.losses.objective import AlignedStates, HiddenStates
from tt_ext.models.interface import CausalLM, LoadOptions
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.world import World
from tt_ext.teacher.cache.cached_teacher import with_head
from tt_ext.teacher.interface import ModelProfile, TeacherBackend
from tt_ext.teacher.routing import Teachers
from tt_ext.teacher.teacher import Teacher


def stand_ins_for(teachers: Teachers, student: CausalLM, dtype: torch.dtype) -> Teachers:
    """`teachers` were built without their caches."""

    def stand_in(teacher: Teacher) -> Teacher:
        config, sizes = teacher.config, (student.spec.vocab_size, teacher.profile.vocab_size)
        backend = _Fetched(teacher.backend, dtype) if config.cache or config.is_served else teacher.backend
        if config.alignment:
            return _Aligned(backend, sizes)
        # A run takes the shared vocabulary from the tokenizers.
        (plain := Teacher(backend)).restore(
            ModelProfile.of(student), min(sizes) if len(set(sizes)) > 1 else None, ()
        )
        return plain

    return Teachers(teachers.each(stand_in)) if teachers.exist else teachers


class _Fetched(TeacherBackend):
    """What a cache or a server leaves in this process: the head, and a hidden state for each supervised token."""

    def __init__(self, real: TeacherBackend, dtype: torch.dtype) -> None:
        self.config, self.profile, self.hidden_size, self.dtype = (
            real.config,
            real.profile,
            real.hidden_size,
            dtype,
        )

    def identity(self, world: World, known: object = None) -> None:
        return None

    def load(self, options: LoadOptions) -> None:
        self._head = torch.empty(self.profile.vocab_size, self.hidden_size, dtype=self.dtype)

    def output(self, batch: Batch, mode: ExecutionMode) -> HiddenStates:
        hidden = torch.empty(len(batch.loss_indices), self.hidden_size, dtype=self.dtype)
        return with_head(hidden, [self._head], mode)


class _Aligned(Teacher):
    """The teacher has as many tokens as the student, and every position has a term of each kind."""

    def __init__(self, backend: TeacherBackend, vocab_sizes: tuple[int, int]) -> None:
        super().__init__(backend)
        self.vocab_sizes = vocab_sizes

    def output(self, batch: Batch, mode: ExecutionMode) -> tuple[AlignedStates, int]:
        (states, flops), count = super().output(batch, mode), len(batch.targets)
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
        return AlignedStates(states, batch.targets, alignment), flops


def _vocabulary(size: int) -> SortedVocabulary:
    return SortedVocabulary(*map(_indices, (size, size, 2 * size, size, size, NUM_SYMBOLS)))


def _indices(size: int) -> torch.Tensor:
    return torch.zeros(size, dtype=torch.long)
