"""The recipe of a config that names only its models, its data and its folder."""

import json
import math

import pytest
from support import oracle
from support.runs import SHIPPED, Output, assert_same_weights, demo_chats, inject
from support.stock import RECIPES

from tt_ext.cli import main
from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.models import build, settings
from tt_ext.training.replay import replay

FOUR_LINES = {"student": "a/b", "teacher": "c/d", "data": "e.jsonl", "output_dir": "out"}


@pytest.fixture
def bare(run):
    (file := run.root / "bare.yaml").write_text("seed: 0\ndevice: cpu\n")
    return lambda *overrides, **options: run(run.data(demo_chats(2)), *overrides, config=file, **options)


def test_four_lines_train_on_the_divergence_alone_with_warmup_and_decay(bare, toys):
    output = bare("max_steps=40")
    figures, _ = oracle.step(toys.student, toys.teacher, demo_chats(2), ratio=1)
    assert output.steps[0]["loss"] == pytest.approx(figures["kd_loss"], rel=1e-5)
    decay = [0.55 + 0.45 * math.cos(math.pi * n / 38) for n in range(38)]
    assert output.column("lr") == pytest.approx([5e-5 * x for x in (1 / 3, 2 / 3, *decay)])


@pytest.mark.parametrize("config", [FOUR_LINES, SHIPPED, "h100_8B_to_3B"])
@pytest.mark.parametrize(
    ("overrides", "lr", "kd_ratio"),
    [
        (["model.lora_rank=null"], 5e-5, 1),
        (["model.lora_rank=64"], 5e-4, 1),
        (["model.lora_rank=64", "model.lora_alpha=null"], 1.25e-4, 1),
        (["model.lora_rank=null", "optimizer=torch.optim.Adam", "qat.scheme=q8_0"], 1e-5, 1),
        (["optimizer.lr=0.1", "teacher=null"], 0.1, 0),
        (["optimizer.lr=0.1", "teacher_alignment=bytes"], 0.1, 0.5),
    ],
)
def test_a_default_follows_the_keys_that_it_depends_on(config, overrides, lr, kd_ratio):
    loaded = load_config(config, overrides)
    assert (loaded.optimizer["lr"], loaded.kd_ratio) == pytest.approx((lr, kd_ratio))


def test_a_sample_may_take_a_quarter_of_a_pack():
    lengths = [
        load_config(FOUR_LINES, [f"tokenizer.max_seq_len={n}"]).on_policy.max_new_tokens
        for n in (512, 8192, 65536)
    ]
    assert [load_config(FOUR_LINES).on_policy.max_new_tokens, *lengths] == [512, 256, 2048, 4096]


def test_the_schedule_and_the_clipping_can_be_changed_or_removed(bare):
    for overrides in (["~lr_scheduler", "~clip_grad_norm"], ["lr_scheduler=null", "clip_grad_norm=null"]):
        config = load_config(SHIPPED, overrides)
        assert (config.lr_scheduler, config.clip_grad_norm) == (None, None)
    assert load_config(FOUR_LINES).clip_grad_norm == 1
    assert bare("lr_scheduler.num_warmup_steps=1").column("lr") == pytest.approx([2.5e-5, 5e-5])
    with pytest.raises(UserError, match=r"lr_scheduler\.warmup_ratio is 5, but it must be from 0 to 1"):
        bare("lr_scheduler.warmup_ratio=5")


def test_a_config_of_torchtunes_gets_its_defaults(tmp_path):
    text = (RECIPES / "configs/qwen2/1.5_to_0.5B_KD_lora_single_device.yaml").read_text()
    for key in ("kd_ratio", "clip_grad_norm"):
        text = text.replace(f"\n{key}:", "\n#")
    (file := tmp_path / "stock.yaml").write_text(text)
    config = load_config(file)
    assert (config.kd_ratio, config.clip_grad_norm, config.optimizer["lr"]) == (0.5, None, 3e-4)


def test_lora_adapts_every_linear_layer_and_a_later_default_changes_no_run(bare, monkeypatch, tmp_path):
    output = bare("model.lora_rank=4", "optimizer.lr=0.01", inject("gradient_inf", step=2), into="run")
    adapter = json.loads((output.folder / "adapter/adapter_config.json").read_text())
    assert (adapter["lora_alpha"], len({x.rpartition(".")[2] for x in adapter["target_modules"]})) == (32, 7)

    for function in (build.from_pretrained, settings.student_settings):
        rank, _, dropout, _, *others = function.__defaults__
        monkeypatch.setattr(function, "__defaults__", (rank, 7, dropout, ["v_proj"], *others))
    main(["export", str(output.folder), "--to", str(tmp_path / "later/final")])
    assert_same_weights(Output(tmp_path / "later"), output)
    assert replay(output.folder / "incidents/step_2").metrics.loss == output.steps[1]["loss"]
    assert len(bare("max_steps=3", "resume_from_checkpoint=True", into="run").steps) == 3


@pytest.mark.parametrize("config", [FOUR_LINES, SHIPPED])
def test_the_rate_goes_by_the_alpha_of_an_adapter_that_is_trained_on(config, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"r": 128, "lora_alpha": 256}')
    loaded = load_config(config, [f"student={tmp_path}", "optimizer.lr=null"])
    assert loaded.optimizer["lr"] == pytest.approx(5e-4 / 8)
