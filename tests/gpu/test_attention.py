import pytest
from support.attention_cases import assert_matches_dense

from tt_ext.attention.candidates import AttentionSpec, candidates
from tt_ext.attention.probe import probe
from tt_ext.attention.selection import choose
from tt_ext.attention.tiles import DTYPES
from tt_ext.config.schema import AttentionConfig
from tt_ext.utils.device import gpu_info

LENGTHS = [130, 1, 257, 40]


@pytest.mark.parametrize("kind", ["flex", "flex_autotune", "varlen", "sdpa"])
def test_every_rung_matches_dense_attention(device, half, kind):
    gpu = gpu_info(device)
    heads = AttentionSpec(6, 2, 64, DTYPES[half], backward=gpu is not None or kind == "sdpa")
    for candidate in candidates(heads, gpu, AttentionConfig(backend=kind)):
        if unsupported_reason := candidate.unsupported_reason(heads, gpu):
            pytest.skip(unsupported_reason)
        assert probe(candidate.backend(heads.dtype), heads, device) is None, candidate.name
        assert_matches_dense(candidate.backend(heads.dtype), LENGTHS, heads, device, tolerance=0.03)


@pytest.mark.parametrize(("dim", "window"), [(128, 100), (256, None)])
def test_the_first_rung_passes_the_probe(device, half, record_property, dim, window):
    heads = AttentionSpec(8, 2, dim, DTYPES[half], True, window)
    choice = choose(heads, device, AttentionConfig())
    record_property("choice", str(choice))
    assert choice.candidate == candidates(heads, gpu_info(device), AttentionConfig())[0]


def test_oversized_tiles_lead_to_a_rung_that_works(device, half, record_property):
    sizes = {"BLOCK_M1": 128, "BLOCK_N1": 128, "BLOCK_M2": 128, "BLOCK_N2": 128, "num_stages": 4}
    tiles = {f"bwd_{name}": size for name, size in sizes.items()}
    heads = AttentionSpec(8, 2, 128, DTYPES[half], True)
    choice = choose(heads, device, AttentionConfig(kernel_options=tiles))
    record_property("choice", str(choice))
    assert choice.candidate.options != tiles
    assert_matches_dense(choice.candidate.backend(heads.dtype), LENGTHS, heads, device, tolerance=0.03)
