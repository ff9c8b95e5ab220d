"""The tensor peak of real runs, as the allocator counts it. Under a launcher: -m support.peaks RUNS.json"""

import gc
import json
import sys
from pathlib import Path

from support.runs import CONFIG
from tt_ext.distributed.world import join_world
from tt_ext.report import charts
from tt_ext.training import distill
from tt_ext.utils.device import tensor_peak
from tt_ext.utils.logging import logger


def measured_peak(overrides, device):
    gc.collect()
    return tensor_peak(lambda: distill(CONFIG, overrides), device)


if __name__ == "__main__":
    charts.CHARTS = ()
    with join_world("cpu") as world:
        peaks = [
            measured_peak(overrides, world.device) for overrides in json.loads(Path(sys.argv[1]).read_text())
        ]
        logger.info(f"PEAKS {peaks}")
