"""The FLOP count against torch's counter, and the host syncs of the real trainer's step."""

from unittest import mock

import pytest
import torch
from support.building import built
from support.families import write_tiny
from support.runs import ALL_WEIGHTS, Toys
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from tt_ext.data.samples import document
from tt_ext.guard.toys import write_toy
from tt_ext.models.flops import ModelFlops
from tt_ext.runtime import onednn
from tt_ext.runtime.device import GpuInfo, peak_flops
from tt_ext.runtime.world import World
from tt_ext.training import trainer
from tt_ext.training.step import TrainingStep, count_tokens

LENGTHS = (40, 24)
DOCUMENTS = [
    document([3 + n] * length, [at >= 10 for at in range(length)]) for n, length in enumerate(LENGTHS)
]


@pytest.fixture(autouse=True)
def _products_that_torch_can_count(monkeypatch):
    monkeypatch.setattr(onednn, "is_usable", lambda: False)


def counted(run, documents=DOCUMENTS):
    """Our count, and torch's by operation."""
    step = TrainingStep(run, 1, {0: [documents]}, count_tokens([documents]), has_labels=True)
    counter = FlopCounterMode(display=False)
    # Its breakdown by module does not work with the `autograd.grad` of the fused loss.
    counter.mod_tracker = mock.MagicMock(parents={"Global"})
    with sdpa_kernel(SDPBackend.MATH), counter:
        step.forward_backward(run.mode)
    return step.flops, {op.__name__: flops for op, flops in counter.get_flop_counts()["Global"].items()}


def causal_share(lengths):
    """torch counts every query with every key, of which a causal model needs about half."""
    return sum(n * (n + 1) // 2 for n in lengths) / sum(n * n for n in lengths)


@pytest.mark.parametrize(
    "settings", [(ALL_WEIGHTS,), ("model.train_tokens=[2]", "teacher_model.quantize=int8")]
)
def test_the_count_is_torchs(toys, tmp_path, settings):
    ours, theirs = counted(built(toys, tmp_path, *settings))
    expected = sum(theirs.values()) - (1 - causal_share(LENGTHS)) * theirs["bmm"]
    # The trained rows of one token add a sliver.
    assert ours == pytest.approx(expected, rel=1e-9 if settings == (ALL_WEIGHTS,) else 2e-3)


@pytest.mark.parametrize("settings", [(), ("teacher=${student}", "teacher_prompt=Be brief.")])
def test_frozen_embeddings_spare_only_the_first_layers_input_gradient(toys, tmp_path, settings):
    pair = Toys(write_toy(tmp_path / "student", num_hidden_layers=8), toys.teacher)
    ours, theirs = counted(built(pair, tmp_path, *settings))
    assert 1 <= ours / (sum(theirs.values()) - (1 - causal_share(LENGTHS)) * theirs["bmm"]) < 1.02


def test_a_token_counts_only_the_experts_that_it_goes_to(toys, tmp_path):
    run = built(Toys(toys.student, write_tiny(tmp_path / "teacher", "qwen3_moe")), tmp_path, ALL_WEIGHTS)
    run.models["teacher"].module.set_experts_implementation("eager")  # torch cannot count a grouped product.
    ours, theirs = counted(run)
    assert ours == pytest.approx(
        sum(theirs.values()) - (1 - causal_share(LENGTHS)) * theirs["bmm"], rel=0.005
    )


def test_a_cached_teacher_costs_only_its_head(toys, run, tmp_path):
    cached = built(toys, tmp_path, ALL_WEIGHTS, run.cache())
    documents = [cached.data.train.corpus[0]]
    ours, theirs = counted(cached, documents)
    share = causal_share([len(documents[0].tokens)])
    assert ours == pytest.approx(sum(theirs.values()) - (1 - share) * theirs["bmm"], rel=1e-9)


def test_a_sliding_window_limits_the_keys():
    pairs = sum(1 for query in range(9) for key in range(9) if 0 <= query - key < 4)
    assert ModelFlops(0, 0, {4: 1}).of_batch(9, 0, [9]) == pairs


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA L40S", 362),
        ("NVIDIA L4", 121),
        ("NVIDIA GeForce RTX 4090", 165),
        ("rtx4090", 165),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 0),
        ("NVIDIA RTX A4000", 0),
    ],
)
def test_a_peak_is_that_of_the_very_model(name, tflops):
    assert (peak_flops(GpuInfo(name, (9, 0), 0, 0)) or 0) == tflops * 1e12


def test_mfu_is_logged_where_the_peak_is_known(run, monkeypatch):
    (line,) = run("max_steps=1").steps
    assert line["tflops"] > 0
    assert "mfu" not in line
    monkeypatch.setattr(trainer, "peak_flops", lambda _: 2e12)
    (line,) = run("max_steps=1", "dtype=bf16").steps
    assert line["mfu"] == pytest.approx(line["tflops"] / 2)


class Reads(TorchFunctionMode):
    """Each read of a floating-point tensor's values. Integers are counts and bounds, which stay on the host."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        reading = ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__")
        if getattr(func, "__name__", "") in reading and (
            args[0].is_floating_point() or args[0].dtype == torch.bool
        ):
            self.names.append(func.__name__)
        return func(*args, **kwargs or {})


def test_the_trainers_step_reads_the_device_once_with_clipping_and_logging(run, monkeypatch):
    reads, train_step, sum_counts, agreements = Reads(), trainer.Trainer._train_step, World.sum_counts, []

    def watched(self, hooks):
        with reads, monkeypatch.context() as patch:
            patch.setattr(World, "sum_counts", lambda *args: agreements.append(1) or sum_counts(*args))
            return train_step(self, hooks)

    monkeypatch.setattr(trainer.Trainer, "_train_step", watched)
    monkeypatch.setattr(trainer.Guard, "check_final_weights", lambda *_: None)
    run("max_steps=3", "optimizer.fused=True", "clip_grad_norm=1e-3", "gradient_accumulation_steps=2")
    assert (reads.names, len(agreements)) == (["tolist"] * 3, 3)
