"""The guard's share of a healthy step: all that it does around the forward and backward passes.

Turning it off would show nothing, since clipping and the log need the same norm. So it is timed in place.
"""

import time
from unittest import mock

from benchmarks.common import BASELINE, DEVICE, read_lines, wait
from tt_ext.guard.policy import Guard
from tt_ext.training import distill
from tt_ext.training.step import TrainingStep


def measure(data, scratch):
    shares = {}
    for name, rank in (("LoRA", 16), ("all weights", None)):
        with _timed(Guard, "run", guarded := []), _timed(TrainingStep, "accumulate_gradients", passes := []):
            settings = [
                f"data={data}",
                f"device={DEVICE.type}",
                "val_data=null",
                "tokenizer.max_seq_len=2048",
            ]
            folder = scratch / str(rank)
            distill(
                BASELINE,
                [*settings, "max_steps=2", f"model.lora_rank={rank}", f"output_dir={folder}"],
            )
        shares[name] = (sum(guarded) - sum(passes)) / sum(
            x["seconds"] for x in read_lines(folder / "metrics.jsonl")
        )
    return shares


def _timed(owner, name, seconds):
    method = getattr(owner, name)

    def timed(*arguments):
        started = time.perf_counter()
        result = method(*arguments)
        wait()
        seconds.append(time.perf_counter() - started)
        return result

    return mock.patch.object(owner, name, timed)
