"""A run removes or replaces only what it wrote, and only while the folder is its own."""

import json
import shutil

import pytest
import torch
from support.runs import chat, weights_in

from tt_ext.cli import main
from tt_ext.errors import UserError
from tt_ext.training.trainer import Trainer

RESUME = "resume_from_checkpoint=True"


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_additions_and_edits_to_an_export_survive(run):
    final = run(into="run").folder / "final"
    mine = {"LICENSE": "MIT", "README.md": "My card", "notes/todo.txt": "Ship it"}
    (final / "notes").mkdir()
    (final / ".git/refs").mkdir(parents=True)  # Without this empty folder, git sees no repository.
    for name, text in (mine | {"model.gguf": "step 2", "generation_config.json": "{}"}).items():
        (final / name).write_text(text)
    before = contents(final)
    run(RESUME, into="run")
    assert all(contents(final)[name] == before[name] for name in before if not name.startswith("."))

    (final.parent / "checkpoints/step_2/note.txt").write_text("Good one")
    run(RESUME, "max_steps=4", "keep_last_n_checkpoints=1", into="run")
    assert {name: (final / name).read_text() for name in mine} == mine
    assert "library_name: transformers" in (final / "README.new.md").read_text()
    assert (final / ".git/refs").is_dir()
    # Converted from the earlier weights, it must not pass for the new ones.
    assert contents(final.parent / "kept_from_final") == {"model.gguf": b"step 2"}
    run(RESUME, "max_steps=5", into="run")
    assert contents(final.parent / "checkpoints/kept_from_step_2") == {"note.txt": b"Good one"}


def test_an_export_with_no_manifest_is_moved_and_not_deleted(run):
    """Earlier releases did not record which files they wrote."""
    final = run(into="run").folder / "final"
    (final / ".tt_ext_files.json").unlink()
    old_card = (final / "README.md").read_text()
    old = (final / "model.safetensors").read_bytes()
    run(RESUME, "max_steps=3", into="run")
    assert (final / "README_step_2.md").read_text() == old_card != (final / "README.md").read_text()
    assert (final / "model.safetensors").read_bytes() != old
    assert contents(final.parent / "kept_from_final") == {"model.safetensors": old}


def test_an_export_is_written_through_a_link(run):
    (volume := run.root / "volume/model").mkdir(parents=True)
    (run.root / "run").mkdir()
    (link := run.root / "run/final").symlink_to(volume)
    run(into="run")
    first = (volume / "model.safetensors").read_bytes()
    run(RESUME, "max_steps=3", "save_adapter_weights_only=True", into="run")
    assert (run.root / "volume/model_step_2/model.safetensors").read_bytes() == first
    run(RESUME, "max_steps=3", into="run")
    assert link.is_symlink() and (volume / "model.safetensors").read_bytes() != first


def test_an_export_is_refused_with_a_template_that_was_not_trained(run, capsys):
    template = shutil.copyfile(run.toys.student / "chat_template.jinja", run.root / "template.jinja")
    folder = run(f"tokenizer.chat_template={template}").folder
    template.write_text(template.read_text().replace("assistant", "bot"))
    with pytest.raises(SystemExit):
        main(["export", str(folder), "--to", str(run.root / "model")])
    assert "not the one that the run trained with" in "".join(capsys.readouterr())


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    "name",
    ["evaluation.json", "report.html", "run.json", "metrics.jsonl", "final/a.txt", "checkpoints/step_2/a.pt"],
)
def test_a_new_run_does_not_replace_the_users_files(run, name, resume):
    (file := run.root / "mine" / name).parent.mkdir(parents=True)
    file.write_text('{"step": 0, "mine": true}\n')
    with pytest.raises(UserError, match=f"would replace its {name.split('/')[0]}"):
        run(f"resume_from_checkpoint={resume}", into="mine")
    assert contents(run.root / "mine") == {name: b'{"step": 0, "mine": true}\n', ".lock": b""}


def test_files_that_the_user_puts_in_a_run_stay(run, capsys):
    folder = run(into="run").folder
    for name in ("evaluation.json", "report.html"):
        (folder / name).write_text("{}")
    run(RESUME, "max_steps=3", into="run")
    assert [(folder / name).read_text() for name in ("evaluation.json", "report.html")] == ["{}", "{}"]
    with pytest.raises(SystemExit):
        main(["report", str(folder), "--output", str(folder / "run.json")])
    assert "not one of tt_ext's reports" in "".join(capsys.readouterr())


def test_an_export_that_is_not_written_again_is_renamed(run):
    folder = run(into="run").folder
    old = weights_in(folder / "final")
    run(RESUME, "save_adapter_weights_only=True", into="run")
    assert (folder / "final").is_dir()  # Nothing was trained, so it is still current.
    run(RESUME, "save_adapter_weights_only=True", "max_steps=3", into="run")
    assert not (folder / "final").exists()
    torch.testing.assert_close(weights_in(folder / "final_step_2"), old, atol=0, rtol=0)
    assert json.loads((folder / "run.json").read_text())["exported_step"] == 3


@pytest.mark.parametrize("last_step", [1, 3])
def test_a_process_whose_folder_was_deleted_leaves_the_new_run_alone(run, monkeypatch, last_step):
    new_run = run("seed=1", into="new").folder
    train_step = Trainer._train_step

    def then_lose_the_folder(trainer, hooks):
        outcome = train_step(trainer, hooks)
        if trainer.state.step == last_step:
            shutil.rmtree(run.root / "run")
            shutil.copytree(new_run, run.root / "run")
        return outcome

    monkeypatch.setattr(Trainer, "_train_step", then_lose_the_folder)
    with pytest.raises(UserError, match="taken over by another process"):
        run("max_steps=3", into="run")
    assert contents(run.root / "run") == contents(new_run)


def test_control_characters_do_not_reach_the_report(run):
    page = (run(run.data([chat("a\x1b[2Jb\0c", "d\x1be")])).folder / "report.html").read_text()
    assert "\x1b" not in page and "\0" not in page
    assert r"a\x1b[2Jb\x00c" in page
