"""A replay as Markdown, to be posted. It holds no training text, and what comes from the incident is in code blocks."""

import re
from typing import Any

from tt_ext.config.secrets import REMOVED, safe_settings, without_credentials
from tt_ext.guard.diagnosis import Diagnosis
from tt_ext.runtime.console import table
from tt_ext.runtime.files import to_json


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
    config = safe_settings(record["config"])
    if config.get("teacher_prompt"):
        config["teacher_prompt"] = REMOVED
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
