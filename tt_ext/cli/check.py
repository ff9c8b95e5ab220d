"""Prints the results of `tt-ext check`."""

import textwrap
from functools import partial

from tt_ext.planner.plan import check_fits
from tt_ext.runtime.files import to_json
from tt_ext.runtime.logging import logger
from tt_ext.training.preflight.check import CheckResult, check_run


def check(config: str, overrides: list[str], ranks: int | None, as_json: bool) -> None:
    results: list[CheckResult] = []

    def report(result: CheckResult) -> None:
        results.append(result)
        if not as_json:
            logger.info(
                f"{result.status:8}{result.name:12}{textwrap.indent(result.detail, ' ' * 20).lstrip()}"
            )

    check_run(config, overrides, partial(check_fits, ranks=ranks), report)
    go = all(result.status != "failed" for result in results)
    if as_json:
        checks = [{"name": found.name, "status": found.status, "detail": found.detail} for found in results]
        print(to_json({"go": go, "checks": checks}, indent=2))
    else:
        logger.info("The run can start." if go else "The run cannot start: see the failed checks above.")
    if not go:
        raise SystemExit(1)
