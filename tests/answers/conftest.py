import shutil

import pytest
from support.runs import Runner, Toys, edit_json

ENDS = [2, *range(7, 400, 12)]


@pytest.fixture(scope="session")
def stopping_toys(toys, tmp_path_factory):
    """A random model seldom writes its end token. These take one token in twelve for one."""
    folder = tmp_path_factory.mktemp("stopping")
    for name in ("student", "teacher"):
        shutil.copytree(getattr(toys, name), folder / name)
        edit_json(folder / name / "generation_config.json", lambda config: config.update(eos_token_id=ENDS))
    return Toys(folder / "student", folder / "teacher")


@pytest.fixture
def run(stopping_toys, tmp_path):
    return Runner(stopping_toys, tmp_path)
