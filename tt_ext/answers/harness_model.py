"""lm-evaluation-harness's interface to a model, over a loaded `CausalLM`. It tokenises as the harness's HFLM does.

The harness runs on rank 0 alone, so that data is loaded once, and no task can give two ranks different requests.
The other ranks wait in `follow`, and take their part of each job.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from tt_ext.data.batch import Batch
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.samples import Document, document
from tt_ext.errors import UserError
from tt_ext.generation.interface import Completion, Request, SamplingParams, stop_ids_of
from tt_ext.generation.local import local_generator
from tt_ext.models.interface import CausalLM, forward
from tt_ext.runtime.console import progress
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.world import World

_BATCH_TOKENS = 4096
_CHUNK_SIZE = 256  # tokens whose logits exist at once
_FIRST_ROUND = 32  # new tokens


class ModelFailed(Exception):
    """Carries the model's own error through the harness, so that it is not taken for a task's."""


class _Job(NamedTuple):
    items: Sequence[Any]
    sampling: SamplingParams | None = (
        None  # If so, the items are requests. Otherwise they are documents to score.
    )


class HarnessModel(TemplateLM):
    def __init__(
        self, model: CausalLM, tokenizer: HFTokenizer, world: World, mode: ExecutionMode, batch_size: int
    ) -> None:
        super().__init__()
        self._model, self._tokenizer, self._world, self._mode = model, tokenizer, world, mode
        self._batch_size, self._generator = batch_size, local_generator(model, world, mode, batch_size)
        # A document's last token is an input too, so it needs a row in a table of positions.
        self.max_length = model.spec.max_positions - model.spec.has_position_table

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.pad_id if self._tokenizer.eos_id is None else self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self._tokenizer.bos_id is None else self._tokenizer.bos_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_options: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._tokenizer.decode([self.prefix_token_id]))
        return self._tokenizer.encode(string, add_bos=add_special_tokens, add_eos=False)

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_options: Any
    ) -> list[tuple[float, bool]]:
        documents = []
        for _, context, continuation in requests:
            if len(continuation) > self.max_length:
                raise ValueError(f"an answer has more tokens than the model's {self.max_length:,} positions")
            tokens = [*(context or [self.prefix_token_id]), *continuation][-(self.max_length + 1) :]
            documents.append(document(tokens, np.arange(len(tokens)) >= len(tokens) - len(continuation)))
        return self._lead(_Job(documents))

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = True) -> list[float]:
        windows = [
            list(
                get_rolling_token_windows(
                    self.tok_encode(x.args[0]), self.prefix_token_id, self.max_length, 1
                )
            )
            for x in requests
        ]
        pairs: list[Any] = [(None, *make_disjoint_window(window)) for text in windows for window in text]
        scores = iter(self._loglikelihood_tokens(pairs))
        return [sum(next(scores)[0] for _ in text) for text in windows]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        texts: list[str] = []
        for options, alike in itertools.groupby(requests, key=lambda request: request.args[1]):
            texts += self._continue([request.args[0] for request in alike], normalize_gen_kwargs(options))
        return texts

    def _continue(self, contexts: Sequence[str], options: Any) -> list[str]:
        """A `Generator` knows no stop strings, so they are sought after each of its ever longer rounds."""
        tokenizer, until = self._tokenizer, [stop for stop in options["until"] if stop]
        limit = options["max_gen_toks"]
        if limit >= self.max_length:  # Tasks for reasoning models ask for more than a small model has.
            limit = self.max_length // 2
        prompts = [
            (self.tok_encode(x) or [self.prefix_token_id])[limit - self.max_length :] for x in contexts
        ]
        spelled = (self.tok_encode(stop, add_special_tokens=False) for stop in until)
        stops = {ids[0] for ids in spelled if len(ids) == 1 and tokenizer.decode(ids) in until}
        sampling = SamplingParams(
            temperature=float(options.get("temperature", 1.0)) if options["do_sample"] else 0.0,
            top_p=float(options.get("top_p", 1.0)),
            stop_ids=stop_ids_of(tokenizer) | stops,
        )
        written: list[list[int]] = [[] for _ in prompts]
        texts, running, length = [""] * len(prompts), list(range(len(prompts))), 0
        while running and length < limit:
            step = min(max(_FIRST_ROUND, 3 * length), limit - length)
            requests = [Request(np.array(prompts[n] + written[n]), step, seed=(n, length)) for n in running]
            asked, running, length = running, [], length + step
            for n, completion in zip(asked, self._lead(_Job(requests, sampling)), strict=True):
                written[n] += completion.tokens[:-1] if completion.stopped else completion.tokens
                whole = tokenizer.decode(written[n], skip_special_tokens=True)
                texts[n] = postprocess_generated_text(whole, until, None)
                if not completion.stopped and texts[n] == whole:
                    running.append(n)
        return texts

    def follow(self) -> None:
        """For each rank but 0. It returns when rank 0 calls `release`."""
        while job := self._world.on_main(lambda: None):
            self._run(job)

    def release(self) -> None:
        self._world.on_main(lambda: None)

    def _lead(self, job: _Job) -> list[Any]:
        try:
            return self._run(self._world.on_main(lambda: job))
        except Exception as error:
            raise ModelFailed from error

    def _run(self, job: _Job) -> list[Any]:
        own = self._generate(job.items, job.sampling) if job.sampling else self._score(job.items)
        by_index = dict(itertools.chain.from_iterable(self._world.gather(list(own))))
        return [by_index[index] for index in range(len(job.items))]

    def _generate(
        self, requests: Sequence[Request], sampling: SamplingParams
    ) -> Iterator[tuple[int, Completion]]:
        rank, size = self._world.rank, self._world.size
        own = requests[rank::size]
        ending = self._generator.generate(own, sampling)
        for index, completion in progress("Tasks", iterable=ending, total=len(own), leave=False, delay=2):
            yield rank + index * size, completion

    def _score(self, documents: Sequence[Document]) -> list[tuple[int, tuple[float, bool]]]:
        """Of each supervised part: its log-probability, and whether greedy decoding gives it."""
        world, scores = self._world, []
        batches = self._batches(documents)
        batches += [[]] * (-len(batches) % world.size)  # FSDP needs every rank in each forward pass.
        with torch.no_grad(), self._model.evaluating():
            for indices in progress(
                "Tasks", iterable=batches[world.rank :: world.size], leave=False, delay=2
            ):
                batch = Batch.of([documents[index] for index in indices], world.device)
                states = forward(self._model, batch, self._mode)
                log_probs = torch.zeros(len(batch.targets), dtype=torch.float64, device="cpu")
                is_greedy = torch.zeros(len(batch.targets), dtype=torch.bool, device="cpu")
                for start in range(0, len(batch.targets), _CHUNK_SIZE):
                    chunk = slice(start, start + _CHUNK_SIZE)
                    logits, targets = states.logits(chunk).float(), batch.targets[chunk]
                    log_probs[chunk] = logits.log_softmax(-1).gather(1, targets[:, None])[:, 0].cpu()
                    is_greedy[chunk] = (logits.argmax(-1) == targets).cpu()
                if log_probs.isnan().any():  # The harness would take the first choice for the likeliest.
                    raise UserError(
                        f"The logits of {self._model.weights.name} are not finite on evaluate.tasks. "
                        "If it overflows fp16, use dtype=bf16 or dtype=fp32. Otherwise check its weights."
                    )
                ends = itertools.accumulate((int(documents[n].supervised.sum()) for n in indices), initial=0)
                for index, span in zip(
                    indices, itertools.starmap(slice, itertools.pairwise(ends)), strict=True
                ):
                    scores.append((index, (log_probs[span].sum().item(), bool(is_greedy[span].all()))))
        return scores

    def _batches(self, documents: Sequence[Document]) -> list[list[int]]:
        """In order, so that the choices of one question stay together, and share its tokens."""
        batches: list[list[int]] = []
        tokens = 0
        for index, doc in enumerate(documents):
            if (
                not batches
                or len(batches[-1]) == self._batch_size
                or tokens + len(doc.tokens) > _BATCH_TOKENS
            ):
                batches.append([])
                tokens = 0
            batches[-1].append(index)
            tokens += len(doc.tokens)
        return batches
