"""`tune run tt_ext/evaluate`: scores the student before and after training, and says whether it got better."""

import dataclasses
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tt_ext.answers import answers_csv, notes, scored_models, tasks
from tt_ext.answers.chat_server import ChatServer
from tt_ext.answers.judge import API_KEY_VARIABLE, Judgement, judge
from tt_ext.answers.matching import AnswerPattern, default_pattern
from tt_ext.answers.measuring import Measured, Measurer
from tt_ext.answers.metrics import Metric, MetricFailed, MetricFunction, built_in_metrics, resolve_metrics
from tt_ext.answers.questions import Question, held_out_questions
from tt_ext.answers.results import PREDICTIONS, Results
from tt_ext.answers.scored_models import AFTER, TEACHER, LocalModel
from tt_ext.answers.trained_run import Evaluation, TrainedRun, no_student_error
from tt_ext.answers.verdict import JUDGE, pairs_to_compare
from tt_ext.checkpoint import output_dir
from tt_ext.config import blocks
from tt_ext.config.schema import Config
from tt_ext.config.secrets import without_secrets
from tt_ext.data.accounting import Notice
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.corpus import Corpus
from tt_ext.errors import UserError
from tt_ext.report import evaluation
from tt_ext.report.own_files import check_may_replace
from tt_ext.report.page import write_report
from tt_ext.report.run_folder import EVALUATION_FORMAT_VERSION
from tt_ext.report.run_record import teachers_in
from tt_ext.runtime import files
from tt_ext.runtime.console import table
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World, join_world
from tt_ext.training import setup
from tt_ext.training.preflight.tokens import checked_tokenizer

_PRINTED_SAMPLES = 3
# Evaluation claims this folder and not all of `output_dir`, so that it can run beside training.
_CLAIMED = ".evaluation"


@dataclass(frozen=True)
class EvaluateResult:
    """Every rank gets the same."""

    outcome: str | None  # "better", "worse" or "not distinguishable". None if there was no prompt to ask.
    verdict: str  # the sentences that the report opens with
    means: dict[str, dict[str, float]]  # by model, and then by measure
    record: dict[str, Any]  # all of evaluation.json
    report: Path
    answers_csv: Path


def check_settings(config: Config, metrics: Sequence[str | MetricFunction]) -> None:
    """For a run that has yet to train, so that a mistake does not wait until it has."""
    _metrics(metrics, AnswerPattern(config.answer_pattern) if config.answer_pattern else None)
    scored_models.check_other_models(config.evaluate.models)
    tasks.check_tasks(config.evaluate)


def evaluate(
    config: Config,
    metrics: Sequence[str | MetricFunction] | None = None,
    earlier: Mapping[str, str] | None = None,
    prints: bool = True,
) -> EvaluateResult:
    """
    Args:
        metrics: replaces `evaluate.metrics`, and may hold functions.
        earlier: the folders of the models of earlier stages, by name and in order, to score as well.
        prints: False leaves the samples, the tables and the verdict out of the log.
    """
    earlier = earlier or {}
    if config.val_data is None:
        raise UserError(
            "There is no held-out data to score on. Set val_data to a file that the run did not train on."
        )
    settings, folder = config.evaluate, Path(config.output_dir).expanduser()
    given = list(settings.metrics if metrics is None else metrics)
    pattern = AnswerPattern(config.answer_pattern) if config.answer_pattern else None
    _metrics(given, pattern)  # A mistake must not wait until the models have answered.
    scored_models.check_names(list(settings.models))
    if not folder.is_dir():
        raise no_student_error(folder)
    _check_may_write(folder)
    server = (
        ChatServer(settings.judge_url, "evaluate.judge_url", API_KEY_VARIABLE) if settings.judge_url else None
    )
    with (
        join_world(config.device, config.hang_timeout_minutes) as world,
        output_dir.claimed(folder / _CLAIMED, world),
    ):
        trained = TrainedRun.read(folder, world, settings.checkpoint)
        with world.watchdog.paused():
            world.on_main(lambda: tasks.check_tasks(settings))
        run = _set_up(config, trained, world)
        held_out = trained.held_out(run, config.val_data)
        questions, found = _questions(run, trained, held_out, pattern)
        models = _measure(run, trained, questions, held_out.answered(), found, earlier)

        def conclude() -> EvaluateResult:
            judged = (
                _judged(server, questions, models, folder / _CLAIMED / "judge", list(earlier))
                if server and questions
                else {}
            )
            final_answers = pattern or _default_pattern(questions, models.get(TEACHER), found)
            every_metric, wanted = _metrics(given, final_answers)
            try:
                results = Results(questions, models, every_metric, judged, wanted, list(earlier))
            except MetricFailed as error:
                advice = "The answers are stored, so correct it and run the same command again."
                raise UserError(f"{error} {advice}") from error.__cause__
            for reason in results.why_measures_do_not_decide():
                _note(found, Notice(reason, "warning"))
            record = results.to_json(run.device_name) | {
                "step": trained.step,
                "documents": len(held_out.answered()),
                "prompts": len(questions),
                "answer_pattern": config.answer_pattern or (final_answers and "math"),
                "max_new_tokens": config.generate.max_new_tokens,
                "judge_model": server and server.name,
                "notes": [note.text for note in found],
            }
            if prints:
                _print(record)
            return _write(folder, record, questions, models)

        with world.watchdog.paused():
            return world.on_main(conclude)


def _set_up(config: Config, trained: TrainedRun, world: World) -> Evaluation:
    """It loads no weights."""
    val_data = trained.val_data_for(blocks.answers_config(config))
    config = dataclasses.replace(config, compile=False, val_data=val_data)
    config, _ = setup.pin_revisions(config, world, trained.record.get("revisions"))
    models = setup.build_models(config, world, use_qat=False)
    tokenizer = checked_tokenizer(config.tokenizer, models)
    if config.evaluate.tasks and not isinstance(tokenizer, HFTokenizer):
        raise UserError(
            "evaluate.tasks needs a tokenizer of transformers. Leave out the config's tokenizer block, or run "
            "lm-eval on the exported model."
        )
    models.teachers.connect(world)
    setup.check_files(models)
    models, data = setup.read_data(
        blocks.data_config(config), models, tokenizer, None, trained.data, for_training=False
    )
    models = setup.with_sharding(
        setup.with_attention(models, config.attention), blocks.sharding_config(config)
    )
    run = Evaluation(
        **vars(models),
        config=blocks.answers_config(config),
        tokenizer=tokenizer,
        data=data,
        stored=without_secrets(config),
        known_teachers=teachers_in(trained.record),
    )
    trained.check_base(run)
    return run


def _questions(
    run: Evaluation, trained: TrainedRun, held_out: Corpus, pattern: AnswerPattern | None
) -> tuple[list[Question], list[Notice]]:
    has_answers = len(held_out.answered()) > 0
    questions, overlap = notes.without_trained(
        run, held_out_questions(held_out, run.config, run.tokenizer, run.world)
    )
    if not questions and not has_answers:
        raise UserError(
            "Every held-out prompt is also in the training data. Give val_data prompts of its own."
        )
    found = [
        *notes.changes_since_training(run, trained),
        *overlap,
        *map(Notice, notes.left_out(run, questions, has_answers)),
    ]
    found += notes.on_references(questions, pattern) if pattern and questions else []
    for note in found:  # Now, so that the user can stop before the models answer.
        _log(note)
    return questions, found


def _measure(
    run: Evaluation,
    trained: TrainedRun,
    questions: Sequence[Question],
    answered: Corpus,
    found: list[Notice],
    earlier: Mapping[str, str],
) -> dict[str, Measured]:
    folder = trained.folder / _CLAIMED
    models: dict[str, LocalModel | ChatServer] = dict(scored_models.students(run, trained, questions))
    for name, source in {**earlier, **run.config.evaluate.models}.items():
        models[name] = model = scored_models.other_model(
            run, name, source, questions, folder / "dequantized", name in earlier
        )
        if len(answered) and not (isinstance(model, LocalModel) and model.reads_students_tokens):
            _note(
                found,
                Notice(
                    f"Perplexity and KL are left out for {name}: they need the student's tokens and logits."
                ),
            )
    logger.info(f"After: {trained.label}")
    measurer = Measurer(run, questions, answered, folder)
    teacher = measurer.teachers([model for model in models.values() if isinstance(model, LocalModel)])
    measured = {
        name: measurer.local(name, model) if isinstance(model, LocalModel) else measurer.served(name, model)
        for name, model in models.items()
    }
    measurer.remove_large_files()
    own = list(measured)[: list(measured).index(AFTER) + 1]
    return {name: measured[name] for name in own} | ({TEACHER: teacher} if teacher else {}) | measured


def _metrics(
    given: Sequence[str | MetricFunction], pattern: AnswerPattern | None
) -> tuple[list[Metric], str | None]:
    """The user's and the built-in ones, and the name of the one that decides the verdict, if the user chose one."""
    of_answers = [entry for entry in given if entry not in (*PREDICTIONS, JUDGE)]
    own = resolve_metrics(of_answers, pattern)
    others = [metric for metric in built_in_metrics(pattern) if all(metric.name != each.name for each in own)]
    wanted = None if not given else own[0].name if given[0] in of_answers else str(given[0])
    return [*own, *others], wanted


def _default_pattern(
    questions: Sequence[Question], teacher: Measured | None, found: list[Notice]
) -> AnswerPattern | None:
    references = [each.reference for each in questions if each.reference is not None and not each.is_text]
    answers = [answer.content for answer in teacher.answers or ()] if teacher else []
    if pattern := default_pattern(references) or default_pattern(answers):
        _note(
            found,
            Notice("Most answers have a \\boxed result, so those are compared as with answer_pattern=math."),
        )
    return pattern


def _judged(
    server: ChatServer,
    questions: Sequence[Question],
    models: dict[str, Measured],
    store: Path,
    earlier: Sequence[str],
) -> dict[tuple[str, str], list[Judgement]]:
    answers = {name: model.answers for name, model in models.items() if model.answers}
    return {
        (model, against): judge(server, questions, answers[model], answers[against], store)
        for model, against in pairs_to_compare(list(answers), earlier)
    }


def _note(found: list[Notice], note: Notice) -> None:
    found.append(note)
    _log(note)


def _log(note: Notice) -> None:
    (logger.warning if note.level == "warning" else logger.info)(note.text)


def _check_may_write(folder: Path) -> None:
    for name in ("evaluation.json", "report.html"):
        check_may_replace(folder / name)
    answers_csv.check_may_replace(folder)


def _print(record: dict[str, Any]) -> None:
    for sample in record["generations"][:_PRINTED_SAMPLES]:
        texts = evaluation.sample_texts(sample)
        width = max(map(len, texts)) + 2
        lines = (
            f"{label:{width}}{textwrap.indent(textwrap.shorten(text, 400), ' ' * width).lstrip()}"
            for label, text in texts.items()
        )
        logger.info("\n" + "\n".join(lines))
    for title, columns, rows in evaluation.tables(record):
        logger.info(f"\n{title}:\n\n{table(columns, rows)}\n")
    logger.info("\n".join([*record["notes"], "", *evaluation.verdict(record), ""]))


def _write(
    folder: Path, record: dict[str, Any], questions: Sequence[Question], models: dict[str, Measured]
) -> EvaluateResult:
    files.check_claim(folder / _CLAIMED)  # The folder may hold another run by now.
    _check_may_write(folder)
    record = {"format_version": EVALUATION_FORMAT_VERSION, **record}
    with files.writing(folder / "evaluation.json", "Free some space."):
        files.write_json(folder / "evaluation.json", record)
    table_file, report = (
        answers_csv.write(folder, questions, models, record["generations"]),
        write_report([folder]),
    )
    logger.info(f"Written to {report}, {table_file} and {folder / 'evaluation.json'}")
    means = {
        name: record["scores"].get(name, {})
        | {
            key: x["means"][name]
            for key, x in record["measures"].items()
            if name in x["means"] and key != "kl"
        }
        for name in models
    }
    return EvaluateResult(
        record["verdict"] and record["verdict"]["outcome"],
        " ".join(evaluation.verdict(record)),
        means,
        record,
        report,
        table_file,
    )
