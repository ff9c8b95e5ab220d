"""What `tune run tt_ext/cache_teacher` does."""

import dataclasses
from pathlib import Path

from tt_ext.checkpoint import output_dir
from tt_ext.config.revisions import with_pinned_revisions
from tt_ext.config.schema import Config
from tt_ext.data.prepare import prepare_data
from tt_ext.distributed.world import join_world
from tt_ext.errors import UserError
from tt_ext.teacher.cache.builder import CacheBuilder
from tt_ext.teacher.cache.storage import stored_labels_version
from tt_ext.teacher.live import LiveTeacher
from tt_ext.training.setup import Pair
from tt_ext.utils.device import gpu_info
from tt_ext.utils.logging import logger


def cache_teacher(config: Config) -> None:
    """Covers the validation data too. The student is checked against the teacher, but never loaded."""
    if config.teacher_cache is None:
        raise UserError("Name the folder for the cache: teacher_cache=DIR")
    folder = Path(config.teacher_cache).expanduser()
    with join_world(config.device, config.hang_timeout_minutes) as world, output_dir.claimed(folder, world):
        unpinned = dataclasses.replace(config, teacher_cache=None)
        live, _ = world.on_main(lambda: with_pinned_revisions(unpinned, None))
        config = dataclasses.replace(live, teacher_cache=config.teacher_cache)
        pair = Pair(live, gpu_info(world.device))
        assert isinstance(pair.teacher, LiveTeacher)
        tokenizer = pair.checked_tokenizer()
        data = prepare_data(config, tokenizer, folder / ".tokens", world, None, stored_labels_version(config))
        pair.check_data(tokenizer, data.corpora)
        builder = CacheBuilder(
            config, pair.teacher, data.everything, pair.fit.real_tokens, world, data.labels_version
        )
        missing = builder.plan(tokenizer)
        if any(world.gather(builder.needs_teacher(missing))):
            pair.choose_attention(world, ["teacher"])
            pair.teacher.load(world)
            builder.build(missing, pair.mode, config.batch_size * (tokenizer.max_seq_len or 2048))
        logger.info(f"The teacher cache is ready. Train with teacher_cache={folder}")
