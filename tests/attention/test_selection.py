"""Back end selection, on a fake GPU whose kernels raise the errors that real ones do."""

import dataclasses

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor.exc import InductorError
from torch._inductor.runtime.triton_heuristics import NoTritonConfigsError
from torch._inductor.select_algorithm import NoValidChoicesError
from triton.runtime.errors import OutOfResources, PTXASError

from tt_ext.attention import flex, kernel_options, selection, varlen
from tt_ext.attention.candidates import AttentionSpec
from tt_ext.attention.packed import sdpa
from tt_ext.attention.selection import choose
from tt_ext.commands.plan.hardware import listed_gpu
from tt_ext.config.schema import AttentionConfig
from tt_ext.errors import UserError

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

    def flex(self, autotune):
        def kernel(q, k, v, mask, options, _scores):
            positions = torch.arange(q.shape[2])
            visible = mask.mask_mod(0, 0, positions[:, None], positions)
            return self._finish(sdpa(q, k, v, 0.0, visible), options | {"autotune": autotune})

        return kernel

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
    return found


def chosen(spec=SPEC, **settings):
    return choose(spec, torch.device("cpu"), AttentionConfig(**settings))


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


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory."), InductorError(KeyError("x"), None)]
)
def test_an_unrelated_error_goes_through(gpu, error):
    gpu.error, gpu.fails = error, lambda _: "forward"
    with pytest.raises(type(error)):
        chosen()


def test_the_choice_is_cached_by_device_and_shape(gpu):
    gpu.fails = lambda options: is_large(options) and "backward"
    first, probes = chosen(), len(gpu.calls)
    assert (chosen().candidate, len(gpu.calls)) == (first.candidate, probes)
    assert chosen(dataclasses.replace(SPEC, backward=False)).candidate != first.candidate  # as a teacher
    gpu.gpu, gpu.fails = listed_gpu("h100"), lambda _: None
    assert chosen().candidate.name == "flex with torch's own tiles"


def test_a_choice_can_be_forced(gpu):
    assert chosen(backend="sdpa").candidate.kind == "sdpa"
    assert chosen(kernel_options={"fwd_BLOCK_M": 32}).candidate.options == {"fwd_BLOCK_M": 32}
    with pytest.raises(UserError, match=r"attention\.backend is varlen, but .*FlashAttention"):
        chosen(backend="varlen")
    with pytest.raises(UserError, match="Did you mean 'fwd_BLOCK_M'"):
        chosen(kernel_options={"fwd_BLOCK_m": 32})


def test_the_recipe_trains_through_flex_and_the_safe_path_does_not(gpu, run, capsys):
    settings = ("enable_activation_checkpointing=True", "batch_size=2")
    through_flex = run(*settings)
    assert "Attention for the teacher: flex" in capsys.readouterr().out
    assert through_flex.column("grad_norm") == pytest.approx(
        run(*settings, "attention.backend=sdpa").column("grad_norm"), rel=1e-4
    )
    gpu.fails = lambda _: "NaN gradient"  # After the probe, which is cached.
    assert run(*settings).column("incident") == ["fast_attention"] * 2
