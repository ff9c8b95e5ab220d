"""The attention back ends to try, in order of preference. The last one always works."""

import functools
from dataclasses import dataclass, field

import torch
from torch.nn.attention.flex_attention import FlexKernelOptions

from tt_ext.attention.flex import FlexAttention
from tt_ext.attention.packed import AttentionFactory, PackedAttention
from tt_ext.attention.tiles import KernelOptions, kernel_options, uniform_tiles
from tt_ext.attention.varlen import FLASH_PACKAGES, FlashAttention, VarlenAttention
from tt_ext.config.schema import AttentionConfig
from tt_ext.errors import UserError, suggest
from tt_ext.runtime.device import GpuInfo


@dataclass(frozen=True)
class AttentionSpec:
    """The shape and dtype of a model's attention, and whether it needs a backward pass."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype
    backward: bool
    window: int | None = None  # the sliding window, in tokens
    soft_cap: float | None = None
    has_sinks: bool = False


@dataclass(frozen=True)
class BackendCandidate:
    """A back end with its kernel options. `name` is what the log shows, and what a checkpoint records."""

    kind: str  # a value of `attention.backend`
    name: str
    options: KernelOptions = field(default_factory=dict)
    version: str | None = None  # of the package that has its kernels, if that is not torch

    def backend(self, dtype: torch.dtype) -> AttentionFactory:
        if self.kind == "sdpa":
            return PackedAttention
        if self.kind == "varlen":
            return functools.partial(VarlenAttention, dtype=dtype)
        if self.kind in FLASH_PACKAGES:
            return functools.partial(FlashAttention, dtype=dtype, impl=FLASH_PACKAGES[self.kind].impl)
        return functools.partial(
            FlexAttention, dtype=dtype, options=self.options, autotune=self.kind != "flex"
        )

    def unsupported_reason(self, spec: AttentionSpec, gpu: GpuInfo | None) -> str | None:
        """Why this back end cannot work here, if that is known without running it."""
        if self.kind == "varlen" and (gpu is None or gpu.capability < (8, 0)):
            return "it needs a GPU of capability 8.0 or later"
        if package := FLASH_PACKAGES.get(self.kind):
            if gpu is None or gpu.capability < (9, 0):
                return "it needs a GPU of capability 9.0 or later"
            if self.version is None:
                return f"it is not installed: {package.how_to_install}"
            if spec.soft_cap is not None or spec.has_sinks:
                return "torch cannot give it this model's soft cap or sinks"
        if self.kind in ("varlen", *FLASH_PACKAGES) and spec.dtype == torch.float32:
            return "it does not support fp32"
        if self.kind.startswith("flex") and gpu is None and spec.backward:
            return "it has no backward pass on the CPU"
        return None


SDPA = BackendCandidate("sdpa", "causal SDPA per document")


def candidates(spec: AttentionSpec, gpu: GpuInfo | None, settings: AttentionConfig) -> list[BackendCandidate]:
    backends = []
    if settings.kernel_options is not None:
        _check_option_names(settings.kernel_options)
        backends.append(
            BackendCandidate("flex", "flex with attention.kernel_options", settings.kernel_options)
        )
    if gpu is None:
        backends.append(BackendCandidate("flex", "flex"))
    else:
        options = kernel_options(gpu.capability, spec.head_dim, spec.dtype, gpu.shared_memory)
        tiles = f"tiles for {gpu.shared_memory:,} bytes" if options else "torch's own tiles"
        backends.append(BackendCandidate("flex", f"flex with {tiles}", options))
        backends += [
            BackendCandidate("flex", f"flex with tiles of {n}", uniform_tiles(n, stages=n // 16))
            for n in (32, 16)
        ]
    backends += [
        BackendCandidate("flex_autotune", "flex with max-autotune"),
        BackendCandidate("varlen", "varlen flash attention"),
    ]
    for kind, package in FLASH_PACKAGES.items():
        if (version := package.version()) or settings.backend == kind:
            backends.append(BackendCandidate(kind, package.name, version=version))
    backends.append(SDPA)
    if settings.backend != "auto":
        return [candidate for candidate in backends if candidate.kind == settings.backend]
    if spec.soft_cap is not None or spec.has_sinks:  # varlen would hand these to SDPA.
        backends = [candidate for candidate in backends if candidate.kind != "varlen"]
    return [SDPA] if gpu is None else backends


def _check_option_names(options: KernelOptions) -> None:
    """Inductor ignores unknown options, so a misspelled one would otherwise go unnoticed."""
    known = [prefix + name for prefix in ("", "fwd_", "bwd_") for name in FlexKernelOptions.__annotations__]
    for name in options:
        if name not in known:
            raise UserError(f"Unknown config key 'attention.kernel_options.{name}'. {suggest(name, known)}")
