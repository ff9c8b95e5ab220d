import json

import pytest
from tests.recipes.tiny_kd import set_up


def _write(folder, name, student, teacher):
    for role, content in (("student", student), ("teacher", teacher)):
        (folder / role).mkdir(exist_ok=True)
        (folder / role / name).write_text(json.dumps(content))


def test_teacher_with_swapped_ids_is_refused(tmp_path):
    _write(tmp_path, "vocab.json", {"a": 0, "b": 1}, {"a": 0, "b": 1})
    set_up(tmp_path)
    _write(tmp_path, "vocab.json", {"a": 0, "b": 1}, {"a": 1, "b": 0})
    with pytest.raises(ValueError, match="differ in 2 tokens"):
        set_up(tmp_path)


def test_wider_teacher_is_refused_before_it_loads(tmp_path):
    _write(tmp_path, "config.json", {"vocab_size": 32}, {"vocab_size": 40})
    with pytest.raises(ValueError, match="has 40"):
        set_up(tmp_path)
