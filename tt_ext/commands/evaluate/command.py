"""Loads the teacher and the student before and after training, scores them, and writes evaluation.json."""

import dataclasses
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tt_ext.checkpoint.folder import Checkpoints
from tt_ext.commands.evaluate.answers import generate_answers, samples, score_answers
from tt_ext.commands.evaluate.questions import Question, held_out_questions, origins_in_training
from tt_ext.commands.evaluate.scores import score, why_no_kl
from tt_ext.commands.generate.matching import AnswerPattern
from tt_ext.config.schema import Config
from tt_ext.distributed.world import join_world
from tt_ext.errors import UserError
from tt_ext.models.build import build_model
from tt_ext.models.interface import CausalLM
from tt_ext.report import evaluation
from tt_ext.report.page import write_report
from tt_ext.report.run import EVALUATION_FORMAT_VERSION, RUN_FORMAT_VERSION
from tt_ext.report.run_record import changes_since
from tt_ext.teacher.served.served_teacher import served_teacher_in
from tt_ext.training.preflight.purposes import EVALUATION, Recorded
from tt_ext.training.setup import Run, build_run
from tt_ext.utils import files
from tt_ext.utils.console import table
from tt_ext.utils.logging import logger

_PRINTED_SAMPLES = 3
# If one of these differs from the run's, evaluation scores other models or other prompts.
_RUN_SETTINGS = ("model.", "tokenizer.", "teacher_model.source", "teacher_prompt", "teacher_alignment")


def evaluate(config: Config) -> None:
    if config.val_data is None:
        raise UserError(
            "There is no held-out data to score on. Set val_data to a file that the run did not train on."
        )
    pattern = AnswerPattern(config.answer_pattern) if config.answer_pattern else None
    folder, config = Path(config.output_dir).expanduser(), dataclasses.replace(config, compile=False)
    record = files.read_versioned(file, RUN_FORMAT_VERSION) if (file := folder / "run.json").is_file() else {}
    _check_is_held_out(config, record)
    recorded = Recorded(revisions=record.get("revisions"))
    with join_world(config.device, config.hang_timeout_minutes) as world:
        run = build_run(config, world, EVALUATION, recorded)
        held_out, with_answers = run.data.held_out, run.data.validation
        assert held_out is not None
        questions = held_out_questions(run, held_out)
        notes = _caveats(run, record, questions) + _notes(run, questions, pattern)
        for note in notes:  # Now, so that the user can stop before the models generate.
            logger.warning(note)
        students = {"before": run.student, "after": _trained_student(run, folder, record)}
        scores = {} if with_answers is None else score(run, students, with_answers)
        answers = generate_answers(run, students, questions)
        results = {
            "documents": 0 if with_answers is None else len(with_answers.corpus),
            "scores": scores,
            "prompts": len(questions),
            "answer_pattern": config.answer_pattern,
            "max_new_tokens": config.generate.max_new_tokens,
            "answers": score_answers(answers, questions, pattern),
            "notes": notes,
            "generations": samples(run, answers, questions, pattern),
        }
        world.on_main(lambda: _write(folder, results))


def _caveats(run: Run, record: dict[str, Any], questions: Sequence[Question]) -> list[str]:
    """Why the scores may mislead."""
    caveats, keys = [], _RUN_SETTINGS + (("dataset",) if isinstance(run.config.val_data, float) else ())
    if changes := [
        f"{key} was {change['was']!r}, and is {change['is']!r}"
        for key, change in (changes_since(record, run.config) if record else {}).items()
        if key.startswith(keys)
    ]:
        caveats.append(
            f"The scores may not describe this run, since the run had other settings: {'; '.join(changes)}. "
            "Give evaluate the run's config and overrides."
        )
    with run.world.watchdog.paused():
        trained = run.world.on_main(lambda: origins_in_training(questions, run.data.train.corpus))
    if trained:
        caveats.append(
            f"{len(trained):,} of {len(questions):,} held-out prompts are also in the training data, so the student "
            f"will look better than it is. The first is {trained[0]}. Give val_data prompts of its own."
        )
    return caveats


def _notes(run: Run, questions: Sequence[Question], pattern: AnswerPattern | None) -> list[str]:
    """What is left out of the scores, and why."""
    config, notes = run.config, []
    if run.data.validation is None:
        notes.append("Perplexity, KL and top-1 agreement are left out: no held-out row has an answer.")
    elif reason := why_no_kl(run):
        notes.append(f"KL, top-1 agreement and the teacher's perplexity are left out: {reason}.")
    elif config.teacher_alignment and config.has_teacher:
        notes.append(
            "Top-1 agreement and the teacher's perplexity are left out: they need one vocabulary. The KL is that "
            "of teacher_alignment, and cannot be compared with a KL over one vocabulary."
        )
    if config.teacher_cache:
        notes.append("The teacher's answers are left out: a cache cannot generate. Add teacher_cache=null.")
    elif (served := served_teacher_in(run.teacher)) and not served.can_generate():
        notes.append(
            "The teacher's answers are left out: its server does not generate. "
            "If it is vLLM, start it without --runner pooling."
        )
    elif config.teacher_alignment:
        notes.append("Each length is in that model's own tokens.")
    total = f"of {len(questions):,} held-out rows"
    if texts := sum(question.is_text for question in questions):
        notes.append(
            f"{texts:,} {total} are plain text or train on their input, so they have no prompt. The models "
            "continue their first half, which exact match does not score."
        )
    if pattern is None:
        return notes
    if truncated := sum(question.is_truncated for question in questions):
        notes.append(f"{truncated:,} {total} have lost their reference's end to tokenizer.max_seq_len.")
    references = [question.reference for question in questions if question.reference is not None]
    unmatched = [reference for reference in references if pattern.extract(reference) is None]
    if not references:
        notes.append(
            "Exact match is left out: no held-out row has a reference answer. Give val_data rows with answers, "
            "or with a column named reference."
        )
    elif len(unmatched) == len(references):
        miss = pattern.describe_miss(unmatched[0])
        notes.append(f"Exact match is left out: answer_pattern matches no reference answer. {miss}")
    elif unmatched:
        notes.append(
            f"answer_pattern matches nothing in {len(unmatched):,} of {len(references):,} reference answers, so "
            f"exact match leaves them out. {pattern.describe_miss(unmatched[0])}"
        )
    return notes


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


def _write(folder: Path, results: dict[str, Any]) -> None:
    for sample in results["generations"][:_PRINTED_SAMPLES]:
        lines = (
            f"{label:16}{textwrap.indent(text.strip(), ' ' * 16).lstrip()}"
            for label, text in evaluation.sample_texts(sample).items()
        )
        logger.info("\n" + "\n".join(lines))
    for title, columns, rows in evaluation.tables(results):
        logger.info(f"\n{title}:\n\n{table(columns, rows)}\n")
    for sentence in filter(None, [evaluation.verdict(results), *results["notes"]]):
        logger.info(sentence)
    with files.writing(folder / "evaluation.json", "Free some space."):
        files.write_json(folder / "evaluation.json", {"format_version": EVALUATION_FORMAT_VERSION, **results})
    logger.info(f"Written to {folder / 'evaluation.json'} and {write_report([folder])}")
