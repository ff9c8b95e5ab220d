"""Training steps of h100_8B_to_3B with no checkpoint and no data set, for counting and for timing."""

import itertools

import numpy as np

from tt_ext.config.loading import load_config
from tt_ext.data.loader import Cursor, DataLoader, DistributedBatchSampler
from tt_ext.data.samples import document
from tt_ext.planner.known_models import KNOWN
from tt_ext.runtime.files import write_json
from tt_ext.training.optimizer import ScheduledOptimizer
from tt_ext.training.prefetch import StepPrefetcher, wait_for_teacher
from tt_ext.training.step import TrainingStep

CONFIG = "h100_8B_to_3B"
DOCUMENTS_PER_PACK = 8
_TOKEN_IDS = 400  # Few enough for a toy vocabulary too.
_LLAMA_3 = {"rms_norm_eps": 1e-5, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}


def model_overrides(folder, **sizes):
    """Writes both models' config.json, with `sizes` in place of their own, and returns the overrides for them."""
    shipped, overrides = load_config(CONFIG), []
    for role in ("student", "teacher"):
        (folder / role).mkdir(exist_ok=True)
        write_json(folder / role / "config.json", KNOWN[getattr(shipped, role)] | _LLAMA_3 | sizes)
        overrides.append(f"{role}={folder / role}")
    return overrides


def random_packs(config, count, supervised=0.5, shared=0.0):
    """Full packs of documents whose lengths differ a little. The last `supervised` of each has labels.

    `shared` is the share of a document that a common prefix takes, as a system prompt would.
    """
    rng, typical = np.random.RandomState(0), config.tokenizer["max_seq_len"] // DOCUMENTS_PER_PACK
    prefix, packs = rng.randint(_TOKEN_IDS, size=int(shared * typical)), []
    for _ in range(count):
        offsets = rng.randint(typical // 16 + 1, size=DOCUMENTS_PER_PACK // 2)
        pack = []
        for length in (*(typical + offsets), *(typical - offsets)):
            tokens = np.concatenate([prefix, rng.randint(_TOKEN_IDS, size=length - len(prefix))])
            pack.append(document(tokens, np.arange(length) >= (1 - supervised) * length))
        packs.append(pack)
    return packs


class _Packs(list):
    """As much of a `PackedDataset` as the loader uses."""

    @property
    def has_answers(self):
        return np.ones(len(self), dtype=bool)

    def for_epoch(self, _epoch):
        return self


def training_steps(run, packs, prefetch=True):
    """Takes one step for each item that is drawn, as the trainer does, and yields it with its metrics."""
    config, world = run.config, run.world
    sampler = DistributedBatchSampler(config.batch_size, world.rank, world.size)
    loader = DataLoader(_Packs(packs), sampler, config.gradient_accumulation_steps, None, None)
    optimizer = ScheduledOptimizer(config, run.student.trainable().values(), 1000)
    # A prefetcher that expects no further step prepares each one only when it is asked for.
    prefetcher, cursor = StepPrefetcher(run, loader, 1000 if prefetch else 0, lambda _: False), Cursor()
    try:
        for number in itertools.count(1):
            microbatches, cursor, batches = prefetcher.take(number, cursor)
            tokens = wait_for_teacher(run, number, microbatches)
            step = TrainingStep(run, number, {world.rank: microbatches}, tokens, has_labels=True)
            step.host_batches[world.rank] = batches.result()
            metrics = step.forward_backward(run.mode)
            optimizer.update(metrics.grad_norm)
            optimizer.advance()
            yield step, metrics
    finally:
        prefetcher.close()
