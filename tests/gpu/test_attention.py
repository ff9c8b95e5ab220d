import pytest
import torch
from support.attention_cases import assert_matches_dense

from tt_ext.attention.candidates import AttentionSpec, candidates
from tt_ext.attention.probe import probe
from tt_ext.attention.selection import choose
from tt_ext.attention.tiles import DTYPES
from tt_ext.config.schema import AttentionConfig
from tt_ext.utils.device import gpu_info

LENGTHS = [130, 1, 257, 40]
# tests/attention/test_selection.py covers the selection on a fake GPU.
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="a CPU gets SDPA without a probe")


@pytest.mark.parametrize("kind", ["flex", "flex_autotune", "varlen", "sdpa"])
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
def test_the_first_candidate_passes_the_probe(device, half, record_property, dim, window):
    spec = AttentionSpec(8, 2, dim, DTYPES[half], True, window)
    choice = choose(spec, device, AttentionConfig())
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
