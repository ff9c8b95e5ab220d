"""One compiled step on each model path, against transformers and PEFT in float64 on the CPU."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import hf_oracle, oracle, peft_oracle
from support.families import write_tiny
from support.runs import ALL_WEIGHTS, PLAIN_SGD, demo_chats
from torch._dynamo.utils import counters

from tt_ext.guard.toys import write_toy

ROWS = demo_chats(5)  # One pack, of several of flex attention's blocks.
# Heads of a real size, since the GPU's attention kernels take no others.
SIZES = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
BACKENDS = {"flex": "flex with", "varlen": "varlen flash attention", "sdpa": "causal SDPA"}
ON_TRANSFORMERS = "runs on transformers' modules. Packed, it matches"
# On the CPU, with no Inductor, the other cases would repeat tests/models.
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="only a GPU adds to the other cases")


def on_gpu(*values):
    return pytest.param(*values, marks=needs_gpu)


@pytest.fixture
def step(run, device):
    def step(student, teacher, *settings):
        counters.clear()
        models = (f"student={student}", f"teacher={teacher}", f"device={device.type}", "compile=True")
        one_step = (*PLAIN_SGD, "max_steps=1", "tokenizer.max_seq_len=1024", "export_dtype=fp32")
        output = run(run.data(ROWS), *models, *one_step, *settings)
        assert counters["stats"]["unique_graphs"] > 0
        assert output.column("incident") == [None]  # The guard's rerun would hide a faulty kernel.
        return output

    return step


def in_float64(folder):
    # The other implementations drop Gemma 2's soft cap, or have no float64.
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64, **eager)


def assert_took_step(output, before, after, teacher, tolerance):
    """Each tensor is held to its own gradient's norm, so that a small one cannot hide behind a large one."""
    logits, targets = oracle.supervised_logits(before, teacher, ROWS)
    with torch.no_grad():
        theirs, _ = oracle.supervised_logits(in_float64(teacher), teacher, ROWS)
    losses = {
        "class_loss": F.cross_entropy(logits, targets),
        "kd_loss": oracle.divergence(logits, theirs).mean(),
    }
    (sum(losses.values()) / 2).backward()
    (line,) = output.steps
    assert line["tokens"] == len(targets)
    for name, loss in losses.items():
        assert line[name] == pytest.approx(loss.item(), rel=tolerance / 10), name
    trained = peft_oracle.trainable(after)
    for name, weight in peft_oracle.trainable(before).items():
        rounding = torch.finfo(torch.float32).eps * weight.norm()
        error = (weight - trained[name] - weight.grad).norm()
        assert error <= tolerance * weight.grad.norm() + rounding, name


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        on_gpu("llama", "flex"),
        on_gpu("llama", "varlen"),
        ("llama", "sdpa"),
        on_gpu("gemma3_text", "flex"),
        on_gpu("gemma3_text", "varlen"),
        on_gpu("gemma3_text", "sdpa"),
    ],
)
def test_bf16_with_lora_and_compile(step, half, tmp_path, capsys, family, backend):
    """The adapter has been trained before. A new one is half zeros, which leaves its other half no gradient."""
    if half != "bf16":
        pytest.skip("bf16 needs capability 8.0")
    fields = SIZES | {"initializer_range": 0.05}
    if family == "gemma3_text":
        fields |= TWO_LAYERS | {"sliding_window": 40}
    base, teacher = (write_toy(tmp_path / str(seed), family, seed, **fields) for seed in (0, 1))
    adapter = peft_oracle.write_adapter(tmp_path / "adapter", base, r=16, lora_alpha=16)
    output = step(adapter, teacher, "dtype=bf16", "model.train_tokens=null", f"attention.backend={backend}")
    said = capsys.readouterr().out
    assert f"Attention for the student: {BACKENDS[backend]}" in said
    assert (ON_TRANSFORMERS in said) == (family != "llama")
    before, after = (peft_oracle.load(base, folder) for folder in (adapter, output.folder / "adapter"))
    assert_took_step(output, before, after, teacher, 0.06)  # bf16 on the CPU is within 0.02.


@pytest.mark.parametrize(
    ("family", "fields", "is_packed"),
    [
        ("gemma2", TWO_LAYERS, True),  # a sliding window and soft caps
        on_gpu("qwen3_moe", {"num_hidden_layers": 2, "router_aux_loss_coef": 0.0}, True),
        on_gpu("gpt_oss", TWO_LAYERS | {"router_aux_loss_coef": 0.0}, True),  # attention sinks
        on_gpu("lfm2", {}, True),  # convolutions
        on_gpu("bloom", {}, False),
    ],
    ids=["gemma2", "qwen3_moe", "gpt_oss", "lfm2", "bloom"],
)
def test_transformers_modules_in_fp32(step, tmp_path, capsys, family, fields, is_packed):
    """In half precision, rounding would send some tokens to other experts."""
    student, teacher = (write_tiny(tmp_path / str(seed), family, seed, **SIZES | fields) for seed in (0, 1))
    output = step(student, teacher, ALL_WEIGHTS, "dtype=fp32", "enable_activation_checkpointing=True")
    assert (ON_TRANSFORMERS if is_packed else "runs its documents unpacked") in capsys.readouterr().out
    assert_took_step(output, in_float64(student), in_float64(output.folder / "final"), teacher, 5e-3)


@needs_gpu
@pytest.mark.parametrize(
    ("family", "fields", "packages"),
    [
        # Any wider, this random model's gradient is lost in bf16's rounding, packed or not.
        (
            "qwen3_5_text",
            {"hidden_size": 32, "linear_key_head_dim": 64, "linear_value_head_dim": 64},
            ("fla", "causal_conv1d"),
        ),
        ("nemotron_h", {"mamba_head_dim": 32, "ssm_state_size": 16}, ("mamba_ssm", "causal_conv1d")),
    ],
    ids=["qwen3_5", "nemotron_h"],
)
def test_recurrent_layers_keep_documents_apart(step, half, tmp_path, capsys, family, fields, packages):
    """With their kernels if those are installed. Some of them take no fp32."""
    student, teacher = (write_tiny(tmp_path / str(seed), family, seed, **SIZES | fields) for seed in (0, 1))
    output = step(student, teacher, ALL_WEIGHTS, f"dtype={half}", "enable_activation_checkpointing=True")
    said = capsys.readouterr().out
    assert said.count(ON_TRANSFORMERS) == 2
    has_kernels = all(map(importlib.util.find_spec, packages))
    assert said.count("give their kernels the document boundaries") == 2 * has_kernels
    hf_oracle.assert_took_step(output, student, teacher, [ROWS], tolerance=0.2)
