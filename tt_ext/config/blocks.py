"""What each part of a run needs of the config. Set-up makes these blocks, so that no part takes the whole `Config`."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar, get_type_hints

from tt_ext.config.schema import (
    DEFAULT_TEACHER,
    Component,
    Config,
    EvaluateConfig,
    GenerateConfig,
    GuardConfig,
    Number,
    OnPolicyConfig,
    QatConfig,
    TeacherServerConfig,
    ValData,
)
from tt_ext.config.secrets import without_secrets
from tt_ext.runtime.hub import is_gguf

Role = Literal["student", "teacher"]
Block = TypeVar("Block")

NO_QAT = QatConfig()
API_KEY_VARIABLE = "TT_EXT_TEACHER_API_KEY"
_OWN_KEYS = ("url", "server", "cache", "cache_top_k", "alignment", "prompt")  # Each teacher has its own.


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """All that one model is built from. The fields after `backbone` are the config's keys of the same names."""

    role: Role
    key: str  # of `component` in the config, for messages
    component: Component
    checkpointer: Component | None = None
    backbone: str | None = None  # "torchtune" or "transformers", if stored tensors need that one
    compile: bool = False
    fp8_matmul: bool = False
    enable_activation_checkpointing: bool = False
    enable_activation_offloading: bool = False
    fsdp_cpu_offload: bool = False
    fsdp_reshard_after_forward: bool = True
    export_dtype: str | None = None
    save_adapter_weights_only: bool = False
    qat: QatConfig = NO_QAT

    @property
    def checkpointer_key(self) -> str:
        return "checkpointer" if self.role == "student" else "teacher_checkpointer"


@dataclass(frozen=True, kw_only=True)
class TeacherConfig:
    """One teacher. The fields from `url` to `prompt` are the keys `teacher_url` to `teacher_prompt`."""

    name: str
    model: ModelConfig
    url: str | list[str] | None
    server: TeacherServerConfig
    cache: str | None
    cache_top_k: int | None
    alignment: str | None
    prompt: str | None
    has_others: bool  # whether the run has several teachers
    temperature: float  # of `kd_loss`
    # What a server's context must hold.
    max_seq_len: int | None
    max_sampled_tokens: int  # of an on-policy sample, or 0
    max_answer_tokens: int  # of its own answers

    def key(self, field: str) -> str:
        return teacher_key(self.name, field)

    def own_keys(self, message: str) -> str:
        """A sentence with this teacher's keys for those of the default teacher that the message names."""
        fields = {f"teacher_{key}": key for key in _OWN_KEYS} | {"teacher=": "source="}
        fields |= {f"teacher_model.{key}": key for key in ("quantize", "revision", "base_revision")}
        named = [
            f"{key} is {self.key(field)}"
            for key, field in fields.items()
            if re.search(rf"\b{key}(?!_)", message)
        ]
        return f"\nFor this teacher, {', and '.join(named)}" if named else ""

    @property
    def role(self) -> str:
        return teacher_role(self.name)

    @property
    def api_key_variable(self) -> str:
        """Each has its own, so that one server never gets another's key."""
        return API_KEY_VARIABLE + (
            "" if self.name == DEFAULT_TEACHER else f"_{self.name.upper().replace('-', '_')}"
        )

    @property
    def is_served(self) -> bool:
        return bool(self.url) or is_gguf(self.model.component.get("source"))


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    dataset_blocks: list[Component]
    val_data: ValData
    shuffle: bool
    on_policy: OnPolicyConfig
    has_teacher: bool
    can_score_samples: bool  # False if some row has no teacher that runs
    stored: dict[str, Any]  # the whole config as run.json holds it


@dataclass(frozen=True, kw_only=True)
class AnswersConfig:
    """For `generate` and `evaluate`."""

    generate: GenerateConfig
    evaluate: EvaluateConfig
    answer_pattern: str | None
    tokenizer: Component
    dataset_blocks: list[Component]
    val_data: ValData
    batch_size: int


@dataclass(frozen=True, kw_only=True)
class ShardingConfig:
    frozen_weights: Literal["auto", "replicate", "shard"]
    fsdp_shard_size: int | None
    fsdp_cpu_offload: bool


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """For the trainer and its step."""

    kd_ratio: Number
    optimizer: Component
    lr_scheduler: Component | None
    clip_grad_norm: Number | str | None
    batch_size: int
    gradient_accumulation_steps: int
    epochs: int | None
    max_steps: int | None
    max_steps_per_epoch: int | None
    shuffle: bool
    guard: GuardConfig
    on_policy: OnPolicyConfig
    save_every_n_steps: int | None
    save_every_n_minutes: Number | None
    keep_last_n_checkpoints: int | None
    run_val_every_n_steps: int | None
    early_stopping_patience: int | None
    report_to: str | list[Any] | None
    metric_logger: Component | None
    log_every_n_steps: int
    has_teacher: bool
    stored: dict[str, Any]  # the whole config as run.json holds it


def val_source(val_data: ValData) -> str | None:
    """The file, folder or hub id. None for a fraction, and for no validation."""
    source = val_data.get("source") if isinstance(val_data, dict) else val_data
    return source if isinstance(source, str) else None


def teacher_key(name: str, field: str) -> str:
    """The config key that sets a field of that teacher, such as `url`."""
    return f"teacher_{field}" if name == DEFAULT_TEACHER else f"teachers.{name}.{field}"


def teacher_role(name: str) -> str:
    """What messages call that teacher, after "the"."""
    return "teacher" if name == DEFAULT_TEACHER else f"teacher {name}"


def model_config(config: Config, role: Role = "student") -> ModelConfig:
    is_student = role == "student"
    return _block(
        ModelConfig,
        config,
        role=role,
        key="model" if is_student else "teacher_model",
        component=config.model if is_student else config.teacher_model,
        checkpointer=config.checkpointer if is_student else config.teacher_checkpointer,
        fp8_matmul=config.fp8_matmul in ("both", role),
        qat=config.qat if is_student else NO_QAT,
    )


def teacher_config(config: Config) -> TeacherConfig:
    """Of the key `teacher`, even if that is null."""
    return TeacherConfig(
        name=DEFAULT_TEACHER,
        model=model_config(config, "teacher"),
        **{key: getattr(config, f"teacher_{key}") for key in _OWN_KEYS},
        has_others=bool(config.teachers),
        temperature=config.kd_loss.get("temperature", 1.0),
        max_seq_len=config.tokenizer.get("max_seq_len"),
        max_sampled_tokens=config.on_policy.max_new_tokens if config.on_policy.fraction else 0,
        max_answer_tokens=config.generate.max_new_tokens,
    )


def teacher_configs(config: Config) -> dict[str, TeacherConfig]:
    """By name. Empty for a run with no teacher."""
    default = teacher_config(config)
    teachers = {DEFAULT_TEACHER: default} if config.has_default_teacher else {}
    for name, own in sorted(config.teachers.items()):
        model = replace(default.model, key=f"teachers.{name}", component=own.component, checkpointer=None)
        teachers[name] = replace(
            default, name=name, model=model, **{key: getattr(own, key) for key in _OWN_KEYS}
        )
    return teachers


def data_config(config: Config) -> DataConfig:
    has_cache = any(teacher.cache for teacher in teacher_configs(config).values())
    return _block(
        DataConfig,
        config,
        can_score_samples=config.has_teacher and not has_cache,
        stored=without_secrets(config),
    )


def answers_config(config: Config) -> AnswersConfig:
    return _block(AnswersConfig, config)


def sharding_config(config: Config) -> ShardingConfig:
    return _block(ShardingConfig, config)


def training_config(config: Config) -> TrainingConfig:
    return _block(TrainingConfig, config, stored=without_secrets(config))


def _block(kind: type[Block], config: Config, **given: Any) -> Block:
    """A field that is not given takes the config's key of the same name, if there is one."""
    names = [name for name in get_type_hints(kind) if hasattr(config, name)]
    return kind(**{name: getattr(config, name) for name in names} | given)
