"""Chooses the kind of teacher that a config asks for."""

import torch

from tt_ext.config.schema import Config
from tt_ext.models.interface import CausalLM
from tt_ext.models.quantize import check_gpu
from tt_ext.teacher.absent import NoTeacher
from tt_ext.teacher.cache.cached_teacher import CachedTeacher
from tt_ext.teacher.interface import Teacher
from tt_ext.teacher.live import LiveTeacher
from tt_ext.utils.device import GpuInfo


def build_teacher(config: Config, student: CausalLM, dtype: torch.dtype, gpu: GpuInfo | None) -> Teacher:
    if not config.has_teacher:
        return NoTeacher(student)
    if config.teacher_cache:
        return CachedTeacher(config, dtype)
    check_gpu(config.teacher_model.get("quantize"), gpu)
    return LiveTeacher(config, dtype)
