"""From the `prune` block to the shapes that are tried. It reads no weight."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator

import numpy as np

from tt_ext.compression.pruning.shape import FAMILIES, Original, Shape
from tt_ext.compression.schemes import GGUF_SCHEMES
from tt_ext.config.counts import MULTIPLES, parse_count
from tt_ext.config.schema import PruneConfig, QatConfig
from tt_ext.errors import UserError

_TOLERANCE = 0.04  # how far below `prune.params` a shape may be, if any is that close
_CUT_KEYS = ("intermediate_size", "hidden_size", "num_attention_heads", "num_hidden_layers")
# Shares of each of `_CUT_KEYS`: the most that a search removes, and the most that Minitron advises for one round.
_LARGEST_CUTS = np.array([0.75, 0.5, 0.5, 0.5])
_ADVISED_CUTS = np.array([0.4, 0.4, 0.4, 0.2])
# How the candidates divide the cut among `_CUT_KEYS`.
_MIXES = np.array(
    [(1, 0, 0, 0), (1, 0, 0, 0.6), (0, 0, 0, 1), (1, 0, 0.7, 0), (1, 0.6, 0, 0), (1, 0.5, 0.6, 0.3)]
)


def shapes_to_try(original: Original, prune: PruneConfig, qat: QatConfig) -> list[Shape]:
    given = _checked(original, prune.exact_shape) | _depth_without(original, prune)
    if prune.params is None:
        shape = original.shape._replace(**given)
        if shape == original.shape:
            raise UserError(
                f"{original.label} has that shape already, so there is nothing to prune. Lower a size."
            )
        check_shape(original, shape, qat)
        return [shape]
    target = target_params(prune.params, original.params)
    sizes = {
        shape: planned_params(original, shape, prune) for shape in _friendly_shapes(original, given, qat)
    }
    if not sizes:
        if given:
            check_shape(original, original.shape._replace(**given), qat)
        raise UserError(
            f"{original.label} has no smaller shape that suits these settings. Give an exact shape."
        )
    if not min(sizes.values()) <= target < original.params:
        limit = "" if original.has_widths else f" Only {FAMILIES} can also lose width."
        raise UserError(
            f"prune.params is {in_words(target)}, but {original.label} has {in_words(original.params)} parameters, "
            f"and can be pruned to between {in_words(min(sizes.values()), math.ceil)} and "
            f"{in_words(max(sizes.values()), math.ceil)}{' with the sizes that are set' if given else ''}.{limit}\n"
            "Choose a size in that range. For a smaller one, give an exact shape, or distil into a small model."
        )
    least = min((1 - _TOLERANCE) * target, max(size for size in sizes.values() if size <= target))
    # Of those that differ only in the MLP, the widest.
    close = sorted(shape for shape, size in sizes.items() if least <= size <= target)
    widest = {shape._replace(intermediate_size=None): shape for shape in close}
    return _varied(original, list(widest.values()), prune.candidates)


def target_params(value: str | float, original: int) -> int:
    text = str(value).strip()
    if (number := parse_count(text.removesuffix("%"))) is not None:
        if text.endswith("%"):
            return round(original * float(number) / 100)
        if number < 1:
            return round(original * float(number))
        if number >= 1000:
            return round(number)
    raise UserError(
        f"prune.params is '{value}'. Give a size such as 3B, 1.5B or 300M, or a share to keep, such as 0.8 or 80%."
    )


def in_words(params: int, rounding: Callable[[float], int] = round) -> str:
    """Three digits, in a form that `prune.params` reads."""
    unit, scale = next((u, s) for u, s in reversed(MULTIPLES.items()) if params >= s or s == 1)
    step = 10 ** max(0, len(str(params)) - 3)
    return f"{rounding(params / step) * step / scale:g}{unit.upper()}"


def is_past_advice(original: Original, shape: Shape) -> bool:
    return bool((_cuts(original, shape) > _ADVISED_CUTS + 1e-9).any())


def serving_obstacle(original: Original, shape: Shape) -> str | None:
    """Why llama.cpp could not run a shape that transformers runs."""

    def has_usual_heads(of: Shape) -> bool:
        return original.axis_sizes(of)["q"] == of.hidden_size

    if original.has_derived_head_dim and has_usual_heads(original.shape) and not has_usual_heads(shape):
        return (
            f"llama.cpp runs a {original.model_type} model only if hidden_size is {original.head_dim} times "
            f"num_attention_heads{', and so does vLLM' * (original.model_type == 'qwen2')}"
        )
    return None


def kept_layers(original: Original, dropped: Collection[int]) -> list[int]:
    return [layer for layer in range(original.shape.num_hidden_layers) if layer not in dropped]


def planned_params(original: Original, shape: Shape, prune: PruneConfig) -> int:
    return original.params_of(shape, kept_layers(original, prune.drop_layers) if prune.drop_layers else ())


def _depth_without(original: Original, prune: PruneConfig) -> dict[str, int]:
    if not (dropped := prune.drop_layers):
        return {}
    count, kept = original.shape.num_hidden_layers, kept_layers(original, dropped)
    if not 0 < len(kept) == count - len(dropped):
        raise UserError(
            f"prune.drop_layers is {dropped}, but {original.label} has the layers 0 to {count - 1}. "
            "Name each at most once, and keep at least one."
        )
    if prune.num_hidden_layers not in (None, len(kept)):
        raise UserError(
            f"prune.drop_layers keeps {len(kept)} layers, but prune.num_hidden_layers is "
            f"{prune.num_hidden_layers}. Set only one of them."
        )
    if not original.may_keep(kept):
        raise UserError(
            f"Without the layers {dropped}, {original.label} would lose the pattern in which its kinds of layers "
            f"follow one another. Set prune.num_hidden_layers={len(kept)} instead, which keeps it."
        )
    return {"num_hidden_layers": len(kept)}


def _checked(original: Original, given: dict[str, int]) -> dict[str, int]:
    """With both numbers of heads, if either is given."""
    was = original.shape.as_dict()
    for key, value in given.items():
        if key not in was:
            raise UserError(
                f"prune.{key} is set, but {original.label} ({original.model_type}) can only lose whole layers: "
                f"tt_ext narrows {FAMILIES}. Set prune.num_hidden_layers or prune.params."
            )
        if value > was[key]:
            raise UserError(f"prune.{key} is {value}, but {original.label} has only {was[key]}. Lower it.")
    if not given.keys() & {"num_attention_heads", "num_key_value_heads"}:
        return given
    kv_heads, group = was["num_key_value_heads"], was["num_attention_heads"] // was["num_key_value_heads"]
    pairs = [(kv_heads * size, kv_heads) for size in range(1, group + 1)]
    pairs += [(kept * size, kept) for size in range(group, 0, -1) for kept in range(1, kv_heads)]
    pairs = [pair for pair in pairs if given.get("num_key_value_heads") in (None, pair[1])]
    heads = given.get("num_attention_heads", max(pairs)[0])
    if (pair := next((pair for pair in pairs if pair[0] == heads), None)) is None:
        raise UserError(
            f"prune.num_attention_heads is {heads}, but each key-value head must keep equally many, and "
            f"{original.label} has {kv_heads} with {group} each. Choose from: "
            f"{', '.join(map(str, sorted({pair[0] for pair in pairs})))}."
        )
    return given | {"num_attention_heads": pair[0], "num_key_value_heads": pair[1]}


def check_shape(original: Original, shape: Shape, qat: QatConfig) -> None:
    layers = range(shape.num_hidden_layers)
    original.config_of(shape, layers)
    if not original.has_widths:
        return
    sizes, block = original.axis_sizes(shape), _block_size(qat)
    widths = {"hidden_size": sizes["hidden"], "intermediate_size": sizes["mlp"]}
    for name, width in (widths | {"num_attention_heads times head_dim": sizes["q"]}).items():
        if width % block:
            raise UserError(
                f"{name} would be {width}, but qat.scheme={qat.scheme} needs a multiple of {block}. Choose one."
            )
    if qat.scheme in GGUF_SCHEMES and (obstacle := serving_obstacle(original, shape)):
        raise UserError(f"qat.scheme is {qat.scheme}, but {obstacle}. Lower both alike, or neither.")


def _block_size(qat: QatConfig) -> int:
    return {None: 1, "nvfp4": 16}.get(qat.scheme, qat.group_size or 32)


def _friendly_shapes(original: Original, given: dict[str, int], qat: QatConfig) -> Iterator[Shape]:
    """Every smaller shape with the `given` sizes that transformers, llama.cpp and GPU kernels take well."""
    was = original.shape.as_dict()

    def sizes(key: str, step: int = 1) -> list[int]:
        least = was[key] * (1 - _LARGEST_CUTS[_CUT_KEYS.index(key)])
        return (
            [given[key]]
            if key in given
            else [was[key], *range(math.ceil(least / step) * step, was[key], step)]
        )

    depths = sizes("num_hidden_layers")
    if not original.has_widths:
        yield from (Shape(depth) for depth in depths if depth < was["num_hidden_layers"])
        return
    block = _block_size(qat)
    hidden_sizes, mlp_sizes = (
        sizes(key, _step(was[key], block)) for key in ("hidden_size", "intermediate_size")
    )
    kv_heads = was["num_key_value_heads"]
    if "num_attention_heads" in given:
        head_counts = [(given["num_attention_heads"], given["num_key_value_heads"])]
    elif kv_heads < was["num_attention_heads"]:
        head_counts = [(heads, kv_heads) for heads in sizes("num_attention_heads", kv_heads)]
    else:  # Each head has its own keys. Multiples of four can still be divided among GPUs.
        head_counts = [(heads, heads) for heads in sizes("num_attention_heads", 4 if kv_heads >= 16 else 1)]
    for hidden, heads in itertools.product(hidden_sizes, head_counts):
        widths = Shape(depths[0], hidden, mlp_sizes[0], *heads)
        try:
            check_shape(
                original, widths._replace(intermediate_size=max(mlp_sizes, key=lambda x: x % block == 0)), qat
            )
        except UserError:
            continue
        if serving_obstacle(original, widths) is None or given.keys() >= {
            "hidden_size",
            "num_attention_heads",
        }:
            shapes = (
                Shape(depth, hidden, mlp, *heads) for depth in depths for mlp in mlp_sizes if mlp % block == 0
            )
            yield from (shape for shape in shapes if shape != original.shape)


def _step(width: int, block: int) -> int:
    """GPU tiles suit multiples of 128, and llama.cpp's K-quants need 256. A narrow model needs finer steps."""
    steps = [step for step in (256, 128) if step <= width // 16] + [
        s for s in (64, 32, 16, 8) if s <= width // 4
    ]
    return math.lcm(block, next((step for step in steps if width % step == 0), steps[0] if steps else 1))


def _cuts(original: Original, shape: Shape) -> np.ndarray:
    was, now = original.shape.as_dict(), shape.as_dict()
    return np.array([1 - now[key] / was[key] if key in was else 0.0 for key in _CUT_KEYS])


def _varied(original: Original, shapes: list[Shape], count: int) -> list[Shape]:
    """For each mix in turn, the shape that is most like it. A deep cut tries the even mixes first."""
    cuts = np.array([_cuts(original, shape) for shape in shapes])
    likeness = (cuts / np.linalg.norm(cuts, axis=1, keepdims=True)) @ _MIXES.T
    by_mix = likeness.argsort(0, kind="stable")[::-1]  # [rank, mix]

    def excess(index: int) -> float:
        return float(np.maximum(cuts[index] - _ADVISED_CUTS, 0).max().round(1))

    order = dict.fromkeys(index for row in by_mix.tolist() for index in sorted(row, key=excess))
    return [shapes[index] for index in list(order)[:count]]
