"""Validates with pydantic, and rewords its errors to name the config key and what that key accepts."""

import types
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic.dataclasses import is_pydantic_dataclass
from pydantic.fields import FieldInfo

from tt_ext.errors import UserError, suggest

T = TypeVar("T")

_TYPE_NAMES = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    types.NoneType: "null",
    None: "null",
}
# Arguments of transformers' Trainer and of TRL, and what they are called here.
_NAMES_IN_TRANSFORMERS = {
    "learning_rate": "lr",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "batch_size",
    "max_grad_norm": "clip_grad_norm",
    "max_length": "max_seq_len",
    "warmup_steps": "num_warmup_steps",
    "gradient_checkpointing": "enable_activation_checkpointing",
}
_BOUND_ERRORS = {"greater_than", "greater_than_equal", "less_than", "less_than_equal", "finite_number"}
_BOUND_WORDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def config_keys(schema: Any) -> dict[str, FieldInfo]:
    """The fields of one of the dataclasses in schema.py."""
    return {name: field for name, field in schema.__pydantic_fields__.items() if not field.init_var}


def named_block(annotation: Any) -> Any:
    """The schema of each entry, for a key that holds blocks under names that the user chooses."""
    is_mapping = get_origin(annotation) is dict
    return get_args(annotation)[1] if is_mapping and is_pydantic_dataclass(get_args(annotation)[1]) else None


def validate(schema: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Builds `schema` from plain values. `prefix` is the block's dotted path, for messages."""
    fields = config_keys(schema)
    arguments = dict(values)
    for name, value in values.items():
        if name not in fields:
            raise unknown_key_error(schema, name, prefix)
        # In strict mode pydantic wants a nested block as an instance, not as a dict. An empty YAML block is None.
        annotation: Any = fields[name].annotation
        if is_pydantic_dataclass(annotation) and isinstance(value, dict | None):
            arguments[name] = validate(annotation, value or {}, f"{prefix}{name}.")
        elif (block := named_block(annotation)) and isinstance(value, dict):
            arguments[name] = {key: validate(block, x, f"{prefix}{name}.{key}.") for key, x in value.items()}
    try:
        return schema(**arguments)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        key = prefix + name
        if name not in values:
            raise UserError(f"The config needs '{key}'. Add it to the file, or pass {key}=...") from None
        # A union reports one error for each of its members.
        error_types = {found["type"] for found in error.errors() if found["loc"][0] == name}
        annotation = fields[name].rebuild_annotation()
        expected = describe_bounds(annotation) if error_types & _BOUND_ERRORS else describe_type(annotation)
        raise UserError(f"{key} is {values[name]!r}, but it must be {expected}.") from None


def unknown_key_error(
    schema: type, name: object, prefix: str = "", nested_keys: Iterable[str] = ()
) -> UserError:
    """Suggests those of `nested_keys` that end in this name, as optimizer.lr for lr, or else a similar key."""
    wanted = _NAMES_IN_TRANSFORMERS.get(str(name), str(name))
    keys = dict.fromkeys([*config_keys(schema), *nested_keys])
    matches = [f"'{prefix}{key}'" for key in keys if key.rpartition(".")[2] == wanted]
    hint = f"Did you mean {' or '.join(matches)}?" if matches else suggest(str(name), config_keys(schema))
    return UserError(f"Unknown config key '{prefix}{name}'. {hint}")


def validate_argument(key: str, value: Any, annotation: Any) -> None:
    """Checks one argument of a component against its annotation."""
    adapter = TypeAdapter(annotation, config=ConfigDict(strict=True, arbitrary_types_allowed=True))
    try:
        adapter.validate_python(value)
    except ValidationError:
        raise UserError(f"{key} is {value!r}, but it must be {describe_type(annotation)}.") from None


def describe_type(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return describe_type(arguments[0])
    if origin in (types.UnionType, Union):
        members = [member for member in arguments if member is not int or float not in arguments]
        return " or ".join(map(describe_type, members))
    if origin is Literal:
        return " or ".join(map(str, arguments))
    if origin is list:
        return f"a list, each item {describe_type(arguments[0])}"
    if origin in (dict, Mapping) and arguments[1] is not Any:
        return f"a block of keys, each value {describe_type(arguments[1])}"
    return _TYPE_NAMES.get(annotation, "a block of keys")


def describe_bounds(annotation: Any) -> str:
    """Such as "from 0 to 1" or "at least 1, or null". Empty if the annotation has no bounds."""
    constraints = _constraints(annotation)
    bounds = {name: getattr(c, name) for name in _BOUND_WORDS for c in constraints if hasattr(c, name)}
    if not bounds:
        return ""
    if bounds.keys() == {"ge", "le"}:
        text = f"from {bounds['ge']} to {bounds['le']}"
    else:
        text = " and ".join(f"{_BOUND_WORDS[name]} {bound}" for name, bound in bounds.items())
    if any(not getattr(constraint, "allow_inf_nan", True) for constraint in constraints):
        text = f"a finite number {text}"
    return f"{text}, or null" if describe_type(annotation).endswith("null") else text


def _constraints(annotation: Any) -> list[Any]:
    """The constraints of a `Field`, whether it covers the whole annotation or one member of a union."""
    if get_origin(annotation) is Annotated:
        return FieldInfo.from_annotation(annotation).metadata
    return [constraint for member in get_args(annotation) for constraint in _constraints(member)]
