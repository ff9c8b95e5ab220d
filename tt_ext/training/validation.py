"""The objective on held-out data, with each row counted once."""

import math
from collections.abc import Callable

import torch

from tt_ext.data.batch import Batch, supervised_count
from tt_ext.data.corpus import Items
from tt_ext.data.stream import Dealer
from tt_ext.runtime.console import progress
from tt_ext.runtime.route import Route, safe_route
from tt_ext.training.step import Engine


def validate(
    engine: Engine, items: Items, dealer: Dealer, route: Route, should_stop: Callable[[], bool]
) -> dict[str, float] | None:
    """None if `should_stop`, which all ranks must answer alike, cut it short."""
    world, ratio = engine.world, engine.pair.config.kd_ratio
    totals = torch.zeros(3, dtype=torch.float64, device=world.device)
    with engine.pair.student.evaluating():
        for documents in progress("Validating", iterable=dealer.deal_all(items), leave=False, delay=2):
            if should_stop():
                return None
            totals[:2] += engine.terms(Batch.of(documents, world.device), route, (0.0, 0.0)).sums
            totals[2] += supervised_count(documents)
    class_sum, kd_sum, tokens = world.sum(totals).tolist()
    if not math.isfinite(class_sum + kd_sum) and route != safe_route(route):
        return validate(engine, items, dealer, safe_route(route), should_stop)
    return {
        "val_loss": ((1 - ratio) * class_sum + ratio * kd_sum) / tokens,
        "val_class_loss": class_sum / tokens,
        "val_kd_loss": kd_sum / tokens,
    }
