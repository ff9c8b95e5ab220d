"""Runs the sampler's passes through the model's compiled layers, or eagerly if those fail.

Attention is one custom operator in a layer's graph, and the KV cache is no input of it. So one graph serves all layers,
prompts and decode steps, and the compiler never copies the cache. The weights are inputs, and may change between calls.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace

import torch
from torch import Tensor

from tt_ext.attention.packed import PackedAttention
from tt_ext.attention.sdpa import PLAIN, ScoreOptions
from tt_ext.errors import first_line
from tt_ext.generation.slot_cache import SlotAttention
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import logger

Pass = Callable[[PackedAttention, ExecutionMode], Tensor]
"""Returns logits. Running it twice changes nothing more."""

_TOLERANCE = (
    0.1  # of the norm of all logits. Fused kernels round less often than eager ones in half precision.
)
_running: ContextVar[SlotAttention] = ContextVar("running")


class CompiledPasses:
    """After any failure it warns once, and all passes run eagerly from then on."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self.failure: str | None = None
        self._checked: set[str] = set()

    def run(self, kind: str, forward: Pass, attention: SlotAttention, mode: ExecutionMode) -> Tensor:
        """The first compiled pass of each kind is compared with the eager one."""

        def eager() -> Tensor:
            attention.begin_pass()
            return forward(attention, replace(mode, compile=False))

        if self.failure is not None or not mode.compile:
            return eager()
        # The compiled pass comes last, so that a check changes neither the logits nor the cache.
        expected = None if kind in self._checked else eager()
        attention.begin_pass()
        token = _running.set(attention)
        try:
            found = forward(_AsOperator(attention.lengths), mode)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Dynamo, Inductor and Triton each have errors of their own.
            self.failure = f"compiling them failed ({first_line(error)})"
        else:
            if expected is None or _is_close(found, expected):
                self._checked.add(kind)
                return found
            self.failure = "they did not reproduce the eager ones"
        finally:
            _running.reset(token)
        logger.warning(
            f"{self._model_name} samples without compiled layers, because {self.failure}. That is exact, but slower."
        )
        return eager()

    def check_again(self, kind: str) -> None:
        self._checked.discard(kind)


def _is_close(found: Tensor, expected: Tensor) -> bool:
    is_finite = expected.isfinite()
    found, expected = found.float().where(is_finite, 0), expected.float().where(is_finite, 0)
    return bool((found - expected).norm() <= _TOLERANCE * expected.norm())


class _AsOperator(PackedAttention):
    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        window: int | None = None,
        scores: ScoreOptions = PLAIN,
    ) -> Tensor:
        # Under autocast, RoPE leaves queries and keys in fp32.
        q, k = q.to(v.dtype), k.to(v.dtype)
        return _attend(q, k, v, scores.sinks, window, scores.scale, scores.soft_cap).transpose(1, 2)


@torch.library.custom_op("tt_ext::slot_attention", mutates_args=())
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    window: int | None,
    scale: float | None,
    soft_cap: float | None,
) -> Tensor:
    """Returns [1, s, heads, d], the layout that the output projection reads."""
    out = _running.get().attend(q, k, v, 0.0, window, ScoreOptions(scale, soft_cap, sinks))
    return out.to(q.dtype).transpose(1, 2).contiguous()


_attend.register_fake(lambda q, *_: q.new_empty(q.transpose(1, 2).shape))
