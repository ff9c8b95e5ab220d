"""`_component_` blocks: validated against the signature of the component, then instantiated."""

import copy
import importlib.util
import inspect
import sys
import typing
from pathlib import Path
from typing import Any

from tt_ext.config.schema import Component
from tt_ext.config.validation import validate_argument
from tt_ext.errors import UserError, first_line, suggest
from tt_ext.runtime.torchtune_internals import find_component

# The arguments that the recipe passes itself: the number of positional ones, and the names of the others.
_POSITIONAL_FROM_RECIPE = {"dataset": 1, "val_data": 1, "optimizer": 1, "lr_scheduler": 1}
_KEYWORDS_FROM_RECIPE = {"lr_scheduler": {"num_training_steps", "last_epoch"}}
# torchtune's loggers import these only when they are built, after the weights have loaded.
_LOGGER_PACKAGES = {
    "WandBLogger": "wandb",
    "TensorBoardLogger": "tensorboard",
    "CometLogger": "comet_ml",
    "MLFlowLogger": "mlflow",
}


def resolve(key: str, block: Component) -> Any:
    path = block.get("_component_")
    if not isinstance(path, str):
        raise UserError(f"{key} needs a `_component_` entry: the dotted path of what to build.")
    return at_path(f"{key}._component_", path)


def at_path(key: str, path: str) -> Any:
    """Imports what a dotted path names. `key` is the setting that holds it."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # As in torchtune, a user's module may sit in the working folder.
    try:
        return find_component(path)
    except LookupError as error:
        raise UserError(f"{key}: {_explain_missing(path, error)}") from error


def parameters(key: str, block: Component) -> dict[str, inspect.Parameter]:
    """The component's parameters, without those that the recipe passes by position."""
    component = resolve(key, block)
    if not callable(component):
        raise UserError(f"{key}._component_: '{block['_component_']}' is not a class or a function.")
    return dict(list(inspect.signature(component).parameters.items())[_POSITIONAL_FROM_RECIPE.get(key, 0) :])


def check(key: str, block: Component) -> None:
    found = parameters(key, block)
    named = {name: p for name, p in found.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_kwargs = any(p.kind is p.VAR_KEYWORD for p in found.values())
    path = block["_component_"]
    for name, value in _arguments(block).items():
        if key == "dataset" and name in ("weight", "teacher_id") and name not in named:
            continue  # Any data set may have these. data/prepare.py takes them out.
        if name not in named and not takes_kwargs:
            hint = suggest(name, named) if named else "It takes no arguments."
            raise UserError(f"Unknown config key '{key}.{name}': {path} has no such argument. {hint}")
        # Other libraries' annotations are often narrower than what they accept, so only tt_ext's are enforced.
        if name in named and path.startswith("tt_ext.") and named[name].annotation is not typing.Any:
            validate_argument(f"{key}.{name}", value, named[name].annotation)
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in {*block, *_KEYWORDS_FROM_RECIPE.get(key, ())}:
            raise UserError(f"{path} needs '{key}.{name}'. Add it to the file, or pass {key}.{name}=...")


def check_logger_package(block: Component) -> None:
    logger_class = resolve("metric_logger", block)
    for base in getattr(logger_class, "__mro__", ()):
        package = _LOGGER_PACKAGES.get(base.__name__) if base.__module__.startswith("torchtune.") else None
        if package and importlib.util.find_spec(package) is None:
            raise UserError(
                f"metric_logger is {block['_component_']}, but {package} is not installed. "
                f"Run `pip install {package}`, or set metric_logger=null: metrics.jsonl is written anyway."
            )


def instantiate(key: str, block: Component, *leading: Any, **extra: Any) -> Any:
    """Like `torchtune.config.instantiate`, but it resolves no interpolations: `${` in a value stays text."""
    try:
        return resolve(key, block)(*leading, **{**copy.deepcopy(_arguments(block)), **extra})
    except (ValueError, TypeError, OSError, ImportError, KeyError) as error:
        if not block["_component_"].startswith(("torch.", "torchtune.", "torchao.")):
            raise  # An error in the user's code or in tt_ext is a bug, so it keeps its traceback.
        raise UserError(
            f"{block['_component_']} refused the '{key}' block: {first_line(error)}. Check its entries."
        ) from error


def _arguments(block: Component) -> dict[str, Any]:
    return {name: value for name, value in block.items() if name != "_component_"}


def _explain_missing(path: str, error: LookupError) -> str:
    parent, _, name = path.rpartition(".")
    try:
        siblings = [found for found in dir(find_component(parent)) if not found.startswith("_")]
    except LookupError:
        return str(error)
    return f"{parent} has no '{name}'. {suggest(name, siblings)}"
