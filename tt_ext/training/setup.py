"""Reads the config once, and gives each part its own block. Each command calls the functions that it needs.

`build_run` is the whole set-up of training. Every check comes before the first weight loads.
"""

import math
import secrets
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from tt_ext.attention.selection import choose
from tt_ext.checkpoint.resume_point import ResumePoint
from tt_ext.compression.export import check_export
from tt_ext.compression.qat import build_student
from tt_ext.config import blocks, components
from tt_ext.config.defaults import LR_OF_LORA
from tt_ext.config.schema import DEFAULT_LORA_ALPHA, AttentionConfig, Config
from tt_ext.config.sources import with_pinned_revisions
from tt_ext.data.identity import DataIdentity
from tt_ext.data.prepare import Data, prepare_data
from tt_ext.data.samples import Tokenizer
from tt_ext.errors import UserError
from tt_ext.guard.injection import FaultInjector
from tt_ext.losses.aligned import ChunkLoss
from tt_ext.losses.components import (
    DistillLoss,
    LogitsObjective,
    Objectives,
    choose_objectives,
    fine_tuning_objectives,
    is_reverse_kl,
)
from tt_ext.losses.on_triton import fastest_chunk_loss
from tt_ext.losses.reference import Divergence
from tt_ext.models.adapters import AdaptedWeights
from tt_ext.models.build import build_model
from tt_ext.models.fp8 import check_fp8_matmul
from tt_ext.models.identity import identify
from tt_ext.models.quantize import check_gpu
from tt_ext.report import trackers
from tt_ext.runtime.device import GpuInfo, choose_dtypes, gpu_info
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World
from tt_ext.teacher.build import build_teachers, no_teachers
from tt_ext.teacher.interface import ModelProfile
from tt_ext.training.preflight import disk, memory, tokens
from tt_ext.training.run import Models, Run


def build_run(
    config: Config,
    world: World,
    resume_point: ResumePoint | None = None,
    scratch: Path | None = None,
    before_loading: Callable[[Models, Tokenizer], None] = lambda *_: None,
) -> Run:
    """A resumed run keeps the choices that it made at first, such as its seed. `scratch` is as for `read_data`."""
    earlier = resume_point.state["run"] if resume_point else {}  # Format version 1 records only the seed.
    seed = earlier.get("seed") if config.seed is None else config.seed
    seed = world.on_main(lambda: secrets.randbits(32)) if seed is None else seed
    check_logger(config)
    config, revisions = pin_revisions(config, world, earlier.get("revisions"))
    backbone = resume_point.backbone if resume_point else None
    models = replace(build_models(config, world, for_training=True, backbone=backbone), seed=seed)
    tokenizer = tokens.checked_tokenizer(config.tokenizer, models)
    models.teachers.connect(world)
    check_files(models)
    before_loading(models, tokenizer)
    check_top_k(config, models, has_begun=resume_point is not None)
    objectives, settings = build_objectives(config, models), blocks.training_config(config)
    on_policy_objectives = build_on_policy_objectives(config, models)
    _warn_if_the_rate_is_for_another_alpha(config, models)
    check_disk(config, models)
    plan = memory.plan_memory(config, world)
    models, data = read_data(
        blocks.data_config(config), models, tokenizer, scratch, resume_point.data if resume_point else None
    )
    world.on_main(partial(check_export, models.student, tokenizer, data.summary["chats"] > 0))
    if resume_point is not None:
        resume_point.check_settings(settings, models.student, seed)
        resume_point.compare_data(data)
    recorded_ids = earlier.get("train_token_ids", []) if resume_point else None
    token_ids = tokens.choose_train_tokens(models.student, tokenizer, data.corpora[:1], world, recorded_ids)
    if (end := getattr(tokenizer, "end_of_turn_id", None)) in token_ids:
        # A teacher may not stop where the data's answers do, and this student has nothing else to learn that from.
        for teacher in models.teachers.values():
            teacher.end_tokens = replace(teacher.end_tokens, unknown=end)
    rows_factor = earlier.get("head_rows_lr_factor", 1.0)
    if not resume_point and token_ids and models.student.spec.train_tokens == "auto":
        rows_factor = world.on_main(
            lambda: models.student.unlearned_lr_factor(config.optimizer.get("lr") or math.inf)
        )
    is_same_gpu = earlier.get("gpu", "CPU") == (models.gpu.name if models.gpu else "CPU")
    models = with_attention(models, config.attention, earlier.get("attention") if is_same_gpu else None)
    models = with_sharding(replace(models, train_token_ids=token_ids), blocks.sharding_config(config), plan)

    models.student.load(models.load_options("student"))
    if resume_point is not None:
        resume_point.check_student(models.student, world)
    models.teachers.load(models.load_options)
    _warn_if_a_teacher_is_the_student(models, data)
    run = Run(
        **vars(models),
        config=settings,
        objectives=objectives,
        on_policy_objectives=on_policy_objectives,
        head_rows_lr_factor=rows_factor,
        revisions=revisions,
        inputs=(tokenizer, data),
    )
    return with_injected_fault(run)


def build_run_without_data(config: Config, models: Models, attention: Mapping[str, str] | None = None) -> Run:
    """Loads the models, for steps on documents that the caller has. `attention` is `keep` of `with_attention`."""
    models.teachers.connect(models.world)
    objectives = build_objectives(config, models)
    models = with_sharding(
        with_attention(models, config.attention, attention), blocks.sharding_config(config)
    )
    models.student.load(models.load_options("student"))
    models.teachers.load(models.load_options)
    return Run(
        **vars(models),
        config=blocks.training_config(config),
        objectives=objectives,
        on_policy_objectives=build_on_policy_objectives(config, models),
    )


def check_logger(config: Config) -> None:
    if (block := config.metric_logger) is not None:
        components.check_logger_package(block)
    trackers.check_installed(config.report_to)
    names = [
        "metrics.jsonl",
        *trackers.tracker_names(config.report_to),
        *([block["_component_"]] if block else []),
    ]
    logger.info(f"Metrics go to {' and '.join(names)}.")


def pin_revisions(
    config: Config, world: World, recorded: dict[str, str] | None = None, use_cache: bool = True
) -> tuple[Config, dict[str, str]]:
    """`with_pinned_revisions`, with the same result on all ranks."""
    return world.on_main(partial(with_pinned_revisions, config, recorded, use_cache))


def build_models(
    config: Config,
    world: World,
    *,
    gpu: GpuInfo | None = None,
    for_training: bool = False,
    use_cache: bool = True,
    backbone: str | None = None,
    use_qat: bool = True,
) -> Models:
    """On the meta device. It reads no weight and contacts no server.

    Args:
        gpu: a GPU to plan for, in place of the one that `world` has.
        for_training: models with the same base weights hold them once, and `fp8_matmul` applies.
        use_cache: False makes a teacher live or served, whatever `teacher_cache` says.
        backbone: the student's, as a checkpoint or an incident records it.
        use_qat: False leaves the student unrounded, whatever `qat` says.
    """
    gpu = gpu or gpu_info(world.device)
    student_dtype, compute_dtype, precision = choose_dtypes(config.dtype, gpu)
    check_fp8_matmul(config.fp8_matmul, config.dtype, gpu)
    if config.fp8_matmul and not for_training:
        logger.info("fp8_matmul applies to training steps and their validation, and to nothing else.")
    check_gpu(config.model.get("quantize"), gpu, "model")
    build = build_student if use_qat else build_model
    student = build(replace(blocks.model_config(config), backbone=backbone), student_dtype)
    # That fault changes the teacher's layers, and must leave the student's alone.
    share_with = student if for_training and config.guard.inject.fault != "teacher_nan" else None
    if configs := blocks.teacher_configs(config):
        teachers = build_teachers(
            configs, compute_dtype, gpu, world, use_cache=use_cache, share_with=share_with
        )
    else:
        teachers = no_teachers(blocks.teacher_config(config), student)
    mode = ExecutionMode(
        compile=config.compile, precision=precision, fp8_matmul=for_training and bool(config.fp8_matmul)
    )
    built = Models(
        student=student, teachers=teachers, world=world, gpu=gpu, compute_dtype=compute_dtype, mode=mode
    )
    for role, model in built.models.items():
        weights = model.weights
        base = "" if weights.name == weights.label else f" is a PEFT adapter on {weights.label}, which"
        logger.info(f"The {role} {weights.name}{base} has {model.spec.num_params:,} parameters.")
    return built


def check_files(models: Models) -> None:
    for model in models.models.values():
        model.check_files()


def check_disk(config: Config, models: Models) -> None:
    folder, resumes = Path(config.output_dir).expanduser(), config.resume_from_checkpoint
    if models.world.is_main:
        disk.check_is_free(folder, resumes)
    # A new checkpoint is written in full before an old one is deleted, and the best one stays.
    checkpoints = (config.keep_last_n_checkpoints or 1) + 1 + (config.val_data is not None)
    checkpoints += bool(
        config.on_policy.fraction and config.on_policy.start
    )  # So does the first stage's last.
    models.world.on_main(
        lambda: disk.check_disk(folder, resumes, checkpoints, models.models, config.on_policy.uses_vllm)
    )


def build_objectives(config: Config, models: Models, device: torch.device | None = None) -> Objectives:
    """`device` is where the loss will run, if not on that of `models`."""
    class_loss = components.instantiate("loss", config.loss)
    if not models.teachers.exist:
        logger.info("Loss: class_loss alone, since there is no teacher.")
        return fine_tuning_objectives(class_loss, config.kd_loss.get("chunk_size"))
    fastest = partial(_fastest_chunk_loss, models, device or models.world.device)
    objectives = choose_objectives(class_loss, components.instantiate("kd_loss", config.kd_loss), fastest)
    models.teachers.each(
        lambda one: one.check_loss(takes_logits=isinstance(objectives.fast, LogitsObjective))
    )
    logger.info(f"Loss: {1 - config.kd_ratio:g} x class_loss + {config.kd_ratio:g} x kd_loss.")
    return objectives


def build_on_policy_objectives(config: Config, models: Models) -> Objectives | None:
    if (kd_loss := _on_policy_loss(config)) is None:
        return None
    logger.info(f"Loss: {config.kd_ratio:g} x {kd_loss.divergence.name} in on-policy steps.")
    fastest = partial(_fastest_chunk_loss, models, models.world.device)
    return choose_objectives(torch.nn.CrossEntropyLoss(), kd_loss, fastest)


def _on_policy_loss(config: Config) -> DistillLoss | None:
    """None if on-policy steps use `kd_loss`. Otherwise they take only its temperature from a custom one."""
    if not (config.on_policy.fraction and (name := config.on_policy.divergence)):
        return None
    is_built_in = components.resolve("kd_loss", config.kd_loss) is DistillLoss
    keys = ("temperature", "beta", "chunk_size") if is_built_in else ("temperature",)
    return DistillLoss(name, **{key: config.kd_loss[key] for key in keys if key in config.kd_loss})


def check_top_k(config: Config, models: Models, has_begun: bool = False, caching: bool = False) -> None:
    """Reverse KL is mostly about the tokens that the teacher finds unlikely, and a top-k teacher lumps those together.

    A run that `has_begun` may go on. Call it once the teachers are connected.
    """
    for teacher in models.teachers.values() if config.kd_ratio else ():
        own = teacher.config
        if not (k := own.cache and own.cache_top_k if caching else teacher.backend.num_top_tokens):
            continue
        losses = {"on_policy.divergence": _on_policy_loss(config)}
        if not (config.on_policy.is_every_step and config.on_policy.divergence):
            losses["kd_loss.divergence"] = components.instantiate("kd_loss", config.kd_loss)
        for key in (key for key, loss in losses.items() if loss is not None and is_reverse_kl(loss)):
            source = (
                f"build an exact cache, with {own.key('cache_top_k')}=null"
                if own.cache
                else f"have its server give hidden states, with {own.key('server.top_k')}=null"
            )
            message = (
                f"reverse KL needs the whole distribution, but the {own.role} gives only its top {k:,} tokens, "
                f"which makes the gradient far off. Set {key}=forward_kl, or {source}."
            )
            if not has_begun:
                raise UserError(message[0].upper() + message[1:])
            logger.warning(message)


def _fastest_chunk_loss(models: Models, device: torch.device, divergence: Divergence) -> ChunkLoss:
    # Across tokenizers, the kernel gets sums of probabilities, which are never in half precision.
    cases = dict.fromkeys(
        (
            replace(divergence, shared_vocab_size=one.shared_vocab_size),
            models.compute_dtype if one.has_student_tokenizer else torch.float32,
        )
        for one in models.teachers.values()
    )
    return fastest_chunk_loss(list(cases), models.student.spec.vocab_size, device)


def read_data(
    config: blocks.DataConfig,
    models: Models,
    tokenizer: Tokenizer,
    scratch: Path | None = None,
    recorded: DataIdentity | None = None,
    for_training: bool = True,
) -> tuple[Models, Data]:
    """Tokenises and checks the data. The models that it returns have only the teachers that some row goes to.

    `scratch` is a folder that all ranks share, for tokens that cannot be cached. None takes a temporary one.
    `prepare_data` has the last two arguments.
    """
    # The temporary folder can be deleted at once, since memory-mapped files stay readable.
    with nullcontext(scratch) if scratch else tempfile.TemporaryDirectory() as name:
        renderers, folder = models.teachers.renderers(tokenizer), Path(name) / ".tt_ext_tokens"
        data = prepare_data(
            config, tokenizer, renderers, folder, models.world, for_training=for_training, recorded=recorded
        )
    corpora = data.corpora if for_training else data.corpora[1:]
    teachers = models.teachers.for_data(corpora, for_training)
    # A rounded student has something to learn from its own checkpoint.
    for name, teacher in teachers.items() if teachers.exist and not models.student.config.qat.scheme else ():
        if teacher.profile.is_same_checkpoint(ModelProfile.of(models.student)) and not data.has_views_for(
            name
        ):
            logger.warning(
                f"the {teacher.config.role} is the student's own checkpoint, {teacher.profile.label}, so with no "
                f"{teacher.config.key('prompt')} it has nothing to teach."
            )
    teachers.check_data(tokenizer, corpora)
    tokens.check_lengths(corpora, models.student)
    return replace(models, teachers=teachers), data


def with_attention(
    models: Models,
    config: AttentionConfig,
    keep: Mapping[str, str] | None = None,
    roles: Sequence[str] | None = None,
) -> Models:
    """Chooses the back end of each model, or of those of `roles`. `keep` has those that an earlier run chose."""
    world, gpu, chosen = models.world, models.gpu.name if models.gpu else "CPU", {}
    for role in models.models if roles is None else roles:
        spec = replace(models.models[role].spec.attention, dtype=models.compute_dtype)
        select = partial(choose, spec, world.device, config, compiled=models.mode.compile)
        choice = select(keep=(keep or {}).get(role))
        # Timings vary, but a checkpoint records one back end, so ranks follow the first with the same GPU.
        first = next(name for other, name in world.gather((gpu, choice.candidate.name)) if other == gpu)
        if first != choice.candidate.name:
            choice = select(keep=first)
        chosen[role] = choice.candidate
        # Ranks on different GPUs may choose differently. The gather also waits for ranks still compiling.
        by_rank = world.gather(choice)
        for name, other in {other.candidate.name: other for other in by_rank}.items():
            ranks = [str(rank) for rank, own in enumerate(by_rank) if own.candidate.name == name]
            where = "" if len(ranks) == world.size else f" on rank {', '.join(ranks)}"
            logger.info(f"Attention for the {role}{where}: {other}.")
    return replace(models, attention=chosen)


def with_sharding(
    models: Models, config: blocks.ShardingConfig, plan: memory.MemoryPlan | None = None
) -> Models:
    return replace(
        models,
        sharding=memory.choose_sharding(config, models.world, models.gpu, models.models.values(), plan),
    )


def with_injected_fault(run: Run, replayed: list[str] | None = None) -> Run:
    """For `guard.inject`. `replayed` has the documents that it poisoned in the run that is replayed."""
    if run.config.guard.inject.fault is None:
        return run
    teacher = next(iter(run.teachers.models.values()), None)
    return replace(run, hooks=(FaultInjector(run.config.guard.inject, run.student, teacher, replayed),))


def _warn_if_the_rate_is_for_another_alpha(config: Config, models: Models) -> None:
    if not isinstance(weights := models.student.weights, AdaptedWeights):
        return
    alpha = weights.adapter.config.get("lora_alpha", 0)
    if config.optimizer.get("lr") == LR_OF_LORA and alpha > DEFAULT_LORA_ALPHA:
        logger.warning(
            f"optimizer.lr is {LR_OF_LORA:g}, which suits an alpha of {DEFAULT_LORA_ALPHA}, but the adapter's is "
            f"{alpha}. Consider optimizer.lr={LR_OF_LORA * DEFAULT_LORA_ALPHA / alpha:.2g}."
        )


def _warn_if_a_teacher_is_the_student(models: Models, data: Data) -> None:
    """By their weights. `read_data` has warned already if the two are the same folder."""
    if models.student.config.qat.scheme:
        return
    student = models.student.weights
    for name, teacher in models.teachers.items():
        if (model := teacher.backend.model) is None or data.has_views_for(name):
            continue
        may_be_copy = (
            model.weights.shapes == student.shapes
            and model.weights.folder.resolve() != student.folder.resolve()
        )
        if not may_be_copy or (identity := teacher.backend.identity(models.world)) is None:
            continue
        if not identity.differences(identify(models.student.config, models.world, student), "teacher"):
            logger.warning(
                f"the {teacher.config.role} {teacher.profile.label} is a copy of the student's own checkpoint, so it "
                "has nothing to teach."
            )
