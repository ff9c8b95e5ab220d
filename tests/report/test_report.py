import json
from html.parser import HTMLParser

import pytest
import torch
from support import oracle
from support.processes import TUNE, execute
from support.runs import CONFIG, chat, demo_chats, inject

from tt_ext.answers.evaluate import evaluate
from tt_ext.cli import main
from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.report.charts import CHARTS, COLOURS

MARKUP = '</pre><script>alert(1)</script><img src="x">{{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_one_page_holds_the_run_and_text_stays_text(run):
    data = run.data([chat(MARKUP, f"Answer {n}") for n in range(5)])
    output = run(data, "val_data=0.2", inject("poisoned_document", step=2), "max_steps=3", into="a<b>")
    page = Page(output.folder / "report.html")
    assert page.tags.count("svg") == len(CHARTS) - 5  # No router loss, MFU, alignment or on-policy figures.
    assert MARKUP in page.text
    assert output.incident(2)["verdict"] in page.text
    assert ("id", "incident-mark-2") in page.attributes
    assert not {"script", "img", "link"} & set(page.tags)
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))


def test_on_policy_figures_are_drawn_and_shown(run, capsys):
    output = run("on_policy={fraction: 0.5, max_new_tokens: 4}")
    assert "On-policy answers that stop" in Page(output.folder / "report.html").text
    assert f"TFLOP/s, length {output.steps[-1]['completion_length']:.0f}" in capsys.readouterr().err


def test_the_page_has_the_kl_of_fp8(run):
    folder = run("fp8_matmul=teacher", "max_steps=1").folder
    measured = json.loads((folder / "run.json").read_text())["fp8"]["teacher"]
    assert f"{measured['kl']:.2g}{measured['top1_agreement']:.1%}" in Page(folder / "report.html").text


def test_a_run_that_the_guard_stops_has_a_report(run):
    with pytest.raises(UserError, match=r"guard\.fatal"):
        run(inject("teacher_nan"), "guard.fatal=True", into="run")
    assert "Step 1, stopped." in Page(run.root / "run/report.html").text


def test_several_runs_overlay(run, tmp_path):
    folders = [str(run().folder) for _ in range(2)]
    main(["report", *folders, "--output", str(tmp_path / "both.html")])
    first_chart = (tmp_path / "both.html").read_text().partition("<svg")[2].partition("</svg>")[0]
    assert [colour in first_chart for colour in COLOURS[:3]] == [True, True, False]


@pytest.mark.slow
def test_evaluate_scores_as_transformers_does(run, toys):
    rows = demo_chats(4)
    held_out = f"val_{run.data(rows)}"
    folder = run(held_out, "optimizer.lr=0.01").folder
    said = execute(
        [
            *TUNE,
            "tt_ext/evaluate",
            "--config",
            CONFIG,
            *toys.settings(folder, held_out, "generate.max_new_tokens=4"),
        ]
    )
    record = json.loads((folder / "evaluation.json").read_text())
    theirs, targets = oracle.supervised_logits(oracle.load(toys.teacher), toys.student, rows)
    for name, model in {"before": toys.student, "after": folder / "final", "teacher": toys.teacher}.items():
        ours, _ = oracle.supervised_logits(oracle.load(model), toys.student, rows)
        expected = {
            "perplexity": torch.nn.functional.cross_entropy(ours, targets).exp().item(),
            "kl": oracle.divergence(ours, theirs).mean().item(),
            "agreement": (ours.argmax(-1) == theirs.argmax(-1)).double().mean().item(),
        }
        assert record["scores"][name] == pytest.approx(expected, rel=1e-5)
    assert [list(row) for row in record["generations"]] == [
        ["origin", "prompt", "reference", "before", "after", "teacher", "scores"]
    ] * 4
    assert "top-1 agreement" in said
    assert "with all answers" in Page(folder / "report.html").text


def test_evaluate_refuses_rows_that_the_run_trained_on(run, toys):
    folder = run("val_data=0.1").folder
    with pytest.raises(UserError, match="it trained on some of those rows"):
        evaluate(load_config(CONFIG, toys.settings(folder, "val_data=0.5")))
