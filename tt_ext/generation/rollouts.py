"""On-policy steps (Agarwal et al., 2024): the student answers the prompts, and the teacher scores its answers."""

import math

import numpy as np

from tt_ext.config.schema import Config
from tt_ext.data.batch import in_batches
from tt_ext.data.loader import Microbatches
from tt_ext.data.samples import Document, document
from tt_ext.distributed.world import World
from tt_ext.generation.sampler import Prompt, Sampler
from tt_ext.teacher.cache.storage import key_of
from tt_ext.utils.execution_mode import ExecutionMode


def prompt_of(doc: Document) -> np.ndarray:
    """All tokens before a chat's last answer, or the first half of plain text."""
    start = np.flatnonzero(np.diff(doc.supervised.astype(int)) == 1)[-1] + 1
    return doc.tokens[: start if start > 1 else max(1, len(doc.tokens) // 2)]


class Rollouts:
    def __init__(
        self,
        config: Config,
        sampler: Sampler,
        max_length: int,
        pack_length: int | None,
        world: World,
        seed: int,
    ) -> None:
        """`max_length` limits a prompt with its completion. `pack_length` is None if the data is not packed."""
        self.settings, self.batch_size, self.sampler = config.on_policy, config.batch_size, sampler
        self.max_length, self.pack_length, self.world, self.seed = max_length, pack_length, world, seed

    def is_due(self, step: int) -> bool:
        """Evenly spread, and a function of the step alone, so that all ranks and a resume agree."""
        fraction = self.settings.fraction
        return math.floor(step * fraction + 1e-9) > math.floor((step - 1) * fraction + 1e-9)

    def replace_answers(
        self, step: int, microbatches: Microbatches, mode: ExecutionMode
    ) -> tuple[Microbatches, dict[str, int]]:
        """The same prompts with the student's own answers, and counts over all ranks for the metrics."""
        originals = [doc for documents in microbatches for doc in documents if doc.supervised.any()]
        prompts = [self._prompt(step, doc) for doc in originals]
        student, size, completions = self.sampler.model, self.settings.batch_size, []
        with student.evaluating(), student.gathered():
            # Even a rank with no prompt runs one pass, because FSDP gathers the weights in it.
            for start in range(0, max(1, len(prompts)), size):
                completions += self.sampler.complete(prompts[start : start + size], mode)
        samples = []
        for original, prompt, completion in zip(originals, prompts, completions, strict=True):
            tokens = np.concatenate([prompt.tokens, completion])
            sample = document(tokens, np.arange(len(tokens)) >= len(prompt.tokens))
            samples.append(sample._replace(origin=f"{original.origin} (sampled)"))
        empty = sum(completion[0] in self.sampler.stop_ids for completion in completions)
        batches = self._batches(samples)
        batch_counts, sample_counts, empty_counts = zip(
            *self.world.gather((len(batches), len(samples), empty)), strict=True
        )
        batches += [[] for _ in range(max(batch_counts) - len(batches))]  # FSDP needs as many on every rank.
        return batches, {"completions": sum(sample_counts), "empty_completions": sum(empty_counts)}

    def _prompt(self, step: int, doc: Document) -> Prompt:
        tokens = prompt_of(doc)
        max_new_tokens = max(1, min(self.settings.max_new_tokens, self.max_length - len(tokens)))
        rng = np.random.RandomState([self.seed, step, key_of(doc) % 2**32])
        return Prompt(tokens, rng.random_sample(max_new_tokens))

    def _batches(self, samples: list[Document]) -> Microbatches:
        """No larger than those of other steps, though the samples may be longer than the answers were."""
        size = self.batch_size
        if self.pack_length:
            return list(in_batches(samples, size * self.pack_length))
        return [samples[start : start + size] for start in range(0, max(1, len(samples)), size)]
