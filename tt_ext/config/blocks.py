"""What each part of a run needs of the config. Set-up makes these blocks, so that no part takes the whole `Config`."""

from dataclasses import dataclass
from typing import Literal

from tt_ext.config.schema import Component, Config

Role = Literal["student", "teacher"]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """All that one model is built from. The fields after `checkpointer` are the config's keys of the same names."""

    role: Role
    key: str  # of `component` in the config, for messages
    component: Component
    checkpointer: Component | None = None
    compile: bool = False
    fp8_matmul: bool = False
    enable_activation_checkpointing: bool = False
    enable_activation_offloading: bool = False
    fsdp_cpu_offload: bool = False
    fsdp_reshard_after_forward: bool = True
    export_dtype: str | None = None
    save_adapter_weights_only: bool = False

    @property
    def checkpointer_key(self) -> str:
        return "checkpointer" if self.role == "student" else "teacher_checkpointer"


def model_config(config: Config, role: Role = "student") -> ModelConfig:
    is_student = role == "student"
    return ModelConfig(
        role=role,
        key="model" if is_student else "teacher_model",
        component=config.model if is_student else config.teacher_model,
        checkpointer=config.checkpointer if is_student else config.teacher_checkpointer,
        compile=config.compile,
        fp8_matmul=config.fp8_matmul in ("both", role),
        enable_activation_checkpointing=config.enable_activation_checkpointing,
        enable_activation_offloading=config.enable_activation_offloading,
        fsdp_cpu_offload=config.fsdp_cpu_offload,
        fsdp_reshard_after_forward=config.fsdp_reshard_after_forward,
        export_dtype=config.export_dtype,
        save_adapter_weights_only=config.save_adapter_weights_only,
    )
