"""`tt-ext check`: everything that can be known before a weight loads. One failure does not hide the next."""

import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

from tt_ext.config.loading import load_config
from tt_ext.config.schema import Config
from tt_ext.errors import UserError
from tt_ext.planner.hardware import hardware_for
from tt_ext.planner.plan import make_plan
from tt_ext.runtime.device import choose_dtypes, gpu_info, versions
from tt_ext.runtime.files import to_json
from tt_ext.runtime.logging import logger
from tt_ext.runtime.versions import version_problems
from tt_ext.runtime.world import World, pick_device
from tt_ext.teacher.alignment.aligned_teacher import AlignedTeacher
from tt_ext.training.preflight.alignment import report_probability
from tt_ext.training.preflight.findings import Finding, run_check
from tt_ext.training.preflight.purposes import CHECKING
from tt_ext.training.setup import build_run

_CPU = torch.device("cpu")
_LIBRARIES = ("torch", "torchtune", "torchao", "triton", "transformers")


def check(config: str, overrides: list[str], ranks: int | None, as_json: bool) -> None:
    findings: list[Finding] = []

    def report(finding: Finding) -> None:
        findings.append(finding)
        if not as_json:
            logger.info(
                f"{finding.status:8}{finding.name:12}{textwrap.indent(finding.detail, ' ' * 20).lstrip()}"
            )

    _run_checks(config, overrides, ranks, report)
    go = all(finding.status != "failed" for finding in findings)
    if as_json:
        checks = [{"name": found.name, "status": found.status, "detail": found.detail} for found in findings]
        print(to_json({"go": go, "checks": checks}, indent=2))
    else:
        logger.info("The run can start." if go else "The run cannot start: see the failed checks above.")
    if not go:
        raise SystemExit(1)


def _run_checks(
    name: str, overrides: Sequence[str], ranks: int | None, report: Callable[[Finding], None]
) -> None:
    config: Config | None = None
    device = _CPU  # If the config's device is not here, the other checks still run, on the CPU.

    def check_config() -> None:
        nonlocal config
        config = load_config(name, overrides)
        logger.info("Every key is known, and of the right type.")

    def check_device() -> None:
        nonlocal device
        assert config is not None
        device = pick_device(config.device)
        gpu = gpu_info(device)
        logger.info(f"{gpu.name if gpu else 'CPU'}, computing in {choose_dtypes(config.dtype, gpu)[1]}.")

    report(run_check("versions", _check_versions))
    report(run_check("config", check_config))
    if config is None:
        for later in ("device", *CHECKING.checks, "memory"):
            if later != "server":  # Only a config with a teacher_url has that check.
                report(Finding(later, skipped_for="config"))
        return
    report(device_finding := run_check("device", check_device))

    def report_preflight(finding: Finding) -> None:
        is_on_wrong_device = finding.name == "attention" and device_finding.error is not None
        report(Finding(finding.name, skipped_for="device") if is_on_wrong_device else finding)

    with suppress(UserError):  # The error only repeats the failures, which are reported already.
        run = build_run(config, World(device), CHECKING, report=report_preflight)
        if isinstance(teacher := run.teacher, AlignedTeacher):
            options, corpus = run.load_options("teacher"), run.data.train.corpus
            report(run_check("alignment", lambda: report_probability(teacher, corpus, options, run.mode)))
    report(run_check("memory", lambda: _check_memory(config, ranks)))


def _check_versions() -> None:
    if problems := version_problems():
        raise UserError("\n".join(problems))
    installed = versions(_CPU)
    logger.info(", ".join(f"{name} {installed[name]}" for name in _LIBRARIES))


def _check_memory(config: Config, ranks: int | None) -> None:
    try:
        plan = make_plan(config, hardware_for(config, ranks=ranks), look_for_spare=False)
    except UserError as error:
        logger.warning(f"no estimate. {error}")
        return
    if not plan.fits:
        raise UserError(f"{plan.verdict}\n{plan.hint}")
    logger.info(plan.verdict)
