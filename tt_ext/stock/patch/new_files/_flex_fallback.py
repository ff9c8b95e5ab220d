from typing import Any, Callable

import torch
from torchtune.utils._logging import get_logger

_log = get_logger()

# Half-precision tiles, where torch's own overflow the device's shared memory. By
# capability, head dim as a power of two, and direction; in the order of _NAMES.
_TILES = {}
_NAMES = {
    "fwd": ("BLOCK_M", "BLOCK_N", "num_stages", "num_warps"),
    "bwd": ("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2", "num_stages", "num_warps"),
}
_SMALL = {"fwd": (16, 16, 1, 4), "bwd": (16, 16, 16, 16, 1, 4)}


def _as_options(tiles: dict[str, tuple]) -> dict[str, int]:
    return {
        f"{direction}_{name}": value
        for direction, values in tiles.items()
        for name, value in zip(_NAMES[direction], values)
    }


def _tiles_for(q: torch.Tensor) -> dict[str, tuple]:
    head_dim = 1 << (q.shape[-1] - 1).bit_length()
    key = (*torch.cuda.get_device_capability(q.device), head_dim)
    return {name: _TILES[(*key, name)] for name in _NAMES if (*key, name) in _TILES}


class FlexWithFallback:
    """
    Compiled flex attention that finds, on its first call for each kind of input, a
    kernel that fits the device in both directions.

    Args:
        flex_attention (Callable): torch's function, not compiled.
    """

    def __init__(self, flex_attention: Callable) -> None:
        self._default = torch.compile(flex_attention, dynamic=False)
        self._tuned = torch.compile(flex_attention, dynamic=False, mode="max-autotune")
        self._chosen: dict[tuple, tuple[Callable, dict[str, int]]] = {}

    @torch.compiler.disable
    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, block_mask: Any
    ) -> torch.Tensor:
        key = (q.device, q.dtype, q.shape[-1], any(x.requires_grad for x in (q, k, v)))
        if key not in self._chosen:
            self._chosen[key] = self._choose((q, k, v), block_mask)
        attend, options = self._chosen[key]
        return attend(q, k, v, block_mask=block_mask, kernel_options=options)

    def _choose(self, qkv: tuple, block_mask: Any) -> tuple[Callable, dict[str, int]]:
        for tiles in (_tiles_for(qkv[0]), _SMALL):
            options = _as_options(tiles)
            inputs = [x.detach().requires_grad_(x.requires_grad) for x in qkv]
            try:
                # Activation checkpointing must not see what this trial saves.
                with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
                    out = self._default(
                        *inputs, block_mask=block_mask, kernel_options=options
                    )
                if out.requires_grad:
                    out.sum().backward()
                return self._default, options
            except Exception as e:
                if "out of resource" not in str(e):
                    raise
                _log.info(f"Flex attention does not fit with tiles {tiles}: {e}")
        return self._tuned, {}
