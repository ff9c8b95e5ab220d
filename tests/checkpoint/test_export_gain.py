"""An export keeps the loss gain of training. The sources are stored in bf16, as real ones are."""

import functools
import os
import shlex
import shutil
import stat

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from support import hf_oracle, oracle
from support.families import write_tiny
from support.runs import ALL_WEIGHTS, Output, Toys, demo_chats, edit_json, edit_weights, weights_in
from support.stock import stock_config

from benchmarks import validation_loss
from tt_ext.cli import main
from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy
from tt_ext.training import distill

ROWS = demo_chats(1)
# With these, the share that a toy keeps varies by 1.5% between rounding seeds. At rank 16 it varies by 4%.
ADAPTERS = ("model.lora_rank=64", "model.lora_alpha=192")
LORA, DORA = "model.use_dora=False", "model.use_dora=True"


def stored_in(dtype, folder):
    edit_weights(folder, lambda weights: weights.update({k: x.to(dtype) for k, x in weights.items()}))
    edit_json(folder / "config.json", lambda config: config.update(dtype=str(dtype).removeprefix("torch.")))
    return folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Wide enough that the noise of rounding averages out. llama runs on torchtune's modules."""
    root = tmp_path_factory.mktemp("sources")

    @functools.cache
    def write(family):
        if family == "llama":
            sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
            folder = write_toy(root / family, tie_word_embeddings=True, **sizes)
        else:
            folder = write_tiny(root / family, family, hidden_size=128)
        return stored_in(torch.bfloat16, folder)

    return write


def train(run, student, *settings, **options):
    data = run.data(ROWS)
    few_small_steps = ("optimizer.lr=2e-5", "optimizer.weight_decay=0", "max_steps=2", "kd_ratio=0")
    return run(
        f"student={student}", "teacher=null", data, f"val_{data}", *few_small_steps, *settings, **options
    )


@torch.no_grad()
def loss(model, folder):
    return F.cross_entropy(*oracle.supervised_logits(model, folder, ROWS)).item()


def gain(student, model):
    return loss(hf_oracle.load(student), student) - loss(model, student)


def reported_gain(output):
    return output.validations[0]["val_class_loss"] - output.validations[-1]["val_class_loss"]


def to_nearest(model):
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return model


def as_vllm_loads(folder):
    """With the command in the model card. Unless it is told otherwise, vLLM casts to bf16."""
    (command,) = (line for line in (folder / "README.md").read_text().splitlines() if line.startswith("vllm"))
    words = shlex.split(command)
    options = dict(zip(words[3::2], words[4::2], strict=True))
    assert options["--host"] == "127.0.0.1"
    model = hf_oracle.load(folder)
    return model if options.get("--dtype") == "float32" else to_nearest(model)


def export(output, *overrides, name="exported"):
    main(["export", str(output.folder), "--to", str(output.folder.parent / name), *overrides])
    return output.folder.parent / name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "trained", "dtype"),
    [
        ("llama", LORA, "bf16"),
        ("llama", DORA, "fp32"),
        ("llama", ALL_WEIGHTS, "fp32"),
        ("llama", ALL_WEIGHTS, "bf16"),
        ("gpt2", LORA, "fp32"),
        ("qwen3_moe", ALL_WEIGHTS, "fp32"),
        ("gemma2", ALL_WEIGHTS, "bf16"),
    ],
)
def test_the_default_export_keeps_the_gain(run, source, family, trained, dtype):
    student = source(family)
    output = train(run, student, *(() if trained == ALL_WEIGHTS else ADAPTERS), trained, f"dtype={dtype}")
    exact = hf_oracle.load(export(output, "export_dtype=fp32"))
    in_training = gain(student, exact)
    # bf16 activations add noise, and round away an adapter's first, tiny updates.
    if dtype == "fp32" or trained == ALL_WEIGHTS:
        assert reported_gain(output) == pytest.approx(in_training, rel=0.01 if dtype == "fp32" else 0.1)
    assert {x.dtype for x in output.weights.values()} == {torch.bfloat16}
    assert gain(student, as_vllm_loads(output.folder / "final")) == pytest.approx(in_training, rel=0.05)
    assert gain(student, to_nearest(exact)) < 0.7 * in_training

    again = export(output, name="again") / "model.safetensors"
    assert again.read_bytes() == (output.folder / "final/model.safetensors").read_bytes()


def test_a_source_in_fp32_stays_so_and_is_served_so(run, toys):
    output = train(run, toys.student)
    served = as_vllm_loads(output.folder / "final")
    assert gain(toys.student, served) == pytest.approx(reported_gain(output), rel=0.01)


def test_the_adapter_keeps_the_gain_with_its_matrices_in_bf16(run, source):
    """vLLM casts them so, and does not merge them."""
    student = source("llama")
    output = train(run, student)
    adapted = peft.PeftModel.from_pretrained(hf_oracle.load(student), output.folder / "adapter")
    assert gain(student, to_nearest(adapted)) == pytest.approx(reported_gain(output), rel=0.02)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_token_rows_keep_their_update_and_frozen_weights_their_bits(run, source, family):
    student, ids = source(family), list(range(200))
    output = train(run, student, f"model.train_tokens={ids}", "model.apply_lora_to_mlp=False")
    before, after, name = weights_in(student), output.weights, "model.embed_tokens.weight"
    (trained,) = (x for key, x in weights_in(output.folder / "adapter").items() if "trainable_tokens" in key)
    update, kept = (rows.double() - before[name][ids] for rows in (trained, after[name][ids]))
    assert (update * kept).sum() / update.square().sum() == pytest.approx(1, abs=0.05)
    assert after[name][200:].equal(before[name][200:])
    assert all(after[key].equal(x) for key, x in before.items() if "mlp" in key or "norm" in key)


@pytest.mark.parametrize("export_dtype", ["bf16", "fp32"])
def test_with_all_weights_trained_those_with_no_gradient_keep_their_bits(run, tmp_path, export_dtype):
    student = stored_in(torch.bfloat16, write_toy(tmp_path / "untied"))
    output = train(run, student, ALL_WEIGHTS, "dtype=bf16", f"export_dtype={export_dtype}")
    tokens, _ = oracle.chatml(transformers.AutoTokenizer.from_pretrained(student), ROWS[0])
    before, after = (x["model.embed_tokens.weight"].float() for x in (weights_in(student), output.weights))
    changed = set((before != after).any(1).nonzero().flatten().tolist())
    assert changed and changed <= set(tokens.tolist())


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_tied_head_that_the_source_also_stores_stays_tied(run, tmp_path, family):
    student = write_tiny(tmp_path / family, family, tie_word_embeddings=True)
    edit_weights(student, lambda x: x.update({"lm_head.weight": x["model.embed_tokens.weight"].clone()}))
    weights = train(run, stored_in(torch.bfloat16, student), ALL_WEIGHTS).weights
    assert weights["lm_head.weight"].equal(weights["model.embed_tokens.weight"])


def test_a_weight_that_fp16_cannot_hold_is_refused(run, tmp_path):
    student = write_toy(tmp_path / "large")
    edit_weights(student, lambda weights: weights["model.embed_tokens.weight"][-1].fill_(1e5))
    with pytest.raises(UserError, match=r"too large for fp16.*export_dtype=bf16"):
        train(run, student, "export_dtype=fp16", into="out")
    assert not (run.root / "out/final").exists()
    assert train(run, student, "export_dtype=bf16", "resume_from_checkpoint=True", into="out").weights


def test_transformers_finds_the_reported_validation_loss_in_the_export_only(run, source, capsys):
    rows = [
        {"instruction": f"Add {n}", "input": "to 3" * (n % 2), "output": f"It is {n + 3}. " * n + "Done."}
        for n in range(12)
    ]
    student = source("llama")
    output = run(f"student={student}", run.data(rows + rows[:4]), "val_data=0.4", "tokenizer.max_seq_len=64")
    assert "are also training rows" in capsys.readouterr().out
    validation_loss.main([str(output.folder)])
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("val_loss "))
    assert float(line.split()[-1]) == pytest.approx(output.validations[-1]["val_loss"], abs=2e-3)
    shutil.copy(student / "model.safetensors", output.folder / "final")
    with pytest.raises(SystemExit, match="not the model that the run validated"):
        validation_loss.main([str(output.folder)])


@pytest.fixture
def umask():
    previous = os.umask(0o027)
    yield
    os.umask(previous)


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*") if path.is_file()}


def test_exports_follow_the_umask(run, umask):
    output = run("max_steps=1")
    assert (
        modes(output.folder / "final") == modes(output.folder / "adapter") == modes(export(output)) == {0o640}
    )


def test_a_stock_checkpointers_export_keeps_the_gain_and_the_users_files(
    source, toys, tmp_path, umask, monkeypatch
):
    monkeypatch.setattr("tt_ext.models.export.FAMILIES", {})  # As for Phi or Gemma.
    student, folder = source("llama"), tmp_path / "out/epoch_0"
    config = stock_config(tmp_path, Toys(student, toys.teacher), rows=ROWS)
    settings = ["optimizer.lr=5e-5", "kd_ratio=0", *ADAPTERS]
    distill(config, [*settings, "export_dtype=fp32"])
    assert transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto").dtype == torch.float32
    in_training = gain(student, hf_oracle.load(folder))
    assert modes(folder) == {0o640}

    mine = {
        "LICENSE": "Mine.",
        "tokenizer_config.json": "{}",
        "model-00001-of-00001.safetensors": "Mine too.",
    }
    for name, text in mine.items():
        (folder / name).write_text(text)
    distill(config, [*settings, "resume_from_checkpoint=True"])
    for name, text in mine.items():
        assert text.encode() in [file.read_bytes() for file in Output(tmp_path / "out").folder.rglob(name)]
    assert {x.dtype for x in weights_in(folder).values()} == {torch.bfloat16}
    assert gain(student, hf_oracle.load(folder)) == pytest.approx(in_training, rel=0.05)
