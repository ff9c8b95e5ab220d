"""Which stages a config asks for, and the config of each.

From the weakest to the strongest, a stage's value comes from: a shipped config that was not written for that stage,
the stage's default, the file, the file's `compress.STAGE`, an override, and an override of `compress.STAGE`.
"""

import dataclasses
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tt_ext.compression.gguf.architecture import ARCHITECTURES
from tt_ext.config.blocks import teacher_configs
from tt_ext.config.loading import as_override_list, escaped, load_config
from tt_ext.config.resumed import flattened
from tt_ext.config.schema import (
    DEFAULT_COMPONENTS,
    SHAPE_KEYS,
    Component,
    CompressConfig,
    Config,
    PruneConfig,
)
from tt_ext.config.shipped import find_config
from tt_ext.config.sources import adapter_base, has_tokenizer
from tt_ext.errors import UserError
from tt_ext.planner.known_models import KNOWN
from tt_ext.runtime import files, hub
from tt_ext.runtime.logging import logger
from tt_ext.runtime.text_files import detect_encoding, open_text
from tt_ext.training.prune import effective_settings

PRUNE, DISTILL, QAT = "prune", "distill", "qat"
FOLDERS = {PRUNE: "pruned", DISTILL: "distill", QAT: "qat"}

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

# Minitron's rate of recovery, and that of quantization-aware distillation (arXiv 2601.20088).
_RECOVERY_LR, _QAT_LR = 1e-4, 1e-5
_QAT_STEPS = (
    500  # After a calibrated start most of the gain comes early, and a whole epoch would double the cost.
)
_CALIBRATION_TOKENS = {"cpu": 2**14, "cuda": 2**19}
_CALIBRATION, _CALIBRATED = "qat.calibration_tokens", ("q4_0", "w4a16")

_PRUNING_KEYS = tuple(f"prune.{key}" for key in ("params", "drop_layers", *SHAPE_KEYS))
_PLACE_KEYS = ("source", "revision", "base_revision")
# The stages hand on one model, and are compared on the same rows with the same teacher.
_FOR_ALL_STAGES = re.compile(
    r"(output_dir|student|teacher|data|val_data|dataset|prune|compress|evaluate|resume_from_checkpoint)(\..+)?"
    r"|(model|teacher_model|tokenizer|teachers\.[^.]+)(\.(source|revision|base_revision|_component_))?"
    r"|qat\.(scheme|group_size)|save_adapter_weights_only"
)


@dataclass(frozen=True)
class Stage:
    name: str
    config: Config
    given: frozenset[str]  # the dotted keys that the user has set for it
    defaults: dict[str, Any]  # the values that this version of tt_ext has set, by dotted key

    @property
    def folder(self) -> Path:
        config = self.config
        return Path(str(config.prune.output) if self.name == PRUNE else config.output_dir).expanduser()

    def model_in(self, folder: Path) -> Path:
        return folder if self.name == PRUNE else folder / "final"


@dataclass(frozen=True)
class Stages:
    source: ConfigSource
    written: dict[str, Any]  # the file's values by dotted key, with their interpolations
    overrides: tuple[str, ...]
    config: Config  # as the user gave it, with no stage's values
    names: tuple[str, ...]
    notes: tuple[str, ...]  # on what the config has, and no stage uses

    @classmethod
    def load(cls, source: ConfigSource, overrides: Sequence[str] | Mapping[str, Any] = ()) -> "Stages":
        written, given = written_values(source), as_override_list(overrides)
        values = written | _as_values(given)
        implied = _implied(source, values)
        config = load_config(source, [*given, *implied])
        _check_supported(config)
        prunes, notes = _prunes(config, set(_as_values(given)))
        has_lesson = prunes or not _is_own_teacher(config)
        if not (has_lesson or config.qat.scheme) and any(
            x.startswith(("student=", "teacher=")) for x in implied
        ):
            raise UserError(
                "There is nothing to do with one model alone. Add prune.params=SIZE to cut a student out of the "
                "teacher, qat.scheme=q4_0 to quantize it, or name both student and teacher."
            )
        runs = {PRUNE: prunes, DISTILL: has_lesson or not config.qat.scheme, QAT: bool(config.qat.scheme)}
        for name in (DISTILL, QAT):
            _check_block(name, config, runs[name])
        names = tuple(name for name, does_run in runs.items() if does_run)
        return cls(source, written, (*given, *implied), config, names, tuple(notes))

    @property
    def folder(self) -> Path:
        return Path(self.config.output_dir).expanduser()

    @property
    def names_val_data(self) -> bool:
        return _has_key("val_data", [*self.written, *_as_values(self.overrides)])

    def holding_out(self, fraction: float) -> "Stages":
        overrides = (*self.overrides, f"val_data={fraction}")
        return dataclasses.replace(self, overrides=overrides, config=load_config(self.source, overrides))

    @property
    def first_model(self) -> Component:
        """The source and the revisions of the model that the first stage starts from."""
        block = self.config.teacher_model if PRUNE in self.names else self.config.model
        return {key: block[key] for key in _PLACE_KEYS if block.get(key)}

    @property
    def config_for_teacher(self) -> Config:
        """For the commands that run only the teacher, before there is a student."""
        return self._with_student(self.config, self.first_model)

    def stage(
        self,
        name: str,
        student: Component,
        resumed_defaults: Mapping[str, Any] | None = None,
        changes: Mapping[str, Any] | None = None,
    ) -> Stage:
        """
        Args:
            student: the source and the revisions of the model that the stage starts from.
            resumed_defaults: the `defaults` that it began with. With these, the stage goes on in its folder.
            changes: values that replace those which it began with.
        """
        origin = self.config.origin_of_values()
        given = frozenset(origin.file) | origin.override_keys
        if name == PRUNE:
            output = self.config.prune.output or str(self.folder / FOLDERS[PRUNE])
            settings = dataclasses.replace(effective_settings(self.config), output=output)
            # Pruning reads the teacher's own weights, wherever its outputs come from later.
            config = dataclasses.replace(self.config, prune=settings, teacher_url=None, teacher_cache=None)
            return Stage(name, self._with_student(config, student), given, {})

        prefix, block = f"compress.{name}.", dict(flattened(getattr(self.config.compress, name)))
        given |= {key.removeprefix(prefix) for key in given if key.startswith(prefix)}
        overridden = {key: x for key, x in block.items() if _has_key(prefix + key, origin.override_keys)}
        in_file = {key: x for key, x in block.items() if key not in overridden}
        # A shipped config's number takes the place of the default's, so it too holds only where calibration works.
        calibration = in_file.pop(_CALIBRATION, None) if origin.shipped else None

        def load(weakest: Mapping[str, Any], strongest: Sequence[str] = ()) -> Config:
            overrides = [*self._outside_the_stage(), *_as_overrides(weakest)]
            overrides += [self._with_output_dir(each) for each in self.overrides]
            overrides += [*_as_overrides(overridden), *self._fixed(name), *strongest]
            try:
                return load_config(self.source, overrides)
            except UserError as error:
                raise UserError(f"In the stage {name}: {error}") from error

        settled = given | in_file.keys() | (self.written.keys() if self._is_written_for(name) else set())
        defaults = self._defaults(name, load(in_file), student, settled)
        defaults |= (
            {_CALIBRATION: calibration} if calibration is not None and _CALIBRATION in defaults else {}
        )
        defaults |= in_file if origin.shipped else {}
        defaults = {key: (resumed_defaults or {}).get(key, x) for key, x in defaults.items()}
        resume = [] if resumed_defaults is None else ["resume_from_checkpoint=True"]
        config = load(in_file | defaults, [*_as_overrides(changes or {}), *resume])
        # What came from the environment must stay out of run.json under its new key too.
        secrets = tuple(
            found._replace(path=tuple(".".join(map(str, found.path[2:])).split(".")))
            for found in self.config.environment_values()
            if found.path[:2] == ("compress", name)
        )
        config = dataclasses.replace(
            config,
            prune=PruneConfig(),
            compress=CompressConfig(),
            from_environment=config.environment_values() + secrets,
        )
        return Stage(name, self._with_student(config, student), given, defaults)

    def _fixed(self, name: str) -> list[str]:
        fixed: dict[str, Any] = {
            "output_dir": str(self.folder / FOLDERS[name]),
            "resume_from_checkpoint": False,
        }
        if name == DISTILL:
            fixed |= {"qat.scheme": None, "qat.group_size": None, "qat.calibration_tokens": 0}
        elif DISTILL in self.names:
            fixed["export_dtype"] = None  # It is for the distilled model: the scheme decides this one's.
        return _as_overrides(fixed)

    def _outside_the_stage(self) -> list[str]:
        """A teacher cache or a data file under `${output_dir}` is one for all stages. Only logs follow each stage."""
        return [
            self._with_output_dir(*as_override_list({key: value}))
            for key, value in self.written.items()
            if isinstance(value, str) and "${output_dir}" in value and not key.startswith("compress.")
        ]

    def _with_output_dir(self, override: str) -> str:
        if override.startswith(("metric_logger", "profiler")):
            return override
        return override.replace("${output_dir}", escaped(self.config.output_dir))

    def _is_written_for(self, name: str) -> bool:
        keys = ("qat.scheme",) if name == QAT else _PRUNING_KEYS
        return any(self.written.get(key) is not None for key in keys)

    def _defaults(
        self, name: str, config: Config, student: Component, settled: Iterable[str]
    ) -> dict[str, Any]:
        """`config` is the stage's without them. Distilling into a given student has the recipe's own defaults."""
        if name == DISTILL and PRUNE not in self.names:
            return {}
        settled = set(settled)
        is_first_adapter = name == self.names[0] and _is_adapter(student)
        has_lora = is_first_adapter or bool(config.model.get("lora_rank") and "model.lora_rank" in settled)
        on_cpu = config.device == "cpu" or (config.device is None and not torch.cuda.is_available())
        teachers = teacher_configs(config).values()
        # Across tokenizers, some tokens get no KD loss.
        found: dict[str, Any] = (
            {"kd_ratio": 1.0} if teachers and not any(x.alignment for x in teachers) else {}
        )
        if not has_lora:
            found |= {f"model.{key}": None for key in ("lora_rank", "quantize") if config.model.get(key)}
            found["optimizer.lr"] = _RECOVERY_LR if name == DISTILL else _QAT_LR
            if config.model.get("lora_rank") and not on_cpu:  # That config was sized for LoRA.
                found["enable_activation_checkpointing"] = True
        if name == QAT:
            # llama-quantize, which writes the other families, cannot find calibrated scales again.
            scheme = config.qat.scheme
            if not has_lora and scheme in _CALIBRATED and (scheme != "q4_0" or _has_gguf_writer(student)):
                found[_CALIBRATION] = _CALIBRATION_TOKENS["cpu" if on_cpu else "cuda"]
            if DISTILL in self.names and config.max_steps is None and config.epochs is None:
                found |= {} if _has_key("max_steps", settled) else {"epochs": 1, "max_steps": _QAT_STEPS}
        return {key: x for key, x in found.items() if not _has_key(key, settled)}

    def _with_student(self, config: Config, student: Component) -> Config:
        """Every stage reads the data with the first model's tokenizer, and so holds out the same rows."""
        first, tokenizer = self.first_model, config.tokenizer
        if (
            tokenizer.get("source") == self.config.model["source"]
            or tokenizer.get("source") == first["source"]
        ):
            tokenizer = {key: x for key, x in tokenizer.items() if key != "revision"}
            tokenizer |= {key: first[key] for key in ("source", "revision") if key in first}
            if student != first:
                tokenizer = _with_base_of_adapter(tokenizer)
        model = {key: x for key, x in config.model.items() if key not in _PLACE_KEYS} | student
        return dataclasses.replace(config, student=student["source"], model=model, tokenizer=tokenizer)


def asks_for_stages(source: ConfigSource, overrides: Sequence[str], recipe: str | None = None) -> bool:
    """Whether `recipe` is `compress`. With none named, whether only that one can run the config."""
    if recipe is not None:
        return recipe == "compress"
    values = written_values(source) | _as_values(overrides)
    if any(
        x is not None and (key in _PRUNING_KEYS or key.startswith("compress.")) for key, x in values.items()
    ):
        return True
    return values.get("qat.scheme") is not None and any(
        each.startswith(("student=", "teacher=")) for each in _implied(source, values)
    )


def output_dir_of(source: ConfigSource, overrides: Sequence[str] | Mapping[str, Any]) -> Path | None:
    """None if the config cannot be loaded."""
    with suppress(UserError):
        given = as_override_list(overrides)
        implied = _implied(source, written_values(source) | _as_values(given))
        return Path(load_config(source, [*given, *implied]).output_dir).expanduser()
    return None


def check_has_no_stages(config: Config) -> None:
    """For `kd_distributed`, which would otherwise train another student than the one that was asked for."""
    overridden = config.origin_of_values().override_keys
    is_pruned = (Path(str(config.model.get("source"))).expanduser() / "pruning.json").is_file()
    names_student, names_pruning = _names(overridden)
    if config.prune.is_asked_for and not is_pruned and (names_pruning or not names_student):
        raise UserError(
            "The config asks for pruning, which this recipe does not do. Run `tune run tt_ext/compress` with the "
            f"same arguments, or add {_without_pruning(config)} to train the student as it is."
        )
    if key := next((key for key in sorted(overridden) if key.startswith("compress.")), None):
        raise UserError(f"{key} is only for `tune run tt_ext/compress`. Here, write {key.split('.', 2)[-1]}.")
    if config.compress != CompressConfig() or (config.prune.is_asked_for and not is_pruned):
        logger.warning("this recipe trains the given student, and reads neither `prune` nor `compress`.")


def written_values(source: ConfigSource) -> dict[str, Any]:
    """Empty if the config cannot be read. `load_config` then says why."""
    with suppress(UserError, OSError, ValueError, TypeError, yaml.YAMLError, OmegaConfBaseException):
        tree: Any = source
        if not isinstance(source, Mapping):
            path = find_config(os.fspath(source))
            with open_text(path, detect_encoding(path)) as file:
                tree = OmegaConf.load(file)
        return dict(flattened(OmegaConf.to_container(tree) if OmegaConf.is_config(tree) else dict(tree)))
    return {}


def _as_values(overrides: Iterable[str]) -> dict[str, Any]:
    """By dotted key, as text. What is removed is None."""
    values: dict[str, Any] = {}
    for override in overrides:
        key, _, value = override.removeprefix("~").partition("=")
        values[key] = None if value in ("", "null", "None") else value
        if value.startswith("{"):
            with suppress(yaml.YAMLError):
                values |= flattened(yaml.safe_load(value), key)
    return values


def _as_overrides(values: Mapping[str, Any]) -> list[str]:
    return as_override_list(escaped(dict(values)))


def _has_key(key: str, keys: Iterable[str]) -> bool:
    """Itself, a block that holds it, or a key inside it."""
    return any(f"{key}.".startswith(f"{x}.") or x.startswith(f"{key}.") for x in keys)


def _implied(source: ConfigSource, values: Mapping[str, Any]) -> list[str]:
    """Overrides for what a config of three lines leaves out."""

    def lacks(name: str, block: str) -> bool:
        is_default = values.get(f"{block}._component_") in (None, DEFAULT_COMPONENTS[block]["_component_"])
        return (
            values.get(name) is None
            and is_default
            and values.get(f"{block}.source") in (None, f"${{{name}}}")
        )

    implied = []
    if lacks("student", "model") and values.get("teacher") != "${student}":
        implied.append("student=${teacher_model.source}")
    elif lacks("teacher", "teacher_model") and not (
        _has_key("teacher", values) or _has_key("teachers", values)
    ):
        implied.append("teacher=${model.source}")
    if values.get("output_dir") is None:
        name = Path(source).stem if isinstance(source, str | os.PathLike) else "compress"
        implied += _as_overrides({"output_dir": f"outputs/{name}"})
    return implied


def _check_supported(config: Config) -> None:
    if config.model["_component_"] != DEFAULT_COMPONENTS["model"]["_component_"]:
        raise UserError(
            f"Each stage reads the Hugging Face folder of the one before, which {config.model['_component_']} "
            "cannot. Start from `tt-ext cp h100_8B_to_4B my.yaml`, or use `tune run tt_ext/kd_distributed`."
        )
    if config.model["source"] is None:
        raise UserError(
            "The config needs a model. Pass teacher=PATH_OR_HUB_ID, student=PATH_OR_HUB_ID or both."
        )
    if config.save_adapter_weights_only:
        raise UserError("Each stage hands on a whole model. Set save_adapter_weights_only=False.")


def _prunes(config: Config, overridden: set[str]) -> tuple[bool, list[str]]:
    """Pruning makes the student, so it cannot be combined with a given one. An override beats the file."""
    if not config.prune.is_asked_for:
        return False, []
    student, teacher = config.model["source"], config.teacher_model.get("source")
    if teacher is None:
        raise UserError("Pruning cuts the student out of `teacher`. Pass teacher=PATH_OR_HUB_ID")
    if _is_same_place(student, teacher):
        return True, []
    names_student, names_pruning = _names(overridden)
    if names_pruning and not names_student:
        return True, [f"The student is cut out of the teacher, so the config's own, {student}, is not used."]
    if names_student and not names_pruning:
        return False, ["A student is given, so nothing is pruned."]
    raise UserError(
        f"The config gives a student, {student}, and also asks for one to be cut out of the teacher. Add "
        f"student=null to prune the teacher, or {_without_pruning(config)} to train that student."
    )


def _names(keys: Collection[str]) -> tuple[bool, bool]:
    """Whether they name a student, and whether they ask for pruning."""
    return any(x in keys for x in ("student", "model.source")), any(_has_key(x, keys) for x in _PRUNING_KEYS)


def _without_pruning(config: Config) -> str:
    return " ".join(f"{key}=null" for key in _PRUNING_KEYS if getattr(config.prune, key.partition(".")[2]))


def _check_block(name: str, config: Config, does_run: bool) -> None:
    for key, _ in flattened(getattr(config.compress, name)):
        if _FOR_ALL_STAGES.fullmatch(key):
            raise UserError(
                f"compress.{name}.{key} cannot differ between the stages. Set {key} for all of them."
            )
        if not does_run and f"compress.{name}.{key}" in config.origin_of_values().override_keys:
            why = (
                "qat.scheme is null"
                if name == QAT
                else "the student is its own teacher, and is only quantized"
            )
            raise UserError(f"compress.{name}.{key} would have no effect: {why}.")


def _is_own_teacher(config: Config) -> bool:
    student, teacher = config.model, config.teacher_model
    return (
        not (config.teachers or config.teacher_prompt)
        and teacher.get("source") is not None
        and _is_same_place(student["source"], teacher["source"])
        and student.get("revision") in (None, teacher.get("revision"))
    )


def _is_same_place(source: str, other: str) -> bool:
    return Path(source).expanduser().resolve() == Path(other).expanduser().resolve()


def _is_adapter(model: Component) -> bool:
    return model["source"] not in KNOWN and adapter_base(model["source"], model.get("revision")) is not None


def without_adapter(model: Component) -> Component:
    """A model of the shape that a stage exports from this one."""
    if not _is_adapter(model):
        return model
    source, revision = adapter_base(model["source"], model.get("revision")) or (None, None)
    revision = model.get("base_revision") or revision
    return {"source": source} | ({"revision": revision} if revision else {})


def _with_base_of_adapter(tokenizer: Component) -> Component:
    if not _is_adapter(tokenizer):
        return tokenizer
    folder = hub.model_folder(tokenizer["source"], revision=tokenizer.get("revision"))
    if has_tokenizer(folder):
        return tokenizer
    if (template := folder / "chat_template.jinja").is_file() and not tokenizer.get("chat_template"):
        tokenizer = tokenizer | {"chat_template": str(template)}
    return tokenizer | {"revision": None} | without_adapter(tokenizer)


def _has_gguf_writer(model: Component) -> bool:
    model = without_adapter(model)
    fields = KNOWN.get(model["source"]) or files.read_json(
        hub.model_folder(model["source"], revision=model.get("revision")) / "config.json"
    )
    return fields.get("model_type") in ARCHITECTURES
