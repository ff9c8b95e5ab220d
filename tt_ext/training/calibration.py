"""When a run calibrates its student's quantization, and on which documents."""

import math
import time

import numpy as np

from tt_ext.compression.calibration import calibrate
from tt_ext.data.corpus import permutation
from tt_ext.data.loader import DistributedBatchSampler, Microbatches
from tt_ext.data.samples import Document, document
from tt_ext.guard.policy import Guard
from tt_ext.runtime.logging import logger
from tt_ext.training.run import Run


class Calibration:
    """It is the start of the first update. So step 0 is plain rounding, and a rollback to it calibrates again."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._done_after_rollbacks: int | None = None

    def before_step(self, guard: Guard) -> None:
        run, stats = self.run, guard.stats
        tokens = run.student.config.qat.calibration_tokens
        if not tokens or stats.updates or self._done_after_rollbacks == stats.rollbacks:
            return
        started, microbatches = time.perf_counter(), self._microbatches(tokens)
        run.student.reset(run.seed)  # A checkpoint with no update in it has been calibrated already.
        calibrate(run.student, microbatches, guard.mode, run.world, run.seed)
        self._done_after_rollbacks = stats.rollbacks
        [used] = run.world.sum_counts([sum(len(doc.tokens) for batch in microbatches for doc in batch)])
        logger.info(
            f"Calibrated the codes and scales on {used:,} tokens, in {time.perf_counter() - started:.0f} s."
        )

    def _microbatches(self, tokens: int) -> Microbatches:
        """Packs from all over the data, one at a time."""
        run, dataset = self.run, self.run.data.train
        count = math.ceil(tokens * len(dataset) / int(dataset.corpus.lengths.sum()))
        # From the end of the first epoch's order, so that a short run trains on other text than it calibrates on.
        numbers = permutation(len(dataset), run.seed, 0)[-count:].tolist()
        sampler = DistributedBatchSampler(1, run.world.rank, run.world.size)
        return [list(map(_scored, documents)) for documents in sampler.microbatches(dataset, numbers)]


def _scored(doc: Document) -> Document:
    """A prompt has no supervised token, so all of its tokens count."""
    return document(doc.tokens, np.arange(len(doc.tokens)) > 0) if doc.is_prompt else doc
