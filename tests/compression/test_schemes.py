"""Which format each tensor gets, and the model as its file stores it."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, quants
from safetensors.torch import load_file
from support.models import BACKBONES, CPU, build

from tt_ext.compression.formats import Quantized
from tt_ext.compression.schemes import layout_of, stored_tensors
from tt_ext.errors import UserError
from tt_ext.models.interface import LoadOptions


def stored(folder, backbone, scheme, **settings):
    model = build(folder, backbone, **settings)
    model.load(LoadOptions(CPU))
    return dict(stored_tensors(model.backbone, layout_of(model.backbone, scheme), CPU))


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("settings", [{}, {"lora_rank": 4}], ids=["full", "lora"])
@pytest.mark.parametrize("toy", ["student", "teacher"])
def test_an_untrained_model_is_its_checkpoint_quantized_by_gguf(toys, toy, backbone, settings):
    folder = getattr(toys, toy)
    source, tensors = load_file(folder / "model.safetensors"), stored(folder, backbone, "q4_0", **settings)
    assert tensors.keys() == source.keys()
    for name, tensor in source.items():
        if tensor.dim() == 1:
            assert torch.equal(tensors[name], tensor)
            continue
        kind = GGMLQuantizationType["Q4_0" if ".layers." in name else "Q8_0"]
        expected = quants.dequantize(quants.quantize(tensor.float().numpy(), kind), kind)
        assert np.array_equal(tensors[name].dequantize().numpy(), expected), name


@pytest.mark.parametrize("backbone", BACKBONES)
def test_layers_that_vllm_fuses_share_a_global_scale(toys, backbone):
    model = build(toys.teacher, backbone)
    model.load(LoadOptions(CPU))
    for name, parameter in model.trainable().items():
        parameter.data *= 8 if any(part in name for part in ("k_proj", "w3", "up_proj")) else 1
    tensors = dict(stored_tensors(model.backbone, layout_of(model.backbone, "nvfp4"), CPU))
    scales = {
        name.split(".")[-2]: float(tensor.global_scale)
        for name, tensor in tensors.items()
        if isinstance(tensor, Quantized) and ".0." in name
    }
    assert scales["q_proj"] == scales["k_proj"] == scales["v_proj"] < scales["o_proj"]
    assert scales["gate_proj"] == scales["up_proj"] < scales["down_proj"]
    assert tensors["model.embed_tokens.weight"].dtype == torch.bfloat16


def test_the_group_size_is_the_largest_that_fits_and_another_is_refused(toys):
    backbone = build(toys.student, "torchtune").backbone
    assert layout_of(backbone, "w4a16").layers.block_size == 32
    with pytest.raises(UserError, match=r"not a multiple of 128\. Set qat\.group_size=32"):
        layout_of(backbone, "w4a16", 128)
