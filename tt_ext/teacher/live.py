"""Teachers that need no fetching: a model beside the student, the student's own base model, and none at all."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tt_ext.config.blocks import model_config
from tt_ext.config.schema import DEFAULT_COMPONENTS, Config
from tt_ext.data.batch import Batch
from tt_ext.data.corpus import Corpus
from tt_ext.data.samples import Tokenizer
from tt_ext.losses.objective import HiddenStates
from tt_ext.models.adapters import AdaptedWeights
from tt_ext.models.build import build_model
from tt_ext.models.identity import ModelIdentity, identify
from tt_ext.models.interface import CausalLM, LoadOptions, forward
from tt_ext.models.lora import is_adapter, lora_modules
from tt_ext.models.settings import model_settings
from tt_ext.models.token_rows import TokenRows
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World
from tt_ext.teacher.interface import ModelProfile, NoPrefetch


class LiveTeacher(NoPrefetch):
    top_k_vocab_size: int | None = None

    def __init__(self, config: Config, dtype: torch.dtype) -> None:
        self._config = config
        self._model = build_model(model_config(config, "teacher"), dtype, frozen=True)
        self.model: CausalLM | None = self._model
        self.profile = ModelProfile.of(self._model)

    def identity(self, world: World, known: ModelIdentity | None = None) -> ModelIdentity | None:
        return identify(model_config(self._config, "teacher"), world, self._model.weights, known)

    def check_data(self, tokenizer: Tokenizer, corpora: Sequence[Corpus]) -> None:
        """It can run on any tokens that pass the vocabulary check."""

    def load(self, options: LoadOptions) -> None:
        self._model.load(options)

    @torch.no_grad()
    def output(self, batch: Batch, mode: ExecutionMode) -> HiddenStates:
        return forward(self._model, batch, mode)


def is_students_base_model(config: Config, student: CausalLM) -> bool:
    """Whether the student, with its adapters off, computes exactly what the config's teacher would."""
    if not student.spec.has_adapters or not all(map(is_adapter, student.trainable())):
        return False
    # Both of these change the teacher's layers and not the student's.
    if config.fp8_matmul == "teacher" or config.guard.inject.fault == "teacher_nan":
        return False
    if config.model["_component_"] != DEFAULT_COMPONENTS["model"]["_component_"]:
        return False
    teacher = model_settings(config.teacher_model)
    return (
        teacher is not None
        and teacher.adapter is None
        and not isinstance(student.weights, AdaptedWeights)
        and teacher.quantize == config.model.get("quantize")
        and teacher.weights.folder.resolve() == student.weights.folder.resolve()
    )


class BaseModelTeacher(NoPrefetch):
    """Runs the student with its adapters, its trained token rows and its dropout switched off."""

    model: CausalLM | None = None  # It has no weights of its own to load, shard or check.
    top_k_vocab_size: int | None = None

    def __init__(self, config: Config, student: CausalLM) -> None:
        self._config, self._student = config, student
        self.profile = ModelProfile.of(student)

    def identity(self, world: World, known: ModelIdentity | None = None) -> ModelIdentity | None:
        return identify(model_config(self._config, "teacher"), world, self._student.weights, known)

    def check_data(self, tokenizer: Tokenizer, corpora: Sequence[Corpus]) -> None:
        """It can run on any tokens that the student can."""

    def load(self, options: LoadOptions) -> None:
        logger.info("Teacher: the student with its adapters off, so the weights are loaded once.")

    def output(self, batch: Batch, mode: ExecutionMode) -> HiddenStates:
        # Not `evaluating`, which ends by resharding the head that the loss still needs.
        training = [module for module in self._student.module.modules() if module.training]
        with self._adapters_off(), _setting(training, "training", False):
            output = forward(self._student, batch, mode)

        def logits(hidden: Tensor) -> Tensor:
            # The loss calls this after the student's pass, and the head may have adapters too.
            with self._adapters_off():
                return output.head(hidden)

        return HiddenStates(output.hidden, logits)

    @functools.cached_property
    def _adapters(self) -> list[Any]:
        """Found on first use, since the student gets its token rows when it loads."""
        root = self._student.module
        return [*lora_modules(root).values(), *(m for m in root.modules() if isinstance(m, TokenRows))]

    @contextmanager
    def _adapters_off(self) -> Iterator[None]:
        with torch.no_grad(), _setting(self._adapters, "disabled", True):
            yield


@contextmanager
def _setting(modules: Sequence[Any], flag: str, value: bool) -> Iterator[None]:
    for module in modules:
        setattr(module, flag, value)
    try:
        yield
    finally:
        for module in modules:
            setattr(module, flag, not value)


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
