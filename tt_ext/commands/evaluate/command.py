"""Loads the three models, scores them, and writes evaluation.json."""

import dataclasses
import tempfile
import textwrap
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tt_ext.checkpoint.resume import Checkpoints
from tt_ext.commands.evaluate.scores import score
from tt_ext.config.revisions import with_pinned_revisions
from tt_ext.config.schema import Config
from tt_ext.data.corpus import Corpus
from tt_ext.data.prepare import prepare_data
from tt_ext.distributed.world import World, join_world
from tt_ext.errors import UserError
from tt_ext.generation.rollouts import prompt_of, sampler_for
from tt_ext.generation.sampler import Prompt
from tt_ext.models.torchtune.causal_lm import Model
from tt_ext.report.page import write_report
from tt_ext.report.run import EVALUATION_FORMAT_VERSION, RUN_FORMAT_VERSION, SCORE_COLUMNS, score_rows
from tt_ext.teacher.cache.cached_teacher import CachedTeacher
from tt_ext.teacher.cache.storage import stored_labels_version
from tt_ext.training.setup import Pair
from tt_ext.utils import files
from tt_ext.utils.console import table
from tt_ext.utils.device import gpu_info
from tt_ext.utils.logging import logger

_GENERATIONS, _NEW_TOKENS = 3, 96


def evaluate(config: Config) -> None:
    if config.val_data is None:
        raise UserError(
            "There is no held-out data to score on. Set val_data to a file that the run did not train on."
        )
    folder, config = Path(config.output_dir).expanduser(), dataclasses.replace(config, compile=False)
    run = files.read_versioned(file, RUN_FORMAT_VERSION) if (file := folder / "run.json").is_file() else {}
    with (
        join_world(config.device, config.hang_timeout_minutes) as world,
        tempfile.TemporaryDirectory() as scratch,
    ):
        config, _ = world.on_main(partial(with_pinned_revisions, config, run.get("revisions")))
        pair = Pair(config, gpu_info(world.device))
        if isinstance(pair.teacher, CachedTeacher) and pair.teacher.top_k:
            raise UserError(
                "A top-k cache cannot give the true KL. Add teacher_cache=null to run the teacher."
            )
        tokenizer = pair.checked_tokenizer()
        # A fraction of the rows is held out by position, so it must be read as the run read it.
        labels_version = run["data"].get("labels_version", 1) if run else None
        data = prepare_data(
            config, tokenizer, Path(scratch) / "tokens", world, labels_version, stored_labels_version(config)
        )
        assert data.validation is not None
        _check_is_held_out(config, run)
        pair.check_data(tokenizer, [data.validation.corpus])
        pair.choose_attention(world)
        students = {"before": pair.student, "after": _trained_student(pair, folder, run, world)}
        pair.load(world, seed=0)
        scores = score(pair, students, data.validation, world)
        writers = students | ({"teacher": pair.teacher.model} if pair.teacher.model else {})
        generations = _generate(pair, writers, tokenizer, data.validation.corpus, world)
        record = {"documents": len(data.validation.corpus), "scores": scores, "generations": generations}
        world.on_main(lambda: _write(folder, record))


def _check_is_held_out(config: Config, run: dict[str, Any]) -> None:
    if isinstance(config.val_data, float) and run:
        then = run["config"]["val_data"]
        if not isinstance(then, float) or then < config.val_data:
            raise UserError(
                f"val_data is {config.val_data}, but the run had {then}, so it trained on some of those rows. "
                "Use the run's own value, or a file."
            )


def exported_student(pair: Pair, source: Path, world: World) -> Model:
    block = {"_component_": "tt_ext.models.from_pretrained", "source": str(source)}
    config = dataclasses.replace(pair.config, model=block, checkpointer=None)
    model = Model(config, "model", pair.student.dtype, frozen=True)
    model.load(world, seed=0)
    return model


def _trained_student(pair: Pair, folder: Path, run: dict[str, Any], world: World) -> Model:
    """The newest weights: final/, unless the run has gone on since it was exported."""
    checkpoints = Checkpoints(folder, world)
    step, damaged = checkpoints.newest_intact()
    for number, cause in damaged.items():
        logger.warning(
            f"the checkpoint {checkpoints.path(number)} is damaged ({cause}), so it is passed over."
        )
    is_final_newest = step is None or (run.get("exported_step") or 0) >= step
    # Loaded in the run's dtype, an export in another would be rounded a second time.
    is_exported_whole = not (pair.config.save_adapter_weights_only or pair.config.export_dtype)
    if (folder / "final").is_dir() and is_final_newest and (is_exported_whole or step is None):
        logger.info(f"After: {folder / 'final'}")
        return exported_student(pair, folder / "final", world)
    if step is None:
        raise UserError(f"{folder} holds no trained student. Train first, or set output_dir to the run's.")
    logger.info(f"After: {checkpoints.path(step)}")
    model = Model(pair.config, "model", pair.student.dtype)
    model.train_token_ids = checkpoints.state(step)["run"].get("train_token_ids", [])
    model.load(world, seed=0)
    checkpoints.load(step, model.trained(), optimizer=None)
    return model


def _generate(
    pair: Pair, models: Mapping[str, Model], tokenizer: Any, corpus: Corpus, world: World
) -> list[dict[str, str]]:
    """Greedy. Every rank writes the same, since a sharded model needs them all."""
    openings = [prompt_of(corpus[number]) for number in range(min(_GENERATIONS, len(corpus)))]
    rows = [{"prompt": tokenizer.decode(tokens.tolist())} for tokens in openings]
    for name, model in models.items():
        rooms = [max(1, min(_NEW_TOKENS, model.decoder.max_seq_len - len(tokens))) for tokens in openings]
        prompts = [Prompt(tokens, np.zeros(room)) for tokens, room in zip(openings, rooms, strict=True)]
        with model.evaluating(), model.gathered():
            completions = sampler_for(pair, model, tokenizer, 0.0, world.device).complete(prompts, pair.mode)
        for row, completion in zip(rows, completions, strict=True):
            row[name] = tokenizer.decode(completion)
    return rows


def _write(folder: Path, record: dict[str, Any]) -> None:
    for row in record["generations"]:
        logger.info(
            "\n"
            + "\n".join(
                f"{name:8}{textwrap.indent(text.strip(), ' ' * 8).lstrip()}" for name, text in row.items()
            )
        )
    logger.info(
        f"\nOn {record['documents']:,} held-out documents:\n\n{table(SCORE_COLUMNS, score_rows(record['scores']))}\n"
    )
    with files.writing(folder / "evaluation.json", "Free some space."):
        files.write_json(folder / "evaluation.json", {"format_version": EVALUATION_FORMAT_VERSION, **record})
    logger.info(f"Written to {folder / 'evaluation.json'} and {write_report([folder])}")
