"""LoRA and DoRA on any linear layer: the module, its initial values, and merging it for export and for sampling."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torchtune.modules import peft

from tt_ext.models.quantize import QuantizableLinear, full_parameter, is_transposed, quantizer_of
from tt_ext.models.rounding import round_stochastically
from tt_ext.runtime import sharding

TRAINED_SCALES = (".weight_step", ".weight_gain")  # of a quantized layer, which no forward pass reads
_BLOCK_VALUES = 2**22  # A weight is merged in blocks, so that its float64 copies stay small.
Rounding = Callable[[Tensor, torch.dtype, str], Tensor]  # as `round_stochastically`


@dataclass(frozen=True)
class LoraSettings:
    rank: int
    alpha: float
    dropout: float = 0.0
    use_dora: bool = False
    use_rslora: bool = False

    @property
    def scaling(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.use_rslora else self.rank)


class _AdapterLinear(nn.Linear):
    """Casts its own fp32 master weight. With a quantized base FSDP2 cannot, as it would cast the packed bytes too."""

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype))


class LoRALinear(peft.LoRALinear, QuantizableLinear):
    """Replaces an nn.Linear or a Conv1D, and computes what PEFT's layer does. `quantize_blocks` makes it QLoRA.

    The base layer's `weight` and `bias` keep their names. It adds `lora_a.weight`, `lora_b.weight` and, for DoRA,
    `magnitude`, on the meta device. It is one of torchtune's layers, so that stock recipes recognise it.
    """

    settings: LoraSettings

    def __init__(self, base: Any, settings: LoraSettings) -> None:
        in_features, out_features = features_of(base)
        with torch.device("meta"):
            super().__init__(
                in_features,
                out_features,
                settings.rank,
                settings.alpha,
                settings.dropout,
                base.bias is not None,
            )
        add_factors(self, in_features, out_features, settings)
        self.to(base.weight.dtype)
        self.weight, self.bias, self.fan_in_fan_out = base.weight, base.bias, is_transposed(base)
        self.in_features, self.out_features = in_features, out_features

    def adapter_params(self) -> list[str]:
        return super().adapter_params() + (["magnitude"] if self.settings.use_dora else [])

    def forward(self, x: Tensor) -> Tensor:
        return self.base_linear(x, self.bias) if self.disabled else adapted_linear(self, self, x)


def features_of(layer: Any) -> tuple[int, int]:
    """The `in_features` and `out_features` of a layer that is not quantized."""
    rows, columns = layer.weight.shape
    return (rows, columns) if is_transposed(layer) else (columns, rows)


def add_factors(adapter: Any, in_features: int, out_features: int, settings: LoraSettings) -> None:
    """Gives a module what `adapted_linear` needs of an adapter, but for its `dropout`."""
    with torch.device("meta"):
        adapter.lora_a = _AdapterLinear(in_features, settings.rank, bias=False)
        adapter.lora_b = _AdapterLinear(settings.rank, out_features, bias=False)
        if settings.use_dora:
            adapter.magnitude = nn.Parameter(torch.empty(out_features))
    adapter.settings, adapter.scaling = settings, settings.scaling


def adapted_linear(layer: QuantizableLinear, adapter: Any, x: Tensor) -> Tensor:
    if adapter.settings.use_dora:
        return _dora(layer, adapter, x)
    out = layer.base_linear(x, layer.bias)
    return _update(adapter, adapter.dropout(x)).add_(out)


def _update(adapter: Any, x: Tensor) -> Tensor:
    # Scale the rank-r activation: it is much smaller than the output.
    return adapter.lora_b(adapter.lora_a(x) * adapter.scaling)


def _dora(layer: QuantizableLinear, adapter: Any, x: Tensor) -> Tensor:
    def weight_norm() -> Tensor:
        """Of each output's adapted weights. As in section 4.3 of the DoRA paper, it gets no gradient."""
        a, b = adapter.lora_a.weight.detach().float(), adapter.lora_b.weight.detach().float()
        return (layer.dense_weight(layer.weight.detach()).float() + adapter.scaling * (b @ a)).norm(dim=1)

    if torch.compiler.is_compiling() and torch.is_grad_enabled():
        # Otherwise the compiler shares this dequantized weight with the backward pass, and saves it.
        norm = checkpoint(weight_norm, use_reentrant=False)
    else:
        norm = weight_norm()
    base = dropped_base = layer.base_linear(x, None)
    if adapter.training and adapter.settings.dropout:
        x = adapter.dropout(x)
        dropped_base = layer.base_linear(x, None)
    gain = _gain(adapter.magnitude, norm)
    # `gain - 1` is taken in fp32, since the gain is close to 1 and half precision would round it to 1.
    out = base + (gain - 1).to(base.dtype) * dropped_base + gain.to(base.dtype) * _update(adapter, x)
    return out if layer.bias is None else out + layer.bias.to(out.dtype)


def add_lora(root: nn.Module, settings_by_module: Mapping[str, LoraSettings]) -> None:
    """Wraps those modules, and freezes everything but the adapters. Call it before `quantize_blocks`."""
    for name, settings in settings_by_module.items():
        root.set_submodule(name, LoRALinear(root.get_submodule(name), settings))
    for name, parameter in root.named_parameters():
        parameter.requires_grad_(is_adapter(name))


def is_adapter(name: str) -> bool:
    """Whether a parameter is one that LoRA, DoRA, `TokenRows` or `qat` adds, so that the checkpoint lacks it."""
    return name.endswith((".lora_a.weight", ".lora_b.weight", ".magnitude", "_rows.delta", *TRAINED_SCALES))


def lora_modules(root: nn.Module) -> dict[str, nn.Module]:
    """By name. It also finds torchtune's own LoRA and DoRA layers."""
    return {name: module for name, module in root.named_modules() if _is_lora_layer(module)}


def _is_lora_layer(module: nn.Module) -> bool:
    return hasattr(module, "lora_a") and hasattr(module, "weight")


def _adapter_of(layer: nn.Module) -> Any:
    """What holds the layer's factors: the layer itself, or the active adapter of a `MultiLoRALinear`, or None."""
    return layer if _is_lora_layer(layer) else getattr(layer, "active", None)


def lora_scaling(module: Any) -> float:
    return getattr(module, "scaling", None) or module.alpha / module.rank


def initial_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """A new adapter tensor, unsharded, in fp32 on the CPU. `init_dora_magnitudes` then sets the magnitudes."""
    value = torch.zeros(shape, dtype=torch.float32, device="cpu")
    if name.endswith("lora_a.weight"):
        # Seeded by name, so that it is the same for any number of ranks. The range is torchtune's and PEFT's.
        generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode(), seed))
        bound = 1 / math.sqrt(shape[1])
        value.uniform_(-bound, bound, generator=generator)
    return value


@torch.no_grad()
def init_dora_magnitudes(root: nn.Module) -> None:
    """For new adapters, once the base weights are loaded. This is a collective: every rank must call it."""
    for module in lora_modules(root).values():
        if isinstance(magnitude := getattr(module, "magnitude", None), Tensor):
            norms = full_parameter(module, "weight").float().norm(dim=0 if is_transposed(module) else 1)
            sharding.local(magnitude).copy_(norms[sharding.local_rows(magnitude)])


def merge(
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    scaling: float,
    magnitude: Tensor | None = None,
    compute_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The weight [out_features, in_features] of one plain layer that computes the same, in fp32."""
    merged = torch.empty(weight.shape, dtype=torch.float32, device=weight.device)
    a, b, count = a.to(compute_dtype), b.to(compute_dtype), max(1, _BLOCK_VALUES // weight.shape[1])
    if compute_dtype == torch.float32:  # In place, which needs no copies.
        merged.copy_(weight).addmm_(b, a, alpha=scaling)
        return merged if magnitude is None else merged.mul_(_gain(magnitude, merged.norm(dim=1))[:, None])
    for start in range(0, len(weight), count):
        rows = slice(start, start + count)
        block = weight[rows].to(compute_dtype).addmm(b[rows], a, alpha=scaling)
        merged[rows] = (
            block if magnitude is None else block * _gain(magnitude[rows], block.norm(dim=1))[:, None]
        )
    return merged


@torch.no_grad()
def merged_parameter(
    module: nn.Module, kind: str, base: Tensor, compute_dtype: torch.dtype = torch.float32
) -> Tensor:
    """A LoRA layer's "weight" or "bias" with the adapter merged in, in fp32 and in the checkpoint's layout.

    `base` is that parameter's `full_parameter`. This is a collective: every rank must call it.
    """
    adapter = _adapter_of(module)
    a, b = sharding.whole(adapter.lora_a.weight), sharding.whole(adapter.lora_b.weight)
    magnitude = sharding.whole(adapter.magnitude) if hasattr(adapter, "magnitude") else None
    merge_into = partial(merge, a=a, b=b, scaling=lora_scaling(adapter), compute_dtype=compute_dtype)
    if kind == "weight":
        if is_transposed(module):
            return merge_into(base.T, magnitude=magnitude).T
        return merge_into(base, magnitude=magnitude)
    if magnitude is None or isinstance(module, QuantizableLinear):
        return base.float()
    # torchtune's own DoRA layer, unlike PEFT's and ours, rescales the bias along with the weight.
    norm = merge_into(full_parameter(module, "weight")).norm(dim=1, dtype=compute_dtype)
    return (base * _gain(magnitude, norm)).float()


def _gain(magnitude: Tensor, norm: Tensor) -> Tensor:
    """An output whose weights are all zero, as in a pruned or padded layer, would otherwise give 0 / 0."""
    return magnitude.float() / norm.masked_fill(norm == 0, 1.0)


def mergeable_layers(root: nn.Module) -> list[nn.Module]:
    """Not a layer whose `forward` is replaced already, such as the head of a transformers model."""
    return [
        module
        for module in root.modules()
        if (_is_lora_layer(module) or isinstance(module, QuantizableLinear))
        and "forward" not in vars(module)
        and not getattr(module, "disabled", False)
        and getattr(module, "active", None) is None  # A merged copy would lack a shared base's adapter.
    ]


def merged_bytes(layers: Sequence[Any], dtype: torch.dtype) -> int:
    shapes = [(quantizer_of(layer, "weight") or layer.weight).shape for layer in layers]
    return sum(map(math.prod, shapes)) * dtype.itemsize


@contextmanager
def running_merged(
    layers: Sequence[nn.Module], dtype: torch.dtype, rounding: Rounding = round_stochastically
) -> Iterator[None]:
    """For sampling: runs plain copies of LoRA and quantized layers, so that each costs one product a token.

    The layers must be gathered, and in evaluation mode. Their own tensors are only read, since subtracting an
    adapter again would not restore them bit for bit.
    """
    try:
        for number, layer in enumerate(layers):
            layer.forward = _MergedLinear(*_merged_copy(layer, dtype, str(number), rounding)).forward
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def runs_merged(module: nn.Module) -> bool:
    """Whether `running_merged` stands in for all trained parameters of the module."""
    if isinstance(getattr(module.forward, "__self__", None), _MergedLinear):
        return True
    is_trained = any(parameter.requires_grad for parameter in module.parameters(recurse=False))
    return not is_trained and all(map(runs_merged, module.children()))


class _MergedLinear(nn.Module):
    """A module's parameters are inputs of a compiled layer. For a `partial`'s arguments it would compile each time."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


def plain_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return F.linear(x, weight, bias)


def _merged_copy(
    layer: nn.Module, dtype: torch.dtype, name: str, rounding: Rounding
) -> tuple[Tensor, Tensor | None]:
    weight, bias = full_parameter(layer, "weight"), getattr(layer, "bias", None)
    if _adapter_of(layer) is not None:
        weight = rounding(merged_parameter(layer, "weight", weight), dtype, name)
        bias = None if bias is None else merged_parameter(layer, "bias", bias)
    weight = weight.T if is_transposed(layer) else weight
    # MKL multiplies faster by a weight that is stored by columns.
    by_columns = weight.is_cpu and dtype == torch.float32
    weight = weight.to(dtype).T.contiguous().T if by_columns else weight.to(dtype).contiguous()
    return weight, None if bias is None else bias.to(dtype)
