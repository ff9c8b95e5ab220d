import shutil

import pytest
from support.runs import edit_json
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoTokenizer

from tt_ext.data.chat.tokenizer import config_corrections, load_tokenizer

TEXT = "The answer is  the number 42, isn't it?"


@pytest.mark.parametrize("declared", ["LlamaTokenizerFast", "Qwen2Tokenizer", "GPT2Tokenizer"])
def test_the_file_decides_how_text_is_split_whatever_class_is_declared(toys, tmp_path, declared):
    folder = shutil.copytree(toys.student, tmp_path / "model")
    in_file = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # A rule that none of these classes has.
    split_spaces = pre_tokenizers.Split(" ", "isolated")
    in_file.pre_tokenizer = pre_tokenizers.Sequence([split_spaces, in_file.pre_tokenizer])
    in_file.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(tokenizer_class=declared))

    loaded = load_tokenizer(folder, "model")
    ids = loaded.encode(TEXT, add_special_tokens=False)
    assert ids == in_file.encode(TEXT, add_special_tokens=False).ids
    assert loaded.decode(ids) == TEXT
    assert loaded.eos_token == "<|im_end|>"
    assert loaded.chat_template
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(config_corrections(loaded)))
    assert AutoTokenizer.from_pretrained(folder).encode(TEXT, add_special_tokens=False) == ids


def test_a_tokenizer_that_agrees_with_its_file_loads_with_no_warning(toys, capsys):
    load_tokenizer(toys.student, "model")
    assert "follows the file" not in "".join(capsys.readouterr())
