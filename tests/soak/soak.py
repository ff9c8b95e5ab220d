"""Disturbs toy runs at random under torch's restarting launcher: python tests/soak/soak.py [--events N] [--seed N]

Each run must end with the weights, bit for bit, of an undisturbed run that skips the same steps. The seed fixes
the data, the injected faults and the order of events. The moment at which each event lands depends on timing.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from support.processes import stop_ignoring_signals
from support.runs import ALL_WEIGHTS, CONFIG, Output, Runner, Toys, chat, demo_chats, inject, skipping
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from tt_ext.guard import injection
from tt_ext.guard.toys import write_toy
from tt_ext.report import charts
from tt_ext.runtime.exits import plain_errors
from tt_ext.training import distill
from tt_ext.training.preflight import memory
from tt_ext.training.trainer import Trainer

SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
STRIKES = ("signal", "signal", "kill", "kill", "stop", "flipped byte", "full disk", "out_of_memory")
FAULTS = ("teacher_nan", "student_nan", "gradient_inf", "one_off", "spike", "divergence", "slow_divergence")
STEPS_PER_EVENT = 6
PROSE = demo_chats(8)
FORK = multiprocessing.get_context("fork")  # A restart then takes no imports.


def rank_main(settings, events, folder):
    """One rank. Before each step it carries out the event that is due, once however often the step is run."""
    rank, train_step = int(os.environ["RANK"]), Trainer._train_step
    log = os.open(folder / "log.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(log, stream)

    def disturbed_step(trainer, *rest):
        number, injector = trainer.state.step + 1, trainer.run.hooks[0]
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        for event in events:
            done = folder / f"done_{event['step']}"
            if event["kind"] in FAULTS and 0 <= number - event["step"] < event["steps"]:
                injector.plan = type(injector.plan)(
                    fault=event["kind"], step=event["step"], steps=event["steps"], rank=event["rank"]
                )
                done.touch()
            elif (event["step"], event["rank"]) == (number, rank) and not done.exists():
                done.touch()
                strike(event, folder / "run", injector)
        return train_step(trainer, *rest)

    Trainer._train_step = disturbed_step
    with plain_errors():
        distill(CONFIG, settings)


def strike(event, run, injector):
    kind, draw = event["kind"], random.Random(event["step"])
    if kind == "out_of_memory":
        injector.plan = type(injector.plan)(fault=kind, step=event["step"], rank=event["rank"])
    elif kind == "full disk":  # until the next step, so across this step's checkpoint
        resource.setrlimit(resource.RLIMIT_FSIZE, (draw.choice([0, 1000, 100_000]), resource.RLIM_INFINITY))
    elif kind in ("signal", "kill", "stop", "flipped byte"):
        if kind == "flipped byte":
            flip_a_byte(run, draw)
        number = getattr(signal, {"signal": event["signal"], "stop": "SIGSTOP"}.get(kind, "SIGKILL"))
        # From a timer, so that it may land in the step, in a checkpoint or between them.
        delay = 0 if kind == "flipped byte" else draw.uniform(0, 0.1)
        threading.Timer(delay, os.kill, (os.getpid(), number)).start()


def flip_a_byte(run, draw):
    newest = max(run.glob("checkpoints/step_*"), key=lambda path: int(path.name[5:]), default=None)
    with contextlib.suppress(FileNotFoundError):  # The background writer may have just replaced it.
        for file in draw.sample(sorted(newest.iterdir()), 1) if newest else ():
            content = bytearray(file.read_bytes())
            content[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
            file.write_bytes(content)


def undisturbed_rank_main(settings, skipped, folder):
    with (
        (folder / "oracle.txt").open("a") as log,
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
        skipping(skipped),
    ):
        distill(CONFIG, settings)


def launch(ranks, restarts, function, *arguments):
    """In a process of its own, since the launcher installs signal handlers."""
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id="soak",
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=restarts,
        start_method="fork",
    )

    def agent():
        os.dup2(os.open(arguments[-1] / "launcher.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
        elastic_launch(config, function)(*arguments)

    process = FORK.Process(target=agent)
    process.start()
    process.join(60 * (2 + restarts))
    process.kill()
    assert process.exitcode == 0, f"the job failed or hung: see {arguments[-1]}"


def plan_events(kinds, ranks, draw):
    return [
        {
            "kind": kind,
            "step": STEPS_PER_EVENT * (number + 1) + draw.randrange(3),
            "steps": draw.randint(1, 3),
            "rank": draw.randrange(ranks),
            "signal": draw.choice(SIGNALS),
        }
        for number, kind in enumerate(kinds)
    ]


def without_update(output):
    """The steps that were skipped, or whose update a rollback undid."""
    steps = set()
    for line in output.steps:
        steps |= {line["step"]} if line["skipped"] else set()
        steps |= set(range(line.get("rolled_back_to", line["step"]) + 1, line["step"] + 1))
    return steps


def soak_one_run(toys, folder, kinds, ranks, draw):
    folder.mkdir()
    events, steps = plan_events(kinds, ranks, draw), STEPS_PER_EVENT * (len(kinds) + 2)
    (folder / "events.json").write_text(json.dumps(events, indent=1))
    rows = [draw.choice(PROSE) for _ in range(steps * ranks)]
    for event in (event for event in events if event["kind"] == "odd rows"):
        start, count = (event["step"] - 1) * ranks, event["steps"] * ranks
        rows[start : start + count] = [chat("Draw a line", "=" * 60)] * count
    settings = (
        Runner(toys, folder).data(rows),
        *(ALL_WEIGHTS, "shuffle=False", "dataset.packed=False", f"max_steps={steps}", "optimizer.lr=1e-4"),
        *(
            "save_every_n_steps=1" if draw.random() < 0.3 else "save_every_n_steps=3",
            "hang_timeout_minutes=0.1",
        ),
        *("guard={rollback_after: 2, max_rollbacks: 99}", "resume_from_checkpoint=True"),
    )
    # Never due: it only installs the hook that the events then use.
    disturbed = toys.settings(folder / "run", *settings, inject("student_nan", step=steps + 1))
    launch(ranks, 3 * len(kinds), rank_main, disturbed, events, folder)
    output = Output(folder / "run")
    assert output.column("step") == list(range(1, steps + 1)), (
        f"steps are missing from the metrics in {folder}"
    )
    assert all((folder / f"done_{event['step']}").exists() for event in events), (
        f"an event is missing in {folder}"
    )
    skipped = without_update(output)
    launch(ranks, 0, undisturbed_rank_main, toys.settings(folder / "oracle", *settings), skipped, folder)
    torch.testing.assert_close(
        output.weights, Output(folder / "oracle").weights, rtol=0, atol=0, msg=f"see {folder}"
    )
    return f"{ranks} rank(s), {len(kinds)} events, {steps - len(skipped)} of {steps} updates kept"


def learned_toys(folder):
    """A student that has learned its rows, so that odd rows are spikes and a divergence shows."""
    toys = Toys(*(write_toy(folder / role, seed=seed) for seed, role in enumerate(("student", "teacher"))))
    settings = (ALL_WEIGHTS, "kd_ratio=0", "optimizer.lr=0.02", "batch_size=2", "max_steps=60")
    run = Runner(toys, folder)
    with (
        (folder / "learned.txt").open("w") as log,
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
    ):
        final = run(run.data(PROSE), *settings, into="learned").folder / "final"
    return Toys(final, final)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=200)
    parser.add_argument("--events-per-run", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output-dir", type=Path)
    arguments = parser.parse_args()
    folder = arguments.output_dir or Path(tempfile.mkdtemp(prefix="tt_ext_soak_"))
    os.environ["TT_EXT_CACHE"] = str(folder / "cache")
    charts.CHARTS = ()
    # The advice after running out of memory starts a new interpreter, which is slow. The drill tests it.
    memory._ask = lambda *_, **__: None
    # Once odd rows have become normal, an injected spike must stand out from their gradients too.
    injection._SPIKE = 1e8
    stop_ignoring_signals()
    toys, draw, kinds = learned_toys(folder), random.Random(arguments.seed), []
    every_kind = [*STRIKES, *FAULTS, "odd rows", "odd rows"]
    while len(kinds) < arguments.events:
        kinds += draw.sample(every_kind, len(every_kind))
    kinds, size = kinds[: arguments.events], arguments.events_per_run
    for number, start in enumerate(range(0, len(kinds), size)):
        started = time.monotonic()
        result = soak_one_run(
            toys, folder / f"run_{number}", kinds[start : start + size], 1 + number % 2, draw
        )
        print(f"Run {number}: {result}, equal to its oracle ({time.monotonic() - started:.0f} s)", flush=True)
    print(f"Survived {len(kinds)} events: {dict(Counter(kinds))}")


if __name__ == "__main__":
    main()
