import pytest
from support.attention_cases import assert_matches_dense

from tt_ext.attention.choice import choose
from tt_ext.attention.ladder import Heads, ladder
from tt_ext.attention.probe import probe
from tt_ext.attention.tiles import DTYPES
from tt_ext.config.schema import AttentionConfig
from tt_ext.runtime.machine import card_of

LENGTHS = [130, 1, 257, 40]


@pytest.mark.parametrize("kind", ["flex", "flex_autotune", "varlen", "sdpa"])
def test_every_rung_matches_dense_attention(device, half, kind):
    card = card_of(device)
    heads = Heads(6, 2, 64, DTYPES[half], backward=card is not None or kind == "sdpa")
    for rung in ladder(heads, card, AttentionConfig(backend=kind)):
        if obstacle := rung.obstacle(heads, card):
            pytest.skip(obstacle)
        assert probe(rung.backend(heads.dtype), heads, device) is None, rung.name
        assert_matches_dense(rung.backend(heads.dtype), LENGTHS, heads, device, tolerance=0.03)


@pytest.mark.parametrize(("dim", "window"), [(128, 100), (256, None)])
def test_the_first_rung_passes_the_probe(device, half, record_property, dim, window):
    heads = Heads(8, 2, dim, DTYPES[half], True, window)
    choice = choose(heads, device, AttentionConfig())
    record_property("choice", str(choice))
    assert choice.rung == ladder(heads, card_of(device), AttentionConfig())[0]


def test_oversized_tiles_lead_to_a_rung_that_works(device, half, record_property):
    sizes = {"BLOCK_M1": 128, "BLOCK_N1": 128, "BLOCK_M2": 128, "BLOCK_N2": 128, "num_stages": 4}
    tiles = {f"bwd_{name}": size for name, size in sizes.items()}
    heads = Heads(8, 2, 128, DTYPES[half], True)
    choice = choose(heads, device, AttentionConfig(kernel_options=tiles))
    record_property("choice", str(choice))
    assert choice.rung.options != tiles
    assert_matches_dense(choice.rung.backend(heads.dtype), LENGTHS, heads, device, tolerance=0.03)
