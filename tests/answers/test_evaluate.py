import json
import math
import shutil
from pathlib import Path

import pytest
from support.answers import MAX_NEW_TOKENS, greedy
from support.runs import CONFIG, Output, chat, demo_chats, edit_json
from support.templates import system, template_text, toy_for

from tt_ext.cli import main
from tt_ext.commands.drill.toys import TOKENS, write_toy
from tt_ext.commands.evaluate.answers import wilson_interval
from tt_ext.commands.evaluate.command import evaluate
from tt_ext.config.loading import load_config
from tt_ext.errors import UserError

CHATS = [row["messages"][:1] for row in demo_chats(6)]
QUESTIONS = [messages[0]["content"] for messages in CHATS]
LAST_LETTER = "answer_pattern=[a-z]"


def evaluated(run, rows, *overrides, cached=False):
    settings = [f"val_{run.data(rows, 'held_out.jsonl')}", run.data(demo_chats(12)[8:]), *overrides]
    settings += [run.cache(*settings)] if cached else []
    folder = run(*settings, "optimizer.lr=0.02").folder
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
    assert all(part in page for part in ("exact match, of 4", "teacher (right)", "&lt;b&gt;", "went from"))


def test_prompts_alone_and_a_teacher_prompt(run):
    rows = [{"prompt": text} for text in QUESTIONS[:3]]
    _, record = evaluated(run, rows, "teacher_prompt=Be terse.", LAST_LETTER)
    for name, chats in {
        "before": CHATS[:3],
        "teacher": [[system("Be terse."), *c] for c in CHATS[:3]],
    }.items():
        expected = greedy(run.toys.teacher if name == "teacher" else run.toys.student, chats)
        assert [row[name] for row in record["generations"]] == [each.text for each in expected]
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


def test_trained_prompts_and_forgotten_overrides_are_named(run):
    rows = [chat(QUESTIONS[0], "The true answer."), chat(QUESTIONS[1], "Yes."), {"prompt": QUESTIONS[2]}]
    training = [chat(QUESTIONS[0], "The teacher's.", "And?", "More."), chat(QUESTIONS[2], "No.")]
    settings = f"val_{run.data(rows, 'held_out.jsonl')}", run.data(training), "max_steps=1"
    folder = run(*settings, "teacher_prompt=Be terse.").folder
    evaluate(load_config(CONFIG, run.toys.settings(folder, *settings, "generate.max_new_tokens=1")))
    changed, trained = json.loads((folder / "evaluation.json").read_text())["notes"]
    assert ": teacher_prompt was 'Be terse.', and is None." in changed
    assert trained.startswith("2 of 3 held-out prompts are also in the training data")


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
        part in page for part in ("top-1 agreement", "answers that stop", "95% interval", "<th>reference")
    )
