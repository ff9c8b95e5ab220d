"""What an evaluation leaves out, and how it differs from the run that it scores."""

from collections.abc import Sequence

from tt_ext.answers.matching import AnswerPattern
from tt_ext.answers.measuring import why_no_answers
from tt_ext.answers.questions import Question, origins_in_training
from tt_ext.answers.token_scores import is_aligned, why_no_kl
from tt_ext.answers.trained_run import Evaluation, TrainedRun
from tt_ext.config.schema import as_default_teachers_key
from tt_ext.data.accounting import Notice
from tt_ext.report.run_record import changes_since

# These may differ from the run's, as to compare with another teacher. The report then says so.
_RUN_SETTINGS = (
    "model.",
    "dataset",
    "tokenizer.",
    "teacher_model.source",
    "teacher_prompt",
    "teacher_alignment",
)


def changes_since_training(run: Evaluation, trained: TrainedRun) -> list[Notice]:
    changes = changes_since(trained.record, run.stored) if trained.record else {}
    notes = []
    if settings := [
        f"{key} was {change['was']!r}, and is {change['is']!r}"
        for key, change in changes.items()
        if as_default_teachers_key(key).startswith(_RUN_SETTINGS)
    ]:
        notes.append(Notice(f"These settings are not the run's: {'; '.join(settings)}."))
    if "teacher_model.source" not in changes and (differences := trained.teacher_differences(run)):
        notes.append(
            Notice(f"The teacher is not the one that taught the run ({'; '.join(differences)}).", "warning")
        )
    if scheme := trained.rounding.scheme:
        notes.append(
            Notice(
                f"The untrained student is rounded to {scheme} too. Both run dequantized here, so their speed is "
                "not that of the file on a server."
            )
        )
    return notes


def without_trained(run: Evaluation, questions: list[Question]) -> tuple[list[Question], list[Notice]]:
    with run.world.watchdog.paused():
        origins = run.world.on_main(lambda: origins_in_training(questions, run.data.train.corpus))
    if not origins:
        return questions, []
    if len(origins) == len(questions) and isinstance(
        run.config.val_data, str | dict
    ):  # The user has asked for these.
        text = "Every prompt of val_data is in the training data, so the scores show only what the student recalls."
        return questions, [Notice(f"{text} Give val_data prompts of its own.", "warning")]
    trained = set(origins)
    kept = [each for each in questions if each.origin not in trained]
    text = (
        f"{len(origins):,} of {len(questions):,} held-out prompts are also in the training data, so they are not "
        f"asked. The first is {origins[0]}."
    )
    return kept, [Notice(text) if kept else Notice(f"{text} Give val_data prompts of its own.", "warning")]


def left_out(run: Evaluation, questions: Sequence[Question], has_answers: bool) -> list[str]:
    """What is left out of the scores, and why."""
    notes, teachers = [], run.teachers
    if not has_answers:
        notes.append("Perplexity, KL and top-1 agreement are left out: no held-out row has an answer.")
    elif reason := why_no_kl(run):
        notes.append(f"KL, top-1 agreement and the teacher's perplexity are left out: {reason}.")
    elif is_aligned(run):
        notes.append(
            "Top-1 agreement and the teacher's perplexity are left out: they need one vocabulary. The KL is that "
            "of teacher_alignment, and cannot be compared with a KL over one vocabulary."
        )
    if teachers.exist and (reason := why_no_answers(run)):
        notes.append(f"The teacher's answers are left out: {reason}")
    elif is_aligned(run):
        notes.append("Each length is in that model's own tokens.")
    if texts := sum(question.is_text for question in questions):
        notes.append(
            f"{texts:,} of {len(questions):,} held-out rows are plain text, so they have no prompt. The models "
            "continue their first half, which exact match does not score."
        )
    return notes


def on_references(questions: Sequence[Question], pattern: AnswerPattern) -> list[Notice]:
    """Which prompts exact match leaves out. It is a warning if that is all of them."""
    notes = []
    if truncated := sum(question.is_truncated for question in questions):
        total = f"of {len(questions):,} held-out rows"
        notes.append(
            Notice(f"{truncated:,} {total} have lost their reference's end to tokenizer.max_seq_len.")
        )
    references = [
        question.reference
        for question in questions
        if question.reference is not None and not question.is_text
    ]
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
    return [*notes, Notice(text, "warning" if len(unmatched) == len(references) else "info")]
