import pytest
import torch
from support.loss_cases import NAMES, WEIGHTS, assert_matches_float64, random_logits

from tt_ext.losses import closed_form, on_triton
from tt_ext.losses.reference import Divergence

KERNEL = on_triton.loss_and_gradient


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("rows", "widths", "cut", "temperature"),
    [
        (3, (7, 7), None, 1.0),
        (5, (4097, 4097), None, 0.7),
        (2, (151_936, 152_064), 151_665, 2.0),
        (1, (152_064, 151_936), 151_665, 1.0),
    ],
)
def test_it_matches_float64(device, name, rows, widths, cut, temperature):
    assert_matches_float64(
        KERNEL, *random_logits(rows, widths), Divergence(name, temperature, 0.3, cut), device
    )


@pytest.mark.parametrize("name", NAMES)
def test_minus_infinity_and_large_logits(device, name):
    student, teacher, targets = random_logits(2, (5000, 5000))
    student[:, :4200] = teacher[:, :4200] = -torch.inf
    assert_matches_float64(
        KERNEL, student + 1000, teacher - 1000, targets % 800 + 4200, Divergence(name), device
    )


def test_half_precision_logits(device, half):
    student, teacher, targets = random_logits(3, (1001, 1001))
    dtype = torch.float16 if half == "fp16" else torch.bfloat16
    assert_matches_float64(KERNEL, student.to(dtype), teacher.to(dtype), targets, Divergence("jsd"), device)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("whose", [0, 1])
def test_nan_reaches_the_guard(device, name, whose):
    inputs = [x.to(device) for x in random_logits(2, (50, 50))]
    inputs[whose][1, 7] = torch.nan
    assert KERNEL(*inputs, Divergence(name), WEIGHTS)[1].isfinite().tolist() == [True, False]


def test_rows_past_two_billion_elements(device):
    student, teacher, targets = (x.to(device) for x in random_logits(3, (50, 50)))
    student = student.half()
    far_apart = torch.empty(2**31 + 50, dtype=torch.float16, device=device).as_strided((3, 50), (2**30, 1))
    found, expected = (
        KERNEL(x, teacher, targets, Divergence(), WEIGHTS) for x in (far_apart.copy_(student), student)
    )
    torch.testing.assert_close(found, expected)
    assert found[2].data_ptr() == far_apart.data_ptr()


def test_it_is_used_only_if_it_passes_its_self_check(device, monkeypatch, capsys):
    arguments = ([(Divergence("tvd"), torch.float32)], 500, device)
    assert on_triton.fastest_chunk_loss(*arguments) is KERNEL
    monkeypatch.setattr(on_triton, "loss_and_gradient", lambda *given: [1.01 * x for x in KERNEL(*given)])
    assert on_triton.fastest_chunk_loss(*arguments) is closed_form.loss_and_gradient
    assert "failed its self-check" in capsys.readouterr().out
