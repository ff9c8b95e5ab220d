"""Before step 1 of a run with `fp8_matmul`: probes the kernel, and measures what fp8 does to each model's output."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tt_ext.attention.tiles import dtype_name
from tt_ext.data.batch import Batch
from tt_ext.data.corpus import PackedDataset
from tt_ext.data.loader import DistributedBatchSampler
from tt_ext.data.samples import Document, document
from tt_ext.errors import first_line
from tt_ext.models import fp8
from tt_ext.models.interface import CausalLM, forward
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import logger
from tt_ext.training.run import Run

_MICROBATCHES = 2  # on each rank
_CHUNK_SIZE = 256  # tokens whose logits exist at once
_KERNEL_TOLERANCE = 0.02  # of the largest value. The kernel rounds its sums, and returns bf16.
_HIGH_KL = 0.1


def start_fp8(run: Run) -> Run:
    """Returns the run with its `fp8_report`, and with fp8 switched off if it cannot be used. It is a collective."""
    if not run.mode.fp8_matmul:
        return run
    world, models = run.world, {}
    if not any(one.backend.model for one in run.teachers.values()):
        logger.warning("fp8_matmul does not apply to the teacher, since none runs in this process.")
    for role, model in run.models.items():
        if not model.config.fp8_matmul:
            continue
        if not fp8.fp8_weight_count(model.blocks()):
            logger.warning(
                f"fp8_matmul does not apply to the {role}: it has no frozen, plain linear layer whose sizes are "
                "multiples of 16."
            )
        else:
            models[role] = model
    if not models:
        return _without_fp8(run, "no layer can use it")
    if world.device.type != "cuda":
        logger.warning(
            "fp8_matmul is emulated on the CPU: it rounds as a GPU would, and is slower than without."
        )
    elif not run.mode.compile:
        logger.warning("fp8_matmul without compile=True is likely to be slower than bf16.")
    if failure := next(filter(None, world.gather(kernel_failure(world.device))), None):
        return _without_fp8(run, f"its kernel failed the probe ({failure})")

    report: dict[str, Any] = {"used": True, "emulated": world.device.type != "cuda"}
    for role, model in models.items():
        microbatches = [[_scored(doc, model) for doc in documents] for documents in _sample(run, model)]
        found = report[role] = measure(run, model, microbatches)
        if not math.isfinite(found["kl"]):
            return _without_fp8(run, f"the {role}'s output is not finite on the first batches")
        logger.info(
            f"fp8 for {found['share_of_weights']:.0%} of the {role}'s weights: KL from {dtype_name(run.compute_dtype)} "
            f"{found['kl']:.2g}, top-1 agreement {found['top1_agreement']:.1%}, over {found['tokens']:,} tokens."
        )
        if found["kl"] > _HIGH_KL:
            logger.warning(
                f"fp8 changes the {role}'s output a lot (KL over {_HIGH_KL}). Consider fp8_matmul=null."
            )
    return replace(run, fp8_report=report)


def kernel_failure(device: torch.device) -> str | None:
    """Compares the GPU's kernel with the emulation. Returns why it cannot be used, or None if it can."""
    if device.type != "cuda":
        return None
    generator = torch.Generator().manual_seed(0)
    # The rows differ in size, so that a scale that is applied to the wrong row shows.
    x, weight = (
        torch.randn(rows, 272, generator=generator) * torch.linspace(0.5, 4, rows)[:, None]
        for rows in (77, 144)
    )
    operands = *fp8.quantize_rows(x.to(device)), *fp8.quantize_rows(weight.to(device))
    expected = fp8.emulated_matmul(*operands)
    try:
        difference = float((fp8.scaled_matmul(*operands) - expected).abs().max() / expected.abs().max())
    except (RuntimeError, ValueError) as error:
        return first_line(error)
    return None if difference <= _KERNEL_TOLERANCE else f"off by {difference:.2g} of the largest value"


def measure(run: Run, model: CausalLM, microbatches: list[list[Document]]) -> dict[str, float]:
    """KL(plain || fp8) for each supervised token, over all ranks. The fp8 side runs as it will in training."""
    world, plain_mode = run.world, ExecutionMode(fast_attention=False, precision=run.mode.precision)
    totals = torch.zeros(3, dtype=torch.float64, device=world.device)
    with model.evaluating(), world.watchdog.phase("measuring fp8"):
        for documents in microbatches:
            world.watchdog.progress("measuring fp8")
            batch = Batch.of(documents, world.device)
            outputs = [forward(model, batch, mode) for mode in (plain_mode, run.mode)]
            for start in range(0, len(batch.targets), _CHUNK_SIZE):
                chunk = slice(start, start + _CHUNK_SIZE)
                plain, rounded = (output.logits(chunk).float().log_softmax(-1) for output in outputs)
                totals[0] += (plain.exp() * (plain - rounded)).sum()
                totals[1] += (plain.argmax(-1) == rounded.argmax(-1)).sum()
            totals[2] += len(batch.targets)
    kl, agreed, tokens = world.sum(totals).tolist()
    return {
        "kl": kl / max(tokens, 1),
        "top1_agreement": agreed / max(tokens, 1),
        "tokens": int(tokens),
        "share_of_weights": fp8.fp8_weight_count(model.blocks()) / model.spec.num_params,
    }


def _sample(run: Run, model: CausalLM) -> list[list[Document]]:
    """This rank's micro-batches, of packs from all over the training data that this model reads."""
    dataset, world, batch_size = run.data.train, run.world, run.config.batch_size
    if model is not run.student and len(run.teachers) > 1:
        name = next(name for name, one in run.teachers.items() if one.backend.model is model)
        dataset = PackedDataset(dataset.corpus.of_teacher(name), dataset.capacity, shuffle=False)
    count = min(len(dataset), _MICROBATCHES * batch_size * world.size)
    numbers = [number * len(dataset) // count for number in range(count)]
    return list(DistributedBatchSampler(batch_size, world.rank, world.size).microbatches(dataset, numbers))


def _scored(doc: Document, model: CausalLM) -> Document:
    """A prompt has no supervised token, so all of its tokens are scored."""
    view = doc.for_teacher if model.config.role == "teacher" else doc
    return view if view.supervised.any() else document(view.tokens, np.ones_like(view.supervised))


def _without_fp8(run: Run, reason: str) -> Run:
    logger.warning(f"fp8_matmul is off for this run, since {reason}.")
    return replace(
        run, mode=replace(run.mode, fp8_matmul=False), fp8_report={"used": False, "reason": reason}
    )
