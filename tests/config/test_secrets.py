"""What is stored of the settings, and what a replay makes of that."""

import dataclasses
import json

import pytest
from support.runs import CONFIG

from tt_ext.config.loading import load_config, with_overrides
from tt_ext.config.secrets import safe_settings, without_credentials, without_secrets
from tt_ext.errors import UserError
from tt_ext.guard.replay_config import recorded_config

LOGGER = "metric_logger={_component_: torchtune.training.metric_logging.WandBLogger, project: mine}"
DATASET = ("~dataset", "~data", "dataset={_component_: torchtune.datasets.alpaca_dataset}")
# A stand-in for the user's own loss: it takes any argument.
OWN_LOSS = ("~kd_loss", "kd_loss={_component_: argparse.Namespace, skew: 0.1, top: 5, mode: reverse}")


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    monkeypatch.setenv("KEY", "73914")
    monkeypatch.setenv("BLOCK", "{name: '73914'}")


def stored(*overrides):
    return without_secrets(load_config(CONFIG, overrides))


@pytest.mark.parametrize(
    "overrides",
    [
        ["metric_logger.hfToken=a73914"],
        ["metric_logger.password=73914"],
        ["metric_logger.anything=[73914, {name: a73914}]"],
        ["metric_logger.headers={X: Bearer 73914}"],
        ["metric_logger.webhook=https://host/hooks/73914"],
        ["metric_logger.log_dir='s3://host/a?password=73914'"],
        ["metric_logger.name=${oc.env:KEY}"],
        ["metric_logger.api=${oc.env:ABSENT,73914}"],
        ["mine=${oc.env:KEY}", "other=x${mine}", "metric_logger.name=run-${other}"],
        ["mine=${oc.create:${oc.env:BLOCK}}", "metric_logger.name=${mine.name}"],
        ["mine={a: ['${oc.env:KEY}']}", "metric_logger.tags=${mine.a}"],
        ["metric_logger.name=${oc.select:absent,${oc.env:KEY}}"],
        ["seed=${oc.decode:${oc.env:KEY}}"],
        ["mine=${oc.env:KEY}", "seed=${oc.decode:${mine}}"],
        ["student=/models/${oc.env:KEY}"],
        ["data=https://me:73914@host/rows.jsonl"],
        ["teacher_url=http://me:a73914 #b@127.0.0.1"],
        ["teacher_url=[http://me:a73914,b@127.0.0.1]"],
        [*DATASET, "dataset.token=a73914", "dataset.storage_options={path: a73914}"],
        [*OWN_LOSS, "kd_loss.password=73914", "kd_loss.judge=a73914"],
    ],
    ids=lambda overrides: overrides[-1],
)
def test_no_secret_is_stored(overrides):
    config = load_config(CONFIG, [LOGGER, *overrides])
    assert "73914" in repr(config)
    for derived in (config, dataclasses.replace(config, compile=True), with_overrides(config, ["epochs=2"])):
        values = without_secrets(derived)
        assert "73914" not in json.dumps(values)
        assert values["metric_logger"]["project"] == "mine"
        assert safe_settings(values) == values


def test_settings_paths_and_interpolations_are_stored():
    path = "/models/hf_Llama-3-2-3B-Instruct-merged"
    config = load_config(CONFIG, [f"student={path}", *OWN_LOSS, f"kd_loss.table_path={path}"])
    assert without_secrets(config) == dataclasses.asdict(config)
    values = stored(LOGGER, "mine=${oc.env:KEY}", "metric_logger.key=${mine}", "output_dir=/runs/${mine}")
    assert (values["metric_logger"]["key"], values["output_dir"]) == ("${oc.env:KEY}", "/runs/${oc.env:KEY}")


@pytest.mark.parametrize(
    ("url", "kept"),
    [
        ("https://me:p@ss@host:80/a.csv, row 3", "https://<removed>@host:80/a.csv, row 3"),
        ("s3://id:a/b#c@bucket/a", "s3://<removed>@bucket/a"),
        ("https://token@host/a?sig=1&b=2", "https://<removed>@host/a?<removed>"),
        ("hf://datasets/owner/name@v1/a.csv", "hf://datasets/owner/name@v1/a.csv"),
        ("http://host:8000/a@b", "http://host:8000/a@b"),
        ("/data/me@work/what?.csv", "/data/me@work/what?.csv"),
    ],
)
def test_a_url_loses_its_credentials(url, kept):
    assert without_credentials(url) == kept


def replayed(values, scratch, *overrides):
    record = {"config": values, "dtype": "fp32", "versions": {"gpu": None}}
    return recorded_config(record, overrides, True, scratch)


def test_a_replay_gets_a_custom_loss_and_a_stock_builder_back(tmp_path):
    builder = "torchtune.models.qwen2.lora_qwen2_0_5b"
    model = f"model={{_component_: {builder}, lora_attn_modules: [q_proj], lora_alpha: 4}}"
    config = load_config(CONFIG, ["~model", model, *OWN_LOSS])
    again = replayed(without_secrets(config), tmp_path)
    assert (again.model, again.kd_loss) == (config.model, config.kd_loss)


def test_a_replay_asks_for_what_was_not_stored_and_never_reads_the_environment(tmp_path):
    values = stored("student=${oc.env:KEY}", *OWN_LOSS, "kd_loss.judge=strict")
    with pytest.raises(UserError, match=r"student=VALUE kd_loss\.judge=VALUE") as error:
        replayed(values, tmp_path)
    assert "73914" not in str(error.value)
    with pytest.raises(UserError, match=r"command: kd_loss\.judge=VALUE"):
        replayed(values, tmp_path, "student=here", "kd_loss={skew: 0.2}")
    config = replayed(values, tmp_path, "student=here", "kd_loss.judge=strict")
    assert (config.model["source"], config.kd_loss["judge"]) == ("here", "strict")
