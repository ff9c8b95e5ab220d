"""What each release has stored still opens, whole. Only public commands are used, so no refactor changes this."""

import json
import shutil
from pathlib import Path

import pytest
from support.runs import Output, assert_same_weights, read_lines

from tt_ext import api
from tt_ext.answers.answering import Answerer
from tt_ext.answers.generate import generate
from tt_ext.cli import main
from tt_ext.config.loading import load_config
from tt_ext.training import distill
from tt_ext.training.replay import replay


@pytest.fixture(autouse=True, params=sorted(path.name for path in Path(__file__).parent.glob("v*")))
def _in_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "stored"))


# The defaults of the time, which config.yaml leaves out and run.json lists only in part.
THEN = ("kd_ratio=0.5", "lr_scheduler=null", "clip_grad_norm=null", "model.lora_alpha=4")
THEN += ("model.lora_attn_modules=[q_proj,v_proj,output_proj]",)


def trained(folder, *overrides):
    distill("config.yaml", [f"output_dir={folder}", *overrides])
    return Output(Path(folder))


def test_the_checkpoint_resumes_to_the_weights_of_an_unbroken_run(capsys):
    resumed = trained("run", "max_steps=5", "resume_from_checkpoint=True")
    assert "Resuming from run/checkpoints/step_3" in capsys.readouterr().out
    assert_same_weights(resumed, straight := trained("straight", "max_steps=5", *THEN), 1e-4)
    # The run.json that this version has written keeps them too.
    again = [trained(x.folder, "max_steps=6", "resume_from_checkpoint=True") for x in (resumed, straight)]
    assert_same_weights(*again, 1e-4)


def test_it_exports_evaluates_and_replays_under_the_defaults_of_its_time():
    then = trained("then", *THEN)
    main(["export", "run", "--to", "exported/final"])
    assert_same_weights(Output(Path("exported")), then, 1e-4)
    scores = [
        api.evaluate("config.yaml", {"output_dir": x, "generate.max_new_tokens": 2}).record["scores"]["after"]
        for x in ("run", "then")
    ]
    assert scores[0]["perplexity"] == pytest.approx(scores[1]["perplexity"], rel=1e-4)
    healthy = trained("healthy", *THEN, "guard.inject.fault=null").steps[1]
    replayed = replay(Path("run/incidents/step_2"), ["guard.inject.fault=null"]).metrics
    assert (replayed.loss, replayed.grad_norm) == pytest.approx(
        (healthy["loss"], healthy["grad_norm"]), rel=1e-4
    )


def test_the_caches_teach():
    live = trained("live").steps[0]["kd_loss"]
    assert trained("a", "teacher_cache=exact").steps[0]["kd_loss"] == pytest.approx(live, rel=1e-4)
    assert 0 < trained("b", "teacher_cache=top_k").steps[0]["kd_loss"] < live


def test_the_incident_replays():
    main(["replay", "run/incidents/step_2"])
    assert ": student forward\n" in Path("run/incidents/step_2/bug_report.md").read_text()


def test_the_report_shows_the_run():
    main(["report", "run"])
    page = Path("run/report.html").read_text()
    assert all(part in page for part in ("Step 2, skipped.", "top-1 agreement", "3 of 3"))


@pytest.mark.parametrize("_in_a_copy", ["v5"], indirect=True)
def test_generate_goes_on(capsys):
    """tests/answers resumes generate_v1, of the release before."""
    generate(load_config("config.yaml", ["data=prompts.jsonl"]))
    assert "Resuming: 3 of 6" in capsys.readouterr().out
    assert read_lines("answers.jsonl") == read_lines("expected.jsonl")


@pytest.mark.parametrize("_in_a_copy", ["v5"], indirect=True)
def test_the_manifest_tells_an_export_from_the_users_files():
    Path("run/adapter/LICENSE").write_text("MIT")
    trained("run", "max_steps=5", "resume_from_checkpoint=True")
    assert Path("run/adapter/LICENSE").is_file() and not Path("run/kept_from_adapter").exists()


@pytest.mark.parametrize("_in_a_copy", ["v5"], indirect=True)
def test_an_evaluation_opens_and_its_answers_are_not_generated_again(monkeypatch):
    shutil.copytree(Path(__file__).with_name("evaluation_v3"), "run", dirs_exist_ok=True)
    stored = json.loads(Path("run/evaluation.json").read_text())
    main(["report", "run"])
    assert stored["verdict"]["sentences"][0] in Path("run/report.html").read_text()
    monkeypatch.setattr(Answerer, "answer", None)
    (row,) = api.evaluate("config.yaml").record["generations"]
    assert [row | {"origin": "chats.jsonl, row 3"}] == stored["generations"]
