"""The planner as a subprocess of a running recipe, with JSON on stdin and stdout.

It needs a process of its own, because it makes a fake process group and the recipe has a real one.
"""

import json
import sys

from tt_ext.commands.plan.hardware import Hardware
from tt_ext.commands.plan.plan import make_plan
from tt_ext.config.loading import config_from_values
from tt_ext.distributed.exits import plain_errors
from tt_ext.utils.device import GpuInfo

if __name__ == "__main__":
    with plain_errors():
        request = json.load(sys.stdin)
        gpu = request["gpu"] and GpuInfo(
            **request["gpu"] | {"capability": tuple(request["gpu"]["capability"])}
        )
        hardware = Hardware(gpu, request["ranks"])
        plan = make_plan(config_from_values(request["config"]), hardware, False, request["overflowed"])
        print(json.dumps({"fits": plan.fits, "verdict": plan.verdict, "hint": plan.hint}))
