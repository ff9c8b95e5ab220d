"""Makes the fault that `guard.inject` names, for the drill. `build_run` installs it only if that key is set."""

import os
import signal
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tt_ext.attention.packed import AttentionFactory, PackedAttention
from tt_ext.config.schema import Injection
from tt_ext.data.batch import Batch
from tt_ext.data.loader import Microbatches
from tt_ext.errors import UserError
from tt_ext.guard.health import local_gradients
from tt_ext.guard.hooks import StepHook
from tt_ext.guard.tracing import map_hidden_states
from tt_ext.models.interface import CausalLM
from tt_ext.runtime import sharding

_SPIKE = 1e4
_DRIFT = 0.1  # of a slow divergence: the noise that each step adds to the trained weights


class FaultInjector(StepHook):
    def __init__(
        self, plan: Injection, student: CausalLM, teacher: CausalLM | None, replayed: list[str] | None
    ) -> None:
        """`replayed` is set only in a replay, to the documents that the run poisoned."""
        self.plan, self.student = plan, student
        self.poisoned = replayed or []  # by origin, so that it can be found when replayed alone
        self._fault: str | None = None  # in force for the batch that is running
        self._attempts = 0 if replayed is None else 1  # In a replay, a one-off fault is already past.
        self._batch: Batch
        if plan.fault == "teacher_nan" and teacher is not None:
            teacher.blocks()[0].register_forward_hook(self._corrupt_output)
        elif plan.fault == "fast_attention":
            if not student.spec.can_pack:
                raise UserError(
                    "guard.inject.fault is fast_attention, but the student runs its documents unpacked, with "
                    "transformers' own attention. Choose another fault."
                )
            student.attention = self._corrupted_attention(student.attention)
        else:
            student.blocks()[-1].register_forward_hook(self._corrupt_output)

    def before_step(self, step: int, rank: int, microbatches: Microbatches) -> Microbatches:
        self._attempts = 0
        if self._is_due(step, rank) and self.plan.fault == "poisoned_document" and microbatches[0]:
            self.poisoned = [microbatches[0][-1].origin]
        if self._is_due(step, rank) and self.plan.fault == "signal":
            os.kill(os.getpid(), signal.SIGUSR1)
        if not self._is_due(step, self.plan.rank):
            return microbatches
        # The faults below apply to every rank.
        if self.plan.fault == "divergence":
            for parameter in self.student.trainable().values():
                sharding.local(parameter).fill_(1e30)
        if self.plan.fault == "slow_divergence":
            generator = torch.Generator().manual_seed(self.plan.step + rank)
            for weight in map(sharding.local, self.student.trainable().values()):
                weight.add_(torch.randn(weight.shape, generator=generator).to(weight), alpha=_DRIFT)
        if self.plan.fault == "no_labels":
            return [[d._replace(supervised=d.supervised & False) for d in batch] for batch in microbatches]
        return microbatches

    def before_batch(self, step: int, rank: int, batch: Batch) -> None:
        is_due = self._is_due(step, rank) and not (self.plan.fault == "one_off" and self._attempts)
        self._fault, self._batch = self.plan.fault if is_due else None, batch
        if self._fault == "out_of_memory":
            raise torch.OutOfMemoryError("guard.inject.fault is out_of_memory")
        if self._fault == "hang":
            threading.Event().wait()

    def after_backward(self, step: int, ranks: Sequence[int]) -> None:
        if self.plan.fault == "gradient_inf" and any(self._is_due(step, rank) for rank in ranks):
            local_gradients(self.student.trainable().values())[-1].view(-1)[0] = torch.inf
        self._fault = None
        self._attempts += 1

    def affected_documents(self) -> list[str]:
        return self.poisoned

    def _is_due(self, step: int, rank: int) -> bool:
        return rank == self.plan.rank and 0 <= step - self.plan.step < self.plan.steps

    def _corrupt_output(self, _module: nn.Module, _args: Any, output: Any) -> Any:
        return map_hidden_states(self._corrupt_hidden_states, output)

    def _corrupt_hidden_states(self, output: Tensor) -> Tensor:
        if self._fault in ("teacher_nan", "student_nan", "one_off"):
            return output * torch.nan
        if self._fault in ("backward_nan", "spike"):
            return _ScaleGradient.apply(output, _SPIKE if self._fault == "spike" else torch.nan)
        if self._fault == "poisoned_document" and (rows := self._batch.running_rows):
            origins = [None if number is None else self._batch.documents[number].origin for number in rows]
            factors = output.new_tensor([torch.nan if origin in self.poisoned else 1 for origin in origins])
            return output * factors[:, None, None]
        if self._fault == "poisoned_document" and self._batch.documents:
            factors = output.new_full((output.shape[1], 1), torch.nan)
            by_document = self._batch.expand_index.split(self._batch.lengths)
            for doc, positions in zip(self._batch.documents, by_document, strict=True):
                if doc.origin not in self.poisoned:
                    factors[positions] = 1
            return output * factors
        return output

    def _corrupted_attention(self, backend: AttentionFactory) -> AttentionFactory:
        injector = self

        class CorruptedAttention(PackedAttention):
            @torch.compiler.disable
            def attend(self, *args: Any, **kwargs: Any) -> Tensor:
                output = backend(self.lengths).attend(*args, **kwargs)
                return output * torch.nan if injector._fault else output

        return CorruptedAttention


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient * ctx.factor, None
