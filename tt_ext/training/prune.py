"""What `tune run tt_ext/prune` does."""

import dataclasses
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from tt_ext.checkpoint import output_dir
from tt_ext.compression.pruning import candidates, output
from tt_ext.compression.pruning.candidates import in_words
from tt_ext.compression.pruning.layerwise import Workspace
from tt_ext.compression.pruning.plan import Candidate, PruningPlan, num_held_out
from tt_ext.compression.pruning.pruned_model import Teacher
from tt_ext.compression.pruning.search import Outcome, prune_to_best_shape
from tt_ext.compression.pruning.shape import Original
from tt_ext.config import blocks
from tt_ext.config.loading import load_config
from tt_ext.config.schema import DEFAULT_COMPONENTS, SHAPE_KEYS, Config, PruneConfig
from tt_ext.data.corpus import permutation
from tt_ext.data.prepare import prepare_data
from tt_ext.data.samples import Document
from tt_ext.errors import UserError
from tt_ext.models.adapters import AdaptedWeights, open_weights
from tt_ext.models.identity import ModelIdentity, identify
from tt_ext.runtime import files
from tt_ext.runtime.console import table
from tt_ext.runtime.execution_mode import without_tf32
from tt_ext.runtime.hub import is_gguf
from tt_ext.runtime.logging import captured_logs, logger
from tt_ext.runtime.world import World, join_world
from tt_ext.training import setup
from tt_ext.training.preflight.tokens import checked_tokenizer


@dataclasses.dataclass(frozen=True)
class PruneResult:
    model_dir: Path
    params: int
    teacher_params: int
    shape: dict[str, int]  # by the keys of config.json
    kl: float  # from the teacher, in nats a token, on the documents that were held out of the calibration
    candidates: list[
        dict[str, Any]
    ]  # the `shape`, `params` and `kl` of each that was tried, if there were several


def load_prune_config(
    source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] | Mapping[str, Any] = ()
) -> Config:
    return load_config(source, overrides, defaults={"student": "${teacher}", "output_dir": "outputs"})


def plan_pruning(config: Config) -> PruningPlan:
    """It reads only the teacher's config, and refuses what cannot be pruned or reached."""
    settings, block = effective_settings(config), config.teacher_model
    if block["_component_"] != DEFAULT_COMPONENTS["teacher_model"]["_component_"] or not block.get("source"):
        raise UserError("Name the model to prune by its folder or hub id: teacher=DIR_OR_HUB_ID")
    if is_gguf(block["source"]):
        raise UserError(
            f"{block['source']} is a GGUF file, which cannot be pruned. Use the model that it was made of."
        )
    weights = open_weights(block["source"], block.get("revision"), block.get("base_revision"))
    if isinstance(weights, AdaptedWeights):
        raise UserError(
            f"{weights.name} is a PEFT adapter, which cannot be pruned. Use the merged model: the final/ of its "
            "run, or what PEFT's merge_and_unload() gives."
        )
    original = Original(weights)
    shapes = candidates.shapes_to_try(original, settings, config.qat)
    return PruningPlan(
        weights,
        original,
        settings,
        [Candidate(x, candidates.planned_params(original, x, settings)) for x in shapes],
    )


def run_pruning(config: Config) -> PruneResult:
    folder = _folder(config)
    plan_pruning(config)  # Most mistakes show here, before anything is written.
    with join_world(config.device, config.hang_timeout_minutes) as world:
        world.on_main(lambda: output.read_record(folder))
        config, _ = setup.pin_revisions(_with_teacher_as_student(config), world, use_cache=False)
        plan = plan_pruning(config)
        logger.info(plan.describe())
        with _work_folder(folder, world) as work:
            documents = _documents(config, plan, world, work)
            identity = identify(blocks.model_config(config), world, plan.weights)
            record = world.on_main(lambda: _prune(plan, documents, identity, folder, Workspace(work, world)))
    logger.info(
        f"The pruned model is in {folder}. It needs distillation to recover: use it as student={folder}"
    )
    return PruneResult(
        folder, *(record[key] for key in ("params", "teacher_params", "shape", "kl", "candidates"))
    )


def check_output(config: Config) -> None:
    """Refuses the folder if `run_pruning` would. It writes nothing there, and downloads no weight."""
    if output.read_record(folder := _folder(config)) is None:
        return
    config, world = _with_teacher_as_student(config), World(torch.device("cpu"))
    plan = plan_pruning(config)
    with captured_logs(), tempfile.TemporaryDirectory() as scratch:
        inputs = output.inputs_of(plan, _documents(config, plan, world, Path(scratch)))
    output.same_pruning(folder, plan, inputs, identify(blocks.model_config(config), world))


def _folder(config: Config) -> Path:
    return Path(config.prune.output or Path(config.output_dir) / "pruned").expanduser()


@contextmanager
def _work_folder(folder: Path, world: World) -> Iterator[Path]:
    """The output appears only when it is whole, so the claim and the scratch files are beside it."""
    work = folder.resolve().with_name(f".{folder.resolve().name}.pruning")
    with output_dir.claimed(work, world):
        try:
            yield work
        finally:
            if world.is_main and files.is_claimed_here(work):
                files.remove(work)


def effective_settings(config: Config) -> PruneConfig:
    """An override of the size replaces the config's shape, and the reverse."""
    settings, overridden = config.prune, config.origin_of_values().override_keys
    has_size = "prune.params" in overridden and settings.params is not None
    keys = (*SHAPE_KEYS, "drop_layers")
    given = {key for key in keys if f"prune.{key}" in overridden and getattr(settings, key) is not None}
    unset: dict[str, Any] = dict.fromkeys(keys if has_size else ["params"]) if has_size != bool(given) else {}
    if len(depth := {"num_hidden_layers", "drop_layers"} - given) == 1:
        unset |= dict.fromkeys(depth)
    settings = dataclasses.replace(settings, **unset)
    if not settings.is_asked_for:
        raise UserError(
            "Say how small the model should be: a size such as prune.params=3B or prune.params=80%, or a shape such "
            "as prune.num_hidden_layers=24."
        )
    return settings


def _with_teacher_as_student(config: Config) -> Config:
    """The pruned model has the teacher's tokenizer, whatever student the config names."""
    teacher = {key: config.teacher_model.get(key) for key in ("source", "revision")}
    is_students = config.tokenizer.get("source") == config.model.get("source")
    return dataclasses.replace(
        config,
        model=DEFAULT_COMPONENTS["model"] | teacher,
        checkpointer=None,
        tokenizer=config.tokenizer | teacher if is_students else config.tokenizer,
        teacher_model=config.teacher_model | {"quantize": None},
        teacher_url=None,
        teacher_alignment=None,
        fp8_matmul=None,
    )


def _documents(config: Config, plan: PruningPlan, world: World, scratch: Path) -> list[Document]:
    """Different ones, from all over the training data, and none that `val_data` holds out."""
    with captured_logs():  # They would compare the teacher with itself.
        models = setup.build_models(config, world, use_cache=False, use_qat=False)
        tokenizer = checked_tokenizer(config.tokenizer, models)
    renderers = models.teachers.renderers(tokenizer)
    data = prepare_data(blocks.data_config(config), tokenizer, renderers, scratch / "tokens", world)
    corpus = data.train.corpus
    length = min(plan.settings.max_length, models.student.spec.max_positions)
    found: dict[bytes, Document] = {}
    for number in permutation(len(corpus), config.seed or 0):
        if len((document := _excerpt(corpus[number], length)).tokens) > 1:
            found.setdefault(document.tokens.tobytes(), document)
        if len(found) == plan.settings.samples:
            break
    if len(found) < 2:
        raise UserError(
            f"Pruning needs at least two documents that differ in the {length:,} tokens that it reads, since it holds "
            "one out. Add rows to the data, or raise prune.max_length."
        )
    return list(found.values())


def _excerpt(document: Document, length: int) -> Document:
    """Its start, unless that is all prompt: then its first token, and the tokens around its first answer's start."""
    first = int(document.supervised.argmax())
    if first < length:
        return document.window(0, length)
    start = first - length // 2
    return document.window(start, start + length - 1, head=document.tokens[:1])


def _prune(
    plan: PruningPlan, documents: list[Document], teacher: ModelIdentity, folder: Path, workspace: Workspace
) -> dict[str, Any]:
    inputs = output.inputs_of(plan, documents)
    if (earlier := output.same_pruning(folder, plan, inputs, teacher)) is not None:
        logger.info(f"{folder} holds this pruning already.")
        return earlier
    count = num_held_out(len(documents))
    held_out, fitted = documents[:count], documents[count:]
    tokens = sum(len(document.tokens) for document in fitted)
    logger.info(f"Calibrating on {len(fitted):,} documents of {tokens:,} tokens, with {count} more held out.")
    with files.writing(folder, output.HINT), ExitStack() as stack:
        stack.enter_context(without_tf32())  # It also restores the caller's setting.
        if workspace.device.type == "cuda":  # The probe and the solvers turn it off again.
            torch.set_float32_matmul_precision("high")
        model, shapes = Teacher(plan.original, plan.weights, workspace.device), [x.shape for x in plan.shapes]
        outcome = prune_to_best_shape(model, shapes, fitted, held_out, plan.settings, workspace, stack)
        _log(plan, outcome)
        return output.write(folder, plan, outcome, inputs, teacher)


def _log(plan: PruningPlan, outcome: Outcome) -> None:
    original, chosen = plan.original, outcome.model.shape
    if outcome.trials:
        rows = [
            [
                *map(str, shape.as_dict().values()),
                in_words(candidates.planned_params(original, shape, plan.settings)),
                f"{kl:.3f}",
                "chosen" * (shape == chosen),
            ]
            for shape, kl in sorted(outcome.trials, key=lambda trial: trial.kl)
        ]
        columns = [*chosen.as_dict(), "parameters", "KL", ""]
        logger.info(f"Each shape, fitted on a part of the documents:\n{table(columns, rows)}")
    refit = f", and {outcome.kl_without_refit:.3f} before the refit" if outcome.model.refitted else ""
    logger.info(f"Pruned: {chosen.changes_from(original.shape)}. The held-out KL is {outcome.kl:.3f}{refit}.")
    if candidates.is_past_advice(original, chosen):
        logger.info(
            "This removes over 40% of a width or 20% of the layers, so recovery needs many tokens. Pruning less, "
            "distilling and pruning again often does better."
        )
    if obstacle := candidates.serving_obstacle(original, chosen):
        logger.warning(f"transformers opens this shape, but {obstacle}.")
