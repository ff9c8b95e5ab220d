import pytest
import torch
from support.runs import CONFIG

from tt_ext.config.loading import config_from_values, load_config, values_of
from tt_ext.config.shipped import find_config
from tt_ext.errors import UserError


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("kd_ration=0.5", "Unknown config key 'kd_ration'. Did you mean 'kd_ratio'"),
        ("guard.fatl=True", "'guard.fatl'. Did you mean 'fatal'"),
        ("model.lora_rnk=4", "'model.lora_rnk'.*Did you mean 'lora_rank'"),
        ("optimizer.weight_decy=0", "Did you mean 'weight_decay'"),
        ("optimizer=torch.optim.AdamX", "torch.optim has no 'AdamX'. Did you mean"),
        ("kd_ratio=2", "kd_ratio is 2, but it must be from 0 to 1"),
        ("batch_size=two", "batch_size is 'two', but it must be a whole number"),
        ("batch_size=True", "must be a whole number"),
        ("batch_size='two'", "batch_size is 'two', but it must be a whole number"),
        ("batch_size=2.0", "batch_size is 2.0, but it must be a whole number"),
        ("kd_ratio=True", r"kd_ratio is True, but it must be a number\."),
        ("kd_ratio=.nan", "kd_ratio is nan, but it must be from 0 to 1"),
        ("compile=1", "compile is 1, but it must be True or False"),
        ("clip_grad_norm=0", "clip_grad_norm is 0, but it must be at least 1e-12"),
        ("clip_grad_norm=all", "must be a number or inf or null"),
        ("guard=3", "guard is 3, but it must be a block of keys"),
        ("guard.inject.step=0", "guard.inject.step is 0, but it must be at least 1"),
        ("model.lora_rank='4.5'", "model.lora_rank is 4.5, but it must be a whole number or null"),
        ("from_environment=[]", "Unknown config key 'from_environment'"),
        ("~output_dir", "The config needs 'output_dir'"),
        ("teacher_model.quantize=int4", "nf4 or int8 or fp8"),
        ("val_data=3", "fraction between 0 and 1"),
        ("student=null", "needs 'student'"),
        ("output_dir=${nowhere}", "Cannot work out 'output_dir'"),
        ("max_steps", "Write key=value"),
        ("~absent", "no such key"),
    ],
)
def test_a_mistake_is_named_with_a_hint(override, message):
    with pytest.raises(UserError, match=message):
        load_config(CONFIG, [override])


def test_an_int_is_accepted_for_a_float_and_stored_as_written():
    values = values_of(load_config(CONFIG, ["kd_ratio=1", "guard.spike_factor=20", "kd_loss.temperature=2"]))
    assert (
        repr([values["kd_ratio"], values["guard"]["spike_factor"], values["kd_loss"]["temperature"]])
        == "[1, 20, 2]"
    )


def test_a_key_of_the_users_own_is_fine_if_an_interpolation_uses_it():
    assert load_config(CONFIG, ["root=/data", "output_dir=${root}/run"]).output_dir == "/data/run"


def test_four_lines_are_a_config(tmp_path):
    (tmp_path / "c.yaml").write_text("student: a/b\nteacher: c/d\ndata: e.jsonl\noutput_dir: out\n")
    config = load_config(str(tmp_path / "c.yaml"))
    assert (config.model["source"], config.dataset["source"], config.guard.enabled) == (
        "a/b",
        "e.jsonl",
        True,
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    text = "# Caf\u00e9\n" + find_config(CONFIG).read_text()
    (tmp_path / "c.yaml").write_text(text, encoding=encoding, newline="\r\n")
    assert load_config(str(tmp_path / "c.yaml")) == load_config(CONFIG)


def test_text_that_looks_like_an_interpolation_stays_text_when_read_back():
    values = values_of(load_config(CONFIG)) | {"output_dir": "a${oc.env:HOME}\\${b}"}
    assert config_from_values(values).output_dir == values["output_dir"]


@pytest.mark.parametrize(
    "override", ["hang_timeout_minutes=0", "save_every_n_minutes=-1", "save_every_n_minutes=.nan"]
)
def test_a_duration_is_above_zero(override):
    with pytest.raises(UserError, match="above 0, or null"):
        load_config(CONFIG, [override])


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("lr", "optimizer.lr"),
        ("learning_rate", "optimizer.lr"),
        ("betas", "optimizer.betas"),
        ("lora_rank", "model.lora_rank"),
        ("fraction", "on_policy.fraction"),
        ("num_train_epochs", "epochs"),
    ],
)
def test_a_key_outside_its_block_is_pointed_to_it(wrong, right):
    with pytest.raises(UserError, match=f"Did you mean '{right}'"):
        load_config(CONFIG, [f"{wrong}=1"])


@pytest.mark.parametrize(
    "text", [r"#### (\d+)", "Rule: be brief # always", r"[A-D]", "42", "a\nb 😀", '"a" or "b"']
)
def test_prose_and_patterns_are_taken_as_typed(text):
    assert load_config(CONFIG, [f"teacher_prompt={text}"]).teacher_prompt == text
    assert load_config(CONFIG, {"teacher_prompt": text}).teacher_prompt == text
    assert load_config(CONFIG, [f"answer_pattern='{text.strip()}'".replace("\n", " ")]).answer_pattern == (
        text.replace("\n", " ")
    )


def test_prose_on_the_command_line_is_not_interpolated():
    text = "Fill in ${data}, ${name} and a lone ${"
    assert load_config(CONFIG, [f"teacher_prompt={text}"]).teacher_prompt == text


def test_a_dict_is_read_as_a_file_is(tmp_path):
    values = {"student": "a/b", "teacher": "c/d", "data": "rows.jsonl", "output_dir": tmp_path / "out"}
    (tmp_path / "config.yaml").write_text("".join(f"{key}: {value}\n" for key, value in values.items()))
    expected = load_config(
        tmp_path / "config.yaml",
        ["optimizer=torch.optim.Adam", "optimizer.lr=1e-5", "optimizer.betas=[0.8,0.9]"],
    )
    overrides = {"optimizer": "torch.optim.Adam", "optimizer.lr": 1e-5, "optimizer.betas": (0.8, 0.9)}
    assert load_config(values, overrides) == expected
    with pytest.raises(UserError, match="student is a Linear, but a config holds only"):
        load_config(values | {"student": torch.nn.Linear(1, 1)})


def test_torchtunes_configs_are_found_by_their_names():
    name = "qwen2/1.5_to_0.5B_KD_lora_single_device"
    assert load_config(name).model["_component_"] == "torchtune.models.qwen2.lora_qwen2_0_5b"
    with pytest.raises(UserError, match=f"Did you mean '{name}'"):
        load_config(name.replace("single", "singel"))
