"""How each quantized format stores a matrix: its codes and scales, and the fp32 values that they stand for.

Blocks run along a row, so a shard of rows rounds as it does within the whole matrix. Every operation is a single
IEEE one, so each device gives the same codes. That is why a divisor is a tensor: CUDA multiplies by the reciprocal
of a Python number.
"""

import abc
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

_E2M1_MAX, _E4M3_MAX = 6.0, 448.0
# Adam moves each parameter by about the learning rate. A rate that suits the weights then moves a scale by 0.1%.
GAIN_UNIT = 32


@dataclass(frozen=True)
class Quantized:
    """A matrix [rows, columns] as a file stores it, before the codes are packed."""

    format: "Format"
    # [rows, columns]. Signed int8: Q4_0's file adds 8 to each. For nvfp4, the e2m1 values themselves, in fp32.
    codes: Tensor
    # [rows, columns / block_size]: fp16 for q4_0 and q8_0, bf16 for w4a16, and e4m3 for nvfp4.
    scales: Tensor
    global_scale: Tensor | None = None  # nvfp4's, fp32 [1]. It divides the scales, as in compressed-tensors.

    def dequantize(self) -> Tensor:
        """In fp32, which holds each product exactly."""
        blocks = self.codes.float().unflatten(-1, (-1, self.format.block_size))
        return (blocks * steps(self.scales, self.global_scale)[..., None]).flatten(-2)


class TrainedScales(NamedTuple):
    """A 4-bit matrix's scales, if they are parameters and do not follow its extremes. Each is [rows, blocks]."""

    step: Tensor  # the distance between two codes, in the trained weights. Calibration sets it.
    gain: Tensor  # The stored scale is step x (1 + GAIN_UNIT x gain), so training it changes no code.


def steps(scales: Tensor, global_scale: Tensor | None) -> Tensor:
    """What a block's codes are multiplied by."""
    return scales.float() if global_scale is None else scales.float() / global_scale


@dataclass(frozen=True)
class Format(abc.ABC):
    name: ClassVar[str]
    code_dtype: ClassVar[torch.dtype] = torch.int8
    block_size: int = 32

    @abc.abstractmethod
    def extremes(self, blocks: Tensor) -> Tensor:
        """The value of each block that sets its scale: [..., block_size] to [..., 1]."""

    @abc.abstractmethod
    def scales(self, extremes: Tensor, global_scale: Tensor | None) -> Tensor: ...

    @abc.abstractmethod
    def codes(self, values: Tensor, extremes: Tensor, steps: Tensor) -> Tensor:
        """A new fp32 tensor."""

    def global_scale(self, largest: Tensor) -> Tensor | None:
        """From the largest magnitude in the matrices that share it. None if the format has no such scale."""
        return None

    def stored(self, scales: Tensor) -> Tensor:
        """The nearest that the file can hold. Only for the formats that take `TrainedScales`."""
        raise NotImplementedError

    def quantize(
        self, weight: Tensor, global_scale: Tensor | None = None, trained: TrainedScales | None = None
    ) -> Quantized:
        if global_scale is None:
            global_scale = self.global_scale(weight.float().abs().amax())
        codes, scales = self._encode(weight, global_scale, trained)
        return Quantized(self, codes.flatten(-2).to(self.code_dtype), scales[..., 0], global_scale)

    def rounded(
        self, weight: Tensor, global_scale: Tensor | None = None, trained: TrainedScales | None = None
    ) -> Tensor:
        """`quantize(...).dequantize()`, in fewer passes. A block with a NaN or an infinity is not finite."""
        codes, scales = self._encode(weight, global_scale, trained)
        return codes.mul_(steps(scales, global_scale)).flatten(-2)

    def _encode(
        self, weight: Tensor, global_scale: Tensor | None, trained: TrainedScales | None
    ) -> tuple[Tensor, Tensor]:
        blocks = weight.float().unflatten(-1, (-1, self.block_size))
        if trained is not None:
            step, gain = (x[..., None] for x in trained)
            codes = (blocks * _inverse(step)).round_().clamp_(-8, 7).add_(0.0)
            return codes, self.stored((gain * GAIN_UNIT).add_(1).mul_(step))
        extremes = self.extremes(blocks)
        scales = self.scales(extremes, global_scale)
        return self.codes(blocks, extremes, steps(scales, global_scale)), scales


class _Symmetric(Format):
    def extremes(self, blocks: Tensor) -> Tensor:
        return blocks.abs().amax(-1, keepdim=True)


class Q4_0(Format):
    """ggml's `quantize_row_q4_0_ref`, but for a tie: of two opposite extremes, ggml takes the first."""

    name = "q4_0"

    def extremes(self, blocks: Tensor) -> Tensor:
        # `argmax` would settle a tie as ggml does, but takes several times as long as all the rest.
        low, high = blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
        return torch.where(high >= -low, high, low)

    def scales(self, extremes: Tensor, global_scale: Tensor | None) -> Tensor:
        return self.stored(extremes * -0.125)

    def stored(self, scales: Tensor) -> Tensor:
        return scales.half()

    def codes(self, values: Tensor, extremes: Tensor, steps: Tensor) -> Tensor:
        return (values * _inverse(extremes * -0.125)).add_(8.5).floor_().clamp_(0, 15).sub_(8)


class Q8_0(_Symmetric):
    """ggml's `quantize_row_q8_0_ref`."""

    name = "q8_0"

    def scales(self, extremes: Tensor, global_scale: Tensor | None) -> Tensor:
        return _divided(extremes, 127).half()

    def codes(self, values: Tensor, extremes: Tensor, steps: Tensor) -> Tensor:
        scaled = values * _inverse(_divided(extremes, 127))
        # C's `roundf`, which takes a half away from zero: trunc(2x) - trunc(x), with no rounding of its own.
        return (scaled * 2).trunc_().sub_(scaled.trunc_())


class W4A16(_Symmetric):
    """compressed-tensors' symmetric int4. A server casts the scales to bf16 or fp16, so they are exact in both."""

    name = "w4a16"

    def scales(self, extremes: Tensor, global_scale: Tensor | None) -> Tensor:
        return self.stored(_divided(extremes, 7.5))

    def stored(self, scales: Tensor) -> Tensor:
        return scales.bfloat16().half().bfloat16().clamp_(min=2.0**-24)

    def codes(self, values: Tensor, extremes: Tensor, steps: Tensor) -> Tensor:
        return (values / steps).round_().clamp_(-8, 7).add_(0.0)  # An integer has no -0.


@dataclass(frozen=True)
class NVFP4(_Symmetric):
    """Of the weights alone, which compressed-tensors calls NVFP4A16."""

    name = "nvfp4"
    code_dtype = torch.float32
    block_size: int = 16

    def global_scale(self, largest: Tensor) -> Tensor:
        """A power of two. With any other, a change to the largest weight would round every block's scale anew."""
        most = (largest.new_full((), _E2M1_MAX * _E4M3_MAX) / largest).clamp_(max=2.0**64)
        return _power_of_two_below(most).reshape(1)

    def scales(self, extremes: Tensor, global_scale: Tensor | None) -> Tensor:
        assert global_scale is not None
        return (
            (_divided(extremes, _E2M1_MAX) * global_scale).clamp_(2.0**-9, _E4M3_MAX).to(torch.float8_e4m3fn)
        )

    def codes(self, values: Tensor, extremes: Tensor, steps: Tensor) -> Tensor:
        scaled = (values / steps).clamp_(-_E2M1_MAX, _E2M1_MAX)
        spacing = _power_of_two_below(scaled).clamp_(min=1).mul_(0.5)  # e2m1 has one bit of mantissa.
        return scaled.div_(spacing).round_().mul_(spacing).add_(0.0)


def _divided(values: Tensor, divisor: float) -> Tensor:
    return values / values.new_full((), divisor)


def _inverse(values: Tensor) -> Tensor:
    """Zero where there is none."""
    return values.reciprocal().nan_to_num_(nan=torch.nan, posinf=0.0, neginf=0.0)


def _power_of_two_below(values: Tensor) -> Tensor:
    """Of each magnitude: the exponent's bits alone."""
    return (values.view(torch.int32) & 0x7F800000).view(torch.float32)
