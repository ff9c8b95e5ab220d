import json
import math
import shutil
from pathlib import Path
from unittest import mock

import pytest
import transformers
from support.answers import MAX_NEW_TOKENS, greedy
from support.runs import CONFIG, Output, chat, demo_chats, edit_json, edit_weights
from support.templates import system, template_text, toy_for, user

from tt_ext.answers.evaluate import evaluate
from tt_ext.answers.results import wilson_interval
from tt_ext.cli import main
from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.guard.toys import TOKENS, write_toy
from tt_ext.runtime.files import FolderLost

CHATS = [row["messages"][:1] for row in demo_chats(6)]
QUESTIONS = [messages[0]["content"] for messages in CHATS]
LAST_LETTER = "answer_pattern=[a-z]"


def evaluated(run, rows, *overrides, cached=False):
    settings = [f"val_{run.data(rows, 'held_out.jsonl')}", run.data(demo_chats(12)[8:]), *overrides]
    settings += [run.cache(*settings)] if cached else []
    folder = run(*settings, "optimizer.lr=0.002").folder
    evaluate(
        load_config(CONFIG, run.toys.settings(folder, *settings, f"generate.max_new_tokens={MAX_NEW_TOKENS}"))
    )
    return folder, json.loads((folder / "evaluation.json").read_text())


def last_letter(text):
    return next((letter for letter in reversed(text) if "a" <= letter <= "z"), None)


def test_answers_are_transformers_and_are_scored_against_each_kind_of_reference(run):
    taught = greedy(run.toys.teacher, CHATS)
    references = [f"<b>{last_letter(each.content) or 'q'}" for each in taught[:4]]
    references[3] = "Long. " * 300 + references[3]  # `max_seq_len` cuts its end off.
    rows = [chat(QUESTIONS[0], references[0]), chat(QUESTIONS[1], references[1])]
    rows += [{"prompt": QUESTIONS[2], "reference": references[2]}, chat(QUESTIONS[3], references[3])]
    rows += [chat(QUESTIONS[4], "12"), {"prompt": QUESTIONS[5]}]
    folder, record = evaluated(run, rows, LAST_LETTER)
    assert [row["reference"] for row in record["generations"]] == [*references, "12", None]
    for name, model in {
        "before": run.toys.student,
        "after": folder / "final",
        "teacher": run.toys.teacher,
    }.items():
        expected, scores = greedy(model, CHATS), record["answers"][name]
        assert [row[name] for row in record["generations"]] == [each.text for each in expected]
        assert scores["stop_rate"] == pytest.approx(sum(each.stopped for each in expected) / 6)
        assert scores["length"] == pytest.approx(sum(each.length for each in expected) / 6)
        hits = sum(last_letter(x.content) == text[-1] for x, text in zip(expected, references, strict=False))
        assert scores["exact_match"] == {"rate": hits / 4, "interval": wilson_interval(hits, 4), "of": 4}
    assert (
        record["answers"]["teacher"]["exact_match"]["rate"]
        > record["answers"]["before"]["exact_match"]["rate"]
    )
    assert "matches nothing in 1 of 5 reference answers" in record["notes"][0]
    page = (folder / "report.html").read_text()
    assert all(
        part in page for part in ("exact match, of 4", "teacher (right)", "&lt;b&gt;", "by exact match")
    )


def test_prompts_alone_and_a_teacher_prompt(run):
    rows = [{"prompt": text} for text in QUESTIONS[:3]]
    _, record = evaluated(run, rows, "teacher_prompt=Be terse.", LAST_LETTER)
    for name, chats in {
        "before": CHATS[:3],
        "teacher": [[system("Be terse."), *c] for c in CHATS[:3]],
    }.items():
        expected = greedy(run.toys.teacher if name == "teacher" else run.toys.student, chats)
        assert [row[name] for row in record["generations"]] == [each.text for each in expected]
    prompted = greedy(run.toys.student, [[system("Be terse."), *c] for c in CHATS[:3]])
    assert [row["before_with_prompt"] for row in record["generations"]] == [each.text for each in prompted]
    assert "the untrained student with teacher_prompt, by chrF to the teacher" in str(record["verdict"])
    assert record["scores"] == {}
    assert "teacher_match" in record["answers"]["after"]
    assert [note.partition(" left out")[0] for note in record["notes"]] == [
        "Perplexity, KL and top-1 agreement are",
        "Exact match is",
    ]


def test_a_teacher_with_another_tokenizer_answers_with_its_own(run):
    teacher = write_toy(run.root / "bytes", seed=2)
    tokenizer = toy_for(template_text("phi3"), teacher)
    edit_json(
        teacher / "generation_config.json", lambda config: config.update(eos_token_id=tokenizer.stop_tokens)
    )
    edit_json(teacher / "config.json", lambda config: config.update(eos_token_id=None))
    # The toy's head is wider than this tokenizer.
    unused = range(len(tokenizer.hf), TOKENS)
    folder, record = evaluated(run, demo_chats(2), f"teacher={teacher}", "teacher_alignment=bytes")
    expected = greedy(teacher, CHATS[:2], suppress_tokens=list(unused))
    assert [row["teacher"] for row in record["generations"]] == [each.text for each in expected]
    validations = Output(folder).validations
    assert record["scores"] == {
        name: pytest.approx(
            {"perplexity": math.exp(line["val_class_loss"]), "kl": line["val_kd_loss"]}, rel=1e-4
        )
        for name, line in zip(("before", "after"), validations, strict=True)
    }
    assert "need one vocabulary" in record["notes"][0]


def test_a_top_k_cache_and_a_pattern_that_matches_nothing_say_what_is_missing(run):
    rows = [chat(QUESTIONS[0], "Yes."), {"text": "Plain text has no prompt."}]
    _, record = evaluated(run, rows, "teacher_cache_top_k=4", r"answer_pattern=\d", cached=True)
    assert {name: list(row) for name, row in record["scores"].items()} == {
        "before": ["perplexity"],
        "after": ["perplexity"],
    }
    assert list(record["answers"]) == ["before", "after"]
    causes = "top-k cache", "cannot generate", "1 of 2 held-out rows are plain text", "matches no reference"
    assert all(cause in note for cause, note in zip(causes, record["notes"], strict=True))


def scored(run, folder, *settings):
    evaluate(load_config(CONFIG, run.toys.settings(folder, "generate.max_new_tokens=1", *settings)))
    return json.loads((folder / "evaluation.json").read_text())


def test_trained_prompts_are_not_asked_and_other_settings_are_named(run):
    rows = [chat(QUESTIONS[0], "The true answer."), chat(QUESTIONS[1], "Yes."), {"prompt": QUESTIONS[2]}]
    training = [chat(QUESTIONS[0], "The teacher's.", "And?", "More."), chat(QUESTIONS[2], "No.")]
    settings = f"val_{run.data(rows, 'held_out.jsonl')}", run.data(training), "max_steps=1"
    folder = run(*settings, "teacher_prompt=Be terse.").folder
    record = scored(run, folder, *settings)
    changed, trained = record["notes"]
    assert ": teacher_prompt was 'Be terse.', and is None." in changed
    assert trained.startswith("2 of 3 held-out prompts are also in the training data")
    assert [row["reference"] for row in record["generations"]] == ["Yes."]


def test_a_fraction_of_several_samples_of_a_prompt_has_no_prompt_to_ask(run):
    settings = run.data([chat("Why?", f"Sample {n}.") for n in range(4)]), "val_data=0.25"
    record = scored(run, run(*settings).folder, *settings, LAST_LETTER)
    assert (record["documents"], record["answers"], record["generations"]) == (1, {}, [])


@pytest.mark.parametrize("override", ["dataset.train_on_input=False", "dataset.train_on_input=True"])
def test_a_prompt_is_the_generation_prompt_whatever_answer_the_row_has(run, override):
    template = run.root / "qwen3.jinja"
    template.write_text(template_text("qwen3"))
    rows = [chat("A?", "Yes."), chat("B?", "<think>\nHm.\n</think>\n\nNo."), {"prompt": "C?"}]
    _, record = evaluated(run, rows, f"tokenizer.chat_template={template}", override, LAST_LETTER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.toys.student)
    options = {"chat_template": template.read_text(), "add_generation_prompt": True, "tokenize": False}
    assert [row["prompt"] for row in record["generations"]] == [
        tokenizer.apply_chat_template([user(text)], **options) for text in ("A?", "B?", "C?")
    ]
    assert record["answers"]["after"]["exact_match"]["of"] == 2


def test_the_rows_that_the_run_held_out_are_scored_or_it_is_refused(run, capsys):
    rows = [chat(f"Question {n}?", f"Answer {n}.") for n in range(12)]
    settings = run.data(rows), "val_data=0.34"
    output = run(*settings)

    def references(*overrides):
        return {row["reference"] for row in scored(run, output.folder, *settings, *overrides)["generations"]}

    capsys.readouterr()
    record = scored(run, output.folder, *settings)
    assert "warning" not in "".join(capsys.readouterr()).lower()
    loss = output.validations[0]["val_class_loss"]
    assert math.log(record["scores"]["before"]["perplexity"]) == pytest.approx(loss, rel=1e-5)
    held_out = {row["reference"] for row in record["generations"]}
    assert len(held_out) == 4
    run.data([*rows, *(chat(f"New {n}?", "New.") for n in range(5))])
    assert references() == held_out
    assert len(fewer := references("val_data=0.17")) == 2
    assert fewer < held_out
    for edited in (rows[::-1], rows[1:]):
        run.data(edited)
        with pytest.raises(UserError, match="held out cannot be found: the data has changed"):
            references()


def test_another_base_model_is_refused_and_a_moved_one_is_not(run):
    student = shutil.copytree(run.toys.student, run.root / "student")
    folder = run("val_data=0.02", f"student={student}").folder
    shutil.rmtree(folder / "checkpoints")
    edit_weights(student, lambda weights: weights["model.norm.weight"][-1:].add_(1))
    with pytest.raises(UserError, match=r"began with another model.*has other weights"):
        scored(run, folder, "val_data=0.02", f"student={student}")
    assert scored(run, folder, "val_data=0.02")["scores"]


@pytest.mark.parametrize("version", ["v1", "v4"])
def test_a_run_of_each_release_is_scored_on_its_own_base_and_rows(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "formats" / version, tmp_path / "stored"))
    file = Path("run/evaluation.json")
    expected = json.loads(file.read_text())
    config = load_config("config.yaml", ["generate.max_new_tokens=1"], of_run=True)  # as the command does
    evaluate(config)
    assert json.loads(file.read_text())["scores"] == {
        name: pytest.approx(row, rel=1e-3) for name, row in expected["scores"].items()
    }
    data = Path(config.dataset["source"])
    first, *rest = data.read_text().splitlines(keepends=True)
    data.write_text("".join([first, *rest[1:], rest[0]]))
    with pytest.raises(UserError, match="held out cannot be found"):
        evaluate(config)
    edit_weights(Path("student"), lambda weights: weights["model.norm.weight"].add_(1))
    with pytest.raises(UserError, match="began with another model"):
        evaluate(config)


def test_the_exported_step_is_scored_and_not_the_last(run):
    settings = "val_data=0.02", "optimizer.lr=0.01", "run_val_every_n_steps=1", "save_every_n_steps=1"
    output = run(*settings)
    losses = [line["val_class_loss"] for line in output.validations]
    assert losses[1] != pytest.approx(losses[2], rel=1e-3)
    shutil.rmtree(output.folder / "final")
    edit_json(output.folder / "run.json", lambda record: record.update(exported_step=1))

    def loss():
        return math.log(scored(run, output.folder, *settings)["scores"]["after"]["perplexity"])

    assert loss() == pytest.approx(losses[1], rel=1e-5)
    for choice, step in {"last": 2, "1": 1, "best": losses.index(min(losses[1:]))}.items():
        record = scored(run, output.folder, *settings, f"evaluate.checkpoint={choice}")
        assert record["step"] == step
        assert math.log(record["scores"]["after"]["perplexity"]) == pytest.approx(losses[step], rel=1e-5)
    with pytest.raises(UserError, match=r"evaluate.checkpoint is 7.*best, last, 1, 2"):
        scored(run, output.folder, *settings, "evaluate.checkpoint=7")
    with pytest.raises(UserError, match="lora_alpha"):
        scored(run, output.folder, *settings, "model.lora_alpha=1")
    main(["export", str(output.folder), "--step", "1", "--to", str(output.folder / "final")])
    shutil.rmtree(output.folder / "checkpoints/step_1")
    assert loss() == pytest.approx(losses[1], rel=1e-5)


def test_no_file_of_the_users_or_of_another_process_is_replaced(run):
    folder = run("val_data=0.02").folder
    for file in (folder / "evaluation.json", folder / "report.html"):
        file.write_text('{"mine": 1}')
        with pytest.raises(UserError, match="not one of tt_ext's files"):
            scored(run, folder, "val_data=0.02")
        assert file.read_text() == '{"mine": 1}'
        file.unlink()

    def meanwhile(*_arguments):
        with pytest.raises(UserError, match="Another run is using"):
            scored(run, folder, "val_data=0.02")
        shutil.rmtree(folder)
        folder.mkdir()

    with (
        mock.patch("tt_ext.answers.measuring.Measurer.remove_large_files", meanwhile),
        pytest.raises(FolderLost),
    ):
        scored(run, folder, "val_data=0.02")
    assert not list(folder.iterdir())


def test_a_bad_pattern_is_refused_before_anything_loads(tmp_path):
    with pytest.raises(UserError, match="not a regular expression"):
        evaluate(load_config(CONFIG, [f"output_dir={tmp_path}", "answer_pattern=(a"]))


def test_wilson_intervals():
    assert wilson_interval(81, 263) == pytest.approx([0.2553, 0.3662], abs=1e-4)
    assert wilson_interval(0, 20) == pytest.approx([0, 0.1611], abs=1e-4)


def test_a_stored_evaluation_of_version_2_opens(tmp_path):
    formats = Path(__file__).parents[1] / "formats"
    folder = shutil.copytree(formats / "v4/run", tmp_path / "run")
    shutil.copyfile(formats / "evaluation_v2/evaluation.json", folder / "evaluation.json")
    main(["report", str(folder)])
    page = (folder / "report.html").read_text()
    assert all(
        part in page for part in ("top-1 agreement", "answers that stop", "95% interval", "<b>reference")
    )
