"""`teacher=null`: plain fine-tuning."""

import dataclasses
from collections.abc import Sequence

from tt_ext.data.batch import Batch
from tt_ext.data.corpus import Corpus
from tt_ext.data.interface import Tokenizer
from tt_ext.models.identity import ModelIdentity
from tt_ext.models.interface import CausalLM, LoadOptions
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.world import World
from tt_ext.teacher.interface import ModelProfile, NoPrefetch


class NoTeacher(NoPrefetch):
    model: CausalLM | None = None
    top_k_vocab_size: int | None = None

    def __init__(self, student: CausalLM) -> None:
        # The student's own sizes, so that nothing but the student limits the data.
        self.profile = dataclasses.replace(ModelProfile.of(student), label="none")

    def identity(self, world: World, known: ModelIdentity | None = None) -> ModelIdentity | None:
        return None

    def check_data(self, tokenizer: Tokenizer, corpora: Sequence[Corpus]) -> None:
        """Any data will do."""

    def load(self, options: LoadOptions) -> None:
        """There is nothing to load."""

    def output(self, batch: Batch, mode: ExecutionMode) -> None:
        return None
