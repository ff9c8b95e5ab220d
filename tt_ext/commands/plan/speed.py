"""A rough estimate of a run's speed and length, from its FLOPs and the GPU's peak."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import torch

from tt_ext.commands.plan.hardware import Hardware
from tt_ext.commands.plan.simulation import Footprint
from tt_ext.config.schema import Config
from tt_ext.distributed.world import World
from tt_ext.errors import UserError, first_line
from tt_ext.training.preflight.purposes import PLANNING
from tt_ext.training.setup import build_run
from tt_ext.utils.device import peak_flops
from tt_ext.utils.logging import captured_logs

# An assumption, not a measurement. It also covers attention, which the planner's FLOPs leave out.
_SHARE_OF_PEAK = 0.45
_COUNTING_TOKENS = dataclasses.replace(PLANNING, checks=("models", "vocabulary", "loss", "data"))


@dataclass(frozen=True)
class Speed:
    """Tokens here are those of the packs, supervised or not, on all ranks."""

    tokens_per_second: float | None = None
    tokens: int | None = None  # of the whole run
    hours: float | None = None
    note: str = ""  # what is missing, and how to give it

    def __str__(self) -> str:
        if self.tokens_per_second is None:
            return self.note
        if self.hours is None:
            length = f"{1e9 / self.tokens_per_second / 3600:,.1f} hours for each billion"
        else:
            duration = f"{self.hours:,.1f} hours" if self.hours >= 1 else f"{60 * self.hours:.1f} minutes"
            length = f"{duration} for the run's {self.tokens:,}"
        return (
            f"Estimated speed, assuming {_SHARE_OF_PEAK:.0%} of the GPU's peak: {self.tokens_per_second:,.0f} "
            f"tokens a second, or {length} tokens. {self.note}"
        ).strip()


def estimate_speed(
    config: Config, hardware: Hardware, footprint: Footprint, data_tokens: int | None, tflops: int | None
) -> Speed:
    """`data_tokens` is the size of the data set, and `tflops` one GPU's peak, if the user gives them."""
    peak = 1e12 * tflops if tflops else peak_flops(hardware.gpu)
    if peak is None or (config.dtype == "fp32" and not tflops):
        return Speed(
            note="No estimate of the speed: give this device's peak for the run's dtype with --tflops."
        )
    rate = footprint.tokens * _SHARE_OF_PEAK * peak * hardware.ranks / footprint.operations
    notes = (
        ["Sampling is not included, and can take longer than training."] if config.on_policy.fraction else []
    )
    tokens = config.max_steps and config.max_steps * footprint.tokens
    if config.epochs is not None or tokens is None:
        try:
            each_epoch = data_tokens or _count_tokens(config, hardware)
        except UserError as error:
            notes.append(f"{first_line(error)}. Give the data's size with --tokens.")
            return Speed(rate, note=" ".join(notes))
        if config.max_steps_per_epoch:
            each_epoch = min(each_epoch, config.max_steps_per_epoch * footprint.tokens)
        by_epochs = each_epoch * (config.epochs or 1)
        tokens = min(by_epochs, tokens or by_epochs)
    return Speed(rate, tokens, tokens / rate / 3600, " ".join(notes))


def _count_tokens(config: Config, hardware: Hardware) -> int:
    """Tokenises the data as the run would, into the cache that the run then uses. It downloads no data."""
    blocks = config.dataset_blocks
    if not all(block.get("source") and Path(block["source"]).expanduser().exists() for block in blocks):
        raise UserError("The planner reads only data that is a local file or folder")
    with captured_logs():
        run = build_run(config, World(torch.device("cpu")), _COUNTING_TOKENS, gpu=hardware.gpu)
    return run.data.summary["tokens"]
