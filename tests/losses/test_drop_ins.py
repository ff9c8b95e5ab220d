"""The two losses as stock recipes call them."""

import pytest
import torch
import torch.nn.functional as F
from support import oracle
from support.loss_cases import NAMES, random_logits
from torchtune.training import compile_loss

from tt_ext.errors import UserError
from tt_ext.losses import CEWithChunkedOutputLoss, DistillLoss


def batch():
    student, teacher, labels = (x.unflatten(0, (2, 13)) for x in random_logits(26, (30, 30)))
    labels[0, :4] = labels[1, 2:] = -100
    return student, teacher, labels


def call(name, student, teacher, labels, chunked, compiled):
    """Value and gradient."""
    student = student.clone().requires_grad_()
    inputs = [list(x.chunk(8, dim=1)) if chunked else x for x in (student, teacher)]
    if name == "cross_entropy":
        loss, inputs = CEWithChunkedOutputLoss(), inputs[:1]
    else:
        loss = DistillLoss(name, temperature=2.0)
    value = (compile_loss(loss) if compiled else loss)(*inputs, labels)
    return value, torch.autograd.grad(value, student)[0]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("name", [*NAMES, "cross_entropy"])
def test_exact_blind_to_ignored_positions_and_zero_with_no_labels(name, chunked, compiled, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_BACKEND", "aot_eager")
    student, teacher, labels = batch()
    kept, exact = labels != -100, student.double().requires_grad_()
    if name == "cross_entropy":
        expected = F.cross_entropy(exact[kept], labels[kept])
    else:
        expected = oracle.divergence(exact[kept], teacher[kept], name, 2.0).mean()
    student[~kept], teacher[0, :4], teacher[1, 2:] = torch.nan, torch.nan, -torch.inf

    found = call(name, student, teacher, labels, chunked, compiled)
    torch.testing.assert_close(found, (expected.float(), torch.autograd.grad(expected, exact)[0].float()))
    value, gradient = call(name, student, teacher, labels * 0 - 100, chunked, compiled)
    assert value == 0
    assert not gradient.any()


@pytest.mark.parametrize("name", NAMES)
def test_identical_models_do_not_diverge(name):
    student, _, labels = batch()
    assert DistillLoss(name)(student, student, labels).item() == pytest.approx(0, abs=1e-6)


def test_a_heads_padding_is_left_out_and_another_vocabulary_is_refused():
    student, teacher, labels = batch()
    kept = labels != -100
    padded = DistillLoss()(student, F.pad(teacher, (0, 128)), labels)
    assert padded.item() == pytest.approx(oracle.divergence(student[kept], teacher[kept]).mean().item())
    with pytest.raises(UserError, match="VocabCheckedCheckpointer"):
        DistillLoss()(student, F.pad(teacher, (0, 768)), labels)  # as from Mistral 0.2 to 0.3


@pytest.mark.parametrize("wrong", [{"divergence": "kl"}, {"temperature": 0}, {"beta": 2}, {"chunk_size": 0}])
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(UserError, match=f"kd_loss.{next(iter(wrong))} is"):
        DistillLoss(**wrong)
