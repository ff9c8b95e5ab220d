import shutil

import pytest
from support.runs import ALL_WEIGHTS, chat, edit_json, inject

from tt_ext.cli import main
from tt_ext.errors import UserError
from tt_ext.training.replay import replay


def incident(run, fault, *overrides, step=2):
    output = run(inject(fault, step=step), f"max_steps={step}", "batch_size=2", *overrides)
    return output.folder / f"incidents/step_{step}"


@pytest.mark.parametrize(
    ("fault", "cause", "module"),
    [
        ("teacher_nan", "teacher_forward", "layers.0"),
        ("student_nan", "student_forward", "layers.1"),
        ("backward_nan", "student_backward", "layers.1"),
        ("fast_attention", "fast_attention", "layers.0.attn"),
        ("poisoned_document", "document", "layers.1"),
        ("gradient_inf", "gradient", None),
        ("one_off", "one_off", None),
    ],
)
def test_it_names_the_injected_cause_and_the_first_bad_module(run, fault, cause, module):
    diagnosis = replay(incident(run, fault))
    assert diagnosis.cause == cause
    assert (diagnosis.first_bad_module and diagnosis.first_bad_module.module) == module


def test_it_reproduces_the_figures_with_dropout_and_trained_weights(run):
    output = run(inject("spike", step=10), "max_steps=10", "model.lora_dropout=0.3", "optimizer.lr=0.01")
    metrics = replay(output.folder / "incidents/step_10").metrics
    assert (metrics.loss, metrics.grad_norm) == (output.steps[-1]["loss"], output.steps[-1]["grad_norm"])


def test_it_varies_one_thing_at_a_time_and_writes_a_report_in_which_text_stays_text(run, capsys):
    rows = [chat("```\n# <b>", f"````\x1b[2J {n}") for n in range(3)]
    folder = incident(
        run, "poisoned_document", run.data(rows, "````.jsonl"), "dtype=bf16", "teacher_prompt=Secret"
    )
    capsys.readouterr()
    main(["replay", str(folder)])
    said = capsys.readouterr().out
    for trial in ("as it ran", "plain attention", "reference loss", "in fp32", "row 1", "row 3", "Verdict: "):
        assert trial in said
    report = (folder / "bug_report.md").read_text()
    assert "\n`````text\n" in report
    assert "<b>" not in report and "Secret" not in report  # It is meant to be posted.


def test_it_moves_to_another_machine(run, toys, tmp_path):
    student = shutil.copytree(toys.student, tmp_path / "there")
    folder = incident(run, "student_nan", f"student={student}", ALL_WEIGHTS)
    student.rename(tmp_path / "here")
    with pytest.raises(UserError, match="not the student that this incident came from"):
        replay(folder, [f"student={toys.teacher}"])
    assert replay(folder, [f"student={tmp_path / 'here'}"]).cause == "student_forward"


@pytest.mark.parametrize("key", ["kd_loss", "model", "teacher_checkpointer"])
def test_a_strangers_incident_chooses_no_code(run, tmp_path, key):
    folder, block = incident(run, "student_nan"), {"_component_": "os.mkdir", "path": str(tmp_path / "made")}
    edit_json(folder / "incident.json", lambda record: record["config"].update({key: block}))
    with pytest.raises(UserError, match="--trust-components"):
        replay(folder)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", ["incident.json", "batch.safetensors", "weights-00001.safetensors"])
def test_a_file_that_is_cut_short_is_named(run, name):
    file = incident(run, "student_nan") / name
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(UserError, match=name):
        replay(file.parent)


def test_it_gives_the_teacher_its_own_view_of_each_document(run):
    output = run(inject("one_off", step=1), "max_steps=1", "teacher_prompt=Answer in French.")
    assert all(entry["teacher_tokens"] > entry["tokens"] for entry in output.incident(1)["documents"])
    metrics = replay(output.folder / "incidents/step_1").metrics
    assert metrics.terms["kd_loss"] == pytest.approx(output.steps[0]["kd_loss"], rel=1e-6)


@pytest.mark.parametrize("role", ["student", "teacher"])
def test_a_model_that_has_changed_since_is_refused(run, toys, tmp_path, role):
    model = shutil.copytree(getattr(toys, role), tmp_path / role)
    folder = incident(run, "student_nan", f"{role}={model}")
    edit_json(model / "config.json", lambda fields: fields.update(rms_norm_eps=0.1))
    with pytest.raises(UserError, match=rf"(?s)not the {role} that this incident came from.*rms_norm_eps"):
        replay(folder)
    assert replay(folder, [f"{role}={getattr(toys, role)}"]).cause == "student_forward"


def test_it_replaces_its_own_report_and_keeps_one_that_was_edited(run):
    folder = incident(run, "student_nan")
    replay(folder), replay(folder)
    (report,) = folder.glob("*.md")
    report.write_text("my notes")
    replay(folder)
    assert report.read_text() == "my notes"
    assert "## Verdict" in (folder / "bug_report_2.md").read_text()
