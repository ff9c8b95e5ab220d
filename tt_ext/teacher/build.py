"""Chooses the kind of teacher that a config asks for."""

import torch

from tt_ext.config.schema import Config
from tt_ext.models.interface import CausalLM
from tt_ext.models.quantize import check_gpu
from tt_ext.runtime.device import GpuInfo
from tt_ext.runtime.hub import is_gguf
from tt_ext.runtime.world import World
from tt_ext.teacher.alignment.aligned_teacher import AlignedTeacher
from tt_ext.teacher.cache.cached_teacher import CachedTeacher
from tt_ext.teacher.interface import Teacher
from tt_ext.teacher.live import BaseModelTeacher, LiveTeacher, NoTeacher, is_students_base_model
from tt_ext.teacher.served.served_teacher import ServedTeacher
from tt_ext.teacher.views import ViewTeacher

_ALONE = World(torch.device("cpu"))


def build_teacher(
    config: Config,
    student: CausalLM,
    dtype: torch.dtype,
    gpu: GpuInfo | None,
    may_share_weights: bool = False,
    world: World = _ALONE,
) -> Teacher:
    if not config.has_teacher:
        return NoTeacher(student)
    is_local = not (config.teacher_cache or _is_served(config))
    if is_local and may_share_weights and is_students_base_model(config, student):
        return _wrapped(config, BaseModelTeacher(config, student))
    return standalone_teacher(config, dtype, gpu, world)


def standalone_teacher(
    config: Config, dtype: torch.dtype, gpu: GpuInfo | None, world: World = _ALONE
) -> Teacher:
    """A cached, served or live teacher, none of which needs a student."""
    if config.teacher_cache:
        return _wrapped(config, CachedTeacher(config, dtype, world))
    if _is_served(config):
        return _wrapped(config, ServedTeacher(config, dtype))
    check_gpu(config.teacher_model.get("quantize"), gpu)
    return _wrapped(config, LiveTeacher(config, dtype))


def _is_served(config: Config) -> bool:
    return bool(config.teacher_url) or is_gguf(config.teacher_model.get("source"))


def _wrapped(config: Config, teacher: Teacher) -> Teacher:
    return AlignedTeacher(teacher) if config.teacher_alignment else ViewTeacher(teacher)
