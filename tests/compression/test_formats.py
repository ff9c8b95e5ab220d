"""Each format's codes and scales, against the library that defines it."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, quants

from tt_ext.compression.formats import NVFP4, Q4_0, Q8_0, W4A16

FORMATS = [Q4_0(), Q8_0(), W4A16(64), NVFP4()]


@pytest.fixture
def weight():
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(64, 256, generator=generator) * torch.logspace(-2, 1, 64)[:, None]
    weight[0] = 0
    weight[1, :32] = torch.arange(-24, 8) / 3
    weight[2, :32] = torch.cat([torch.arange(-15, 16) + 0.5, torch.tensor([127])])  # Q8_0's halves
    return weight


@pytest.mark.parametrize("format", FORMATS[:2], ids=lambda format: format.name)
def test_ggml_formats_are_those_of_gguf(format, weight):
    kind, ours = GGMLQuantizationType[format.name.upper()], format.quantize(weight)
    packed = quants.quantize(weight.numpy(), kind)
    assert np.array_equal(ours.dequantize().numpy(), quants.dequantize(packed, kind))
    assert np.array_equal(
        ours.scales.numpy(), packed.reshape(64, 8, -1)[..., :2].copy().view(np.float16)[..., 0]
    )


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS[2:], ids=lambda format: format.name)
def test_vllm_formats_are_those_of_compressed_tensors(format, weight):
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    args = preset_name_to_scheme({"w4a16": "W4A16", "nvfp4": "NVFP4A16"}[format.name], ["Linear"]).weights
    args.group_size = format.block_size
    ours, blocks = format.quantize(weight), weight.unflatten(1, (-1, format.block_size))
    scales, zeros = calculate_qparams(blocks.amin(-1), blocks.amax(-1), args, ours.global_scale)
    assert torch.equal(ours.scales[1:].float(), scales[1:].to(ours.scales.dtype).float())
    assert torch.equal(ours.scales.half().float(), ours.scales.float())
    with torch.compiler.set_stance("force_eager"):
        theirs = fake_quantize(weight, ours.scales.float(), zeros, args, global_scale=ours.global_scale)
    assert torch.equal(ours.dequantize(), theirs)


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_training_rounds_a_shard_to_the_same_bits(format, weight):
    whole = format.quantize(weight)
    shard = format.rounded(weight[:7], whole.global_scale)
    assert torch.equal(shard.view(torch.int32), whole.dequantize()[:7].view(torch.int32))


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_rounding_hides_no_broken_weight_from_the_guard(format, bad, weight):
    weight[5, 3] = bad
    assert not format.rounded(weight, format.global_scale(weight.abs().amax())).isfinite().all()
