"""What a model's `source` stands for: a PEFT adapter's base model, and the commit of a hub model.

Each hub model is pinned to one commit, so that a resumed run is unaffected if the branch has moved.
"""

import dataclasses
from contextlib import suppress
from pathlib import Path

from tt_ext.config.blocks import teacher_configs
from tt_ext.config.schema import DEFAULT_COMPONENTS, Component, Config
from tt_ext.errors import UserError
from tt_ext.runtime import hub
from tt_ext.runtime.files import read_json
from tt_ext.runtime.logging import logger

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


def with_pinned_revisions(
    config: Config, recorded: dict[str, str] | None, use_cache: bool = True
) -> tuple[Config, dict[str, str]]:
    """The config with a commit hash as each hub block's `revision`, and the record to pass in on resume.

    The record maps `BLOCK:SOURCE`, or `BLOCK:SOURCE@REVISION` if the user set one, to the commit. A PEFT
    adapter's base model is pinned too, as `BLOCK.base`. Call this on one rank and share the result,
    since two ranks could find a branch at different commits.
    """
    blocks: dict[str, Component] = {}
    record: dict[str, str] = {}
    given = config.pretrained_blocks
    cached = {one.model.key for one in teacher_configs(config).values() if one.cache and use_cache}

    def pin(key: str, argument: str, source: str, requested: str | None, is_loaded: bool) -> None:
        owner = key if argument == "revision" else f"{key}.base"
        name = f"{owner}:{source}" if requested is None else f"{owner}:{source}@{requested}"
        # The recorded commit also applies if the user has since removed `revision` from the config.
        earlier = [found for found in recorded or {} if name in (found, found.partition("@")[0])]
        if recorded and earlier:
            name, commit = earlier[0], recorded[earlier[0]]
            if is_loaded:
                _note_if_branch_moved(f"{key}.{argument}", source, requested, commit)
        elif is_loaded:
            commit = str(hub.resolved_revision(source, requested))
        else:
            return
        record[name], blocks[key] = commit, blocks.get(key, given[key]) | {argument: commit}

    for key, block in given.items():
        if not _takes_revision(key, block) or block["source"] is None or hub.is_gguf(block["source"]):
            continue
        is_loaded = key not in cached
        if hub.is_hub_model(block["source"]):
            if key == "tokenizer" and _tokenizer_follows_student(config) and "model" in blocks:
                blocks[key] = block | {"revision": blocks["model"]["revision"]}
            else:
                pin(key, "revision", block["source"], block.get("revision"), is_loaded)
        if key != "tokenizer" and is_loaded:
            base = adapter_base(block["source"], blocks.get(key, block).get("revision"))
            if base is not None and hub.is_hub_model(base[0]):
                pin(key, "base_revision", base[0], block.get("base_revision") or base[1], is_loaded)
    return config.with_pretrained_blocks(blocks), record


def with_students_tokenizer_revision(config: Config) -> Config:
    """Gives a tokenizer from the student's repository the student's revision, unless it sets its own."""
    if not _tokenizer_follows_student(config) or config.model.get("revision") is None:
        return config
    return dataclasses.replace(config, tokenizer=config.tokenizer | {"revision": config.model["revision"]})


def _takes_revision(key: str, block: Component | None) -> bool:
    return (
        block is not None
        and block["_component_"]
        == DEFAULT_COMPONENTS.get(key, DEFAULT_COMPONENTS["teacher_model"])["_component_"]
    )


def _tokenizer_follows_student(config: Config) -> bool:
    model, tokenizer = config.model, config.tokenizer
    return (
        _takes_revision("model", model)
        and _takes_revision("tokenizer", tokenizer)
        and tokenizer["source"] == model["source"]
        and tokenizer.get("revision") in (None, model.get("revision"))
    )


def _note_if_branch_moved(key: str, source: str, requested: str | None, commit: str) -> None:
    with suppress(UserError):  # A run can resume when the hub is unreachable or the branch is gone.
        if (current := hub.current_commit(source, requested)) != commit:
            logger.info(
                f"{source} has moved to commit {current} on the hub. This run stays on {commit}, with which it "
                f"began. Set {key} to use another."
            )
