"""What the benchmarks share: the models, the device, and child processes with their peak memory."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TUNE = [sys.executable, "-m", "torchtune._cli.tune", "run"]
HERE = Path(__file__).parent
BASELINE = str(HERE / "baseline.yaml")


def run(command, **environment):
    """Its output, and its peak resident memory in GiB."""
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env=os.environ | environment, cwd=HERE.parent
        )
        _, status, usage = os.wait4(child.pid, 0)
        log.seek(0)
        output = log.read()
    if status:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{output[-3000:]}")
    return output, usage.ru_maxrss / 2**20


def in_child(module, *arguments, **environment):
    """What that module passes to `reply`, with the process's peak memory."""
    output, peak = run([sys.executable, "-m", module, *arguments], **environment)
    return {"peak_gib": peak} | json.loads(output.rpartition("REPLY ")[2].splitlines()[0])


def reply(**values):
    if DEVICE.type == "cuda":
        values["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
    print(f"\nREPLY {json.dumps(values)}", flush=True)


def wait():
    torch.get_device_module(DEVICE).synchronize()


def agree(what, ours, theirs, tolerance=2e-4):
    print(f"{what}: ours {ours:.6f}, theirs {theirs:.6f}", flush=True)
    if not abs(ours - theirs) <= tolerance * abs(theirs):
        sys.exit(f"{what} differs, so the timings would not be of the same work.")


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines() if line.strip()]


def write_lines(path, rows):
    with Path(path).open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def machine():
    if DEVICE.type == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    count = len(os.sched_getaffinity(0))
    cores = f"{count} {'core' if count == 1 else 'cores'} of {name[1] if name else 'a CPU'}"
    return f"{cores} ({torch.backends.cpu.get_cpu_capability()}), torch {torch.__version__.partition('+')[0]}"
