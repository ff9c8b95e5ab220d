"""Reads a number that is written as text, as in `lr: '1e-4'` or in any value from the environment."""

import re
from pathlib import Path
from typing import Any

from pydantic.dataclasses import is_pydantic_dataclass

from tt_ext.config import components
from tt_ext.config.schema import Config
from tt_ext.config.validation import config_keys

_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


def with_numbers(values: dict[str, Any], schema: Any = Config) -> dict[str, Any]:
    """Converts only those keys and component arguments that take a number and no text."""
    fields, result = config_keys(schema), dict(values)
    for key in fields.keys() & values.keys():
        value = values[key]
        annotation: Any = fields[key].annotation
        if is_pydantic_dataclass(annotation) and isinstance(value, dict):
            result[key] = with_numbers(value, annotation)
        elif key == "dataset" and isinstance(value, list):
            result[key] = [_in_component(key, block) for block in value]
        elif _takes_no_text(annotation) or (key == "val_data" and _names_no_file(value)):
            result[key] = _number(value)
        elif schema is Config:
            result[key] = _in_component(key, value)
    return result


def _in_component(key: str, block: Any) -> Any:
    if not (isinstance(block, dict) and "_component_" in block):
        return block
    result = dict(block)
    for name, value in block.items():
        if _number(value) == value:
            continue
        parameter = components.parameters(key, block).get(name)
        if parameter is None:
            takes_number = name == "weight"  # A data set's share of a mix.
        else:
            takes_number = _takes_no_text(parameter.annotation) or type(parameter.default) in (int, float)
        if takes_number:
            result[name] = _number(value)
    return result


def _takes_no_text(annotation: Any) -> bool:
    # By its spelling, since another library's annotation may be a string that cannot be evaluated here.
    words = set(re.findall(r"\w+", str(annotation)))
    return bool(words & {"int", "float"}) and not words & {"str", "Any"}


def _names_no_file(value: Any) -> bool:
    return isinstance(value, str) and _number(value) != value and not Path(value).exists()


def _number(value: Any) -> Any:
    if isinstance(value, list):
        return [_number(item) for item in value]
    if isinstance(value, str) and _INTEGER.fullmatch(value.strip()):
        return int(value)
    return float(value) if isinstance(value, str) and _DECIMAL.fullmatch(value.strip()) else value
