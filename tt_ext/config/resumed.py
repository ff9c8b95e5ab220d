"""A resumed run keeps its settings, whatever a default or a shipped config says today.

Only the user's overrides, and their edits of their own file, can make it differ from run.json.
"""

import copy
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from tt_ext.config import components
from tt_ext.config.schema import Config, Origin, as_default_teachers_key
from tt_ext.config.secrets import REMOVED, without_secrets
from tt_ext.config.validation import config_keys
from tt_ext.errors import UserError
from tt_ext.runtime import files

# These say where and how one launch runs, or serve other commands, so each launch has its own.
_PER_LAUNCH = re.compile(
    r"output_dir|resume_from_checkpoint|device|sized_for|hang_timeout_minutes|guard\.inject|profiler|metric_logger"
    r"|teacher_url|on_policy\.url|teacher_cache|save_adapter_weights_only|export_dtype|evaluate"
    r"|generate\.(?!max_new_tokens).+"  # That limit also decides the scores in validation.
    r"|(model|teacher_model|tokenizer)\.(base_)?revision"  # The checkpoint pins these.
)
# An override of these was chosen for one number of ranks, so it is not kept for another.
_FOR_THE_RANKS = {"batch_size", "gradient_accumulation_steps"}
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?([\w.-]+)\s*[,}]")
_ABSENT: Any = object()
# The first two releases did not record their components' defaults. These have changed since.
_UNRECORDED_DEFAULTS = {"tt_ext.models.from_pretrained": {"lora_alpha": None, "lora_attn_modules": None}}


def flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each value in nested blocks, and in lists of blocks, with its dotted key."""
    if block := _as_block(value):
        for name, inner in block.items():
            yield from flattened(inner, f"{key}.{name}".lstrip("."))
    elif key:
        yield key, value


def dotted_keys(value: Any, key: str = "") -> list[str]:
    return [name for name, _ in flattened(value, key)]


def line_checksums(written: dict[str, Any]) -> dict[str, str]:
    """By dotted key. Enough to notice an edit, and too short to give a secret away."""
    return {key: xxhash.xxh32_hexdigest(repr(x).encode())[:5] for key, x in flattened(written)}


def origin_record(config: Config) -> dict[str, Any]:
    """What run.json needs, beside the config, so that a resume can tell the user's changes from ours."""
    origin = config.origin_of_values()
    defaults = component_defaults(vars(config))
    overrides = sorted(origin.override_keys)
    return {"shipped": origin.shipped, "file": origin.file, "overrides": overrides, "defaults": defaults}


def component_defaults(values: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Today's default arguments of tt_ext's components in a config, by dotted path."""
    return {block["_component_"]: _plain_defaults(key, block) for key, block in _own_components(values)}


def with_arguments(stored: dict[str, Any], defaults: dict[str, dict[str, Any]] | None) -> dict[str, Any]:
    """A stored config with its components' default arguments of the time written out. It imports nothing."""
    result = copy.deepcopy(stored)
    for _, block in _own_components(result):
        then = (defaults or _UNRECORDED_DEFAULTS).get(block["_component_"], {})
        block |= {name: x for name, x in then.items() if name not in block}
    return result


def recorded_run(output_dir: Any) -> dict[str, Any] | None:
    """The run.json of a run that has a checkpoint or an export. `RunRecord` reports one that is damaged."""
    folder = Path(str(output_dir)).expanduser()
    with suppress(UserError, LookupError, TypeError):
        record = files.read_json(folder / "run.json")
        has_weights = any(any(folder.glob(pattern)) for pattern in ("checkpoints/step_*", "final", "adapter"))
        if isinstance(record["config"], dict) and has_weights:
            return record
    return None


def with_recorded_settings(
    values: dict[str, Any], written: dict[str, Any], origin: Origin, record: dict[str, Any]
) -> dict[str, Any]:
    """The values to run with.

    Args:
        values: today's config, resolved.
        written: the same with its interpolations.
        record: the run.json of the run that is resumed.
    """
    earlier, known = record.get("origin") or {}, config_keys(Config)
    recorded = {key: x for key, x in record["config"].items() if key in known}
    chosen = set(origin.override_keys)
    if origin.shipped is None:
        before = earlier.get("file", {})  # A line that was added, edited or deleted since is a choice.
        chosen |= {key for key in {*before, *origin.file} if before.get(key) != origin.file.get(key)}
    elif _is_another_config(origin, values, record):
        chosen |= {*dotted_keys(written), *dotted_keys(values)}  # Its defaults are part of it.
    # No shipped config had max_steps when format versions 1 and 2 were written.
    overridden = set(earlier.get("overrides", ["max_steps"]))
    if "max_steps" in overridden and _has_reached_max_steps(values["output_dir"], record):
        chosen.add("max_steps")  # It was a trial. To resume it without that limit is to train on.
    if int(os.environ.get("WORLD_SIZE", 1)) != record.get("ranks"):
        chosen |= _FOR_THE_RANKS & overridden
    merged = _Merge(written, chosen).value("", values, recorded)
    for key, block in _own_components(merged):
        if (then := earlier.get("defaults", _UNRECORDED_DEFAULTS).get(block["_component_"])) is not None:
            now = _plain_defaults(key, block)
            block |= {name: x for name, x in then.items() if name not in block and now.get(name, x) != x}
    return merged


def differences(kept: Config, today: Config) -> tuple[str, ...]:
    """`key=value` for each setting of `kept` that `today` does not have."""
    ours, other = (dict(flattened(without_secrets(config))) for config in (kept, today))
    return tuple(
        f"{key}={files.to_json(ours.get(key))[:200]}"
        for key in ours | other
        if ours.get(key) != other.get(key)
    )


def _has_reached_max_steps(output_dir: str, record: dict[str, Any]) -> bool:
    limit = record["config"].get("max_steps")
    return (Path(output_dir).expanduser() / "checkpoints" / f"step_{limit}").is_dir()


def _is_another_config(origin: Origin, values: dict[str, Any], record: dict[str, Any]) -> bool:
    if "origin" in record:
        return record["origin"]["shipped"] != origin.shipped
    # Format versions 1 and 2 do not name their config.
    return (record["config"].get("sized_for") or {}).get("gpu") != (values.get("sized_for") or {}).get("gpu")


@dataclass(frozen=True)
class _Merge:
    written: dict[str, Any]
    chosen: set[str]  # dotted keys

    def value(self, key: str, now: Any, then: Any) -> Any:
        if _PER_LAUNCH.fullmatch(as_default_teachers_key(key)) or self._is_chosen(key):
            return now
        has_choices = any(name.startswith(f"{key}.") for name in self.chosen)
        old, new = _as_block(then), _as_block(now)
        if old is None or (isinstance(then, list) and has_choices and len(old) != len(new or ())):
            return now if has_choices or not _can_restore(now, then) else then
        new = new or {}
        component = f"{key}._component_"
        if self._is_chosen(component) and new.get("_component_") != old.get("_component_"):
            return now  # The arguments of one component mean nothing to another.
        merged = {
            name: self.value(f"{key}.{name}".lstrip("."), new.get(name, _ABSENT), old.get(name, _ABSENT))
            for name in old | new
        }
        merged = {name: x for name, x in merged.items() if x is not _ABSENT}
        return list(merged.values()) if isinstance(then, list) else merged

    def _is_chosen(self, key: str) -> bool:
        """Did the user set it, or a key that it is interpolated from?"""
        if any(key == name or key.startswith(f"{name}.") for name in self.chosen):
            return True
        value: Any = self.written
        for name in key.split("."):
            value = (_as_block(value) or {}).get(name)
        return isinstance(value, str) and any(map(self._is_chosen, _REFERENCE.findall(value)))


def _can_restore(now: Any, then: Any) -> bool:
    text = str(then)
    if REMOVED in text or "${oc.env" in text:  # run.json holds no secrets.
        return False
    # The bundled data moves with the installation.
    bundled = re.search(r"/tt_ext/data/[^/]+$", text)
    return not (bundled and str(now).endswith(bundled[0]))


def _as_block(value: Any) -> dict[str, Any] | None:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        return {str(index): item for index, item in enumerate(value)}
    return value if isinstance(value, dict) else None


def _own_components(values: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for key, value in values.items():
        for block in value if isinstance(value, list) else [value]:
            if isinstance(block, dict) and str(block.get("_component_")).startswith("tt_ext."):
                yield key, block


def _plain_defaults(key: str, block: dict[str, Any]) -> dict[str, Any]:
    defaults = {name: parameter.default for name, parameter in components.parameters(key, block).items()}
    return {name: x for name, x in defaults.items() if isinstance(x, str | int | float | list | None)}
