"""How far does fp8_matmul move a model's output? The KL that a run measures before step 1.

python -m benchmarks.fp8 DATA [key=value ...]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.common import BASELINE, DEVICE, read_lines, write_lines
from tt_ext.config.loading import load_config
from tt_ext.runtime.world import World
from tt_ext.training.fp8 import start_fp8
from tt_ext.training.setup import build_run

_ROWS = 40


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a JSON Lines file")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = write_lines(Path(scratch) / "rows.jsonl", read_lines(arguments.data)[:_ROWS])
        settings = [f"data={rows}", f"output_dir={scratch}/run", f"device={DEVICE.type}", "val_data=null"]
        settings += ["fp8_matmul=both", "tokenizer.max_seq_len=512", "batch_size=1", "seed=0"]
        start_fp8(build_run(load_config(BASELINE, [*settings, *arguments.overrides]), World(DEVICE)))


if __name__ == "__main__":
    main()
