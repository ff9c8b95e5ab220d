"""Loads the teacher and the student before and after training, scores them, and writes evaluation.json."""

import dataclasses
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tt_ext.checkpoint.folder import Checkpoints
from tt_ext.commands.evaluate.scores import score
from tt_ext.config.schema import Config
from tt_ext.data.corpus import Corpus
from tt_ext.distributed.world import join_world
from tt_ext.errors import UserError
from tt_ext.generation.rollouts import prompt_of
from tt_ext.generation.sampler import Prompt, Sampler
from tt_ext.models.build import build_model
from tt_ext.models.interface import CausalLM
from tt_ext.report.page import write_report
from tt_ext.report.run import EVALUATION_FORMAT_VERSION, RUN_FORMAT_VERSION, SCORE_COLUMNS, score_rows
from tt_ext.training.preflight.purposes import EVALUATION, Recorded
from tt_ext.training.setup import Run, build_run
from tt_ext.utils import files
from tt_ext.utils.console import table
from tt_ext.utils.logging import logger

_GENERATIONS, _MAX_NEW_TOKENS = 3, 96


def evaluate(config: Config) -> None:
    if config.val_data is None:
        raise UserError(
            "There is no held-out data to score on. Set val_data to a file that the run did not train on."
        )
    folder, config = Path(config.output_dir).expanduser(), dataclasses.replace(config, compile=False)
    record = files.read_versioned(file, RUN_FORMAT_VERSION) if (file := folder / "run.json").is_file() else {}
    _check_is_held_out(config, record)
    # A fraction of the rows is held out by position, so the data must be read as the run read it.
    labels_version = record["data"].get("labels_version", 1) if record else None
    recorded = Recorded(revisions=record.get("revisions"), labels_version=labels_version)
    with join_world(config.device, config.hang_timeout_minutes) as world:
        run = build_run(config, world, EVALUATION, recorded)
        if run.teacher.top_k_vocab_size is not None:
            raise UserError(
                "A top-k cache cannot give the true KL. Add teacher_cache=null to run the teacher."
            )
        held_out = run.data.validation
        assert held_out is not None
        students = {"before": run.student, "after": _trained_student(run, folder, record)}
        scores = score(run, students, held_out)
        models = students | ({"teacher": run.teacher.model} if run.teacher.model else {})
        generations = _generate(run, models, held_out.corpus)
        results = {"documents": len(held_out.corpus), "scores": scores, "generations": generations}
        world.on_main(lambda: _write(folder, results))


def _check_is_held_out(config: Config, record: dict[str, Any]) -> None:
    if isinstance(config.val_data, float) and record:
        in_training = record["config"]["val_data"]
        if not isinstance(in_training, float) or in_training < config.val_data:
            raise UserError(
                f"val_data is {config.val_data}, but the run had {in_training}, so it trained on some of those rows. "
                "Use the run's own value, or a file."
            )


def exported_student(run: Run, source: Path) -> CausalLM:
    block = {"_component_": "tt_ext.models.from_pretrained", "source": str(source)}
    config = dataclasses.replace(run.config, model=block, checkpointer=None)
    model = build_model(config, "model", run.student.dtype, frozen=True)
    model.load(run.load_options("student"))
    return model


def _trained_student(run: Run, folder: Path, record: dict[str, Any]) -> CausalLM:
    """The newest weights: final/, unless the run has gone on since it was exported."""
    checkpoints = Checkpoints(folder, run.world)
    step, damaged = checkpoints.newest_intact()
    for number, cause in damaged.items():
        logger.warning(f"the checkpoint {checkpoints.path(number)} is damaged ({cause}), so it is skipped.")
    is_final_newest = step is None or (record.get("exported_step") or 0) >= step
    # Loaded in the run's dtype, an export in another dtype would be rounded a second time.
    is_final_exact = not (run.config.save_adapter_weights_only or run.config.export_dtype)
    if (folder / "final").is_dir() and is_final_newest and (is_final_exact or step is None):
        logger.info(f"After: {folder / 'final'}")
        return exported_student(run, folder / "final")
    if step is None:
        raise UserError(f"{folder} holds no trained student. Train first, or set output_dir to the run's.")
    logger.info(f"After: {checkpoints.path(step)}")
    model = build_model(run.config, "model", run.student.dtype)
    train_token_ids = checkpoints.state(step)["run"].get("train_token_ids", [])
    model.load(dataclasses.replace(run.load_options("student"), train_token_ids=train_token_ids))
    checkpoints.load(step, model.trainable(), optimizer=None)
    return model


def _generate(run: Run, models: Mapping[str, CausalLM], corpus: Corpus) -> list[dict[str, str]]:
    """Greedy answers. Every rank generates the same ones, since a sharded model needs all ranks."""
    prompt_tokens = [prompt_of(corpus[index]) for index in range(min(_GENERATIONS, len(corpus)))]
    samples = [{"prompt": run.tokenizer.decode(tokens.tolist())} for tokens in prompt_tokens]
    for name, model in models.items():
        limits = [
            max(1, min(_MAX_NEW_TOKENS, model.spec.max_positions - len(tokens))) for tokens in prompt_tokens
        ]
        prompts = [
            Prompt(tokens, np.zeros(limit)) for tokens, limit in zip(prompt_tokens, limits, strict=True)
        ]
        sampler = Sampler.of(model, run.tokenizer, run.vocab.shared_ids(), 0.0, run.world)
        with model.evaluating(), model.gathered():
            completions = sampler.complete(prompts, run.mode)
        for sample, completion in zip(samples, completions, strict=True):
            sample[name] = run.tokenizer.decode(completion)
    return samples


def _write(folder: Path, results: dict[str, Any]) -> None:
    for sample in results["generations"]:
        lines = (
            f"{name:8}{textwrap.indent(text.strip(), ' ' * 8).lstrip()}" for name, text in sample.items()
        )
        logger.info("\n" + "\n".join(lines))
    scores = table(SCORE_COLUMNS, score_rows(results["scores"]))
    logger.info(f"\nOn {results['documents']:,} held-out documents:\n\n{scores}\n")
    with files.writing(folder / "evaluation.json", "Free some space."):
        files.write_json(folder / "evaluation.json", {"format_version": EVALUATION_FORMAT_VERSION, **results})
    logger.info(f"Written to {folder / 'evaluation.json'} and {write_report([folder])}")
