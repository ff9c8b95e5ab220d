import pytest
import torch
from support import oracle
from support.building import built_for
from torchao.dtypes.nf4tensor import to_nf4

from tt_ext import teacher
from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy
from tt_ext.models.quantize import full_parameter
from tt_ext.planner.hardware import listed_gpu
from tt_ext.runtime.device import tensor_peak


@pytest.mark.parametrize(("scheme", "most"), [("int8", 2e-4), ("fp8", 4e-3), ("nf4", 4e-2)])
def test_any_layer_shape_stays_close_to_the_plain_teacher(tmp_path, scheme, most):
    folder = write_toy(tmp_path, "qwen2", hidden_size=34, intermediate_size=131, head_dim=6)
    tokens = torch.arange(200)[None]
    logits = teacher.from_pretrained(str(folder), scheme)(tokens)[0]
    assert most / 100 < oracle.divergence(logits, oracle.load(folder)(tokens).logits[0]).mean() < most


def test_nf4_weights_are_those_of_torchao_but_for_its_rounded_scales(tmp_path):
    folder = write_toy(tmp_path, hidden_size=128, intermediate_size=128)
    ours = full_parameter(teacher.from_pretrained(str(folder), "nf4"), "layers.0.mlp.w1.weight")
    plain = oracle.load(folder, torch.float32).model.layers[0].mlp.gate_proj.weight.detach()
    torch.testing.assert_close(ours, to_nf4(plain).get_original_weight(), rtol=0.01, atol=0)


@pytest.mark.slow
def test_the_full_precision_model_never_exists(tmp_path):
    folder = write_toy(tmp_path, hidden_size=128, intermediate_size=256, num_hidden_layers=40)
    # In shards, since a file counts as allocated while it is mapped.
    oracle.load(folder, torch.float32).save_pretrained(folder / "shards", max_shard_size="500KB")
    peak = tensor_peak(lambda: teacher.from_pretrained(str(folder / "shards"), "nf4"), torch.device("cpu"))
    assert peak < 0.5 * (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("setting", "gpu", "message"),
    [
        ("teacher_model.quantize=fp8", "a100", "fp8, which a100 does not have.*int8"),
        ("dtype=bf16", "t4", "dtype=fp16"),
    ],
)
def test_what_the_gpu_lacks_is_refused_with_a_hint(toys, tmp_path, setting, gpu, message):
    with pytest.raises(UserError, match=message):
        built_for(listed_gpu(gpu), toys, setting)
