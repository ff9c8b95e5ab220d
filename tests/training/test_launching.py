"""The real `tune run`: alone, on two nodes, from a wheel, and when a signal or a mistake ends it."""

import random
import signal
import sys
import sysconfig
import time
import zipfile
from contextlib import ExitStack

import pytest
from support import processes
from support.processes import FRESH_TUNE, PYTHON, REPOSITORY, TUNE, execute, output_of, started, wait_for
from support.runs import CONFIG, PLAIN_SGD, Output, assert_same_weights

pytestmark = pytest.mark.slow

RECIPE = ["tt_ext/kd_distributed", "--config", CONFIG]
LONG_RUN = (
    "max_steps=60",
    "model.lora_dropout=0.1",
    "lr_scheduler=torchtune.training.get_cosine_schedule_with_warmup",
    "lr_scheduler.num_warmup_steps=3",
    "resume_from_checkpoint=True",
)


def test_a_run_that_is_killed_and_stopped_ends_as_an_unbroken_one(run, toys):
    broken = Output(run.root / "broken")
    command = [*RECIPE, *toys.settings(broken.folder, *LONG_RUN, "keep_last_n_checkpoints=null")]
    # One start is in a new interpreter, which has another hash seed and shuts down in full.
    stops = ((TUNE, 3, signal.SIGKILL), (TUNE, 15, signal.SIGUSR1), (FRESH_TUNE, 27, signal.SIGINT))
    for tune, step, number in stops:
        # A checkpoint at each step takes most of the time, so the kill mostly lands inside one.
        with started([*tune, *command, "save_every_n_steps=1"]) as process:
            wait_for(broken.folder / f"checkpoints/step_{step}", process)
            time.sleep(random.uniform(0, 0.05))
            process.send_signal(number)
            said = output_of(process, -number if number == signal.SIGKILL else 128 + number)
        if number != signal.SIGKILL:
            assert f"go on from {broken.folder}/checkpoints/step_{broken.steps[-1]['step']}." in said
            assert "Traceback" not in said
            assert "<svg" in (broken.folder / "report.html").read_text()
    run(*LONG_RUN, into="broken")
    straight = run(*LONG_RUN)
    assert_same_weights(broken, straight)
    for name in ("step", "loss", "lr", "tokens"):
        assert broken.column(name) == straight.column(name)


@pytest.mark.soak
def test_two_launchers_train_as_two_nodes_and_save_on_a_signal(run, toys):
    output, settings = Output(run.root / "nodes"), (*PLAIN_SGD, "optimizer.lr=0.1", "save_every_n_steps=2")
    nodes = ["--nnodes=2", "--nproc_per_node=1", "--rdzv_backend=c10d", "--local_addr=127.0.0.1"]
    launch = [*TUNE, *nodes, f"--rdzv_endpoint=127.0.0.1:{processes.free_port()}", *RECIPE]
    command = [*launch, *toys.settings(output.folder, *settings, "max_steps=100000")]
    with ExitStack() as stack:
        launchers = [stack.enter_context(started(command, TT_EXT_CACHE=run.root / node)) for node in "ab"]
        wait_for(output.folder / "checkpoints/step_2", launchers[0])
        for launcher in launchers:
            launcher.send_signal(signal.SIGTERM)
        said = "".join(launcher.communicate(timeout=processes.PATIENCE)[0] for launcher in launchers)
    last = output.steps[-1]["step"]
    assert "on 2 x cpu" in said
    assert (output.folder / f"checkpoints/step_{last}").is_dir()
    alone = (*settings, "batch_size=2", f"max_steps={last + 1}")
    assert_same_weights(run(*alone, "resume_from_checkpoint=True", into="nodes"), run(*alone), 1e-5)


def test_many_ranks_print_a_mistake_once(run, toys):
    data = run.data([{"question": "Why?", "answer": "So."}, {"remark": "No known column."}])
    said = execute([*TUNE, "--nproc_per_node=2", *RECIPE, *toys.settings(run.root / "out", data)], status=1)
    assert said.count("rows.jsonl, row 2") == 1
    assert "tt_ext/data" not in said  # tt_ext prints no traceback; the launcher prints its own.


def test_the_wheel_runs_from_any_folder_by_config_name(toys, tmp_path):
    execute([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=REPOSITORY)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        top_level = {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name}
        assert top_level == {"tt_ext", "tt_ext.pth"}
        wheel.extractall(tmp_path / "site")
    # With -S the editable install is out of sight.
    path = f"{tmp_path / 'site'}:{sysconfig.get_path('purelib')}"
    command = [sys.executable, "-S", *FRESH_TUNE[1:], *RECIPE, *toys.settings("out", "val_data=0.1")]
    said = execute(command, cwd=tmp_path, PYTHONPATH=path)
    assert f"{tmp_path}/site/tt_ext/data/demo_chats.jsonl" in said
    assert "Validation loss: " in said
    assert Output(tmp_path / "out").column("skipped") == [False, False]


def test_the_example_script_trains_with_its_own_loss(run, toys):
    settings = toys.settings(run.root / "own", "max_steps=1", "kd_loss.skew=0.0")
    assert "SkewedKL" in execute([*PYTHON, REPOSITORY / "recipes/custom_loss.py", *settings])
    assert Output(run.root / "own").column("kd_loss") == pytest.approx(run("max_steps=1").column("kd_loss"))


@pytest.mark.soak
def test_the_slurm_script_starts_a_run(toys, tmp_path):
    """This srun prints its command, so that the test can fork it."""
    srun = 'echo "grace: $TORCH_ELASTIC_SHUTDOWN_TIMEOUT"; while [ "$1" != tune ]; do shift; done; printf "%s\\n" "$@"'
    for name, body in {"scontrol": "echo 127.0.0.1", "srun": srun}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    said = execute(
        ["bash", REPOSITORY / "recipes/multinode.slurm", *toys.settings(tmp_path / "out")],
        PATH=f"{tmp_path}:/usr/bin:/bin",
        CONFIG=CONFIG,
        RDZV_PORT=processes.free_port(),
        **dict.fromkeys(
            ("SLURM_JOB_NODELIST", "SLURM_JOB_NUM_NODES", "SLURM_GPUS_ON_NODE", "SLURM_JOB_ID"), 1
        ),
    )
    grace, tune, verb, *arguments = said.splitlines()
    assert (grace, tune, verb) == ("grace: 290", "tune", "run")
    execute([*TUNE, *arguments], PET_LOCAL_ADDR="127.0.0.1", TORCH_ELASTIC_SHUTDOWN_TIMEOUT=290)
    assert Output(tmp_path / "out").column("step") == [1, 2]
