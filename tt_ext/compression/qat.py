"""Quantization-aware training: the student computes with its weights as the scheme's file stores them.

For the length of a step, each rank puts the rounded values in the place of its own shards, and keeps the real ones
aside. The model runs unchanged, compiled or sharded, and its gradient at the rounded weights is the straight-through
gradient. Between steps the parameters are the real ones, for the optimizer, the checkpoints and the guard.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tt_ext.compression.formats import GAIN_UNIT, Format, TrainedScales
from tt_ext.compression.schemes import Layout, final_names, layout_of
from tt_ext.config.blocks import ModelConfig
from tt_ext.errors import UserError
from tt_ext.models.backbone import LoadOptions
from tt_ext.models.build import build_model
from tt_ext.models.converters import Converter
from tt_ext.models.interface import CausalLM
from tt_ext.models.lora import TRAINED_SCALES, is_adapter, lora_modules, lora_scaling, merge
from tt_ext.runtime import sharding

# Rounded at a time. On a CPU the temporaries then stay in its cache, and on a GPU few kernels are launched.
CPU_VALUES, GPU_VALUES = 2**18, 2**25


@dataclass
class _Rounded:
    """One parameter that the forward pass sees other values of."""

    parameter: nn.Parameter
    format: Format | None  # None for one that the file stores in `Layout.plain_dtype`
    lora: tuple[Tensor, Tensor, float] | None = None  # its A, B and scaling
    scales: TrainedScales | None = None
    token_rows: Tensor | None = None  # `TokenRows.delta`
    token_ids: list[int] = field(default_factory=list)


def build_student(config: ModelConfig, dtype: torch.dtype, frozen: bool = False) -> CausalLM:
    """`build_model`, with the rounding that `config.qat` asks for."""
    return build_model(config, dtype, frozen, [QuantizationAware] if config.qat.scheme else [])


class QuantizationAware(Converter):
    """It comes after the other converters, since it rounds what they have added."""

    needs_running = True
    layout: Layout

    def on_build(self) -> None:
        self._check()
        self._choose_layout()

    def check_files(self) -> None:
        final_names(self.backbone, self.layout)

    def on_prepare(self, options: LoadOptions) -> None:
        self._choose_layout()  # The checkpoint may have untied the head since.
        backbone, self.world = self.backbone, options.world
        backbone.may_dither = False  # The codes come from the fp32 values, so no small update is lost.
        for layer in lora_modules(backbone.module).values():
            layer.forward = MethodType(_merged_linear, layer)
        for name in self.layout.formats if self.config.qat.calibration_tokens else ():
            if self.layout.formats[name] is self.layout.layers:
                _add_scales(backbone.module.get_submodule(name.removesuffix(".weight")), self.layout.layers)
        self._token_ids = {owner: rows.ids.tolist() for owner, rows in backbone.token_rows().items()}
        for rows in backbone.token_rows().values():
            rows.is_merged = True
        self._real: dict[str, tuple[nn.Parameter, Tensor]] = {}  # the shards that are set aside
        self._lock, self._is_abandoned = threading.Lock(), False
        self._written = torch.cuda.Event() if self.world.device.type == "cuda" else None

    def on_initial_weights(self) -> None:
        """Until calibration, the scales are the format's own."""
        for one in self._parameters.values():
            if one.format and one.scales:
                blocks = sharding.local(one.parameter).unflatten(1, (-1, one.format.block_size))
                sharding.local(one.scales.step).copy_(
                    one.format.scales(one.format.extremes(blocks), None)[..., 0]
                )

    def finish_gradients(self) -> None:
        """A block's gain multiplies its rounded weights, so its gradient follows from theirs."""
        for one in self._parameters.values():
            if one.format and one.scales and one.parameter.grad is not None:
                products = sharding.local(one.parameter.grad) * sharding.local(one.parameter)
                gain, sums = one.scales.gain, products.unflatten(1, (-1, one.format.block_size)).sum(-1)
                # That of the gain's logarithm, which has the same zeros and cannot divide by zero.
                gain.grad = sharding.sharded_like(gain, sums.mul_(GAIN_UNIT))

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            self._round()
            yield
        finally:
            self._restore()

    def abandon_pass(self) -> None:
        self._is_abandoned = True
        self._restore()

    def _choose_layout(self) -> None:
        qat = self.config.qat
        assert qat.scheme is not None
        self.layout = layout_of(self.backbone, qat.scheme, qat.group_size)

    def _check(self) -> None:
        layers = lora_modules(self.backbone.module).values()
        is_quantized = self.backbone.settings.quantize or any(
            sharding.is_nf4(x.get_parameter("weight")) for x in layers
        )
        for is_used, setting, way_out in (
            (is_quantized, "QLoRA, which would round the weights twice", "Remove model.quantize"),
            (self.config.fp8_matmul, "fp8 matmuls in the student", "Set fp8_matmul=teacher"),
            (any(hasattr(x, "magnitude") for x in layers), "DoRA", "Set model.use_dora=False"),
            (
                any(getattr(x.dropout, "p", 0) for x in layers) and not self.backbone.settings.frozen,
                "LoRA's dropout, since the adapter is merged before it is rounded",
                "Set model.lora_dropout=0",
            ),
        ):
            if is_used:
                raise UserError(f"qat.scheme does not work with {setting}. {way_out}, or qat.scheme=null.")

        if self.config.qat.calibration_tokens and layers:
            raise UserError(
                "qat.calibration_tokens changes the weights that LoRA freezes. "
                "Set model.lora_rank=null, or qat.calibration_tokens=0."
            )

    @functools.cached_property
    def _parameters(self) -> dict[str, _Rounded]:
        """Found on first use, since loading replaces the parameters."""
        backbone, found = self.backbone, {}
        layers, plain_dtype = lora_modules(backbone.module), self.layout.plain_dtype
        for name, parameter in backbone.module.named_parameters():
            if is_adapter(name):
                continue
            one, owner = _Rounded(parameter, self.layout.formats.get(name)), name.removesuffix(".weight")
            if (layer := layers.get(owner)) is not None:
                one.lora = (
                    layer.get_parameter("lora_a.weight"),
                    layer.get_parameter("lora_b.weight"),
                    lora_scaling(layer),
                )
            if one.format and hasattr(backbone.module.get_submodule(owner), "weight_step"):
                one.scales = TrainedScales(
                    *(backbone.module.get_parameter(owner + x) for x in TRAINED_SCALES)
                )
            if owner in self._token_ids:
                one.token_rows, one.token_ids = backbone.token_rows()[owner].delta, self._token_ids[owner]
            runs_in = backbone.dtype if parameter.requires_grad else parameter.dtype
            if one.format or one.lora or one.token_ids or plain_dtype not in (torch.float32, runs_in):
                found[name] = one
        return found

    @torch.no_grad()
    def _round(self) -> None:
        global_scales = self._global_scales()
        for name, one in self._parameters.items():
            shard, blocks = sharding.local(one.parameter), self._values(one)
            with self._lock:
                if self._is_abandoned:
                    return
                self._real[name] = one.parameter, shard.clone()
                for rows, values in blocks:
                    shard[rows] = self._rounded(one, rows, values, global_scales.get(name))
                if self._written is not None:
                    self._written.record()

    def _rounded(self, one: _Rounded, rows: slice, values: Tensor, global_scale: Tensor | None) -> Tensor:
        if one.format is None:
            values = values.to(self.backbone.dtype) if one.parameter.requires_grad else values
            return values.to(self.layout.plain_dtype)
        trained = one.scales and TrainedScales(*(sharding.local(x)[rows] for x in one.scales))
        return one.format.rounded(
            values, None if global_scale is None else global_scale.to(values.device), trained
        )

    def _restore(self) -> None:
        with self._lock:
            if self._written is not None and self._real:
                self._written.wait()  # `abandon_pass` comes on another stream.
                if self.config.fsdp_cpu_offload and not self._is_abandoned:
                    torch.cuda.synchronize()  # The GPU may not have fetched the rounded values yet.
            while self._real:
                parameter, real = self._real.popitem()[1]
                sharding.local(parameter).copy_(real)

    def _values(self, one: _Rounded) -> Iterator[tuple[slice, Tensor]]:
        """This rank's rows as `stored_tensors` computes them, some at a time. Only the call is a collective."""
        shard, own = sharding.local(one.parameter), sharding.local_rows(one.parameter)
        if one.lora:
            a, b = (sharding.whole(factor).to(shard.device, torch.float64) for factor in one.lora[:2])
        delta = None if one.token_rows is None else sharding.whole(one.token_rows).to(shard.device)
        if shard.dim() < 2:
            return iter([(..., shard)])  # type: ignore[list-item]
        count = max(1, (GPU_VALUES if shard.is_cuda else CPU_VALUES) // one.parameter.shape[1:].numel())

        def block(start: int) -> tuple[slice, Tensor]:
            rows, first = slice(start, start + count), (own.start or 0) + start
            values = shard[rows]
            if one.lora:
                values = merge(values, a, b[own][rows], one.lora[2], compute_dtype=torch.float64)
            if delta is not None:
                values = values.to(torch.float32, copy=True)
                for column, token in enumerate(one.token_ids):
                    if 0 <= token - first < len(values):
                        values[token - first] += delta[:, column]
            return rows, values

        return map(block, range(0, len(shard), count))

    def _global_scales(self) -> dict[str, Tensor | None]:
        if not (sets := self.layout.fused_sets()):
            return {}
        world = self.world
        by_rank = torch.zeros(world.size, len(sets), device=world.device)
        for names, largest in zip(sets, by_rank[world.rank], strict=True):
            for name in names:
                for _, values in self._values(self._parameters[name]):
                    largest.copy_(largest.maximum(values.abs().amax().to(world.device)))
        scales = map(self.layout.layers.global_scale, world.sum(by_rank).amax(0))
        return {name: scale for names, scale in zip(sets, scales, strict=True) for name in names}


def _add_scales(layer: Any, format: Format) -> None:
    """The step gets no gradient. It is among the trained tensors so that checkpoints and incidents hold it."""
    shape = len(layer.weight), layer.weight.shape[1] // format.block_size
    layer.weight_format = format
    for ending in TRAINED_SCALES:
        setattr(
            layer,
            ending.removeprefix("."),
            nn.Parameter(torch.empty(shape, dtype=torch.float32, device="meta")),
        )


def _merged_linear(self: Any, x: Tensor) -> Tensor:
    """A LoRA layer whose `weight` has the adapter in it. The factors add nothing, but get their gradient."""
    out = F.linear(x, self.weight, self.bias)
    if not torch.is_grad_enabled():
        return out
    update = self.lora_b(self.lora_a(x.detach()) * lora_scaling(self))
    return out + (update - update.detach())
