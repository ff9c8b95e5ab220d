"""Small jobs that hang, or only look as if they did. Each rank is forked, to pay for torch's import once."""

import ctypes
import json
import os
import signal
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import constants, hf_hub_download

from tt_ext.runtime import console, hub
from tt_ext.runtime.exits import Stopped, StopRequest, plain_errors
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import join_world

TIMEOUT = 3  # seconds


def stop_this_process(world):
    time.sleep(TIMEOUT / 3)  # A heartbeat goes out first.
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(600)


def stuck_in_a_step(world):
    time.sleep(600)


def holding_the_gil(world):
    ctypes.PyDLL(None).sleep(600)


def on_rank(rank, fault, label="step 7", paused=False):
    def job(world):
        if label:
            world.watchdog.progress(label)
        if world.rank == rank:
            fault(world)
        if paused:
            with world.watchdog.paused():
                world.barrier()
        elif world.size > 1:
            dist.all_reduce(torch.ones(1))  # As FSDP does: not through `world`.

    return job


def slow_work(world):
    def slow_compiler(graph, _inputs):
        time.sleep(1.5 * TIMEOUT)
        return graph

    world.on_main(lambda: time.sleep(1.5 * TIMEOUT))
    torch.compiler.reset()
    world.watchdog.progress("step 1")
    if world.rank == 1:
        torch.compile(lambda x: x + 1, backend=slow_compiler)(torch.ones(1))
    dist.all_reduce(torch.ones(1))
    with join_world("cpu", TIMEOUT / 60) as inner:
        inner.watchdog.progress("the export")
        if inner.is_main:
            with inner.watchdog.paused():
                time.sleep(1.5 * TIMEOUT)


def downloads(seconds_per_chunk):
    """The hub's own client fetches a file of six chunks from a server in this process."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            for name, value in {
                "Content-Length": "60000",
                "ETag": "b" * 64,
                "X-Repo-Commit": "a" * 40,
            }.items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            for _ in range(6):
                self.wfile.write(b"x" * 10_000)
                time.sleep(seconds_per_chunk)

    def job(world):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        constants.HF_HUB_CACHE = f"{sys.argv[1]}/hub_{server.server_port}"
        constants.HF_HUB_OFFLINE, constants.DOWNLOAD_CHUNK_SIZE = False, 10_000
        constants.HF_HUB_DOWNLOAD_TIMEOUT = 600
        endpoint = f"http://127.0.0.1:{server.server_port}"
        hub.snapshot_download = lambda repo, **_: hf_hub_download(
            repo, "model.safetensors", endpoint=endpoint
        )
        if world.rank == world.size - 1:
            assert hub.download_files("owner/teacher", None, ()).stat().st_size == 60_000
        if world.size > 1:
            dist.all_reduce(torch.ones(1))  # As FSDP does: not through `world`.

    return job


def suspended(world):
    world.watchdog.progress("step 1")
    world.barrier()
    pid = os.getpid()
    if os.fork() == 0:
        time.sleep(2.5 * TIMEOUT)
        os.kill(pid, signal.SIGCONT)
        os._exit(0)
    os.kill(pid, signal.SIGSTOP)
    time.sleep(TIMEOUT / 3)


def warnings(world):
    logger.warning("from every rank")
    if world.rank == 1:
        logger.warning("from one rank")
    logger.info(f"Gloo uses {os.environ['GLOO_SOCKET_IFNAME']}")


def closed_output(world):
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)
    os.dup2(writer, 2)
    print("a library's own line", flush=True)
    for _ in console.progress("Working", iterable=range(3)):
        logger.warning("nobody reads this")
    sys.stdout.flush()


def launcher_dies(world):
    """Forks a launcher that forks a rank and then exits. The rank reports the stop signal that it sees."""
    os.environ["TORCHELASTIC_RUN_ID"] = "job"
    result_reader, result_writer = os.pipe()
    if os.fork() == 0:
        ready_reader, ready_writer = os.pipe()
        if os.fork() == 0:
            stop, launcher = StopRequest(), os.getppid()
            before = stop.signal_number
            os.write(ready_writer, b".")
            while os.getppid() == launcher:
                time.sleep(0.01)
            os.write(result_writer, bytes([before, stop.signal_number]))
        else:
            os.read(ready_reader, 1)
        os._exit(0)
    os.close(result_writer)
    before, after = os.read(result_reader, 2)
    assert before == 0, "the rank stopped while its launcher was alive"
    raise Stopped("Saved.", after)


JOBS = {
    "stopped": (2, on_rank(1, stop_this_process)),
    "store_stopped": (2, on_rank(0, stop_this_process, label=None)),
    "stuck": (2, on_rank(1, stuck_in_a_step)),
    "stuck_while_others_pause": (2, on_rank(0, stuck_in_a_step, paused=True)),
    "stuck_alone": (None, on_rank(0, stuck_in_a_step)),
    "gil_alone": (None, on_rank(0, holding_the_gil)),
    "only_rank_stopped": (1, on_rank(0, stop_this_process)),
    "stalled_download": (2, downloads(600)),
    "slow_download": (None, downloads(TIMEOUT / 3)),
    "slow": (2, slow_work),
    "suspended": (2, suspended),
    "suspended_alone": (None, suspended),
    "warnings": (2, warnings),
    "closed_output": (None, closed_output),
    "launcher_dies": (1, launcher_dies),
}


def run_rank(job, log, environment):
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.environ.update(environment)
    with plain_errors(), join_world("cpu", TIMEOUT / 60) as world:
        job(world)
    os._exit(0)


if __name__ == "__main__":
    from support.processes import free_port

    folder, pids = Path(sys.argv[1]), {}
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    for name, (size, job) in JOBS.items():
        launcher = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        for rank in range(size or 1):
            if (pid := os.fork()) == 0:
                # Restart counts differ between nodes when only one of them saw a rank fail.
                ranked = launcher | {"RANK": str(rank), "TORCHELASTIC_RESTART_COUNT": str(rank)}
                run_rank(job, folder / name, ranked if size else {})
            pids.setdefault(name, []).append(pid)
    statuses = {
        name: [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in found]
        for name, found in pids.items()
    }
    (folder / "statuses.json").write_text(json.dumps(statuses))
