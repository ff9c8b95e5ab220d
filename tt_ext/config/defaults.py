"""The defaults that depend on other keys. They are written into the config, so run.json has their values.

docs/recipes.md says what each rests on.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from tt_ext.config.blocks import teacher_configs
from tt_ext.config.schema import DEFAULT_LORA_ALPHA, DEFAULT_SCHEDULER, Config
from tt_ext.errors import UserError
from tt_ext.runtime.files import read_json

_LR_OF_ALL_WEIGHTS, LR_OF_LORA = 5e-5, 5e-4
_QAT_LR_DIVISOR = 5  # The weights have only to make up for their rounding.
# Packing leaves each prompt room for its sample, so a longer one would leave a step too few prompts.
_SAMPLES_PER_PACK, _SHORTEST_SAMPLE, _LONGEST_SAMPLE = 4, 256, 4096
_AS_IN_TORCHTUNE = {"kd_ratio": 0.5, "lr_scheduler": None, "clip_grad_norm": None}


def with_defaults(values: dict[str, Any], config: Config, overridden: Collection[str]) -> dict[str, Any]:
    """`config` is made of `values`, which has only the keys that are given."""
    defaults: dict[str, Any] = {
        # Across tokenizers, some tokens get no KD loss, and would learn nothing.
        "kd_ratio": 0.5 if any(x.alignment for x in teacher_configs(config).values()) else config.kd_ratio,
        "lr_scheduler": {"_component_": DEFAULT_SCHEDULER},
        "clip_grad_norm": config.clip_grad_norm,
    }
    if config.checkpointer is not None:  # Every config of torchtune's has one.
        defaults = dict(_AS_IN_TORCHTUNE)
    if not config.has_teacher:
        defaults["kd_ratio"] = 0.0
    # Overridden and yet not given: `~key` has removed it.
    defaults |= {key: None for key in ("lr_scheduler", "clip_grad_norm") if key in overridden}
    result = defaults | values
    if "adam" in str(config.optimizer.get("_component_")).rpartition(".")[2].lower():
        lr = config.optimizer.get("lr")
        result["optimizer"] = config.optimizer | {"lr": _learning_rate(config) if lr is None else lr}
    result["on_policy"] = {"max_new_tokens": _sample_length(config)} | (values.get("on_policy") or {})
    return result


def _learning_rate(config: Config) -> float:
    model, lr = config.model, _LR_OF_ALL_WEIGHTS
    rank, builder = model.get("lora_rank"), str(model.get("builder") or model.get("_component_"))
    adapter_alpha = _alpha_of_adapter(model.get("source"))
    if adapter_alpha or rank or "lora_" in builder.rpartition(".")[2]:
        alpha = adapter_alpha or model.get("lora_alpha", DEFAULT_LORA_ALPHA)
        alpha = 2 * rank if alpha is None and isinstance(rank, int) else alpha
        # An update grows with alpha, and hardly with the rank.
        is_large = isinstance(alpha, int | float) and alpha > DEFAULT_LORA_ALPHA
        lr = LR_OF_LORA * (DEFAULT_LORA_ALPHA / alpha if is_large else 1)
    return float(f"{lr / _QAT_LR_DIVISOR if config.qat.scheme else lr:.3g}")


def _alpha_of_adapter(source: Any) -> Any:
    """An adapter goes on with its own. One on the hub is not looked up, since loading a config downloads nothing."""
    with suppress(
        UserError, OSError, RuntimeError, AttributeError
    ):  # Set-up reports a folder that is damaged.
        folder = Path(str(source)).expanduser()
        if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
            return read_json(folder / "adapter_config.json").get("lora_alpha", 8)
    return None


def _sample_length(config: Config) -> int:
    if not isinstance(max_seq_len := config.tokenizer.get("max_seq_len"), int):
        return config.on_policy.max_new_tokens
    return min(_LONGEST_SAMPLE, max(_SHORTEST_SAMPLE, max_seq_len // _SAMPLES_PER_PACK))
