import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from support.families import write_tiny
from support.runs import ALL_WEIGHTS, demo_chats, edit_json, weights_in, write_lines

from tt_ext.cli import main
from tt_ext.report.model_card import write_model_card


@pytest.mark.parametrize("trained", [ALL_WEIGHTS, "save_adapter_weights_only=True"])
def test_any_checkpoint_becomes_the_model_that_a_run_ending_there_exports(run, trained):
    settings = (
        run.data(demo_chats(6)),
        "val_data=0.3",
        "run_val_every_n_steps=1",
        "keep_last_n_checkpoints=null",
        trained,
    )
    output = run(*settings, "max_steps=3")
    best = min(output.validations[1:], key=lambda line: line["val_loss"])["step"]
    for choice, step in {"1": 1, "best": best}.items():
        target = run.root / f"exported_{choice}"
        main(["export", str(output.folder), "--step", choice, "--to", str(target)])
        expected = run(*settings, f"max_steps={step}", "save_adapter_weights_only=False").weights
        torch.testing.assert_close(weights_in(target), expected, rtol=0, atol=0)
    assert transformers.AutoTokenizer.from_pretrained(target).chat_template
    card = ModelCard.load(target / "README.md")
    assert (card.data.library_name, card.data.base_model) == ("transformers", None)
    assert f"{output.validations[best]['val_loss']:.4f} at step {best}" in card.text
    assert str(run.root) not in card.content
    assert str(run.toys.student.parent) not in card.content


def assert_exports_final(output, target):
    main(["export", str(output.folder), "--to", str(target)])
    for file in (output.folder / "final").glob("[!.]*"):
        assert (target / file.name).read_bytes() == file.read_bytes(), file.name


def test_an_export_needs_no_teacher(run):
    teacher = shutil.copytree(run.toys.teacher, run.root / "teacher")
    output = run(run.data(demo_chats(2)), f"teacher={teacher}", "max_steps=1")
    shutil.rmtree(teacher)
    assert_exports_final(output, run.root / "model")


@pytest.mark.parametrize("alignment", ["null", "bytes"])
def test_a_student_with_no_template_is_exported_with_the_one_that_it_learned(run, alignment):
    student = shutil.copytree(run.toys.student, run.root / "student")
    (student / "chat_template.jinja").unlink()
    output = run(
        run.data(demo_chats(2)), f"student={student}", f"teacher_alignment={alignment}", "max_steps=1"
    )
    assert_exports_final(output, run.root / "model")


def test_the_model_card_keeps_names_as_text_and_links_a_hub_base(run):
    output = run(run.data(demo_chats(4), name="a `b` <img src=x>.jsonl"))
    assert ModelCard.load(output.folder / "adapter/README.md").data.library_name == "peft"
    assert "`` a `b` <img src=x>.jsonl ``" in (output.folder / "final/README.md").read_text()
    edit_json(output.folder / "run.json", lambda record: record.update(student="org/base"))
    (output.folder / "final/README.md").unlink()
    write_model_card(output.folder / "final", output.folder, 2)
    assert ModelCard.load(output.folder / "final/README.md").data.base_model == "org/base"


def test_the_model_card_names_the_exported_step_and_never_replaces_an_edited_one(run):
    folder = run(into="out").folder
    card = folder / "final/README.md"
    assert (
        f"- Step: {json.loads((folder / 'run.json').read_text())['exported_step']} of 2" in card.read_text()
    )
    card.write_text("Mine.")
    run("resume_from_checkpoint=True", "max_steps=3", into="out")
    assert card.read_text() == "Mine."
    assert "- Step: 3 of 3" in (folder / "final/README.new.md").read_text()


def test_the_model_cards_example_runs_for_a_multimodal_student(run, capsys):
    student = write_tiny(run.root / "student", "qwen3_vl")
    folder = run(f"student={student}", run.data(demo_chats(1)), "max_steps=1").folder / "final"
    example = (folder / "README.md").read_text().partition("```python")[2].partition("```")[0]
    exec(example.replace("128", "2").replace("PATH_OR_HUB_ID", str(folder)))
    assert "'role': 'assistant'" in capsys.readouterr().out


def test_the_model_card_gives_the_objective_that_ran_but_not_the_teachers_prompt(run):
    settings = "on_policy.fraction=1", "on_policy.max_new_tokens=2", "teacher_prompt=Secret.", "max_steps=1"
    card = (run(run.data([{"prompt": "Why?"}]), *settings).folder / "final/README.md").read_text()
    assert "own samples, with a system prompt that only the teacher read" in card
    assert "cross-entropy" not in card and "Secret" not in card


def test_the_best_step_of_a_killed_run_is_one_since_its_objective_changed(run, capsys):
    folder = run(run.data(demo_chats(2)), "save_every_n_steps=1").folder
    losses = [{"step": 1, "val_loss": 1}, {"step": 1, "val_loss": 9, "new_baseline": True}]
    write_lines(folder / "metrics.jsonl", [*losses, {"step": 2, "val_loss": 8}])
    edit_json(folder / "run.json", lambda record: record.pop("outcome"))
    main(["export", str(folder), "--step", "best", "--to", str(run.root / "model")])
    said = capsys.readouterr().out
    assert "The student of step 2 is in" in said and "no teacher" not in said


def test_mistakes_are_named_and_write_nothing(run, toys, capsys, monkeypatch):
    (run.root / "empty").mkdir()
    monkeypatch.chdir(run.root / "empty")
    folder, target = str(run().folder), run.root / "model"
    mistakes = {
        "the choices are best, last, 2": ["--step", "1", "--to", str(target)],
        "none is best": ["--step", "best", "--to", str(target)],
        "exists already": ["--to", folder],
        "the current folder": ["--to", "."],
        "has changed": ["--to", str(target), f"model.source={toys.teacher}"],
    }
    for message, arguments in mistakes.items():
        with pytest.raises(SystemExit):
            main(["export", folder, *arguments])
        assert message in capsys.readouterr().err
        assert not target.exists()
