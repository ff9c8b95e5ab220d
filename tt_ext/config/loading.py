"""Reads a YAML file and `key=value` overrides, in torchtune's syntax."""

import dataclasses
import functools
import itertools
import json
import math
import operator
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic.dataclasses import is_pydantic_dataclass

from tt_ext.config import components, resumed, teacher_keys
from tt_ext.config.defaults import with_defaults
from tt_ext.config.schema import (
    DEFAULT_COMPONENTS,
    DEFAULT_SCHEDULER,
    Component,
    Config,
    EnvironmentValue,
    OnPolicyConfig,
    Origin,
    as_default_teachers_key,
)
from tt_ext.config.secrets import REMOVED
from tt_ext.config.shipped import PACKAGE, find_config
from tt_ext.config.sources import with_students_tokenizer_revision
from tt_ext.config.validation import config_keys, named_block, unknown_key_error, validate
from tt_ext.errors import UserError, first_line
from tt_ext.runtime.text_files import detect_encoding, open_text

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
        elif (block := named_block(annotation)) and isinstance(value, dict):
            result[key] = {name: with_numbers(inner, block) for name, inner in value.items()}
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


_SHORT_NAMES = {"student": "model", "teacher": "teacher_model", "data": "dataset"}
_KEYS = set(config_keys(Config))
# Their values are prose or regular expressions, in which YAML would take ` #` for a comment and `: ` for a key.
_TEXT_KEYS = {"teacher_prompt", "answer_pattern"}
_QUOTED = re.compile(r"'([^']|'')*'" r'|"([^"\\]|\\.)*"')
_COMPONENT_KEYS = {
    key
    for key, field in config_keys(Config).items()
    if Component in (field.annotation, *get_args(field.annotation)) and key != "val_data"
}
# Matches an unescaped call of any resolver that may read from outside the config, such as `oc.env`.
# That includes `oc.decode` and `oc.create`, which resolve the interpolations in the text that they are given.
_EXTERNAL_RESOLVER = re.compile(
    r"(?<!\\)(\\\\)*\$\{\s*(?!(oc\.(select|dict\.\w+)|tt_ext\.bundled)\s*:)[\w.-]+\s*:"
)


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] | Mapping[str, Any] = (),
    of_run: bool = False,
    defaults: Mapping[str, str] | None = None,
) -> Config:
    """Reads and validates a config. It downloads nothing and loads no weights.

    With `of_run` or `resume_from_checkpoint`, the run in `output_dir` gives each setting that the user does not.
    `defaults` are a command's own values for top-level keys that the config leaves out.
    """

    def keeps_settings(config: Config) -> bool:
        return of_run or config.resume_from_checkpoint

    overrides, shipped = as_override_list(overrides), None
    if isinstance(source, Mapping):
        try:
            tree = OmegaConf.create(_plain(source))
        except OmegaConfBaseException as error:
            raise UserError(f"Cannot read the config key '{error.full_key}': {first_line(error)}.") from error
    elif not isinstance(source, str | os.PathLike):
        raise UserError(f"config is a {type(source).__name__}, but it must be a name, a file or a dict.")
    else:
        tree = _read(find_config(name := os.fspath(source)))
        shipped = None if Path(name).expanduser().is_file() else name.removesuffix(".yaml")
    tree.update({key: value for key, value in (defaults or {}).items() if key not in list(tree)})
    return teacher_keys.with_prompts_read(_build_config(tree, overrides, shipped, keeps_settings))


def as_override_list(overrides: Sequence[str] | Mapping[str, Any]) -> list[str]:
    if isinstance(overrides, str):
        raise UserError(f"overrides must be a list or a dict. Write [{overrides!r}].")
    if isinstance(overrides, Mapping):
        return [
            key if key.startswith("~") else f"{key}={_as_override(key, value)}"
            for key, value in _plain(overrides).items()
        ]
    if not all(isinstance(each, str) for each in overrides):
        raise UserError("A list of overrides holds only key=value strings. Give other values in a dict.")
    return list(overrides)


def take_functions(value: Any, functions: dict[str, Any], key: str = "") -> Any:
    """A config or a dict of overrides with a name, which can be stored, for each metric that is a function.

    The functions are added to `functions`, under those names.
    """
    if isinstance(value, dict):
        return {name: take_functions(x, functions, f"{key}.{name}".lstrip(".")) for name, x in value.items()}
    if key == "evaluate.metrics" and (callable(value) or isinstance(value, list | tuple)):
        return [_named(each, functions) for each in ([value] if callable(value) else value)]
    return _named(value, functions) if key == "metric_for_best_model" else value


def is_function_name(name: str) -> bool:
    return name.startswith("<function ")


def _named(value: Any, functions: dict[str, Any]) -> Any:
    if not callable(value):
        return value
    base = re.sub(r"\W", "", getattr(value, "__name__", type(value).__name__))
    names = (f"<function {base}{f'_{number}' * (number > 1)}>" for number in itertools.count(1))
    return next(name for name in names if functions.setdefault(name, value) is value)


def _plain(value: Any, key: str = "") -> Any:
    """A Python config with only the types that a YAML file can hold."""
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=False)
    if isinstance(value, Mapping):
        return {name: _plain(inner, f"{key}.{name}".lstrip(".")) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner, key) for inner in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "shape", None) == ():  # a number of numpy or torch
        return value.item()
    if not isinstance(value, str | int | float | None):
        raise UserError(
            f"{key} is a {type(value).__name__}, but a config holds only text, numbers, lists and dicts. "
            "Name a model by its path, and a class by `_component_`. Give data as a path, a list of dicts or a "
            "datasets.Dataset."
        )
    return value


def _as_override(key: str, value: Any) -> str:
    is_component_path = key in _COMPONENT_KEYS and isinstance(value, str)
    return value if is_component_path else json.dumps(value, ensure_ascii=False)


def config_from_values(values: dict[str, Any], overrides: Sequence[str] = ()) -> Config:
    return _build_config(OmegaConf.create(escaped(values)), overrides, None, lambda _: False)


def values_of(config: Config) -> dict[str, Any]:
    """The input for `config_from_values`, without `student`, `teacher` and `data`: the blocks hold those now."""
    return {key: value for key, value in dataclasses.asdict(config).items() if key not in _SHORT_NAMES}


def with_overrides(config: Config, overrides: Sequence[str]) -> Config:
    changed = config_from_values(values_of(config), overrides)
    return dataclasses.replace(
        changed, from_environment=config.environment_values() + changed.environment_values()
    )


def escaped(value: Any) -> Any:
    """Escapes `${` in values that are already resolved, so that OmegaConf reads it as the user's text."""
    if isinstance(value, dict):
        return {key: escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [escaped(inner) for inner in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _build_config(
    tree: DictConfig, overrides: Sequence[str], shipped: str | None, keeps_settings: Callable[[Config], bool]
) -> Config:
    file = {} if shipped else resumed.line_checksums(_unresolved(tree))
    # Unknown keys are allowed if an interpolation uses them, even one that an override goes on to replace.
    used = _interpolated_names(tree)
    override_keys = set[str]()
    teacher_keys.expand(tree)
    for override in overrides:
        override_keys.update(_apply_override(tree, override))
        teacher_keys.expand(tree)
    if _unresolved(tree).get("teachers") and "teacher" not in list(tree):
        tree.teacher = None
    teachers = [override.partition("=")[2] for override in overrides if override.startswith("teacher=")]
    if teachers and teachers[-1] in ("None", "null"):
        # It also removes a teacher that the file names without `${teacher}`, as torchtune's own configs do.
        tree.teacher_model, tree.teacher_checkpointer = None, None
        override_keys |= {"teacher_model", "teacher_checkpointer"}
    _add_default_components(tree)
    used |= _interpolated_names(tree)
    user_keys = used - _KEYS
    _check_names(tree, used)
    values = {key: value for key, value in _resolve(tree).items() if key not in user_keys}
    masked = OmegaConf.create(_escape_external_resolvers(_unresolved(tree)))
    from_environment = list(_environment_values(masked, values))
    values = with_numbers(values)
    from_environment = [
        found._replace(value=functools.reduce(operator.getitem, found.path, values))
        for found in from_environment
    ]
    origin = Origin(shipped, file, frozenset(override_keys))
    values = with_defaults(values, validate(Config, values), override_keys)
    config = validate(Config, values)
    on_policy, record = values["on_policy"], None
    if keeps_settings(config) and (record := resumed.recorded_run(config.output_dir)):
        today = config
        values = resumed.with_recorded_settings(values, _unresolved(tree), origin, record)
        config = validate(Config, teacher_keys.without_removed(values))
        origin = origin._replace(kept=resumed.differences(config, today))
    _check_components(config)
    _check_combinations(config)
    _check_vllm_keys(config, override_keys)
    _check_on_policy_is_on(config, on_policy, (record["config"].get("on_policy") or {}) if record else {})
    config = dataclasses.replace(config, from_environment=tuple(from_environment), origin=origin)
    return with_students_tokenizer_revision(config)


def _escape_external_resolvers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escape_external_resolvers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_escape_external_resolvers(inner) for inner in value]
    return escaped(value) if isinstance(value, str) and _EXTERNAL_RESOLVER.search(value) else value


def _environment_values(masked: Any, values: Any, path: tuple[Any, ...] = ()) -> Iterator[EnvironmentValue]:
    """Finds the values that depend on the environment, directly or through other keys.

    `masked` is the config with its external resolvers escaped, so those are the values in which the two differ.
    """
    for key, value in values.items() if isinstance(values, dict) else enumerate(values):
        try:
            written = masked[key]
        except (OmegaConfBaseException, LookupError):  # It refers into a block from the environment.
            written = REMOVED
        if isinstance(written, DictConfig | ListConfig) and isinstance(value, dict | list):
            yield from _environment_values(written, value, (*path, key))
        elif written != value:
            yield EnvironmentValue((*path, key), written if isinstance(written, str) else REMOVED, value)


def _check_combinations(config: Config) -> None:
    if isinstance(config.val_data, int | float) and not 0 < config.val_data < 1:
        raise UserError(f"val_data is {config.val_data}: give a fraction between 0 and 1, a path, or null.")
    if isinstance(block := config.val_data, dict):
        for key in block.keys() & {"_component_", "packed", "weight"}:
            raise UserError(
                f"Unknown config key 'val_data.{key}'. It takes `source`, and the options for reading it."
            )
        components.check("val_data", block | {"_component_": DEFAULT_COMPONENTS["dataset"]["_component_"]})
    lr = config.optimizer.get("lr")
    if lr is not None and not (type(lr) in (int, float) and 0 < lr < math.inf):
        raise UserError(f"optimizer.lr is {lr!r}, but it must be a number above 0, such as 1e-4.")
    if config.qat.group_size and config.qat.scheme != "w4a16":
        raise UserError("qat.group_size is only for qat.scheme=w4a16. Set that, or qat.group_size=null.")
    if config.qat.calibration_tokens and config.qat.scheme not in ("q4_0", "w4a16"):
        raise UserError("qat.calibration_tokens is only for q4_0 and w4a16. Set qat.calibration_tokens=0.")
    teacher_keys.check(config)


def _check_vllm_keys(config: Config, overridden: set[str]) -> None:
    settings = config.on_policy
    if settings.url and settings.engine == "local" and "on_policy.engine" in overridden:
        raise UserError(
            "on_policy.url samples in vLLM, and on_policy.engine=local does not. Remove one: on_policy.url=null "
            "leaves the server out."
        )
    try:
        shlex.split(settings.vllm_args)
    except ValueError as error:
        raise UserError(f"on_policy.vllm_args cannot be split as a shell would: {error}.") from None
    if settings.url and _server_of(settings.url) in _teacher_urls(config):
        raise UserError(
            "on_policy.url is also a teacher's server, whose weights the run would replace with the student's. "
            "Start another server for the student: `tt-ext check` prints the command."
        )
    if settings.uses_vllm or "on_policy.engine" in overridden or not settings.fraction:
        return
    for key in ("vllm_path", "vllm_args"):
        if getattr(settings, key) and f"on_policy.{key}" in overridden:
            raise UserError(f"on_policy.{key} is set, but vLLM does not sample. Add on_policy.engine=vllm.")


def _teacher_urls(config: Config) -> set[str]:
    given = [config.teacher_url, *(teacher.url for teacher in config.teachers.values())]
    urls = [url for one in given for url in ([one] if isinstance(one, str) else one or [])]
    return set(map(_server_of, urls))


def _server_of(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1").replace("//localhost", "//127.0.0.1")


def _check_on_policy_is_on(config: Config, given: dict[str, Any], recorded: dict[str, Any]) -> None:
    """A `fraction` of 0 that is written down switches the other keys off on purpose."""
    before = dataclasses.asdict(OnPolicyConfig()) | recorded
    own_keys = ("start", "divergence", "lr_factor", "engine", "url")
    keys = [key for key in own_keys if given.get(key, before[key]) != before[key]]
    if keys and not config.on_policy.fraction and "fraction" not in given:
        raise UserError(
            f"on_policy.{keys[0]} is set, but no step is on-policy, so it would have no effect. "
            "Add on_policy.fraction=1."
        )


def _read(path: Path) -> DictConfig:
    try:
        with open_text(path, detect_encoding(path)) as file:
            tree = OmegaConf.load(file)
    except (yaml.YAMLError, OmegaConfBaseException, OSError, UnicodeError) as error:
        hint = "\nWrite a path with backslashes in single quotes." if "escape" in str(error) else ""
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}{hint}") from error
    if not isinstance(tree, DictConfig):
        raise UserError(f"{path} must hold `key: value` lines. Start from a copy: see `tt-ext cp`.")
    return tree


def _apply_override(tree: DictConfig, override: str) -> list[str]:
    """Returns the dotted keys that it set or removed."""
    key, equals, value = override.partition("=")
    try:
        if key.startswith("~"):
            _remove(tree, key[1:])
            return [_dotted(key[1:])]
        if not equals or not key or key.startswith("-"):
            raise UserError(f"Cannot read the override '{override}'. Write key=value, or ~key to remove one.")
        if re.match(r"dataset\.\D", key) and isinstance(_unresolved(tree).get("dataset"), list):
            raise UserError(
                f"dataset is a list, so say which entry is meant, as in {key.replace('.', '.0.', 1)}=..."
            )
        if value in ("None", "null"):
            value = "null"
        elif as_default_teachers_key(key) in _TEXT_KEYS and not _QUOTED.fullmatch(value):
            value = json.dumps(escaped(value), ensure_ascii=False)
        elif re.fullmatch(r"teachers\.[^.]+", key) and not value.lstrip().startswith("{"):
            key += ".source"  # As with `teacher=`, the teacher's other keys stay.
        elif key.endswith("max_filename"):
            value = f"'{value}'"  # Quoted, so that YAML keeps the leading zeros of 00004.
        elif _is_component(tree, key) and re.fullmatch(r"[\w.]+", value):
            key += "._component_"
        if key.startswith("val_data.") and isinstance(source := _unresolved(tree).get("val_data"), str):
            tree.val_data = {"source": source}  # So that val_data=FILE can be followed by its options.
        if key == "dataset" and value.lstrip().startswith("["):
            tree.dataset = None  # A list cannot be merged into a block.
        tree.merge_with_dotlist([f"{key}={value}"])
        given = _unresolved(OmegaConf.from_dotlist([f"value={value}"]))["value"]
        # A block is merged into what was there, and anything else replaces it.
        return resumed.dotted_keys(given, _dotted(key)) if isinstance(given, dict) else [_dotted(key)]
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, TypeError) as error:
        raise UserError(f"Cannot apply the override '{override}': {first_line(error)}.") from error


def _dotted(key: str) -> str:
    return re.sub(r"\[(\w+)\]", r".\1", key)


def _is_component(tree: DictConfig, key: str) -> bool:
    block = _unresolved(tree).get(key)
    return key in _COMPONENT_KEYS or (isinstance(block, dict) and "_component_" in block)


def _remove(tree: DictConfig, key: str) -> None:
    parent, _, name = key.rpartition(".")
    block = OmegaConf.select(tree, parent) if parent else tree
    if not isinstance(block, DictConfig) or name not in list(block):
        raise UserError(f"Cannot remove '{key}': the config has no such key.")
    del block[name]


def _add_default_components(tree: DictConfig) -> None:
    given = _unresolved(tree)
    for key, default in DEFAULT_COMPONENTS.items():
        block = given.get(key) or {}
        if isinstance(block, dict) and block.get("_component_") in (None, default["_component_"]):
            # A block that names its component keeps that component's own defaults, as in torchtune.
            tree[key] = block if block.get("_component_") else {**default, **block}
    if isinstance(block := given.get("lr_scheduler"), dict) and "_component_" not in block:
        tree.lr_scheduler = {"_component_": DEFAULT_SCHEDULER, **block}
    if isinstance(blocks := given.get("dataset"), list):
        default = {key: value for key, value in DEFAULT_COMPONENTS["dataset"].items() if key != "source"}
        tree.dataset = [
            default | block if isinstance(block, dict) and "_component_" not in block else block
            for block in blocks
        ]


def _check_names(tree: DictConfig, used: set[str]) -> None:
    given = _unresolved(tree)
    for key in given:
        if key not in _KEYS and key not in used:
            raise unknown_key_error(Config, key, nested_keys=_nested_keys(given))
    for name, block in _SHORT_NAMES.items():
        if given.get(name) is not None and name not in used:
            raise UserError(
                f"'{name}' is set, but nothing in this config uses ${{{name}}}, so it would have no effect. "
                f"Change the '{block}' block instead."
            )
        is_no_teacher = name == "teacher" and name in given
        if given.get(name) is None and name in _interpolated_names(tree) and not is_no_teacher:
            raise UserError(f"The config needs '{name}'. Add it to the file, or pass {name}=PATH_OR_HUB_ID")


def _nested_keys(given: dict[str, Any]) -> Iterator[str]:
    """The dotted keys of all blocks, those that the config sets first."""
    blocks = {key: block for key, block in given.items() if key in _KEYS and isinstance(block, dict)}
    yield from (f"{key}.{name}" for key, block in blocks.items() for name in block)
    for key, block in blocks.items():
        if "_component_" in block:
            yield from (f"{key}.{name}" for name in components.parameters(key, block))
    for key, field in config_keys(Config).items():
        if dataclasses.is_dataclass(field.annotation):
            yield from (f"{key}.{name}" for name in config_keys(field.annotation))


def _interpolated_names(tree: DictConfig) -> set[str]:
    return set(re.findall(r"\$\{\s*(?:oc\.select:\s*)?\.*([\w-]+)", repr(_unresolved(tree))))


def _unresolved(tree: DictConfig) -> Any:
    return OmegaConf.to_container(tree, resolve=False)


def _resolve(tree: DictConfig) -> Any:
    if not OmegaConf.has_resolver("tt_ext.bundled"):
        OmegaConf.register_resolver("tt_ext.bundled", lambda name: str(PACKAGE / "data" / name))
    try:
        return OmegaConf.to_container(tree, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"Cannot work out '{error.full_key}': {first_line(error)}. Set it.") from error


def _check_components(config: Config) -> None:
    for key, value in vars(config).items():
        for block in value if isinstance(value, list) else [value]:
            is_unused = key == "teacher_model" and not config.has_default_teacher
            if isinstance(block, dict) and key not in ("teachers", "val_data") and not is_unused:
                components.check(key, block)
