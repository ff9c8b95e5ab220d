"""The planner as a subprocess of a running recipe, with JSON on stdin and stdout.

It needs a process of its own, because it makes a fake process group and the recipe has a real one.
"""

import json
import sys
from typing import Any

from tt_ext.config.loading import config_from_values
from tt_ext.errors import UserError
from tt_ext.planner.hardware import Hardware
from tt_ext.planner.plan import make_plan
from tt_ext.planner.simulation import choose_layout
from tt_ext.runtime.device import GpuInfo

# The GPUs wait, and a recurrent model can take hours to simulate. Unlike seconds, this is the same on every host.
_MAX_OPERATORS = 1_000_000


def answer(request: dict[str, Any]) -> dict[str, Any]:
    gpu = request["gpu"] and GpuInfo(**request["gpu"] | {"capability": tuple(request["gpu"]["capability"])})
    hardware = Hardware(gpu, request["ranks"], request["ranks_per_node"])
    try:
        config = config_from_values(request["config"])
        if request["overflowed"]:
            return {"hint": make_plan(config, hardware, look_for_spare=False, overflowed=True).hint}
        if request.get("checks_fit"):
            plan = make_plan(config, hardware, look_for_spare=False)
            return {
                "fits": plan.fits,
                "peak": plan.footprint.peak,
                "verdict": plan.verdict,
                "hint": plan.hint,
            }
        layout, _ = choose_layout(config, hardware, max_operators=_MAX_OPERATORS)
    except UserError as error:
        return {"error": str(error)}
    return {"frozen_weights": layout.frozen_weights, "shard_size": layout.fsdp_shard_size}


if __name__ == "__main__":
    print(json.dumps(answer(json.load(sys.stdin))))
