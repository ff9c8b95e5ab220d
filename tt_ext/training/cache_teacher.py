"""What `tune run tt_ext/cache_teacher` does."""

from pathlib import Path

from tt_ext.checkpoint import output_dir
from tt_ext.config.schema import Config
from tt_ext.errors import UserError
from tt_ext.runtime import files
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import join_world
from tt_ext.teacher.cache.builder import CacheBuilder, check_is_cache_or_empty
from tt_ext.training.preflight.purposes import CACHING
from tt_ext.training.setup import build_run

_DEFAULT_PACK_TOKENS = 2048  # for a tokenizer with no max_seq_len


def cache_teacher(config: Config) -> None:
    """Caches training and validation data. The student is checked against the teacher, but never loaded."""
    if not config.has_teacher:
        raise UserError("teacher is null, so there is nothing to cache. Pass teacher=PATH_OR_HUB_ID")
    if config.teacher_cache is None:
        raise UserError("Name the folder for the cache: teacher_cache=DIR")
    folder = Path(config.teacher_cache).expanduser()
    check_is_cache_or_empty(folder)
    scratch = folder / ".tt_ext_scratch"  # Its content is deleted, so no user's folder may have this name.
    with join_world(config.device, config.hang_timeout_minutes) as world, output_dir.claimed(folder, world):
        run = build_run(config, world, CACHING, scratch=scratch)
        builder = CacheBuilder(
            run.config,
            run.teacher,
            run.data.everything.for_teacher(),
            run.vocab.num_real_tokens,
            world,
        )
        # Under teacher_alignment, the teacher has a tokenizer of its own.
        if builder.plan(getattr(run.teacher, "tokenizer", run.tokenizer)):
            run.teacher.load(run.load_options("teacher"))
            builder.build(run.mode, config.batch_size * (run.tokenizer.max_seq_len or _DEFAULT_PACK_TOKENS))
        builder.finish()
        world.on_main(lambda: files.remove(scratch))
        logger.info(f"The teacher cache is ready. Train with teacher_cache={folder}")
