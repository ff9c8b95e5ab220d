"""Pins each hub model to one commit, so that a resumed run is unaffected if the branch has moved."""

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
        if key == "tokenizer" and _tokenizer_follows_student(config) and "model" in blocks:
            blocks[key] = block | {"revision": blocks["model"]["revision"]}
            continue
        name = f"{key}:{source}" if requested is None else f"{key}:{source}@{requested}"
        # The recorded commit also applies if the user has since removed `revision` from the config.
        earlier = [found for found in recorded or {} if name in (found, found.partition("@")[0])]
        is_loaded = key != "teacher_model" or not config.teacher_cache
        if recorded and earlier:
            name, commit = earlier[0], recorded[earlier[0]]
            if is_loaded:
                _warn_if_branch_moved(key, source, requested, commit)
        elif is_loaded:
            commit = str(hub.resolved_revision(source, requested))
        else:
            continue
        record[name], blocks[key] = commit, block | {"revision": commit}
    return dataclasses.replace(config, **blocks), record  # type: ignore[arg-type]


def with_students_tokenizer_revision(config: Config) -> Config:
    """Gives a tokenizer from the student's repository the student's revision, unless it sets its own."""
    if not _tokenizer_follows_student(config) or config.model.get("revision") is None:
        return config
    return dataclasses.replace(config, tokenizer=config.tokenizer | {"revision": config.model["revision"]})


def _takes_revision(key: str, block: Component | None) -> bool:
    return block is not None and block["_component_"] == DEFAULT_COMPONENTS[key]["_component_"]


def _tokenizer_follows_student(config: Config) -> bool:
    model, tokenizer = config.model, config.tokenizer
    return (
        _takes_revision("model", model)
        and _takes_revision("tokenizer", tokenizer)
        and tokenizer["source"] == model["source"]
        and tokenizer.get("revision") in (None, model.get("revision"))
    )


def _warn_if_branch_moved(key: str, source: str, requested: str | None, commit: str) -> None:
    with suppress(UserError):  # A run can resume when the hub is unreachable or the branch is gone.
        if (current := hub.current_commit(source, requested)) != commit:
            logger.warning(
                f"{source} has moved to commit {current} on the hub. This run stays on {commit}, with which it "
                f"began. Set {key}.revision to use another."
            )
