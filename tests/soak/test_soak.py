from pathlib import Path

import pytest
from support.processes import PYTHON, execute

pytestmark = pytest.mark.slow


def test_a_slice_of_the_soak_with_every_kind_of_event(tmp_path):
    options = ["--events=17", "--events-per-run=9", f"--output-dir={tmp_path}"]
    said = execute([*PYTHON, Path(__file__).with_name("soak.py"), *options])
    assert said.count("equal to its oracle") == 2
