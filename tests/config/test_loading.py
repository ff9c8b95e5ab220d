import pytest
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
        ("batch_size='2'", "batch_size is '2', but it must be a whole number"),
        ("batch_size=2.0", "batch_size is 2.0, but it must be a whole number"),
        ("kd_ratio=True", r"kd_ratio is True, but it must be a number\."),
        ("kd_ratio=.nan", "kd_ratio is nan, but it must be from 0 to 1"),
        ("compile=1", "compile is 1, but it must be True or False"),
        ("clip_grad_norm=0", "clip_grad_norm is 0, but it must be at least 1e-12"),
        ("clip_grad_norm=all", "must be a number or inf or null"),
        ("guard=3", "guard is 3, but it must be a block of keys"),
        ("guard.inject.step=0", "guard.inject.step is 0, but it must be at least 1"),
        ("model.lora_rank='4'", "model.lora_rank is '4', but it must be a whole number or null"),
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
