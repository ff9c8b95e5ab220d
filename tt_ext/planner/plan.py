"""`tt-ext plan`: the memory of a run, whether it fits, what to change, how long it may take, and its cost."""

import dataclasses
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from tt_ext.config.loading import with_overrides
from tt_ext.config.schema import Config
from tt_ext.errors import UserError
from tt_ext.planner.advice import Advice, to_fit, to_use_spare
from tt_ext.planner.hardware import GIB, Hardware, hardware_for
from tt_ext.planner.roofline import Device
from tt_ext.planner.simulation import Footprint, Progress, no_progress, simulate
from tt_ext.planner.speed import Speed, estimate_speed
from tt_ext.planner.workload import DataFacts
from tt_ext.runtime.console import print_error, table
from tt_ext.runtime.logging import logger
from tt_ext.runtime.sharding import describe

_SECONDS_BETWEEN_REPORTS = 5


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    footprint: Footprint
    fits: bool
    advice: Advice | None
    speed: Speed | None = None  # Only `tt-ext plan` estimates it.
    sampler_note: str = ""

    @property
    def verdict(self) -> str:
        hardware = self.hardware
        owner = "the GPU's" if hardware.gpu else "each rank's"
        uses_headroom = self.fits and self.footprint.peak > hardware.budget
        return (
            f"An estimated peak of {_gib(self.footprint.peak)} GiB per rank {'fits' if self.fits else 'does not fit'} "
            f"on {hardware}. Budget: {_gib(hardware.budget)} GiB of {owner} {_gib(hardware.memory)}, after headroom."
        ) + (" The KV cache may exceed that, since it is sized by the free memory." if uses_headroom else "")

    @property
    def hint(self) -> str:
        advice = self.advice
        if advice is None:
            return "" if self.fits else "No override makes it fit. Use a larger GPU, a teacher_cache or LoRA."
        steps = []
        if advice.overrides:
            steps.append(f"add {' '.join(advice.overrides)}")
        if advice.ranks != self.hardware.ranks:
            steps.append(f"run on {advice.ranks} GPUs")
        aim = "To use the spare memory" if self.fits else "To make it fit"
        hint = f"{aim} ({_gib(advice.footprint.peak)} GiB), {' and '.join(steps)}"
        if advice.cuts_at is None:
            return hint
        return (
            f"{hint}\nThat changes the training data: no document may then have over {advice.cuts_at:,} tokens. "
            "To keep longer ones whole, use a larger GPU."
        )

    def __str__(self) -> str:
        footprint = self.footprint
        rows = [(name, _gib(size)) for name, size in (footprint.parts | {"peak": footprint.peak}).items()]
        ranks, replicates = self.hardware.ranks, footprint.frozen_weights == "replicate"
        lines = [
            table(("part", "GiB per rank"), rows) + "\n",
            self.verdict,
            self.hint,
            self.sampler_note,
            describe(replicates, footprint.fsdp_shard_size, ranks) if ranks > 1 else "",
            "Not estimated: the CUDA context and fragmentation, which the headroom covers, and what offloading saves.",
            f"\n{self.speed}" if self.speed else "",
        ]
        return "\n".join(filter(None, lines))

    def as_json(self) -> dict[str, Any]:
        gpu, advice = self.hardware.gpu, self.advice
        return dataclasses.asdict(self.footprint) | {
            "gpu": gpu and gpu.name,
            "ranks": self.hardware.ranks,
            "budget": self.hardware.budget,
            "fits": self.fits,
            "advice": advice
            and {"overrides": advice.overrides, "ranks": advice.ranks, "peak": advice.footprint.peak},
            "speed_estimate": self.speed and dataclasses.asdict(self.speed),
        }


def make_plan(
    config: Config,
    hardware: Hardware,
    look_for_spare: bool = True,
    overflowed: bool = False,
    progress: Progress = no_progress,
) -> Plan:
    """`overflowed` says that the run ran out of memory. The advice then lowers the estimate by at least a fifth."""
    footprint = simulate(config, hardware, progress)
    budget = min(hardware.budget, int(0.8 * footprint.needed)) if overflowed else hardware.budget
    if footprint.needed > budget:
        return Plan(hardware, footprint, False, to_fit(config, hardware, footprint, budget, progress))
    return Plan(
        hardware,
        footprint,
        True,
        to_use_spare(config, hardware, footprint, progress) if look_for_spare else None,
    )


def _gib(size: int) -> str:
    return f"{size / GIB:.1f}"


def check_fits(config: Config, ranks: int | None) -> None:
    """For `tt-ext check`."""
    try:
        plan = make_plan(config, hardware_for(config, ranks=ranks), look_for_spare=False)
    except UserError as error:
        logger.warning(f"no estimate. {error}")
        return
    if not plan.fits:
        raise UserError(f"{plan.verdict}\n{plan.hint}")
    logger.info(plan.verdict)


@dataclass(frozen=True)
class PlanOptions:
    """The flags of `tt-ext plan`. Each price is an amount for an hour and its currency."""

    gpu: str | None = None
    ranks: int | None = None
    tokens: int | None = None
    tflops: float | None = None
    bandwidth: float | None = None
    document_length: int | None = None
    answer_length: int | None = None
    server_gpus: int | None = None
    price: tuple[float, str] | None = None  # for one GPU
    total_price: tuple[float, str] | None = None  # for all

    def price_per_gpu(self, hardware: Hardware) -> tuple[float, str] | None:
        return (self.total_price[0] / hardware.ranks, self.total_price[1]) if self.total_price else self.price


def plan_run(settings: Config, options: PlanOptions) -> Plan:
    """With its hours and cost."""
    hardware = hardware_for(settings, options.gpu, options.ranks)
    facts = DataFacts(options.tokens, options.document_length, options.answer_length)
    facts.check(settings)
    if options.server_gpus and not (settings.on_policy.uses_vllm and settings.on_policy.url):
        logger.warning("--server-gpus has no effect, since no step samples on a server. Set on_policy.url.")
    price = options.price_per_gpu(hardware)
    with _showing_progress() as progress:
        found = make_plan(settings, hardware, progress=progress)
        footprint, subject = found.footprint, ""
        if not found.fits and (advice := found.advice):
            settings, footprint = with_overrides(settings, advice.overrides), advice.footprint
            hardware, facts = dataclasses.replace(hardware, ranks=advice.ranks), facts.cut_at(advice.cuts_at)
            subject = "The hours and the cost are those of the run with the changes that make it fit."
        elif not found.fits:
            subject = "The hours and the cost are those of a run that does not fit."
        device = Device.of(settings, hardware, options.tflops, options.bandwidth)
        speed = dataclasses.replace(
            estimate_speed(settings, device, footprint, facts, price, progress, options.server_gpus or 1),
            subject=subject,
        )
    return dataclasses.replace(found, speed=speed, sampler_note=_sampler_note(settings, footprint))


def _sampler_note(config: Config, footprint: Footprint) -> str:
    wanted, count = config.on_policy.batch_size, footprint.samples_at_once(config)
    if config.on_policy.uses_vllm or count == wanted:
        return ""
    return (
        f"The KV cache has room for about {count} of the {wanted} samples of on_policy.batch_size, so the others "
        "wait. With on_policy.engine=vllm a sample takes room only as it grows."
    )


@contextmanager
def _showing_progress() -> Iterator[Progress]:
    """Yields a function that takes the current stage. Whole lines are printed, since a log shows no others."""
    stages, started, done = deque(["simulating a step"], maxlen=1), time.monotonic(), threading.Event()

    def show() -> None:
        while not done.wait(_SECONDS_BETWEEN_REPORTS):
            with tqdm.external_write_mode(sys.stderr):
                print_error(f"Planning: {stages[-1]} ({time.monotonic() - started:.0f} s)")

    thread = threading.Thread(target=show, name="progress", daemon=True)
    thread.start()
    try:
        yield stages.append
    finally:
        done.set()
        thread.join()
