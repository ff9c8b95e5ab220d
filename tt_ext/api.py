"""Each step of the workflow as a function, for a script or a notebook. docs/python.md has examples.

Each takes a `config`, which is a YAML file, the name of a shipped config or a dict, and `overrides`, which are
`key=value` strings or a dict such as `{"optimizer.lr": 1e-4}`. In a dict, data may be a list of rows or a
`datasets.Dataset`, and a metric may be a function. A user's mistake raises `UserError`.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tt_ext.answers import evaluate as _evaluate
from tt_ext.answers import generate as _generate
from tt_ext.answers.evaluate import EvaluateResult
from tt_ext.answers.metrics import MetricFunction
from tt_ext.answers.summary import GenerateResult
from tt_ext.answers.validation_metric import validation_metric
from tt_ext.config.loading import as_override_list, load_config, take_functions
from tt_ext.config.schema import Config
from tt_ext.data.io.in_memory import with_rows_stored
from tt_ext.errors import UserError
from tt_ext.report.compression import last_stage
from tt_ext.runtime.hosting import hosted
from tt_ext.stages.configs import Stages, asks_for_stages, check_has_no_stages
from tt_ext.stages.folders import config_of_last_stage
from tt_ext.stages.run import CompressResult, run_stages
from tt_ext.training import cache_teacher as _cache_teacher
from tt_ext.training import export as _export
from tt_ext.training.cache_teacher import CacheResult
from tt_ext.training.callbacks import Callback, StopTraining, check_callbacks
from tt_ext.training.distill import DistillResult, run_distillation
from tt_ext.training.export import ExportResult
from tt_ext.training.prune import PruneResult, load_prune_config, run_pruning

__all__ = [
    "CacheResult",
    "Callback",
    "CompressResult",
    "DistillResult",
    "EvaluateResult",
    "ExportResult",
    "GenerateResult",
    "PruneResult",
    "StopTraining",
    "UserError",
    "cache_teacher",
    "compress",
    "distill",
    "evaluate",
    "export",
    "generate",
    "prune",
]

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]


def compress(
    config: ConfigSource, overrides: Overrides = (), *, callbacks: Sequence[Any] = ()
) -> CompressResult:
    """Prunes, distils, quantizes and evaluates, as `tune run tt_ext/compress` does.

    Args:
        callbacks: as for `distill`. Each training stage calls them, and `StopTraining` ends only that stage.
    """
    check_callbacks(callbacks)
    config, overrides, functions = _storable(config, overrides)
    stages = Stages.load(config, overrides)
    return hosted(lambda: run_stages(stages, functions, callbacks))


def distill(
    config: ConfigSource, overrides: Overrides = (), *, callbacks: Sequence[Any] = ()
) -> DistillResult:
    """Trains the student and exports it, as `tune run tt_ext/kd_distributed` does.

    Args:
        callbacks: objects with the methods of `Callback`. One that raises `StopTraining` ends the run normally.
    """
    check_callbacks(callbacks)
    settings, functions = _load(config, overrides)
    check_has_no_stages(settings)
    return hosted(lambda: run_distillation(settings, validation_metric(settings, functions), callbacks))


def generate(config: ConfigSource, overrides: Overrides = ()) -> GenerateResult:
    """Has the teacher answer the prompts, into `generate.output`, as `tune run tt_ext/generate` does."""
    settings = _load_for_teacher(config, overrides)
    return hosted(lambda: _generate.generate(settings))


def cache_teacher(config: ConfigSource, overrides: Overrides = ()) -> CacheResult:
    """Stores the teacher's outputs in `teacher_cache`, as `tune run tt_ext/cache_teacher` does."""
    settings = _load_for_teacher(config, overrides)
    return hosted(lambda: _cache_teacher.cache_teacher(settings))


def prune(config: ConfigSource, overrides: Overrides = ()) -> PruneResult:
    """Cuts a smaller model out of `teacher`, into `prune.output`, as `tune run tt_ext/prune` does."""
    settings = load_prune_config(
        *(take_functions(with_rows_stored(each), {}) for each in (config, overrides))
    )
    return hosted(lambda: run_pruning(settings))


def evaluate(config: ConfigSource, overrides: Overrides = ()) -> EvaluateResult:
    """Scores the run in `output_dir` on its held-out rows, as `tune run tt_ext/evaluate` does."""
    settings, functions = _load(config, overrides, of_run=True)
    metrics = [functions.get(name, name) for name in settings.evaluate.metrics]
    return hosted(lambda: _evaluate.evaluate(settings, metrics))


def export(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    to: str | os.PathLike[str],
    step: int | str | None = None,
) -> ExportResult:
    """Writes a checkpoint as a model, as `tt-ext export` does. It runs on the CPU. With several ranks, call it on one.

    Args:
        config: the run's config, or simply its `output_dir`.
        to: where to write. Nothing may be there yet.
        step: `"best"`, `"last"` or a number. By default it is the step that the run exported, or else its newest.
    """
    if not isinstance(config, Mapping) and Path(config).expanduser().is_dir():
        folder, changes = last_stage(Path(config).expanduser()), as_override_list(overrides)
    else:
        settings, _ = _load(config, overrides, of_run=True)
        folder, changes = Path(settings.output_dir), _export.changed_settings(settings)
    number = None if step is None else str(step)
    return hosted(lambda: _export.export(folder.expanduser(), number, Path(to).expanduser(), changes))


def _load(
    config: ConfigSource, overrides: Overrides, of_run: bool = False
) -> tuple[Config, dict[str, MetricFunction]]:
    """Of a run of stages, `of_run` gives the config of the last one."""
    config, overrides, functions = _storable(config, overrides)
    of_stage = config_of_last_stage(config, overrides) if of_run else None
    return of_stage or load_config(config, overrides, of_run), functions


def _load_for_teacher(config: ConfigSource, overrides: Overrides) -> Config:
    config, overrides, _ = _storable(config, overrides)
    if asks_for_stages(config, as_override_list(overrides)):
        return Stages.load(config, overrides).config_for_teacher
    return load_config(config, overrides)


def _storable(
    config: ConfigSource, overrides: Overrides
) -> tuple[ConfigSource, Overrides, dict[str, MetricFunction]]:
    """With names in place of rows and functions, and the user's functions by those names."""
    functions: dict[str, MetricFunction] = {}
    config, overrides = (take_functions(with_rows_stored(each), functions) for each in (config, overrides))
    return config, overrides, functions
