"""Every key that a config may hold. docs/config.md explains them."""

from dataclasses import InitVar, dataclass, field
from typing import Any, Literal, NamedTuple

Component = dict[str, Any]
"""A block with a `_component_` path and that component's arguments."""

DEFAULT_COMPONENTS: dict[str, Component] = {
    "model": {"_component_": "tt_ext.models.from_pretrained", "source": "${student}"},
    "teacher_model": {"_component_": "tt_ext.teacher.from_pretrained", "source": "${teacher}"},
    "tokenizer": {"_component_": "tt_ext.data.hf_tokenizer", "source": "${student}"},
    "dataset": {"_component_": "tt_ext.data.auto_dataset", "source": "${data}", "packed": True},
    "loss": {"_component_": "torch.nn.CrossEntropyLoss"},
    "kd_loss": {"_component_": "tt_ext.losses.DistillLoss"},
    "optimizer": {"_component_": "torch.optim.AdamW", "lr": 1e-4},
    "profiler": {"_component_": "torchtune.training.setup_torch_profiler"},
}


def within(default: Any, low: float, high: float | None = None) -> Any:
    return field(default=default, metadata={"low": low, "high": high})


def above(default: Any, low: float) -> Any:
    return field(default=default, metadata={"above": low})


InjectedFault = Literal[
    "teacher_nan",
    "student_nan",
    "backward_nan",
    "gradient_inf",
    "fast_attention",
    "one_off",
    "poisoned_document",
    "spike",
    "divergence",
    "no_labels",
    "slow_divergence",
    "out_of_memory",
    "hang",
    "signal",
]


@dataclass(frozen=True, kw_only=True)
class Injection:
    fault: InjectedFault | None = None
    step: int = within(1, 1)
    steps: int = within(1, 1)
    rank: int = within(0, 0)


@dataclass(frozen=True, kw_only=True)
class GuardConfig:
    enabled: bool = True
    fatal: bool = False
    retry: bool = True
    switch_off_after: int = within(3, 1)
    spike_factor: float | None = within(10.0, 1.5)
    spike_window: int = within(128, 8)
    rollback_after: int = within(5, 1)
    max_rollbacks: int = within(3, 0)
    max_skipped_steps: int | None = within(None, 0)
    max_skipped_rate: float | None = within(0.5, 0, 1)
    max_incident_gb: float = within(10.0, 0)
    inject: Injection = Injection()


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig:
    fraction: float = within(0.0, 0, 1)
    temperature: float = within(1.0, 0)
    max_new_tokens: int = within(256, 1)
    batch_size: int = within(64, 1)


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    backend: Literal["auto", "flex", "flex_autotune", "varlen", "sdpa"] = "auto"
    kernel_options: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class SizedFor:
    gpu: str | None = None
    ranks: int = within(1, 1)


class EnvironmentValue(NamedTuple):
    """A setting that came from `${oc.env:...}` or another outside resolver, directly or through other keys."""

    path: tuple[Any, ...]
    written: Any  # with that interpolation unresolved
    value: Any


@dataclass(frozen=True, kw_only=True)
class Config:
    output_dir: str
    student: str | None = None
    teacher: str | None = None
    data: str | None = None
    val_data: str | float | None = None

    model: Component
    teacher_model: Component
    checkpointer: Component | None = None
    teacher_checkpointer: Component | None = None
    tokenizer: Component
    dataset: Component | list[Component]

    loss: Component
    kd_loss: Component
    kd_ratio: float = within(0.5, 0, 1)

    optimizer: Component
    lr_scheduler: Component | None = None
    clip_grad_norm: float | Literal["inf"] | None = within(None, 1e-12)
    batch_size: int = within(1, 1)
    gradient_accumulation_steps: int = within(1, 1)
    epochs: int | None = within(None, 1)
    max_steps: int | None = within(None, 1)
    max_steps_per_epoch: int | None = within(None, 1)
    shuffle: bool = True
    seed: int | None = within(None, 0, 2**32 - 1)

    device: str | None = None
    dtype: Literal["fp32", "bf16", "fp16"] | None = None
    compile: bool = False
    cudnn_deterministic_mode: Literal["default", "warn", "error", 0, 1, 2] | None = None
    enable_activation_checkpointing: bool = False
    enable_activation_offloading: bool = False
    fsdp_cpu_offload: bool = False
    fsdp_reshard_after_forward: bool = True
    custom_sharded_layers: list[str] | None = None
    low_cpu_ram: bool = False
    sized_for: SizedFor = SizedFor()

    guard: GuardConfig = GuardConfig()
    attention: AttentionConfig = AttentionConfig()
    on_policy: OnPolicyConfig = OnPolicyConfig()
    teacher_cache: str | None = None
    teacher_cache_top_k: int | None = within(None, 1)

    resume_from_checkpoint: bool = False
    save_every_n_steps: int | None = within(500, 1)
    save_every_n_minutes: float | None = above(30, 0)
    keep_last_n_checkpoints: int | None = within(2, 1)
    save_adapter_weights_only: bool = False
    export_dtype: Literal["fp32", "bf16", "fp16"] | None = None
    hang_timeout_minutes: float | None = above(30, 0)

    run_val_every_n_steps: int | None = within(None, 1)
    metric_logger: Component | None = None
    log_every_n_steps: int = within(1, 1)
    log_peak_memory_stats: bool = False
    profiler: Component

    # Not a field, so it is no config key and `asdict` leaves it out. `dataclasses.replace` carries it along.
    from_environment: InitVar[tuple[EnvironmentValue, ...]] = ()

    def __post_init__(self, from_environment: tuple[EnvironmentValue, ...]) -> None:
        object.__setattr__(self, "from_environment", from_environment)

    def environment_values(self) -> tuple[EnvironmentValue, ...]:
        return self.from_environment  # type: ignore[attr-defined]
