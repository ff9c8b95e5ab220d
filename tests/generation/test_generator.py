"""The local `Generator`, against transformers. "graphs" is the GPU's path, with a stand-in for the CUDA graph."""

import functools
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from support import hf_oracle
from support.building import WORLD
from support.compiling import recorded_graphs
from support.families import write_tiny
from support.graphs import RecordedGraphs, Recorder
from support.runs import CONFIG
from support.stock import stock_config
from torch.distributed.device_mesh import init_device_mesh

from tt_ext.config.blocks import model_config
from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.generation import continuous_batching, kernel_attention, local, sampling, slot_cache
from tt_ext.generation.compiled_rounding import CompiledRounding
from tt_ext.generation.cuda_graphs import GraphedSteps
from tt_ext.generation.interface import Request, SamplingParams, complete_all
from tt_ext.generation.local import LocalGenerator
from tt_ext.generation.sampling import NON_FINITE, TokenSampler
from tt_ext.guard.toys import write_toy
from tt_ext.models.build import build_model
from tt_ext.models.interface import LoadOptions
from tt_ext.models.lora import mergeable_layers, running_merged
from tt_ext.models.rounding import round_stochastically
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import captured_logs
from tt_ext.runtime.sharding import Sharding

GREEDY = SamplingParams(temperature=0)
COMPILED = ExecutionMode(compile=True)
PATHS = ("cpu", "graphs")
# They share prefixes of several lengths, one is repeated, and they outgrow the families' sliding windows.
PROMPTS = [
    np.arange(5, 22),
    np.array([9]),
    np.r_[5:20, 40, 41, 42],
    np.arange(50, 54),
    np.arange(5, 22),
    np.r_[5:9, 60],
]
REQUESTS = [
    Request(prompt, limit, seed)
    for seed, (prompt, limit) in enumerate(zip(PROMPTS, (19, 3, 1, 7, 2, 9), strict=True))
]
TORCHTUNE = {"qwen3": {}, "mistral": {"sliding_window": 6}}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def write(family):
        folder = tmp_path_factory.mktemp(family) / "model"
        return (
            write_toy(folder, family, **TORCHTUNE[family])
            if family in TORCHTUNE
            else write_tiny(folder, family, 0)
        )

    return write


def load(folder, *overrides, dtype=torch.float32, **options):
    settings = [f"student={folder}", f"teacher={folder}", "output_dir=unused", *overrides]
    model = build_model(model_config(load_config(CONFIG, settings)), dtype)
    model.load(LoadOptions(WORLD, **options))
    return model


@pytest.fixture(scope="module")
def model_of(folder_of):
    return functools.cache(lambda family: load(folder_of(family)))


def generator(model, path="cpu", batch_size=3, backend=None, mode=None):
    graphs = GraphedSteps(backend or RecordedGraphs(), "toy") if path == "graphs" else None
    return LocalGenerator(model, WORLD, mode or ExecutionMode(), batch_size, path != "cpu", graphs)


def tokens_of(generator, requests=REQUESTS, params=GREEDY):
    return [completion.tokens for completion in complete_all(generator, requests, params)]


@torch.no_grad()
def greedy(folder, requests=REQUESTS):
    """With no cache and no batch."""
    reference, found = hf_oracle.load(folder), []
    for request in requests:
        tokens = request.tokens.tolist()
        for _ in range(request.max_new_tokens):
            tokens.append(int(reference(torch.tensor([tokens])).logits[0, -1].argmax()))
        found.append(tokens[len(request.tokens) :])
    return found


def train_a_little(model):
    with torch.no_grad():
        for parameter in model.trainable().values():
            parameter.add_(0.1 * torch.randn_like(parameter))


def state_of(model):
    return {name: x.clone() for name, x in model.module.state_dict().items()}


@pytest.mark.parametrize("family", [*TORCHTUNE, "gemma2", "gemma4", "gpt_oss", "gpt2", "lfm2"])
def test_greedy_samples_are_those_of_transformers(folder_of, model_of, family, monkeypatch):
    monkeypatch.setattr(continuous_batching, "MIN_WIDTH", 16)
    monkeypatch.setattr(continuous_batching, "STEPS_PER_SYNC", 4)
    monkeypatch.setattr(slot_cache, "_QUERY_BLOCK", 2)
    monkeypatch.setattr(slot_cache, "_CALL_BYTES", 2**10)
    expected, model = greedy(folder_of(family)), model_of(family)
    assert model.spec.can_pack or model.spec.has_own_cache
    assert tokens_of(generator(model)) == expected
    graphed = generator(model, "graphs", backend=(backend := RecordedGraphs()))
    assert tokens_of(graphed) == expected
    if family not in ("gpt_oss", "lfm2"):  # Experts may sync, and a hybrid has its own cache.
        assert graphed.graphs.failure is None
        assert backend.replays > backend.captures > 1


@pytest.mark.parametrize("path", PATHS)
def test_a_sample_depends_on_neither_its_batch_nor_its_slot(model_of, path):
    model, params = model_of("qwen3"), SamplingParams(top_p=0.9, stop_ids=range(0, 400, 7))
    requests = [replace(request, max_new_tokens=12) for request in REQUESTS]
    alone = [complete_all(generator(model), [request], params)[0] for request in requests]
    assert alone[0] != alone[4], "one prompt, with two seeds"
    assert {completion.stopped for completion in alone} == {True, False}
    for completion in alone:
        is_stop = [token in params.stop_ids for token in completion.tokens]
        assert is_stop == [False] * (len(is_stop) - 1) + [completion.stopped]
    assert complete_all(generator(model, path, 2), requests, params) == alone
    assert complete_all(generator(model, path, 64), requests[::-1], params) == alone[::-1]


@pytest.mark.parametrize("top_p", [1.0, 0.6, 1e-9])
@pytest.mark.parametrize("block", [4, 7, 256])
def test_draws_follow_the_distribution_of_transformers(top_p, block, monkeypatch):
    monkeypatch.setattr(sampling, "_BLOCK", block)
    count, logits, allowed = 4000, torch.randn(1, 50), [n for n in range(45) if n != 3]
    uniforms = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    sampler = TokenSampler(SamplingParams(0.7, top_p, allowed_ids=allowed), 50, WORLD.device)
    shares = sampler.draw(logits.expand(count, -1), uniforms).bincount(minlength=50) / count
    kept = transformers.TopPLogitsWarper(top_p)(None, logits[:, allowed] / 0.7)
    assert shares[allowed].sum() == pytest.approx(1)
    assert (shares[allowed] - kept.softmax(-1)[0]).abs().max() <= 1.01 / count


def test_a_draw_at_the_edge_of_a_block_is_never_a_token_of_probability_0():
    logits = torch.full((4, 1000), -torch.inf).index_fill(1, torch.tensor([300, 700]), 0)
    uniforms = torch.tensor([0, 0.5 - 2**-54, 0.5, 1 - 2**-53], dtype=torch.float64)
    drawn = TokenSampler(SamplingParams(), 1000, WORLD.device).draw(logits, uniforms)
    assert drawn.tolist() == [300, 300, 700, 700]


def test_on_the_cpu_a_long_slot_does_not_widen_the_short_ones(model_of):
    requests = [Request(np.arange(length) % 300 + n, 2) for n, length in enumerate((5, 2000, 6, 7))]
    with Recorder() as recorder:
        tokens_of(generator(model_of("qwen3"), batch_size=4), requests)
    attended = [shapes[1] for name, shapes in recorder.shapes if "scaled_dot_product" in name]
    assert [(keys[0], keys[2]) for keys in attended[-2:]] == [(3, 8), (1, 2001)]


@pytest.mark.parametrize("path", PATHS)
def test_a_shared_prefix_is_computed_once(model_of, path):
    model, seen = model_of("qwen3"), []
    requests = [Request(np.r_[5:105, 200 + n], 2) for n in range(7)]
    with model.module.tok_embeddings.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        tokens_of(generator(model, path, batch_size=2), requests)
    assert sum(int((tokens[0, :-1] == 50).logical_and(tokens[0, 1:] == 51).sum()) for tokens in seen) == 1


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_decode_steps_have_fixed_shapes_and_the_host_seldom_waits(model_of, family, monkeypatch):
    steps, reads, tolist = [], [], torch.Tensor.tolist

    class Watched:
        def run(self, _key, step):
            with Recorder() as recorder:
                logits = step()
            steps.append(recorder)
            return logits

        def release(self):
            pass

    model = model_of(family)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: reads.append(1) or tolist(x))
    watched = LocalGenerator(model, WORLD, ExecutionMode(), 4, True, Watched())
    requests = [Request(PROMPTS[0], 33), Request(PROMPTS[1], 4)]
    with Recorder() as everything:
        tokens_of(watched, requests, SamplingParams())
    assert len(steps) == 32
    assert all(step.shapes == steps[0].shapes and not step.syncs for step in steps)
    assert len(reads) == 3  # after the prefill, and after each 16 steps
    assert len(everything.syncs) < 32 and set(everything.syncs) == {"aten.lift_fresh.default"}


def test_top_p_reads_no_value_on_a_device():
    meta = torch.device("meta")  # Its tensors have no values, so any wait for one raises.
    sampler = TokenSampler(SamplingParams(top_p=0.9, allowed_ids=[0, 2, 5]), 9, meta)
    assert sampler.draw(torch.empty(4, 9, device=meta), torch.empty(4, device=meta).double()).shape == (4,)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield Sharding(init_device_mesh("cpu", (1,)))
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "is_sharded", "backend"),
    [
        ("mistral", [], True, "counting"),
        ("gemma2", [], False, "counting"),
        pytest.param("qwen3", ["model.lora_rank=null"], True, "counting", marks=pytest.mark.soak),
        pytest.param("gemma4", ["model.use_dora=True"], True, "counting", marks=pytest.mark.soak),
        pytest.param("gpt_oss", [], False, "counting", marks=pytest.mark.soak),
        pytest.param("gpt2", [], False, "counting", marks=pytest.mark.soak),
        pytest.param("mistral", [], False, "inductor", marks=pytest.mark.soak),
    ],
)
def test_compiled_layers_sample_as_transformers_and_follow_the_weights(
    folder_of, family, settings, is_sharded, backend, request
):
    sharding = request.getfixturevalue("one_rank") if is_sharded else None
    with recorded_graphs(backend) as graphs:
        model = load(folder_of(family), "compile=True", *settings, sharding=sharding)
        compiled = generator(model, "fixed", mode=COMPILED)
        untrained = tokens_of(compiled)
        assert untrained == greedy(folder_of(family))
        assert graphs or backend == "inductor"
        train_a_little(model)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert tokens_of(compiled) == tokens_of(generator(model)) != untrained
    assert compiled.passes.failure is None


@torch._dynamo.register_backend
def failing(graph, examples):
    raise RuntimeError("no C compiler")


@torch._dynamo.register_backend
def negating(graph, examples):
    return lambda *inputs: [-output for output in graph(*inputs)]


@pytest.mark.parametrize(("backend", "reason"), [("failing", "compiling"), ("negating", "did not reproduce")])
def test_bad_compiled_layers_are_announced_once_and_not_used(folder_of, backend, reason):
    with recorded_graphs(backend):
        compiled = generator(load(folder_of("qwen3"), "compile=True"), "fixed", mode=COMPILED)
        with captured_logs() as logs:
            assert tokens_of(compiled) == tokens_of(compiled) == greedy(folder_of("qwen3"))
    assert [reason in record.getMessage() for record in logs] == [True]


@pytest.mark.parametrize(
    "backend", ["counting", "failing", "negating", pytest.param("inductor", marks=pytest.mark.soak)]
)
def test_compiled_rounding_has_the_bits_of_the_eager_one_or_is_not_used(backend):
    rounding = CompiledRounding()
    with recorded_graphs(backend), captured_logs() as logs:
        for name, rows in (("one", 300), ("other", 77)):
            values = torch.randn(rows, 50)
            with torch.compiler.set_stance("fail_on_recompile") if name == "other" else nullcontext():
                found = rounding(values, torch.bfloat16, name)
            assert torch.equal(found, round_stochastically(values, torch.bfloat16, name))
    assert len(logs) == (backend in ("failing", "negating"))


def test_a_prefill_can_run_again_after_it_has_overwritten_the_source_of_a_prefix(
    folder_of, model_of, monkeypatch
):
    """As it does when compiled layers fail. The third prompt copies from the slot that the fourth takes."""
    run = local.CompiledPasses.run
    monkeypatch.setattr(local.CompiledPasses, "run", lambda *given: [run(*given), run(*given)][1])
    requests = [Request(prompt, 2) for prompt in (np.r_[70:80], np.r_[5:20], np.r_[5:22], np.r_[90:110])]
    found = tokens_of(generator(model_of("qwen3"), "fixed", batch_size=2), requests)
    assert found == greedy(folder_of("qwen3"), requests)


@pytest.mark.parametrize(
    "fault", [lambda _, q, *__: torch.ones_like(q), lambda *_: 1 / 0], ids=["wrong", "raises"]
)
def test_a_bad_kernel_is_announced_once_and_not_used(folder_of, model_of, fault, monkeypatch):
    monkeypatch.setattr(kernel_attention.TritonAttention, "_launch", fault)
    monkeypatch.setattr(local, "kernel_works", functools.cache(kernel_attention.kernel_works.__wrapped__))
    with_kernel = LocalGenerator(model_of("qwen3"), WORLD, ExecutionMode(), 3, True, use_kernel=True)
    with captured_logs() as logs:
        assert tokens_of(with_kernel) == tokens_of(with_kernel) == greedy(folder_of("qwen3"))
    assert ["failed its self-check" in record.getMessage() for record in logs] == [True]


class StaleGraphs(RecordedGraphs):
    def capture(self, step):
        logits = step()
        return lambda: logits


class FailingGraphs(RecordedGraphs):
    def capture(self, step):
        raise RuntimeError("CUDA error: operation not permitted")


class WaitingGraphs(FailingGraphs):
    def waits_for_device(self, step):
        return True


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        (StaleGraphs, "did not reproduce"),
        (FailingGraphs, "not permitted"),
        (WaitingGraphs, "waits for the GPU"),
    ],
)
def test_a_bad_graph_is_announced_once_and_not_used(model_of, backend, reason):
    model = model_of("qwen3")
    graphed = generator(model, "graphs", backend=backend())
    with captured_logs() as logs:
        assert tokens_of(graphed) == tokens_of(graphed) == tokens_of(generator(model))
    assert [reason in record.getMessage() for record in logs] == [True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", ["model.lora_dropout=0.5", "model.apply_lora_to_output=True"]),
        ("qwen3", ["model.use_dora=True", "model.quantize=int8"]),
        ("gpt2", ["model.use_dora=True"]),
        ("gemma2", ["model.quantize=nf4", "model.apply_lora_to_mlp=False"]),
    ],
)
def test_merged_weights_sample_as_the_adapters_do_and_change_nothing(
    folder_of, family, settings, monkeypatch
):
    model = load(folder_of(family), *settings, train_token_ids=[5, 9, 21])
    untrained = tokens_of(generator(model))
    train_a_little(model)
    before = state_of(model)
    with Recorder() as merged:
        found = tokens_of(generator(model))
    torch.testing.assert_close(state_of(model), before, atol=0, rtol=0, equal_nan=True)
    monkeypatch.setattr(local, "mergeable_layers", lambda _: [])
    with Recorder() as unmerged:
        assert found == tokens_of(generator(model)) != untrained
    assert len(merged.calls) < len(unmerged.calls)


@pytest.mark.parametrize("use_dora", [False, True])
def test_torchtunes_own_builders_sample_as_their_forward_pass_does(toys, tmp_path, use_dora):
    config = load_config(str(stock_config(tmp_path, toys)), [f"model.use_dora={use_dora}"])
    model = build_model(model_config(config), torch.float32)
    model.load(LoadOptions(WORLD))
    train_a_little(model)
    for request, tokens in zip(REQUESTS, tokens_of(generator(model, "graphs")), strict=True):
        with model.evaluating():
            logits = model.module(torch.tensor([[*request.tokens, *tokens]]))[0]
        assert tokens == logits[len(request.tokens) - 1 : -1].argmax(-1).tolist()


def test_an_update_below_the_resolution_of_bf16_survives_the_merge(folder_of):
    layer = mergeable_layers(load(folder_of("qwen3"), dtype=torch.bfloat16).module)[0]
    with torch.no_grad():
        layer.weight.fill_(1)
        layer.lora_a.weight.fill_(1 / layer.rank)
        layer.lora_b.weight.fill_(
            2**-10 / layer.scaling
        )  # a quarter of what rounding to the nearest would keep
        with running_merged([layer], torch.bfloat16):
            merged = layer(torch.eye(layer.in_features, dtype=torch.bfloat16))
    assert merged.double().mean() - 1 == pytest.approx(2**-10, rel=0.3)


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
@pytest.mark.parametrize(("dtype", "precision"), [(torch.bfloat16, "stored"), (torch.float32, "fp16")])
def test_half_precision_samples_are_the_likeliest_up_to_rounding(folder_of, family, dtype, precision):
    graphed = generator(
        load(folder_of(family), dtype=dtype), "graphs", mode=ExecutionMode(precision=precision)
    )
    reference = hf_oracle.load(folder_of(family))
    for request, tokens in zip(REQUESTS, tokens_of(graphed), strict=True):
        logits = reference(torch.tensor([[*request.tokens, *tokens]])).logits[0, len(request.tokens) - 1 : -1]
        assert (logits.amax(-1) - logits[range(len(tokens)), tokens] <= 0.2 * logits.std(-1)).all()
    assert graphed.graphs.failure is None


def test_little_memory_means_fewer_slots_and_then_an_error(model_of, monkeypatch):
    model, sizes = model_of("qwen3"), []
    expected, attention = tokens_of(generator(model)), model.spec.attention
    token_bytes = 2 * 4 * attention.num_kv_heads * attention.head_dim * len(model.blocks())

    def measured(*arguments):
        cache = slot_cache.KVCache(*arguments)
        sizes.append(sum(layer.nbytes for layer in cache.layers))
        return cache

    monkeypatch.setattr(local, "KVCache", measured)
    monkeypatch.setattr(local, "free_memory", lambda _: 100 * token_bytes)
    with captured_logs() as logs:
        assert tokens_of(generator(model, "graphs", batch_size=4)) == expected
    assert len(sizes) > 1 and max(sizes) <= 70 * token_bytes
    assert "do not fit beside" in logs[0].getMessage() and "sampled 1 at a time" in logs[1].getMessage()
    with pytest.raises(UserError, match=r"one sequence of 112 tokens.*max_new_tokens"):
        tokens_of(generator(model), [Request(PROMPTS[1], 100)])


@pytest.mark.parametrize("path", PATHS)
def test_answers_end_with_the_position_table(folder_of, model_of, path):
    model = model_of("gpt2")
    prompt = np.arange(model.spec.max_positions) % 300
    long, short = Request(prompt[:-3], 9), REQUESTS[0]
    assert tokens_of(generator(model, path), [long, short]) == greedy(
        folder_of("gpt2"), [replace(long, max_new_tokens=3), short]
    )
    with pytest.raises(UserError, match="leaves no room"):
        tokens_of(generator(model, path), [Request(prompt, 1)])


def test_answers_go_on_past_the_length_at_which_rope_changes(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    folder = write_tiny(tmp_path, "phi3", 0, original_max_position_embeddings=24, rope_parameters=rope)
    model, requests = load(folder), [*REQUESTS[:4], Request(np.arange(5, 35), 2)]
    assert model.spec.max_packed_length == 24
    assert tokens_of(generator(model, "fixed"), requests) == greedy(folder, requests)


@pytest.mark.parametrize("path", PATHS)
def test_logits_that_are_not_finite_give_no_token_and_spoil_no_other_sample(folder_of, path):
    model = load(folder_of("qwen3"))
    expected = tokens_of(generator(model), healthy := [Request(PROMPTS[3], 9)])
    poisoned = [Request(np.r_[5:30, 399], 9)]
    model.module.tok_embeddings.weight.data[399] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        tokens_of(generator(model, path), poisoned)
    bad, good = complete_all(
        generator(model, path, 1), poisoned + healthy, replace(GREEDY, allow_non_finite=True)
    )
    assert (bad.tokens, bad.non_finite, bad.stopped) == ([], True, False)
    assert [good.tokens] == expected


@pytest.mark.parametrize("temperature", [0, 1e-45, 1])
def test_each_kind_of_bad_logits_is_marked(temperature):
    logits = torch.tensor([[0, torch.nan], [0, torch.inf], [-torch.inf, -torch.inf], [-torch.inf, 3]])
    drawn = TokenSampler(SamplingParams(temperature, 0.9), 2, WORLD.device).draw(
        logits, torch.zeros(4).double()
    )
    assert drawn.tolist() == [NON_FINITE] * 3 + [1]


def test_an_endless_source_can_be_left_early_and_the_model_still_trains(model_of):
    model = model_of("qwen3")
    completions = generator(model, batch_size=1).generate(iter(lambda: REQUESTS[1], None), GREEDY)
    assert next(completions)[0] == 0
    assert torch.is_grad_enabled()
    completions.close()
    assert torch.is_grad_enabled() and model.module.training
    assert not any("forward" in vars(module) for module in model.module.modules())
