"""Loads the teacher and the student before and after training, scores them, and writes evaluation.json."""

import dataclasses
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tt_ext.answers.held_out import (
    generate_answers,
    samples,
    score_answers,
    why_no_answers,
)
from tt_ext.answers.matching import AnswerPattern
from tt_ext.answers.questions import Question, held_out_questions, origins_in_training
from tt_ext.answers.token_scores import score, why_no_kl
from tt_ext.answers.trained_run import Evaluation, TrainedRun, no_student_error
from tt_ext.checkpoint import output_dir
from tt_ext.config import blocks
from tt_ext.config.schema import Config, as_default_teachers_key
from tt_ext.config.secrets import without_secrets
from tt_ext.data.corpus import PackedDataset
from tt_ext.data.identity import DataIdentity
from tt_ext.errors import UserError
from tt_ext.report import evaluation
from tt_ext.report.own_files import check_may_replace
from tt_ext.report.page import write_report
from tt_ext.report.run_folder import EVALUATION_FORMAT_VERSION
from tt_ext.report.run_record import changes_since
from tt_ext.runtime import files
from tt_ext.runtime.console import table
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World, join_world
from tt_ext.training import setup
from tt_ext.training.preflight.tokens import checked_tokenizer

_PRINTED_SAMPLES = 3
# These may differ from the run's, as to compare with another teacher. The report then says so.
_RUN_SETTINGS = (
    "model.",
    "dataset",
    "tokenizer.",
    "teacher_model.source",
    "teacher_prompt",
    "teacher_alignment",
)
# Evaluation claims this folder and not all of `output_dir`, so that it can run beside training.
_CLAIMED = ".evaluation"


class _Note(NamedTuple):
    text: str
    is_warning: bool = False


def evaluate(config: Config) -> None:
    if config.val_data is None:
        raise UserError(
            "There is no held-out data to score on. Set val_data to a file that the run did not train on."
        )
    pattern = AnswerPattern(config.answer_pattern) if config.answer_pattern else None
    folder = Path(config.output_dir).expanduser()
    if not folder.is_dir():
        raise no_student_error(folder)
    _check_may_write(folder)
    with (
        join_world(config.device, config.hang_timeout_minutes) as world,
        output_dir.claimed(folder / _CLAIMED, world),
    ):
        results = _results(config, TrainedRun.read(folder, world), pattern, world)
        world.on_main(lambda: _write(folder, results))


def load_for_scoring(
    config: Config,
    world: World,
    revisions: dict[str, str] | None = None,
    recorded: DataIdentity | None = None,
) -> Evaluation:
    """The last two arguments are those of the run that is scored."""
    config, _ = setup.pin_revisions(config, world, revisions)
    models = setup.build_models(config, world, use_qat=False)
    tokenizer = checked_tokenizer(config.tokenizer, models)
    models.teachers.connect(world)
    setup.check_files(models)
    models, data = setup.read_data(
        blocks.data_config(config), models, tokenizer, None, recorded, for_training=False
    )
    models = setup.with_sharding(
        setup.with_attention(models, config.attention), blocks.sharding_config(config)
    )
    models.student.load(models.load_options("student"))
    models.teachers.load(models.load_options)
    return Evaluation(
        **vars(models),
        config=blocks.answers_config(config),
        tokenizer=tokenizer,
        data=data,
        stored=without_secrets(config),
    )


def _results(
    config: Config, trained: TrainedRun, pattern: AnswerPattern | None, world: World
) -> dict[str, Any]:
    as_trained = dataclasses.replace(
        config, compile=False, val_data=trained.val_data_for(blocks.answers_config(config))
    )
    run = load_for_scoring(as_trained, world, trained.record.get("revisions"), trained.data)
    trained.check_base(run)
    held_out = trained.held_out(run, config.val_data)
    answered = held_out.answered()
    questions, overlap = _without_trained(run, held_out_questions(held_out, run.config, run.tokenizer, world))
    if not questions and not len(answered):
        raise UserError(
            "Every held-out prompt is also in the training data. Give val_data prompts of its own."
        )
    notes = [*_changes(run, trained), *overlap, *map(_Note, _left_out(run, questions, bool(len(answered))))]
    notes += _reference_notes(questions, pattern) if pattern and questions else []
    for note in notes:  # Now, so that the user can stop before the models generate.
        (logger.warning if note.is_warning else logger.info)(note.text)
    students = {"before": run.student, "after": trained.load_student(run)}
    scores = (
        score(run, students, PackedDataset(answered, run.data.train.capacity, False)) if len(answered) else {}
    )
    answers = generate_answers(run, students, questions) if questions else {}
    return {
        "documents": len(answered),
        "scores": scores,
        "prompts": len(questions),
        "answer_pattern": config.answer_pattern,
        "max_new_tokens": config.generate.max_new_tokens,
        "answers": score_answers(answers, questions, pattern),
        "notes": [note.text for note in notes],
        "generations": samples(run, answers, questions, pattern),
    }


def _changes(run: Evaluation, trained: TrainedRun) -> list[_Note]:
    changes = changes_since(trained.record, run.stored) if trained.record else {}
    notes = []
    if settings := [
        f"{key} was {change['was']!r}, and is {change['is']!r}"
        for key, change in changes.items()
        if as_default_teachers_key(key).startswith(_RUN_SETTINGS)
    ]:
        notes.append(_Note(f"These settings are not the run's: {'; '.join(settings)}."))
    if "teacher_model.source" not in changes and (differences := trained.teacher_differences(run)):
        notes.append(
            _Note(f"The teacher is not the one that taught the run ({'; '.join(differences)}).", True)
        )
    return notes


def _without_trained(run: Evaluation, questions: list[Question]) -> tuple[list[Question], list[_Note]]:
    with run.world.watchdog.paused():
        origins = run.world.on_main(lambda: origins_in_training(questions, run.data.train.corpus))
    if not origins:
        return questions, []
    if len(origins) == len(questions) and isinstance(
        run.config.val_data, str
    ):  # The user has asked for these.
        text = "Every prompt of val_data is in the training data, so the scores show only what the student recalls."
        return questions, [_Note(f"{text} Give val_data prompts of its own.", True)]
    trained = set(origins)
    kept = [each for each in questions if each.origin not in trained]
    text = (
        f"{len(origins):,} of {len(questions):,} held-out prompts are also in the training data, so they are not "
        f"asked. The first is {origins[0]}."
    )
    return kept, [_Note(text) if kept else _Note(f"{text} Give val_data prompts of its own.", True)]


def _left_out(run: Evaluation, questions: Sequence[Question], has_answers: bool) -> list[str]:
    """What is left out of the scores, and why."""
    notes, teachers = [], run.teachers
    is_aligned = not all(one.has_student_tokenizer for one in teachers.values())
    if not has_answers:
        notes.append("Perplexity, KL and top-1 agreement are left out: no held-out row has an answer.")
    elif reason := why_no_kl(run):
        notes.append(f"KL, top-1 agreement and the teacher's perplexity are left out: {reason}.")
    elif is_aligned:
        notes.append(
            "Top-1 agreement and the teacher's perplexity are left out: they need one vocabulary. The KL is that "
            "of teacher_alignment, and cannot be compared with a KL over one vocabulary."
        )
    if teachers.exist and (reason := why_no_answers(run)):
        notes.append(f"The teacher's answers are left out: {reason}")
    elif is_aligned:
        notes.append("Each length is in that model's own tokens.")
    if texts := sum(question.is_text for question in questions):
        notes.append(
            f"{texts:,} of {len(questions):,} held-out rows are plain text, so they have no prompt. The models "
            "continue their first half, which exact match does not score."
        )
    return notes


def _reference_notes(questions: Sequence[Question], pattern: AnswerPattern) -> list[_Note]:
    """Which prompts exact match leaves out. It is a warning if that is all of them."""
    notes = []
    if truncated := sum(question.is_truncated for question in questions):
        total = f"of {len(questions):,} held-out rows"
        notes.append(
            _Note(f"{truncated:,} {total} have lost their reference's end to tokenizer.max_seq_len.")
        )
    references = [question.reference for question in questions if question.reference is not None]
    unmatched = [reference for reference in references if pattern.extract(reference) is None]
    if not references:
        text = (
            "Exact match is left out: no held-out row has a reference answer. Give val_data rows with answers, "
            "or with a column named reference."
        )
    elif len(unmatched) == len(references):
        miss = pattern.describe_miss(unmatched[0])
        text = f"Exact match is left out: answer_pattern matches no reference answer. {miss}"
    elif unmatched:
        text = (
            f"answer_pattern matches nothing in {len(unmatched):,} of {len(references):,} reference answers, so "
            f"exact match leaves them out. {pattern.describe_miss(unmatched[0])}"
        )
    else:
        return notes
    return [*notes, _Note(text, len(unmatched) == len(references))]


def _check_may_write(folder: Path) -> None:
    for name in ("evaluation.json", "report.html"):
        check_may_replace(folder / name)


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
    files.check_claim(folder / _CLAIMED)  # The folder may hold another run by now.
    _check_may_write(folder)
    with files.writing(folder / "evaluation.json", "Free some space."):
        files.write_json(folder / "evaluation.json", {"format_version": EVALUATION_FORMAT_VERSION, **results})
    logger.info(f"Written to {folder / 'evaluation.json'} and {write_report([folder])}")
