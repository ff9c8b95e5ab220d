import json
import shutil

import pytest
import torch
from support.runs import CONFIG, edit_json
from support.stock import stock_config

from tt_ext.config.blocks import model_config
from tt_ext.config.loading import load_config
from tt_ext.models.build import build_model


def identity(config, overrides):
    found = build_model(model_config(load_config(config, overrides)), torch.float32).identity()
    assert json.loads(json.dumps(found)) == found
    return found


def changed_keys(one, other):
    return [key for key in one | other if one.get(key) != other.get(key)]


@pytest.mark.parametrize(
    ("override", "fields", "keys"),
    [
        ("model.lora_alpha=8", {}, ["model.lora_alpha"]),
        ("model.lora_alpha=32.0", {"max_position_embeddings": 99}, []),
        ("model.lora_dropout=0.1", {"rms_norm_eps": 0.1}, ["config.json: rms_norm_eps"]),
        ("seed=1", {"rope_parameters": {"rope_theta": 5.0}}, ["config.json: rope_theta"]),
    ],
)
def test_of_from_pretrained(toys, tmp_path, override, fields, keys):
    student = shutil.copytree(toys.student, tmp_path / "student")
    edit_json(student / "config.json", lambda record: record.update(fields))
    other = identity(CONFIG, toys.settings("unused", f"student={student}", override))
    assert changed_keys(identity(CONFIG, toys.settings("unused")), other) == keys


@pytest.mark.parametrize(
    ("override", "keys"),
    [
        ("model.rope_base=5", ["model.rope_base"]),
        ("model.use_dora=True", ["model.use_dora"]),
        ("model.use_dora=False", []),
        ("model.lora_dropout=0.1", []),
        ("model.lora_attn_modules=[v_proj,k_proj,q_proj]", []),
    ],
)
def test_of_a_stock_builder(toys, tmp_path, override, keys):
    config = stock_config(tmp_path, toys)
    assert changed_keys(identity(config, []), identity(config, [override])) == keys
