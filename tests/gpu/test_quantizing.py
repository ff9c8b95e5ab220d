import pytest
import torch

from tt_ext.compression.formats import NVFP4, Q4_0, Q8_0, W4A16
from tt_ext.models.loading import Devices, converted
from tt_ext.models.quantize import Quantizer

CPU = torch.device("cpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it would compare the CPU with itself")
@pytest.mark.parametrize("scheme", ["nf4", "int8", "fp8"])
def test_the_gpu_gives_the_bytes_of_the_cpu(device, scheme):
    """A run may be resumed or replayed on either. The rows span eleven orders of magnitude, and one is zero."""
    stored = (torch.randn(2100, 4100) * torch.logspace(-9, 2, 2100)[:, None]).bfloat16()
    stored[0] = 0
    quantizer = Quantizer(stored, scheme)
    found, expected = (converted(stored, quantizer, Devices(on, CPU), "test", "x") for on in (device, CPU))
    assert torch.equal(found.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it would compare the CPU with itself")
@pytest.mark.parametrize("format", [Q4_0(), Q8_0(), W4A16(128), NVFP4()], ids=lambda format: format.name)
def test_training_on_the_gpu_rounds_as_the_export_does_on_the_cpu(device, format):
    weight = torch.randn(2100, 4096) * torch.logspace(-9, 2, 2100)[:, None]
    weight[0] = 0
    on_device = weight.to(device)
    found = format.rounded(on_device, format.global_scale(on_device.abs().amax()))
    assert torch.equal(found.cpu(), format.quantize(weight).dequantize())
