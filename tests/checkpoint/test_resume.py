import pickle
import resource
import signal
from contextlib import contextmanager

import pytest
from support.runs import ALL_WEIGHTS, Touches, assert_same_weights, demo_chats, edit_json

from tt_ext.errors import UserError
from tt_ext.runtime import files

RESUME = "resume_from_checkpoint=True"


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
    [("tokenizer.max_seq_len=400", "the data"), ("model.lora_rank=2", "lora_rank"), ("seed=9", "seed")],
)
def test_resuming_another_run_is_refused(run, change, named):
    run(into="run")
    with pytest.raises(UserError, match=f"Cannot resume .*{named}"):
        run(change, RESUME, "max_steps=3", into="run")


def test_a_newer_format_asks_for_an_upgrade(run):
    edit_json(run(into="run").folder / "checkpoints/step_2/state.json", lambda r: r.update(format_version=99))
    with pytest.raises(UserError, match=r"version 99.*Upgrade"):
        run(RESUME, into="run")


def test_a_checkpoint_that_is_cut_short_is_named(run):
    (file,) = run(into="run").folder.glob("checkpoints/step_2/*.distcp")
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(UserError, match=r"Cannot load .*step_2"):
        run(RESUME, into="run")


def test_a_checkpoint_runs_no_code(run):
    trap = pickle.dumps(Touches(run.root / "touched"))
    (run(into="run").folder / "checkpoints/step_2/.metadata").write_bytes(trap)
    with pytest.raises(UserError, match="which no checkpoint of ours holds"):
        run(RESUME, into="run")
    assert not (run.root / "touched").exists()
