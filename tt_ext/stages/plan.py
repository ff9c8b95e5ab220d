"""`tt-ext plan` for a run of stages: each one's memory, hours and cost, and their sums."""

import dataclasses
import math
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tt_ext.config.schema import Config
from tt_ext.errors import UserError
from tt_ext.planner import roofline
from tt_ext.planner.hardware import GIB, Hardware, hardware_for
from tt_ext.planner.known_models import with_known_shapes
from tt_ext.planner.plan import Plan, PlanOptions, plan_run
from tt_ext.planner.speed import Speed, duration
from tt_ext.planner.workload import why_not_read
from tt_ext.runtime.console import printable, size_in_words, table
from tt_ext.runtime.logging import logger
from tt_ext.stages.check import describe, with_default_val_data
from tt_ext.stages.configs import PRUNE, Stages, without_adapter
from tt_ext.training.prune import PruningPlan, plan_pruning

# Pruning multiplies in TF32, which data-centre GPUs do at half of their half-precision peak.
_TF32_SHARE = 1 / 2
_HELD_OUT_OF_UNREAD_DATA = 0.001


@dataclass(frozen=True)
class PruningEstimate:
    plan: PruningPlan
    description: str
    hardware: Hardware
    hours: float | None  # None with no known peak
    cost: float | None  # of all the run's GPUs, since the others wait

    @property
    def fits(self) -> bool:
        return self.plan.memory_bytes <= self.hardware.budget

    @property
    def verdict(self) -> str:
        return (
            f"An estimated peak of {self.plan.memory_bytes / GIB:.1f} GiB {'fits' if self.fits else 'does not fit'} "
            f"in one rank's budget of {self.hardware.budget / GIB:.1f} GiB."
        )

    def __str__(self) -> str:
        time = f"Its matrix products take about {duration(self.hours)}, on one device." if self.hours else ""
        scratch = f"Its scratch files take up to {size_in_words(self.plan.scratch_bytes)}."
        return printable("\n".join(filter(None, [self.description, self.verdict, scratch, time])))

    def as_json(self) -> dict[str, Any]:
        return {
            "shapes": [each.shape.as_dict() | {"params": each.params} for each in self.plan.shapes],
            "peak": self.plan.memory_bytes,
            "budget": self.hardware.budget,
            "fits": self.fits,
            "speed_estimate": {"hours": self.hours, "cost": self.cost, "flops": self.plan.flops},
        }


@dataclass(frozen=True)
class StagesPlan:
    stages: dict[str, PruningEstimate | Plan]
    settings: dict[str, str]  # of each training stage, in words
    currency: str

    def as_json(self) -> dict[str, Any]:
        stages = {name: each.as_json() for name, each in self.stages.items()}

        def total(key: str) -> float | None:
            parts = [each["speed_estimate"][key] for each in stages.values()]
            return None if None in parts else sum(parts)

        fits = all(each.fits for each in self.stages.values())
        return {"fits": fits, "hours": total("hours"), "cost": total("cost"), "stages": stages}

    def __str__(self) -> str:
        found, money = self.as_json(), Speed(currency=self.currency).money

        def row(name: str, peak: int, fits: bool, speed: dict[str, Any]) -> tuple[str, ...]:
            time = duration(speed["hours"]) if speed["hours"] else "unknown"
            cost = money(speed["cost"]) if speed["cost"] else ""
            return name, f"{peak / GIB:.1f}", "yes" if fits else "no", time, cost

        rows = [row(name, x["peak"], x["fits"], x["speed_estimate"]) for name, x in found["stages"].items()]
        rows.append(row("all", max(x["peak"] for x in found["stages"].values()), found["fits"], found))
        width = 5 if any(cells[-1] for cells in rows) else 4
        columns = ("stage", "GiB per rank", "fits", "time", "cost")
        parts = [
            f"Stage {name}{': ' + self.settings[name] if name in self.settings else ''}\n\n{each}"
            for name, each in self.stages.items()
        ]
        parts.append(table(columns[:width], [cells[:width] for cells in rows]))
        parts.append(
            "Left out: the evaluation, and the time that pruning waits for its solvers and the disk.\n"
            "To change a key for one stage alone, write compress.STAGE.KEY=VALUE."
        )
        return "\n\n".join(parts)


def plan_stages(stages: Stages, options: PlanOptions) -> StagesPlan:
    """As if none had run. After pruning, the student has the largest of the shapes that are tried."""
    if not stages.names_val_data and not why_not_read(stages.config):
        with suppress(UserError):  # The plan of each stage says why the data cannot be read.
            stages = with_default_val_data(stages)
    if not stages.names_val_data:
        stages = stages.holding_out(_HELD_OUT_OF_UNREAD_DATA)
    plans: dict[str, PruningEstimate | Plan] = {}
    student, settings = stages.first_model, {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in stages.names:
            stage = stages.stage(name, student)
            if name == PRUNE:
                plan = plan_pruning(with_known_shapes(stage.config, Path(scratch)))
                plans[name] = _estimate(stage.config, plan, options)
                plan.write_stand_in(
                    folder := Path(scratch) / "pruned", max(plan.shapes, key=lambda x: x.params)
                )
                student = {"source": str(folder)}
            else:
                plans[name], settings[name] = plan_run(stage.config, options), describe(stage)
                student = without_adapter(student)
    price = options.price or options.total_price
    return StagesPlan(plans, settings, price[1] if price else "")


def check_pruning_fits(config: Config, plan: PruningPlan) -> None:
    """For `tt-ext check`."""
    try:
        estimate = _estimate(config, plan, PlanOptions())
    except UserError as error:
        logger.warning(f"no estimate. {error}")
        return
    if not estimate.fits:
        raise UserError(
            f"{estimate.verdict} Use a larger GPU, or run `tune run tt_ext/prune` with device=cpu first."
        )
    logger.info(estimate.verdict)


def _estimate(config: Config, plan: PruningPlan, options: PlanOptions) -> PruningEstimate:
    hardware = hardware_for(config, options.gpu, options.ranks)
    peak = roofline.Device.of(config, hardware, options.tflops, options.bandwidth).peak
    peak *= _TF32_SHARE if hardware.gpu and config.dtype != "fp32" else 1
    hours = plan.flops / (roofline.MATMUL_SHARE * peak) / 3600 if math.isfinite(peak) else None
    price = options.price_per_gpu(hardware)
    cost = hours * price[0] * hardware.ranks if hours and price else None
    # A gated model's shape is read from a temporary folder.
    description = plan.describe().replace(plan.original.label, config.teacher_model["source"])
    return PruningEstimate(plan, description, dataclasses.replace(hardware, ranks=1), hours, cost)
