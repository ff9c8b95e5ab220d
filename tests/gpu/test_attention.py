from contextlib import ExitStack, contextmanager

import pytest
import torch
from support.attention_cases import assert_matches_dense
from support.building import built_without_data

from tt_ext.attention.candidates import AttentionSpec, candidates
from tt_ext.attention.selection import choose, probe
from tt_ext.attention.tiles import DTYPES
from tt_ext.attention.varlen import FLASH_PACKAGES
from tt_ext.config.schema import AttentionConfig
from tt_ext.data.batch import Batch
from tt_ext.data.samples import document
from tt_ext.guard.toys import write_toy
from tt_ext.models.interface import forward
from tt_ext.runtime.device import gpu_info
from tt_ext.runtime.execution_mode import safe_mode
from tt_ext.runtime.world import World

LENGTHS = [130, 1, 257, 40]
# tests/attention/test_selection.py covers the selection on a fake GPU.
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="a CPU gets SDPA without a probe")


@pytest.mark.parametrize("kind", ["flex", "flex_autotune", "varlen", *FLASH_PACKAGES, "sdpa"])
def test_every_back_end_matches_dense_attention(device, half, kind):
    gpu = gpu_info(device)
    spec = AttentionSpec(6, 2, 64, DTYPES[half], backward=gpu is not None or kind == "sdpa")
    for candidate in candidates(spec, gpu, AttentionConfig(backend=kind)):
        if unsupported_reason := candidate.unsupported_reason(spec, gpu):
            pytest.skip(unsupported_reason)
        if kind != "sdpa":  # The probe's reference is SDPA itself.
            assert probe(candidate.backend(spec.dtype), spec, device) is None, candidate.name
        assert_matches_dense(candidate.backend(spec.dtype), LENGTHS, spec, device, tolerance=0.03)


@needs_gpu
@pytest.mark.parametrize(("dim", "window"), [(128, 100), (256, None)])
def test_the_swap_gets_the_first_candidate(device, half, record_property, dim, window):
    spec = AttentionSpec(8, 2, dim, DTYPES[half], True, window)
    choice = choose(spec, device, AttentionConfig(), by_timing=False)
    record_property("choice", str(choice))
    assert choice.candidate == candidates(spec, gpu_info(device), AttentionConfig())[0]


@needs_gpu
def test_oversized_tiles_lead_to_a_back_end_that_works(device, half, record_property):
    sizes = {"BLOCK_M1": 128, "BLOCK_N1": 128, "BLOCK_M2": 128, "BLOCK_N2": 128, "num_stages": 4}
    tiles = {f"bwd_{name}": size for name, size in sizes.items()}
    spec = AttentionSpec(8, 2, 128, DTYPES[half], True)
    choice = choose(spec, device, AttentionConfig(kernel_options=tiles))
    record_property("choice", str(choice))
    assert choice.candidate.options != tiles
    assert_matches_dense(choice.candidate.backend(spec.dtype), LENGTHS, spec, device, tolerance=0.03)


@pytest.mark.parametrize("kind", ["varlen", "flex", "sdpa"])
def test_a_compiled_layer_never_recompiles_or_syncs(device, half, toys, tmp_path, kind):
    if kind != "sdpa" and device.type == "cpu":
        pytest.skip("tests/attention/test_graphs.py traces this back end on a CPU")
    if kind == "varlen" and half == "fp16":
        pytest.skip("varlen needs capability 8.0")
    student = write_toy(tmp_path / "student", seed=0, hidden_size=128, num_attention_heads=2, head_dim=64)
    settings = (f"student={student}", "teacher=null", "kd_ratio=0", "model.lora_rank=null", f"dtype={half}")
    settings += ("compile=True", f"attention.backend={kind}", f"device={device.type}")
    run = built_without_data(toys, tmp_path, *settings, world=World(device))
    weights = [weight for block in run.student.blocks() for weight in block.parameters()]

    def gradient(lengths, mode):
        documents = [
            document([number + 5, *range(9, 9 + n)], [True] * (1 + n)) for number, n in enumerate(lengths)
        ]
        hidden = forward(run.student, Batch.of(documents, device), mode).hidden
        return torch.cat(
            [part.flatten() for part in torch.autograd.grad(hidden.float().sin().sum(), weights)]
        )

    gradient([130, 40, 90], run.mode)
    for lengths in ([200, 7], [20] * 30, [199, 199, 1, 111]):
        with torch.compiler.set_stance("fail_on_recompile"), refusing_syncs(device):
            found = gradient(lengths, run.mode)
        assert torch.cosine_similarity(found, gradient(lengths, safe_mode(run.mode)), dim=0) > 0.99


@contextmanager
def refusing_syncs(device):
    with ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield
