import pytest

from tt_ext.data import auto_dataset, hf_tokenizer


@pytest.fixture(scope="session")
def tokenizer(toys):
    return hf_tokenizer(str(toys.student))


@pytest.fixture
def samples(tokenizer):
    return lambda source, **options: list(auto_dataset(tokenizer, str(source), **options))


@pytest.fixture
def answers(tokenizer, samples):
    """The supervised text of each sample."""
    return lambda source, **options: [
        tokenizer.decode([n for n in sample["labels"] if n != -100]) for sample in samples(source, **options)
    ]
