"""`model.quantize` and `model.use_dora`, against PEFT."""

import copy

import pytest
import torch
from support import oracle, peft_oracle
from support.building import built
from support.families import write_tiny
from support.runs import PLAIN_SGD, assert_same_weights, demo_chats, weights_in
from torch import nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts
from transformers.pytorch_utils import Conv1D

from tt_ext import models
from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy
from tt_ext.models.quantize import full_parameter, quantize_blocks, quantizer_of

ROWS = demo_chats(2)
DORA = "model.use_dora=True"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "quantize", "use_dora"),
    [
        ("llama", "null", True),
        ("llama", "nf4", False),
        ("llama", "fp8", True),
        ("gpt2", "int8", True),
    ],
)
def test_a_step_is_that_of_peft_on_the_dequantized_base(run, family, quantize, use_dora):
    folder = run.root / "student"
    student = (
        write_toy(folder, seed=3, attention_bias=True) if family == "llama" else write_tiny(folder, family)
    )
    settings = (f"student={student}", f"model.quantize={quantize}", f"model.use_dora={use_dora}")
    settings += (run.data(ROWS), *PLAIN_SGD, "model.train_tokens=null", "teacher=null", "kd_ratio=0")
    untrained = run(*settings, "max_steps=1", "optimizer.lr=1e-30")
    name = next(name for name in untrained.weights if name.endswith(("up_proj.weight", "c_fc.weight")))
    error = torch.dist(untrained.weights[name], weights_in(student)[name]) / untrained.weights[name].norm()
    assert error < 1e-6 if quantize == "null" else 1e-3 < error < 0.12
    # The second step, because in the first lora_b is zero, and so lora_a has no gradient.
    start = run(*settings, "max_steps=1", into="run").folder / "adapter"
    start = start.rename(run.root / "start")
    resumed = run(*settings, "resume_from_checkpoint=True", into="run")
    peft_oracle.assert_took_step(resumed, untrained.folder / "final", start, student, ROWS)


@pytest.mark.parametrize("start", ["new", "adapter"])
def test_a_rollback_to_the_start_restores_every_trained_tensor(toys, tmp_path, start):
    source = (
        toys.student if start == "new" else peft_oracle.write_adapter(tmp_path, toys.student, use_dora=True)
    )
    run = built(toys, tmp_path, f"student={source}", "model.quantize=nf4", DORA)
    initial = copy.deepcopy(run.student.trainable())
    for parameter in run.student.trainable().values():
        parameter.data.fill_(torch.nan)
    run.student.reset(run.seed)
    torch.testing.assert_close(run.student.trainable(), initial, atol=0, rtol=0)


def test_checkpointing_changes_nothing_in_bf16(run):
    settings = ("model.quantize=int8", DORA, "model.lora_dropout=0.1", "dtype=bf16", run.data(ROWS))
    assert_same_weights(run(*settings), run(*settings, "enable_activation_checkpointing=True"))


def test_a_resume_with_another_quantization_is_refused(run):
    run("max_steps=1", into="run")
    with pytest.raises(UserError, match=r"model\.quantize has changed: it was None, and is nf4"):
        run("model.quantize=nf4", "resume_from_checkpoint=True", into="run")


@pytest.mark.parametrize("setting", [{"quantize": "nf4"}, {"use_dora": True}])
def test_they_need_lora(toys, setting):
    with pytest.raises(UserError, match="works only with LoRA"):
        models.from_pretrained(str(toys.student), **setting)


def saved_shapes(forward):
    """Of the floating-point tensors that autograd keeps for the backward pass."""
    shapes = set()

    def record(tensor):
        shapes.add(tuple(sorted(tensor.shape)))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        return forward(), shapes


@pytest.mark.parametrize("use_dora", [False, True])
def test_no_dequantized_weight_is_kept_for_the_backward_pass(tmp_path, use_dora):
    folder = str(write_toy(tmp_path, hidden_size=32, intermediate_size=72))
    for quantize in (None, "nf4"):
        model = models.from_pretrained(folder, lora_rank=4, quantize=quantize, use_dora=use_dora)
        _, shapes = saved_shapes(lambda model=model: model(torch.arange(5)[None]))
        assert ((32, 72) in shapes) == (quantize is None)


def test_the_compiler_keeps_no_dequantized_weight_either(tmp_path):
    folder = str(write_toy(tmp_path, hidden_size=32, intermediate_size=72))
    layer = models.from_pretrained(folder, lora_rank=4, quantize="nf4", use_dora=True).layers[0].mlp.w1
    # This back end chooses what to save as inductor does, and generates no code.
    compiled = torch.compile(layer, backend="aot_eager_decomp_partition", fullgraph=True)
    _, shapes = saved_shapes(lambda: compiled(torch.randn(5, 32, requires_grad=True)))
    assert (4, 72) in shapes
    assert not {(32, 72), (64, 72)} & shapes


@pytest.mark.parametrize("kind", ["conv1d", "experts"])
def test_transformers_other_layers_compute_with_their_dequantized_weights(kind):
    x = torch.randn(6, 40, requires_grad=True)
    if kind == "conv1d":
        layer, arguments = Conv1D(24, 40), ()
    else:
        config = Qwen3MoeConfig(hidden_size=40, moe_intermediate_size=24, num_experts=3)
        layer, arguments = Qwen3MoeExperts(config), (torch.tensor([[0, 2], [1, 2]] * 3), torch.rand(6, 2))
    plain = nn.ModuleDict({"layer": layer}).requires_grad_(False)
    for parameter in plain.parameters():
        parameter.normal_()
    block = copy.deepcopy(plain)
    quantize_blocks([block], "int8")
    weights = {name: p for name, p in plain.named_parameters() if p.dim() > 1}
    packed = {name: quantizer_of(block, name).pack(weight) for name, weight in weights.items()}
    block.load_state_dict(packed, strict=False, assign=True)
    for name, weight in weights.items():
        torch.testing.assert_close(full_parameter(block, name), weight, atol=0.02, rtol=0)
        weight.copy_(full_parameter(block, name))
    found, shapes = saved_shapes(lambda: block.layer(x, *arguments))
    assert not any(shape[-2:] in ((24, 40), (40, 48)) for shape in shapes)
    expected = plain.layer(x, *arguments)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (found, expected)))


def test_dora_with_dropout_is_that_of_peft(toys, tmp_path):
    adapter = peft_oracle.write_adapter(tmp_path, toys.student, use_dora=True, lora_dropout=0.3)
    layers = (
        models.from_pretrained(str(adapter), lora_rank=4).layers[0].attn.q_proj,
        peft_oracle.load(toys.student, adapter).float().train().model.model.layers[0].self_attn.q_proj,
    )
    x, outputs = torch.randn(5, oracle.load(toys.student).config.hidden_size), []
    for layer in layers:
        torch.manual_seed(1)
        outputs.append(layer(x))
    torch.testing.assert_close(*outputs)
