"""Runs the stages, evaluates their models, and puts the last one into `output_dir`."""

import dataclasses
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tt_ext.answers.evaluate import evaluate
from tt_ext.answers.metrics import MetricFunction
from tt_ext.answers.validation_metric import validation_metric
from tt_ext.checkpoint import output_dir
from tt_ext.compression.export import GGUF_FILE
from tt_ext.config.schema import Component, Config
from tt_ext.errors import UserError
from tt_ext.report import compression, own_files
from tt_ext.runtime import files
from tt_ext.runtime.console import size_in_words, table
from tt_ext.runtime.device import GpuInfo, free_unused_memory, gpu_info
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World, join_world
from tt_ext.stages import folders, summary
from tt_ext.stages.check import Checked, MemoryChecks, check_stages, describe, metrics_of
from tt_ext.stages.configs import FOLDERS, PRUNE, Stage, Stages
from tt_ext.training.distill import run_distillation
from tt_ext.training.preflight.check import CheckResult
from tt_ext.training.preflight.memory import check_will_fit
from tt_ext.training.prune import PruningPlan, run_pruning

# The advice of a single run, and what it is for a stage.
_ADVICE = {
    "optimizer.lr in another output_dir": "optimizer.lr",
    "Add resume_from_checkpoint=True to go on": "Run the same command to go on",
    "add resume_from_checkpoint=True to start": "run the same command to start",
    "for a run, with resume_from_checkpoint=True": "run the same command",
}


@dataclass(frozen=True)
class CompressResult:
    """Every rank gets the same."""

    output_dir: Path
    model_dir: Path
    gguf_file: Path | None  # with a `qat.scheme` of q4_0 or q8_0
    stage_dirs: dict[str, Path]  # by "prune", "distill" and "qat", for the stages that the config asks for
    verdict: str  # the report's sentences
    warnings: list[str]  # those of the sentences that speak against this model
    models: dict[
        str, dict[str, Any]
    ]  # the report's table, by model: "bytes", "tokens_per_second", "means" and more
    report: Path


def run_stages(
    stages: Stages, functions: Mapping[str, MetricFunction], callbacks: Sequence[Any] = ()
) -> CompressResult:
    config, root = stages.config, stages.folder
    with join_world(config.device, config.hang_timeout_minutes) as world, output_dir.claimed(root, world):

        def on_main(work: Any, *arguments: Any) -> Any:
            with world.watchdog.paused():
                return world.on_main(partial(work, *arguments))

        gpu = min(world.gather(gpu_info(world.device)), key=lambda gpu: gpu.memory if gpu else 0)
        checked: Checked = on_main(_check, stages, functions, gpu, world.size, world.ranks_per_node())
        student, done = checked.stages.first_model, dict[str, Stage]()
        for number, name in enumerate(stages.names, 1):
            logger.info(f"\nStage {number} of {len(stages.names)}: {name}")
            with _errors_of(name):
                stage, record = on_main(_begin, checked, name, student, world.size)
                if not record.is_finished:
                    _run(stage, world, functions, callbacks)
                    on_main(dataclasses.replace(record, is_finished=True).write, stage.folder)
            student, done[name] = {"source": str(stage.model_in(stage.folder))}, stage

        evaluation = None
        if stage.config.val_data is not None:
            logger.info("\nEvaluating the stages' models")
            with _errors_of(None, stage.model_in(stage.folder)):
                metrics = metrics_of(stage.config, functions)
                evaluation = evaluate(
                    stage.config, metrics, summary.earlier_models(done), prints=False
                ).record
        return on_main(_conclude, root, done, evaluation)


def _check(
    stages: Stages, functions: Mapping[str, MetricFunction], gpu: GpuInfo | None, ranks: int, per_node: int
) -> Checked:
    def training_fits(config: Config) -> None:
        if gpu is not None:
            check_will_fit(config, gpu, ranks, per_node)

    def pruning_fits(_config: Config, plan: PruningPlan) -> None:
        if gpu is not None and plan.memory_bytes > gpu.memory:
            logger.warning(f"it may run out of memory: it needs about {size_in_words(plan.memory_bytes)}.")

    for note in stages.notes:
        logger.info(note)
    logger.info(f"Checking every stage before the first begins: {', '.join(stages.names)}.")
    results: list[CheckResult] = []
    memory = MemoryChecks(training_fits, pruning_fits)
    checked = check_stages(
        stages, results.append, memory, ranks=ranks, functions=functions, runs_models=False
    )
    failures: dict[str, str | None] = {}
    for result in (each for each in results if each.error):
        failures.setdefault(str(result.error), result.stage)  # Stages that read the same data fail alike.
    if failures:
        lines = [f"The stage {name} cannot run. {text}" if name else text for text, name in failures.items()]
        raise UserError("\n".join([*lines, "No stage has been started."]))
    for result in results:  # Each stage repeats its other warnings.
        if result.status == "warning" and result.name in ("held out", "memory", "disk"):
            about = f"in the stage {result.stage}, " if result.stage else ""
            logger.warning(about + result.detail.removeprefix("Warning: "))
    compression.update(stages.folder, revisions=checked.revisions)
    return checked


def _begin(checked: Checked, name: str, student: Component, ranks: int) -> tuple[Stage, folders.StageRecord]:
    """Readies the stage's folder. The record says whether it is finished."""
    stages = checked.stages
    stage = checked.pinned(stages.stage(name, student))
    wanted = folders.StageRecord.of(stage, checked.rows, ranks)
    decision = folders.decide(stage, wanted)
    if decision.why:
        logger.warning(f"the stage {name} starts anew, and its earlier work is kept: {decision.why}.")
    elif decision.action != "start":
        logger.info(decision.describe())

    is_as_before = decision.action == "keep" and decision.folder == stage.folder
    later = list(FOLDERS)[list(FOLDERS).index(name) + 1 :]
    if not is_as_before or compression.read(stages.folder).get("stages") not in (None, list(stages.names)):
        _withdraw_results(stages.folder)
    for other in (x for x in FOLDERS if x not in stages.names or (x in later and not is_as_before)):
        folders.set_aside(stages.folder / FOLDERS[other])
    folders.prepare(stage, decision)

    record = wanted
    if (earlier := decision.record) is not None:
        changes = folders.changed_values(stage, decision.changed)
        stage = checked.pinned(stages.stage(name, student, earlier.defaults, changes))
        settings = earlier.settings | {key: wanted.settings.get(key) for key in decision.changed}
        record = dataclasses.replace(
            earlier, settings=settings, given=wanted.given, is_finished=decision.action == "keep"
        )
        if earlier.is_finished and decision.changed:  # Training on replaces the exports.
            output_dir.rename_stale_exports(stage.folder, (), None)
    if name != PRUNE and not record.is_finished:
        record.write(stage.folder)
        logger.info(describe(stage))
    return stage, record


def _run(
    stage: Stage, world: World, functions: Mapping[str, MetricFunction], callbacks: Sequence[Any]
) -> None:
    with world.watchdog.paused():  # The stage has a watchdog of its own.
        if stage.name == PRUNE:
            run_pruning(stage.config)
        else:
            run_distillation(stage.config, validation_metric(stage.config, functions), callbacks)
    free_unused_memory()


@contextmanager
def _errors_of(stage: str | None, model: Path | None = None) -> Iterator[None]:
    """Adds what is kept, and how to go on. The error keeps its type, which decides the exit status."""
    try:
        yield
    except UserError as error:
        text = str(error)
        for of_a_run, of_stages in _ADVICE.items():
            text = text.replace(of_a_run, of_stages)
        advice = (
            f"Every stage is finished, and the last one's model is in {model}. The same command evaluates it."
        )
        if stage is not None:
            advice = f"That was the stage {stage}. Finished stages are kept, and the same command goes on."
        if stage not in (None, PRUNE) and error.exit_status == 1:
            advice += f" To change a key for this stage alone, write compress.{stage}.KEY=VALUE."
        error.args = (f"{text}\n{advice}",)
        raise


def _withdraw_results(root: Path) -> None:
    """The model and the report of other settings must not pass for this run's."""
    output_dir.rename_stale_exports(root, (), None)
    if own_files.is_ours(report := root / "report.html"):
        output_dir.rename_as_of(report, None)
    compression.clear(root)


def _conclude(root: Path, done: dict[str, Stage], evaluation: dict[str, Any] | None) -> CompressResult:
    last, found = done[list(done)[-1]], summary.summarize(done, evaluation)
    if found["refusal"]:
        output_dir.rename_stale_exports(root, (), None)
    else:
        _publish(last.folder, root)
    record = compression.update(root, stages=list(done), **found)
    report = compression.write_report(root)
    logger.info(f"\n{table(*compression.table_of(record))}\n")
    logger.info("\n".join([*record["notes"], "", *record["comparisons"], "", *record["sentences"], ""]))
    logger.info(f"The report is in {report}")
    if found["refusal"]:
        raise UserError(found["refusal"])
    exported = [path for path in (root / "final", root / GGUF_FILE) if path.exists()]
    logger.info(f"The model is in {' and '.join(map(str, exported))}")
    for sentence in record["warnings"]:
        logger.warning(sentence)
    return CompressResult(
        root,
        exported[0],
        exported[1] if len(exported) > 1 else None,
        {name: stage.folder for name, stage in done.items()},
        " ".join([*record["warnings"], *record["sentences"], *record["comparisons"]]),
        record["warnings"],
        record["models"],
        report,
    )


def _publish(source: Path, root: Path) -> None:
    """By hard links, which take no space, and which tar and rsync copy as files."""
    hint = f"The model is whole in {source}. Free some space, and run the same command again."
    with files.atomic_folder(root / "final", hint) as draft:
        ignored = shutil.ignore_patterns(files.MANIFEST)
        shutil.copytree(source / "final", draft, ignore=ignored, copy_function=_link, dirs_exist_ok=True)
    if (source / GGUF_FILE).is_file():
        with files.atomic_file(root / GGUF_FILE, hint) as file:
            _link(source / GGUF_FILE, file)


def _link(source: str | Path, target: str | Path) -> None:
    """Small files are copied, so that an edit of one does not change the stage's own."""
    try:
        if Path(source).suffix in (".safetensors", ".gguf"):
            os.link(Path(source).resolve(), target)
            return
    except OSError:
        pass  # Another disk, or a file system with no hard links.
    shutil.copyfile(source, target)
