"""Rows with no answer: how they are read, chosen and packed."""

import json

import pandas
import pytest
from support.runs import chat, write_lines
from support.stock import as_tiktoken
from torchtune.models.llama3 import llama3_tokenizer

from tt_ext.data import auto_dataset
from tt_ext.data.chat import layouts
from tt_ext.errors import UserError

ON_POLICY = "on_policy.fraction=1"
ASKED = chat("Why, then?")["messages"]
LAYOUTS = {
    "prompt": {"prompt": "Why, then?"},
    "question": {"Question": "Why, then?", "id": 7},
    "instruction": {"instruction": "Why, then?", "input": ""},
    "messages": {"messages": ASKED},
    "sharegpt": {"conversations": [{"from": "human", "value": "Why, then?"}]},
    "trl": {"prompt": ASKED},
    "empty completion": {"prompt": "Why, then?", "completion": ""},
    "null answer": {"question": "Why, then?", "answer": None},
    "only an end token": {"prompt": "Why, then?", "completion": "<|im_end|>"},
    "empty last turn": chat("Why, then?", " "),
    "rendered": {"prompt": "<|im_start|>user\nWhy, then?<|im_end|>\n<|im_start|>assistant\n"},
}


def asked(tokenizer, messages):
    return tokenizer.hf.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def test_every_layout_gives_the_prompt_of_transformers(prepare, tokenizer):
    data = prepare(list(LAYOUTS.values()), tokenizer, ON_POLICY)
    for name, doc in zip(LAYOUTS, data.train.corpus, strict=True):
        assert doc.tokens.tolist() == asked(tokenizer, ASKED), name
        assert doc.is_prompt and not doc.supervised.any(), name
    assert data.summary["prompts"] == len(LAYOUTS)


def test_prompts_are_found_in_tables_and_in_named_columns(prepare, tokenizer, tmp_path):
    (tmp_path / "lone.csv").write_text('prompt\n"Why, then?"\n')
    (tmp_path / "titled.csv").write_text("My, own, prompts\nid;question\n1;Why, then?\n")
    (tmp_path / "one.json").write_text(json.dumps({"prompt": "Why, then?", "tags": [{"name": "x"}]}))
    pandas.DataFrame([{"prompt": ASKED}]).to_parquet(tmp_path / "a.parquet")
    pandas.DataFrame([{"prompt": "Why, then?"}]).to_excel(tmp_path / "a.xlsx")
    for name in ("lone.csv", "titled.csv", "one.json", "a.parquet", "a.xlsx"):
        (doc,) = prepare([], tokenizer, ON_POLICY, f"data={tmp_path / name}").train.corpus
        assert doc.tokens.tolist() == asked(tokenizer, ASKED), name
    rows, column = [{"task": "Why, then?", "gold": None}], "dataset.columns.prompt=task"
    for columns in ([column], [column, "dataset.columns.completion=gold"]):
        (doc,) = prepare(rows, tokenizer, ON_POLICY, *columns).train.corpus
        assert doc.tokens.tolist() == asked(tokenizer, ASKED)


def test_a_title_that_names_a_prompt_column_is_no_header(answers, tmp_path):
    (tmp_path / "a.csv").write_text("Question\nquestion,answer\na,b\n")
    assert answers(tmp_path / "a.csv") == ["b<|im_end|>"]


def test_a_prompts_reference_answer_is_read_and_not_trained():
    parsed = layouts.parse({"prompt": "2+2?", "answer": 4}, None)
    assert (parsed.reference, parsed.sample.is_prompt, parsed.findings.unread_columns) == ("4", True, [])


def test_a_chat_that_ends_with_a_user_turn_is_answered_there(prepare, tokenizer):
    row = chat("1+1?", "2", "2+2?")
    kinds = {f: list(prepare([row], tokenizer, f"on_policy.fraction={f}").train.corpus) for f in (0, 0.5, 1)}
    assert [[doc.is_prompt for doc in docs] for docs in kinds.values()] == [[False], [False, True], [True]]
    assert kinds[1][0].tokens.tolist() == asked(tokenizer, row["messages"])
    (doc,) = prepare([{"prompt": row["messages"]}], tokenizer, "on_policy.fraction=1").train.corpus
    assert doc.tokens.tolist() == asked(tokenizer, row["messages"])
    with pytest.raises(UserError, match="row 1: its prompt ends with an assistant turn"):
        prepare([{"prompt": row["messages"][:2]}], tokenizer, ON_POLICY)


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_off_policy_steps_on_prompts_alone_are_refused_with_both_ways_forward(prepare, tokenizer, fraction):
    with pytest.raises(UserError, match=r"(?s)on_policy.fraction=1.*tune run tt_ext/generate.*'notes'"):
        prepare([{"question": "a", "notes": "b"}], tokenizer, f"on_policy.fraction={fraction}")


def test_torchtunes_recipes_get_only_the_answered_rows(tokenizer, answers, tmp_path, capsys):
    assert answers(write_lines(tmp_path / "a.jsonl", [chat("a"), chat("b", "c")])) == ["c<|im_end|>"]
    assert "1 rows have no answer" in capsys.readouterr().out
    with pytest.raises(UserError, match="holds only prompts"):
        len(auto_dataset(tokenizer, str(write_lines(tmp_path / "b.jsonl", [chat("a")]))))


def test_packs_leave_each_prompt_room_for_its_answer(prepare, tokenizer):
    rows = [chat(f"Question {n}") for n in range(100)] + [chat("long " * 3000)]
    data = prepare(rows, tokenizer, ON_POLICY, "on_policy.max_new_tokens=200")
    packs = [data.train[n] for n in range(len(data.train))]
    assert max(sum(len(doc.tokens) + 200 for doc in pack) for pack in packs) <= 2048
    assert (sum(map(len, packs)), max(map(len, packs)), data.summary["too_long"]) == (100, 9, 1)


def test_a_torchtune_tokenizer_gives_the_prompt_that_it_trains_after(prepare, toys, tmp_path):
    as_tiktoken(toys.student, tmp_path)
    tokenizer = llama3_tokenizer(str(tmp_path / "tokenizer.model"), max_seq_len=128)
    overrides = ("on_policy.fraction=0.5", "teacher_prompt=Secret.")
    prompt, answered = prepare([chat("Why?"), chat("Why?", "So")], tokenizer, *overrides).train.corpus
    for start, whole in ((prompt, answered), (prompt.teacher_view, answered.teacher_view)):
        rest = whole.tokens[len(start.tokens) :].tolist()
        assert whole.tokens.tolist() == start.tokens.tolist() + rest
        assert tokenizer.decode(rest) == "So"
    assert "Secret." in tokenizer.decode(prompt.teacher_view.tokens.tolist())
