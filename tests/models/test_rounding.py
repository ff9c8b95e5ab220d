import pytest
import torch

from tt_ext.models import lora, rounding
from tt_ext.models.rounding import round_stochastically

HALF = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@HALF
def test_every_value_of_the_dtype_stays_as_it_is(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float().repeat(8)
    cuda_nan = torch.full((9,), 0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    values = torch.cat([every, cuda_nan])
    found = round_stochastically(values, dtype, "weight")
    torch.testing.assert_close(found, values.to(dtype), atol=0, rtol=0, equal_nan=True)


@HALF
@pytest.mark.parametrize("share", [0.05, 0.5, 0.9])
@pytest.mark.parametrize("sign", [1, -1])
def test_values_go_up_as_often_as_they_should_and_independently(dtype, share, sign):
    step = torch.finfo(dtype).eps
    values = torch.full((512, 512), sign * (1 + share * step))
    up, other = ((round_stochastically(values, dtype, name).double().abs() - 1) / step for name in "ab")
    assert up.unique().tolist() == [0, 1]
    assert up.mean() == pytest.approx(share, abs=0.004)
    assert (up * other).mean() == pytest.approx(share**2, abs=0.004)
    # Independent errors have a spectral norm of 2 sqrt(n variance). Any pattern would make it larger.
    assert torch.linalg.matrix_norm(up - share, 2) < 2.1 * (512 * share * (1 - share)) ** 0.5


def test_the_size_of_a_block_changes_nothing(monkeypatch):
    weight, a, b, magnitude = torch.randn(50, 30), torch.randn(4, 30), torch.randn(50, 4), torch.rand(50)
    merged = weight.double() + 0.5 * b.double() @ a.double()
    expected = (merged / merged.norm(dim=1, keepdim=True) * magnitude[:, None]).float()
    whole = round_stochastically(expected.T, torch.bfloat16, "weight")
    for module in (lora, rounding):
        monkeypatch.setattr(module, "_BLOCK_VALUES", 7 * 30)
    assert lora.merge(weight, a, b, 0.5, magnitude, torch.float64).equal(expected)
    assert round_stochastically(expected.T, torch.bfloat16, "weight").equal(whole)
