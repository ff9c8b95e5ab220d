"""Which settings a resumed run keeps, and numbers that are written as text."""

import inspect
import json
import shutil
from functools import partial

import pytest
from support.runs import CONFIG, SHIPPED, assert_same_weights

from tt_ext.config import shipped
from tt_ext.config.loading import load_config
from tt_ext.config.secrets import without_secrets
from tt_ext.data import hf_tokenizer
from tt_ext.errors import UserError

RESUME = "resume_from_checkpoint=True"
WARMUP = (
    "lr_scheduler={_component_: torchtune.training.get_cosine_schedule_with_warmup, num_warmup_steps: 100}"
)


def edit(file, *pairs):
    text = file.read_text()
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    file.write_text(text)


@pytest.fixture
def shipped_file(tmp_path, monkeypatch):
    """A copy that stands for the shipped config, so that a test can change it as an upgrade would."""
    files = {name: shutil.copy(file, tmp_path) for name, file in shipped.shipped_configs().items()}
    monkeypatch.setattr(
        shipped, "shipped_configs", lambda: {name: tmp_path / f"{name}.yaml" for name in files}
    )
    return tmp_path / f"{SHIPPED}.yaml"


def test_a_changed_shipped_config_does_not_change_a_run(run, shipped_file, capsys):
    shutil.copy(CONFIG, shipped_file)
    run = partial(run, config=SHIPPED)
    straight = run("max_steps=4")
    run(into="run")
    edit(
        shipped_file,
        ("lr: 5e-4", "lr: 5e-2\n  eps: 0.1"),
        ("lora_rank: 16", "lora_rank: 4"),
        ("max_seq_len: 512", "max_seq_len: 64"),
        ("kd_ratio: 0.5", "kd_ratio: 0.9"),
        ("lr_scheduler: null", WARMUP.replace("=", ": ")),
        ("  lora_attn_modules: null", ""),
        ("clip_grad_norm: 1.0", "clip_grad_norm: null"),
    )
    assert_same_weights(run("max_steps=4", RESUME, into="run"), straight)
    assert "optimizer.lr=0.0005" in capsys.readouterr().out


def test_only_the_user_changes_a_setting(run):
    folder = run(
        "optimizer.weight_decay=0.5", "optimizer.lr=0.2", "kd_ratio=0.25", into="run", config=SHIPPED
    ).folder

    def resumed(*overrides, config=SHIPPED):
        return load_config(config, [f"output_dir={folder}", RESUME, *overrides])

    config = resumed("optimizer={lr: 0.1}", "teacher=other")
    assert config.optimizer == {"_component_": "torch.optim.AdamW", "lr": 0.1, "weight_decay": 0.5}
    assert (config.kd_ratio, config.max_steps) == (0.25, None)  # The trial has ended, so it trains on.
    assert (config.model["source"], config.teacher_model["source"]) == (str(run.toys.student), "other")
    assert "weight_decay" not in resumed("~optimizer.weight_decay").optimizer
    assert resumed("~optimizer", "optimizer=torch.optim.SGD").optimizer == {"_component_": "torch.optim.SGD"}
    assert resumed(config="h100_8B_to_3B").kd_ratio == 1
    assert load_config(SHIPPED, [f"output_dir={folder}"]).kd_ratio == 1
    (folder / "checkpoints/step_2").rename(folder / "checkpoints/step_1")  # as if it had been stopped
    assert (resumed().max_steps, resumed("max_steps=null").max_steps) == (2, None)


def test_the_users_own_file_and_a_changed_default(run, tmp_path, monkeypatch):
    file = tmp_path / "mine.yaml"
    file.write_text(
        "batch_size: 3\nkd_ratio: 0.25\nclip_grad_norm: 2\ndata: ${tt_ext.bundled:demo_chats.jsonl}\n"
    )
    folder = run("batch_size=2", config=file, into="run").folder
    edit(file, ("0.25", "0.75"), ("clip_grad_norm: 2\n", ""))
    signature = inspect.signature(hf_tokenizer)
    began_with = signature.parameters["max_seq_len"].default
    parameters = [
        p.replace(default=77) if p.name == "max_seq_len" else p for p in signature.parameters.values()
    ]
    monkeypatch.setattr(
        hf_tokenizer, "__signature__", signature.replace(parameters=parameters), raising=False
    )
    config = load_config(file, run.toys.settings(folder, RESUME))
    assert (config.kd_ratio, config.clip_grad_norm, config.batch_size) == (0.75, 1, 2)
    assert config.tokenizer["max_seq_len"] == began_with


def test_numbers_in_quotes_or_from_the_environment(monkeypatch):
    monkeypatch.setenv("RATIO", "0.25")
    quoted = ["optimizer.lr='1e-4'", "optimizer.betas=['0.8','0.9']", "batch_size='2'", "model.lora_rank='4'"]
    quoted += ["val_data='0.2'", "guard.spike_factor='20'", "model.revision='123'", "output_dir='7'"]
    config = load_config(CONFIG, [*quoted, "kd_ratio=${oc.env:RATIO}"])
    assert (config.optimizer["lr"], config.optimizer["betas"]) == (1e-4, [0.8, 0.9])
    assert (config.batch_size, config.model["lora_rank"], config.guard.spike_factor) == (2, 4, 20)
    assert (config.val_data, config.kd_ratio) == (0.2, 0.25)
    assert (config.model["revision"], config.output_dir) == ("123", "7")
    stored = without_secrets(config)
    assert (stored["kd_ratio"], stored["batch_size"]) == ("${oc.env:RATIO}", 2)


@pytest.mark.parametrize("lr", ["0", "-1e-4", ".nan", ".inf", "fast", "True"])
def test_a_learning_rate_that_cannot_train_is_refused(lr):
    with pytest.raises(UserError, match=r"optimizer\.lr is .* a number above 0"):
        load_config(CONFIG, [f"optimizer.lr={lr}"])


def test_a_warmup_longer_than_the_run_is_fitted_to_it(run):
    assert run(WARMUP, "max_steps=1").column("lr") == [5e-4]
    assert run(WARMUP, "max_steps=10").column("lr")[:2] == [0, 5e-4]
    # The user has said that these are the first steps of a longer schedule.
    assert run(WARMUP, "lr_scheduler.num_training_steps=1000").column("lr") == [0, pytest.approx(5e-6)]


def test_an_edit_of_the_teachers_config_is_noticed_on_resume(run, capsys):
    teacher = shutil.copytree(run.toys.teacher, run.root / "teacher")
    run(f"teacher={teacher}", "val_data=0.05", into="run")
    settings = json.loads((teacher / "config.json").read_text())
    (teacher / "config.json").write_text(json.dumps(settings | {"rms_norm_eps": 0.1}))
    output = run(f"teacher={teacher}", "val_data=0.05", "max_steps=3", RESUME, into="run")
    assert "the teacher's config.json: rms_norm_eps was" in capsys.readouterr().out
    assert [line["step"] for line in output.validations if line.get("new_baseline")] == [2]
