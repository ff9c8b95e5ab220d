"""All that is changed in tt_ext on the null GPU. Each function gets its module as soon as that is imported."""

import atexit
import json
import math
import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` is called with the original, and then the caller's arguments."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **keywords: wrapper(original, *arguments, **keywords))


def _answer_probe_from_config(module: Any) -> None:
    """It finds a head's scale and soft cap, and whether a model can pack, from values that are meaningless here."""

    def measure(original: Callable[..., None], probe: Any) -> None:
        original(probe)
        config = probe.root.module.config.get_text_config()
        probe.root.logit_scale = 1.0
        probe.root.soft_cap = getattr(config, "final_logit_softcapping", None)

    _wrap(module.Probe, "_measure_head", measure)
    _wrap(
        module.Probe,
        "_documents_are_isolated",
        lambda original, probe: original(probe) and probe.spec.can_pack,
    )


def _tie_attention_timings(module: Any) -> None:
    """The host's speed would choose the back end. In a tie, the first candidate that works is chosen."""

    def seconds(original: Callable[..., float], *arguments: Any, **keywords: Any) -> float:
        original(*arguments, **keywords)
        return 1.0

    _wrap(module, "seconds_per_pass", seconds)


def _mark_models(module: Any) -> None:
    """Changes each model's digest, so that a real run refuses a teacher cache or checkpoint from the null GPU."""
    _wrap(module, "_combined", lambda original, digests: original({**digests, "null GPU": ""}))
    # The stamp must differ too, or a real run would skip hashing the files and trust the stored digest.
    _wrap(module, "stamp_of", lambda original, paths: f"{original(paths)}-null")

    def of_small_tensors(original: Callable[..., Any], shapes: dict[str, Any], *rest: Any) -> Any:
        """Reading the gigabytes of zeros that inputs.py writes would take much of a short run."""
        return original({name: shape for name, shape in shapes.items() if math.prod(shape) <= 2**20}, *rest)

    _wrap(module, "_tensor_digests", of_small_tensors)


def _pass_pruning_probe(module: Any) -> None:
    """It compares a difference of logits with their size, and both are read as the same number."""
    module._TOLERANCE = 1


def _replace_solvers(_module: Any) -> None:
    """The driver has no cuSOLVER. These take the memory of a solver's result, and of its copy of the matrix."""
    import torch

    def result(like: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        _factors = matrix.clone() if matrix is not like else None
        return like.mT.contiguous().mT.clone()  # by columns, as LAPACK has them

    def replace(owner: Any, name: str, stand_in: Callable[..., Any]) -> None:
        _wrap(
            owner, name, lambda original, *x, **named: (stand_in if x[0].is_cuda else original)(*x, **named)
        )

    replace(torch.linalg, "cholesky_ex", lambda a: SimpleNamespace(L=result(a, a)))
    replace(torch.linalg, "inv_ex", lambda a: SimpleNamespace(inverse=result(a, a.detach())))
    replace(torch.linalg, "solve_ex", lambda a, b: SimpleNamespace(result=result(b, a)))
    replace(torch, "cholesky_solve", result)
    replace(torch, "cholesky_inverse", lambda factor: result(factor, factor.detach()))


def _record_pruning(module: Any) -> None:
    """Writes the counters at its end into NULL_GPU_RECORDS."""
    if (folder := os.environ.get("NULL_GPU_RECORDS")) is None:
        return
    from tools.null_gpu import counters

    def prune(original: Callable[..., Any], *arguments: Any) -> Any:
        outcome = original(*arguments)
        (Path(folder) / "pruning.json").write_text(json.dumps(counters.totals()))
        return outcome

    _wrap(module, "_prune", prune)


def _record_steps(module: Any) -> None:
    """Each rank writes its counters, before and after each step and at its exit, into NULL_GPU_RECORDS."""
    if (folder := os.environ.get("NULL_GPU_RECORDS")) is None:
        return
    from tools.null_gpu import counters

    steps: list[dict[str, Any]] = []

    def write() -> None:
        record = {"steps": steps, "end": counters.totals(), "graph_breaks": counters.graph_break_reasons()}
        record["recompiles"] = counters.recompile_reasons()
        (Path(folder) / f"rank_{os.environ.get('RANK', 0)}.json").write_text(json.dumps(record))

    def train_step(original: Callable[..., Any], *arguments: Any) -> Any:
        if not steps:
            atexit.register(write)
        before = counters.totals()
        outcome = original(*arguments)
        steps.append({"before": before, "after": counters.totals()})
        return outcome

    _wrap(module.Trainer, "_train_step", train_step)


def _simulate_other_ranks(module: Any) -> None:
    """With NULL_GPU_RANKS=N, a launcher's only rank is rank 0 of N. Collectives treat the others as copies of it."""
    if (size := os.environ.get("NULL_GPU_RANKS")) is None or "RANK" not in os.environ:
        return
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import default_planner
    from torch.testing._internal.distributed.fake_pg import FakeStore

    os.environ.update(WORLD_SIZE=size, LOCAL_WORLD_SIZE=str(min(8, int(size))))
    dist.init_process_group("fake", rank=0, world_size=int(size), store=FakeStore())
    _wrap(dist, "new_group", lambda original, *given, **named: original(*given, **named | {"backend": None}))
    # A checkpoint gets only this rank's shards, so skip DCP's check that the shards cover each tensor.
    _wrap(dcp, "save", lambda original, *given, **named: original(*given, **named | {"no_dist": True}))
    _wrap(
        default_planner,
        "_validate_global_plan",
        lambda original, plan, found: original(plan, type(found)({})),
    )


def _evaluate_alone(module: Any) -> None:
    """With NULL_GPU_RANKS. The simulated ranks would never answer their share of the prompts."""
    from tt_ext.runtime.world import World, pick_device

    if "NULL_GPU_RANKS" in os.environ:
        module.join_world = lambda device, _minutes: nullcontext(World(pick_device(device)))


def _save_only_weights(module: Any) -> None:
    """With NULL_GPU_WEIGHTS_ONLY. The optimizer's state of a large student would fill a small host, and no GPU."""

    def weights(original: Callable[..., Any], *arguments: Any) -> Any:
        tensors, slots = original(*arguments)
        return {name: x for name, x in tensors.items() if name.startswith("model.")}, slots

    if "NULL_GPU_WEIGHTS_ONLY" in os.environ:
        _wrap(module, "tensors_to_store", weights)


def _ask_for_less_disk(module: Any) -> None:
    """With NULL_GPU_WEIGHTS_ONLY, a checkpoint has one copy of the weights."""
    if "NULL_GPU_WEIGHTS_ONLY" in os.environ:
        module._COPIES = 1


PATCHES: dict[str, Callable[[Any], None]] = {
    "tt_ext.models.hf.probe": _answer_probe_from_config,
    "tt_ext.attention.selection": _tie_attention_timings,
    "tt_ext.models.digests": _mark_models,
    "tt_ext.compression.pruning.probe": _pass_pruning_probe,
    "tt_ext.compression.pruning.least_squares": _replace_solvers,
    "tt_ext.training.prune": _record_pruning,
    "tt_ext.training.trainer": _record_steps,
    "tt_ext.checkpoint.writer": _save_only_weights,
    "tt_ext.training.preflight.disk": _ask_for_less_disk,
    "tt_ext.answers.evaluate": _evaluate_alone,
    "tt_ext.runtime.world": _simulate_other_ranks,
}
