"""Private names of torchtune 0.6.1, of the data sets that it wraps, and of torchao 0.15."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torchtune
from torch import Tensor, nn
from torchao.quantization.quant_primitives import _choose_scale_float8, _quantize_affine_float8
from torchtune._recipe_registry import get_all_recipes
from torchtune.config._errors import InstantiationError
from torchtune.config._utils import _get_component_from_path
from torchtune.training._distributed import _gather_nf4_tensor


def find_component(path: str) -> Any:
    """What a `_component_` path names, found as `config.instantiate` finds it."""
    try:
        return _get_component_from_path(path)
    except (InstantiationError, ValueError) as error:
        raise LookupError(" ".join(str(error).splitlines())) from error


def stock_configs() -> dict[str, Path]:
    """The configs that `tune ls` lists."""
    folder = Path(torchtune.__file__).parent.parent / "recipes" / "configs"
    return {
        config.name: folder / config.file_path for recipe in get_all_recipes() for config in recipe.configs
    }


def wrap_attention_call(attention: nn.Module, wrap: Callable[[Any], Any]) -> None:
    """Replace the function that a `MultiHeadAttention` hands q, k and v to."""
    attention._attention_call = wrap(attention._attention_call)


def dataset_fingerprint(dataset: object) -> str | None:
    """The Hugging Face fingerprint of the data behind one of torchtune's data sets; None for any other kind."""
    return arrow_fingerprint(getattr(dataset, "_data", None))


def dataset_columns(dataset: object) -> list[str]:
    """The columns of the data behind one of torchtune's data sets; empty for any other kind."""
    return list(getattr(getattr(dataset, "_data", None), "column_names", None) or ())


def dataset_row(dataset: object, index: int) -> Any:
    """A row of the data behind one of torchtune's data sets, before it is tokenised; None for any other kind."""
    data: Any = getattr(dataset, "_data", None)
    return data[index] if arrow_fingerprint(data) and len(data) == len(dataset) else None  # type: ignore[arg-type]


def arrow_fingerprint(table: object) -> str | None:
    return getattr(table, "_fingerprint", None)


def gather_nf4(sharded: Tensor) -> Tensor:
    return _gather_nf4_tensor(sharded)


def attention_call(attention: nn.Module) -> Any:
    return attention._attention_call


def to_float8(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes to e4m3 with one scale for each block. The lower bound avoids dividing an all-zero block by 0."""
    scales = _choose_scale_float8(blocks, [1, blocks.shape[1]], hp_value_lb=1e-12)
    return quantize_to_float8(blocks, scales), scales


def quantize_to_float8(blocks: Tensor, scales: Tensor) -> Tensor:
    return _quantize_affine_float8(blocks, scales)
