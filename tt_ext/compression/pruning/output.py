"""The pruned model's folder: writing it, and telling whether an existing one is what the config asks for."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import xxhash

from tt_ext.compression.pruning.candidates import check_shape
from tt_ext.compression.pruning.plan import PruningPlan
from tt_ext.compression.pruning.search import Outcome
from tt_ext.compression.pruning.shape import Shape
from tt_ext.config.schema import QatConfig
from tt_ext.data.samples import Document
from tt_ext.errors import UserError
from tt_ext.models.export import write_shards
from tt_ext.models.identity import ModelIdentity
from tt_ext.runtime import files

RECORD = "pruning.json"
HINT = "Free some space, lower prune.samples, or set prune.output to another disk."
_FORMAT_VERSION = 1
_WAY_OUT = "Set prune.output to a new folder, or delete that one."
_INPUTS = {
    "shapes": "the size or the shape",
    "documents": "the calibration documents",
    "refit": "prune.refit",
    "drop_layers": "prune.drop_layers",
}


def inputs_of(plan: PruningPlan, documents: Sequence[Document]) -> dict[str, Any]:
    tokens = xxhash.xxh3_128()
    for document in documents:
        tokens.update(document.tokens.tobytes() + document.supervised.tobytes())
    shapes = [each.shape.as_dict() for each in plan.shapes]
    inputs = {"shapes": shapes, "documents": tokens.hexdigest(), "refit": plan.settings.refit}
    return inputs | ({"drop_layers": sorted(dropped)} if (dropped := plan.settings.drop_layers) else {})


def read_record(folder: Path) -> dict[str, Any] | None:
    """None if the folder is free. It refuses one that holds anything but a pruned model."""
    if RECORD in files.read_manifest(folder):
        _check_unchanged(folder, [RECORD])
        return files.read_versioned(folder / RECORD, _FORMAT_VERSION)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(
            f"{folder} holds something other than a pruned model. Set prune.output to a new folder."
        )
    return None


def same_pruning(
    folder: Path, plan: PruningPlan, inputs: dict[str, Any], teacher: ModelIdentity
) -> dict[str, Any] | None:
    """Its record, or None if the folder is free. It refuses another pruning."""
    if (earlier := read_record(folder)) is None:
        return None
    changes = ModelIdentity.from_json(earlier["teacher"]).differences(teacher, "teacher")
    changes += [name for key, name in _INPUTS.items() if earlier["inputs"].get(key) != inputs.get(key)]
    if changes := changes + _changed_copies(folder, plan):
        raise UserError(f"{folder} holds another pruning. What differs: {'; '.join(changes)}.\n{_WAY_OUT}")
    _check_unchanged(folder, filter(_is_the_models_own, files.read_manifest(folder)))
    return earlier


def why_outdated(folder: Path, plan: PruningPlan, qat: QatConfig) -> list[str]:
    """For a pruning of the same settings, weights and rows: a phrase for each reason to make it anew."""
    try:
        if (record := read_record(folder)) is None:
            return []
        if lost := [name for name in files.read_manifest(folder) if not (folder / name).is_file()]:
            return [f"{lost[0]} is missing"]
    except UserError:
        return [f"{RECORD} was changed"]
    try:
        check_shape(plan.original, Shape(**record["shape"]), qat)
    except UserError:
        return [f"its shape does not suit qat.scheme={qat.scheme}"]
    return []


def write(
    folder: Path, plan: PruningPlan, outcome: Outcome, inputs: dict[str, Any], teacher: ModelIdentity
) -> dict[str, Any]:
    pruned, original = outcome.model, plan.original
    config = original.pruned_fields(pruned.shape, pruned.selection.layers)
    was_tied = getattr(original.text, "tie_word_embeddings", False)
    if was_tied and not pruned.teacher.checkpoint.ties_word_embeddings():
        config["tie_word_embeddings"] = False  # The checkpoint's head differs from its embedding.
    record = {
        "format_version": _FORMAT_VERSION,
        "params": original.params_of(pruned.shape, pruned.selection.layers),
        "teacher_params": original.params,
        "shape": pruned.shape.as_dict(),
        "kl": outcome.kl,
        "kl_without_refit": outcome.kl_without_refit,
        "refitted": pruned.refitted is not None,
        "candidates": [
            {"shape": shape.as_dict(), "params": original.params_of(shape), "kl": kl}
            for shape, kl in outcome.trials
        ],
        "teacher": teacher.to_json(),
        "inputs": inputs,
        "kept": pruned.selection.to_json(),
    }
    read_record(folder)  # The user may have put something there since the start.
    with files.atomic_folder(folder, HINT) as draft:
        plan.write_all_but_weights(draft, config)
        write_shards(draft, pruned.stored_tensors())
        files.write_text(draft / RECORD, files.to_json(record) + "\n")
    return record


def _is_the_models_own(name: str) -> bool:
    """The other files are copies of the teacher's."""
    return name.startswith("model") or name in ("config.json", RECORD)


def _changed_copies(folder: Path, plan: PruningPlan) -> list[str]:
    return [
        f"the teacher's {name} has changed"
        for name, checksum in files.read_manifest(folder).items()
        if not _is_the_models_own(name)
        and (source := plan.weights.folder / name).is_file()
        and files.checksum(source) != checksum
    ]


def _check_unchanged(folder: Path, names: Iterable[str]) -> None:
    written = files.read_manifest(folder)
    for name in names:
        if not (folder / name).is_file() or files.checksum(folder / name) != written[name]:
            raise UserError(f"{folder / name} is not as pruning wrote it. {_WAY_OUT}")
