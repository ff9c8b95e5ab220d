"""Several PEFT adapters on one frozen base model, of which one is active at a time.

Each computes what it would if it were loaded alone. An adapter that changes anything but linear layers, such as
one with `modules_to_save` or trained token rows, needs weights of its own and is not taken.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tt_ext.models.adapters import PeftAdapter
from tt_ext.models.lora import LoraSettings, adapted_linear, add_factors, features_of, merge
from tt_ext.models.quantize import QuantizableLinear, is_linear, is_transposed, must_stay_exact
from tt_ext.models.weights import row_blocks
from tt_ext.runtime.torch_internals import allow_recompiles

if TYPE_CHECKING:
    from tt_ext.models.backbone import Backbone


class _Factors(nn.Module):
    """One adapter's tensors for one layer, named as in `LoRALinear`."""

    def __init__(self, layer: Any, settings: LoraSettings, dtype: torch.dtype) -> None:
        super().__init__()
        add_factors(self, *features_of(layer), settings)
        self.dropout = nn.Identity()
        self.to(dtype).requires_grad_(False)


class MultiLoRALinear(QuantizableLinear):
    """A frozen linear layer with the factors of each adapter that targets it."""

    active: nn.Module | None = None

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.weight, self.bias, self.fan_in_fan_out = base.weight, base.bias, is_transposed(base)
        self.in_features, self.out_features = features_of(base)
        self.adapters = nn.ModuleDict()

    def forward(self, x: Tensor) -> Tensor:
        return self.base_linear(x, self.bias) if self.active is None else adapted_linear(self, self.active, x)


class SharedAdapters:
    def __init__(self) -> None:
        # By the caller's name: the adapter, and its name for each module of the model that it adapts.
        self._adapters: dict[str, tuple[PeftAdapter, dict[str, str]]] = {}
        self._keys: dict[str, str] = {}  # in each `adapters`, which cannot take just any name
        self._layers: list[MultiLoRALinear] = []
        self._on_head = nn.ModuleDict()
        self._active: str | None = None
        # By the name of one of the model's parameters: the adapter that has it, and its name there.
        self.sources: dict[str, tuple[PeftAdapter, str]] = {}

    def add(self, backbone: "Backbone", name: str, adapter: PeftAdapter) -> bool:
        """Only takes note of it, or returns False. `attach` changes the model."""
        if name in self._adapters:
            raise ValueError(f"There is an adapter named {name!r} already.")
        if (modules := _adapted_modules(backbone, adapter)) is None:
            return False
        self._adapters[name], self._keys[name] = (adapter, modules), str(len(self._keys))
        return True

    def attach(self, backbone: "Backbone") -> None:
        """On the meta device, before quantizing."""
        root, layers = backbone.module, dict[str, MultiLoRALinear]()
        for name, (adapter, modules) in self._adapters.items():
            key = self._keys[name]
            for module, in_adapter in modules.items():
                settings = adapter.layers[in_adapter]
                if module == backbone.head_name:
                    # In fp32, like the merge that they are for.
                    factors = _Factors(backbone.head_module(), settings, torch.float32)
                    root.head_adapters, self._on_head[key], prefix = self._on_head, factors, "head_adapters"
                else:
                    if module not in layers:
                        layers[module] = MultiLoRALinear(root.get_submodule(module))
                        root.set_submodule(module, layers[module])
                    factors = _Factors(layers[module], settings, layers[module].weight.dtype)
                    layers[module].adapters[key], prefix = factors, f"{module}.adapters"
                for tensor, _ in factors.named_parameters():
                    self.sources[f"{prefix}.{key}.{tensor}"] = adapter, f"{in_adapter}.{tensor}"
        self._layers = list(layers.values())
        if self._adapters:
            allow_recompiles(32 + 4 * len(self._adapters))  # Other ranks or targets need other graphs.

    @contextmanager
    def using(self, name: str | None) -> Iterator[None]:
        before = self._active
        self._activate(None if name is None else self._keys[name])
        try:
            yield
        finally:
            self._activate(before)

    def merged_head(self, weight: Tensor) -> Tensor | None:
        """A copy of the head's weight with the active adapter merged in. None if that leaves the head alone.

        A teacher's head must be one matrix, since a cache stores it.
        """
        if self._active is None or self._active not in self._on_head:
            return None
        factors: Any = self._on_head[self._active]
        a, b, merged = factors.lora_a.weight, factors.lora_b.weight, torch.empty_like(weight)
        for rows in row_blocks(len(weight)):
            magnitude = factors.magnitude[rows] if factors.settings.use_dora else None
            merged[rows] = merge(weight[rows], a, b[rows], factors.scaling, magnitude)
        return merged

    def _activate(self, key: str | None) -> None:
        self._active = key
        for layer in self._layers:
            # Not by `setattr`, which would register the module, and so its parameters, a second time.
            vars(layer)["active"] = layer.adapters[key] if key is not None and key in layer.adapters else None


def _adapted_modules(backbone: "Backbone", adapter: PeftAdapter) -> dict[str, str] | None:
    """From the model's name for each to the adapter's. None if the adapter cannot share this base."""
    root, naming = backbone.module, backbone.checkpoint.adapter_naming(adapter)
    linears = {name: module for name, module in root.named_modules() if is_linear(module)}
    linears[backbone.head_name] = backbone.head_module()
    modules = {name: naming.of_module(name) for name in linears if naming.of_module(name) in adapter.layers}
    # Alone, LoRA on a layer has it quantized, though the base model keeps that layer exact.
    if backbone.settings.quantize and any(map(must_stay_exact, modules)):
        return None
    if backbone.head_name in modules and adapter.config.get("ensure_weight_tying"):
        return None
    others = {name: shape for name, shape in adapter.shapes.items() if name not in naming.unused}
    for module, in_adapter in modules.items():
        factors = _Factors(linears[module], adapter.layers[in_adapter], backbone.dtype)
        for tensor, parameter in factors.named_parameters():
            if others.pop(f"{in_adapter}.{tensor}", None) != tuple(parameter.shape):
                return None
    # PEFT also saves the embeddings and the head if it adapts either. They are harmless if they are the base's.
    owners = {
        backbone.embedding_name: root.get_submodule(backbone.embedding_name),
        backbone.head_name: backbone.head_module(),
    }
    copies = {
        f"{naming.of_module(owner)}.{kind}": (f"{owner}.{kind}", tuple(parameter.shape))
        for owner, module in owners.items()
        for kind, parameter in module.named_parameters(recurse=False)
    }
    if any(
        name not in copies or copies[name][1] != others[name] or adapter.trains_in_full(name)
        for name in others
    ):
        return None
    return modules if all(_is_copy(backbone, copies[name][0], adapter, name) for name in others) else None


def _is_copy(backbone: "Backbone", name: str, adapter: PeftAdapter, in_adapter: str) -> bool:
    """It downloads the base model's weights."""
    backbone.checkpoint.check()
    return all(
        torch.equal(backbone.checkpoint.read(name, rows).float(), adapter.read(in_adapter, rows).float())
        for rows in row_blocks(adapter.shapes[in_adapter][0])
    )
