import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchao.dtypes.nf4tensor import NF4Tensor, to_nf4
from torchao.quantization import MappingType, choose_qparams_affine, quantize_affine

from tt_ext.errors import UserError
from tt_ext.models import loading
from tt_ext.models.quantize import Quantizer
from tt_ext.models.weights import shapes_in
from tt_ext.runtime.torchtune_internals import to_float8

ON_CPU = loading.Devices(torch.device("cpu"), torch.device("cpu"))
LEVELS = to_nf4(torch.arange(4.0), 2, 2).nf4


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(loading, "_BLOCK_VALUES", 700)


def convert(stored, target):
    return loading.converted(stored, target, ON_CPU, "folder", "weight")


def hard_weights():
    """Three experts of many sizes of value, with blocks of zeros, and with values around each tie of NF4."""
    weights = torch.randn(3, 11, 256) * torch.logspace(-14, 3, 11)[:, None]
    weights[0, 0] = 0
    ties = ((LEVELS[:-1] + LEVELS[1:]) / 2).view(torch.int32)
    for row, offset in enumerate(range(-3, 4)):
        weights[1, row, :64] = torch.cat([(ties + offset).view(torch.float32), torch.ones(49)])
    return weights


def by_torchao(weights, scheme):
    blocks = weights.reshape(-1, 64 if scheme == "nf4" else 128)
    if scheme == "nf4":
        parts = NF4Tensor.convert_to_norm_float_weight(blocks, *blocks.shape, LEVELS), blocks.abs().amax(1)
    elif scheme == "int8":
        scales, zeros = choose_qparams_affine(blocks, MappingType.SYMMETRIC, (1, 128), torch.int8, -127, 127)
        parts = quantize_affine(blocks, (1, 128), scales, zeros, torch.int8, -127, 127), scales
    else:
        parts = to_float8(blocks)
    return torch.cat([part.reshape(*weights.shape[:-1], -1).view(torch.uint8) for part in parts], dim=-1)


class DividingAsCuda(TorchDispatchMode):
    """CUDA divides by a number by multiplying with its reciprocal: see BinaryDivTrueKernel.cu in torch."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.div.Tensor and torch.as_tensor(args[1]).dim() == 0:
            return args[0] * torch.as_tensor(args[1], dtype=args[0].dtype).reciprocal()
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scheme", ["nf4", "int8", "fp8"])
def test_the_bytes_are_those_of_torchao_on_the_cpu_however_the_device_divides(scheme, dtype):
    stored = hard_weights().to(dtype)
    expected, quantizer = by_torchao(stored.float(), scheme), Quantizer(stored, scheme)
    assert torch.equal(convert(stored, quantizer).view(torch.uint8), expected)
    with DividingAsCuda():
        assert torch.equal(convert(stored, quantizer).view(torch.uint8), expected)
    assert convert(stored[:0], quantizer).shape == (0, *quantizer.packed_shape[1:])


@pytest.mark.parametrize("shape", [(), (0, 4), (1501,), (40, 50)])
def test_a_cast_in_blocks_is_a_contiguous_copy(shape):
    stored = torch.randn(shape).t()
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        result = convert(stored, dtype)
        assert torch.equal(result, stored.to(dtype))
        assert result.is_contiguous() and not result.is_set_to(stored)


@pytest.mark.parametrize("row", [0, 17, 39])
def test_a_bad_value_in_any_block_is_refused(row):
    stored = torch.randn(40, 64)
    stored[row, 3] = 1e6
    with pytest.raises(UserError, match=r"weight is too large for torch\.float16"):
        convert(stored, torch.float16)
    for bad in (torch.nan, -torch.inf):
        stored[row, 3] = bad
        with pytest.raises(UserError, match="weight holds NaN or infinity"):
            convert(stored, Quantizer(stored, "nf4"))


def test_a_file_that_is_too_large_to_map_is_not_called_damaged(toys, monkeypatch):
    def refuse(file, _framework):
        raise RuntimeError(
            f"unable to mmap 145412528856 bytes from file <{file}>: Cannot allocate memory (12)"
        )

    monkeypatch.setattr("tt_ext.models.weights.safe_open", refuse)
    with pytest.raises(UserError, match=r"too large to be mapped.*max_shard_size"):
        shapes_in(toys.student / "model.safetensors")
