"""The planner as a subprocess of a running recipe, with JSON on stdin and stdout.

It needs a process of its own, because it makes a fake process group and the recipe has a real one.
"""

import json
import sys
from typing import Any

from tt_ext.commands.plan.hardware import Hardware
from tt_ext.commands.plan.plan import make_plan
from tt_ext.config.loading import config_from_values
from tt_ext.errors import UserError
from tt_ext.utils.device import GpuInfo


def answer(request: dict[str, Any]) -> dict[str, Any]:
    gpu = request["gpu"] and GpuInfo(**request["gpu"] | {"capability": tuple(request["gpu"]["capability"])})
    hardware = Hardware(gpu, request["ranks"], request["ranks_per_node"])
    try:
        plan = make_plan(config_from_values(request["config"]), hardware, False, request["overflowed"])
    except UserError as error:
        return {"error": str(error)}
    return plan.as_json() | {"verdict": plan.verdict, "hint": plan.hint}


if __name__ == "__main__":
    print(json.dumps(answer(json.load(sys.stdin))))
