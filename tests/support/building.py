"""Runs that are built but not trained, for tests of their parts."""

import torch

from support.runs import CONFIG
from tt_ext.config.loading import load_config
from tt_ext.runtime.world import World
from tt_ext.training.preflight.purposes import NOTHING_RECORDED, TRAINING
from tt_ext.training.setup import build_run

WORLD = World(torch.device("cpu"))


def built(toys, folder, *overrides, purpose=TRAINING, recorded=NOTHING_RECORDED, **options):
    config = load_config(CONFIG, toys.settings(folder / "unused", *overrides))
    return build_run(config, WORLD, purpose, recorded, **options)
