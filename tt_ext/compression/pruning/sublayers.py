"""The two halves of a decoder layer, attention and the MLP, in the families that can lose width."""

import copy
from typing import Any, NamedTuple

from torch import Tensor, nn


class SublayerNames(NamedTuple):
    norm: str
    body: str
    output: str  # the body's last projection
    post_norm: str | None = None


# By whether the model is a Gemma.
SUBLAYERS = {
    False: (
        SublayerNames("input_layernorm", "self_attn", "o_proj"),
        SublayerNames("post_attention_layernorm", "mlp", "down_proj"),
    ),
    True: (
        SublayerNames("input_layernorm", "self_attn", "o_proj", "post_attention_layernorm"),
        SublayerNames("pre_feedforward_layernorm", "mlp", "down_proj", "post_feedforward_layernorm"),
    ),
}


class Sublayer(nn.Module):
    """It adds `post_norm(output(features(norm(x))))` to x. Its modules are copies that share the layer's tensors."""

    def __init__(self, block: nn.Module, block_name: str, names: SublayerNames) -> None:
        super().__init__()
        self.is_attention = names.body == "self_attn"
        self.norm, self.body = (_copy(block.get_submodule(name)) for name in (names.norm, names.body))
        self.post_norm = _copy(block.get_submodule(names.post_norm)) if names.post_norm else nn.Identity()
        self.output = self.body.get_submodule(names.output)
        self.body.set_submodule(names.output, nn.Identity())
        self.inputs = [module for module in self.body.children() if isinstance(module, nn.Linear)]
        places = {"norm": names.norm, "body": names.body, "post_norm": names.post_norm}
        places["output"] = f"{names.body}.{names.output}"
        self.names: dict[nn.Module, str] = {}  # in the model, of each module that has a weight
        for name, module in self.named_modules():
            if hasattr(module, "weight"):
                place, dot, rest = name.partition(".")
                self.names[module] = f"{block_name}.{places[place]}{dot}{rest}"

    def features(self, hidden: Tensor, arguments: dict[str, Any]) -> Tensor:
        """The input of the last projection."""
        if self.is_attention:
            return self.body(hidden_states=self.norm(hidden), **arguments)[0]
        return self.body(self.norm(hidden))

    def forward(self, hidden: Tensor, arguments: dict[str, Any]) -> Tensor:
        return hidden + self.post_norm(self.output(self.features(hidden, arguments)))


def _copy(module: nn.Module) -> Any:
    shared = [*module.parameters(), getattr(module, "config", None)]
    return copy.deepcopy(module, {id(each): each for each in shared})
