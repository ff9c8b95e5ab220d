"""Runs that are built but not trained, for tests of their parts."""

import torch

from support.runs import CONFIG
from tt_ext.config import blocks
from tt_ext.config.loading import load_config
from tt_ext.config.schema import DEFAULT_TEACHER
from tt_ext.data.chat.teacher_view import TeacherRenderer, TeacherRenderers
from tt_ext.data.prepare import prepare_data
from tt_ext.runtime.world import World
from tt_ext.training import setup

WORLD = World(torch.device("cpu"))


def built(toys, folder, *overrides):
    return setup.build_run(load_config(CONFIG, toys.settings(folder / "unused", *overrides)), WORLD)


def built_without_data(toys, folder, *overrides, world=WORLD):
    config = load_config(CONFIG, toys.settings(folder / "unused", *overrides))
    return setup.build_run_without_data(config, setup.build_models(config, world, for_training=True))


def built_for(gpu, toys, *overrides):
    return setup.build_models(load_config(CONFIG, toys.settings("unused", *overrides)), WORLD, gpu=gpu)


def prepared(config, tokenizer, scratch, renderer=None, **options):
    """The config's data, for one teacher."""
    renderers = TeacherRenderers(
        {DEFAULT_TEACHER: renderer or TeacherRenderer(tokenizer, prompt=config.teacher_prompt)}
    )
    return prepare_data(blocks.data_config(config), tokenizer, renderers, scratch, WORLD, **options)
