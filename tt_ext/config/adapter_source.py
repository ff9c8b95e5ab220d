"""Recognises a `source` that is a PEFT adapter, and finds its base model."""

from pathlib import Path

from tt_ext.errors import UserError
from tt_ext.runtime import hub
from tt_ext.runtime.files import read_json

_MODEL_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


def is_adapter_folder(folder: Path) -> bool:
    """A folder with a model of its own is that model: torchtune saves the adapter beside the merged weights."""
    if not (folder / "adapter_config.json").is_file():
        return False
    if not (folder / "config.json").is_file():
        return True
    # A hub model's weights are downloaded only later, so there config.json has to decide.
    is_hub_snapshot = folder.parent.name == "snapshots"
    return not is_hub_snapshot and not any(any(folder.glob(pattern)) for pattern in _MODEL_WEIGHTS)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _TOKENIZER_FILES)


def adapter_base(source: str, revision: str | None = None) -> tuple[str, str | None] | None:
    """The base model's folder or hub id, and its revision. None if `source` is not an adapter."""
    folder = hub.model_folder(source, revision=revision)
    return base_of(folder, source) if is_adapter_folder(folder) else None


def base_of(folder: Path, label: str) -> tuple[str, str | None]:
    config = read_json(folder / "adapter_config.json")
    base = config.get("base_model_name_or_path") if isinstance(config, dict) else None
    if isinstance(base, str) and base and Path(base).expanduser().is_dir():
        if is_adapter_folder(Path(base).expanduser()):
            raise UserError(
                f"The base of the adapter {label}, {base}, is an adapter too. Merge that one first."
            )
        return base, None
    if isinstance(base, str) and hub.looks_like_hub_id(base):
        return base, config.get("revision")
    raise UserError(
        f"{label} is a PEFT adapter whose base model, {base!r}, is neither a folder here nor a hub id "
        "(owner/name). Set base_model_name_or_path in its adapter_config.json."
    )
