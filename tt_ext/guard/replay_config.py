"""The config for a replay.

An incident is untrusted input: it must not choose code to import or paths to write, or read the environment.
"""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from tt_ext.config import components
from tt_ext.config.loading import config_from_values
from tt_ext.config.resumed import with_arguments
from tt_ext.config.schema import Config
from tt_ext.config.secrets import REMOVED
from tt_ext.errors import UserError

# The keys that affect a step's result. The data, the optimizer and the logger are never built.
_KEPT = (
    "model",
    "teacher_model",
    "checkpointer",
    "teacher_checkpointer",
    "loss",
    "kd_loss",
    "kd_ratio",
    "on_policy",
    "compile",
    "fp8_matmul",
    "qat",
    "enable_activation_checkpointing",
    "enable_activation_offloading",
    "guard",
    "teacher_cache",
    "teacher_alignment",
    "teachers",
)
_MODEL = (
    r"tt_ext\.((models|teacher)\.from_pretrained|attention\.device_aware)|torchtune\.models(\.[a-z]\w*){2}"
)
_CHECKPOINTER = r"torchtune\.training\.FullModel\w+Checkpointer|tt_ext\.teacher\.VocabCheckedCheckpointer"
_LOSS = r"torch\.nn\.CrossEntropyLoss|(torchtune\.modules\.loss|tt_ext\.losses)\.[A-Z]\w*Loss"
_SHORT_NAMES = {"student": "model", "teacher": "teacher_model"}
_TRUSTED = {"model": _MODEL, "checkpointer": _CHECKPOINTER, "loss": _LOSS}


def recorded_config(record: dict[str, Any], overrides: Sequence[str], trust: bool, scratch: Path) -> Config:
    recorded = with_arguments(record["config"], None)  # Only an old incident leaves any out.
    values = {key: recorded[key] for key in _KEPT if recorded.get(key) is not None}
    overridden = {
        override.partition("=")[0].lstrip("~").removesuffix("._component_") for override in overrides
    }
    for key, block in values.items():
        if key.endswith("checkpointer") and isinstance(block, dict):
            block["output_dir"] = str(scratch / key)
    if not Path(values.get("teacher_cache") or scratch).expanduser().exists():
        del values["teacher_cache"]
    for name, block in values.get("teachers", {}).items():
        is_moved = {f"teachers.{name}", f"teachers.{name}.source"} & overridden
        has_cache = Path(block.get("cache") or scratch).expanduser().exists()
        for key in (
            "url",
            "server",
            "prompt",
            *(("revision", "base_revision") if is_moved else ()),
            *(() if has_cache else ("cache",)),
        ):
            block.pop(key, None)
    for name, key in _SHORT_NAMES.items():
        if {name, f"{key}.source"} & overridden and isinstance(values.get(key), dict):
            overridden.add(f"{key}.source")
            for pinned in ("revision", "base_revision"):  # They were revisions of the other source.
                values[key].pop(pinned, None)
    _check_stored(values, lambda path: any(f"{path}.".startswith(f"{key}.") for key in overridden))
    for key, block in values.items():
        if key.rpartition("_")[2] in _TRUSTED and not trust and isinstance(block, dict):
            _check_trusted(key, block, key in overridden)
        elif key.rpartition("_")[2] in _TRUSTED and isinstance(block, str):
            values[key] = {}  # The whole block came from the environment, and an override supplies it.
    if torch.cuda.is_available() and record["versions"]["gpu"]:
        # inductor writes option values into kernel source, so only numbers and booleans are accepted.
        options = recorded["attention"]["kernel_options"]
        plain = options and {name: value for name, value in options.items() if isinstance(value, int)}
        values["attention"] = {"backend": recorded["attention"]["backend"], "kernel_options": plain}
    values |= {"dtype": record["dtype"], "output_dir": str(scratch)}
    values |= {"tokenizer": {"source": "unused"}, "dataset": {"source": "unused"}}
    # So that student= and teacher= point a replay at this machine's copies.
    links = {}
    for name, key in _SHORT_NAMES.items():
        if "source" in values.get(key, ()):
            values[name] = values[key]["source"]
            links[f"{key}.source"] = name
    config = config_from_values(values, [*(f"{key}=${{{name}}}" for key, name in links.items()), *overrides])
    # An override of a whole block is merged into it, and may have left such a value in place.
    remaining = dict(_not_stored({key: getattr(config, key) for key in _KEPT}))
    _check_stored(values, lambda path: path not in remaining)
    return config


def _check_stored(values: dict[str, Any], is_supplied: Callable[[str], bool]) -> None:
    missing = {path: value for path, value in _not_stored(values) if not is_supplied(path)}
    if missing:
        short = {f"{key}.source": name for name, key in _SHORT_NAMES.items()}
        raise UserError(
            "The incident does not hold these settings, which came from the environment or might have been secret: "
            f"{', '.join(f'{path} ({value})' for path, value in missing.items())}.\n"
            f"Add them to the command: {' '.join(shlex.quote(f'{short.get(p, p)}=VALUE') for p in missing)}"
        )


def _not_stored(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _not_stored(value, f"{prefix}{key}.")
        elif REMOVED in str(value) or "${" in str(value):
            yield f"{prefix}{key}", value


def _check_trusted(key: str, block: dict[str, Any], is_replaced: bool) -> None:
    pattern = _TRUSTED[key.rpartition("_")[2]]
    for name in ("builder",) if is_replaced else ("_component_", "builder"):
        if name not in block:
            continue
        path = str(block[name])
        # Check the defining module too: a trusted package also exposes every name that it imports.
        is_known = re.fullmatch(pattern, path) and getattr(
            components.resolve(key, {"_component_": path}), "__module__", ""
        ).startswith(("tt_ext.", "torchtune.", "torch.nn."))
        if not is_known:
            raise UserError(
                f"The incident's {key} is {path!r}, which is code from outside torchtune and tt_ext. "
                "If you trust whoever made the incident, add --trust-components."
            )
