"""Compares our ways of running a loaded model with its own eager forward pass on each document alone.

It computes in fp32 whatever the weights' dtype, so that rounding cannot hide a difference. Where it cannot, as
for a pre-quantized teacher, it measures how far rounding moves this model's output, and allows for that.
Every rank runs the same passes, because FSDP gathers weights in them, and all ranks take the same decisions.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tt_ext.attention.packed import PackedAttention
from tt_ext.data.batch import Batch
from tt_ext.data.samples import Document, document
from tt_ext.errors import UserError
from tt_ext.models.backbone import scale_and_cap
from tt_ext.models.hf.architecture import (
    has_sparse_attention,
    in_one_line,
    known_packing_obstacle,
    may_use_sdpa,
    text_config_of,
)
from tt_ext.models.hf.attention import CannotPack
from tt_ext.models.hf.boundary_probe import CU_SEQLENS_NAMES, boundary_fault
from tt_ext.models.hf.passes import OwnCacheDecoder, Pass, PassOutput, packed_pass, padded_pass
from tt_ext.models.hf.recurrent import LayerCall
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.world import World

if TYPE_CHECKING:
    from tt_ext.models.hf.root import TransformersRoot

_LENGTHS = (14, 23, 17)
_FP32_TOLERANCE = 1e-4  # of each token's hidden state
_FP32_ROUNDING = 1e-5  # A matmul in fp32 is off by less than this, and one in TF32 by 3e-4.
# These packages' Triton kernels multiply fp32 in TF32, whatever torch asks for. transformers imports those installed.
_TRITON_PACKAGES, _TF32_ROUNDING = ("fla", "mamba_ssm"), 2.0**-11
# Coarser rounding throws a few tokens far off, whereas a fault moves many. So the upper quartiles are compared.
_QUANTILE, _NOISE_FACTOR = 0.75, 3
_MAX_TOLERANCE = 0.5  # Beyond it nothing could be told, so the model runs as the reference does.
# Rounding can flip a router's choice between two nearly tied experts. A real fault shows on every draw.
_DRAWS = 3


class ProbeResult(NamedTuple):
    packing_obstacle: str | None
    can_pad: bool  # whether documents may be the rows of one padded batch
    has_own_cache: bool  # whether `OwnCacheDecoder` is exact
    boundary_fault: str | None = None  # why recurrent layers that pack do not get the document boundaries


class Probe:
    def __init__(self, root: "TransformersRoot", world: World) -> None:
        self.root, self.spec, self.label, self.world = (
            root,
            root.spec,
            root.backbone.settings.weights.name,
            world,
        )
        # For a model that cannot compute in fp32.
        self.run_mode = ExecutionMode(precision="fp16" if root.dtype == torch.float16 else "stored")
        self.mode = ExecutionMode(precision="fp32") if root.can_upcast else self.run_mode
        self._references: dict[int, Tensor] = {}
        self._noise: dict[int, float] = {}
        self._rounding: float | None = None  # the relative error of an operation, unless it is that of fp32

    def run(self) -> ProbeResult:
        """Also sets the root's own attention, its head's scale and soft cap, and which layers get boundaries."""
        root = self.root
        self._check_that_it_runs()
        self._rounding = self._measure_rounding()
        self._measure_head()
        if not self._succeeds(self._future_is_hidden):
            raise self._refusal(
                "it is not causal: a token's hidden state changes with the tokens after it",
                "Use a decoder-only model; an encoder needs is_decoder = true in its config.json",
            )
        self._check_router_loss()
        obstacle = known_packing_obstacle(root.module) or self._packing_obstacle()
        can_use_kv_cache = obstacle is None and not root.recurrent.layers
        if can_use_kv_cache and self.spec.max_packed_length is None:
            return ProbeResult(None, can_pad=False, has_own_cache=False)
        fault = self._choose_boundaries() if obstacle is None and root.recurrent.layers else None
        if may_use_sdpa(root.module) and self._succeeds(
            lambda draw: self._own_attention_matches(draw, "sdpa", padded=False)
        ):
            root.own_attention = "sdpa"
        chosen = root.own_attention
        can_pad = not has_sparse_attention(root.module) and self._succeeds(
            lambda draw: self._own_attention_matches(draw, chosen, padded=True)
        )
        has_own_cache = not can_use_kv_cache and self._succeeds(self._own_cache_matches)
        return ProbeResult(obstacle, can_pad, has_own_cache, fault)

    def _check_that_it_runs(self) -> None:
        for mode in dict.fromkeys([self.mode, self.run_mode]):  # Some fused kernels take no fp32.
            self.mode, self._references, failure = mode, {}, None
            try:
                if not self._reference(0).isfinite().all():
                    failure = "its hidden states are not finite"
            except Exception as error:
                failure = in_one_line(error)
            if not (failure := next(filter(None, self.world.gather(failure)), None)):
                return
        is_quantized = any(hasattr(module, "quantizers") for module in self.root.modules())
        hint = "It may read a quantized weight directly: set its quantize to null"
        raise self._refusal(
            f"its forward pass fails on plain token ids ({failure})",
            hint if is_quantized else "Use another model",
        )

    def _measure_rounding(self) -> float | None:
        if self.mode.precision != "fp32" and self.root.dtype != torch.float32:
            return torch.finfo(self.root.dtype).eps / 2
        if self.root.recurrent.layers and any(package in sys.modules for package in _TRITON_PACKAGES):
            return _TF32_ROUNDING
        # A library's own environment variable can force TF32, whatever torch asks for.
        x = torch.randn(256, 256, generator=torch.Generator().manual_seed(0), device="cpu")
        on_device = x.to(self.world.device)
        errors = _errors(
            F.linear(on_device, on_device.flip(1)).cpu(), F.linear(x.double(), x.double().flip(1))
        )
        error = max(self.world.gather(float(errors.mean())))
        if error < _FP32_ROUNDING:
            # A quantizer's layers may round their inputs, and so make a large difference of a small one.
            return None if self.root.can_upcast else _FP32_ROUNDING
        return error

    def _measure_head(self) -> None:
        """Gives the model known values as its head's output, and sees what logits it makes of them."""
        root, tiny, huge = self.root, 2.0**-14, 2.0**20
        given = torch.linspace(-60, 60, self.spec.vocab_size, device=self.world.device)
        given[:2] = given.new_tensor([tiny, huge])
        root.stand_in_logits = given
        logits = self._run([self._unpacked(self._documents(0)[0])]).model_output.logits.flatten().float()
        root.stand_in_logits = None
        if logits.shape == given.shape and logits[0] > 0:
            scale, largest = float(logits[0]) / tiny, float(logits[1])
            soft_cap = float(f"{largest:.7g}") if largest < scale * huge / 2 else None
            scale = 1.0 if abs(scale - 1) < 1e-6 else float(f"{scale:.7g}")
            if torch.allclose(scale_and_cap(given, scale, soft_cap), logits, rtol=1e-5, atol=1e-6):
                root.logit_scale, root.soft_cap = scale, soft_cap
                return
        raise self._refusal("it changes its head's logits by more than a scale and a soft cap")

    def _check_router_loss(self) -> None:
        if self.spec.router_loss_coef is None:
            return
        output = self.root([self._unpacked(self._documents(0)[0])], self.mode, with_router_loss=True)
        own = output.model_output.aux_loss
        if output.router_loss is None or not torch.allclose(output.router_loss, own, rtol=1e-3):
            raise self._refusal("tt_ext cannot reproduce its router loss", "It can still be the teacher")

    def _future_is_hidden(self, draw: int) -> bool:
        tokens, others = self._documents(draw)[0].tokens, self._documents(draw + _DRAWS)[0].tokens
        kept = len(tokens) // 2
        changed = _all_supervised(np.concatenate([tokens[:kept], others[kept:]]))
        return self._is_close(
            self._run([self._unpacked(changed)]).hidden[:kept], self._reference(draw)[:kept], draw
        )

    def _packing_obstacle(self) -> str | None:
        obstacle = None
        try:
            if not self._documents_are_isolated():
                obstacle = "its layers carry state from one document into the next"
        except CannotPack as error:
            obstacle = str(error)
        except Exception:  # Most often it treats our mask as a tensor.
            obstacle = "its attention works only with transformers' own masks"
        if obstacle := next(filter(None, self.world.gather(obstacle)), None):
            return obstacle
        if not self._succeeds(self._packing_matches):
            return "a packed sequence does not reproduce its own forward pass"
        return None

    def _choose_boundaries(self) -> str | None:
        """Gives them to each class of recurrent layer that keeps to them. Returns why any other does not."""
        recurrent, first_faults = self.root.recurrent, dict[type, str]()
        for name in CU_SEQLENS_NAMES:
            layers = [layer for layer in recurrent.layers if type(layer) not in recurrent.cu_seqlens_names]
            faults = self._boundary_faults(layers, name) if layers else {}
            recurrent.cu_seqlens_names |= {type(layer): name for layer in layers if type(layer) not in faults}
            first_faults = {kind: first_faults.get(kind, fault) for kind, fault in faults.items()}
        if recurrent.cu_seqlens_names and not self._succeeds(self._packing_matches):
            recurrent.cu_seqlens_names.clear()
            return "the model does not reproduce its own forward pass"
        return next(iter(first_faults.values()), None)

    def _boundary_faults(self, layers: Sequence[torch.nn.Module], cu_seqlens_name: str) -> dict[type, str]:
        """Each layer is checked inside a pass, where its weights are gathered, and in the run's own precision."""
        one, is_trained = self._unpacked(self._documents(0)[1]), bool(self.root.backbone.trainable())
        faults: dict[str, str] = {}

        def check(layer: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self.world.watchdog.progress("checking a model")
            call, kind = LayerCall(layer.forward, args, kwargs, one.tokens.shape), type(layer).__name__
            if kind not in faults and (fault := boundary_fault(layer, call, cu_seqlens_name, is_trained)):
                faults[kind] = fault

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(check, with_kwargs=True))
            self.root([one], self.run_mode)
        on_any_rank = {kind: fault for own in self.world.gather(faults) for kind, fault in own.items()}
        return {
            kind: on_any_rank[kind.__name__] for kind in map(type, layers) if kind.__name__ in on_any_rank
        }

    def _documents_are_isolated(self) -> bool:
        """NaN in the first document reaches the second through any leak, however weak the leak is."""
        documents = self._documents(0)[:2]
        length = len(documents[0].tokens)

        def poison(_module: torch.nn.Module, _args: object, output: Tensor) -> Tensor:
            return output.index_fill(1, torch.arange(length, device=output.device), torch.nan)

        with self.root.module.get_input_embeddings().register_forward_hook(poison):
            return bool(self._run_packed(documents)[length - 1 :].isfinite().all())

    def _packing_matches(self, draw: int) -> bool:
        return self._is_close(self._run_packed(self._documents(draw)), self._reference(draw), draw)

    def _own_attention_matches(self, draw: int, implementation: str, padded: bool) -> bool:
        documents, expected = self._documents(draw), self._reference(draw)
        groups = [[0, 1, 2]] if padded else [[0], [1], [2]]
        passes = [padded_pass(documents, group, self.world.device) for group in groups]
        return self._is_close(self._run(passes, implementation).hidden, expected, draw)

    def _own_cache_matches(self, draw: int) -> bool:
        """Starts three tokens before each document's end, and goes on without the first document."""
        rows = [doc.tokens for doc in self._documents(draw)]
        expected = self._reference(draw).split([len(row) - 1 for row in rows])
        decoder = OwnCacheDecoder(self.root, [row[:-3] for row in rows], self.mode, self.world.device)
        found = [decoder.start()[1:]]
        decoder.keep([1, 2])
        for index in (-3, -2):
            found.append(
                decoder.append(torch.tensor([int(row[index]) for row in rows[1:]], device=self.world.device))
            )
        return self._is_close(
            torch.stack(found, dim=1), torch.stack([hidden[-3:] for hidden in expected[1:]]), draw
        )

    def _succeeds(self, test: Callable[[int], bool]) -> bool:
        for draw in range(_DRAWS):
            try:
                has_passed = test(draw)
            except Exception:  # The model does not support this way of running it.
                has_passed = False
            if all(self.world.gather(has_passed)):
                return True
        return False

    def _documents(self, draw: int) -> list[Document]:
        """Three documents of ordinary tokens. The last two share a prefix."""
        model, spec = self.root.module, self.spec
        fields = model.config.to_dict() | text_config_of(model).to_dict()
        special = [value for name, value in fields.items() if "token_i" in name and type(value) is int]
        ordinary = np.setdiff1d(np.arange(spec.vocab_size // 8, spec.vocab_size // 2), special)
        longest = min(spec.max_positions, spec.max_packed_length or spec.max_positions)
        rng = np.random.RandomState(draw)
        rows = [rng.choice(ordinary, min(length, longest), replace=False) for length in _LENGTHS]
        shared = len(rows[2]) // 2
        rows[2][:shared] = rows[1][:shared]
        return [_all_supervised(row) for row in rows]

    def _reference(self, draw: int) -> Tensor:
        if draw not in self._references:
            self._references[draw] = self._run([self._unpacked(doc) for doc in self._documents(draw)]).hidden
        return self._references[draw]

    def _rounding_noise(self, draw: int, rounding: float) -> float:
        """How far the output moves if the embeddings are off by one rounding, which changes all later ones."""

        def nudge(_module: torch.nn.Module, _args: object, output: Tensor) -> Tensor:
            signs = np.random.RandomState(draw).choice([-1.0, 1.0], output.shape)
            return (output * torch.from_numpy(1 + rounding * signs).to(output.device)).to(output.dtype)

        if draw not in self._noise:
            with self.root.module.get_input_embeddings().register_forward_hook(nudge):
                nudged = self._run([self._unpacked(doc) for doc in self._documents(draw)]).hidden
            self._noise[draw] = float(_errors(nudged, self._reference(draw)).quantile(_QUANTILE))
        return self._noise[draw]

    def _unpacked(self, doc: Document) -> Pass:
        return padded_pass([doc], [0], self.world.device)

    def _run_packed(self, documents: Sequence[Document]) -> Tensor:
        batch = Batch.of(documents, self.world.device)
        return self._run([packed_pass(batch, batch.layout(PackedAttention(batch.lengths)))]).hidden

    def _run(self, passes: Sequence[Pass], implementation: str = "eager") -> PassOutput:
        root, chosen = self.root, self.root.own_attention
        root.own_attention = implementation
        self.world.watchdog.progress("checking a model")
        try:
            return root(passes, self.mode)
        finally:
            root.own_attention = chosen

    def _is_close(self, found: Tensor, expected: Tensor, draw: int) -> bool:
        errors = _errors(found, expected)
        if self._rounding is None:
            return bool((errors <= _FP32_TOLERANCE).all())
        noise = self._rounding_noise(draw, self._rounding)
        tolerance = np.clip(_NOISE_FACTOR * noise, _FP32_TOLERANCE, _MAX_TOLERANCE)
        return bool(errors.isfinite().all() and errors.quantile(_QUANTILE) <= tolerance)

    def _refusal(self, reason: str, hint: str = "Use another model") -> UserError:
        name = type(self.root.module).__name__
        return UserError(f"{self.label} ({name}) cannot be used, because {reason}. {hint}.")


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    """Of each token's hidden state, relative to its norm."""
    found, expected = found.float(), expected.float()
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)


def _all_supervised(tokens: np.ndarray) -> Document:
    return document(tokens, np.arange(len(tokens)) > 0)
