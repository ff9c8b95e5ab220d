"""Plans for a running recipe, which has a real process group where the planner needs a fake one. JSON in and out."""

import json
import sys

from tt_ext.config.loading import config_from_values
from tt_ext.planning.hardware import Hardware
from tt_ext.planning.plan import make_plan
from tt_ext.runtime.exits import plain_errors
from tt_ext.runtime.machine import Card

if __name__ == "__main__":
    with plain_errors():
        request = json.load(sys.stdin)
        card = request["card"] and Card(
            **request["card"] | {"capability": tuple(request["card"]["capability"])}
        )
        hardware = Hardware(card, request["ranks"])
        plan = make_plan(config_from_values(request["config"]), hardware, False, request["overflowed"])
        print(json.dumps({"fits": plan.fits, "verdict": plan.verdict, "way_out": plan.way_out}))
