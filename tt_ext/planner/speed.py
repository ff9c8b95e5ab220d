"""The estimate of a run's hours and cost, with all that it assumes."""

import dataclasses
import math
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from tt_ext.config import blocks
from tt_ext.config.blocks import teacher_role
from tt_ext.config.schema import Config
from tt_ext.errors import UserError
from tt_ext.planner import roofline, sampling
from tt_ext.planner.known_models import with_known_shapes
from tt_ext.planner.prequantized import without_library_checks
from tt_ext.planner.roofline import Device
from tt_ext.planner.schedule import RunCost, Schedule
from tt_ext.planner.simulation import Footprint, Progress, max_seq_len
from tt_ext.planner.workload import (
    DataFacts,
    assumed_workload,
    held_out_fraction,
    read_workload,
    why_not_read,
)
from tt_ext.runtime.console import printable, table
from tt_ext.runtime.logging import captured_logs
from tt_ext.runtime.world import World
from tt_ext.training.best_metric import planning_notes
from tt_ext.training.run import Models
from tt_ext.training.setup import build_models

_BILLION = 10**9
_SHORT_DOCUMENTS = DataFacts(document_length=1024, answer_length=512)  # to show how much the lengths matter
_LEFT_OUT = (
    "Left out: downloads, tokenising, loading, compiling, writing checkpoints, the export, and what the guard does "
    "about a bad step."
)


@dataclass(frozen=True)
class Phase:
    share: float | None  # of the run's time
    hours: float | None
    flops: float | None


@dataclass(frozen=True)
class Speed:
    """All figures are for all ranks together. Times are None with no known peak, and totals with no known size."""

    tokens_per_second: float | None = None  # `tokens` over `hours`
    seconds_per_step: float | None = None  # the mean, with sampling and without validation
    hours_per_billion_tokens: float | None = None
    hours: float | None = None

    tokens: int | None = None  # of the data, supervised or not, over all epochs
    supervised_tokens: int | None = None  # that the steps train on
    sampled_tokens: int | None = None  # in steps, validations and the scoring of checkpoints
    steps: int | None = None
    validations: int | None = None
    parts: dict[str, Phase] = field(default_factory=dict)

    gpus: int = 1
    price_per_gpu_hour: float | None = None
    currency: str = ""
    cost: float | None = None
    cost_per_billion_tokens: float | None = None

    subject: str = ""  # which run this is, if the given one does not fit
    note: str = ""  # what is missing, and how to give it
    assumptions: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [self.subject]
        if self.tokens_per_second is not None:
            rows = [
                (name, duration(part.hours) if part.hours else "", f"{part.share:.1%}")
                for name, part in self.parts.items()
                if (part.share or 0) >= 0.0005
            ]
            columns = slice(None, None, 1 if self.hours else 2)
            lines += [table(("part", "time", "share")[columns], [row[columns] for row in rows]) + "\n"]
            length = f"{duration(self.hours_per_billion_tokens or 0)} for each billion"
            if self.hours is not None:
                length = f"{duration(self.hours)} for the run's {self.tokens:,}"
            lines.append(
                f"Estimated speed: {self.tokens_per_second:,.0f} tokens a second, or {length} tokens. "
                f"A step takes {self.seconds_per_step:,.3g} seconds."
            )
        if self.steps is not None:
            sampled = f", and samples {self.sampled_tokens:,}" if self.sampled_tokens else ""
            lines.append(
                f"The run has {_counted(self.steps, 'step')} and {_counted(self.validations or 0, 'validation')}. "
                f"It trains on {self.supervised_tokens:,} supervised tokens{sampled}."
            )
        if self.price_per_gpu_hour and self.cost_per_billion_tokens:
            price = self.price_per_gpu_hour
            cost = f"{self.money(self.cost_per_billion_tokens)} for each billion tokens"
            if self.cost is not None:
                cost = f"{self.money(self.cost)} for the run"
            together = (
                f", which is {self.money(price * self.gpus)} for all {self.gpus}" if self.gpus > 1 else ""
            )
            lines.append(f"Estimated cost: {cost}, at {self.money(price)} an hour for one GPU{together}.")
        lines += [
            self.note,
            "\nAssumptions:" if self.assumptions else "",
            *(f"- {line}" for line in self.assumptions),
        ]
        return printable("\n".join(filter(None, lines)))

    def money(self, amount: float) -> str:
        number = f"{amount:,.2f}" if amount >= 0.1 else f"{amount:.{1 - math.floor(math.log10(amount))}f}"
        return f"{number} {self.currency}" if self.currency.isalpha() else self.currency + number


def estimate_speed(
    config: Config,
    device: Device,
    footprint: Footprint,
    facts: DataFacts,
    price: tuple[float, str] | None,
    progress: Progress,
    server_gpus: int,
) -> Speed:
    """`price` is the amount for one GPU and one hour, and its currency."""
    ranks, notes = device.hardware.ranks, []
    progress("reading the models' configs and tokenizers")
    with captured_logs(), without_library_checks():
        run, unread = _models(config, device, facts)
        try:
            workload = (
                None
                if facts.document_length or unread
                else read_workload(blocks.data_config(config), config.tokenizer, run, facts.tokens, progress)
            )
        except UserError as error:
            return Speed(
                gpus=ranks,
                note=f"No estimate of the time or the cost, since the run could not start: {error}",
            )
    progress("adding up the hours")
    schedule = Schedule(
        blocks.training_config(config),
        run,
        max_seq_len(config),
        device,
        footprint,
        facts.answer_length,
        server_gpus,
    )
    # With only a limit on the steps to go by, the data is taken to last that long.
    most_steps = config.max_steps_per_epoch or config.max_steps or 0
    has_size, is_read = bool(workload or facts.tokens or most_steps), workload is not None
    tokens = facts.tokens or (most_steps * footprint.tokens or _BILLION) / (1 - held_out_fraction(config))
    workload = workload or assumed_workload(config, tokens, facts)
    found = schedule.cost_of(workload)
    everything = found.everything
    for name in [name for name, teacher in schedule.teachers.items() if teacher.lacks_cache]:
        everything += schedule.cache_cost(workload, name).as_part("building the teacher cache")
        supervised = (
            found.training.counts.get(f"supervised_tokens/{name}", 0) * workload.train.tokens / found.tokens
        )
        size = tqdm.format_sizeof(supervised * schedule.teachers[name].cache_bytes_per_token, "B")
        notes.append(
            f"The {teacher_role(name)} cache is not built yet. It will take {size}"
            + ("." if has_size else " for each billion tokens.")
        )
    seconds, has_peak = everything.total_seconds, math.isfinite(device.peak)

    if not has_peak:
        what = "the time or the cost" if price else "the time"
        notes.append(f"No estimate of {what}: give this device's peak for the run's dtype with --tflops.")
    if unread:
        notes.append(f"The data is not read: {unread}.")
    if not is_read and not facts.tokens:
        notes.append(
            "Give the data's size with --tokens."
            + (f" Until then it is taken to last for {_counted(most_steps, 'step')}." if most_steps else "")
        )
    if not is_read and not facts.document_length:
        notes.append(
            "Give its lengths with --document-length and --answer-length"
            + (", or a part of it with data=FILE." if why_not_read(config) else ".")
        )
        if (
            has_peak
            and not facts.answer_length
            and max_seq_len(config) > (_SHORT_DOCUMENTS.document_length or 0)
        ):
            short = schedule.cost_of(assumed_workload(config, tokens, _SHORT_DOCUMENTS))
            ratio = (
                short.everything.total_seconds
                / short.tokens
                / (found.everything.total_seconds / found.tokens)
            )
            notes.append(f"Documents of 1,024 tokens, half supervised, would take {ratio:.0%} of this time.")

    def if_known(value: float, is_time: bool = True, is_total: bool = True) -> float | None:
        return value if (has_peak or not is_time) and (has_size or not is_total) else None

    per_billion = seconds / 3600 * _BILLION / found.tokens
    parts = {
        name: Phase(
            if_known(part / seconds, is_total=False),
            if_known(part / 3600),
            if_known(everything.flops.get(name, 0), is_time=False),
        )
        for name, part in sorted(everything.seconds.items(), key=lambda item: -item[1])
        if (part and has_peak) or everything.flops.get(name)
    }
    speed = Speed(
        tokens_per_second=if_known(found.tokens / seconds, is_total=False),
        seconds_per_step=if_known(found.training.total_seconds / found.steps, is_total=False),
        hours_per_billion_tokens=if_known(per_billion, is_total=False),
        hours=if_known(seconds / 3600),
        parts=parts,
        gpus=ranks,
        note="\n".join(notes),
        assumptions=[
            *workload.notes,
            *planning_notes(config),
            *(_assumptions(config, schedule, found) if has_peak else ()),
        ],
    )
    if has_size:
        speed = dataclasses.replace(
            speed,
            tokens=found.tokens,
            supervised_tokens=round(found.training.counts["supervised_tokens"]),
            sampled_tokens=round(everything.counts.get("sampled_tokens", 0)),
            steps=found.steps,
            validations=found.validations,
        )
    if price is None:
        return speed
    return dataclasses.replace(
        speed,
        price_per_gpu_hour=price[0],
        currency=price[1],
        cost=if_known(price[0] * ranks * seconds / 3600),
        cost_per_billion_tokens=if_known(price[0] * ranks * per_billion, is_total=False),
    )


def _models(config: Config, device: Device, facts: DataFacts) -> tuple[Models, str | None]:
    """Their shapes, and why the data cannot be read if it is needed."""
    build = partial(
        build_models,
        world=World(torch.device("cpu")),
        gpu=device.hardware.gpu,
        for_training=True,
        use_cache=False,
    )
    unread = None if facts.document_length else why_not_read(config)
    if not facts.document_length and not unread:
        try:
            return build(config), None
        except UserError as error:  # A shipped config's models may be gated.
            unread = " ".join(str(error).split("\n")).rstrip(".")
    with tempfile.TemporaryDirectory() as scratch:
        return build(with_known_shapes(config, Path(scratch))), unread


def _assumptions(config: Config, schedule: Schedule, found: RunCost) -> list[str]:
    device, student = schedule.device, schedule.student
    lines = [
        f"No rate has been measured on a GPU. Matrix products reach {roofline.MATMUL_SHARE:.0%} and attention "
        f"{roofline.ATTENTION_SHARE:.0%} of {device.peak / 1e12:,.4g} TFLOP/s, and memory traffic "
        f"{roofline.BANDWIDTH_SHARE:.0%} of {device.bandwidth / 1e9:,.0f} GB/s. The host launches a kernel in "
        f"{1e6 * roofline.LAUNCH_SECONDS:.0f} microseconds."
    ]
    if samples := found.everything.counts.get("samples"):
        length = found.everything.counts["sampled_tokens"] / samples
        source = "as --answer-length says"
        if not schedule.answer_length:
            source = "as long as the data's answer, or on_policy.max_new_tokens; --answer-length sets it"
        lines.append(f"A sample has {length:,.0f} tokens on average: {source}.")
        lines += _sampler_assumptions(config, schedule)
    teachers = schedule.teachers.values()
    running = [teacher.layers for teacher in teachers if teacher.layers and not teacher.config.cache]
    if not all(model.spec.can_use_kv_cache for model in (student, *running)):
        lines.append(
            "Recurrent layers count only for their matrix products, as if their fused kernels were installed."
        )
    if any(model.is_prequantized for model in running):
        lines.append(
            "The teacher's checkpoint is quantized already. Its kernels are taken to be as fast as plain ones."
        )
    if any(model.uses_fp8 for model in (student, *running)):
        lines.append(f"Products in fp8 are {roofline.FP8_SPEEDUP} times as fast.")
    if schedule.ranks > 1:
        in_node, all_ranks = device.link(1) / 1e9, device.link(schedule.ranks) / 1e9
        between = (
            f", and {all_ranks:.0f} between nodes" if schedule.ranks > device.hardware.ranks_per_node else ""
        )
        lines.append(f"Each rank receives {in_node:.0f} GB/s within a node{between}.")
        if config.fsdp_cpu_offload:
            lines.append(
                "The optimizer is timed on the GPU. With fsdp_cpu_offload it runs on the CPU, more slowly."
            )
    if any(teacher.config.is_served and not teacher.config.cache for teacher in teachers):
        lines.append("The teacher's server keeps up with this speed. Its own GPUs are not in the cost.")
    if any(teacher.config.cache for teacher in teachers):
        state = (
            "is built on the same GPUs"
            if any(teacher.lacks_cache for teacher in teachers)
            else "holds all the data"
        )
        lines.append(f"The teacher cache {state}, and its disk keeps up.")
    if config.resume_from_checkpoint:
        lines.append("The figures are for the whole run, with the steps that a checkpoint already has.")
    return [*lines, _LEFT_OUT]


def _sampler_assumptions(config: Config, schedule: Schedule) -> list[str]:
    settings, student, lines = config.on_policy, schedule.student, []
    if schedule.device.hardware.gpu is None:
        lines.append("On a CPU, sampling has taken three times as long as planned.")
    if settings.uses_vllm:
        weights = "The adapter is" if student.has_plain_adapters else "All weights are"
        lines.append(
            f"vLLM decodes at the same rates, with fewer kernels. {weights} written and read at "
            f"{sampling.FILE_RATE / 1e9:.0f} GB/s."
        )
        if gpus := schedule.sampling.server_gpus:
            when = "while the previous step trains" if settings.overlap else "while training waits"
            lines.append(
                f"The vLLM server samples {when}, on {_counted(gpus, 'GPU')} of the same kind, each with the whole "
                "student; --server-gpus sets how many. They are not in the cost."
            )
        else:
            lines.append(f"vLLM takes {sampling.WAKE_SECONDS} seconds to wake and to sleep again.")
    elif not student.spec.can_use_kv_cache:
        how = "with transformers' cache" if student.has_own_cache else "with no KV cache"
        lines.append(
            f"The student cannot use our KV cache, so it samples in whole batches, {how} and no CUDA graph."
        )
    elif (limit := student.spec.max_packed_length) and limit < max_seq_len(config):
        lines.append(
            f"No sample goes past {limit:,} tokens, where it would lose its KV cache and be far slower."
        )
    return lines


def duration(hours: float) -> str:
    if hours >= 1:
        return f"{hours:,.1f} hours"
    return f"{60 * hours:.1f} minutes" if 60 * hours >= 1 else f"{3600 * hours:.1f} seconds"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
