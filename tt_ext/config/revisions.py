"""Holds a run to one commit of each hub model, however its branch moves between restarts."""

import dataclasses
from contextlib import suppress

from tt_ext.config.schema import DEFAULT_COMPONENTS, Component, Config
from tt_ext.errors import UserError
from tt_ext.utils import hub
from tt_ext.utils.logging import logger

_BLOCKS = ("model", "teacher_model", "tokenizer")


def with_pinned_revisions(config: Config, recorded: dict[str, str] | None) -> tuple[Config, dict[str, str]]:
    """The config with a commit hash as each hub block's `revision`, and the record to pass in on resume.

    The record maps `BLOCK:SOURCE`, or `BLOCK:SOURCE@REVISION` if the user set one, to the commit. Call this on
    one rank and share the result, since two ranks could find a branch at different commits.
    """
    blocks: dict[str, Component] = {}
    record: dict[str, str] = {}
    for key in _BLOCKS:
        block = getattr(config, key)
        if not _takes_revision(key, block) or not hub.is_hub_model(block["source"]):
            continue
        source, requested = block["source"], block.get("revision")
        if key == "tokenizer" and _is_students_own(config) and "model" in blocks:
            blocks[key] = block | {"revision": blocks["model"]["revision"]}
            continue
        name = f"{key}:{source}" if requested is None else f"{key}:{source}@{requested}"
        # Removing a revision asks for no other one, so the recorded commit stays then too.
        earlier = [found for found in recorded or {} if name in (found, found.partition("@")[0])]
        is_loaded = key != "teacher_model" or not config.teacher_cache
        if recorded and earlier:
            name, commit = earlier[0], recorded[earlier[0]]
            if is_loaded:
                _announce_move(key, source, requested, commit)
        elif is_loaded:
            commit = str(hub.resolved_revision(source, requested))
        else:
            continue
        record[name], blocks[key] = commit, block | {"revision": commit}
    return dataclasses.replace(config, **blocks), record  # type: ignore[arg-type]


def with_students_tokenizer_revision(config: Config) -> Config:
    """A tokenizer from the student's repository comes from the student's revision, unless it names its own."""
    if not _is_students_own(config) or config.model.get("revision") is None:
        return config
    return dataclasses.replace(config, tokenizer=config.tokenizer | {"revision": config.model["revision"]})


def _takes_revision(key: str, block: Component | None) -> bool:
    return block is not None and block["_component_"] == DEFAULT_COMPONENTS[key]["_component_"]


def _is_students_own(config: Config) -> bool:
    model, tokenizer = config.model, config.tokenizer
    return (
        _takes_revision("model", model)
        and _takes_revision("tokenizer", tokenizer)
        and tokenizer["source"] == model["source"]
        and tokenizer.get("revision") in (None, model.get("revision"))
    )


def _announce_move(key: str, source: str, requested: str | None, commit: str) -> None:
    with suppress(UserError):  # A resume needs neither the hub nor the branch.
        if (current := hub.current_commit(source, requested)) != commit:
            logger.warning(
                f"{source} has moved to commit {current} on the hub. This run stays on {commit}, with which it "
                f"began. Set {key}.revision to use another."
            )
