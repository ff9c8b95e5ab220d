"""Prints the results of `tt-ext plan`."""

from typing import Any

from tt_ext.config.loading import load_config
from tt_ext.planner.plan import PlanOptions, plan_run
from tt_ext.runtime.files import to_json
from tt_ext.stages.configs import Stages, asks_for_stages
from tt_ext.stages.plan import plan_stages


def plan(config: str, overrides: list[str], recipe: str | None, as_json: bool, **flags: Any) -> None:
    found: Any
    if asks_for_stages(config, overrides, recipe):
        found = plan_stages(Stages.load(config, overrides), PlanOptions(**flags))
    else:
        found = plan_run(load_config(config, overrides), PlanOptions(**flags))
    print(to_json(found.as_json(), indent=2) if as_json else found)
