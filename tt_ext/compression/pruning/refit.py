"""Goes through the layers in order, choosing each one's heads and MLP channels and refitting what is left.

Each fit takes its inputs from the pruned model so far, and its targets from the teacher. So it also makes up for the
errors of earlier layers, and for the layers that are dropped after it.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from tt_ext.compression.pruning.layerwise import Workspace, embed, run_layers
from tt_ext.compression.pruning.least_squares import LinearFit, fit_gains
from tt_ext.compression.pruning.pruned_model import PrunedModel, columns_of
from tt_ext.compression.pruning.ranking import choose_inputs
from tt_ext.compression.pruning.sublayers import SUBLAYERS, Sublayer


def narrow_and_refit(
    pruned: PrunedModel, fitted: Sequence[Tensor], held_out: Sequence[Tensor], workspace: Workspace
) -> None:
    """Completes `pruned.selection`, which has its layers and hidden channels, and fills any `pruned.refitted`."""
    with ExitStack() as stack:
        _Pass(pruned, fitted, held_out, workspace, stack).run()


class _Pass:
    def __init__(
        self,
        pruned: PrunedModel,
        fitted: Sequence[Tensor],
        held_out: Sequence[Tensor],
        workspace: Workspace,
        stack: ExitStack,
    ) -> None:
        self.pruned, self.workspace, self.refitted = pruned, workspace, pruned.refitted
        self.teacher, self.original = pruned.teacher.model, pruned.teacher.original
        self.documents = [*fitted, *held_out]
        self.split = range(len(fitted)), range(len(fitted), len(self.documents))
        self.hidden, self.num_tokens = pruned.selection.hidden, sum(map(len, fitted))
        # The teacher's hidden states before and after the sublayer, and the pruned model's before it.
        self.before, self.after, self.states = (workspace.file(stack) for _ in range(3))

    def run(self) -> None:
        teacher, layers = self.teacher, self.pruned.selection.layers
        embed(teacher, self.documents, self.before)
        # If only layers go, the first ones stay as they are. The one before a dropped layer makes up for it.
        first_dropped = min(set(range(len(teacher.blocks) + 1)) - set(layers))
        whole = max(0, first_dropped - 1) if self.pruned.shape[1:] == self.original.shape[1:] else 0
        spans = list(zip(layers, [*layers[1:], len(teacher.blocks)], strict=True))[whole:]
        run_layers(teacher, range(whole), self.documents, self.before, self.workspace)
        for number in range(len(self.documents)):
            self.states[number] = self._kept(self.before[number])
        run_layers(teacher, range(whole, spans[0][0]), self.documents, self.before, self.workspace)
        for layer, following in spans:
            with teacher.layer_weights(layer):
                attention, mlp = SUBLAYERS[self.original.is_gemma]
                self._sublayer(layer, attention, ())
                self._sublayer(layer, mlp, range(layer + 1, following))
            self.workspace.on_layer()
        if self.hidden is not None and self.refitted is not None:
            self._refit_head()

    def _sublayer(self, layer: int, names: Any, dropped_after: Sequence[int]) -> None:
        block, name = self.teacher.blocks[layer], self.teacher.block_names[layer]
        teacher, student = Sublayer(block, name, names), Sublayer(block, name, names)

        def arguments(number: int) -> dict[str, Any]:
            return self.teacher.arguments(layer, self.documents[number])[2] if teacher.is_attention else {}

        for number in range(len(self.documents)):
            self.after[number] = teacher(self.before[number], arguments(number))
        run_layers(self.teacher, dropped_after, self.documents, self.after, self.workspace)

        self._cut(student)  # Only its hidden channels are chosen so far.
        inputs_changed = self.hidden is not None and self._refit_inputs(teacher, student)
        columns = self._narrow(layer, teacher, student, arguments, bool(dropped_after))
        for linear in student.inputs if inputs_changed else ():
            self._store(student, linear, self._rows(student, linear, linear.weight))
        if columns is not None and student.is_attention:
            # Attention reads its number of heads from the config, so here the dropped ones get zero weights.
            weight = student.output.weight
            zeros = weight.new_zeros(len(weight), teacher.output.in_features)
            _set(student.output, zeros.index_copy_(1, columns, weight))
        elif columns is not None:
            for linear in student.inputs:
                for kind, value in list(linear.named_parameters()):
                    _set(linear, self._rows(student, linear, value), kind)
        if names.post_norm and self.refitted is not None:
            self._refit_post_norm(student, arguments)

        for number in range(len(self.documents)):
            self.states[number] = student(self.states[number], arguments(number))
        self.before, self.after = self.after, self.before

    def _narrow(
        self,
        layer: int,
        teacher: Sublayer,
        student: Sublayer,
        arguments: Callable[[int], dict[str, Any]],
        next_is_dropped: bool,
    ) -> Tensor | None:
        """Chooses the inputs of the last projection, and refits it. Returns its kept columns, or None for all."""
        was, now = self.original.axis_sizes(self.original.shape), self.original.axis_sizes(self.pruned.shape)
        axis: Any = "q" if student.is_attention else "mlp"
        # Only MLPs correct the errors of earlier layers. With fewer tokens than channels, refitting all of them
        # raises the model's loss, so then only the one before a dropped layer is refitted.
        corrects_errors = not student.is_attention and (next_is_dropped or self.num_tokens > now["mlp"])
        is_refitted = self.refitted is not None and (self.hidden is not None or corrects_errors)
        if was[axis] == now[axis] and not is_refitted:
            return None
        output = student.output

        def pairs(number: int) -> tuple[Tensor, Tensor]:
            states = self.states[number]
            if self.original.is_gemma:  # A norm follows, so the projection cannot aim at the hidden states.
                reference = teacher.output(teacher.features(self.before[number], arguments(number)))
                targets = self._kept(reference)
            else:
                reference = self.after[number]
                targets = self._kept(reference) - states
            targets = targets if output.bias is None else targets - output.bias
            return _relative_to(reference, student.features(states, arguments(number)), targets)

        fit, columns, weight = LinearFit(pairs, *self.split), None, output.weight
        if was[axis] > now[axis]:
            damping = None if self.refitted is None else fit.damping()
            if student.is_attention:
                heads = self.pruned.selection.heads[layer] = self._choose_heads(weight, fit.gram, damping)
                columns = columns_of(heads, self.original.head_dim)
            else:
                columns = choose_inputs(weight, fit.gram, 1, 1, now["mlp"], damping)
                self.pruned.selection.mlp[layer] = columns
            _set(output, weight := weight[:, columns])
        if self.refitted is not None and (better := fit.solve(weight, columns)) is not None:
            _set(output, self._store(student, output, better))
        return columns

    def _choose_heads(self, weight: Tensor, gram: Tensor, damping: Tensor | None) -> Tensor:
        """First whole key-value groups, and then equally many heads in each."""
        head_dim, shape = self.original.head_dim, self.pruned.shape.as_dict()
        was, kept_groups = self.original.shape.as_dict(), shape["num_key_value_heads"]
        size, kept_size = (
            each["num_attention_heads"] // each["num_key_value_heads"] for each in (was, shape)
        )
        heads = torch.arange(was["num_attention_heads"], device=gram.device)
        if kept_groups < was["num_key_value_heads"]:
            heads = columns_of(choose_inputs(weight, gram, size * head_dim, 1, kept_groups, damping), size)
        if kept_size == size:
            return heads
        left = columns_of(heads, head_dim)
        damping = None if damping is None else damping[left]
        return heads[
            choose_inputs(weight[:, left], gram[left][:, left], head_dim, kept_groups, kept_size, damping)
        ]

    def _refit_inputs(self, teacher: Sublayer, student: Sublayer) -> bool:
        """The projections that read the norm have lost hidden channels. One fit serves them all."""
        if self.refitted is None or (restore := self._restoring(teacher.norm, student.norm)) is None:
            return False
        for full, linear in zip(teacher.inputs, student.inputs, strict=True):
            _set(linear, self._rounded(full.weight @ restore))
        return True

    def _restoring(self, teachers_norm: nn.Module, norm: nn.Module) -> Tensor | None:
        """The linear map from the pruned model's normed states to all channels of the teacher's."""
        fit = LinearFit(lambda n: (norm(self.states[n])[0], teachers_norm(self.before[n])[0]), *self.split)
        return fit.solve(self._kept(torch.eye(fit.cross.shape[1], device=fit.cross.device)))

    def _refit_post_norm(self, student: Sublayer, arguments: Callable[[int], dict[str, Any]]) -> None:
        def pairs(number: int) -> tuple[Tensor, Tensor]:
            states, after = self.states[number], self.after[number]
            return _relative_to(
                after, student(states, arguments(number)) - states, self._kept(after) - states
            )

        if (gains := fit_gains(pairs, *self.split)) is not None:
            norm = student.post_norm
            _set(norm, self._store(student, norm, self._with_gains(norm.weight, gains)))

    def _refit_head(self) -> None:
        """A tied head is also the embedding, so only the norm before it can change."""
        assert self.refitted is not None
        teacher, backbone = self.pruned.teacher, self.pruned.teacher.backbone
        full = backbone.module.get_submodule(teacher.final_norm)

        def norm(states: Tensor) -> Tensor:
            return torch.func.functional_call(full, {"weight": self._kept(full.weight)}, states)

        if not backbone.is_tied():
            if (restore := self._restoring(full, norm)) is not None:  # type: ignore[arg-type]
                self.refitted[f"{backbone.head_name}.weight"] = backbone.head_module().weight @ restore
            return
        gains = fit_gains(
            lambda n: (norm(self.states[n])[0], self._kept(full(self.before[n]))[0]), *self.split
        )
        if gains is not None:
            self.refitted[f"{teacher.final_norm}.weight"] = self._with_gains(self._kept(full.weight), gains)

    def _with_gains(self, weight: Any, gains: Tensor) -> Tensor:
        return (1 + weight) * gains - 1 if self.original.is_gemma else weight * gains

    def _cut(self, student: Sublayer) -> None:
        for module, name in student.names.items():
            for kind, value in list(module.named_parameters()):
                _set(module, self.pruned.cut(f"{name}.{kind}", value), kind)

    def _rows(self, student: Sublayer, linear: nn.Module, value: Tensor) -> Tensor:
        """The rows of a projection's weight or bias that feed the kept heads or MLP channels."""
        numbers = torch.arange(len(value), device=value.device)
        return value[self.pruned.cut(f"{student.names[linear]}.bias", numbers)]

    def _store(self, student: Sublayer, module: nn.Module, weight: Tensor) -> Tensor:
        assert self.refitted is not None
        self.refitted[f"{student.names[module]}.weight"] = weight
        return self._rounded(weight)

    def _rounded(self, weight: Tensor) -> Tensor:
        return weight.to(self.pruned.teacher.weights.stored_dtype).float()

    def _kept(self, values: Any) -> Tensor:
        return values if self.hidden is None else values[..., self.hidden]


def _set(module: nn.Module, value: Tensor, kind: str = "weight") -> None:
    setattr(module, kind, nn.Parameter(value, requires_grad=False))


def _relative_to(reference: Tensor, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The next norm divides each token by its size. Unscaled, a few huge tokens would decide the whole fit."""
    scale = reference[0].square().mean(-1, keepdim=True).clamp(min=1e-12).rsqrt()
    return inputs[0] * scale, targets[0] * scale
