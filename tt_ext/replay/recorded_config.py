"""The config for a replay. An incident may be a stranger's, so it chooses no code and no place to write."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tt_ext.config import components
from tt_ext.config.loading import config_from_values
from tt_ext.config.schema import Config
from tt_ext.errors import UserError

# All that decides a step's arithmetic. The data, the optimizer and the logger are never built.
_KEPT = (
    "model",
    "teacher_model",
    "checkpointer",
    "teacher_checkpointer",
    "loss",
    "kd_loss",
    "kd_ratio",
    "compile",
    "enable_activation_checkpointing",
    "enable_activation_offloading",
    "guard",
    "teacher_cache",
)
_MODEL = (
    r"tt_ext\.((models|teacher)\.from_pretrained|attention\.device_aware)|torchtune\.models(\.[a-z]\w*){2}"
)
_CHECKPOINTER = r"torchtune\.training\.FullModel\w+Checkpointer|tt_ext\.teacher\.VocabCheckedCheckpointer"
_LOSS = r"torch\.nn\.CrossEntropyLoss|(torchtune\.modules\.loss|tt_ext\.losses)\.[A-Z]\w*Loss"
_TRUSTED = {"model": _MODEL, "checkpointer": _CHECKPOINTER, "loss": _LOSS}


def recorded_config(record: dict[str, Any], overrides: Sequence[str], trust: bool, scratch: Path) -> Config:
    recorded = record["config"]
    values = {key: recorded[key] for key in _KEPT if recorded.get(key) is not None}
    overridden = {
        override.partition("=")[0].lstrip("~").removesuffix("._component_") for override in overrides
    }
    for key, block in values.items():
        if key.rpartition("_")[2] in _TRUSTED and not trust:
            _check_trusted(key, block, key in overridden)
        if key.endswith("checkpointer"):
            block["output_dir"] = str(scratch / key)
    if not Path(values.get("teacher_cache") or scratch).expanduser().exists():
        del values["teacher_cache"]
    if torch.cuda.is_available() and record["versions"]["gpu"]:
        # inductor writes option values into kernel source, so only numbers and switches are taken.
        options = recorded["attention"]["kernel_options"]
        plain = options and {name: value for name, value in options.items() if isinstance(value, int)}
        values["attention"] = {"backend": recorded["attention"]["backend"], "kernel_options": plain}
    values |= {"dtype": record["dtype"], "output_dir": str(scratch)}
    values |= {"tokenizer": {"source": "unused"}, "dataset": {"source": "unused"}}
    # So that student= and teacher= point a replay at this machine's copies.
    links = {}
    for name, key in (("student", "model"), ("teacher", "teacher_model")):
        if "source" in values[key]:
            values[name] = values[key]["source"]
            links[f"{key}.source"] = name
    return config_from_values(values, [*(f"{key}=${{{name}}}" for key, name in links.items()), *overrides])


def _check_trusted(key: str, block: dict[str, Any], is_replaced: bool) -> None:
    pattern = _TRUSTED[key.rpartition("_")[2]]
    for name in ("builder",) if is_replaced else ("_component_", "builder"):
        if name not in block:
            continue
        path = str(block[name])
        # By where it is defined too, since a package also holds what it imports.
        is_known = re.fullmatch(pattern, path) and getattr(
            components.resolve(key, {"_component_": path}), "__module__", ""
        ).startswith(("tt_ext.", "torchtune.", "torch.nn."))
        if not is_known:
            raise UserError(
                f"The incident's {key} is {path!r}, which is code from outside torchtune and tt_ext. "
                "If you trust whoever made the incident, add --trust-components."
            )
