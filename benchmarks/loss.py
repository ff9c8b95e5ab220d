"""Both heads and the loss alone, forward and backward: our JSD, TRL's and Liger's, in turns."""

import itertools
import statistics
import sys
import time

import torch
import torch.nn.functional as F

from benchmarks.common import DEVICE, agree, in_child, reply, wait
from tt_ext.losses.fused import FusedObjective
from tt_ext.losses.objective import HiddenStates, LossWeights
from tt_ext.losses.on_triton import fastest_chunk_loss
from tt_ext.losses.reference import Divergence
from tt_ext.runtime.device import tensor_peak
from tt_ext.runtime.execution_mode import ExecutionMode, computing_on

_ROWS, _VOCABULARY, _WIDTHS = 2048, 128_256, (576, 960)


def measure(_data, _scratch):
    runs = {name: [] for name in _CONTENDERS}
    for _ in range(2):
        for name, found in runs.items():
            found.append(in_child("benchmarks.loss", name))
        for peer, figure in itertools.product(("Liger", "TRL"), ("loss", "gradient_norm")):
            agree(f"The {figure} against {peer}", runs["tt_ext"][-1][figure], runs[peer][-1][figure], 1e-3)
    return {
        name: {key: statistics.mean(one[key] for one in found) for key in ("seconds", "tensor_gib")}
        for name, found in runs.items()
    }


def _ours(student, student_head, teacher, teacher_head, labels):
    divergence = Divergence("jsd")
    objective = FusedObjective(
        divergence, None, fastest_chunk_loss([(divergence, torch.float32)], _VOCABULARY, DEVICE)
    )

    def readout(hidden, weight):
        def head(rows):
            with computing_on(ExecutionMode(), DEVICE):
                return F.linear(rows, weight)

        return HiddenStates(hidden[labels != -100], head)

    targets = labels[labels != -100]
    weights = LossWeights(class_loss=0.5 / len(targets), kd_loss=0.5 / len(targets))
    return lambda: (
        objective(readout(student, student_head), readout(teacher, teacher_head), targets, weights).loss
    )


def _liger(*tensors):
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    loss = LigerFusedLinearJSDLoss(compiled=True)
    return lambda: loss(*tensors)


def _trl(student, student_head, teacher, teacher_head, labels):
    """TRL's kernel has no class loss, so it does less work than the others. `__main__` adds it, untimed."""
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    def loss():
        supervised = labels != -100  # TRL's trainer drops the other tokens too, on a GPU.
        models = student[supervised], student_head, None, teacher[supervised], teacher_head, None
        return 0.5 * ChunkedDivergenceFunction.apply(*models, 0.5)[0].mean()

    return loss


_CONTENDERS = {"Liger": _liger, "TRL": _trl, "tt_ext": _ours}

if __name__ == "__main__":
    torch.manual_seed(0)
    student, teacher = (torch.randn(_ROWS, width, device=DEVICE) for width in _WIDTHS)
    heads = [torch.randn(_VOCABULARY, width, device=DEVICE) * 0.05 for width in _WIDTHS]
    labels = torch.randint(_VOCABULARY, (_ROWS,), device=DEVICE)
    labels[torch.arange(_ROWS) % 256 < 128] = -100
    forward = _CONTENDERS[sys.argv[1]](student.requires_grad_(), heads[0], teacher, heads[1], labels)

    def step():
        student.grad = None
        (loss := forward()).backward()
        return loss.item()

    value, started = step(), time.perf_counter()  # The first one compiles.
    step()
    wait()
    seconds = time.perf_counter() - started
    tensor_gib = tensor_peak(step, DEVICE) / 2**30
    if sys.argv[1] == "TRL":
        (class_loss := 0.5 * F.cross_entropy(F.linear(student, heads[0]), labels)).backward()
        value += class_loss.item()
    reply(loss=value, gradient_norm=student.grad.norm().item(), seconds=seconds, tensor_gib=tensor_gib)
