"""The tensor peak of real runs, as the allocator counts it. Under a launcher: -m support.peaks RUNS.json"""

import copy
import gc
import json
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from unittest import mock

from support.runs import CONFIG
from tt_ext.report import charts
from tt_ext.runtime.device import tensor_peak
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import join_world
from tt_ext.training import distill


class FreeingOnMainThread(ThreadPoolExecutor):
    """torch's CPU profiler misses frees on other threads, so a checkpoint's copies would seem to stay in memory.

    The writer gets a shallow copy of each argument, so that the caller holds the last reference to the tensors.
    """

    def submit(self, function, /, *args):
        future = super().submit(function, *map(copy.copy, args))
        wait([future])
        return future


def measured_peak(overrides, device):
    gc.collect()
    with mock.patch("tt_ext.checkpoint.writer.ThreadPoolExecutor", FreeingOnMainThread):
        return tensor_peak(lambda: distill(CONFIG, overrides), device)


if __name__ == "__main__":
    charts.CHARTS = ()
    with join_world("cpu") as world:
        peaks = [
            measured_peak(overrides, world.device) for overrides in json.loads(Path(sys.argv[1]).read_text())
        ]
        logger.info(f"PEAKS {peaks}")
