"""Rows as ms-swift and verl write them, and columns that a dotted path names."""

import json

import pandas
import pytest
from support.runs import chat, write_lines

from tt_ext.data import auto_dataset
from tt_ext.data.chat import layouts
from tt_ext.data.chat.messages import Findings
from tt_ext.data.io.readers import Note
from tt_ext.errors import UserError

QUESTION = {"role": "user", "content": "Weather in Oslo and Rome?"}
CALLS = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Rome")]
VERL = {
    "data_source": "sums",
    "prompt": [{"role": "user", "content": "2+2?"}],
    "reward_model": {"style": "rule", "ground_truth": "4"},
    "extra_info": {"question": "Two and two?", "Answer": "It is 4.", "hints": ["Add.", "Count."]},
}


@pytest.mark.parametrize("role", ["tool_call", "function_call"])
@pytest.mark.parametrize("text", [None, "", "Let me look."])
def test_consecutive_calls_and_the_text_before_them_are_one_turn(samples, tmp_path, role, text):
    def results(role):
        return [{"role": role, "content": degrees} for degrees in ("3", "20")]

    def turn(content, calls):
        return {"role": "assistant", "content": content, "tool_calls": calls}

    before = [] if text is None else [{"role": "assistant", "content": text}]
    calls = [{"role": role, "content": json.dumps(call)} for call in CALLS]
    agent = {"messages": [QUESTION, *before, *calls, *results("tool_response"), calls[0]]}
    openai = {"messages": [QUESTION, turn(text or "", CALLS), *results("tool"), turn("", CALLS[:1])]}
    parsed = layouts.parse(agent, None)
    assert (parsed.sample, parsed.findings) == (layouts.parse(openai, None).sample, Findings())
    assert parsed.sample.trained == [False, True, False, False, True]
    one, other = samples(write_lines(tmp_path / "a.jsonl", [agent, openai]))
    assert one == other


def test_an_answer_with_no_loss_is_context():
    messages = chat("a", "wrong", "b", "right")["messages"]
    messages[1]["loss"], messages[3]["loss"] = False, True
    parsed = layouts.parse({"messages": messages}, None)
    assert (parsed.sample.trained, parsed.findings) == ([False, False, False, True], Findings())
    calls = [{"role": "tool_call", "content": json.dumps(call)} for call in CALLS]
    calls[0]["loss"] = False
    assert layouts.parse({"messages": [QUESTION, *calls]}, None).sample.trained == [False, False]


@pytest.fixture(params=["jsonl", "parquet", "csv", "flat.csv"])
def parse_verl(request, tokenizer, tmp_path):
    file = tmp_path / f"rows.{request.param}"
    if request.param == "jsonl":
        write_lines(file, [VERL, VERL])
    elif request.param == "parquet":
        pandas.DataFrame([VERL]).to_parquet(file)
    else:
        table = pandas.DataFrame([VERL]) if request.param == "csv" else pandas.json_normalize([VERL])
        table.to_csv(file, index=False)

    def parse(**columns):
        dataset = auto_dataset(tokenizer, str(file), columns=columns)
        (part,) = dataset.spec().parts
        return layouts.parse(
            next(row for _, row in part.rows() if not isinstance(row, Note)), dataset.columns
        )

    return parse


def test_verls_reference_is_read(parse_verl):
    for parsed in (
        parse_verl(),
        parse_verl(reference="reward_model.ground_truth"),
        parse_verl(prompt="prompt"),
    ):
        assert (parsed.sample.messages, parsed.reference) == (VERL["prompt"], "4")
        unread = [name for name in parsed.findings.unread_columns if not name.startswith("extra_info")]
        assert unread == ["data_source", "reward_model.style"]


def test_any_role_takes_a_dotted_path(parse_verl):
    parsed = parse_verl(
        prompt="extra_info.question", completion="extra_info.answer", system="extra_info.hints.1"
    )
    assert [message["content"] for message in parsed.sample.messages] == [
        "Count.",
        "Two and two?",
        "It is 4.",
    ]
    assert {"prompt", "extra_info.hints.0", "reward_model.ground_truth"} <= set(
        parsed.findings.unread_columns
    )
    assert not {"extra_info", "extra_info.hints", "extra_info.answer"} & set(parsed.findings.unread_columns)


def test_a_path_that_leads_nowhere_names_the_keys(samples, tmp_path):
    with pytest.raises(UserError, match=r"row 1: .*'extra_info\.problem'.*extra_info\.question"):
        samples(write_lines(tmp_path / "a.jsonl", [VERL]), columns={"prompt": "extra_info.problem"})


def test_a_column_that_is_named_as_the_reference_is_no_answer():
    parsed = layouts.parse({"question": "2+2?", "answer": "4"}, {"reference": "answer"})
    assert (parsed.sample.is_prompt, parsed.reference, parsed.findings) == (True, "4", Findings())


def test_a_reference_is_called_unread_only_if_it_is():
    assert layouts.parse({"prompt": "2+2?", "reference": "4"}, None).findings.unread_columns == []
    assert layouts.parse({"prompt": "2+2?", "reference": {"a": 4}}, None).findings.unread_columns == [
        "reference"
    ]


def test_the_label_0_marks_a_bad_answer_unless_it_may_be_a_class():
    row = {"prompt": "a", "completion": "b"}
    assert layouts.parse(row | {"kto_tag": 0}, None).sample is None
    assert layouts.parse(row | {"label": 0}, {"label": "label"}).sample is None
    assert layouts.parse(row | {"label": 1}, {"label": "label"}).findings == Findings()
    assert layouts.parse(row | {"label": 0}, None).findings.warnings == [layouts.LABEL_ZERO]
