"""What set-up builds: the models, and around them all that a training step needs."""

from dataclasses import dataclass, field
from typing import Any

import torch

from tt_ext.attention.candidates import BackendCandidate
from tt_ext.attention.packed import PackedAttention
from tt_ext.config.blocks import TrainingConfig
from tt_ext.data.prepare import Data
from tt_ext.data.samples import Tokenizer
from tt_ext.guard.hooks import StepHook
from tt_ext.losses.components import Objectives
from tt_ext.models.interface import CausalLM, LoadOptions
from tt_ext.runtime.device import GpuInfo
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.sharding import Sharding
from tt_ext.runtime.world import World
from tt_ext.teacher.routing import Teachers


@dataclass(frozen=True, kw_only=True)
class Models:
    """The student and the teachers, and how they run. They are on the meta device until they are loaded."""

    student: CausalLM
    teachers: Teachers
    world: World
    gpu: GpuInfo | None
    compute_dtype: torch.dtype
    mode: ExecutionMode  # the fast one; the guard may choose a safer one
    attention: dict[str, BackendCandidate] = field(default_factory=dict)  # this rank's, for each of `models`
    sharding: Sharding | None = None  # None for a single process with no launcher
    seed: int = 0
    train_token_ids: list[int] = field(default_factory=list)

    @property
    def models(self) -> dict[str, CausalLM]:
        """Those with weights in this process, in the order that they run, by what messages call them."""
        return self.teachers.models | {"student": self.student}

    @property
    def packed(self) -> dict[str, bool | None]:
        """For run.json, once they are loaded. `teacher` is about all teachers that run here, and None if none does."""
        local = [one.backend.model for one in self.teachers.values() if one.backend.model is not None]
        return {
            "student": self.student.spec.can_pack,
            "teacher": all(model.spec.can_pack for model in local) if local else None,
        }

    def load_options(self, role: str) -> LoadOptions:
        backend = (
            self.attention[role].backend(self.compute_dtype) if role in self.attention else PackedAttention
        )
        if role == "student":
            return LoadOptions(self.world, backend, self.seed, self.train_token_ids, sharding=self.sharding)
        return LoadOptions(self.world, backend, sharding=self.sharding)


@dataclass(frozen=True, kw_only=True)
class Run(Models):
    config: TrainingConfig
    objectives: Objectives
    on_policy_objectives: Objectives | None = (
        None  # for the student's samples, if `on_policy.divergence` is set
    )
    head_rows_lr_factor: float = 1.0
    hooks: tuple[StepHook, ...] = ()
    revisions: dict[str, str] = field(default_factory=dict)  # the commits that hub models are pinned to
    fp8_report: dict[str, Any] | None = None  # from `start_fp8`, for run.json
    inputs: tuple[Tokenizer, Data] | None = (
        None  # None for a replay or a plan, which bring their own documents
    )

    @property
    def tokenizer(self) -> Tokenizer:
        assert self.inputs is not None
        return self.inputs[0]

    @property
    def data(self) -> Data:
        assert self.inputs is not None
        return self.inputs[1]
