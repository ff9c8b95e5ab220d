"""Builds a run's `Rollouts`, which sample for on-policy steps and for validation on prompts."""

from pathlib import Path

from tt_ext.generation.interface import SamplingParams, stop_ids_of
from tt_ext.generation.rollouts import CollapseMonitor, Rollouts
from tt_ext.report.metrics import MetricsFile
from tt_ext.training.setup import Run


def build_rollouts(run: Run, output_dir: Path, step: int) -> Rollouts:
    """`step` is the one that the run resumes from, or 0. Later samples are compared with those up to it."""
    config, world = run.config, run.world
    has_earlier_samples = world.is_main and step > 0 and config.on_policy.fraction > 0
    lines = MetricsFile(output_dir).read() if has_earlier_samples else []
    max_length = run.tokenizer.max_seq_len or min(model.spec.max_positions for model in run.models.values())
    return Rollouts(
        config,
        run.student,
        max_length,
        run.data.train.capacity,
        world,
        run.seed,
        run.teacher,
        SamplingParams(config.on_policy.temperature, 1.0, stop_ids_of(run.tokenizer), run.vocab.shared_ids()),
        CollapseMonitor(line for line in lines if line["step"] <= step),
    )
