"""The context that documents are cut to, where RoPE scaling extends it."""

import pytest
from support.building import built
from support.families import write_tiny
from support.runs import Toys


@pytest.mark.parametrize(
    ("family", "rope", "expected"),
    [
        ("qwen3", {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}, 4096),
        ("qwen3_moe", {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}, 4096),
        ("qwen3", {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}, 1024),
        ("llama", {"rope_type": "dynamic", "factor": 2.0}, 2048),
    ],
)
def test_it_is_what_the_model_card_promises(toys, tmp_path, family, rope, expected):
    teacher = write_tiny(tmp_path / "teacher", family, rope_parameters=rope | {"rope_theta": 1e4})
    assert built(Toys(toys.student, teacher), tmp_path).teachers["teacher"].profile.max_positions == expected
