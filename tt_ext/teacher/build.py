"""Chooses the kind of teacher that a config asks for."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from tt_ext.config.blocks import TeacherConfig
from tt_ext.models.interface import CausalLM
from tt_ext.models.quantize import check_gpu
from tt_ext.runtime.device import GpuInfo
from tt_ext.runtime.world import World
from tt_ext.teacher.alignment.aligned_teacher import AlignedTeacher
from tt_ext.teacher.cache.cached_teacher import CachedTeacher
from tt_ext.teacher.interface import TeacherBackend
from tt_ext.teacher.live import BaseModelTeacher, NoOutputs, SharedBases, is_students_base_model
from tt_ext.teacher.routing import Teachers, about
from tt_ext.teacher.served.served_teacher import ServedTeacher
from tt_ext.teacher.teacher import NoTeacher, Teacher


def build_teachers(
    configs: Mapping[str, TeacherConfig],
    dtype: torch.dtype,
    gpu: GpuInfo | None,
    world: World,
    *,
    use_cache: bool = True,
    share_with: CausalLM | None = None,
) -> Teachers:
    """It reads no weight and contacts no server.

    Args:
        use_cache: False makes a teacher live or served, whatever its `cache` says.
        share_with: the student, if models that have the same base weights may hold them once.
    """
    teachers: dict[str, Teacher] = {}
    live = [one for one in configs.values() if not (one.cache or one.is_served)]
    bases = SharedBases(live if share_with and len(live) > 1 else (), dtype)
    for name, config in configs.items():
        backend: TeacherBackend
        with about(config):
            if config.cache and use_cache:
                backend = CachedTeacher(config, dtype, world)
            elif config.is_served:
                backend = ServedTeacher(config, dtype)
            elif share_with and not config.cache and is_students_base_model(config, share_with):
                backend = BaseModelTeacher(config, share_with)
            else:
                check_gpu(config.model.component.get("quantize"), gpu, config.model.key)
                backend = bases.teacher(config)
            teachers[name] = AlignedTeacher(backend) if config.alignment else Teacher(backend)
    return Teachers(teachers)


def no_teachers(config: TeacherConfig, student: CausalLM) -> Teachers:
    return Teachers({config.name: NoTeacher(NoOutputs(replace(config, alignment=None), student))})
