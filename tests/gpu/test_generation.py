"""CUDA graphs against eager decoding, and the Triton kernel and compiled layers against float64 and transformers."""

import numpy as np
import pytest
import torch
from support import hf_oracle
from support.families import write_tiny
from support.graphs import graphed
from support.runs import CONFIG

from tt_ext.attention.sdpa import ScoreOptions
from tt_ext.config.blocks import model_config
from tt_ext.config.loading import load_config
from tt_ext.generation import kernel_attention
from tt_ext.generation.compiled_rounding import CompiledRounding
from tt_ext.generation.interface import Request, SamplingParams, complete_all
from tt_ext.generation.kernel_attention import TritonDecode, TritonPrefill
from tt_ext.generation.local import LocalGenerator, local_generator
from tt_ext.generation.slot_cache import KVCache, LayerShape, Prefill
from tt_ext.guard.toys import write_toy
from tt_ext.models.build import build_model
from tt_ext.models.interface import LoadOptions
from tt_ext.models.rounding import round_stochastically
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.world import World


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe"])
def test_graphs_sample_as_eager_decoding_does(device, tmp_path, family, record_property):
    folder = write_toy(tmp_path / "model") if family == "llama" else write_tiny(tmp_path / "model", family, 0)
    model, world = (
        build_model(model_config(load_config(CONFIG, [f"student={folder}"])), torch.float32),
        World(device),
    )
    model.load(LoadOptions(world))
    longest = 300 if device.type == "cuda" else 6  # Without the kernel, 300 needs a second graph.
    requests = [Request(np.arange(5, 9 + n), longest // (1 + n % 3), seed=n) for n in range(5)]
    generator, params = graphed(model, world, 2), SamplingParams(top_p=0.9)
    eager = complete_all(
        LocalGenerator(model, world, ExecutionMode(), 2, True, use_kernel=generator.use_kernel),
        requests,
        params,
    )
    for _ in range(2):  # As in on-policy steps, each call captures its graphs anew.
        assert complete_all(generator, requests, params) == eager
    record_property("figures", {"fallback": generator.graphs.failure})
    # Whether experts make the host wait depends on the GPU and the dtype.
    assert generator.graphs.failure is None or (family == "qwen3_moe" and "waits" in generator.graphs.failure)


needs_ampere = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0), reason="it attends in PyTorch"
)


def dense(q, k, v, window, scores):
    """One sequence in float64: [heads, s, d]."""
    q, k, v = (x.double().repeat_interleave(len(q) // len(x), dim=0) for x in (q, k, v))
    logits, positions = (
        q @ k.mT * (scores.scale or q.shape[-1] ** -0.5),
        torch.arange(q.shape[1], device=q.device),
    )
    if scores.soft_cap:
        logits = scores.soft_cap * (logits / scores.soft_cap).tanh()
    age = positions[:, None] - positions
    logits = logits.masked_fill((age < 0) | (age >= (window or len(age))), -torch.inf)
    if scores.sinks is not None:
        logits = torch.cat([logits, scores.sinks.double()[:, None, None].expand(-1, len(age), 1)], dim=-1)
    return logits.softmax(-1)[..., : len(age)] @ v


@needs_ampere
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "dtype", "window", "soft_cap", "has_sinks"),
    [
        (6, 2, 128, torch.bfloat16, None, None, False),
        (2, 1, 256, torch.float16, 40, 2.0, False),
        (2, 2, 24, torch.float32, None, None, True),
        (18, 1, 8, torch.float32, 3, 5.0, True),
    ],
)
def test_the_kernel_matches_dense_attention_and_reads_only_a_slots_own_length(
    device, heads, kv_heads, head_dim, dtype, window, soft_cap, has_sinks, monkeypatch
):
    longest = 5000
    if device.type == "cpu":  # Triton's interpreter cannot multiply in bf16.
        longest, dtype = 70, torch.float16 if dtype == torch.bfloat16 else dtype
        monkeypatch.setattr(kernel_attention, "MIN_SPLIT", 24)
    scores = ScoreOptions(
        soft_cap and 0.2, soft_cap, torch.randn(heads, device=device) if has_sinks else None
    )
    cache = KVCache(
        [LayerShape(kv_heads, head_dim, dtype, heads, bool(soft_cap), has_sinks)], 4, longest + 10, device
    )
    cache.layers[0].fill_(torch.nan)
    # The third prompt's prefix is partly the second's, and through that partly the first's.
    prompts = [
        Prefill(2, np.zeros(longest)),
        Prefill(0, np.zeros(9), 2, 4),
        Prefill(3, np.zeros(8), 0, 7),
        Prefill(1, np.zeros(1)),
    ]
    inputs, expected = {}, {}
    for slot, tokens, source, num_cached in prompts:
        inputs[slot] = torch.randn(heads + 2 * kv_heads, len(tokens) + 1, head_dim, device=device).to(dtype)
        if num_cached:
            inputs[slot][:, :num_cached] = inputs[source][:, :num_cached]
        expected[slot] = dense(*inputs[slot].split([heads, kv_heads, kv_heads]), window, scores)

    def check(attention, parts):
        given, exact = (
            torch.cat([by_slot[slot][:, part] for slot, part in parts], 1) for by_slot in (inputs, expected)
        )
        found = attention.attend(*given[None].split([heads, kv_heads, kv_heads], 1), 0.0, window, scores)[0]
        tolerance = max(1e-4, 2 * torch.finfo(dtype).eps)
        assert ((found - exact).norm(dim=-1) <= tolerance * exact.norm(dim=-1)).all()

    check(TritonPrefill(cache, prompts), [(prompt.slot, slice(prompt.num_cached, -1)) for prompt in prompts])
    positions = torch.tensor([inputs[slot].shape[1] - 1 for slot in range(4)], device=device)
    check(TritonDecode(cache, positions), [(slot, slice(-1, None)) for slot in range(4)])


@needs_ampere
@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_compiled_layers_with_the_kernel_sample_as_transformers_and_follow_the_weights(
    device, tmp_path, family
):
    if family == "gemma2" and device.type == "cpu":
        pytest.skip("the interpreter is slow, and one family rehearses it")
    folder = tmp_path / "model"
    write_toy(folder, family, sliding_window=6) if family == "mistral" else write_tiny(folder, family, 0)
    model = build_model(
        model_config(load_config(CONFIG, [f"student={folder}", "compile=True"])), torch.float32
    )
    model.load(LoadOptions(world := World(device)))
    mode, count, greedy = ExecutionMode(compile=True), 30 if device.type == "cuda" else 2, SamplingParams(0)
    generator = LocalGenerator(model, world, mode, 2, True, use_kernel=True)
    if device.type == "cuda":
        generator = local_generator(model, world, mode, 2)
    requests = [Request(prompt, count) for prompt in (np.r_[5:20], np.r_[5:12, 40], np.r_[5:12, 40, 41, 42])]
    reference, untrained = hf_oracle.load(folder), complete_all(generator, requests, greedy)
    for request, completion in zip(requests, untrained, strict=True):
        logits = reference(torch.tensor([[*request.tokens, *completion.tokens]])).logits[0]
        assert completion.tokens == logits[len(request.tokens) - 1 : -1].argmax(-1).tolist()
    for parameter in model.trainable().values():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    plain = complete_all(LocalGenerator(model, world, ExecutionMode(), 2), requests, greedy)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert complete_all(generator, requests, greedy) == plain != untrained
    assert generator.passes.failure is None and (generator.graphs is None or generator.graphs.failure is None)
    assert kernel_attention.kernel_works(frozenset(generator._shapes["stored"]), device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_compiled_rounding_has_the_bits_of_the_cpus(device, dtype):
    values, rounding = torch.randn(3000 if device.type == "cuda" else 3, 3001), CompiledRounding()
    assert torch.equal(
        rounding(values.to(device), dtype, "w").cpu(), round_stochastically(values, dtype, "w")
    )
    assert rounding.failure is None
