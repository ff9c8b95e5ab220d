"""Removes secrets from a config before it is written to a file that may be shared, and from quoted text.

A secret can have any name and any shape, so a config's value is kept only if it is known to be safe.
"""

import dataclasses
import re
from collections.abc import Iterable
from html.entities import html5
from typing import Any

from tt_ext.config.schema import Config
from tt_ext.errors import without_url_users

REMOVED = "<removed>"

# All arguments of these components are safe. torchtune's data sets and loggers are left out, because they
# forward their extra arguments, which may be credentials, to a service.
_KNOWN_COMPONENTS = re.compile(
    r"(tt_ext|torch\.nn|torch\.optim|torchao|bitsandbytes|torchtune\.(models|modules))\..+"
    r"|torchtune\.training\.((lr_schedulers|checkpointing)\.)?\w*(Checkpointer|schedule\w*|profiler)"
)
# The arguments that are kept for any other component.
_SAFE_ARGUMENTS = re.compile(
    r"_component_|builder|source|revision|(\w+_)?(path|dir|directory|folder|file|files|filename)"
    r"|name|split|packed|column|column_map|conversation_column|conversation_style|train_on_input|max_seq_len"
    r"|project|entity|group|workspace|tags|job_type|experiment_name|run_name"
    r"|mode|reduction|divergence|direction|kind|variant|dtype|activation|lora_attn_modules"
)
# In these blocks numbers are kept too, because a replay needs them to repeat the computation.
_NUMERIC_BLOCKS = ("model", "teacher_model", "loss", "kd_loss", "optimizer", "lr_scheduler")
# A number under a name like these is removed even there.
_CREDENTIAL = re.compile(r"(passw(or)?d|secret|(^|_)(pin|key|token|auth))$", re.IGNORECASE)
_CREDENTIAL_OPTION = re.compile(r"(passw(or)?d|secret|key|token|auth)\b", re.IGNORECASE)
_HAVE_URLS = ("teachers", "on_policy")

_ENVIRONMENT = re.compile(r"\$\{\s*oc\.env:\s*(\w+)")
_URL_QUERY = re.compile(r"(://[^\s?#;]*[?#;])\S+")


def without_secrets(config: Config) -> dict[str, Any]:
    """The config as a dict. A value from the environment is replaced by the interpolation that produced it."""
    values = dataclasses.asdict(config)
    for found in config.environment_values():
        try:
            block = values
            for name in found.path[:-1]:
                block = block[name]
            if block[found.path[-1]] == found.value:  # It may have been replaced since loading.
                block[found.path[-1]] = found.written
        except (LookupError, TypeError):
            continue
    return safe_settings(values)


def safe_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Filters plain values, importing no component. Apply it to stored configs too: older ones may hold more."""
    return {key: _filter_allowed(key, value) for key, value in values.items()}


def without_prompts(values: dict[str, Any]) -> dict[str, Any]:
    """For what is meant to be posted. A teacher's prompt is as private as the data."""
    hidden = values | ({"teacher_prompt": REMOVED} if values.get("teacher_prompt") else {})
    named = {
        name: x | ({"prompt": REMOVED} if x.get("prompt") else {})
        for name, x in values.get("teachers", {}).items()
    }
    return hidden | ({"teachers": named} if named else {})


def without_credentials(text: str) -> str:
    """Removes the user, password, query and fragment from every URL in the text."""
    return _URL_QUERY.sub(rf"\1{REMOVED}", without_url_users(text))


def any_spelling_of(secrets: Iterable[str]) -> re.Pattern[str]:
    """Matches each secret as it is, and with any of its characters escaped for JSON, a URL, HTML or `repr`."""
    longest_first = sorted(filter(None, secrets), key=len, reverse=True)
    return re.compile("|".join("".join(map(_spellings, secret)) for secret in longest_first) or "(?!)")


def _spellings(character: str) -> str:
    # Text that was escaped twice or three times has its escape characters escaped too.
    backslash, percent, ampersand = r"\\{1,8}", "%(?:25){0,2}", r"(?:&|\\{1,4}u0026)(?:amp;){0,2}"
    code, utf8, utf16 = ord(character), character.encode(), character.encode("utf-16-be").hex(" ", 2).split()
    escapes = [
        "".join(f"(?:{percent}|{backslash}x){byte:02x}" for byte in utf8),
        "".join(f"{backslash}u{unit}" for unit in utf16),
        f"{backslash}[xu]0*{code:x}",
        f"{ampersand}#(?:0*{code}|x0*{code:x});",
        *(ampersand + name for name, text in html5.items() if text == character and name.endswith(";")),
    ]
    plain = {character, utf8.decode("latin-1"), "+" if character == " " else character}
    escaped = "" if character.isalnum() else r"\\{0,7}"
    return f"(?:(?i:{'|'.join(escapes)})|{escaped}(?:{'|'.join(map(re.escape, sorted(plain)))}))"


def _filter_allowed(key: str, value: Any) -> Any:
    """Filters a value that is allowed, but may contain URLs or nested components."""
    if isinstance(value, list):
        return [_filter_allowed(key, item) for item in value]
    if (key == "teacher_url" or (key == "evaluate" and "://" in str(value))) and isinstance(value, str):
        # Also covers a URL with no scheme, or with a password that is not percent-encoded.
        value = re.sub(r"^(\w+://)?.*@", rf"\1{REMOVED}@", value, flags=re.DOTALL)
        # YAML ends a value at ` #`, and an item at a comma, so what stands for the port may be half a password.
        value = re.sub(r"^(\w+://)[^/@\[]*:(?!\d+(/|$))[^@]*$", rf"\1{REMOVED}", value)
    if not isinstance(value, dict):
        return without_credentials(value) if isinstance(value, str) else value
    # `device_aware` passes its arguments on to its builder.
    components = [str(value[name]) for name in ("_component_", "builder") if name in value]
    is_known = key != "metric_logger" and all(map(_KNOWN_COMPONENTS.fullmatch, components))
    if key == "on_policy" and _CREDENTIAL_OPTION.search(str(value.get("vllm_args"))):
        value = value | {"vllm_args": REMOVED}
    return {
        name: _filter_allowed("teacher_url" if name == "url" and key in _HAVE_URLS else key, inner)
        if is_known or _SAFE_ARGUMENTS.fullmatch(str(name))
        else _filter_unknown(str(name), inner, keep_numbers=key in _NUMERIC_BLOCKS)
        for name, inner in value.items()
    }


def _filter_unknown(name: str, value: Any, keep_numbers: bool) -> Any:
    keep_numbers = keep_numbers and not _CREDENTIAL.search(name)
    if isinstance(value, dict):
        return {key: _filter_unknown(str(key), inner, keep_numbers) for key, inner in value.items()}
    if isinstance(value, list):
        return [_filter_unknown(name, item, keep_numbers) for item in value]
    if value is None or isinstance(value, bool) or (keep_numbers and isinstance(value, int | float)):
        return value
    # The names of environment variables are safe to keep. Their defaults, and the text around them, may not be.
    variables = "".join(f"${{oc.env:{variable}}}" for variable in _ENVIRONMENT.findall(str(value)))
    return value if variables and value == variables else REMOVED + variables
