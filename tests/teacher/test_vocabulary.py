import shutil

import pytest
import sentencepiece
import tokenizers
from support.runs import chat, edit_json
from support.stock import as_tiktoken, stock_config

from tt_ext.errors import UserError
from tt_ext.guard.toys import DEMO_CHATS
from tt_ext.teacher.vocabulary import compare, read_vocabulary
from tt_ext.training import distill


@pytest.fixture
def teacher(toys, tmp_path):
    return shutil.copytree(toys.teacher, tmp_path / "other")


def swap_two_ids(fields):
    vocabulary = fields["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


def rename(folder, old, new):
    for file in folder.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace(old, new))


def test_swapped_ids_are_refused_before_any_weight_is_read(run, toys, teacher):
    edit_json(teacher / "tokenizer.json", swap_two_ids)
    (teacher / "model.safetensors").unlink()
    with pytest.raises(UserError) as raised:
        run(f"teacher={teacher}")
    for part in (
        toys.student,
        teacher,
        "400 tokens",
        "2 ids",
        "'a' to the student but 'b'",
        "Choose a teacher",
    ):
        assert str(part) in str(raised.value)


def test_a_teacher_from_a_builder_and_checkpointer_is_checked_too(toys, teacher, tmp_path):
    edit_json(teacher / "tokenizer.json", swap_two_ids)
    with pytest.raises(UserError, match="The tokenizers differ"):
        distill(stock_config(tmp_path, type(toys)(toys.student, teacher)))


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields["model"]["merges"].pop(),
        lambda fields: fields.update(normalizer={"type": "Lowercase"}),
        lambda fields: fields["pre_tokenizer"].update(add_prefix_space=True),
    ],
    ids=["merges", "normalizer", "pre_tokenizer"],
)
def test_equal_maps_that_split_text_differently_are_refused(run, teacher, change):
    edit_json(teacher / "tokenizer.json", change)
    with pytest.raises(UserError, match="split text differently"):
        run(f"teacher={teacher}")


def test_special_tokens_in_conflict_matter_only_if_the_data_uses_them(run, teacher, capsys):
    rename(teacher, "<|endoftext|>", "<|reserved|>")
    assert len(run(f"teacher={teacher}").steps) == 2
    assert "id 0 is '<|endoftext|>' to the student but '<|reserved|>'" in capsys.readouterr().out
    rename(teacher, "<|im_start|>", "<|other|>")
    with pytest.raises(UserError, match="row 1 uses a token that the two models do not share: id 1 is"):
        run(f"teacher={teacher}", run.data([chat("a", "b")]))


def test_odd_pairs_get_a_warning_and_a_plain_one_none(run, toys, teacher, capsys):
    run()
    assert "Warning" not in capsys.readouterr().out
    run(f"student={toys.teacher}", f"teacher={toys.student}")
    run(f"student={toys.teacher}", f"teacher={teacher}")
    said = capsys.readouterr().out
    assert "smaller than the student" in said and "is a copy of" in said


def as_vocab_and_merges(source, folder):
    tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).model.save(str(folder))


@pytest.mark.parametrize("convert", [as_vocab_and_merges, as_tiktoken])
def test_other_formats_compare_with_tokenizer_json(toys, teacher, tmp_path, convert):
    (folder := tmp_path / "converted").mkdir()
    convert(toys.teacher, folder)
    assert (
        compare(read_vocabulary(toys.student), read_vocabulary(folder), {"student": "a", "teacher": "b"})
        == {}
    )
    edit_json(teacher / "tokenizer.json", swap_two_ids)
    with pytest.raises(UserError, match="2 ids mean different things"):
        compare(read_vocabulary(teacher), read_vocabulary(folder), {"student": "a", "teacher": "b"})


def test_sentencepiece_models(tmp_path):
    def trained(name, **options):
        prefix = tmp_path / name
        sentencepiece.SentencePieceTrainer.train(
            input=DEMO_CHATS, model_prefix=prefix, vocab_size=200, minloglevel=2, **options
        )
        return read_vocabulary(prefix.with_suffix(".model"))

    assert compare(trained("a"), trained("b"), {"student": "a", "teacher": "b"}) == {}
    with pytest.raises(UserError, match="The tokenizers differ"):
        compare(trained("a"), trained("c", model_type="bpe"), {"student": "a", "teacher": "b"})
