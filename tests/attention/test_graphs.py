"""A compiled layer is one graph, attention included, whatever the documents' lengths and number."""

import numpy as np
import pytest
import torch
from support.building import built_without_data
from support.compiling import gpu_kernels_on_cpu, operations, recorded_graphs
from support.families import write_tiny
from support.runs import ALL_WEIGHTS

from tt_ext.attention import varlen
from tt_ext.attention.candidates import AttentionSpec, BackendCandidate
from tt_ext.attention.packed import PackedAttention
from tt_ext.attention.sdpa import ScoreOptions, packed_sdpa
from tt_ext.attention.selection import seconds_per_pass
from tt_ext.data.batch import Batch, min_shared_fraction
from tt_ext.data.samples import document
from tt_ext.models.interface import forward
from tt_ext.runtime.device import GpuInfo
from tt_ext.runtime.execution_mode import ExecutionMode

CPU = torch.device("cpu")
KERNELS = {"sdpa": "packed_sdpa", "varlen": "_varlen_attn", "flex": "flex_attention"}
LENGTHS = [[90, 45, 20], [200], [7] * 11 + [300], [128, 128]]


def batch_of(lengths, prefix=0):
    rng = np.random.RandomState(len(lengths))
    tokens = [[5] * prefix + [10 + number, *rng.randint(5, 200, n - 1)] for number, n in enumerate(lengths)]
    return Batch.of([document(ids, [True] * len(ids)) for ids in tokens], CPU)


def outputs_and_gradients(model, batch, mode):
    hidden = forward(model, batch, mode).hidden
    weights = [weight for block in model.blocks() for weight in block.parameters()]
    return hidden, torch.autograd.grad(hidden.sin().sum(), weights)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("family", "kind", "prefix", "checkpointing"),
    [
        ("torchtune", "sdpa", 0, False),
        ("torchtune", "varlen", 30, True),
        ("torchtune", "flex", 0, True),
        ("granite", "flex", 30, False),
        ("gemma2", "sdpa", 30, True),
    ],
)
def test_a_layer_is_one_graph_for_all_lengths(toys, tmp_path, family, kind, prefix, checkpointing):
    student = toys.student if family == "torchtune" else write_tiny(tmp_path / "student", family, 0)
    settings = (f"student={student}", "teacher=null", "kd_ratio=0", "compile=True", ALL_WEIGHTS)
    with recorded_graphs() as graphs, gpu_kernels_on_cpu():
        settings += (f"enable_activation_checkpointing={checkpointing}",)
        model = built_without_data(toys, tmp_path, *settings).student
        model.attention = BackendCandidate(kind, "", {"fwd_BLOCK_M": 32}).backend(torch.float32)
        counts = []
        for lengths in LENGTHS[::2] if prefix else LENGTHS:
            batch = batch_of(lengths, prefix)
            assert (len(batch.unique_index) < len(batch.expand_index)) == (prefix > 0)
            found = outputs_and_gradients(model, batch, ExecutionMode(compile=True))
            expected = outputs_and_gradients(model, batch, ExecutionMode(fast_attention=False))
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
            counts.append(len(graphs))
        # Gemma 2 has layers with and without a window. If the `kernels` package is installed, its wrapper
        # around RoPE adds one compile, after the first layer.
        assert counts[0] == counts[-1] <= (1 if family == "torchtune" else 2)
        for names in map(operations, graphs):
            assert names.count(KERNELS[kind]) == 1
            assert names.count("linear") == 7
            assert "pad" not in names
            assert ("repeat_interleave" in names) == (kind == "varlen" and not varlen.SUPPORTS_GQA)
            assert "item" not in names  # That would be a float which comes in as a CPU tensor.


@pytest.mark.parametrize(
    ("window", "soft_cap", "has_sinks"), [(None, None, False), (9, None, False), (9, 2.0, True)]
)
def test_the_sdpa_operator_has_the_gradients_of_the_eager_loop(window, soft_cap, has_sinks):
    inputs = [torch.randn(1, heads, 45, 8, requires_grad=True) for heads in (4, 2, 2)]
    inputs += [torch.randn(4, requires_grad=True)] if has_sinks else []
    packed, upstream = PackedAttention([30, 1, 14]), torch.randn(1, 4, 45, 8)

    def attend(q, k, v, sinks=None):
        return packed.attend(q, k, v, 0.0, window, ScoreOptions(0.4, soft_cap, sinks))

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    outputs = [function(*inputs) for function in (compiled, attend)]
    torch.testing.assert_close(*((out, torch.autograd.grad(out, inputs, upstream)) for out in outputs))


def test_the_sdpa_operator_drops_the_same_weights_in_both_passes():
    """With the identity as values, the output is the attention matrix, which gives the values' gradient."""
    q, v = torch.randn(1, 1, 16, 16), torch.eye(16)[None, None].requires_grad_()
    attend = torch.compile(PackedAttention([9, 7]).attend, backend="aot_eager", fullgraph=True)
    first, second, upstream = attend(q, q, v, 0.5), attend(q, q, v, 0.5), torch.randn_like(q)
    assert not torch.equal(first, second)
    torch.testing.assert_close(torch.autograd.grad(first, v, upstream)[0], first.mT @ upstream)


def test_the_teacher_and_the_student_share_one_block_mask():
    batch, backend = batch_of([200, 100]), BackendCandidate("flex", "").backend(torch.float32)
    tables = []
    for attention in (batch.layout(backend(batch.lengths)) for _ in range(2)):
        attention.prepare(CPU, None)
        tables.append(attention.bounds.block_tables(None))
    assert tables[0] is tables[1]


@pytest.mark.parametrize(
    ("name", "fraction"),
    [
        ("NVIDIA L40S", 0.39),
        ("NVIDIA H100 80GB HBM3", 0.27),
        ("NVIDIA GeForce RTX 3090", 0.07),
        ("Other", 0.22),
    ],
)
def test_a_gpu_shares_a_prefix_only_if_that_pays_for_the_gathers_there(monkeypatch, name, fraction):
    gpu = torch.device("cuda")
    monkeypatch.setattr("tt_ext.data.batch.gpu_info", {CPU: None, gpu: GpuInfo(name, (8, 0), 0, 0)}.get)
    assert min_shared_fraction(CPU, 896) == min_shared_fraction(gpu, 8192) == 0.05
    assert min_shared_fraction(gpu, 896) == pytest.approx(fraction, abs=0.005)


def test_a_batch_and_its_block_mask_reach_a_device_with_no_host_sync():
    """A tensor on the meta device has no values, so reading one raises."""
    meta = torch.device("meta")
    batch = Batch.on_host(batch_of([200, 100], 50).documents, meta).to(meta)
    tables = batch.bounds.block_tables(64)
    assert {x.device for x in (batch.tokens, batch.expand_index, *tables.by_name.values())} == {meta}
    assert batch.bounds.host_cu_seqlens.tolist() == [0, 250, 400]


@pytest.fixture
def cudnn_allowed(monkeypatch):
    """For each call of SDPA, whether torch could have chosen cuDNN, which builds a plan for every new length."""
    allowed, sdpa = [], torch.nn.functional.scaled_dot_product_attention

    def recording(*args, **kwargs):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return sdpa(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", recording)
    yield allowed
    assert torch.backends.cuda.cudnn_sdp_enabled()  # The user's own code keeps it.


@pytest.mark.parametrize("family", ["torchtune", "granite"])
def test_a_layer_and_its_recomputation_never_attend_through_cudnn(toys, tmp_path, family, cudnn_allowed):
    student = toys.student if family == "torchtune" else write_tiny(tmp_path / "student", family, 0)
    settings = (f"student={student}", "teacher=null", "kd_ratio=0", ALL_WEIGHTS)
    model = built_without_data(toys, tmp_path, *settings).student
    cudnn_allowed.clear()
    outputs_and_gradients(model, batch_of([9, 5]), ExecutionMode(fast_attention=False))
    assert cudnn_allowed == [False] * (2 * 2 * len(model.blocks()))  # two documents, in both passes


def test_the_sdpa_operator_and_the_timing_never_attend_through_cudnn(cudnn_allowed, monkeypatch):
    q = torch.randn(1, 2, 7, 8, requires_grad=True)
    packed_sdpa(q, q, q, torch.tensor([0, 7]), 0.0, None, ScoreOptions()).sum().backward()
    assert cudnn_allowed == [False, False]
    monkeypatch.setattr("tt_ext.attention.selection._TIMED_LENGTHS", (5, 3))
    seconds_per_pass(PackedAttention, AttentionSpec(2, 2, 8, torch.float32, backward=True), CPU)
    assert len(cudnn_allowed) > 2
    assert not any(cudnn_allowed)
