"""Lets the fault injector, the tracer and the profiler follow a step, so that the step knows none of them."""

from collections.abc import Sequence

from tt_ext.data.batch import Batch
from tt_ext.data.loader import Microbatches


class StepHook:
    """Override the methods that you need. A step that the guard reruns calls all but `before_step` again."""

    def before_step(self, step: int, rank: int, microbatches: Microbatches) -> Microbatches:
        return microbatches

    def before_batch(self, step: int, rank: int, batch: Batch) -> None:
        pass

    def after_batch(self) -> None:
        pass

    def after_backward(self, step: int, ranks: Sequence[int]) -> None:
        """After the last micro-batch. `ranks` are those whose batches this process ran."""

    def affected_documents(self) -> list[str]:
        """The origins of the documents that it has tampered with, for the incident."""
        return []
