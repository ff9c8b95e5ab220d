"""The README.md of an exported model, in the hub's model card format."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from tt_ext.config.secrets import safe_settings
from tt_ext.errors import UserError
from tt_ext.models.hf.architecture import auto_class
from tt_ext.report.metrics import MetricsFile
from tt_ext.report.run_folder import RUN_FORMAT_VERSION
from tt_ext.runtime import files
from tt_ext.runtime.console import printable
from tt_ext.runtime.files import FolderLost
from tt_ext.runtime.hub import is_hub_model
from tt_ext.runtime.logging import logger
from tt_ext.teacher.routing import from_record

_USAGE = """\
```python
from transformers import {imports}

generator = pipeline("text-generation", model={model}, tokenizer="PATH_OR_HUB_ID")
print(generator({prompt}, max_new_tokens=128{options})[0]["generated_text"])
```"""
_CHAT_PROMPT = '[{"role": "user", "content": "Why is the sky blue?"}]'
_TEXT_PROMPT = '"The sky is blue because"'
_ADAPTER_ADVICE = (
    "Load it unmerged, or merge it in fp32: merging into bf16 weights rounds a small update away. "
    "For a server, use the merged model that `tt-ext export` writes."
)
_UNROUNDED_ADAPTER = (
    "It was trained to be merged and then rounded. Without that rounding it is not the trained model: use the one "
    "that `tt-ext export` writes."
)


def write_model_card(
    model_folder: Path, output_dir: Path, step: int, other_rounding: str | None = None
) -> None:
    """Describes the student of `step`. A card is made to be published, so it holds no local path and no data.

    `other_rounding` says how the weights are stored, if that is not as in training.
    """
    try:
        record = files.read_versioned(output_dir / "run.json", RUN_FORMAT_VERSION)
        lines = MetricsFile(output_dir).read()
        files.add_file(model_folder, "README.md", _card(record, lines, step, model_folder, other_rounding))
    except FolderLost:
        raise
    except (UserError, OSError) as error:  # The model is whole without it.
        logger.warning(f"no model card in {model_folder}: {error}")


def _card(
    record: dict[str, Any],
    lines: list[dict[str, Any]],
    step: int,
    folder: Path,
    other_rounding: str | None,
) -> str:
    is_adapter = (folder / "adapter_config.json").is_file()
    model_config = files.read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    config, student, teacher = safe_settings(record["config"]), record["student"], record["teacher"]
    has_teacher = "teachers" in record or config["teacher_model"].get("source", "") is not None
    teachers = (
        [x["name"] for x in from_record(record, "teacher_identity").values()]
        if "teachers" in record
        else [teacher]
    )
    sources = record["data"].get("sources", [])
    metadata = ModelCardData(
        base_model=student if is_hub_model(student) else None,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["tt_ext", "torchtune", *(["distillation"] if has_teacher else [])],
    )
    origin = f"distilled from {', '.join(map(_name, teachers))}" if has_teacher else "fine-tuned"
    scheme = config.get("qat", {}).get("scheme")
    facts = {
        "Data": ", ".join(_name(source) for source in sources) or "not recorded",
        "Step": f"{step:,} of {record['total_steps']:,}",
        "Loss": _objective(config, _updates_in(lines, step)) if has_teacher else "cross-entropy",
        **_adapters(config["model"]),
        **({"Trained through the rounding of": _code(scheme)} if scheme else {}),
        "Optimizer": f"{_code(config['optimizer']['_component_'])}, learning rate "
        + str(config["optimizer"].get("lr", "at its default")),
        "Seed": str(record["seed"]),
        "Validation loss": _validation([line for line in lines if "val_loss" in line], step),
    }
    if other_rounding and not is_adapter:
        facts["Stored"] = f"{other_rounding}, which is not as in training"
    if scheme if is_adapter else other_rounding:
        facts["Validation loss"] = "not measured for these weights"
    advice = _UNROUNDED_ADAPTER if scheme else _ADAPTER_ADVICE
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_name(student)}, {origin}",
        f"{'A PEFT adapter' if is_adapter else 'A model'} trained with tt_ext.",
        _usage(model_config, is_adapter, record["data"]["chats"] > 0),
        advice if is_adapter else _serving(model_config),
        "## Training",
        "\n".join(f"- {name}: {fact}" for name, fact in facts.items()),
        "## License",
        f"The terms of the base model{', the teacher' if has_teacher else ''} and the data may apply to this model.",
    ]
    return "\n\n".join(sections) + "\n"


def _usage(config: dict[str, Any], is_adapter: bool, has_chats: bool) -> str:
    imports, model = "pipeline", '"PATH_OR_HUB_ID"'
    auto = auto_class(config.get("model_type", ""))
    if auto is not None and auto.__name__ != "AutoModelForCausalLM":  # the only class that the pipeline tries
        imports, model = f"{auto.__name__}, pipeline", f"{auto.__name__}.from_pretrained({model})"
    # An adapter gets its base model's tokenizer and generation config, unless the example names its own.
    options = ", eos_token_id=generator.tokenizer.eos_token_id" if is_adapter else ""
    prompt = _CHAT_PROMPT if has_chats else _TEXT_PROMPT
    return _USAGE.format(imports=imports, model=model, prompt=prompt, options=options)


def _serving(config: dict[str, Any]) -> str:
    # Otherwise vLLM casts fp32 weights to half precision, and rounds a small update away.
    flag = " --dtype float32" if config.get("dtype", config.get("torch_dtype")) == "float32" else ""
    return f"```sh\nvllm serve PATH_OR_HUB_ID --host 127.0.0.1{flag}\n```"


def _updates_in(lines: list[dict[str, Any]], step: int) -> list[dict[str, Any]]:
    """The lines of the steps whose updates the weights of `step` hold."""
    updates = []
    for line in reversed([line for line in lines if "loss" in line]):
        if line["step"] <= step and "rolled_back_to" in line:
            step = line["rolled_back_to"]
        elif line["step"] <= step and not line.get("skipped"):
            updates.append(line)
    return updates


def _objective(config: dict[str, Any], updates: list[dict[str, Any]]) -> str:
    ratio, kd_loss = config["kd_ratio"], config["kd_loss"]
    is_built_in = kd_loss["_component_"] == "tt_ext.losses.DistillLoss"
    divergence = kd_loss.get("divergence", "forward_kl") if is_built_in else kd_loss["_component_"]
    text = f"{1 - ratio:g} x cross-entropy + {ratio:g} x {_code(divergence)}"
    sampled, own = sum(bool(line.get("on_policy")) for line in updates), config["on_policy"].get("divergence")
    if sampled and sampled == len(updates):  # A sample has no labels for the cross-entropy.
        text = f"{ratio:g} x {_code(own or divergence)}, on the student's own samples"
    elif sampled:
        text += f", on-policy in {sampled:,} of {len(updates):,} updates" + (
            f", with {_code(own)}" if own else ""
        )
    if config.get("teacher_alignment"):
        text += ", aligned across tokenizers by bytes"
    if config.get("teacher_prompt"):
        text += ", with a system prompt that only the teacher read"
    return text


def _adapters(model: dict[str, Any]) -> dict[str, str]:
    rank = model.get("lora_rank")
    return {"Adapters": f"{'DoRA' if model.get('use_dora') else 'LoRA'} of rank {rank}"} if rank else {}


def _validation(validations: list[dict[str, Any]], step: int) -> str:
    # A changed objective starts a new baseline, and losses from before it cannot be compared.
    baselines = [x for x in validations if x["step"] < step and (x["step"] == 0 or x.get("new_baseline"))]
    lines = baselines[-1:] + [line for line in validations if line["step"] == step][:1]
    if not lines or lines[-1]["step"] != step:
        return "not measured at this step"
    losses = ["not finite" if line["val_loss"] is None else f"{line['val_loss']:.4f}" for line in lines]
    return ", ".join(f"{loss} at step {line['step']:,}" for loss, line in zip(losses, lines, strict=True))


def _name(source: str) -> str:
    """A hub id in full, and only the last part of a path or a URL."""
    return _code(source if is_hub_model(source) else Path(source.partition("?")[0]).name)


def _code(text: str) -> str:
    """A Markdown code span, in which nothing is markup."""
    text = printable(" ".join(text.split()))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"
