import pytest
from support.runs import Toys

from tt_ext.guard.toys import write_toy


@pytest.fixture(scope="session")
def toys(tmp_path_factory):
    """With widths that blocks of 32 divide. The student's head is tied, and the teacher's is not."""
    folder = tmp_path_factory.mktemp("wide_toys")
    return Toys(
        write_toy(folder / "student", seed=0, tie_word_embeddings=True, intermediate_size=96),
        write_toy(
            folder / "teacher",
            seed=1,
            hidden_size=64,
            intermediate_size=64,
            num_attention_heads=4,
            num_key_value_heads=2,
        ),
    )
