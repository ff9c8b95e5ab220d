"""Back end selection, on a fake GPU whose kernels raise the errors that real ones do."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support.compiling import gpu_kernels_on_cpu, operations, recorded_graphs
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor.exc import InductorError
from torch._inductor.runtime.triton_heuristics import NoTritonConfigsError
from torch._inductor.select_algorithm import NoValidChoicesError
from torch.nn.attention.varlen import varlen_attn
from triton.runtime.errors import OutOfResources, PTXASError

from tt_ext.attention import flex, kernel_options, selection, varlen
from tt_ext.attention.candidates import AttentionSpec
from tt_ext.attention.packed import PackedAttention
from tt_ext.attention.sdpa import explicit_attention
from tt_ext.attention.selection import choose
from tt_ext.config.schema import AttentionConfig
from tt_ext.errors import UserError
from tt_ext.planner.hardware import listed_gpu

SPEC = AttentionSpec(2, 1, 192, torch.bfloat16, backward=True)
OVERFLOW = OutOfResources(131_074, 101_376, "shared memory")
ERRORS = {
    "triton": OVERFLOW,
    "launcher": NoTritonConfigsError(f"No valid triton configs. OutOfResources: {OVERFLOW}"),
    "inductor": InductorError(RuntimeError(f"No valid triton configs. OutOfMemoryError: {OVERFLOW}"), None),
    "dynamo": BackendCompilerFailed(print, OVERFLOW, None),
    "autotune": NoValidChoicesError("No choices to select"),
    "ptxas": PTXASError("Register allocation failed"),
}


class FakeGpu:
    """`fails` gets a kernel's options and returns how that kernel fails, or a false value if it works."""

    def __init__(self):
        self.fails, self.error, self.calls, self.gpu = lambda _: None, OVERFLOW, [], listed_gpu("a6000")
        self.milliseconds = {"FlexAttention": 1.0, "VarlenAttention": 1.0, "PackedAttention": 2.0}

    def flex(self, autotune):
        def kernel(q, k, v, tables, options, scores):
            positions = torch.arange(q.shape[2])
            visible = flex.block_mask(tables, q.shape[2]).mask_mod(0, 0, positions[:, None], positions)
            # As a real kernel accumulates. Many CPUs are also very slow in bf16.
            out = explicit_attention(q.float(), k.float(), v.float(), visible, 0.0, scores).to(q.dtype)
            return self._finish(out, options | {"autotune": autotune})

        return kernel

    def seconds_per_pass(self, backend, *_):
        self.calls.append("timed")
        return self.milliseconds[type(backend([1])).__name__] / 1000

    def varlen(self, *_args, **_kwargs):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")

    def _finish(self, out, options):
        def refuse(_):
            raise self.error

        self.calls.append(options)
        how = self.fails(options)
        if how == "forward":
            refuse(None)
        if how in ("backward", "NaN gradient") and out.requires_grad:
            out.register_hook(refuse if how == "backward" else lambda gradient: gradient * torch.nan)
        return out * {"NaN": torch.nan, "wrong": 1.2}.get(how, 1)


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    found = FakeGpu()
    monkeypatch.setenv("TT_EXT_CACHE", str(tmp_path))
    monkeypatch.setattr(selection, "gpu_info", lambda _: found.gpu)
    monkeypatch.setattr(flex, "compiled_kernel", found.flex)
    monkeypatch.setattr(varlen, "varlen_attn", found.varlen)
    monkeypatch.setattr(selection, "seconds_per_pass", found.seconds_per_pass)
    return found


def chosen(spec=SPEC, keep=None, **settings):
    return choose(spec, torch.device("cpu"), AttentionConfig(**settings), keep=keep)


def is_large(options):
    return options.get("fwd_BLOCK_M") != 16


def test_a_healthy_gpu_gets_the_tiles_of_the_table(gpu):
    assert chosen().candidate.options == kernel_options((8, 6), 192, torch.bfloat16) != {}


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("error", ERRORS)
def test_each_real_error_leads_to_smaller_tiles_whatever_the_table_says(gpu, error, direction):
    gpu.error, gpu.fails = ERRORS[error], lambda options: is_large(options) and direction
    choice = chosen()
    assert choice.candidate.name == "flex with tiles of 16"
    assert f"failed ({direction}: " in choice.reason
    assert "\n" not in str(choice)


@pytest.mark.parametrize("how", ["NaN", "wrong", "NaN gradient"])
def test_a_wrong_result_fails_the_probe(gpu, how):
    gpu.fails = lambda options: not options["autotune"] and how
    assert chosen().candidate.kind == "flex_autotune"
    assert "a wrong result" in chosen().reason


def test_the_last_candidate_is_sdpa(gpu):
    gpu.fails = lambda _: "forward"
    choice = chosen()
    assert choice.candidate.kind == "sdpa"
    assert (
        choice.reason.index("Required: 131074")
        < choice.reason.index("max-autotune")
        < choice.reason.index("varlen")
    )


def test_running_out_of_memory_is_not_blamed_on_a_back_end(gpu):
    gpu.error, gpu.fails = torch.OutOfMemoryError("CUDA out of memory."), lambda _: "forward"
    with pytest.raises(torch.OutOfMemoryError):
        chosen()


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_an_unknown_compile_error_leads_to_the_next_candidate_for_this_run_only(gpu, direction):
    gpu.error = InductorError(KeyError("a new bug"), None)
    gpu.fails = lambda options: is_large(options) and direction
    choice = chosen()
    assert choice.candidate.name == "flex with tiles of 16"
    assert "a new bug" in choice.reason
    gpu.fails = lambda _: direction
    assert chosen().candidate.kind == "sdpa"
    with pytest.raises(UserError, match=r"a new bug.*Set it to auto"):
        chosen(backend="flex")
    gpu.fails = lambda _: None
    assert chosen().candidate.options == kernel_options((8, 6), 192, torch.bfloat16)


def test_a_back_end_that_fails_only_on_the_long_documents_of_the_timing_is_passed_over(gpu, monkeypatch):
    def seconds(backend, *_):
        return 1.0 if backend is PackedAttention else {}["a new bug"]

    monkeypatch.setattr(selection, "seconds_per_pass", seconds)
    assert chosen().candidate.kind == "sdpa"


def test_an_error_that_ruins_the_device_names_a_way_out(gpu, monkeypatch):
    gpu.error, gpu.fails = RuntimeError("an illegal memory access"), lambda _: "forward"
    monkeypatch.setattr(torch.cpu, "synchronize", mock.Mock(side_effect=RuntimeError("CUDA error")))
    with pytest.raises(RuntimeError, match=r"(?s)illegal memory.*attention\.backend=sdpa"):
        chosen()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "mistake",
    [
        lambda window, scores: (None, scores),
        lambda window, scores: (window and window + 1, scores),
        lambda window, scores: (window or 200, scores),
        lambda window, scores: (window, scores._replace(soft_cap=None)),
    ],
    ids=["no window", "a window too long by one", "a window in every layer", "no soft cap"],
)
def test_the_probe_reaches_the_window_and_soft_cap_of_gemma2(mistake, dtype):
    class Mistaken(PackedAttention):
        def attend(self, q, k, v, dropout, window, scores):
            return super().attend(q, k, v, dropout, *mistake(window, scores))

    spec = AttentionSpec(8, 4, 32, dtype, backward=True, window=4096, soft_cap=50.0)
    assert selection.probe(PackedAttention, spec, torch.device("cpu")) is None
    assert "a wrong result" in selection.probe(Mistaken, spec, torch.device("cpu"))


def test_flex_passes_with_a_window_and_a_soft_cap(gpu):
    assert chosen(dataclasses.replace(SPEC, window=4096, soft_cap=50.0)).candidate.kind == "flex"


def test_the_choice_is_cached_by_device_and_shape(gpu):
    gpu.fails = lambda options: is_large(options) and "backward"
    first, probes = chosen(), len(gpu.calls)
    assert (chosen().candidate, len(gpu.calls)) == (first.candidate, probes)
    assert chosen(dataclasses.replace(SPEC, backward=False)).candidate != first.candidate  # as a teacher
    gpu.gpu, gpu.fails = listed_gpu("h100"), lambda _: None
    assert chosen().candidate.name == "flex with torch's own tiles"


@pytest.mark.parametrize(
    ("flex_ms", "varlen_ms", "kind"), [(1.0, 0.7, "varlen"), (1.0, 0.98, "flex"), (5.0, 3.0, "sdpa")]
)
def test_the_fastest_that_passes_is_chosen(gpu, monkeypatch, flex_ms, varlen_ms, kind):
    monkeypatch.setattr(varlen, "varlen_attn", varlen_attn)
    gpu.milliseconds |= {"FlexAttention": flex_ms, "VarlenAttention": varlen_ms}
    with gpu_kernels_on_cpu():
        choice = chosen()
    assert choice.candidate.kind == kind
    assert f"flex {flex_ms:.2f} ms, varlen {varlen_ms:.2f} ms, sdpa 2.00 ms" in choice.reason


@pytest.mark.parametrize("fault", [lambda q, *_, **__: q, lambda *_, **__: {}["an unknown error"]])
def test_a_faster_back_end_that_fails_is_reported_and_passed_over(gpu, monkeypatch, fault):
    monkeypatch.setattr(varlen, "varlen_attn", fault)
    gpu.milliseconds["VarlenAttention"] = 0.1
    assert chosen().candidate.kind == "flex"
    assert "varlen flash attention failed" in chosen().reason


def test_timing_does_not_override_the_swap_or_the_users_tiles(gpu):
    gpu.milliseconds["FlexAttention"] = 9.0
    assert choose(SPEC, torch.device("cpu"), AttentionConfig(), by_timing=False).candidate.kind == "flex"
    assert chosen(kernel_options={"fwd_BLOCK_M": 32}).candidate.kind == "flex"
    assert chosen().candidate.kind == "sdpa"


def test_an_earlier_runs_back_end_is_kept_while_it_works(gpu):
    gpu.fails = lambda options: options.get("fwd_BLOCK_M") == 16 and "forward"
    assert chosen(keep="causal SDPA per document").candidate.kind == "sdpa"
    assert chosen(keep="causal SDPA per document", backend="flex").candidate.kind == "flex"
    for gone in ("flex with tiles of 16", "flex with tiles for 1 byte"):
        assert chosen(keep=gone).candidate == chosen().candidate
        assert f"({gone}) cannot run here" in chosen(keep=gone).reason


@pytest.mark.parametrize(
    "text", [b"", b"\xff{", b"[]", b'{"name": []}', b'{"name": "other", "reason": ""}', None]
)
def test_a_damaged_or_unwritable_cache_is_harmless(gpu, tmp_path, text):
    first = chosen()
    (file,) = (tmp_path / "attention").iterdir()
    if text is None:
        file.unlink()
        file.parent.rmdir()
        file.parent.touch()
    else:
        file.write_bytes(text)
    assert chosen() == first


def test_a_compiled_model_has_its_back_ends_probed_and_timed_in_a_graph(monkeypatch):
    monkeypatch.setattr(selection, "_TIMED_LENGTHS", (40, 9, 9))
    spec, device = AttentionSpec(2, 1, 16, torch.float32, True), torch.device("cpu")
    with recorded_graphs() as graphs:
        assert selection.probe(PackedAttention, spec, device, compiled=True) is None
        assert selection.seconds_per_pass(PackedAttention, spec, device, compiled=True) > 0
        assert ["packed_sdpa" in operations(graph) for graph in graphs] == [True]


def test_the_recompile_limit_is_raised_in_the_thread_that_trains(gpu):
    """The swap probes in a thread of its own, and torch's config is thread-local."""

    def limit_after_attending(backend):
        backend([5]).attend(*[torch.randn(1, 1, 5, 16)] * 3, 0.0)
        return torch._dynamo.config.recompile_limit

    backend = chosen().candidate.backend(torch.float32)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(limit_after_attending, backend).result() >= 256


@pytest.mark.slow
def test_a_resumed_run_keeps_its_back_end_on_the_same_gpu(gpu, run, tmp_path, capsys):
    folder = f"output_dir={tmp_path / 'resumed'}"
    run(folder, "max_steps=1", "attention.backend=sdpa")
    run(folder, "resume_from_checkpoint=True", "attention.backend=auto")
    assert "student: causal SDPA per document, since the run began with it" in capsys.readouterr().out


def test_a_choice_can_be_forced(gpu):
    assert chosen(backend="sdpa").candidate.kind == "sdpa"
    assert chosen(kernel_options={"fwd_BLOCK_M": 32}).candidate.options == {"fwd_BLOCK_M": 32}
    with pytest.raises(UserError, match=r"attention\.backend is varlen, but .*FlashAttention"):
        chosen(backend="varlen")
    with pytest.raises(UserError, match="Did you mean 'fwd_BLOCK_M'"):
        chosen(kernel_options={"fwd_BLOCK_m": 32})


@pytest.mark.slow
def test_the_recipe_trains_through_flex_and_the_safe_path_does_not(gpu, run, capsys):
    settings = ("enable_activation_checkpointing=True", "batch_size=2")
    through_flex = run(*settings)
    assert "Attention for the teacher: flex" in capsys.readouterr().out
    assert through_flex.column("grad_norm") == pytest.approx(
        run(*settings, "attention.backend=sdpa").column("grad_norm"), rel=1e-4
    )
    gpu.fails = lambda _: "NaN gradient"  # After the probe, which is cached.
    assert run(*settings).column("incident") == ["fast_attention"] * 2
