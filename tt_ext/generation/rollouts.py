"""On-policy steps (Agarwal et al., 2024): the student answers the prompts, and the teacher marks its answers."""

import math
from typing import Any

import numpy as np
import torch

from tt_ext.data.batch import in_batches
from tt_ext.data.loader import Microbatches
from tt_ext.data.samples import Document, document
from tt_ext.distributed.world import World
from tt_ext.generation.sampler import Prompt, Sampler
from tt_ext.teacher.cache.storage import key_of
from tt_ext.training.setup import Pair
from tt_ext.utils.execution_mode import ExecutionMode


def sampler_for(pair: Pair, model: Any, tokenizer: Any, temperature: float, device: torch.device) -> Sampler:
    """It draws only ids that mean the same to both models: no padding row, and none in conflict."""
    allowed = [number for number in range(pair.fit.real_tokens) if number not in pair.fit.conflicts]
    ends = [getattr(tokenizer, name, None) for name in ("eos_id", "end_of_turn_id", "im_end_id")]
    stops: set[Any] = {*getattr(tokenizer, "stop_tokens", ()), *ends} - {None}
    return Sampler(model, torch.tensor(allowed, device=device), stops, temperature)


def prompt_of(doc: Document) -> np.ndarray:
    """All before the last answer; of plain text, the first half."""
    start = np.flatnonzero(np.diff(doc.supervised.astype(int)) == 1)[-1] + 1
    return doc.tokens[: start if start > 1 else max(1, len(doc.tokens) // 2)]


class Rollouts:
    def __init__(self, pair: Pair, tokenizer: Any, capacity: int | None, world: World, seed: int) -> None:
        self.settings, self.student, self.world, self.seed = pair.config.on_policy, pair.student, world, seed
        self.sampler = sampler_for(pair, pair.student, tokenizer, self.settings.temperature, world.device)
        self.longest = tokenizer.max_seq_len or min(
            model.decoder.max_seq_len for model in pair.models.values()
        )
        self.batch_size, self.capacity = pair.config.batch_size, capacity

    def is_due(self, step: int) -> bool:
        """Evenly spread, and a function of the step alone, so that all ranks and a resume agree."""
        fraction = self.settings.fraction
        return math.floor(step * fraction + 1e-9) > math.floor((step - 1) * fraction + 1e-9)

    def replace_answers(
        self, step: int, microbatches: Microbatches, mode: ExecutionMode
    ) -> tuple[Microbatches, dict[str, int]]:
        originals = [doc for documents in microbatches for doc in documents if doc.supervised.any()]
        prompts = [self._prompt(step, doc) for doc in originals]
        size, completions = self.settings.batch_size, []
        with self.student.evaluating(), self.student.gathered():
            for start in range(0, max(1, len(prompts)), size):  # Every rank joins the first pass.
                completions += self.sampler.complete(prompts[start : start + size], mode)
        samples = []
        for original, prompt, completion in zip(originals, prompts, completions, strict=True):
            tokens = np.concatenate([prompt.tokens, completion])
            sample = document(tokens, np.arange(len(tokens)) >= len(prompt.tokens))
            samples.append(sample._replace(origin=f"{original.origin} (sampled)"))
        empty = sum(completion[0] in self.sampler.stop_ids for completion in completions)
        batches = self._batches(samples)
        ranks = self.world.gather((len(batches), len(samples), empty))
        batches += [[] for _ in range(max(found[0] for found in ranks) - len(batches))]
        return batches, {
            "completions": sum(r[1] for r in ranks),
            "empty_completions": sum(r[2] for r in ranks),
        }

    def _prompt(self, step: int, doc: Document) -> Prompt:
        tokens = prompt_of(doc)
        room = max(1, min(self.settings.max_new_tokens, self.longest - len(tokens)))
        return Prompt(
            tokens, np.random.RandomState([self.seed, step, key_of(doc) % 2**32]).random_sample(room)
        )

    def _batches(self, samples: list[Document]) -> Microbatches:
        """No larger than those of other steps, though the samples may be longer than the answers were."""
        size = self.batch_size
        if self.capacity:
            return list(in_batches(samples, size * self.capacity))
        return [samples[start : start + size] for start in range(0, max(1, len(samples)), size)]
