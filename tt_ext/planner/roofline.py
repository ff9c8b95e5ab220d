"""The time of a model's pass: its arithmetic, its memory traffic and its kernel launches, each at an assumed rate."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tt_ext.config.schema import Config
from tt_ext.data.batch import TYPICAL_FLOPS_PER_BYTE, computed_tokens, supervised_count
from tt_ext.data.samples import Document
from tt_ext.models.flops import ModelFlops
from tt_ext.models.hf.passes import cache_argument, group_by_length
from tt_ext.models.interface import CausalLM
from tt_ext.models.lora import is_adapter
from tt_ext.planner.hardware import Hardware
from tt_ext.runtime.device import choose_dtypes, memory_bandwidth, peak_flops

# Every rate here is an assumption. None has been measured on a GPU.
MATMUL_SHARE, ATTENTION_SHARE, BANDWIDTH_SHARE = 0.65, 0.35, 0.75  # of the peaks
FP8_SPEEDUP = 1.5
LAUNCH_SECONDS = 10e-6  # the host's time to launch a kernel
KERNEL_SECONDS = 2e-6  # the device's overhead for each kernel
NVLINK, PCIE, NETWORK = 200e9, 15e9, 25e9  # bytes a second for each GPU
_NVLINK_GPUS = {"a100", "h100", "h200", "gh200", "b200", "gb200"}
_CPU_FLOPS_PER_BYTE = 10
_EAGER_TRAFFIC = 3  # Unfused, the operations between two products pass over the activations this many times.
# Beside the products, in one layer's forward pass. They were counted for Llama on the null GPU.
_COMPILED_KERNELS, _EAGER_KERNELS = 24, 43
_PACKED_BYTES = {"nf4": 0.5, "int8": 1.0, "fp8": 1.0}


@dataclass(frozen=True)
class Cost:
    """`seconds` and `flops` are by part of the run. `counts` holds launches, tokens and the like."""

    seconds: dict[str, float] = field(default_factory=dict)
    flops: dict[str, float] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)

    @property
    def total_seconds(self) -> float:
        return sum(self.seconds.values())

    def __add__(self, other: "Cost") -> "Cost":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Cost(*({key: a.get(key, 0) + b.get(key, 0) for key in a | b} for a, b in pairs))

    def __mul__(self, times: float) -> "Cost":
        return Cost(*({key: times * x for key, x in each.items()} for each in vars(self).values()))

    def as_part(self, part: str) -> "Cost":
        return Cost({part: self.total_seconds}, {part: sum(self.flops.values())}, self.counts)


def total(costs: Iterable[Cost]) -> Cost:
    return sum(costs, Cost())


def in_parallel(by_rank: Sequence[Cost]) -> Cost:
    """The work of all ranks, in the time of the slowest."""
    work = total(by_rank)
    return Cost(max(by_rank, key=lambda cost: cost.total_seconds).seconds, work.flops, work.counts)


@dataclass(frozen=True)
class Device:
    """One rank's device. With no known peak, its rates are infinite, so that the work can still be counted."""

    hardware: Hardware
    peak: float  # FLOPs a second
    bandwidth: float  # bytes a second
    itemsize: int  # of the compute dtype

    @classmethod
    def of(
        cls, config: Config, hardware: Hardware, tflops: float | None, bandwidth: float | None
    ) -> "Device":
        gpu = hardware.gpu
        itemsize = choose_dtypes(config.dtype, gpu)[1].itemsize
        listed = peak_flops(gpu) if itemsize == 2 else None
        peak = 1e12 * tflops if tflops else listed or math.inf
        typical = peak / (TYPICAL_FLOPS_PER_BYTE if gpu else _CPU_FLOPS_PER_BYTE)
        return cls(
            hardware, peak, 1e9 * bandwidth if bandwidth else memory_bandwidth(gpu) or typical, itemsize
        )

    def work(
        self, part: str, flops: float = 0, traffic: float = 0, kernels: float = 0, share: float = MATMUL_SHARE
    ) -> Cost:
        """`traffic` is the bytes that move between kernels, and so do not hide behind the arithmetic."""
        seconds = flops / (share * self.peak) + traffic / (BANDWIDTH_SHARE * self.bandwidth)
        return Cost({part: seconds + kernels * KERNEL_SECONDS}, {part: flops}, {"kernels": kernels})

    def launched(self, cost: Cost) -> Cost:
        """Without a CUDA graph, the device cannot run kernels faster than the host launches them."""
        waiting = cost.counts.get("kernels", 0) * LAUNCH_SECONDS - cost.total_seconds
        return cost + Cost({"kernel launches": max(0.0, waiting)})

    def link(self, ranks: int) -> float:
        """The bytes a second that each of so many neighbouring ranks receives in a collective."""
        gpu, per_node = self.hardware.gpu, self.hardware.ranks_per_node
        words = set(re.findall(r"[a-z0-9]+", gpu.name.lower())) if gpu else set()
        in_node = NVLINK if words & _NVLINK_GPUS and not words & {"pcie", "nvl"} else PCIE
        return in_node if ranks <= per_node else min(in_node, NETWORK)


class Shape(NamedTuple):
    """What a model runs for one micro-batch."""

    tokens: int  # through the layers: a shared prefix counts once, and padding counts
    outputs: int  # through the head
    lengths: Sequence[int]  # of the sequences that attention sees
    passes: int = 1


class ModelCosts:
    """Make it before the model is quantized, which changes the shapes."""

    def __init__(self, model: CausalLM, block: dict[str, Any], device: Device, uses_fp8: bool) -> None:
        """`block` is the model's block of the config."""
        self.spec, self.device, self.uses_fp8 = model.spec, device, uses_fp8
        flops = model.spec.flops
        assert flops.forward is not None
        assert flops.base_model is not None
        self.forward, self.base_model = flops.forward, flops.base_model
        # The model's own KV cache is assumed to be exact, since only a real run can check that.
        self.has_own_cache = cache_argument(model.module) is not None
        self.layers = len(model.blocks())
        self.trained = sum(parameter.numel() for parameter in model.trainable().values())
        self.frozen = sum(p.numel() for p in model.module.parameters() if not p.requires_grad)
        self.packed_bytes = _PACKED_BYTES.get(block.get("quantize") or "")
        is_plain = not (self.packed_bytes or block.get("use_dora") or block.get("apply_lora_to_output"))
        self.has_plain_adapters = model.spec.has_adapters and is_plain and not model.config.qat.scheme
        self.is_prequantized = hasattr(getattr(model.module, "config", None), "quantization_config")
        # Each by whether it is of an adapter.
        self._products, self._weights, self._features = Counter[bool](), Counter[bool](), Counter[bool]()
        for layer in model.blocks():
            for name, weight in layer.named_parameters():
                if weight.dim() >= 2:
                    kind = is_adapter(f".{name}")
                    self._products[kind] += 1
                    self._weights[kind] += weight.numel()
                    self._features[kind] += math.prod(weight.shape[:-2]) * sum(weight.shape[-2:])
        # Below 1 for a mixture of experts.
        self._active_share = self.base_model.per_token / (2 * self._weights[False])

    def shape(self, documents: Sequence[Document], widest_hidden_size: int) -> Shape:
        lengths, limit = [len(doc.tokens) for doc in documents], self.spec.max_packed_length
        if not documents:
            return Shape(0, 0, [])
        outputs = supervised_count(documents)
        if self.spec.can_pack and (limit is None or max(lengths) <= limit):
            return Shape(
                computed_tokens(documents, self.device.hardware.gpu, widest_hidden_size), outputs, lengths
            )
        groups = group_by_length(lengths, limit)
        padded = [lengths[group[0]] for group in groups for _ in group]
        return Shape(sum(padded), outputs, padded, len(groups))

    def run_layers(
        self,
        part: str,
        shape: Shape,
        flops: ModelFlops,
        compiled: bool,
        fp8: bool = False,
        layer_kernels: int | None = None,
    ) -> Cost:
        """All but attention. `flops` is `spec.flops` for a training pass, `forward`, or `base_model`.

        `layer_kernels` replaces the count of a layer's kernels, with its products.
        """
        device, adapters = self.device, flops is not self.base_model
        directions = 3 if flops is self.spec.flops and self.trained else 1  # Backward is twice the work.
        fusion = 1 if compiled else _EAGER_TRAFFIC
        features = self._features[False] * self._active_share + adapters * self._features[True]
        activations = shape.tokens * features * device.itemsize * fusion * directions
        # Few tokens reach only some of the experts.
        weights = self._weights[False] * min(shape.passes, shape.tokens * self._active_share)
        products = self._products[False] * (directions if not self.spec.has_adapters else min(2, directions))
        products += adapters * self._products[True] * directions
        others = self.layers * (_COMPILED_KERNELS if compiled else _EAGER_KERNELS) * min(2, directions)
        cost = device.work(
            part,
            flops.per_token * shape.tokens,
            activations + weights * device.itemsize * min(2, directions),
            shape.passes * (self.layers * layer_kernels if layer_kernels else products + others),
        )
        if fp8 and self.uses_fp8:
            # Only the frozen weights' forward products. Experts are not multiplied in fp8.
            frozen = self.base_model.per_token * shape.tokens if self._active_share == 1 else 0
            cost += Cost({part: -device.work(part, frozen).total_seconds * (1 - 1 / FP8_SPEEDUP)})
        return cost

    def dequantize(self, passes: float, compiled: bool) -> Cost:
        if self.packed_bytes is None:
            return Cost()
        traffic = self._weights[False] * (self.packed_bytes + self.device.itemsize)
        return self.device.work(
            "dequantizing", traffic=passes * traffic * (1 if compiled else _EAGER_TRAFFIC)
        )

    def attend(self, part: str, lengths: Sequence[int], flops: ModelFlops) -> Cost:
        return self.device.work(part, flops.of_attention(lengths), share=ATTENTION_SHARE)

    @property
    def frozen_bytes(self) -> float:
        saved = self._weights[False] * (self.device.itemsize - self.packed_bytes) if self.packed_bytes else 0
        return self.frozen * self.device.itemsize - saved

    @property
    def cache_bytes_per_token(self) -> int:
        attention = self.spec.attention
        layers = self.forward.of_attention([1]) // (4 * attention.num_heads * attention.head_dim or 1)
        return 2 * layers * attention.num_kv_heads * attention.head_dim * self.device.itemsize
