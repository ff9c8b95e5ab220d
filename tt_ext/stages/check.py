"""Checks every stage before the first begins. A student that does not exist yet is stood in for by its shape."""

import dataclasses
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tt_ext.answers.evaluate import check_settings
from tt_ext.answers.metrics import MetricFunction
from tt_ext.checkpoint.output_dir import EXPORTS, holds_something
from tt_ext.config.blocks import NO_QAT, data_config
from tt_ext.config.schema import DEFAULT_COMPONENTS, Component, Config
from tt_ext.config.sources import with_pinned_revisions
from tt_ext.data.prepare import Data, prepare_data
from tt_ext.errors import UserError
from tt_ext.models.interface import CausalLM
from tt_ext.report import compression
from tt_ext.runtime import files, hub
from tt_ext.runtime.logging import captured_logs, logger
from tt_ext.runtime.world import World
from tt_ext.stages import folders
from tt_ext.stages.configs import FOLDERS, PRUNE, Stage, Stages, without_adapter
from tt_ext.stages.summary import MODEL_NAMES
from tt_ext.training import setup
from tt_ext.training.best_metric import check_best_metric
from tt_ext.training.preflight import disk
from tt_ext.training.preflight.check import CheckResult, Checks, check_device, check_training
from tt_ext.training.preflight.tokens import checked_tokenizer
from tt_ext.training.prune import PruningPlan, check_output, plan_pruning

_CPU = World(torch.device("cpu"))
# With no `val_data`. Every model answers each held-out prompt, so their number is limited.
_HELD_OUT_SHARE, _HELD_OUT_ROWS = 0.1, 256

Rows = dict[str, str | None]


@dataclass(frozen=True)
class MemoryChecks:
    training: Callable[[Config], None]
    pruning: Callable[[Config, PruningPlan], None]


@dataclass
class Checked:
    """What the run needs of the checks."""

    stages: Stages  # with the default `val_data`
    revisions: dict[str, str] = field(default_factory=dict)  # as `with_pinned_revisions` records them
    rows: Rows = field(default_factory=dict)

    def pinned(self, stage: Stage) -> Stage:
        """All stages, and a run that goes on, read the same commit of a hub model."""
        config, found = with_pinned_revisions(stage.config, self.revisions)
        self.revisions |= found
        return dataclasses.replace(stage, config=config)


def check_stages(
    stages: Stages,
    report: Callable[[CheckResult], None],
    memory: MemoryChecks,
    *,
    ranks: int | None = None,
    functions: Mapping[str, MetricFunction] | None = None,
    runs_models: bool = True,
) -> Checked:
    """It writes nothing to `output_dir`. `runs_models` is as for `check_training`."""
    check, config = Checks(report), stages.config
    world = World(check("device", lambda: check_device(config)) or _CPU.device)
    found = Checked(stages, check("folder", lambda: _recorded_revisions(stages.folder)) or {})
    check("models", lambda: _check_models_stay(stages))
    check("held out", lambda: _hold_out(found))
    check("evaluate", lambda: _check_evaluation(found.stages.config, functions or {}))
    if not check.passed:
        return found
    with tempfile.TemporaryDirectory() as scratch:
        walk = _Walk(found, found.stages.first_model, Path(scratch), ranks)
        for name in stages.names:
            own = Checks(report, name)
            if name == PRUNE:
                walk.pruning(own, memory)
            else:
                walk.training(own, name, world, memory, runs_models)
            if walk.is_blocked:
                return found
        check("disk", walk.check_disk)
    return found


@dataclass
class _Walk:
    """From one stage to the next."""

    found: Checked
    student: Component  # that the next stage starts from
    scratch: Path
    ranks: int | None
    has_weights: bool = (
        True  # False once an earlier stage has yet to run, and `student` stands in for its model
    )
    is_blocked: bool = False  # Not even the student's shape is known.
    least_bytes: int = 0
    most_bytes: int = 0
    models: dict[str, CausalLM] = field(default_factory=dict)  # by name, for their downloads

    def pruning(self, check: Checks, memory: MemoryChecks) -> None:
        stage = self.found.pinned(self.found.stages.stage(PRUNE, self.student))
        plan = check("shapes", lambda: _plan(stage.config))
        check("data", lambda: self._check_rows(_read_data(stage.config)))
        self.is_blocked = not check.passed
        if self.is_blocked or self._is_finished(check, stage):
            return
        # A folder of the run's own is renamed if it does not fit. Any other must be free, or hold this pruning.
        if not (folders.is_in_output_dir(stage) and (stage.folder / folders.RECORD_FILE).is_file()):
            check("output", lambda: check_output(stage.config))
        check("memory", lambda: memory.pruning(stage.config, plan))
        largest = max(plan.shapes, key=lambda shape: shape.params)
        self.least_bytes = 2 * largest.params
        self.most_bytes = self.least_bytes + plan.scratch_bytes
        plan.write_stand_in(folder := self.scratch / "pruned", largest)
        self.student, self.has_weights = {"source": str(folder)}, False

    def training(
        self, check: Checks, name: str, world: World, memory: MemoryChecks, runs_models: bool
    ) -> None:
        if (stage := check("config", lambda: self._stage(name))) is None:
            return
        config, models, data = check_training(
            check,
            stage.config,
            world,
            has_weights=self.has_weights,
            checks_disk=False,
            runs_models=runs_models,
        )
        if data is not None:
            check("held out", lambda: self._check_rows(data))
        if models is None:
            self.is_blocked = True
        elif not (check.passed and self._is_finished(check, stage)):
            check("memory", lambda: memory.training(config))
            exports, checkpoint = disk.bytes_written(models.student)
            kept = config.keep_last_n_checkpoints or 1
            has_begun = self.has_weights and any(stage.folder.glob("checkpoints/step_*"))
            self.least_bytes += exports + checkpoint * (not has_begun)
            # A new checkpoint is written in full before an old one is deleted, and the best one stays.
            self.most_bytes += exports + checkpoint * (kept + 1 + (config.val_data is not None))
            self.models |= {model.weights.label: model for model in models.models.values()}
            self.student, self.has_weights = without_adapter(self.student), False

    def check_disk(self) -> None:
        disk.check_space(self.found.stages.folder, self.least_bytes, self.most_bytes)
        disk.check_downloads(self.models.values())

    def _stage(self, name: str) -> Stage:
        stage = self.found.pinned(self.found.stages.stage(name, self.student))
        check_best_metric(stage.config)
        folders.check_is_ours(stage)
        logger.info(describe(stage))
        return stage

    def _is_finished(self, check: Checks, stage: Stage) -> bool:
        def decide() -> folders.Decision:
            decision = folders.Decision("start")
            if self.has_weights and any(
                stage.folder.parent.glob(f"{stage.folder.name}*/{folders.RECORD_FILE}")
            ):
                decision = folders.decide(stage, folders.StageRecord.of(stage, self.found.rows, self.ranks))
            logger.info(decision.describe())
            return decision

        decision = check("folder", decide)
        if is_finished := decision is not None and decision.action == "keep":
            self.student = {"source": str(stage.model_in(decision.folder))}
        return is_finished

    def _end_tokens(self) -> object:
        """Of the first model. Each stage hands them on, so the stages are out of date once they are corrected."""
        model = self.found.stages.first_model
        file = hub.model_folder(model["source"], revision=model.get("revision")) / "generation_config.json"
        return files.read_json(file).get("eos_token_id") if file.is_file() else None

    def _check_rows(self, data: Data) -> None:
        rows = {"all": data.identity.rows, "held_out": data.identity.held_out_rows}
        if self.found.rows and not rows.items() <= self.found.rows.items():
            raise UserError(
                "This stage would hold out other rows than the one before, and so be scored on rows that were "
                "trained on. Give all stages the same tokenizer keys, or give val_data a file."
            )
        if not self.found.rows:
            self.found.rows = rows | {"tokenizers": f"{data.identity.tokenizers} {self._end_tokens()}"}
        logger.info(f"{len(data.held_out or ()):,} documents are held out, the same in every stage.")


def describe(stage: Stage) -> str:
    """The settings in which a training stage most often differs from the config."""
    config = stage.config
    values = {
        "model.lora_rank": config.model.get("lora_rank"),
        "kd_ratio": config.kd_ratio,
        "optimizer.lr": config.optimizer.get("lr"),
        "max_steps": config.max_steps,
        "epochs": config.epochs,
    }
    if config.qat.scheme:
        values |= {"qat.scheme": config.qat.scheme, "qat.calibration_tokens": config.qat.calibration_tokens}
    return " ".join(f"{key}={'null' if x is None else x}" for key, x in values.items())


def with_default_val_data(stages: Stages) -> Stages:
    if stages.names_val_data:
        return stages
    rows = _read_data(stages.stage(stages.names[0], stages.first_model).config).summary["rows"]
    return stages.holding_out(float(f"{min(_HELD_OUT_SHARE, _HELD_OUT_ROWS / rows):.2g}"))


def _hold_out(found: Checked) -> None:
    found.stages = with_default_val_data(found.stages)
    if (val_data := found.stages.config.val_data) is None:
        logger.warning("val_data is null, so nothing will tell whether the model is any good.")
    elif isinstance(val_data, float):
        logger.info(f"{100 * val_data:.3g}% of the rows.")
    else:
        logger.info("The rows of val_data.")


def _recorded_revisions(folder: Path) -> dict[str, str]:
    """Refuses a folder in which a result of the run would replace something else."""
    if (folder / compression.RECORD_FILE).exists():
        logger.info(f"{folder} holds an earlier launch of this recipe.")
        return dict(compression.read(folder)["revisions"])
    if names := [x for x in ("run.json", "report.html", *EXPORTS) if holds_something(folder / x)]:
        raise UserError(
            f"{folder} holds {', '.join(names)}, which this recipe did not write. Choose another output_dir."
        )
    logger.info(f"{folder} is free.")
    return {}


def _check_models_stay(stages: Stages) -> None:
    """The run renames its earlier results, so it cannot also read them."""
    config, root = stages.config, stages.folder.resolve()
    sources = {f"{key}.source": block.get("source") for key, block in config.pretrained_blocks.items()}
    sources |= {f"evaluate.models.{name}": source for name, source in config.evaluate.models.items()}
    for key, source in sources.items():
        path = Path(str(source)).expanduser().resolve()
        if path.exists() and any(path.is_relative_to(root / name) for name in (*FOLDERS.values(), *EXPORTS)):
            raise UserError(
                f"{key} is {source}, a result of an earlier run in {stages.folder}, which this run would replace. "
                "Choose another output_dir."
            )
    logger.info("None is a result that the run would replace.")


def _check_evaluation(config: Config, functions: Mapping[str, MetricFunction]) -> None:
    settings = config.evaluate
    if taken := sorted(settings.models.keys() & MODEL_NAMES.keys()):
        raise UserError(
            f"The report calls one of the run's own models {taken[0]}. Rename evaluate.models.{taken[0]}."
        )
    if settings.checkpoint is not None:
        raise UserError(
            "The report is of the models that the stages export, so evaluate.checkpoint must be null. To choose "
            "the step that they export, set metric_for_best_model."
        )
    check_settings(config, metrics_of(config, functions))
    logger.info("The metrics and the other models are known.")


def metrics_of(config: Config, functions: Mapping[str, MetricFunction]) -> Sequence[str | MetricFunction]:
    return [functions.get(name, name) for name in config.evaluate.metrics]


def _plan(config: Config) -> PruningPlan:
    plan = plan_pruning(config)
    logger.info(plan.describe())
    return plan


def _read_data(config: Config) -> Data:
    """For its rows alone, so nothing that only training refuses is refused."""
    block = DEFAULT_COMPONENTS["model"] | {
        key: x for key, x in config.model.items() if key in ("source", "revision", "base_revision")
    }
    config = dataclasses.replace(config, model=block, qat=NO_QAT, fp8_matmul=None, dtype=None)
    config = dataclasses.replace(config, teacher_model=_unquantized(config.teacher_model))
    with captured_logs(), tempfile.TemporaryDirectory() as scratch:
        models = setup.build_models(config, _CPU)
        tokenizer = checked_tokenizer(config.tokenizer, models)
        models.teachers.connect(_CPU)
        renderers, folder = models.teachers.renderers(tokenizer), Path(scratch) / "tokens"
        return prepare_data(data_config(config), tokenizer, renderers, folder, _CPU, for_training=False)


def _unquantized(block: Component) -> Component:
    """Some schemes need a GPU."""
    return {key: x for key, x in block.items() if key != "quantize"}
