"""Prints the results of `tt-ext check`."""

import textwrap
from collections.abc import Callable
from functools import partial

from tt_ext.planner.plan import check_fits
from tt_ext.runtime.files import to_json
from tt_ext.runtime.logging import logger
from tt_ext.stages.check import MemoryChecks, check_stages
from tt_ext.stages.configs import Stages, asks_for_stages
from tt_ext.stages.plan import check_pruning_fits
from tt_ext.training.preflight.check import CheckResult, Checks, check_run, check_versions


def check(config: str, overrides: list[str], ranks: int | None, recipe: str | None, as_json: bool) -> None:
    results: list[CheckResult] = []

    def report(result: CheckResult) -> None:
        if not as_json:
            if results and result.stage != results[-1].stage:
                logger.info(f"\nStage {result.stage}:" if result.stage else "\nAll stages:")
            logger.info(
                f"{result.status:8}{result.name:12}{textwrap.indent(result.detail, ' ' * 20).lstrip()}"
            )
        results.append(result)

    if asks_for_stages(config, overrides, recipe):
        _check_stages(config, overrides, ranks, report)
    else:
        check_run(config, overrides, partial(check_fits, ranks=ranks), report)
    go = all(result.status != "failed" for result in results)
    if as_json:
        checks = [
            {"name": x.name, "status": x.status, "detail": x.detail} | ({"stage": x.stage} if x.stage else {})
            for x in results
        ]
        print(to_json({"go": go, "checks": checks}, indent=2))
    else:
        logger.info("The run can start." if go else "The run cannot start: see the failed checks above.")
    if not go:
        raise SystemExit(1)


def _check_stages(
    config: str, overrides: list[str], ranks: int | None, report: Callable[[CheckResult], None]
) -> None:
    def load() -> Stages:
        stages = Stages.load(config, overrides)
        logger.info("\n".join([f"`tune run tt_ext/compress` runs {', '.join(stages.names)}.", *stages.notes]))
        return stages

    checks = Checks(report)
    checks("versions", check_versions)
    if stages := checks("config", load):
        check_stages(
            stages, report, MemoryChecks(partial(check_fits, ranks=ranks), check_pruning_fits), ranks=ranks
        )
