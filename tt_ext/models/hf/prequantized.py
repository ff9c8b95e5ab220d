"""A teacher whose checkpoint is quantized already: FP8, bitsandbytes, AWQ, GPTQ, MXFP4 or compressed-tensors.

Only transformers' quantizers know these formats, so its own `from_pretrained` loads the model, whole, on each rank.
"""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoConfig, CompressedTensorsConfig
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoHfQuantizer
from transformers.utils import is_accelerate_available, is_kernels_available

from tt_ext.errors import UserError, first_line
from tt_ext.runtime.logging import logger
from tt_ext.runtime.versions import installed_version

# What each method needs besides accelerate. transformers reports only the first package that it misses.
_PACKAGES = {
    "awq": "gptqmodel",
    "bitsandbytes": "bitsandbytes",
    "compressed-tensors": "compressed-tensors",
    "gptq": "gptqmodel optimum",
}
FP8_METHODS = ("fp8", "mxfp8")
_USE_THE_ORIGINAL = "name the unquantized checkpoint and set teacher_model.quantize to int8, fp8 or nf4"


def quantization_of(config: Any) -> dict[str, Any] | None:
    """The `quantization_config` of a transformers config, which a multimodal one may keep in its text part."""
    for part in (config, config.get_text_config(decoder=True)):
        if settings := getattr(part, "quantization_config", None):
            return settings
    return None


def check_prequantized(settings: dict[str, Any], label: str, is_teacher: bool, quantize: str | None) -> None:
    """Refuses what cannot load on this machine. It needs only config.json, so it runs before the download."""
    method = method_of(settings)
    subject = f"{label} is already quantized ({method})"
    if not is_teacher:
        raise UserError(
            f"{subject}, so it cannot be the student. Name the unquantized checkpoint; to train adapters on "
            "quantized weights (QLoRA), add model.quantize=nf4."
        )
    if quantize is not None:
        raise UserError(f"{subject}, and cannot be quantized again. Set teacher_model.quantize=null.")
    # from_pretrained only warns of a method that it does not know, and then reads the codes as weights.
    if method != "bitsandbytes" and method not in AUTO_QUANTIZER_MAPPING:
        raise UserError(
            f"{subject}, in a format that transformers cannot read. Instead, {_USE_THE_ORIGINAL}."
        )
    check_libraries(settings, subject)


def check_libraries(settings: dict[str, Any], subject: str) -> None:
    """What depends on this machine. `subject` begins each message."""
    method = method_of(settings)
    if method in FP8_METHODS and str(installed_version("transformers")).startswith("5.16."):
        raise UserError(
            f"{subject}, and transformers 5.16 crashes on loading that. Run `pip install 'transformers>=5.17'`, "
            f"or {_USE_THE_ORIGINAL}."
        )
    try:
        quantizer = _quantizer(settings)
    except ImportError as error:
        install = f"Run `pip install accelerate {_PACKAGES[method]}`" if method in _PACKAGES else "Install it"
        raise UserError(
            f"{subject}, and a library for that is missing: {first_line(error)}.\n{install}, or {_USE_THE_ORIGINAL}."
        ) from error
    except (RuntimeError, ValueError, TypeError) as error:
        raise UserError(
            f"{subject}, and transformers cannot load it here: {first_line(error)}.\nInstead, {_USE_THE_ORIGINAL}."
        ) from error
    if method == "compressed-tensors" or getattr(quantizer.quantization_config, "dequantize", False):
        logger.warning(
            f"{subject}, but no kernel for that runs here, so transformers will dequantize it. Each rank will "
            f"hold all of it at full size. To save memory, {_USE_THE_ORIGINAL}."
        )
    elif method in FP8_METHODS and not is_kernels_available():
        # transformers would find this out only in the first forward pass.
        raise UserError(
            f"{subject}, and transformers' FP8 kernels need the `kernels` package. Run `pip install "
            f"'transformers[kernels]'`, or {_USE_THE_ORIGINAL}."
        )


def load_prequantized(
    model_class: Any, folder: Path, label: str, dtype: torch.dtype, device: torch.device, **options: Any
) -> Any:
    """The frozen model on `device`. `options` go to `from_pretrained`."""
    settings = quantization_of(AutoConfig.from_pretrained(folder)) or {}
    if method_of(settings) == "compressed-tensors":
        # Its library would dequantize the model anyway, in the first forward pass, and rewrap every module then.
        options["quantization_config"] = CompressedTensorsConfig(dequantize=True)
    model, report = model_class.from_pretrained(
        folder, dtype=dtype, device_map={"": device}, output_loading_info=True, **options
    )
    if problem := _mismatch(report, folder, is_fp8=method_of(settings) in FP8_METHODS):
        raise UserError(
            f"{label} has {problem}, so its weights do not match its quantization_config. "
            f"Download it again, or {_USE_THE_ORIGINAL}."
        )
    return model.requires_grad_(False).eval()


def _mismatch(report: dict[str, Any], folder: Path, is_fp8: bool) -> str | None:
    """transformers goes on after each of these, with random values or with unscaled codes as weights."""
    if missing := report["missing_keys"]:
        return f"no tensor {min(missing)}"
    if unused := [name for name in report["unexpected_keys"] if "weight_scale" in name]:
        return f"an unused scale {min(unused)}"
    if is_fp8 and (unscaled := _unscaled_fp8_weights(folder)):
        return f"no scale for {min(unscaled)}"
    return None


def _unscaled_fp8_weights(folder: Path) -> list[str]:
    dtypes: dict[str, str] = {}
    for file in folder.glob("model*.safetensors"):
        with safe_open(file, "pt") as tensors:
            dtypes |= {name: tensors.get_slice(name).get_dtype() for name in tensors.keys()}  # noqa: SIM118
    # Families name a weight's scale differently, but all keep it in the weight's own module.
    scaled_modules = {name.rpartition(".")[0] for name in dtypes if "scale" in name.rpartition(".")[2]}
    weights = [name for name, dtype in dtypes.items() if dtype == "F8_E4M3"]
    return [name for name in weights if name.rpartition(".")[0] not in scaled_modules]


def method_of(settings: dict[str, Any]) -> str:
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # Old checkpoints name no method.
        return "bitsandbytes"
    return str(settings.get("quant_method") or "by an unnamed method")


def _quantizer(settings: dict[str, Any]) -> Any:
    """Makes the checks of libraries and device that `from_pretrained` would make after the download."""
    if not is_accelerate_available():
        raise ImportError(
            "transformers needs accelerate to place a quantized model (`pip install accelerate`)"
        )
    quantizer = AutoHfQuantizer.from_config(copy.deepcopy(settings), pre_quantized=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    quantizer.validate_environment(device_map={"": device}, weights_only=True)
    return quantizer
