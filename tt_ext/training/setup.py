"""`build_run`: from a config to models that are ready to run. Every command that needs a model starts here."""

import dataclasses
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tt_ext.attention.candidates import BackendCandidate
from tt_ext.attention.packed import PackedAttention
from tt_ext.config.blocks import model_config
from tt_ext.config.schema import Config
from tt_ext.data.prepare import Data
from tt_ext.data.samples import Tokenizer
from tt_ext.errors import UserError
from tt_ext.guard.hooks import StepHook
from tt_ext.guard.injection import FaultInjector
from tt_ext.losses.components import Objectives
from tt_ext.models.identity import identify
from tt_ext.models.interface import CausalLM, LoadOptions
from tt_ext.runtime.device import GpuInfo, gpu_info
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import logger
from tt_ext.runtime.sharding import Sharding
from tt_ext.runtime.world import World
from tt_ext.teacher.interface import Teacher
from tt_ext.teacher.vocabulary import VocabMatch
from tt_ext.training.preflight.checks import Preflight, running_models
from tt_ext.training.preflight.findings import Finding, log_or_raise
from tt_ext.training.preflight.memory import choose_sharding
from tt_ext.training.preflight.purposes import NOTHING_RECORDED, TRAINING, Purpose, Recorded


@dataclass(frozen=True)
class Run:
    config: Config  # with hub revisions pinned to commits
    world: World
    sharding: Sharding | None  # None for a single process with no launcher
    gpu: GpuInfo | None
    mode: ExecutionMode  # the fast one; the guard may choose a safer one
    compute_dtype: torch.dtype
    seed: int
    revisions: dict[str, str]

    student: CausalLM
    teacher: Teacher
    attention: dict[str, BackendCandidate]  # this rank's back end for "student" and "teacher"
    train_token_ids: list[int]
    vocab: VocabMatch
    objectives: Objectives
    hooks: tuple[StepHook, ...] = ()
    fp8_report: dict[str, Any] | None = None  # from `start_fp8`, for run.json

    # None for commands that read no data set: the planner, replay and export.
    inputs: tuple[Tokenizer, Data] | None = None

    @property
    def tokenizer(self) -> Tokenizer:
        assert self.inputs is not None
        return self.inputs[0]

    @property
    def data(self) -> Data:
        assert self.inputs is not None
        return self.inputs[1]

    @property
    def models(self) -> dict[str, CausalLM]:
        return running_models(self.student, self.teacher)

    def load_options(self, role: str) -> LoadOptions:
        backend = (
            self.attention[role].backend(self.compute_dtype) if role in self.attention else PackedAttention
        )
        if role == "teacher":
            return LoadOptions(self.world, backend, sharding=self.sharding)
        return LoadOptions(self.world, backend, self.seed, self.train_token_ids, sharding=self.sharding)


def build_run(
    config: Config,
    world: World,
    purpose: Purpose = TRAINING,
    recorded: Recorded = NOTHING_RECORDED,
    *,
    gpu: GpuInfo | None = None,
    scratch: Path | None = None,
    report: Callable[[Finding], None] = log_or_raise,
) -> Run:
    """Runs the preflight checks, which also build the models and the data, and then loads the weights.

    Args:
        purpose: which checks to run, and whether to load the weights.
        recorded: an earlier run's choices, such as its seed, for a resume, an evaluation or a replay.
        gpu: a GPU to plan for, in place of the one that `world` has.
        scratch: a folder that all ranks share, for tokens that cannot be cached. None takes a temporary one.
        report: gets each check's finding. If it does not raise on a failure, the remaining checks still run.
    """
    # The temporary folder can be deleted after the checks, since memory-mapped files stay readable.
    with nullcontext(scratch) if scratch else tempfile.TemporaryDirectory() as folder:
        checked = Preflight(
            config, world, gpu or gpu_info(world.device), purpose, recorded, Path(folder) / ".tt_ext_tokens"
        )
        for finding in checked.run():
            report(finding)
    if checked.failed:
        raise UserError(f"These checks failed: {', '.join(checked.failed)}.")
    models = running_models(checked.student, checked.teacher).values()
    run = Run(
        config=checked.config,
        world=world,
        sharding=choose_sharding(checked.config, world, checked.gpu, models, checked.memory_plan),
        gpu=checked.gpu,
        mode=checked.mode,
        compute_dtype=checked.compute_dtype,
        seed=checked.seed,
        revisions=checked.revisions,
        student=checked.student,
        teacher=checked.teacher,
        attention=checked.attention,
        train_token_ids=checked.train_token_ids,
        vocab=checked.vocab,
        objectives=checked.objectives,
        inputs=(checked.tokenizer, checked.data) if "data" in purpose.checks else None,
    )
    if purpose.load == "shapes":
        for role, model in run.models.items():
            model.prepare(run.load_options(role))
    if purpose.load != "weights":
        return run
    run.student.load(run.load_options("student"))
    if recorded.checkpoint is not None:
        recorded.checkpoint.check_student(run.student, world)
    run.teacher.load(run.load_options("teacher"))
    _warn_if_teacher_is_a_copy(run)
    if config.guard.inject.fault is None:
        return run
    injector = FaultInjector(config.guard.inject, run.student, run.teacher.model, recorded.injected_into)
    return dataclasses.replace(run, hooks=(injector,))


def _warn_if_teacher_is_a_copy(run: Run) -> None:
    """The data check has warned already if the two are the same folder."""
    if run.teacher.model is None or run.inputs is None or run.data.has_teacher_views:
        return
    student, teacher = run.student.weights, run.teacher.model.weights
    may_be_copy = teacher.shapes == student.shapes and teacher.folder.resolve() != student.folder.resolve()
    if not may_be_copy or (identity := run.teacher.identity(run.world)) is None:
        return
    if not identity.differences(identify(model_config(run.config, "student"), run.world, student), "teacher"):
        logger.warning(
            f"the teacher {teacher.name} is a copy of the student's own checkpoint, so it has nothing to teach."
        )
