import pytest
from support.building import prepared
from support.runs import CONFIG, write_lines

from tt_ext.config.loading import load_config
from tt_ext.data import auto_dataset, hf_tokenizer
from tt_ext.data.chat.teacher_view import TeacherRenderer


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


@pytest.fixture
def prepare(toys, tmp_path):
    def data(rows, student, *overrides, teacher=None, context=None):
        file = write_lines(tmp_path / "rows.jsonl", rows)
        settings = toys.settings("unused", f"data={file}", "val_data=null", *overrides)
        config = load_config(CONFIG, settings)
        return prepared(
            config,
            student,
            tmp_path / "scratch",
            TeacherRenderer(student, teacher, config.teacher_prompt, context),
        )

    return data
