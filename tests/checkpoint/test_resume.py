import errno
import itertools
import math
import pickle
import re
import resource
import shutil
import signal
import threading
from contextlib import contextmanager

import pytest
import torch
from support.processes import PATIENCE, REPOSITORY
from support.runs import (
    ALL_WEIGHTS,
    CONFIG,
    Output,
    Runner,
    Touches,
    assert_same_weights,
    demo_chats,
    edit_json,
    inject,
)
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tt_ext.answers.evaluate import evaluate
from tt_ext.checkpoint.folder import SafeReader, find_damage
from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.runtime import files
from tt_ext.runtime.exits import Stopped
from tt_ext.training import distill
from tt_ext.training.optimizer import ScheduledOptimizer

RESUME = "resume_from_checkpoint=True"
SAVING_TWICE = ("max_steps=3", "save_every_n_steps=2")


@contextmanager
def disk_with_room_for(size):
    """The kernel refuses to let a file grow past the size, as a full disk does."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("extra", ["seed=1", ALL_WEIGHTS, "dtype=fp16", "optimizer=torch.optim.RMSprop"])
def test_two_and_two_steps_equal_four_across_an_epoch(run, extra):
    settings = (run.data(demo_chats(3)), "dataset.packed=False", "val_data=null", extra)
    straight = run(*settings, "max_steps=4")
    run(*settings, into="broken")
    resumed = run(*settings, "max_steps=4", RESUME, into="broken")
    assert_same_weights(resumed, straight)
    assert resumed.column("epoch") == [0, 0, 0, 1]
    assert resumed.column("loss") == straight.column("loss")


def test_a_run_with_no_seed_resumes_with_the_one_it_drew(run):
    run("seed=null", into="run")
    resumed = run("seed=null", "max_steps=4", RESUME, into="run")
    seed = files.read_json(resumed.folder / "run.json")["seed"]
    assert_same_weights(resumed, run(f"seed={seed}", "max_steps=4"))


def test_a_full_disk_leaves_the_last_checkpoint_whole(run, capsys):
    output = run(ALL_WEIGHTS, "keep_last_n_checkpoints=1", into="run")
    with (
        disk_with_room_for(100_000),
        pytest.raises(UserError, match=r"(?s)Cannot write .*step_4.*Free some space"),
    ):
        run(ALL_WEIGHTS, "keep_last_n_checkpoints=1", "max_steps=4", RESUME, into="run")
    assert [path.name for path in (output.folder / "checkpoints").iterdir()] == ["step_2"]
    resumed = run(ALL_WEIGHTS, "max_steps=4", RESUME, into="run")
    assert resumed.column("step") == [1, 2, 3, 4]
    assert_same_weights(resumed, run(ALL_WEIGHTS, "max_steps=4"))


def test_only_the_last_checkpoints_are_kept(run):
    output = run("max_steps=7", "save_every_n_steps=2", "keep_last_n_checkpoints=3")
    assert sorted(path.name for path in output.folder.glob("checkpoints/*")) == ["step_4", "step_6", "step_7"]


def test_a_new_run_overwrites_no_old_one(run):
    before = run(into="run").steps
    with pytest.raises(UserError, match="holds an earlier run"):
        run(into="run")
    assert run(RESUME, into="run").steps == before


@pytest.mark.parametrize(
    ("change", "named"),
    [("tokenizer.max_seq_len=400", "max_seq_len"), ("model.lora_rank=2", "lora_rank"), ("seed=9", "seed")],
)
def test_resuming_another_run_is_refused(run, change, named):
    run(into="run")
    with pytest.raises(UserError, match=f"Cannot use the checkpoint .*{named}"):
        run(change, RESUME, "max_steps=3", into="run")


def test_a_newer_format_asks_for_an_upgrade(run):
    edit_json(run(into="run").folder / "checkpoints/step_2/state.json", lambda r: r.update(format_version=99))
    with pytest.raises(UserError, match=r"version 99.*Upgrade"):
        run(RESUME, into="run")


@pytest.fixture(scope="module")
def two_checkpoints(toys, tmp_path_factory):
    return Runner(toys, tmp_path_factory.mktemp("whole"))(*SAVING_TWICE).folder


@pytest.mark.slow
@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "state.json", "checksums.json"])
@pytest.mark.parametrize("damage", ["flipped", "cut", "gone"])
def test_a_damaged_checkpoint_is_named_and_passed_over(two_checkpoints, run, capsys, name, damage):
    output = Output(shutil.copytree(two_checkpoints, run.root / "run"))
    before, file = output.weights, output.folder / "checkpoints/step_3" / name
    content, at = file.read_bytes(), file.stat().st_size // 2
    flipped = bytes([content[at] ^ 1]) + content[at + 1 :]
    file.unlink() if damage == "gone" else file.write_bytes(content[:at] + flipped * (damage == "flipped"))
    torch.testing.assert_close(run(*SAVING_TWICE, RESUME, into="run").weights, before, rtol=0, atol=0)
    assert re.search(r"(?s)step_3 is damaged.*Resuming from \S+step_2", capsys.readouterr().out)
    assert (output.folder / "checkpoints/damaged_step_3").is_dir()


def test_damage_in_a_checkpoint_of_format_version_1_is_found(tmp_path):
    folder = shutil.copytree(REPOSITORY / "tests/formats/v1/run/checkpoints/step_3", tmp_path / "step_3")
    assert find_damage(folder, 0, 1) is None
    dcp_to_torch_save(folder, tmp_path / "all.pt")
    values = torch.load(tmp_path / "all.pt")["model.layers.0.mlp.w1.lora_a.weight"].numpy().tobytes()
    file = folder / "__0_0.distcp"
    file.write_bytes(file.read_bytes().replace(values, values[::-1]))
    assert "checksum" in find_damage(folder, 0, 1)


def test_a_damaged_run_record_does_not_block_a_resume(run, capsys):
    (run(into="run").folder / "run.json").write_text("{")
    assert run(RESUME, "max_steps=3", into="run").column("step") == [1, 2, 3]
    assert "run.json is missing or damaged" in capsys.readouterr().out


def test_it_saves_by_time(run):
    output = run("max_steps=3", "save_every_n_minutes=1e-9", "keep_last_n_checkpoints=null")
    assert sorted(path.name for path in output.folder.glob("checkpoints/*")) == ["step_1", "step_2", "step_3"]


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(run, monkeypatch):
    two_steps_later, publish, update = threading.Event(), files.start_draft, ScheduledOptimizer.update
    updates = itertools.count(1)

    def held_back(target):
        assert two_steps_later.wait(PATIENCE)
        return publish(target)

    def counting(*args):
        update(*args)
        if next(updates) == 5:
            two_steps_later.set()

    with monkeypatch.context() as patch:
        patch.setattr("tt_ext.checkpoint.writer.CheckpointWriter._start_draft", lambda _, t: held_back(t))
        patch.setattr(ScheduledOptimizer, "update", counting)
        output = run("max_steps=5", "save_every_n_steps=3", into="run")
    before = output.weights
    shutil.rmtree(output.folder / "checkpoints/step_5")
    torch.testing.assert_close(run("max_steps=5", RESUME, into="run").weights, before, rtol=0, atol=0)


def test_a_routine_save_that_fails_does_not_end_the_run(run, monkeypatch, capsys):
    def full_at_step_2(target, publish=files.publish):
        if target.name == "step_2":
            raise OSError(errno.ENOSPC, "No space left on device")
        publish(target)

    monkeypatch.setattr(files, "publish", full_at_step_2)
    output = run("max_steps=4", "save_every_n_steps=2")
    assert [path.name for path in (output.folder / "checkpoints").iterdir()] == ["step_4"]
    assert "No space left on device" in capsys.readouterr().out


def test_out_of_memory_saves_the_last_good_step(run, monkeypatch):
    monkeypatch.setattr("tt_ext.training.preflight.memory._ask", lambda *_, **__: None)
    with pytest.raises(UserError, match="ran out of memory"):
        run(inject("out_of_memory", step=4), "max_steps=5", into="run")
    assert [path.name for path in run.root.glob("run/checkpoints/*")] == ["step_3"]
    assert_same_weights(run("max_steps=5", RESUME, into="run"), run("max_steps=5"))


def test_a_resume_that_would_corrupt_the_student_is_refused(run, toys, tmp_path):
    student = f"student={shutil.copytree(toys.student, tmp_path / 'student')}"
    run(student, into="run")
    with pytest.raises(UserError, match=r"Cannot use the checkpoint .*lora_alpha"):
        run(student, "model.lora_alpha=8", RESUME, into="run")
    edit_json(tmp_path / "student/config.json", lambda r: r["rope_parameters"].update(rope_theta=50.0))
    with pytest.raises(UserError, match=r"Cannot use the checkpoint .*rope"):
        run(student, RESUME, into="run")


def test_a_checkpoint_of_format_version_1_refuses_another_lora_alpha(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(REPOSITORY / "tests/formats/v1", tmp_path / "stored"))
    with pytest.raises(UserError, match=r"Cannot use the checkpoint .*lora_alpha"):
        distill("config.yaml", ["model.lora_alpha=8", "max_steps=4", RESUME])


@pytest.mark.slow
def test_other_changes_are_announced_and_the_earlier_values_kept(run, toys, capsys):
    run(into="run")
    run(RESUME, "max_steps=3", "kd_ratio=0.9", "kd_loss.divergence=jsd", "batch_size=2", into="run")
    said = capsys.readouterr().out
    assert "kd_ratio has changed since the checkpoint: it was 0.5, and is 0.9" in said
    output = run(RESUME, "max_steps=4", f"teacher={toys.student}", into="run")
    first, second = files.read_json(output.folder / "run.json")["changes"]
    assert (first["step"], second["step"]) == (2, 3)
    assert first["settings"].keys() == {"max_steps", "kd_ratio", "kd_loss.divergence", "batch_size"}
    assert second["settings"]["teacher_model.source"]["was"] == str(toys.teacher)
    assert "teacher_weights" in second["settings"]


@pytest.mark.slow
def test_evaluation_scores_the_newest_weights_and_not_a_stale_export(run, toys):
    settings = ("val_data=0.1", "optimizer.lr=0.01", "run_val_every_n_steps=1")
    run(*settings, into="run")
    with pytest.raises(Stopped):
        run(*settings, RESUME, "max_steps=9", inject("signal", step=4), into="run")
    newest = run(*settings, "max_steps=4").validations[-1]["val_class_loss"]
    evaluate(load_config(CONFIG, toys.settings(run.root / "run", *settings)))
    scores = files.read_json(run.root / "run/evaluation.json")["scores"]
    assert math.log(scores["after"]["perplexity"]) == pytest.approx(newest, rel=1e-6)


def test_the_only_checkpoint_of_a_finished_run_is_named_if_it_is_cut_short(run):
    (file,) = run(into="run").folder.glob("checkpoints/step_2/*.distcp")
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(UserError, match=r"Cannot load .*step_2"):
        run(RESUME, into="run")


def test_a_checkpoint_runs_no_code(run):
    trap = pickle.dumps(Touches(run.root / "touched"))
    (run(into="run").folder / "checkpoints/step_2/.metadata").write_bytes(trap)
    with pytest.raises(UserError, match=r"the checksum of \.metadata is wrong"):
        run(RESUME, into="run")
    with pytest.raises(pickle.UnpicklingError, match="which no checkpoint of ours holds"):
        SafeReader(run.root / "run/checkpoints/step_2").read_metadata()
    assert not (run.root / "touched").exists()
