"""Teachers whose checkpoints are quantized already. The oracle is the same model, dequantized by hand."""

import importlib.util
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from support import oracle
from support.building import built
from support.families import write_tiny
from support.runs import ALL_WEIGHTS, PLAIN_SGD, Toys, demo_chats, edit_json, edit_weights

from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.models.hf import prequantized
from tt_ext.planner import prequantized as planning
from tt_ext.planner.hardware import Hardware, listed_gpu
from tt_ext.planner.simulation import simulate

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 8]}
loads_fp8 = pytest.mark.skipif(transformers.__version__.startswith("5.16."), reason="5.16 cannot load FP8")
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def to_fp8(name, weight):
    """DeepSeek's layout, with a scale for each block. Returns the stored tensors and the weight they stand for."""
    if not name.endswith("_proj.weight"):
        return {name: weight}, weight
    blocks = weight.unflatten(1, (-1, 8)).unflatten(0, (-1, 8))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    stored = {name: codes.view_as(weight), f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}
    return stored, (codes.float() * scales).view_as(weight)


def to_mxfp4(name, weight):
    """gpt-oss's layout, with random codes: two to a byte, and a power of two for each 32 inputs."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}, weight
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    exponents = torch.randint(-6, -3, codes.shape[:-1])
    stored = {
        f"{name}_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8),
        f"{name}_scales": (exponents + 127).to(torch.uint8),
    }
    return stored, (FP4_VALUES[codes] * 2.0 ** exponents[..., None]).flatten(2).mT.contiguous()


def to_gptq(name, weight):
    """The shapes of GPTQ's layout, with eight codes to an int32 and groups of 16, but not its values."""
    if not name.endswith("_proj.weight"):
        return {name: weight}, weight
    outputs, inputs = weight.shape
    stored = {
        "qweight": torch.zeros(inputs // 8, outputs, dtype=torch.int32),
        "qzeros": torch.zeros(inputs // 16, outputs // 8, dtype=torch.int32),
        "scales": torch.zeros(inputs // 16, outputs, dtype=torch.float16),
        "g_idx": torch.zeros(inputs, dtype=torch.int32),
    }
    return {name.removesuffix("weight") + part: tensor for part, tensor in stored.items()}, weight


def quantized_and_plain(folder, model_type, settings, quantize):
    plain = write_tiny(folder / "plain", model_type, seed=1, intermediate_size=64)
    quantized, stored = shutil.copytree(plain, folder / "quantized"), {}

    def dequantize(weights):
        for name in weights:
            tensors, weights[name] = quantize(name, weights[name])
            stored.update(tensors)

    edit_weights(plain, dequantize)
    edit_weights(quantized, lambda weights: (weights.clear(), weights.update(stored)))
    edit_json(quantized / "config.json", lambda config: config.update(quantization_config=settings))
    return quantized, plain


def without_weights(toys, folder, settings):
    shutil.copytree(toys.teacher, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=settings))
    return folder


def assert_teaches_as(run, quantized, plain, tolerance=1e-5):
    rows = demo_chats(2)
    output = run(f"teacher={quantized}", run.data(rows), "max_steps=1", ALL_WEIGHTS, *PLAIN_SGD)
    teacher = oracle.load(plain, torch.float32)
    logits = [
        oracle.supervised_logits(model, run.toys.student, rows)[0]
        for model in (oracle.load(run.toys.student), teacher)
    ]
    assert output.column("kd_loss") == pytest.approx(
        [oracle.divergence(*logits).mean().item()], rel=tolerance
    )


@pytest.mark.parametrize(
    ("model_type", "settings", "quantize"),
    [
        pytest.param("qwen3", FP8, to_fp8, marks=loads_fp8),
        pytest.param("qwen3_moe", FP8, to_fp8, marks=loads_fp8),
        ("gpt_oss", {"quant_method": "mxfp4", "dequantize": True}, to_mxfp4),
    ],
    ids=["fp8", "fp8 experts", "mxfp4"],
)
def test_it_teaches_as_its_dequantized_weights_do(run, tmp_path, capfd, model_type, settings, quantize):
    tolerance = 1e-5 if settings is FP8 else 1e-4  # Older transformers dequantize MXFP4 to bf16.
    assert_teaches_as(run, *quantized_and_plain(tmp_path, model_type, settings, quantize), tolerance)
    assert "will dequantize it" in "".join(capfd.readouterr())


@loads_fp8
def test_a_missing_tensor_is_not_given_random_values(toys, tmp_path):
    quantized, _ = quantized_and_plain(tmp_path, "qwen3", FP8, to_fp8)
    edit_weights(quantized, lambda weights: weights.pop("model.norm.weight"))
    with pytest.raises(UserError, match=r"has no tensor model\.norm\.weight"):
        built(Toys(toys.student, quantized), tmp_path)


@loads_fp8
def test_fp8_codes_are_not_read_as_weights_when_their_scale_is_missing(toys, tmp_path):
    quantized, _ = quantized_and_plain(tmp_path, "qwen3", FP8, to_fp8)
    edit_weights(quantized, lambda weights: weights.pop("model.layers.1.mlp.up_proj.weight_scale_inv"))
    with pytest.raises(UserError, match=r"no scale for model\.layers\.1\.mlp\.up_proj\.weight"):
        built(Toys(toys.student, quantized), tmp_path)


@pytest.mark.parametrize(
    ("settings", "library", "hint"),
    [
        ({"quant_method": "awq", "bits": 4}, "gptqmodel", "pip install accelerate gptqmodel"),
        ({"quant_method": "gptq", "bits": 4}, "gptqmodel", "pip install accelerate gptqmodel optimum"),
        (
            {"quant_method": "bitsandbytes", "load_in_4bit": True},
            "bitsandbytes",
            "install accelerate bitsandbytes",
        ),
        ({"load_in_8bit": True}, "bitsandbytes", "pip install accelerate bitsandbytes"),
        (
            {"quant_method": "compressed-tensors"},
            "compressed_tensors",
            "install accelerate compressed-tensors",
        ),
        ({"quant_method": "exl2"}, None, "transformers cannot read.*teacher_model.quantize"),
        ({"bits": 4, "group_size": 64}, None, "transformers cannot read"),
    ],
)
def test_what_cannot_load_is_refused_from_its_config_alone(toys, tmp_path, settings, library, hint):
    if library and importlib.util.find_spec(library):
        pytest.skip(f"{library} is installed")
    with pytest.raises(UserError, match=hint):
        built(Toys(toys.student, without_weights(toys, tmp_path / "teacher", settings)), tmp_path)


def test_fp8_is_refused_on_the_transformers_that_cannot_load_it(monkeypatch):
    monkeypatch.setattr(prequantized, "installed_version", lambda _: "5.16.1")
    with pytest.raises(UserError, match=r"transformers>=5\.17"):
        prequantized.check_prequantized(FP8, "the teacher", is_teacher=True, quantize=None)


@loads_fp8
def test_fp8_on_a_gpu_that_has_it_needs_the_kernels_package(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(prequantized, "is_kernels_available", lambda: False)
    with pytest.raises(UserError, match="`kernels` package"):
        prequantized.check_prequantized(FP8, "the teacher", is_teacher=True, quantize=None)


@loads_fp8
def test_it_is_not_trained_or_quantized_again(toys, tmp_path):
    folder = without_weights(toys, tmp_path / "quantized", FP8)
    with pytest.raises(UserError, match=r"cannot be the student.*model\.quantize=nf4"):
        built(Toys(folder, toys.teacher), tmp_path)
    as_teacher = Toys(toys.student, folder)
    with pytest.raises(UserError, match=r"teacher_model\.quantize=null"):
        built(as_teacher, tmp_path, "teacher_model.quantize=int8")


def planned_bytes(toys, folder, gpu, *overrides, ranks=1):
    settings = Toys(toys.student, folder).settings(
        folder.parent / "out", "tokenizer.max_seq_len=8", *overrides
    )
    hardware = Hardware(gpu and listed_gpu(gpu), ranks)
    return simulate(load_config("cpu_360M_to_135M", settings), hardware).parts["teacher"]


def stored_bytes(folder):
    return sum(x.nbytes for x in safetensors.torch.load_file(folder / "model.safetensors").values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings", "quantize", "gpu", "stays_quantized"),
    [
        ("qwen3_moe", FP8, to_fp8, "h100", True),
        ("qwen3_moe", FP8, to_fp8, "a100", False),
        ("qwen3", {"quant_method": "compressed-tensors"}, to_fp8, "h100", False),
        ("gpt_oss", {"quant_method": "mxfp4"}, to_mxfp4, "h100", True),
        ("gpt_oss", {"quant_method": "mxfp4", "dequantize": True}, to_mxfp4, "h100", False),
        ("qwen3", {"quant_method": "gptq", "bits": 4, "group_size": 16}, to_gptq, "t4", True),
    ],
)
def test_the_plan_counts_what_it_takes_once_loaded(
    toys, tmp_path, monkeypatch, model_type, settings, quantize, gpu, stays_quantized
):
    monkeypatch.setattr(planning, "is_kernels_available", lambda: True)
    quantized, plain = quantized_and_plain(tmp_path, model_type, settings, quantize)
    expected = stored_bytes(quantized if stays_quantized else plain)
    assert stored_bytes(quantized) < 0.9 * stored_bytes(plain)
    assert planned_bytes(toys, quantized, gpu) == pytest.approx(expected, rel=0.01)


def test_the_plan_takes_any_other_format_at_the_size_of_its_files(toys, tmp_path):
    quantized, _ = quantized_and_plain(tmp_path, "qwen3", {"quant_method": "eetq"}, to_fp8)
    size = (quantized / "model.safetensors").stat().st_size
    assert planned_bytes(toys, quantized, "h100") == pytest.approx(size, rel=0.01)


@pytest.mark.slow
def test_the_plan_needs_no_weights_and_gives_each_rank_all_of_it(toys, tmp_path):
    folder = without_weights(toys, tmp_path / "teacher", {"quant_method": "awq", "bits": 4})
    alone = planned_bytes(toys, folder, "h100")
    assert alone < stored_bytes(toys.teacher)
    assert planned_bytes(toys, folder, "h100", "frozen_weights=shard", ranks=2) == alone


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_bitsandbytes_where_it_is_installed(run, tmp_path, bits):
    pytest.importorskip("bitsandbytes")
    settings = transformers.BitsAndBytesConfig(**{bits: True})
    model = transformers.AutoModelForCausalLM.from_pretrained(run.toys.teacher, quantization_config=settings)
    folder = shutil.copytree(run.toys.teacher, tmp_path / "quantized")
    model.save_pretrained(folder)
    # 8-bit layers also quantize their inputs, and so turn a rounding difference into a larger one.
    assert_teaches_as(run, folder, folder, tolerance=1e-3)


def test_compressed_tensors_where_it_is_installed(run, tmp_path):
    pytest.importorskip("compressed_tensors")

    def to_int8(name, weight):
        if not name.endswith("_proj.weight"):
            return {name: weight}, weight
        scales = weight.abs().amax(1, keepdim=True) / 127
        codes = (weight / scales).round().to(torch.int8)
        return {name: codes, f"{name}_scale": scales}, codes * scales

    scheme = {
        "targets": ["Linear"],
        "format": "int-quantized",
        "weights": {"num_bits": 8, "type": "int", "strategy": "channel"},
    }
    settings = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": ["lm_head"],
    }
    assert_teaches_as(run, *quantized_and_plain(tmp_path, "qwen3", settings, to_int8))
