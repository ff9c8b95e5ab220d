"""On-policy steps (Agarwal et al., 2024): the student answers the prompts, and the teacher scores its answers."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tt_ext.data.corpus import in_packs
from tt_ext.data.loader import Microbatches
from tt_ext.data.samples import Document, answer_spans, prompt_document
from tt_ext.generation.interface import (
    Completion,
    RemoteGenerator,
    Request,
    SamplingParams,
    StudentGenerator,
    complete_all,
    stop_ids_of,
)
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import logger
from tt_ext.teacher.cache.storage import key_of
from tt_ext.training.collapse import CollapseMonitor, repeats_itself
from tt_ext.training.run import Run


class _Ahead(NamedTuple):
    """The next step's samples, which are drawn while this one trains."""

    step: int
    completions: list[Completion] | None = None


class Rollouts:
    """Samples for on-policy steps, and for validation on prompts."""

    def __init__(
        self, run: Run, generator: StudentGenerator, earlier_metrics: Iterable[Mapping[str, Any]] = ()
    ) -> None:
        """`earlier_metrics` are the lines of a resumed run, with whose samples later ones are compared."""
        self.settings, self.batch_size, self.generator = (
            run.config.on_policy,
            run.config.batch_size,
            generator,
        )
        self.world, self.seed, self.teachers = run.world, run.seed, run.teachers
        # The limit of a prompt with its completion.
        self.max_length = run.tokenizer.max_seq_len or min(
            model.spec.max_positions for model in run.models.values()
        )
        self.pack_length = run.data.train.capacity  # None if the data is not packed
        # Logits that are not finite are the guard's to deal with, since it can skip the step or roll back.
        self.params = SamplingParams(
            self.settings.temperature,
            1.0,
            stop_ids_of(run.tokenizer),
            run.teachers.shared_ids(),
            allow_non_finite=True,
        )
        self.monitor = CollapseMonitor(earlier_metrics)
        self.remote = generator if isinstance(generator, RemoteGenerator) else None
        self._ahead: _Ahead | None = None

    def sample(self, step: int, documents: Sequence[Document], mode: ExecutionMode) -> list[Document]:
        """Each document's prompt with the student's answer, which alone is supervised. Every rank must call it."""
        return self._sample(documents, [self._seed(step, doc) for doc in documents], mode)[0]

    def replace_answers(
        self, step: int, microbatches: Microbatches, mode: ExecutionMode
    ) -> tuple[Microbatches, dict[str, Any]]:
        """The same prompts with the student's own answers, and the metrics of all ranks' samples."""
        documents, ahead, self._ahead = _to_answer(microbatches), self._ahead, None
        drawn = ahead.completions if ahead and ahead.step == step else None
        samples, completions = self._sample(documents, self._distinct_seeds(step, documents), mode, drawn)
        endings = [
            _Ending(
                len(one.tokens),
                one.stopped,
                one.non_finite,
                self._teachers_room(sample) <= 0,
                self.loops(sample, doc),
                next((span.stop - span.start for span in reversed(answer_spans(doc))), 0),
            )
            for one, sample, doc in zip(completions, samples, documents, strict=True)
        ]
        metrics = _metrics(list(itertools.chain(*self.world.gather(endings))))
        if self.world.is_main:
            self.monitor.observe({"step": step, **metrics})
            if count := metrics.get("non_finite_completions"):
                logger.warning(
                    f"at step {step}, {count} of the samples end where their logits are not finite."
                )
        return self.in_batches(samples), metrics | ({} if drawn is None else {"sampled_ahead": True})

    def start_ahead(self, step: int, microbatches: Microbatches | None, mode: ExecutionMode) -> None:
        """Starts on the samples of the next step. `microbatches` is None unless that is on-policy. A collective."""
        if self.remote and self.remote.overlaps and all(self.world.gather(microbatches is not None)):
            documents = _to_answer(microbatches or [])
            prompts = [self._prompt(doc) for doc in documents]
            self.remote.sync_weights(mode)
            self.remote.start(self._requests(prompts, self._distinct_seeds(step, documents)), self.params)
            self._ahead = _Ahead(step)

    def finish_ahead(self, is_wanted: bool, mode: ExecutionMode) -> None:
        """Before the update, so that they are checked against the weights that drew them, and are one update behind."""
        if self.remote is None or self._ahead is None:
            return
        if is_wanted:
            self.remote.sync_weights(mode)
            self._ahead = self._ahead._replace(completions=self.remote.finish())
        else:
            self.remote.cancel()

    def loops(self, sample: Document, doc: Document) -> bool:
        """Whether it repeats itself until it is cut off. Not if the answer that `doc` gives is as repetitive."""
        tokens, given = (each.tokens[each.supervised].tolist() for each in (sample, doc))
        return repeats_itself(tokens) and tokens[-1] not in self.params.stop_ids and not repeats_itself(given)

    def _seed(self, step: int, doc: Document) -> tuple[int, ...]:
        return self.seed, step, key_of(doc) % 2**32

    def _distinct_seeds(self, step: int, documents: Sequence[Document]) -> list[tuple[int, ...]]:
        """Numbers the copies of a document, so that each gets its own sample. This is a collective.

        They are numbered over all ranks, and in an order that does not depend on which rank holds which.
        """
        rank = self.world.rank
        own = [(self._seed(step, doc), key_of(doc.for_teacher), doc.origin) for doc in documents]
        by_rank = self.world.gather([(*each, rank, index) for index, each in enumerate(own)])
        copies: Counter[tuple[int, ...]] = Counter()
        seeds = {}
        for seed, _, _, holder, index in sorted(itertools.chain(*by_rank)):
            seeds[holder, index] = (*seed, copies[seed]) if copies[seed] else seed
            copies[seed] += 1
        return [seeds[rank, index] for index in range(len(documents))]

    def _sample(
        self,
        documents: Sequence[Document],
        seeds: Sequence[tuple[int, ...]],
        mode: ExecutionMode,
        completions: list[Completion] | None = None,
    ) -> tuple[list[Document], list[Completion]]:
        """`completions` are those that were drawn ahead."""
        prompts, samples = [self._prompt(doc) for doc in documents], []
        if completions is None:
            self.generator.sync_weights(mode)
            completions = complete_all(self.generator, self._requests(prompts, seeds), self.params)
        for prompt, completion in zip(prompts, completions, strict=True):
            # Any token after the last one puts the logits that were not finite into the loss, for the guard to see.
            tokens = (
                [*completion.tokens, int(prompt.tokens[-1])] if completion.non_finite else completion.tokens
            )
            samples.append(
                self.teachers[prompt.teacher_id]
                .with_answer(prompt, tokens)
                ._replace(origin=f"{prompt.origin} (sampled)")
            )
        return samples, completions

    def _requests(self, prompts: Sequence[Document], seeds: Sequence[tuple[int, ...]]) -> list[Request]:
        return [
            Request(prompt.tokens, self._max_new_tokens(prompt), seed)
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]

    def _prompt(self, doc: Document) -> Document:
        """The generation prompt of a chat's last answer, or the first half of plain text. In both views."""
        view = doc.teacher_view and prompt_document(doc.teacher_view.prompt)
        prompt = prompt_document(doc.prompt)._replace(
            teacher_view=view, origin=doc.origin, teacher_id=doc.teacher_id
        )
        if doc.is_prompt or len(prompt.tokens) > 1:
            return prompt
        # Plain text. Its first half is added as a sample would be, which gives the teacher the same text.
        prompt = prompt._replace(is_prompt=False)
        first_half = doc.tokens[1 : len(doc.tokens) // 2]
        return (
            self.teachers[prompt.teacher_id].with_answer(prompt, first_half.tolist())
            if len(first_half)
            else prompt
        )

    def _max_new_tokens(self, prompt: Document) -> int:
        room = min(self.max_length - len(prompt.tokens), self._teachers_room(prompt))
        return int(max(1, min(self.settings.max_new_tokens, room)))

    def _teachers_room(self, doc: Document) -> float:
        """How many more tokens fit into its teacher's context."""
        return (self.teachers[doc.teacher_id].profile.max_positions or math.inf) - len(doc.for_teacher.tokens)

    def in_batches(self, samples: list[Document]) -> Microbatches:
        """No larger than those of other steps, though the samples may be longer than the answers were. A collective."""
        size = self.batch_size
        if self.pack_length:
            batches = in_packs(samples, size * self.pack_length)
        else:
            batches = [samples[start : start + size] for start in range(0, max(1, len(samples)), size)]
        # FSDP needs as many micro-batches on every rank.
        return batches + [[] for _ in range(max(self.world.gather(len(batches))) - len(batches))]


def _to_answer(microbatches: Microbatches) -> list[Document]:
    return [doc for batch in microbatches for doc in batch if doc.is_prompt or doc.supervised.any()]


class _Ending(NamedTuple):
    length: int
    stopped: bool
    non_finite: bool
    fills_teachers_context: bool
    loops: bool
    given_length: int  # of the data's answer; 0 for a prompt


def _metrics(endings: list[_Ending]) -> dict[str, Any]:
    table = np.array(endings, dtype=np.int64).reshape(-1, len(_Ending._fields))
    lengths, stopped, non_finite, is_full, loops, given = table.T
    metrics: dict[str, Any] = {
        "completions": len(lengths),
        "empty_completions": int(stopped[lengths == 1].sum()),
    }
    if len(lengths):
        metrics["completion_length"], metrics["completion_length_std"] = (
            float(lengths.mean()),
            float(lengths.std()),
        )
        metrics["stop_rate"], metrics["loop_rate"] = float(stopped.mean()), float(loops.mean())
    if given.any():
        metrics["answer_length"] = float(given[given > 0].mean())
    if is_full.any():
        metrics["over_teacher_limit"] = int(is_full.sum())
    if non_finite.any():
        metrics["non_finite_completions"] = int(non_finite.sum())
    return metrics
