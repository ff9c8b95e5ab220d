"""Is a step with a served teacher as fast as with a cached one, if the server answers after a fixed delay?

python -m benchmarks.served [--delay SECONDS] [--rounds N]

The models are tiny. The server is another process that speaks vLLM's pooling protocol. It computes each reply
once, in a warm-up run, so that in the timed runs it only sleeps, as if it ran on another machine.
"""

import argparse
import base64
import functools
import json
import multiprocessing
import statistics
import tempfile
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.common import BASELINE, machine, read_lines, write_lines
from tt_ext.config.loading import load_config
from tt_ext.guard.toys import TOKENS, write_toy
from tt_ext.training import distill
from tt_ext.training.cache_teacher import cache_teacher

_STEPS, _WARM_UP_STEPS, _DOCUMENTS_PER_STEP, _LENGTH = 16, 4, 4, 256
_SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "head_dim": 64}


def serve(folder, delay, pipe):
    model = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)

    @functools.cache
    def pooling(request):
        states = model(torch.tensor([json.loads(request)["input"]])).last_hidden_state
        return json.dumps({"data": [{"data": base64.b64encode(states.numpy().tobytes()).decode()}]}).encode()

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            self.reply(200, json.dumps({"data": [{"id": str(folder), "owned_by": "vllm"}]}).encode())

        def do_POST(self):
            request = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path != "/pooling":
                return self.reply(404, b"")
            time.sleep(delay)
            return self.reply(200, pooling(request))

        def reply(self, status, content):
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_arguments):
            pass

    ThreadingHTTPServer.request_queue_size = 64
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    pipe.send(server.server_port)
    server.serve_forever()


def step_seconds(settings, folder):
    """The mean wall-clock time of a step, which includes its wait for the teacher, and the last loss."""
    distill(BASELINE, [*settings, f"output_dir={folder}"])
    steps = [line for line in read_lines(folder / "metrics.jsonl") if "loss" in line]
    return statistics.mean(line["seconds"] for line in steps[_WARM_UP_STEPS:]), steps[-1]["loss"]


def measure(root, delay, rounds):
    student, teacher = (
        write_toy(root / name, seed=n, **_SIZES) for n, name in enumerate(("student", "teacher"))
    )
    ids = np.random.RandomState(0).randint(3, TOKENS, (_STEPS * _DOCUMENTS_PER_STEP, _LENGTH))
    data = write_lines(root / "data.jsonl", [{"input_ids": row} for row in ids.tolist()])
    common = [
        f"student={student}",
        f"teacher={teacher}",
        f"data={data}",
        "val_data=null",
        "dataset.packed=False",
    ]
    common += [f"batch_size={_DOCUMENTS_PER_STEP}", "save_adapter_weights_only=True"]
    cache = f"teacher_cache={root / 'cache'}"
    cache_teacher(load_config(BASELINE, [*common, cache]))
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    server = context.Process(target=serve, args=(teacher, delay, theirs), daemon=True)
    server.start()
    theirs.close()
    url = f"teacher_url=http://127.0.0.1:{ours.recv()}"
    variants = {
        "cached": [cache],
        "served": [url],
        "cached again": [cache],  # Its ratio to the first shows the noise.
        "one request at once": [url, "teacher_server.concurrency=1"],  # The delay must show here.
    }
    _, expected_loss = step_seconds([*common, url], root / "warm_up")
    times, names = {name: [] for name in variants}, list(variants)
    for number in range(rounds):
        for name in names[number % 4 :] + names[: number % 4]:
            seconds, loss = step_seconds([*common, *variants[name]], root / f"{number}_{names.index(name)}")
            if abs(loss - expected_loss) > 1e-4:
                raise SystemExit(f"The loss with '{name}' differs, so the timings are not of the same work.")
            times[name].append(seconds)
    server.kill()
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=float, default=0.2)
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        times = measure(Path(root), arguments.delay, arguments.rounds)
    print(f"\n{machine()}. A delay of {arguments.delay} s, and {arguments.rounds} rounds.")
    for name, seconds in times.items():
        ratios = np.divide(seconds, times["cached"])
        print(
            f"{name:22}{np.median(seconds):.3f} s a step. Against cached in the same round: "
            f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        )


if __name__ == "__main__":
    main()
