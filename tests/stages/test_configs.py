"""Which stages run, and where each value comes from."""

import json

import pytest
from support.runs import CONFIG

from tt_ext import api
from tt_ext.config.secrets import without_secrets
from tt_ext.errors import UserError
from tt_ext.stages.configs import Stages, asks_for_stages


def config_of(stages, name):
    return stages.stage(name, stages.first_model).config


@pytest.mark.parametrize(
    ("source", "overrides", "names"),
    [
        ({}, "teacher=a/big prune.params=3B", "prune distill"),
        ({}, "teacher=a/big prune.params=3B qat.scheme=q4_0", "prune distill qat"),
        ({}, "teacher=a/big student=a/small qat.scheme=q4_0", "distill qat"),
        ({}, "teacher=a/big qat.scheme=q4_0", "qat"),
        ({}, "student=a/small qat.scheme=q4_0", "qat"),
        ({}, "student=a/small qat.scheme=q4_0 teacher_prompt=Be_brief.", "distill qat"),
        ("h100_8B_to_3B", "teacher=a/big prune.params=3B qat.scheme=q4_0", "prune distill qat"),
        ("cpu_135M_to_q4_0", "student=a/big prune.params=3B", "prune distill qat"),
        ("cpu_360M_compress", "student=a/small", "distill qat"),
        ("cpu_360M_compress", "prune.params=null", "qat"),
        (CONFIG, "student=null prune.params=3B", "prune distill"),
    ],
)
def test_the_stages_are_those_that_the_config_asks_for(source, overrides, names):
    stages = Stages.load(source, ["data=rows.jsonl", *overrides.split()])
    assert stages.names == tuple(names.split())
    assert stages.first_model["source"] != "meta-llama/Llama-3.2-3B-Instruct"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("", "needs a model|needs 'teacher'"),
        ("teacher=a/big", "nothing to do"),
        ("teacher=a/big student=a/small prune.params=3B", "student=null .* prune.params=null"),
        ("teacher=a/big prune.params=3B compress.qat.max_steps=3", "no effect: qat.scheme is null"),
        ("teacher=a/big prune.params=3B compress.distill.val_data=0.5", "cannot differ between the stages"),
        ("teacher=a/big prune.params=3B save_adapter_weights_only=True", "whole model"),
    ],
)
def test_a_contradiction_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        Stages.load({"data": "rows.jsonl"}, overrides.split())


def test_a_stages_defaults_beat_a_shipped_config_for_another_student(big):
    stages = Stages.load("h100_8B_to_3B", [f"teacher={big}", "prune.params=80%", "qat.scheme=q4_0"])
    recovery, qat = config_of(stages, "distill"), config_of(stages, "qat")
    assert [x.optimizer["lr"] for x in (recovery, qat)] == [1e-4, 1e-5]
    for config in (recovery, qat):
        assert (config.kd_ratio, config.model["lora_rank"]) == (1, None)
        assert config.tokenizer["source"] == config.teacher_model["source"] == str(big)
        assert config.lr_scheduler is not None
    assert (recovery.qat.scheme, qat.qat.scheme) == (None, "q4_0")
    assert qat.qat.calibration_tokens > 0


def test_a_shipped_config_keeps_its_values_in_the_stage_that_it_was_written_for(big):
    config = config_of(Stages.load("cpu_135M_to_q4_0", [f"student={big}"]), "qat")
    assert (config.optimizer["lr"], config.qat.calibration_tokens) == (3e-5, 16384)
    for override, tokens in {"qat.scheme=w4a16": 1024, "qat.scheme=q8_0": 0, "model.lora_rank=4": 0}.items():
        stages = Stages.load("cpu_360M_compress", [f"teacher={big}", override])
        assert config_of(stages, "qat").qat.calibration_tokens == tokens


def test_an_override_beats_the_file_and_a_stages_block_beats_the_top(big):
    source = {"teacher": str(big), "data": "rows.jsonl", "prune": {"params": 0.8}, "qat": {"scheme": "q4_0"}}
    source |= {"optimizer": {"lr": 1}, "compress": {"qat": {"optimizer.lr": 2}}}

    def rates(*overrides):
        stages = Stages.load(source, overrides)
        return [config_of(stages, name).optimizer["lr"] for name in ("distill", "qat")]

    assert rates() == [1, 2]
    assert rates("optimizer.lr=3") == [3, 3]
    assert rates("compress.distill.optimizer.lr=4", "optimizer.lr=3") == [4, 3]
    with_lora = config_of(Stages.load(source, ["model.lora_rank=4"]), "qat")
    assert (with_lora.model["lora_rank"], with_lora.qat.calibration_tokens) == (4, 0)
    with pytest.raises(UserError, match=r"stage qat: Unknown config key 'lr'.*optimizer.lr"):
        rates("compress.qat.lr=4")


def test_files_under_output_dir_are_shared_and_a_secret_stays_out_of_the_record(big, monkeypatch):
    monkeypatch.setenv("A_SECRET", "hunter2")
    source = {
        "teacher": str(big),
        "output_dir": "out",
        "data": "${output_dir}/rows.jsonl",
        "prune": {"params": 0.8},
    }
    overrides = [
        "teacher_cache=${output_dir}/cache",
        "compress.distill.teacher_server.model=${oc.env:A_SECRET}",
    ]
    config = config_of(Stages.load(source, overrides), "distill")
    assert (config.output_dir, config.teacher_cache) == ("out/distill", "out/cache")
    assert (config.dataset["source"], config.teacher_server.model) == ("out/rows.jsonl", "hunter2")
    assert "hunter2" not in json.dumps(without_secrets(config))


@pytest.mark.parametrize("override", ["prune.params=80%", "compress.distill.max_steps=1"])
def test_plain_distillation_does_not_ignore_the_stages(toys, tmp_path, override):
    settings = toys.settings(tmp_path, override)
    assert asks_for_stages(CONFIG, settings)
    assert not asks_for_stages(CONFIG, settings[:-1])
    with pytest.raises(UserError, match="tune run tt_ext/compress"):
        api.distill(CONFIG, settings)
    assert not any(tmp_path.iterdir())
