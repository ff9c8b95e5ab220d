"""Prunes to each candidate shape, and keeps the one whose predictions stay closest to the teacher's."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tt_ext.compression.pruning import probe
from tt_ext.compression.pruning.candidates import kept_layers
from tt_ext.compression.pruning.layerwise import LayerwiseModel, TensorFile, Workspace, embed, run_layers
from tt_ext.compression.pruning.pruned_model import PrunedModel, Selection, Teacher
from tt_ext.compression.pruning.ranking import Importance, choose_layers, largest, measure_importance
from tt_ext.compression.pruning.refit import narrow_and_refit
from tt_ext.compression.pruning.shape import Shape
from tt_ext.config.schema import PruneConfig
from tt_ext.data.samples import Document
from tt_ext.errors import UserError

SEARCH_SHARE = 8  # Each candidate is fitted on one in this many documents.
_LOGIT_ROWS = 256


class Trial(NamedTuple):
    shape: Shape
    kl: float


@dataclass(frozen=True)
class Outcome:
    model: PrunedModel
    kl: float  # from the teacher, in nats a token, on the held-out documents
    kl_without_refit: float
    trials: list[Trial]  # empty if there was only one shape


def search_documents(count: int) -> int:
    return min(count, max(4, count // SEARCH_SHARE))


def prune_to_best_shape(
    teacher: Teacher,
    shapes: Sequence[Shape],
    fitted: Sequence[Document],
    held_out: Sequence[Document],
    settings: PruneConfig,
    workspace: Workspace,
    stack: ExitStack,
) -> Outcome:
    """The result can be read until `stack` closes."""
    original, refit = teacher.original, settings.refit
    named_layers = kept_layers(original, settings.drop_layers) if settings.drop_layers else None
    fitted_tokens, held_tokens = (
        [torch.tensor(doc.tokens).long() for doc in docs] for docs in (fitted, held_out)
    )
    probe_tokens = max(fitted_tokens, key=len)[: probe.PROBE_TOKENS]
    stack.enter_context(torch.no_grad())
    stack.enter_context(teacher.model.outer_weights())
    probe.check_runs_layerwise(teacher, probe_tokens)

    importance = None
    ranked = ["hidden_size"] if named_layers else ["hidden_size", "num_hidden_layers"]
    if any(getattr(shape, key) != getattr(original.shape, key) for shape in shapes for key in ranked):
        with workspace.phase("Ranking", len(teacher.model.blocks)):
            importance = measure_importance(teacher, fitted_tokens, workspace)
    judge = _Judge(teacher.model, held_out, held_tokens, workspace, stack)

    def cut(shape: Shape, label: str, documents: int, held: int, files: ExitStack) -> PrunedModel:
        refitted = (
            workspace.file(files, teacher.weights.stored_dtype) if refit and original.has_widths else None
        )
        pruned = PrunedModel(teacher, shape, _select(teacher, shape, importance, named_layers), refitted)
        if original.has_widths and (refit or shape[2:] != original.shape[2:]):
            with workspace.phase(label, len(teacher.model.blocks)):
                narrow_and_refit(pruned, fitted_tokens[:documents], held_tokens[:held], workspace)
        return pruned

    trials = []
    for number, shape in enumerate(shapes if len(shapes) > 1 else ()):
        with ExitStack() as files:
            counts = search_documents(len(fitted)), math.ceil(len(held_out) / 4)
            trials.append(
                Trial(shape, judge.kl(cut(shape, f"Shape {number + 1} of {len(shapes)}", *counts, files)))
            )
    best = min(trials, key=lambda trial: trial.kl).shape if trials else shapes[0]

    pruned = cut(best, "Pruning", len(fitted), len(held_out), stack)
    probe.check_equals_masked(pruned, probe_tokens)
    kl = plain_kl = judge.kl(plain := replace(pruned, refitted=None))
    if pruned.refitted is not None and not (kl := judge.kl(pruned)) < plain_kl:
        pruned, kl = plain, plain_kl
    if not math.isfinite(kl):
        raise UserError(f"With {best.changes_from(original.shape)}, the logits are not finite. Prune less.")
    return Outcome(pruned, kl, plain_kl, trials)


def _select(
    teacher: Teacher, shape: Shape, importance: Importance | None, named_layers: list[int] | None
) -> Selection:
    original, layers, hidden = teacher.original, named_layers or list(range(shape.num_hidden_layers)), None
    if (
        importance is not None
        and not named_layers
        and shape.num_hidden_layers < original.shape.num_hidden_layers
    ):
        layers = choose_layers(original, importance.layers, shape.num_hidden_layers)
    if (
        importance is not None
        and importance.hidden is not None
        and shape.hidden_size != original.shape.hidden_size
    ):
        hidden = largest(importance.hidden, shape.as_dict()["hidden_size"])
    return Selection(layers, hidden)


class _Judge:
    """Measures the forward KL on the held-out documents' supervised tokens, or on all of one that has none."""

    def __init__(
        self,
        teacher: LayerwiseModel,
        documents: Sequence[Document],
        tokens: Sequence[Tensor],
        workspace: Workspace,
        stack: ExitStack,
    ) -> None:
        self.teacher, self.tokens, self.workspace = teacher, tokens, workspace
        scored = [doc.supervised[1:] | ~doc.supervised.any() for doc in documents]
        self.positions = [torch.tensor(mask.nonzero()[0]) for mask in scored]
        self.teachers_states = self._last_states(teacher, stack)

    def kl(self, pruned: PrunedModel) -> float:
        """Infinite if it is not a number."""
        model, total = pruned.layerwise(), torch.zeros((), device=self.workspace.device)
        with ExitStack() as stack:
            stack.enter_context(model.outer_weights())
            states = self._last_states(model, stack)
            for number, (tokens, positions) in enumerate(zip(self.tokens, self.positions, strict=True)):
                both = (self.teacher, self.teachers_states[number]), (model, states[number])
                for at in positions.split(_LOGIT_ROWS):
                    wanted, found = (
                        each.logits(tokens[at], hidden[:, at]).log_softmax(-1) for each, hidden in both
                    )
                    total += torch.nn.functional.kl_div(found, wanted, reduction="sum", log_target=True)
        mean = float(total) / sum(map(len, self.positions))
        return math.inf if math.isnan(mean) else mean

    def _last_states(self, model: LayerwiseModel, stack: ExitStack) -> TensorFile:
        embed(model, self.tokens, states := self.workspace.file(stack, torch.float32))
        with self.workspace.phase("Scoring", len(model.blocks)):
            run_layers(model, range(len(model.blocks)), self.tokens, states, self.workspace)
        return states
