"""Overrides that make a run fit, or use its spare memory. Each is tried by simulation."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from tt_ext.config.blocks import teacher_configs
from tt_ext.config.loading import with_overrides
from tt_ext.config.schema import Config
from tt_ext.planner.hardware import Hardware
from tt_ext.planner.simulation import Footprint, Progress, max_seq_len, no_progress, simulate

_MIN_SEQ_LEN = 1024
_LARGE_MICROBATCH = 32_768  # tokens. These hide the launches and the gathers, so more are no faster.


@dataclass(frozen=True)
class Advice:
    overrides: list[str]
    ranks: int
    footprint: Footprint  # of the run with these changes
    cuts_at: int | None = None  # the lower `tokenizer.max_seq_len`, if they include one


def to_fit(
    config: Config, hardware: Hardware, footprint: Footprint, budget: int, progress: Progress = no_progress
) -> Advice | None:
    """Tries first the overrides that do not change the trained model. None if all of them together are not enough."""
    advice = _add_savings(config, hardware, footprint, budget, progress)
    if advice is None or advice.cuts_at is None:
        return advice
    # Shorter packs come last, and may make earlier savings needless, such as quantizing the teacher.
    accumulation = config.gradient_accumulation_steps * (max_seq_len(config) // advice.cuts_at)
    shorter: dict[str, object] = {
        "tokenizer.max_seq_len": advice.cuts_at,
        "gradient_accumulation_steps": accumulation,
    }
    config, hardware = (
        with_overrides(config, _as_overrides(shorter)),
        dataclasses.replace(hardware, ranks=advice.ranks),
    )
    footprint = simulate(config, hardware, progress, budget)
    return _add_savings(config, hardware, footprint, budget, progress, shorter) or advice


def _add_savings(
    config: Config,
    hardware: Hardware,
    footprint: Footprint,
    budget: int,
    progress: Progress,
    applied: dict[str, object] | None = None,
) -> Advice | None:
    overrides = dict(applied or {})
    # After a run has run out of memory, the layout that the planner chose for it may be the cause.
    is_replicated = hardware.ranks > 1 and footprint.frozen_weights == "replicate"
    if is_replicated and budget < footprint.needed <= hardware.budget:
        overrides["frozen_weights"] = "shard"
        config = with_overrides(config, _as_overrides(overrides))
        footprint = simulate(config, hardware, progress, budget)
    while footprint.needed > budget:
        if change := next(_savings(config, hardware.ranks, footprint, budget), None):
            overrides |= change
            config = with_overrides(config, _as_overrides(change))
        elif hardware.gpu is not None and hardware.ranks < 64:
            hardware = dataclasses.replace(hardware, ranks=2 * hardware.ranks)
        else:
            return None
        footprint = simulate(config, hardware, progress, budget)
    cuts_at = max_seq_len(config) if "tokenizer.max_seq_len" in overrides else None
    return Advice(_as_overrides(overrides), hardware.ranks, footprint, cuts_at)


def to_use_spare(
    config: Config, hardware: Hardware, footprint: Footprint, progress: Progress = no_progress
) -> Advice | None:
    """Tries no activation checkpointing, then a larger micro-batch. Both keep the tokens per step."""
    accumulation, spare = config.gradient_accumulation_steps, hardware.budget - footprint.needed
    changes: list[dict[str, object]] = []
    if config.enable_activation_checkpointing and spare > footprint.parts["activations"]:
        changes.append({"enable_activation_checkpointing": False})
    if accumulation % 2 == 0 and config.batch_size * max_seq_len(config) < _LARGE_MICROBATCH:
        changes.append(
            {"batch_size": 2 * config.batch_size, "gradient_accumulation_steps": accumulation // 2}
        )
    layout = {"frozen_weights": footprint.frozen_weights, "fsdp_shard_size": footprint.fsdp_shard_size}
    if hardware.ranks == 1:
        layout = {}
    for change in changes:
        # Spare memory is not worth a layout with more communication.
        changed = with_overrides(config, _as_overrides(change | layout))
        found = simulate(changed, hardware, progress, hardware.budget)
        if found.needed <= hardware.budget:
            return Advice(_as_overrides(change), hardware.ranks, found)
    return None


def _savings(config: Config, ranks: int, footprint: Footprint, budget: int) -> Iterator[dict[str, object]]:
    parts, batch, accumulation = footprint.parts, config.batch_size, config.gradient_accumulation_steps
    weights_fit = parts["student"] + parts["teacher"] + parts["optimizer"] < budget
    if config.frozen_weights == "replicate" and ranks > 1:
        yield {"frozen_weights": "auto"}
    if config.fsdp_shard_size and config.fsdp_shard_size < ranks:
        yield {"fsdp_shard_size": "null"}
    # Sampling and the step peak at different times, so only the larger of the two is worth making smaller.
    sampling_peaks = not config.on_policy.uses_vllm and parts.get("sampling", 0) > parts["activations"]
    if sampling_peaks and config.on_policy.batch_size > 8 and weights_fit:
        yield {"on_policy.batch_size": config.on_policy.batch_size // 2}
    if batch > 1:
        smaller = max(n for n in range(1, batch) if batch % n == 0) if weights_fit else 1
        yield {"batch_size": smaller, "gradient_accumulation_steps": accumulation * batch // smaller}
    if not config.enable_activation_checkpointing:
        yield {"enable_activation_checkpointing": True}
    if (
        config.kd_loss["_component_"].endswith(".DistillLoss")
        and (config.kd_loss.get("chunk_size") or 257) > 256
    ):
        yield {"kd_loss.chunk_size": 256}
    live = [one.model for one in teacher_configs(config).values() if not (one.cache or one.is_served)]
    own = [model for model in live if model.component["_component_"] == "tt_ext.teacher.from_pretrained"]
    # Every teacher in 8 bits, before any in 4.
    for scheme, present in (("int8", [None]), ("nf4", ["int8", "fp8"])):
        for model in own:
            if model.component.get("quantize") in present:
                yield {f"{model.key}.quantize": scheme}
    # QLoRA saves little unless the student's weights are a large part of the peak.
    is_lora = config.model["_component_"] == "tt_ext.models.from_pretrained" and config.model.get("lora_rank")
    if is_lora and not config.model.get("quantize") and parts["student"] > footprint.peak / 4:
        yield {"model.quantize": "nf4"}
    if weights_fit and (length := max_seq_len(config)) > _MIN_SEQ_LEN:
        yield {"tokenizer.max_seq_len": length // 2, "gradient_accumulation_steps": 2 * accumulation}


def _as_overrides(change: dict[str, object]) -> list[str]:
    return [f"{key}={value}" for key, value in change.items()]
