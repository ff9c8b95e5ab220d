"""The checks that run before any weight loads. Each also builds the part of the run that it checks."""

import dataclasses
import secrets
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from tt_ext.attention.candidates import BackendCandidate
from tt_ext.attention.selection import choose
from tt_ext.config import components
from tt_ext.config.blocks import model_config
from tt_ext.config.schema import Config
from tt_ext.config.sources import with_pinned_revisions
from tt_ext.data.prepare import Data, prepare_data
from tt_ext.data.samples import Tokenizer
from tt_ext.losses.components import Objectives, choose_objectives, fine_tuning_objectives
from tt_ext.losses.on_triton import fastest_chunk_loss
from tt_ext.models.build import build_model
from tt_ext.models.fp8 import check_fp8_matmul
from tt_ext.models.interface import CausalLM
from tt_ext.models.quantize import check_gpu
from tt_ext.runtime.device import GpuInfo, choose_dtypes
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World
from tt_ext.teacher.alignment.aligned_teacher import AlignedTeacher
from tt_ext.teacher.build import build_teacher
from tt_ext.teacher.interface import ModelProfile, Teacher
from tt_ext.teacher.served.served_teacher import served_teacher_in
from tt_ext.teacher.vocabulary import VocabMatch
from tt_ext.training.preflight import alignment, tokens
from tt_ext.training.preflight.disk import check_disk, check_is_free
from tt_ext.training.preflight.findings import Finding, run_check
from tt_ext.training.preflight.memory import MemoryPlan, plan_memory
from tt_ext.training.preflight.purposes import Purpose, Recorded
from tt_ext.training.preflight.train_tokens import choose_train_tokens

# Each check's prerequisites. A check is skipped if one of them did not pass.
_BUILDS_ON = {
    "logger": (),
    "models": (),
    "vocabulary": ("models",),
    "server": ("models",),
    "files": ("models",),
    "loss": ("models", "vocabulary"),
    "disk": ("models",),
    "memory": (),
    "data": ("vocabulary",),
    "resume": ("data",),
    "train_tokens": ("data",),
    "attention": ("models",),
    "teacher_attention": ("models",),
}


def running_models(student: CausalLM, teacher: Teacher) -> dict[str, CausalLM]:
    """The models that run in this process, keyed by "teacher" and "student", in the order that they run."""
    return {"student": student} if teacher.model is None else {"teacher": teacher.model, "student": student}


class Preflight:
    """Each `_check_*` method builds and validates one part of the run. `build_run` collects the parts."""

    student: CausalLM
    teacher: Teacher
    mode: ExecutionMode
    compute_dtype: torch.dtype
    vocab: VocabMatch
    tokenizer: Tokenizer
    objectives: Objectives
    data: Data

    def __init__(
        self,
        config: Config,
        world: World,
        gpu: GpuInfo | None,
        purpose: Purpose,
        recorded: Recorded,
        scratch: Path,
    ) -> None:
        self.config, self.world, self.gpu = config, world, gpu
        self.purpose, self.recorded, self.scratch = purpose, recorded, scratch
        seed = recorded.seed if config.seed is None else config.seed
        self.seed: int = world.on_main(lambda: secrets.randbits(32)) if seed is None else seed
        self.revisions: dict[str, str] = {}
        self.attention: dict[str, BackendCandidate] = {}
        self.train_token_ids = recorded.train_token_ids or []
        self.memory_plan: MemoryPlan | None = None
        self.failed: list[str] = []

    def run(self) -> Iterator[Finding]:
        for name in self.purpose.checks:
            if name == "server" and ("models" in self.failed or served_teacher_in(self.teacher) is None):
                continue
            if unmet := [earlier for earlier in _BUILDS_ON[name] if earlier in self.failed]:
                finding = Finding(name, skipped_for=unmet[0])
            else:
                finding = run_check(name, getattr(self, f"_check_{name}"))
            if finding.status in ("failed", "skipped"):
                self.failed.append(name)
            yield finding

    def _check_logger(self) -> None:
        if (block := self.config.metric_logger) is not None:
            components.check_logger_package(block)
        logger.info("Metrics go to metrics.jsonl" + (f" and {block['_component_']}." if block else "."))

    def _check_models(self) -> None:
        cache = self.config.teacher_cache
        config = dataclasses.replace(self.config, teacher_cache=None if self.purpose.ignores_cache else cache)
        if self.purpose.pins_revisions:
            config, self.revisions = self.world.on_main(
                partial(with_pinned_revisions, config, self.recorded.revisions)
            )
        self.config = dataclasses.replace(config, teacher_cache=cache)
        student_dtype, self.compute_dtype, precision = choose_dtypes(config.dtype, self.gpu)
        check_fp8_matmul(config.fp8_matmul, config.dtype, self.gpu)
        uses_fp8 = config.fp8_matmul is not None and self.purpose.uses_fp8
        if config.fp8_matmul is not None and not uses_fp8:
            logger.info("fp8_matmul applies to training steps and their validation, and to nothing else.")
        self.mode = ExecutionMode(compile=config.compile, precision=precision, fp8_matmul=uses_fp8)
        check_gpu(config.model.get("quantize"), self.gpu, "model")
        self.student = build_model(model_config(config), student_dtype)
        may_share = self.purpose.may_share_weights and not cache
        self.teacher = build_teacher(
            config, self.student, self.compute_dtype, self.gpu, may_share, self.world
        )
        self.vocab = VocabMatch(self.recorded.shared_vocab_size, self.student.spec.vocab_size)
        for role, model in running_models(self.student, self.teacher).items():
            weights = model.weights
            base = "" if weights.name == weights.label else f" is a PEFT adapter on {weights.label}, which"
            logger.info(f"The {role} {weights.name}{base} has {model.spec.num_params:,} parameters.")
        if self.purpose.checks_files:
            self._check_files()

    def _check_files(self) -> None:
        for model in running_models(self.student, self.teacher).values():
            model.check_files()

    def _check_vocabulary(self) -> None:
        self.tokenizer, self.vocab = tokens.checked_tokenizer(self.config, self.student, self.teacher)
        logger.info(tokens.describe_vocabulary(self.config, self.teacher, self.vocab))

    def _check_server(self) -> None:
        served = served_teacher_in(self.teacher)
        assert served is not None
        served.connect(self.world, self.vocab.num_real_tokens, caching=self.purpose.ignores_cache)
        # The wrapper was built before this was known.
        self.teacher.top_k_vocab_size = served.top_k_vocab_size

    def _check_loss(self) -> None:
        if not self.config.has_teacher:
            self.objectives = fine_tuning_objectives(
                components.instantiate("loss", self.config.loss), self.config.kd_loss.get("chunk_size")
            )
            logger.info("Loss: class_loss alone, since there is no teacher.")
            return
        vocab_size, top_k_size = self.student.spec.vocab_size, self.teacher.top_k_vocab_size
        shared_vocab_size = min(top_k_size, vocab_size) if top_k_size else self.vocab.shared_vocab_size
        class_loss, kd_loss = (
            components.instantiate(key, getattr(self.config, key)) for key in ("loss", "kd_loss")
        )
        # The planner's fake tensors cannot run the Triton kernel.
        device = torch.device("meta") if self.purpose.load == "shapes" else self.world.device
        # Across tokenizers, the kernel gets sums of probabilities, which are never in half precision.
        dtype = torch.float32 if self.config.teacher_alignment else self.compute_dtype
        fastest = partial(fastest_chunk_loss, vocab_size=vocab_size, dtype=dtype, device=device)
        self.objectives = choose_objectives(class_loss, kd_loss, shared_vocab_size, fastest)
        if isinstance(self.teacher, AlignedTeacher):
            alignment.check_loss(self.config, self.teacher, self.objectives)
            if "vocabulary" not in self.purpose.checks and self.purpose.load == "weights":
                tokens.pair_for_replay(self.student, self.teacher)
        ratio = self.config.kd_ratio
        logger.info(f"Loss: {1 - ratio:g} x class_loss + {ratio:g} x kd_loss.")

    def _check_disk(self) -> None:
        config = self.config
        if self.world.is_main:
            check_is_free(Path(config.output_dir).expanduser(), config.resume_from_checkpoint)
        self.world.on_main(lambda: check_disk(config, running_models(self.student, self.teacher)))

    def _check_memory(self) -> None:
        self.memory_plan = plan_memory(self.config, self.world)

    def _check_data(self) -> None:
        self.data = data = prepare_data(
            self.config,
            self.tokenizer,
            self.scratch,
            self.world,
            **tokens.teacher_data_options(self.config, self.teacher),
            for_training=self.purpose.uses_training_data,
            recorded=self.recorded.data,
        )
        student, teacher = ModelProfile.of(self.student), self.teacher.profile
        is_same = (
            student.folder.resolve() == teacher.folder.resolve()
            and student.adapter_folder == teacher.adapter_folder
        )
        if is_same and self.config.has_teacher and not data.has_teacher_views:
            logger.warning(
                f"the teacher is the student's own checkpoint, {teacher.label}, so with no teacher_prompt it has "
                "nothing to teach."
            )
        corpora = data.corpora if self.purpose.uses_training_data else data.corpora[1:]
        tokens.check_tokens(corpora, self.vocab, self.student, self.teacher)
        if isinstance(self.teacher, AlignedTeacher) and corpora:
            alignment.check_data(self.teacher, corpora[0])
        self.teacher.check_data(self.tokenizer, corpora)

    def _check_resume(self) -> None:
        if (checkpoint := self.recorded.checkpoint) is not None:
            checkpoint.check_settings(self.config, self.student, self.seed)
            checkpoint.compare_data(self.data)

    def _check_train_tokens(self) -> None:
        self.train_token_ids = choose_train_tokens(
            self.student, self.tokenizer, self.data.corpora[:1], self.world, self.recorded.train_token_ids
        )

    def _check_attention(self) -> None:
        for role, model in running_models(self.student, self.teacher).items():
            self._choose_attention(role, model)

    def _check_teacher_attention(self) -> None:
        if self.teacher.model is not None:
            self._choose_attention("teacher", self.teacher.model)

    def _choose_attention(self, role: str, model: CausalLM) -> None:
        spec = dataclasses.replace(model.spec.attention, dtype=self.compute_dtype)
        config, recorded, gpu = self.config, self.recorded, self.gpu.name if self.gpu else "CPU"
        select = partial(choose, spec, self.world.device, config.attention, compiled=config.compile)
        choice = select(keep=(recorded.attention or {}).get(role) if recorded.gpu in (None, gpu) else None)
        # Timings vary, but a checkpoint records one back end, so ranks follow the first with the same GPU.
        first = next(name for other, name in self.world.gather((gpu, choice.candidate.name)) if other == gpu)
        if first != choice.candidate.name:
            choice = select(keep=first)
        self.attention[role] = choice.candidate
        # Ranks on different GPUs may choose differently. The gather also waits for ranks still compiling.
        by_rank = self.world.gather(choice)
        for name, other in {other.candidate.name: other for other in by_rank}.items():
            ranks = [str(rank) for rank, chosen in enumerate(by_rank) if chosen.candidate.name == name]
            where = "" if len(ranks) == self.world.size else f" on rank {', '.join(ranks)}"
            logger.info(f"Attention for the {role}{where}: {other}.")
