"""FlashAttention 3 and 4: stand-ins for the packages, behind torch's own code for them, which is moved to the CPU."""

import dataclasses
import importlib
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.attention_cases import assert_matches_dense, dense
from torch.nn import attention as registry
from torch.nn.attention import _fa3, _fa4
from torch.utils.checkpoint import checkpoint

from tt_ext.attention import selection, varlen
from tt_ext.attention.candidates import AttentionSpec, BackendCandidate, candidates
from tt_ext.attention.sdpa import ScoreOptions
from tt_ext.config.schema import AttentionConfig
from tt_ext.errors import UserError
from tt_ext.planner.hardware import listed_gpu
from tt_ext.runtime.versions import installed_version

STAND_INS = Path(__file__).with_name("flash_stand_ins")
SPEC = AttentionSpec(4, 2, 16, torch.bfloat16, backward=True)
KINDS = {"flash_attention_3": "FA3", "flash_attention_4": "FA4"}


class OnCpu(torch.library.Library):
    def __init__(self, namespace, kind, _key):
        super().__init__(namespace, kind, "CPU")

    def impl(self, name, function, _key):
        if name in ("_flash_attention_forward", "_flash_attention_backward"):
            super().impl(name, function, "CPU")


@pytest.fixture
def kernels(monkeypatch):
    monkeypatch.syspath_prepend(STAND_INS)
    installed_version.cache_clear()
    for module, name in ((_fa3, "_fa3"), (_fa4, "_fa4")):
        monkeypatch.setattr(module, "Library", OnCpu)
        monkeypatch.setattr(module, f"{name}_common_support_error", lambda *_, **__: None)
        monkeypatch.setattr(module, "_get_device_major", lambda _: 9)
    found = importlib.import_module("dense_flash")
    found.calls.clear()
    yield found
    installed_version.cache_clear()
    # transformers must not find these later. FlashAttention 3 stays, since an operator is defined only once.
    for name in ("flash_attn", "flash_attn.cute", "flash_attn.cute.interface"):
        sys.modules.pop(name, None)
    assert registry.current_flash_attention_impl() is None
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_flash_attention_forward", "CPU")


@pytest.fixture
def milliseconds(monkeypatch, tmp_path):
    """An H100 on which only SDPA and FlashAttention are candidates, and take these times."""
    times = {"FA3": 1.0, "FA4": 1.5, "sdpa": 2.0}

    def without_others(*arguments):
        return [each for each in candidates(*arguments) if each.kind in (*KINDS, "sdpa")]

    monkeypatch.setenv("TT_EXT_CACHE", str(tmp_path))
    monkeypatch.setattr(selection, "gpu_info", lambda _: listed_gpu("h100"))
    monkeypatch.setattr(selection, "candidates", without_others)
    monkeypatch.setattr(
        selection, "seconds_per_pass", lambda backend, *_: times[getattr(backend([1]), "impl", "sdpa")] / 1000
    )
    return times


def backend(kind):
    return BackendCandidate(kind, "").backend(torch.bfloat16)


def chosen(spec=SPEC, keep=None, **settings):
    return selection.choose(spec, torch.device("cpu"), AttentionConfig(**settings), keep=keep)


def inputs(length):
    return [torch.randn(1, heads, length, 16).bfloat16().requires_grad_() for heads in (4, 2, 2)]


@pytest.mark.parametrize("window", [None, 1, 7])
@pytest.mark.parametrize("kind", KINDS)
def test_both_passes_match_dense_attention(kernels, kind, window):
    if window and kind == "flash_attention_4" and torch.__version__ < "2.14":
        pytest.skip("older versions of torch refuse a window in the backward pass")
    spec = dataclasses.replace(SPEC, window=window, backward=window != 1)  # With one key, q has no gradient.
    assert_matches_dense(backend(kind), [20, 1, 9], spec, tolerance=0.02)
    assert {impl for impl, _ in kernels.calls} == {KINDS[kind]}


@pytest.mark.slow
def test_each_model_keeps_its_kernels_in_a_graph_a_recomputation_and_another_thread(kernels):
    def layer(attention, q, k, v):
        return attention.attend(q, k, v, 0.0, None, ScoreOptions(scale=0.5)).sin()

    counters, compiled = (
        torch._dynamo.utils.counters["stats"],
        torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True),
    )
    graphs = counters["unique_graphs"]
    for lengths in ([20, 1, 9, 3], [7, 40]):
        q, k, v = inputs(sum(lengths))
        outputs = [
            checkpoint(compiled, backend(kind)(lengths), q, k, v, use_reentrant=False) for kind in KINDS
        ]
        assert registry.current_flash_attention_impl() is None
        expected = torch.autograd.grad(dense(2 * q.float(), k.float(), v.float(), lengths).sin().sum(), k)
        for out, impl in zip(outputs, KINDS.values(), strict=True):
            kernels.calls.clear()
            with ThreadPoolExecutor(1) as thread:
                found = thread.submit(torch.autograd.grad, out.sum(), k).result()
            assert kernels.calls == [(impl, "forward"), (impl, "backward")]
            assert (found[0] - expected[0]).abs().max() < 0.03 * expected[0].abs().max()
    assert counters["unique_graphs"] - graphs == len(KINDS)


@pytest.mark.parametrize("kind", KINDS)
def test_what_the_caller_activated_stays_active_even_after_an_error(kernels, monkeypatch, kind):
    registry.activate_flash_attention_impl("FA3")
    try:
        backend(kind)([5]).attend(*inputs(5), 0.0)
        assert (kernels.calls, registry.current_flash_attention_impl()) == ([(KINDS[kind], "forward")], "FA3")
        monkeypatch.setattr(kernels, "forward", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            backend(kind)([5]).attend(*inputs(5), 0.0)
        assert registry.current_flash_attention_impl() == "FA3"
    finally:
        registry.restore_flash_attention_impl()


def test_the_fastest_is_chosen_and_another_version_is_timed_again(kernels, milliseconds, monkeypatch):
    assert str(chosen()).startswith("FlashAttention 3 (3.0.0), since")
    assert "flash_attention_3 1.00 ms, flash_attention_4 1.50 ms, sdpa 2.00 ms" in chosen().reason
    milliseconds["FA4"] = 0.5
    assert chosen().candidate.kind == "flash_attention_3"
    installed = varlen.installed_version
    monkeypatch.setattr(
        varlen, "installed_version", lambda name: "9" if "cutlass" in name else installed(name)
    )
    assert chosen().candidate.kind == "flash_attention_4"
    assert chosen(keep="FlashAttention 3").candidate.kind == "flash_attention_3"


@pytest.mark.parametrize("fault", ["import", "kernel", "result"])
def test_an_installation_that_breaks_is_passed_over_even_if_it_was_chosen(
    kernels, milliseconds, monkeypatch, fault
):
    assert chosen().candidate.kind == "flash_attention_3"
    forward = kernels.forward
    with monkeypatch.context() as broken:
        if fault == "import":
            broken.setitem(sys.modules, "flash_attn_interface", None)
        elif fault == "kernel":
            broken.setattr(kernels, "forward", lambda impl, *rest: {"FA4": forward}[impl](impl, *rest))
        else:
            broken.setattr(
                kernels, "forward", lambda impl, q, *rest: forward(impl, -q if impl == "FA3" else q, *rest)
            )
        assert chosen().candidate.kind == "flash_attention_4"
        assert "(FlashAttention 3) cannot run here" in chosen(keep="FlashAttention 3").reason
        with pytest.raises(UserError, match=r"is flash_attention_3, but FlashAttention 3 failed .* to auto"):
            chosen(backend="flash_attention_3")


@pytest.mark.parametrize(
    ("gpu", "change", "reason"),
    [
        ("a100", {}, "capability 9.0"),
        ("h100", {"dtype": torch.float32}, "fp32"),
        ("h100", {"soft_cap": 50.0}, "soft cap"),
    ],
)
def test_where_it_cannot_run_it_is_not_tried(kernels, milliseconds, monkeypatch, gpu, change, reason):
    monkeypatch.setattr(selection, "gpu_info", lambda _: listed_gpu(gpu))
    spec = dataclasses.replace(SPEC, **change)
    assert chosen(spec).candidate.kind == "sdpa"
    with pytest.raises(UserError, match=reason):
        chosen(spec, backend="flash_attention_4")
    assert not kernels.calls


def test_without_the_package_it_is_no_candidate_and_its_name_says_how_to_get_it(milliseconds, monkeypatch):
    monkeypatch.setattr(varlen, "installed_version", lambda _: None)
    assert not {each.kind for each in candidates(SPEC, listed_gpu("h100"), AttentionConfig())} & set(KINDS)
    assert chosen(keep="FlashAttention 4").candidate.kind == "sdpa"
    with pytest.raises(UserError, match=r"not installed: pip install .*flash-attn-4"):
        chosen(backend="flash_attention_4")


@pytest.mark.slow
def test_a_run_trains_and_resumes_with_it_and_the_safe_path_does_not_use_it(
    kernels, milliseconds, monkeypatch, run, capsys
):
    settings = ("dtype=bf16", "enable_activation_checkpointing=True")
    run(*settings, "max_steps=1", "attention.backend=flash_attention_4", into="run")
    plain = run(*settings, "max_steps=1", "attention.backend=sdpa")
    backward = kernels.backward

    def fails_after_the_probe(impl, grad, *rest):
        return backward(impl, grad if len(grad) == sum(selection._LENGTHS) else grad * torch.nan, *rest)

    monkeypatch.setattr(kernels, "backward", fails_after_the_probe)
    resumed = run(
        *settings, "resume_from_checkpoint=True", "attention.backend=auto", "max_steps=2", into="run"
    )
    assert re.search(r"student: FlashAttention 4 \(4.*the run began with it", capsys.readouterr().out)
    assert resumed.column("incident") == [None, "fast_attention"]
    assert resumed.column("grad_norm")[0] == pytest.approx(plain.column("grad_norm")[0], rel=0.02)
