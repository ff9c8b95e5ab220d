"""Runs and teacher caches of 0.1.0 keep the tokens that it made. The digests were recorded from that release."""

import json
import shutil
from pathlib import Path

import pandas
import pytest
import torch
from support.runs import CONFIG, chat, write_lines

from tt_ext.commands.cache import cache_teacher
from tt_ext.config import components
from tt_ext.config.loading import load_config
from tt_ext.data.prepare import prepare_data
from tt_ext.distributed.world import World

STORED = Path(__file__).parents[1] / "formats/v1"
DROPS_REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
RENDERED = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
CHATS = [chat("Add", "<think>add</think>4", f"And {n}?", "<think>more</think>a<|im_end|>b") for n in range(5)]
ROWS = [
    *CHATS,
    {"instruction": "And doubled?", "output": "8", "history": [["2+2?", "4"]]},
    chat("2+2?", "5") | {"label": False},
    {"prompt": "Say nothing", "completion": ""},
    {"prompt": RENDERED, "completion": "Hello<|im_end|>"},
    {"text": f"{RENDERED}Hello<|im_end|>\n"},
    {"text": "A long text is split into pieces. " * 12},
    {
        "conversations": [
            {"from": "human", "value": "Go"},
            {"from": "function_call", "value": '{"name":"go"}'},
        ]
    },
]
TORCHTUNE = (
    "dataset={{_component_: torchtune.datasets.{}, source: json, data_files: chats.jsonl, split: train, {}}}"
)
CASES = {
    "layouts": ["data=rows.jsonl", "val_data=0.3"],
    "unshuffled, on input": [
        "data=rows.jsonl",
        "val_data=0.3",
        "shuffle=False",
        "dataset.train_on_input=True",
    ],
    "folder": ["data=folder", "val_data=folder", "dataset.skip_bad_rows=True"],
    "torchtune chats": [
        TORCHTUNE.format("chat_dataset", "conversation_column: messages, conversation_style: openai"),
        "val_data=rows.jsonl",
    ],
    "torchtune text": [TORCHTUNE.format("text_completion_dataset", "column: note"), "val_data=0.3"],
}
RECORDED = {
    "layouts": ["42d33fffcac92dff5d6dabf89ad96ce7", "2443affe7243393855a513f75f047d00"],
    "unshuffled, on input": ["4b5a6084edbe177b7cb4d51b28b41b07", "c44508fff0221ce8d863d31a6b51a94e"],
    "folder": ["bc13faee67288dcdde44222e31e98f9b", "028b37219d9173a59b45ab32889c9612"],
    "torchtune chats": ["215752406c4a1295992eee0cb3a80d70", "f59a8acd040d69a915224beabbe547f0"],
    "torchtune text": ["c13b179912d2bdc0ddc1c7ce04caad30", "15b98f2585c892241a7c7073e95691eb"],
}


def write_data(root):
    (root / "t.jinja").write_text(DROPS_REASONING)
    write_lines(root / "rows.jsonl", ROWS)
    write_lines(root / "chats.jsonl", [row | {"note": f"{RENDERED}Hello<|im_end|>\n"} for row in CHATS])
    (folder := root / "folder").mkdir()
    for name in ("valset.jsonl", "dev_tools.jsonl"):
        write_lines(folder / name, [chat(name, "yes")])
    (folder / "README.txt").write_text("Not data.\n")
    (folder / "wrapped.json").write_text(json.dumps({"data": CHATS}))
    (folder / "cells.csv").write_bytes(
        b'prompt,completion\na,"b\r\nc"\nd,\n"[{""role"":""user"",""content"":""e""}]",f\n'
    )
    pandas.DataFrame({"question": ["Twice 2?", "Half 5?"], "answer": [4, 2.5]}).to_parquet(
        folder / "n.parquet"
    )
    pandas.DataFrame({"question": ["Excel?"], "answer": ["Unread"]}).to_excel(folder / "book.xlsx")


def prepared(overrides, *labels_version):
    models = [f"student={STORED / 'student'}", f"teacher={STORED / 'teacher'}"]
    tokenizer = ["tokenizer.chat_template=t.jinja", "tokenizer.max_seq_len=96"]
    config = load_config(CONFIG, [*models, *tokenizer, *overrides])
    instance = components.instantiate("tokenizer", config.tokenizer)
    return prepare_data(config, instance, Path("scratch"), World(torch.device("cpu")), *labels_version)


@pytest.mark.parametrize("case", CASES)
def test_the_old_labels_give_the_digests_of_the_release(tmp_path, monkeypatch, capsys, case):
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path)
    current = prepared(CASES[case])  # First, so that its token cache is there to be mistaken for the old one.
    assert "old labels" not in capsys.readouterr().out
    old = prepared(CASES[case], 1)
    assert [old.train.digest, old.validation.digest] == RECORDED[case]
    assert (old.labels_version, old.summary["labels_version"], current.labels_version) == (1, 1, 3)
    assert "old labels" in capsys.readouterr().out
    if not case.startswith("torchtune"):
        assert current.train.digest != old.train.digest


def test_an_old_cache_brings_its_labels_and_is_mended_with_them(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    record = Path("exact/cache.json").read_bytes()
    (shard := Path("exact/shard_000000.safetensors")).unlink()
    cache_teacher(load_config("config.yaml", ["teacher_cache=exact"]))
    assert "the teacher cache exact was made with the old labels" in capsys.readouterr().out
    assert shard.is_file()
    assert json.loads(Path("exact/cache.json").read_bytes()) == json.loads(record)
