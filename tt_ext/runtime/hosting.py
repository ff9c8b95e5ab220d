"""Runs a command inside somebody else's process, such as a notebook's, and leaves that process as it was."""

import random
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch

from tt_ext.errors import UserError
from tt_ext.runtime.device import free_unused_memory
from tt_ext.runtime.exits import is_command

T = TypeVar("T")

# torch's seeds and settings are the process's own, so two runs at once would change each other's results.
_one_at_a_time = threading.RLock()


def hosted(work: Callable[[], T]) -> T:
    """The result of `work`, which must keep no model alive."""
    if is_command():
        return work()
    with _one_at_a_time, _restoring_torch():
        try:
            return work()
        except (UserError, KeyboardInterrupt) as error:
            _drop_frames(error)  # Any other error is a bug, and keeps its frames for the debugger.
            raise
        finally:
            free_unused_memory()


def _drop_frames(error: BaseException) -> None:
    """A notebook keeps the last error, whose frames would keep the models on the GPU. Causes keep them as text."""
    waiting, seen = [error], {id(error)}
    while waiting:
        each = waiting.pop()
        if each is not error and each.__traceback__ is not None:
            each.add_note("Raised at:\n" + "".join(traceback.format_tb(each.__traceback__)).rstrip())
        each.__traceback__ = None
        for linked in (each.__cause__, each.__context__):
            if linked is not None and id(linked) not in seen:
                seen.add(id(linked))
                waiting.append(linked)


@contextmanager
def _restoring_torch() -> Iterator[None]:
    """Steps set the seeds, set-up chooses the GPU, and `cudnn_deterministic_mode` sets the rest."""
    cudnn, has_cuda = torch.backends.cudnn, torch.cuda.is_initialized()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    mode, flags = torch.get_deterministic_debug_mode(), (cudnn.deterministic, cudnn.benchmark)
    device = torch.cuda.current_device() if has_cuda else 0
    try:
        with torch.random.fork_rng([device] if has_cuda else []), torch.enable_grad():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch.get_deterministic_debug_mode() != mode:
            torch.set_deterministic_debug_mode(mode)
        cudnn.deterministic, cudnn.benchmark = flags
        # A process group that is still open needs the rank's own GPU.
        if has_cuda and not torch.distributed.is_initialized():
            torch.cuda.set_device(device)
