"""The vocabulary check for stock recipes, as their `teacher_checkpointer`."""

import math
from pathlib import Path
from typing import Any

from tt_ext.config import components
from tt_ext.errors import UserError
from tt_ext.losses.components import REAL_TOKENS
from tt_ext.models.weights import HFWeights
from tt_ext.runtime.files import read_json
from tt_ext.teacher.interface import ModelProfile
from tt_ext.teacher.vocabulary import check_pair, read_vocabulary


class VocabCheckedCheckpointer:
    """Checks the teacher's vocabulary against the student's on construction, then loads as torchtune does.

    Args:
        student_dir: the student's checkpoint folder.
        checkpoint_dir: the teacher's checkpoint folder.
        checkpointer: the dotted path of the real checkpointer, which was the block's `_component_`.
        arguments: passed to that checkpointer.
    """

    def __init__(
        self,
        student_dir: str,
        checkpoint_dir: str,
        checkpointer: str = "torchtune.training.FullModelHFCheckpointer",
        **arguments: Any,
    ) -> None:
        student, teacher = _profile("student_dir", student_dir), _profile("checkpoint_dir", checkpoint_dir)
        fit = check_pair(student, teacher, read_vocabulary(student.folder))
        if fit.shared_vocab_size is not None:
            REAL_TOKENS[student.vocab_size, teacher.vocab_size] = fit.shared_vocab_size
        block = {"_component_": checkpointer, "checkpoint_dir": checkpoint_dir, **arguments}
        self._checkpointer = components.instantiate("teacher_checkpointer", block)

    def load_checkpoint(self) -> dict[str, Any]:
        return self._checkpointer.load_checkpoint()


def _profile(key: str, directory: str) -> ModelProfile:
    folder = Path(directory).expanduser()
    file = next((path for name in ("config.json", "params.json") if (path := folder / name).is_file()), None)
    fields = read_json(file) if file else {}
    if "vocab_size" not in fields:
        raise UserError(
            f"teacher_checkpointer.{key} is {directory}, which has no config.json or params.json with a vocab_size. "
            "Name the folder that `tune download` wrote."
        )
    try:
        num_params = sum(map(math.prod, HFWeights(str(folder)).shapes.values()))
    except UserError:
        num_params = None  # The weights are in another format, which the real checkpointer validates.
    return ModelProfile(
        str(directory), folder, fields["vocab_size"], num_params, fields.get("max_position_embeddings")
    )
