"""Tasks of lm-evaluation-harness, which show what a student forgot. The harness is an extra, and is imported late."""

import difflib
import functools
import importlib.util
import math
import os
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from tt_ext.config.schema import EvaluateConfig
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.errors import UserError, first_line
from tt_ext.models.interface import CausalLM
from tt_ext.runtime import files
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.world import World

# The harness's own defaults, so that a task has the same few-shot examples as under its command.
_PYTHON_SEED, _SEED = 0, 1234
_DATA_HINT = (
    "Check the task's file and its data. A task that the harness ships downloads its data from the hub."
)


class TaskScores(NamedTuple):
    metric: str  # with its filter, if it has one, as in "exact_match,strict-match"
    greater_is_better: bool
    value: float  # the harness's own aggregate
    by_document: list[float] | None  # None if `value` is not their mean, as for a perplexity


def check_tasks(config: EvaluateConfig) -> None:
    """It loads their data too, so that no download fails after hours of other work. One rank is enough."""
    if not config.tasks:
        return
    if importlib.util.find_spec("lm_eval") is None:
        raise UserError(
            "evaluate.tasks needs lm-evaluation-harness. Install tt_ext's extra: pip install '.[tasks]'"
        )
    with _contained():
        _load(config.tasks)


def run_tasks(
    config: EvaluateConfig,
    model: CausalLM,
    tokenizer: HFTokenizer,
    world: World,
    mode: ExecutionMode,
    batch_size: int,
) -> dict[str, TaskScores]:
    """By the name of each task, or of its group if that has a score. Every rank calls it, and gets them all."""
    if not config.tasks:
        return {}
    from tt_ext.answers.harness_model import HarnessModel, ModelFailed

    harness_model = HarnessModel(model, tokenizer, world, mode, batch_size)
    outcome: dict[str, TaskScores] | str = {}
    with world.watchdog.paused():
        if world.is_main:
            try:
                outcome = _evaluate(config, harness_model)
            except ModelFailed as error:  # The other ranks are in the middle of a job, and cannot be told.
                raise error.__cause__ or error from None
            except UserError as error:
                outcome = str(error)
            except Exception as error:  # A task's templates and functions can raise anything.
                outcome = (
                    f"evaluate.tasks: the harness failed on {', '.join(config.tasks)} with "
                    f"{type(error).__name__}: {first_line(error)}. Correct the task, or leave it out."
                )
            harness_model.release()
        else:
            harness_model.follow()
        shared = world.on_main(lambda: outcome)
    if isinstance(shared, str):
        raise UserError(shared)
    return shared


def _evaluate(config: EvaluateConfig, harness_model: Any) -> dict[str, TaskScores]:
    from lm_eval.evaluator import evaluate

    scores: dict[str, TaskScores] = {}
    for entry in dict.fromkeys(config.tasks):
        with _contained():  # for each, so that no task's random draws depend on the others
            [loaded] = _load([entry])
            results = evaluate(harness_model, loaded, limit=config.tasks_limit, bootstrap_iters=0)
        children = results["group_subtasks"]
        members = set().union(*children.values())
        for name in (name for name in results["results"] if name not in members):
            scores |= _scores_under(name, results)
    return scores


def _scores_under(name: str, results: Mapping[str, Any]) -> dict[str, TaskScores]:
    """The first metric that the task or group reports. A group with none gives its members'."""
    values, children = results["results"].get(name, {}), results["group_subtasks"]
    keys = [key for key, x in values.items() if "," in key and "_stderr," not in key and isinstance(x, Real)]
    if not keys and name in children:
        return {key: x for child in children[name] for key, x in _scores_under(child, results).items()}
    directions = results["higher_is_better"].get(name, {})
    key = next((key for key in keys if directions.get(key.partition(",")[0]) is not None), None)
    if key is None or not math.isfinite(values[key]):
        raise UserError(
            f"evaluate.tasks: {name} gives no finite score that has a higher_is_better. Correct it, or leave it out."
        )
    (metric, _, filter_name), value = key.partition(","), float(values[key])

    def documents(name: str) -> list[Any]:
        own = [x.get(metric) for x in results["samples"].get(name, ()) if x["filter"] == filter_name]
        return own + [x for child in children.get(name, ()) for x in documents(child)]

    each = documents(name)
    is_numeric = bool(each) and all(isinstance(x, Real | np.bool_) for x in each)
    is_mean = is_numeric and math.isclose(float(np.mean(each)), value, abs_tol=1e-12)
    if name not in children:  # A median may equal the mean by chance, and then only for some of the models.
        listed = results["configs"][name].get("metric_list") or ()
        is_mean = is_mean and not any(
            x["metric"] == metric and x.get("aggregation") == "median" for x in listed
        )
    by_document = [float(x) for x in each] if is_mean else None
    return {name: TaskScores(key.removesuffix(",none"), bool(directions[metric]), value, by_document)}


def _load(entries: Sequence[str]) -> list[Any]:
    """The harness's tasks and groups for each entry. All are checked first, since loading one imports its code."""
    found, loaded = [_find(entry) for entry in entries], []
    for entry, (manager, name) in zip(entries, found, strict=True):
        try:
            loaded.append(manager.load([name]))
        except Exception as error:
            hint = "Install what it lacks." if isinstance(error, ImportError) else _DATA_HINT
            raise UserError(f"evaluate.tasks: cannot load {entry}: {first_line(error)}. {hint}") from error
        for task in loaded[-1]["tasks"].values():
            if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
                raise UserError(
                    f"evaluate.tasks: {entry} runs unsafe code, or needs more than text. Leave it out."
                )
            if task.get_config("num_fewshot") is None:
                task.set_config(key="num_fewshot", value=0)
            task.set_fewshot_seed(seed=_SEED)
    return loaded


def _find(entry: str) -> tuple[Any, str]:
    """A `TaskManager` that knows the entry, and its name there. It runs none of the task's code."""
    from lm_eval.tasks import TaskManager

    manager, name = TaskManager(include_defaults=False), entry
    index = manager.task_index
    if entry.endswith((".yaml", ".yml")):
        file = Path(entry).expanduser().resolve()
        own = _index_of(file)
        name = next(iter(own))
        # A group's members may be in the files beside it.
        for sibling in sorted(file.parent.glob("*.yaml")) if "group" in own[name].cfg else ():
            index.update(_index_of(sibling, is_optional=True))
        index.update(own)
    if any(isinstance(x, str) for x in _members(name, index)):
        index.update(_shipped_index() | index)
    for member in _members(name, index):
        if isinstance(member, str):
            nearest = difflib.get_close_matches(member.lower(), index, n=3)
            hint = f"Did you mean {' or '.join(nearest)}? " if nearest else ""
            raise UserError(
                f"evaluate.tasks: there is no task {member}. {hint}`lm-eval ls tasks` lists them. "
                "For your own, give the path of its YAML file."
            )
        if member.get("unsafe_code"):
            raise UserError(
                f"evaluate.tasks: {entry} runs code that the model writes, which tt_ext never does. Leave it out, "
                "and run it on the exported model with lm-eval, in a sandbox."
            )
    return manager, name


def _index_of(file: Path, is_optional: bool = False) -> dict[str, Any]:
    """The file's task or group, and then its tags."""
    from lm_eval.tasks._index import TaskIndex
    from lm_eval.tasks._yaml_loader import load_yaml

    index: dict[str, Any] = {}
    try:
        TaskIndex.process_cfg(load_yaml(file, resolve_func=False), file, index)
    except Exception as error:
        if not is_optional:
            raise UserError(
                f"evaluate.tasks: cannot read {file} as a task: {first_line(error)}. Check its path and its keys."
            ) from error
    return index


@functools.cache
def _shipped_index() -> dict[str, Any]:
    """It reads over ten thousand files."""
    from lm_eval.tasks import TaskManager

    return dict(TaskManager().task_index)


def _members(member: Any, index: Mapping[str, Any], seen: frozenset[str] = frozenset()) -> Iterator[Any]:
    """The config of each task and group under a name or an inline config, and each name that is unknown."""
    if isinstance(member, dict):
        yield member
        named = [member.get(key) for key in ("group", "task")]
        inner = [x for x in named if isinstance(x, str) and x in index]
        inner += member["task"] if isinstance(member.get("task"), list) else []
    elif (name := str(member)) not in index:
        yield name
        return
    else:
        inner = [] if name in seen else [index[name].cfg] if index[name].cfg else sorted(index[name].tags)
        seen |= {name}
    for each in inner:
        yield from _members(each, index, seen)


@contextmanager
def _contained() -> Iterator[None]:
    """Seeds what tasks draw from, and keeps what they write in tt_ext's cache. Both are undone afterwards."""
    import datasets.config

    root = files.cache_root() / "tasks"
    variables = {
        "NLTK_DATA": root / "nltk",
        "HF_EVALUATE_CACHE": root / "evaluate",
        "HF_METRICS_CACHE": root / "metrics",
        "HF_MODULES_CACHE": root / "modules",
    }
    with files.writing(root, "Point TT_EXT_CACHE at a folder that you can write to."):
        variables["NLTK_DATA"].mkdir(parents=True, exist_ok=True)  # nltk passes over one that does not exist.
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(_PYTHON_SEED)
        np.random.seed(_SEED)
        stack.enter_context(mock.patch.dict(os.environ, {name: str(x) for name, x in variables.items()}))
        stack.enter_context(mock.patch.object(sys, "dont_write_bytecode", True))  # beside a task's functions
        stack.enter_context(
            mock.patch.multiple(
                datasets.config,
                HF_DATASETS_CACHE=root / "datasets",
                DOWNLOADED_DATASETS_PATH=root / "downloads",
                EXTRACTED_DATASETS_PATH=root / "extracted",
            )
        )
        yield
