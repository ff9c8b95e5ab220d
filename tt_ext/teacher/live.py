"""Teachers that need no fetching: a model beside the student, the student's own base model, and none at all."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tt_ext.config.blocks import TeacherConfig
from tt_ext.config.schema import DEFAULT_COMPONENTS
from tt_ext.data.batch import Batch
from tt_ext.generation.interface import Completion, Generator, Request, SamplingParams
from tt_ext.generation.local import local_generator
from tt_ext.losses.objective import HiddenStates
from tt_ext.models.adapters import AdaptedWeights
from tt_ext.models.build import build_model
from tt_ext.models.identity import ModelIdentity, identify
from tt_ext.models.interface import CausalLM, LoadOptions, forward
from tt_ext.models.lora import is_adapter, lora_modules
from tt_ext.models.settings import ModelSettings, model_settings
from tt_ext.models.token_rows import TokenRows
from tt_ext.models.weights import HFWeights
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World
from tt_ext.teacher.interface import ModelProfile, TeacherBackend


class LiveTeacher(TeacherBackend):
    model: CausalLM

    def __init__(self, config: TeacherConfig, model: CausalLM, adapter: AdaptedWeights | None = None) -> None:
        """`adapter` is the teacher, if `model` is only its base model, which other teachers share."""
        self.config, self.model, self._weights = config, model, adapter or model.weights
        self._adapter_name = None if adapter is None else config.name
        self.profile, self.hidden_size = ModelProfile.of(model, adapter), model.spec.hidden_size
        self.flops = model.spec.flops

    def identity(self, world: World, known: ModelIdentity | None = None) -> ModelIdentity | None:
        return identify(self.config.model, world, self._weights, known)

    def load(self, options: LoadOptions) -> None:
        self.is_collective = options.sharding is not None and not options.sharding.replicates_frozen

    @torch.no_grad()
    def output(self, batch: Batch, mode: ExecutionMode) -> HiddenStates:
        with self.model.using_adapter(self._adapter_name):
            return forward(self.model, batch, mode)

    def generator(self, world: World, mode: ExecutionMode, batch_size: int) -> Generator:
        generator = local_generator(self.model, world, mode, batch_size)
        return _GeneratorWithin(generator, lambda: self.model.using_adapter(self._adapter_name))


class _GeneratorWithin(NamedTuple):
    """For a model that is the teacher only inside `context`, since others share its weights."""

    inner: Generator
    context: Callable[[], AbstractContextManager[None]]

    def generate(
        self, requests: Iterable[Request], params: SamplingParams
    ) -> Iterator[tuple[int, Completion]]:
        with self.context():
            yield from self.inner.generate(requests, params)


class SharedBases:
    """Builds live teachers, so that those on one base model hold its weights once."""

    def __init__(self, candidates: Iterable[TeacherConfig], dtype: torch.dtype) -> None:
        """`candidates` are the teachers that may share."""
        self._dtype, self._bases = dtype, dict[Hashable, CausalLM]()
        self._settings = {one.name: model_settings(one.model.component) for one in candidates}

    def teacher(self, config: TeacherConfig) -> LiveTeacher:
        settings = self._settings.get(config.name)
        if (
            settings is not None
            and sum(_base_of(x) == _base_of(settings) for x in self._settings.values() if x) > 1
        ):
            weights, key = settings.weights, _base_of(settings)
            if (base := self._bases.get(key)) is None:
                source = {
                    "source": weights.label,
                    "revision": cast(HFWeights, weights).revision,
                    "base_revision": None,
                }
                plain = dataclasses.replace(config.model, component=config.model.component | source)
                base = self._bases[key] = build_model(plain, self._dtype, frozen=True)
            if not isinstance(weights, AdaptedWeights):
                return LiveTeacher(config, base)
            if base.add_adapter(config.name, weights):
                logger.info(
                    f"The {config.role} {weights.name} is an adapter, and shares its base {weights.label}."
                )
                return LiveTeacher(config, base, weights)
        return LiveTeacher(config, build_model(config.model, self._dtype, frozen=True))


def _base_of(settings: ModelSettings) -> Hashable:
    return settings.weights.folder.resolve(), settings.quantize


def is_students_base_model(config: TeacherConfig, student: CausalLM) -> bool:
    """Whether the student, with its adapters off, computes exactly what this teacher would."""
    own = student.config
    if not student.spec.has_adapters or not all(map(is_adapter, student.trainable())):
        return False
    if own.fp8_matmul != config.model.fp8_matmul or own.qat != config.model.qat:
        return False
    if own.component["_component_"] != DEFAULT_COMPONENTS["model"]["_component_"]:
        return False
    teacher = model_settings(config.model.component)
    return (
        teacher is not None
        and teacher.adapter is None
        and not isinstance(student.weights, AdaptedWeights)
        and teacher.quantize == own.component.get("quantize")
        and teacher.weights.folder.resolve() == student.weights.folder.resolve()
    )


class BaseModelTeacher(TeacherBackend):
    """Runs the student with its adapters, its trained token rows and its dropout switched off."""

    model: CausalLM

    def __init__(self, config: TeacherConfig, student: CausalLM) -> None:
        self.config, self.model, self.profile = config, student, ModelProfile.of(student)
        self.hidden_size, self.flops = student.spec.hidden_size, student.spec.flops.base_model

    def identity(self, world: World, known: ModelIdentity | None = None) -> ModelIdentity | None:
        return identify(self.config.model, world, self.model.weights, known)

    def load(self, options: LoadOptions) -> None:
        self.is_collective = options.sharding is not None
        logger.info("Teacher: the student with its adapters off, so the weights are loaded once.")

    def output(self, batch: Batch, mode: ExecutionMode) -> HiddenStates:
        # Not `evaluating`, which ends by resharding the head that the loss still needs.
        training = [module for module in self.model.module.modules() if module.training]
        with self._adapters_off(), _setting(training, "training", False):
            output = forward(self.model, batch, mode)

        def logits(hidden: Tensor) -> Tensor:
            # The loss calls this after the student's pass, and the head may have adapters too.
            with self._adapters_off():
                return output.head(hidden)

        return HiddenStates(output.hidden, logits)

    def generator(self, world: World, mode: ExecutionMode, batch_size: int) -> Generator:
        generator = local_generator(self.model, world, mode, batch_size)
        return _GeneratorWithin(generator, lambda: _setting(self._adapters, "disabled", True))

    @functools.cached_property
    def _adapters(self) -> list[Any]:
        """Found on first use, since the student gets its token rows when it loads."""
        root = self.model.module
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


class NoOutputs(TeacherBackend):
    """`teacher=null`: plain fine-tuning."""

    def __init__(self, config: TeacherConfig, student: CausalLM) -> None:
        self.config, self.hidden_size = config, 0
        # The student's own sizes, so that nothing but the student limits the data.
        self.profile = dataclasses.replace(ModelProfile.of(student), label="none")

    def identity(self, world: World, known: ModelIdentity | None = None) -> None:
        return None

    def output(self, batch: Batch, mode: ExecutionMode) -> None:
        return None

    def why_no_answers(self) -> str:
        return "there is no teacher."
