"""Runs a gathered FSDP2 model without FSDP2's forward hooks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule


@contextmanager
def without_fsdp_hooks(module: nn.Module) -> Iterator[None]:
    """With all weights gathered and no gradient, the hooks only make FSDP2's own CUDA streams wait for ours.

    That pulls those streams into the capture of a CUDA graph, which then fails because they never rejoin it.
    """
    saved = []
    for unit in module.modules():
        if not isinstance(unit, FSDPModule):
            continue
        state: Any = unit._get_fsdp_state()
        handles = {
            "_forward_pre_hooks": state._pre_forward_hook_handle,
            "_forward_hooks": state._post_forward_hook_handle,
        }
        for name, handle in handles.items():
            hooks = getattr(unit, name)
            saved.append((unit, name, hooks))
            setattr(unit, name, type(hooks)((key, hook) for key, hook in hooks.items() if key != handle.id))
    try:
        yield
    finally:
        for unit, name, hooks in saved:
            setattr(unit, name, hooks)
