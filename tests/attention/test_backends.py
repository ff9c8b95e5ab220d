import numpy as np
import pytest
import torch
from support.attention_cases import assert_matches_dense, dense
from support.compiling import gpu_kernels_on_cpu
from torch.nn.attention.flex_attention import create_block_mask

from tt_ext.attention import flex
from tt_ext.attention.candidates import AttentionSpec, BackendCandidate
from tt_ext.attention.packed import DocumentBounds, PackedAttention
from tt_ext.cli import main
from tt_ext.runtime.device import tensor_peak

DOCUMENT_LENGTHS = [[5], [127], [128], [129], [1, 1, 2], [130, 1, 257, 40], [200] * 5 + [25]]
CPU = torch.device("cpu")


@pytest.mark.parametrize("window", [None, 3, 100])
@pytest.mark.parametrize("lengths", DOCUMENT_LENGTHS, ids=str)
def test_sdpa_per_document_matches_dense(lengths, window):
    assert_matches_dense(PackedAttention, lengths, AttentionSpec(9, 3, 96, torch.float32, True, window))


@pytest.mark.soak
def test_compiled_flex_matches_dense_with_one_compile_for_many_lengths():
    counters = torch._dynamo.utils.counters["stats"]
    before, backend = counters["unique_graphs"], BackendCandidate("flex", "").backend(torch.float32)
    for lengths in [*DOCUMENT_LENGTHS[-2:], [129], [512], [300, 211], [1, 1, 200]]:
        for window in (None, 100):
            assert_matches_dense(backend, lengths, AttentionSpec(9, 3, 96, torch.float32, False, window))
    assert counters["unique_graphs"] - before == 1


@pytest.mark.slow
def test_flex_stays_fused_in_a_compiled_model_that_has_not_prepared_its_mask():
    attention, q, k, v = (
        BackendCandidate("flex", "").backend(torch.float32)([170, 30]),
        *(torch.randn(1, n, 200, 96) for n in (9, 3, 3)),
    )
    layer = torch.compile(lambda x: attention.attend(2 * x, k, v, 0.0) + 1, backend="eager", dynamic=True)
    with torch.profiler.profile() as profile:
        found = layer(q)
    assert not any("softmax" in event.name for event in profile.events())
    torch.testing.assert_close(found, dense(2 * q, k, v, [170, 30]) + 1)


@pytest.mark.parametrize("seed", range(10))
def test_the_block_mask_is_the_one_that_torch_would_build(seed):
    rng = np.random.RandomState(seed)
    lengths, window = rng.randint(1, 700, 4).tolist(), [None, 300][seed % 2]
    size = sum(lengths)
    found = flex.block_mask(DocumentBounds(lengths).block_tables(window), size)
    expected = create_block_mask(found.mask_mod, 1, None, size, size, CPU)
    for name in ("kv_num_blocks", "full_kv_num_blocks", "q_num_blocks", "full_q_num_blocks"):
        assert torch.equal(getattr(found, name), getattr(expected, name))
    for name in ("kv_indices", "full_kv_indices", "q_indices", "full_q_indices"):
        assert torch.equal(getattr(found, name), getattr(expected, name))


@pytest.mark.parametrize("window", [None, 7])
def test_varlen_hands_torch_the_right_bounds_and_window(window):
    spec = AttentionSpec(4, 2, 8, torch.float32, True, window)
    with gpu_kernels_on_cpu():
        assert_matches_dense(BackendCandidate("varlen", "").backend(torch.float32), [20, 1, 9], spec)


def test_no_mask_of_length_squared_is_built():
    lengths, q = [512] * 16, torch.randn(1, 1, 8192, 8)
    assert tensor_peak(lambda: PackedAttention(lengths).attend(q, q, q, 0.0), CPU) < 8192**2 / 16
    assert tensor_peak(lambda: DocumentBounds(lengths).block_tables(None), CPU) < 8192**2 / 16


@pytest.mark.soak
def test_the_bench_command_compares_what_runs_here(capsys):
    main(
        [
            "bench",
            "attention",
            "--lengths",
            "300",
            "--document",
            "100",
            "--heads",
            "9",
            "3",
            "96",
            "--repeats",
            "1",
        ]
    )
    rows = [
        line.split("|")[2].strip()
        for line in capsys.readouterr().out.splitlines()
        if line.startswith("| 300")
    ]
    assert rows == ["torchtune's dense-mask SDPA", "flex", "causal SDPA per document"]
