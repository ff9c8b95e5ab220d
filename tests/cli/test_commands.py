import io
import json
import shutil
import sys
from contextlib import redirect_stdout
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from support.processes import PYTHON, execute
from support.runs import CONFIG, SHIPPED, Output, chat
from torchtune._cli.tune import main as tune_main

from tt_ext.cli import main
from tt_ext.config.loading import load_config
from tt_ext.config.shipped import shipped_configs
from tt_ext.errors import UserError
from tt_ext.guard.toys import DEMO_CHATS
from tt_ext.runtime import hub
from tt_ext.runtime import versions as compatibility
from tt_ext.training import distill


def check(capsys, *overrides):
    try:
        main(["check", "--config", CONFIG, "--json", *overrides])
        status = 0
    except SystemExit as stop:
        status = stop.code
    verdict = json.loads(capsys.readouterr().out)
    assert verdict["go"] == (status == 0)
    return status, {result["name"]: result for result in verdict["checks"]}


def test_ls_and_cp(tmp_path, capsys):
    main(["ls"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(shipped_configs())
    main(["cp", SHIPPED, str(tmp_path / "mine.yaml")])
    assert load_config(str(tmp_path / "mine.yaml")) == load_config(SHIPPED)
    for name, message in ((SHIPPED, "exists"), ("h100_8b_to_3b", "Did you mean 'h100_8B_to_3B'")):
        with pytest.raises(SystemExit, match="1"):
            main(["cp", name, str(tmp_path / "mine.yaml")])
        assert message in capsys.readouterr().err


def test_check_says_go_and_shows_a_sample(run, toys, capsys):
    status, results = check(capsys, *toys.settings(run.root / "out", run.data([chat("Hi", "Hello")])))
    assert (status, {result["status"] for result in results.values()}) == (0, {"ok"})
    assert "[[Hello<|im_end|>]]" in results["data"]["detail"]
    assert not (run.root / "out").exists()


def test_check_names_every_fault_at_once(run, toys, capsys, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr(compatibility.metadata, "requires", lambda _: ["torchao<0.1"])
    status, results = check(capsys, *toys.settings(run.root / "out", run.data([{"a": 1}]), "device=tpu"))
    assert status == 1
    failed = {name for name, result in results.items() if result["status"] == "failed"}
    assert failed == {"versions", "device", "disk", "data"}
    assert "pip install 'torchao<0.1'" in results["versions"]["detail"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_missing_gpu_gets_the_next_step(run):
    with pytest.raises(UserError, match=r"sees no GPU.*device=cpu"):
        run(config="h100_8B_to_3B")


def test_a_gated_model_gets_the_next_step(run, monkeypatch):
    def refuse(*_args, **_kwargs):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(hub, "snapshot_download", refuse)
    with pytest.raises(UserError, match=r"owner/gated is gated.*hf auth login"):
        run("teacher=owner/gated")


def test_a_sample_prints_on_any_terminal_and_cannot_steer_it(run):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as terminal:
        run(run.data([chat("Zo\u00eb", "\x1b[2J")]))
    assert rb"Zo\xeb" in terminal.buffer.getvalue()
    assert b"\x1b" not in terminal.buffer.getvalue()


def test_importing_patches_nothing(tmp_path):
    script = """
import importlib, sys
import torch.nn.attention.flex_attention, torchtune.modules.loss, torchtune.training, torchtune.datasets

def names():
    modules = [m for n, m in sys.modules.items() if n.startswith(("torchtune.", "torch.nn."))]
    owners = modules + [x for m in modules for x in vars(m).values() if isinstance(x, type)]
    return {(id(owner), name): value for owner in owners for name, value in vars(owner).items() if callable(value)}

before = names()
for part in ("attention", "data", "guard", "losses", "models", "teacher", "training"):
    importlib.import_module(f"tt_ext.{part}")
after = names()
print("changed:", [key[1] for key, value in before.items() if after[key] is not value])
"""
    (tmp_path / "imports.py").write_text(script)
    assert "changed: []" in execute([*PYTHON, tmp_path / "imports.py"])


def test_a_missing_logger_package_is_named_before_anything_loads(run, toys, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    logger = "metric_logger=torchtune.training.metric_logging.WandBLogger"
    status, results = check(capsys, *toys.settings(run.root / "out", logger))
    assert (status, results["logger"]["status"]) == (1, "failed")
    with pytest.raises(UserError, match="pip install wandb"):
        run(logger)


@pytest.mark.parametrize("recipe", ["kd_distributed", "generate", "cache_teacher", "evaluate"])
def test_each_recipe_has_help(recipe, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["tune", "run", f"tt_ext/{recipe}", "--config", CONFIG, "--help"])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(SystemExit, match="0"):
        tune_main()
    assert f"tt_ext/{recipe} --config NAME [key=value ...]" in capsys.readouterr().out


def test_distill_takes_a_dict_and_returns_what_it_wrote(run, toys):
    models = {"student": toys.student, "teacher": toys.teacher, "model": {"lora_rank": 2}}
    config = models | {"data": DEMO_CHATS, "val_data": 0.1, "output_dir": run.root / "out"}
    result = distill(config, {"max_steps": 1, "tokenizer.max_seq_len": 256})
    written = Output(result.output_dir)
    assert result.metrics == written.steps[-1] | written.validations[-1]
    assert (result.model_dir / "model.safetensors").is_file()
    assert (result.adapter_dir / "adapter_config.json").is_file()
    assert result.checkpoint_dir.is_dir()
