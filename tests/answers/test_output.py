"""The columns that `generate` keeps, and its summary."""

from pathlib import Path

import pytest
from support.answers import scripted
from support.runs import CONFIG, assert_same_weights, read_lines

from tt_ext import api
from tt_ext.answers.journal import Entry
from tt_ext.answers.summary import Summary
from tt_ext.data.chat import layouts


def generate(run, texts, *overrides):
    output = f"generate.output={run.root / 'answers.jsonl'}"
    with scripted(run.toys.teacher, [f"{text}<|im_end|>" for text in texts]):
        return api.generate(CONFIG, run.toys.settings(run.root / "unused", output, *overrides))


def test_other_columns_are_kept_as_they_are(run):
    (run.root / "rows.jsonl").write_text(
        '{"ID": "007", "prompt": "Why?", "price": 1.50, "note": null, "meta": {"n": [12345678901234567890]}}\n'
        '{"ID": "008", "prompt": "Skip", "label": false}\n'
        '{"ID": "009", "prompt": "How?", "reference": "So.", "teacher_prompt": "Hush.", "system": "Be brief."}\n'
    )
    result = generate(run, "abcd", f"data={run.root / 'rows.jsonl'}", "generate.samples=2")
    first = {"ID": "007", "price": 1.5, "note": None, "meta": {"n": [12345678901234567890]}}
    kept = [{key: x for key, x in row.items() if key != "messages"} for row in read_lines(result.output)]
    assert kept == [first] * 2 + [{"ID": "009", "reference": "So."}] * 2
    assert '"price": 1.50,' in result.output.read_text()


def test_no_kept_column_changes_what_is_trained(run):
    names = {*layouts.RESERVED, *layouts.REFERENCES, "context", "source_system"} - {"teacher_prompt"}
    names -= {
        "teacher_id",
        "chat_template_kwargs",
        "label",
        "kto_tag",
    }  # These are read whatever `columns` says.
    rows = [{"q": "Why?", "Label": 0} | dict.fromkeys(sorted(names), "other")] * 2
    result = generate(run, ["Because.", "So."], run.data(rows), "dataset.columns.prompt=q")
    written = read_lines(result.output)
    assert len(written[0]) == len(rows[0]) and written[0]["source_Label"] == 0
    bare = run.data([{"messages": row["messages"]} for row in written], "bare.jsonl")
    assert_same_weights(run(f"data={result.output}"), run(bare))


def test_the_summary(run, capsys):
    texts = ["Yes.", "Yes. ", "No.", "Yes.", "and so on " * 12, ""]
    result = generate(run, texts, run.data([{"prompt": f"Is it {n}?", "id": n} for n in range(6)]))
    assert (result.written, result.duplicates, result.repetitive, result.left_out) == (5, 2, 1, {"empty": 1})
    assert result.lengths["min"] <= result.lengths["median"] < result.lengths["mean"] < result.lengths["max"]
    assert len(result.examples) == 3 and all(row in read_lines(result.output) for row in result.examples)
    assert "Warning: 2 of 5 answers are duplicates" in (said := capsys.readouterr().out)
    assert "at least 3 times: 'Yes.'" in said


def test_the_summary_of_many_answers_is_an_estimate_in_bounded_memory(monkeypatch):
    monkeypatch.setattr("tt_ext.answers.summary._MOST_TRACKED", 1000)
    summary = Summary()
    for number in range(20_000):
        summary.add(Entry(number, 0, {}, {"content": str(number // 2)}, None, 1, True, False, False), "{}")
    result = summary.result(Path(), {})
    assert result.duplicates_are_estimated and result.duplicates == pytest.approx(10_000, rel=0.1)
    assert len(summary._hashes) <= 1000
