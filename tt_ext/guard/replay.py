"""`tt-ext replay`: runs a bad step again, changing one thing at a time to find the cause, and writes a bug report.

That report is Markdown, to be posted. It holds no training text, and what comes from the incident is in code blocks.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

from tt_ext.config.secrets import safe_settings, without_credentials, without_prompts
from tt_ext.data.loader import Microbatches
from tt_ext.data.samples import Document
from tt_ext.guard.diagnosis import Diagnosis, Trial, differences, with_component
from tt_ext.guard.health import Fault
from tt_ext.guard.policy import Guard, Step
from tt_ext.runtime.console import table
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.files import to_json

_PLAINEST = ExecutionMode(compile=False, fast_attention=False, fused_loss=False, precision="fp32")
_CHANGES = {
    "fast_attention": "plain attention",
    "compile": "not compiled",
    "fused_loss": "reference loss",
    "precision": "in fp32",
    "fp8_matmul": "without fp8",
}


def investigate(
    step: Step,
    by_rank: dict[int, Microbatches],
    step_on: Callable[[int, Document], Step],
    guard: Guard,
    mode: ExecutionMode,
    recorded: Fault,
    is_half: bool,
) -> Diagnosis:
    """`by_rank` has the step's documents, and `step_on` gives the same step with only one of them."""
    trials: list[Trial] = []

    def is_healthy(name: str, mode: ExecutionMode, step: Step = step) -> bool:
        trials.append(guard.trial(name, step, mode))
        return trials[-1].fault is None

    is_gone = is_healthy("as it ran", mode)
    first = trials[0]
    diagnosis = Diagnosis(first.fault or recorded, first.metrics, mode, step.symptoms(), {}, trials)
    if is_gone:
        # A rising loss cannot be reproduced in one step: the run found it by comparing checkpoints.
        diagnosis.weights_diverged = recorded == "rising loss"
        diagnosis.one_off = not diagnosis.weights_diverged
        return diagnosis
    plainest = _PLAINEST if is_half else dataclasses.replace(_PLAINEST, precision=mode.precision)
    suspects = differences(mode, plainest)
    diagnosis.components = [s for s in suspects if is_healthy(_CHANGES[s], with_component(mode, s, plainest))]
    if len(suspects) > 1 and is_healthy("all of those", plainest) and not diagnosis.components:
        diagnosis.components = suspects
    alone = [
        (rank, doc.origin, is_healthy(f"only {doc.origin}", mode, step_on(rank, doc)))
        for rank, doc in _documents(by_rank)
    ]
    if diagnosis.fault.startswith("non-finite"):
        diagnosis.first_bad_module = step.locate(mode)
    bad = [origin for _, origin, healthy in alone if not healthy]
    bad_ranks = {rank for rank, _, healthy in alone if not healthy}
    # If all of a rank's documents fail alone, the cause is probably not in any one document.
    has_healthy_neighbour = any(healthy and rank in bad_ranks for rank, _, healthy in alone)
    if has_healthy_neighbour or len(bad) == 1 < len(alone):
        diagnosis.documents = bad
    return diagnosis


def _documents(by_rank: dict[int, Microbatches]) -> Iterator[tuple[int, Document]]:
    for rank, microbatches in by_rank.items():
        yield from ((rank, doc) for batch in microbatches for doc in batch if doc.supervised.any())


def trials_table(diagnosis: Diagnosis) -> str:
    rows = [
        (
            without_credentials(trial.name),
            f"{trial.metrics.loss:.5g}",
            f"{trial.metrics.grad_norm:.5g}",
            trial.fault or "healthy",
        )
        for trial in diagnosis.trials
    ]
    return table(("trial", "loss", "gradient norm", "result"), rows)


def describe_module(diagnosis: Diagnosis) -> str:
    found = diagnosis.first_bad_module
    return f"the {found.model}'s {found.module}, {found.direction}" if found else "none"


def markdown(record: dict[str, Any], diagnosis: Diagnosis, here: dict[str, Any]) -> str:
    recent = [(f"{m['loss']}", f"{m['grad_norm']}") for m in record["history"]["recent"][-10:]]
    blamed = [entry for entry in record["documents"] if entry["origin"] in diagnosis.documents][:3]
    names = [name for name in here if here[name] or record["versions"].get(name)]
    config = without_prompts(safe_settings(record["config"]))
    sections = {
        "Verdict": f"{without_credentials(diagnosis.verdict)}\nFirst bad module: {describe_module(diagnosis)}",
        "What the run saw": f"Step {record['step']}, on {record['ranks']} rank(s): "
        + without_credentials(record["verdict"]),
        "Replay": trials_table(diagnosis),
        "Documents at fault": "\n".join(without_credentials(entry["origin"]) for entry in blamed),
        "The healthy steps before it": table(("loss", "gradient norm"), recent) if recent else "",
        "Attention": "\n".join(f"{role}: {name}" for role, name in record["attention"].items()),
        "Versions": table(
            ("", "run", "replay"), [(n, str(record["versions"].get(n)), str(here[n])) for n in names]
        ),
        "Config, with secrets removed": to_json(config, indent=2),
    }
    body = "".join(f"## {title}\n\n{_fenced(text)}\n\n" for title, text in sections.items() if text)
    return (
        f"# A bad step in distillation with tt_ext: {diagnosis.cause.replace('_', ' ')}\n\n{body}"
        "To reproduce it, run `tt-ext replay` on the incident's folder. That folder holds training text and weights.\n"
    )


def _fenced(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"
