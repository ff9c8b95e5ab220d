"""What `tune run tt_ext/cache_teacher` does."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from tt_ext.checkpoint import output_dir
from tt_ext.config import blocks
from tt_ext.config.schema import Config
from tt_ext.data.prepare import Data
from tt_ext.data.samples import Tokenizer
from tt_ext.errors import UserError
from tt_ext.runtime import files
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import join_world
from tt_ext.teacher.cache.builder import DEFAULT_BATCH_TOKENS, CacheBuilder, check_is_cache_or_empty
from tt_ext.teacher.routing import about
from tt_ext.training import setup
from tt_ext.training.preflight.tokens import checked_tokenizer
from tt_ext.training.run import Models


@dataclass(frozen=True)
class CacheResult:
    cache_dirs: dict[str, Path]  # by the teacher's name, which is "teacher" for the default one
    documents: int  # of the training and validation data, with answers


def cache_teacher(config: Config) -> CacheResult:
    """Caches training and validation data. The student is checked against each teacher, but never loaded."""
    if not (teachers := blocks.teacher_configs(config)):
        raise UserError("teacher is null, so there is nothing to cache. Pass teacher=PATH_OR_HUB_ID")
    folders = {name: Path(one.cache).expanduser() for name, one in teachers.items() if one.cache}
    if not folders:
        raise UserError(f"Name the folder for the cache: {list(teachers.values())[-1].key('cache')}=DIR")
    for name, folder in folders.items():
        with about(teachers[name]):
            check_is_cache_or_empty(folder)
    # Its content is deleted, so no user's folder may have this name.
    scratch = next(iter(folders.values())) / ".tt_ext_scratch"
    with join_world(config.device, config.hang_timeout_minutes) as world, ExitStack() as claims:
        for folder in folders.values():
            claims.enter_context(output_dir.claimed(folder, world))
        config, _ = setup.pin_revisions(config, world, use_cache=False)
        models = setup.build_models(config, world, use_cache=False)
        tokenizer = checked_tokenizer(config.tokenizer, models)
        models.teachers.only(folders).connect(world, caching=True)
        setup.check_files(models)
        setup.build_objectives(
            config, models
        )  # A mistake in the loss should not wait until the cache is built.
        setup.check_top_k(config, models, has_begun=config.resume_from_checkpoint, caching=True)
        models, data = setup.read_data(blocks.data_config(config), models, tokenizer, scratch)
        for name in [name for name in models.teachers if name in folders]:
            alone = replace(models, teachers=models.teachers.only([name]))
            alone = setup.with_attention(alone, config.attention, roles=list(alone.teachers.models))
            with about(teachers[name]):
                _build(
                    setup.with_sharding(alone, blocks.sharding_config(config)),
                    tokenizer,
                    data,
                    config.batch_size,
                )
            alone.teachers.unload()
        world.on_main(lambda: files.remove(scratch))
    built = {name: folder for name, folder in folders.items() if name in models.teachers}
    return CacheResult(built, sum(len(data.everything.of_teacher(name)) for name in built))


def _build(models: Models, tokenizer: Tokenizer, data: Data, batch_size: int) -> None:
    """For the one teacher of `models`."""
    ((name, teacher),) = models.teachers.items()
    corpus = data.everything.of_teacher(name).for_teacher()
    builder = CacheBuilder(teacher.backend, corpus, teacher.vocab.num_real_tokens, models.world)
    if builder.plan(tokenizer if teacher.has_student_tokenizer else teacher.own_tokenizer() or tokenizer):
        models.teachers.load(models.load_options)
        builder.build(models.mode, batch_size * (tokenizer.max_seq_len or DEFAULT_BATCH_TOKENS))
    builder.finish()
    logger.info(f"The teacher cache is ready. Train with {teacher.config.key('cache')}={builder.folder}")
