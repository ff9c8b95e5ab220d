"""torchtune's KD configs on our recipe."""

import peft
import pytest
import torch
import transformers
from omegaconf import OmegaConf
from support import oracle
from support.runs import PLAIN_SGD, Output, demo_chats, weights_in, write_lines
from support.stock import RECIPES, as_tiktoken, builder_sizes, model_block, stock_config
from torchao.dtypes.nf4tensor import NF4Tensor

from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy
from tt_ext.training import distill
from tt_ext.training.trainer import Trainer

SHIPPED = sorted(RECIPES.glob("configs/*/*KD*.yaml"))
# torchtune's configs say `seed: null`, which draws new adapters at each run.
REPEATABLY_ON_CPU = ("device=cpu", "dtype=fp32", "seed=0")


def test_torchtune_ships_kd_configs():
    assert len(SHIPPED) >= 4


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.stem)
def test_each_passes_validation_unchanged(file):
    assert load_config(str(file)).model["_component_"] == OmegaConf.load(file).model._component_


@pytest.mark.slow
def test_qwen_config_runs_with_only_sizes_and_paths_changed(tmp_path, capsys):
    """With its own tokenizer, data set class, losses, schedule and logger."""
    config = OmegaConf.load(
        next(file for file in SHIPPED if file.stem.endswith("0.5B_KD_lora_single_device"))
    )
    for seed, (role, builder) in enumerate((("", "lora_qwen2"), ("teacher_", "qwen2"))):
        folder = write_toy(tmp_path / builder, "qwen2", seed, vocab_size=151_936, tie_word_embeddings=True)
        transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer.model.save(str(folder))
        (folder / "tokenizer.json").unlink()
        config[f"{role}model"].merge_with(builder_sizes(folder), {"tie_word_embeddings": True})
        config[f"{role}model"]._component_ = f"torchtune.models.qwen2.{builder}"
        config[f"{role}checkpointer"].checkpoint_dir = str(folder)
    student = tmp_path / "lora_qwen2"
    rows = write_lines(tmp_path / "a.jsonl", [{"instruction": "Add 2", "input": "to 3", "output": "5"}] * 4)
    config.tokenizer.merge_with({"path": f"{student}/vocab.json", "merges_file": f"{student}/merges.txt"})
    config.dataset.merge_with(
        {"source": "json", "data_files": str(rows), "cache_dir": str(tmp_path / "arrow")}
    )
    OmegaConf.save(config, tmp_path / "c.yaml")
    output = Output(tmp_path / "out")
    small = [
        "batch_size=1",
        "gradient_accumulation_steps=1",
        "lr_scheduler.num_warmup_steps=1",
        "optimizer.lr=0.001",  # Small enough that Adam does not overshoot.
    ]
    distill(str(tmp_path / "c.yaml"), [f"output_dir={output.folder}", *REPEATABLY_ON_CPU, *small])

    assert "using the fused loss" in capsys.readouterr().out
    first, after_warmup, third, last = output.column("loss")
    assert first == pytest.approx(after_warmup)  # The schedule starts at a rate of zero.
    assert after_warmup > third > last
    assert "kd_loss:" in next(output.folder.rglob("log_*.txt")).read_text()
    tokens = torch.arange(20)[None]
    adapted = peft.PeftModel.from_pretrained(oracle.load(student), output.folder / "adapter")
    merged = oracle.load(output.folder / "final")
    torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.soak
def test_distributed_llama_config_runs_with_only_sizes_and_paths_changed(tmp_path):
    config = OmegaConf.load(next(file for file in SHIPPED if file.stem == "8B_to_1B_KD_lora_distributed"))
    for seed, role in enumerate(("", "teacher_")):
        folder = write_toy(
            tmp_path / f"{role}model", seed=seed, vocab_size=128_256, tie_word_embeddings=not role
        )
        config[f"{role}model"].merge_with(model_block(folder, lora=not role))
        config[f"{role}checkpointer"].checkpoint_dir = str(folder)
        config[f"{role}checkpointer"].checkpoint_files = ["model.safetensors"]
    as_tiktoken(folder, tmp_path)
    rows = write_lines(tmp_path / "a.jsonl", [{"instruction": "Add 2", "input": "to 3", "output": "5"}] * 4)
    config.tokenizer.path = str(tmp_path / "tokenizer.model")
    config.dataset.merge_with(
        {"source": "json", "data_files": str(rows), "cache_dir": str(tmp_path / "arrow")}
    )
    OmegaConf.save(config, tmp_path / "c.yaml")
    distill(str(tmp_path / "c.yaml"), [f"output_dir={tmp_path / 'out'}", *REPEATABLY_ON_CPU])
    assert Output(tmp_path / "out").column("skipped") == [False]
    assert oracle.load(tmp_path / "out/final").lm_head.out_features == 128_256


def test_stock_builders_take_the_float64_step(toys, tmp_path):
    config = stock_config(tmp_path, toys, batch_size=4, dataset={"packed": True})
    adapters = [
        f"~model.{key}" for key in ("lora_attn_modules", "apply_lora_to_mlp", "lora_rank", "lora_alpha")
    ]
    distill(config, [*PLAIN_SGD, *adapters, "model=torchtune.models.llama3_2.llama3_2"])
    expected = oracle.step(toys.student, toys.teacher, demo_chats(4))
    oracle.assert_took_step(Output(tmp_path / "out"), toys.student, expected)


@pytest.mark.parametrize("dora", [False, True])
def test_stock_adapters_export_the_trained_student(toys, tmp_path, dora):
    config = stock_config(tmp_path, toys, model={"use_dora": dora}, optimizer={"lr": 0.02})
    distill(config, [f"val_data={tmp_path / 'rows.jsonl'}"])
    output = Output(tmp_path / "out")
    adapted = peft.PeftModel.from_pretrained(oracle.load(toys.student), output.folder / "adapter")
    for model in (adapted, oracle.load(output.folder / "final")):
        loss = torch.nn.functional.cross_entropy(
            *oracle.supervised_logits(model, toys.student, demo_chats(4))
        )
        assert loss.item() == pytest.approx(output.validations[-1]["val_class_loss"], rel=1e-5)


def test_a_quantized_student_leaves_the_teacher_as_it_is(toys, tmp_path, monkeypatch):
    wide = type(toys)(
        write_toy(tmp_path / "wide", hidden_size=256, intermediate_size=256, head_dim=128), toys.teacher
    )
    runs, train = [], Trainer.train
    monkeypatch.setattr(
        Trainer, "train", lambda trainer, *rest: (runs.append(trainer.run), train(trainer, *rest))
    )
    distill(stock_config(tmp_path, wide, model={"quantize_base": True}), ["max_steps=1"])
    student, teacher = (list(runs[0].models[role].module.parameters()) for role in ("student", "teacher"))
    assert any(isinstance(p, NF4Tensor) for p in student)
    assert all(type(p) is torch.nn.Parameter and not (p.is_meta or p.requires_grad) for p in teacher)
    assert not runs[0].models["teacher"].module.training
    assert weights_in(tmp_path / "out/final").keys() == weights_in(wide.student).keys()


def test_a_builder_with_the_wrong_rope_is_pointed_out(toys, tmp_path, capsys):
    distill(stock_config(tmp_path, toys, model={"scale_factor": 8}), ["max_steps=1"])
    assert "RoPE base or scaling of model" in capsys.readouterr().out


def test_a_builder_of_the_wrong_size_is_refused_by_tensor(toys, tmp_path):
    with pytest.raises(UserError, match=r"mlp\.w1\.weight has shape"):
        distill(stock_config(tmp_path, toys, model={"intermediate_dim": 64}))


def test_the_profiler_writes_a_trace(run):
    steps = "wait_steps: 0, warmup_steps: 1, active_steps: 1"
    run(f"profiler={{enabled: True, output_dir: {run.root}/trace, {steps}}}", "max_steps=3")
    assert list((run.root / "trace").rglob("*.json.gz"))
