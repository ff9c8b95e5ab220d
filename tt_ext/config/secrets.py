"""A config as it may be written to a file that will be shared.

A secret can have any name and any shape, so a value is kept only where it is known to be a setting.
"""

import dataclasses
import re
from typing import Any

from tt_ext.config.schema import Config

REMOVED = "<removed>"

# Every argument of these components is a setting. torchtune's data sets and loggers are not among them: they
# pass any further argument on to a service.
_KNOWN_COMPONENTS = re.compile(
    r"(tt_ext|torch\.nn|torch\.optim|torchao|bitsandbytes|torchtune\.(models|modules))\..+"
    r"|torchtune\.training\.((lr_schedulers|checkpointing)\.)?\w*(Checkpointer|schedule\w*|profiler)"
)
# Of any other component, these arguments are kept,
_SAFE_ARGUMENTS = re.compile(
    r"_component_|builder|source|revision|(\w+_)?(path|dir|directory|folder|file|files|filename)"
    r"|name|split|packed|column|column_map|conversation_column|conversation_style|train_on_input|max_seq_len"
    r"|project|entity|group|workspace|tags|job_type|experiment_name|run_name"
    r"|mode|reduction|divergence|direction|kind|variant|dtype|activation|lora_attn_modules"
)
# and in these blocks its numbers too, since they decide the arithmetic that a replay repeats,
_NUMERIC_BLOCKS = ("model", "teacher_model", "loss", "kd_loss", "optimizer", "lr_scheduler")
# unless a number is named as a credential.
_CREDENTIAL = re.compile(r"(passw(or)?d|secret|(^|_)(pin|key|token|auth))$", re.IGNORECASE)

_ENVIRONMENT = re.compile(r"\$\{\s*oc\.env:\s*(\w+)")
# The first branch is for a password with an unescaped `/`, `?` or `#`. What follows a host's colon is a port.
_URL_USER = re.compile(r"(?<=://)([^\s/?#:@\[]*:(?!\d+[/?#])\S*|[^\s/?#]*)@")
_URL_QUERY = re.compile(r"(://[^\s?#;]*[?#;])\S+")


def without_secrets(config: Config) -> dict[str, Any]:
    """What came from the environment is given as the interpolation that the user wrote."""
    values = dataclasses.asdict(config)
    for found in config.environment_values():
        try:
            block = values
            for name in found.path[:-1]:
                block = block[name]
            if block[found.path[-1]] == found.value:  # Unless our code has replaced the value since.
                block[found.path[-1]] = found.written
        except (LookupError, TypeError):
            continue
    return safe_settings(values)


def safe_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Also for a stored config, which an earlier release may have filtered less well. It imports nothing."""
    return {key: _setting(key, value) for key, value in values.items()}


def without_credentials(text: str) -> str:
    """Any URL in the text loses its user, password, query and fragment."""
    return _URL_QUERY.sub(rf"\1{REMOVED}", _URL_USER.sub(f"{REMOVED}@", text))


def _setting(key: str, value: Any) -> Any:
    """A value that is safe as such, but may hold URLs or further components."""
    if isinstance(value, list):
        return [_setting(key, item) for item in value]
    if not isinstance(value, dict):
        return without_credentials(value) if isinstance(value, str) else value
    # `device_aware` passes its arguments on to its builder.
    components = [str(value[name]) for name in ("_component_", "builder") if name in value]
    is_known = key != "metric_logger" and all(map(_KNOWN_COMPONENTS.fullmatch, components))
    return {
        name: _setting(key, inner)
        if is_known or _SAFE_ARGUMENTS.fullmatch(str(name))
        else _unknown(str(name), inner, keep_numbers=key in _NUMERIC_BLOCKS)
        for name, inner in value.items()
    }


def _unknown(name: str, value: Any, keep_numbers: bool) -> Any:
    keep_numbers = keep_numbers and not _CREDENTIAL.search(name)
    if isinstance(value, dict):
        return {key: _unknown(str(key), inner, keep_numbers) for key, inner in value.items()}
    if isinstance(value, list):
        return [_unknown(name, item, keep_numbers) for item in value]
    if value is None or isinstance(value, bool) or (keep_numbers and isinstance(value, int | float)):
        return value
    # The variables' names are safe. A default value, or text around them, may not be.
    variables = "".join(f"${{oc.env:{variable}}}" for variable in _ENVIRONMENT.findall(str(value)))
    return value if variables and value == variables else REMOVED + variables
