import json

import pytest
from support.runs import CONFIG, assert_same_weights, chat

from tt_ext.config.loading import load_config, with_overrides
from tt_ext.errors import UserError

TEXT = "You are café staff.\n\n  Say ${hello}: # and stop"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts").mkdir()


def loaded(value):
    return load_config(CONFIG, [f"teacher_prompt={value}"])


def test_a_run_and_its_cache_hold_the_files_text(run, tmp_path):
    (tmp_path / "prompt.txt").write_text(TEXT + "\n", encoding="utf-8")
    data = run.data([chat("Hi", "Hello")])
    from_file = run(data, "teacher_prompt=prompt.txt")
    assert json.loads((from_file.folder / "run.json").read_text())["config"]["teacher_prompt"] == TEXT
    cache = run.cache(data, "teacher_prompt=prompt.txt")
    assert_same_weights(from_file, run(data, cache, f"teacher_prompt={TEXT}"), 1e-5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_alike(tmp_path, encoding):
    (tmp_path / "my prompt").write_text(TEXT + "\n", encoding=encoding, newline="\r\n")
    assert loaded("my prompt").teacher_prompt == TEXT


def test_a_file_is_read_once(tmp_path):
    (tmp_path / "prompt.txt").write_text("other.txt")
    (tmp_path / "other.txt").write_text("Private.")
    assert with_overrides(loaded("prompt.txt"), ["seed=1"]).teacher_prompt == "other.txt"


def test_a_column_never_reads_a_file(run, tmp_path, capsys):
    (tmp_path / "prompt.txt").write_text("Private.")
    run(run.data([chat("Hi", "Hello") | {"teacher_prompt": "prompt.txt"}]), "max_steps=1")
    assert "prompt.txt<|im_end|>" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name",
    [
        "prompt.txt",
        "prompts/pirate",
        "prompts/",
        "~/my prompt.md",
        "/no/such",
        "my_prompts/system",
        "my prompt.txt",
        "prompt.tmpl",
    ],
)
def test_a_missing_file_is_refused(name):
    with pytest.raises(UserError, match="there is no such file"):
        loaded(name)


@pytest.mark.parametrize(
    "text", ["/no_think", "prompts", "Follow notes.md", "yes/no", "~Hi", "word" * 2000], ids=len
)
def test_text_stays_text(text):
    assert loaded(text).teacher_prompt == text


def test_an_empty_file_is_refused(tmp_path):
    (tmp_path / "prompt.txt").write_text("\n")
    with pytest.raises(UserError, match="holds no text"):
        loaded("prompt.txt")
