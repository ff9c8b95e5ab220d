"""A teacher that runs beside the student."""

from collections.abc import Sequence

import torch

from tt_ext.config.schema import Config
from tt_ext.data.batch import Batch
from tt_ext.data.corpus import Corpus
from tt_ext.data.interface import Tokenizer
from tt_ext.losses.objective import HiddenStates
from tt_ext.models.build import build_model
from tt_ext.models.identity import ModelIdentity, identify
from tt_ext.models.interface import CausalLM, LoadOptions, forward
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.world import World
from tt_ext.teacher.interface import ModelProfile, NoPrefetch


class LiveTeacher(NoPrefetch):
    top_k_vocab_size: int | None = None

    def __init__(self, config: Config, dtype: torch.dtype) -> None:
        self._config = config
        self._model = build_model(config, "teacher_model", dtype, frozen=True)
        self.model: CausalLM | None = self._model
        self.profile = ModelProfile.of(self._model)

    def identity(self, world: World, known: ModelIdentity | None = None) -> ModelIdentity | None:
        return identify(self._config, "teacher", world, self._model.weights, known)

    def check_data(self, tokenizer: Tokenizer, corpora: Sequence[Corpus]) -> None:
        """It can run on any tokens that pass the vocabulary check."""

    def load(self, options: LoadOptions) -> None:
        self._model.load(options)

    @torch.no_grad()
    def output(self, batch: Batch, mode: ExecutionMode) -> HiddenStates:
        return forward(self._model, batch, mode)
