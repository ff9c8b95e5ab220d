"""`teacher=null kd_ratio=0` is plain fine-tuning."""

import json
import math
import shutil

import pytest
from support import oracle
from support.runs import ALL_WEIGHTS, CONFIG, PLAIN_SGD, assert_same_weights, demo_chats, edit_json, inject

from tt_ext.answers.evaluate import evaluate
from tt_ext.cli import main
from tt_ext.config.loading import load_config
from tt_ext.config.shipped import shipped_configs
from tt_ext.errors import UserError

NO_TEACHER = ("teacher=null", "kd_ratio=0")
ROWS = demo_chats(2)


@pytest.mark.parametrize(
    "override",
    ["kd_loss.chunk_size=7", inject("one_off"), "loss={label_smoothing: 1.0e-12}"],
    ids=["fused", "safe", "whole"],
)
def test_a_step_is_that_of_transformers(run, toys, override):
    figures, gradients = oracle.step(toys.student, toys.student, ROWS, ratio=0)
    output = run(*NO_TEACHER, ALL_WEIGHTS, *PLAIN_SGD, run.data(ROWS), "max_steps=1", override)
    oracle.assert_took_step(output, toys.student, (figures, gradients))


def test_the_other_commands_work(run, toys, capsys):
    given = (*NO_TEACHER, "val_data=0.1", inject("student_nan", step=2), "max_steps=3")
    run(*given, "max_steps=2", into="run")
    output = run(*given, "resume_from_checkpoint=True", into="run")
    assert_same_weights(output, run(*given))

    main(["replay", str(output.folder / "incidents/step_2")])
    assert ": student forward\n" in (output.folder / "incidents/step_2/bug_report.md").read_text()

    settings = toys.settings(output.folder, *given)
    evaluate(load_config(CONFIG, settings))
    scores = json.loads((output.folder / "evaluation.json").read_text())["scores"]
    before, after = (math.exp(output.validations[index]["val_loss"]) for index in (0, -1))
    assert scores == {
        "before": {"perplexity": pytest.approx(before, rel=1e-4)},
        "after": {"perplexity": pytest.approx(after, rel=1e-4)},
    }

    main(["export", str(output.folder), "--to", str(run.root / "exported")])
    assert (run.root / "exported").is_dir()

    capsys.readouterr()
    main(["check", "--config", CONFIG, "--json", *toys.settings(run.root / "new", *NO_TEACHER)])
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert {check["name"]: check["status"] for check in checks if check["status"] != "ok"} == {}


def test_every_shipped_config_takes_it():
    for file in shipped_configs().values():
        if not load_config(file).prune.is_asked_for:  # Such a student is cut out of the teacher.
            assert not load_config(str(file), [*NO_TEACHER, "on_policy.fraction=0"]).has_teacher


@pytest.mark.parametrize(
    ("override", "way_out"),
    [
        ("kd_ratio=0.5", "kd_ratio=0"),
        ("on_policy.fraction=0.5", "on_policy.fraction=0"),
        ("teacher_cache=cache", "teacher_cache=null"),
    ],
)
def test_what_needs_a_teacher_is_refused(override, way_out):
    with pytest.raises(UserError, match=f"For plain fine-tuning, add {way_out}\\. "):
        load_config(CONFIG, [*NO_TEACHER, override])


def test_a_base_student_needs_a_template_for_chats(run, toys):
    base = shutil.copytree(toys.student, run.root / "base")
    (base / "chat_template.jinja").unlink(missing_ok=True)
    edit_json(base / "tokenizer_config.json", lambda config: config.pop("chat_template", None))
    with pytest.raises(UserError, match=r"Pass tokenizer\.chat_template=FILE"):
        run(*NO_TEACHER, f"student={base}")
