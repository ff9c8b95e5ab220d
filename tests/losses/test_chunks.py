import math
import random

import pytest
import torch
from support.loss_cases import NAMES, assert_matches_float64, random_logits
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from tt_ext.losses import DistillLoss, closed_form, reference
from tt_ext.losses.fused import FusedObjective
from tt_ext.losses.objective import HiddenStates, LossWeights
from tt_ext.losses.reference import Divergence

IMPLEMENTATIONS = pytest.mark.parametrize(
    "chunk_loss", [closed_form.loss_and_gradient, closed_form.by_blocks, reference.loss_and_gradient]
)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(closed_form, "_BLOCK_VALUES", 1000)


@IMPLEMENTATIONS
@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_and_settings_match_float64(chunk_loss, seed):
    rng = random.Random(seed)
    real = rng.randint(2, 700)
    widths = [real + rng.choice([0, 0, 5]) for _ in range(2)]
    cut = None if widths[0] == widths[1] else real
    settings = Divergence(NAMES[seed % 4], rng.choice([1.0, 0.7, 3.0]), rng.uniform(0.05, 0.95), cut)
    assert_matches_float64(chunk_loss, *random_logits(rng.randint(1, 9), widths, seed), settings)


@IMPLEMENTATIONS
@pytest.mark.parametrize("name", NAMES)
def test_tokens_that_both_rule_out_change_nothing(chunk_loss, name):
    student, teacher, targets = random_logits(3, (20, 20))
    student[:, -4:] = teacher[:, -4:] = -torch.inf
    assert_matches_float64(chunk_loss, student, teacher, targets % 16, Divergence(name))


def test_jsd_by_hand_and_its_end_points():
    s, t = (0.5, 0.3, 0.2), (0.1, 0.1, 0.8)

    def kl(p, q):
        return sum(a * math.log(a / b) for a, b in zip(p, q, strict=True))

    m = (0.46, 0.28, 0.26)
    for beta, expected in {0: kl(t, s), 0.1: 0.1 * kl(t, m) + 0.9 * kl(s, m), 1: kl(s, t)}.items():
        found = DistillLoss("jsd", beta=beta)(
            torch.tensor([s]).log(), torch.tensor([t]).log(), torch.tensor([0])
        )
        assert found.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("beta", [0.0, 0.1, 0.5, 0.9, 1.0])
def test_jsd_equals_that_of_trl(beta):
    from trl.experimental.gkd import GKDTrainer

    student, teacher, labels = (x[None] for x in random_logits(9, (50, 50)))
    labels[0, :3] = -100
    expected = GKDTrainer.generalized_jsd_loss(student, teacher, labels, beta=beta)
    torch.testing.assert_close(DistillLoss("jsd", beta=beta)(student, teacher, labels), expected)


def fused_step(rows, chunk, is_trained):
    heads = [torch.randn(32_000, 16, requires_grad=flag) for flag in (is_trained, False)]
    student, teacher = (
        HiddenStates(
            torch.randn(rows, 16, requires_grad=flag), lambda x, w=head: x @ w.T, [head] * head.requires_grad
        )
        for head, flag in zip(heads, (True, False), strict=True)
    )
    FusedObjective(Divergence(), chunk)(
        student, teacher, torch.zeros(rows).long(), LossWeights(0.5, 0.5)
    ).loss.backward()


@pytest.mark.parametrize("chunk", [32, 64])
def test_the_largest_tensor_follows_the_chunk_and_not_the_length(chunk):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Sizes():
        fused_step(512, chunk, is_trained=True)
    assert max(sizes) == chunk * 32_000


@pytest.mark.parametrize(("is_trained", "products"), [(False, 3), (True, 4)])
def test_a_frozen_head_costs_no_product(is_trained, products):
    with FlopCounterMode(display=False) as counter:
        fused_step(40, 16, is_trained)
    assert counter.get_total_flops() == products * 2 * 40 * 16 * 32_000
