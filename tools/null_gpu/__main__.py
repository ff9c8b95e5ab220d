"""Runs a command on the null GPU: python -m tools.null_gpu [--gpu NAME] [--gpus N] COMMAND..."""

import argparse
import os
from pathlib import Path

from tools.null_gpu.environment import CARDS, SCRATCH, environment


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.null_gpu", description=__doc__)
    parser.add_argument("--gpu", choices=CARDS, default="h100", help="the card to present")
    parser.add_argument("--gpus", type=int, default=1, help="how many of them")
    parser.add_argument("--scratch", type=Path, default=SCRATCH, help="for the driver and caches")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    if not given.command:
        parser.error("name a command, such as: tune run tt_ext/kd_distributed --config NAME")
    variables = os.environ | environment(given.scratch, given.gpu, given.gpus)
    try:
        os.execvpe(given.command[0], given.command, variables)
    except OSError as error:
        parser.error(f"cannot run {given.command[0]}: {error.strerror}. Is the virtual environment active?")


if __name__ == "__main__":
    main()
