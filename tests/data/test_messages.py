"""No part of a message is lost, repeated or run together in silence."""

import json

import pytest
from support.runs import chat, write_lines

from tt_ext.data.chat import layouts, messages
from tt_ext.data.samples import BadRow

SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION, ANSWER = chat("2+2?", "4")["messages"]
CITY = {"city": "Oslo"}


def parse_answer(**fields):
    parsed = layouts.parse({"messages": [QUESTION, {"role": "assistant", **fields}]}, None)
    return parsed.sample.messages[-1], parsed.findings


@pytest.mark.parametrize("key", ["arguments", "parameters", "args", "input", "Arguments"])
def test_tool_arguments_are_read_under_each_usual_name(key):
    call = {"name": "weather", key: CITY}
    for fields in (
        {"tool_calls": [call]},
        {"tool_calls": [{"type": "function", "function": call}]},
        {"tool_calls": [{"function": {"name": "weather"}, key: CITY}]},
        {"role": "function_call", "content": json.dumps(call)},
    ):
        message, findings = parse_answer(**fields)
        assert message["tool_calls"][0]["function"] == {"name": "weather", "arguments": CITY}
        assert findings == messages.Findings()


def test_other_keys_of_a_tool_call_are_refused_or_reported():
    flat = {"name": "weather", **CITY}
    with pytest.raises(BadRow, match="'city' but no 'arguments'"):
        parse_answer(tool_calls=[flat])
    assert parse_answer(role="function_call", content=json.dumps(flat))[1].warnings == [
        messages.UNREADABLE_CALL
    ]
    _, findings = parse_answer(tool_calls=[flat | {"arguments": {"day": 1}, "args": {"day": 2}}])
    assert findings.unread_columns == ["city (in a tool call)", "args (in a tool call)"]
    assert (
        parse_answer(tool_calls=[{"name": "now", "id": "a"}])[0]["tool_calls"][0]["function"]["arguments"]
        == {}
    )


@pytest.mark.parametrize(
    ("prompt", "chosen"), [([SYSTEM, QUESTION], [QUESTION, ANSWER]), ([QUESTION], [SYSTEM, QUESTION, ANSWER])]
)
def test_a_repeated_question_is_kept_once(prompt, chosen):
    sample = layouts.parse({"prompt": prompt, "chosen": chosen}, None).sample
    assert (sample.messages, sample.trained) == ([SYSTEM, QUESTION, ANSWER], [False, False, True])


def test_a_completion_with_another_question_is_reported():
    parsed = layouts.parse({"prompt": [QUESTION], "chosen": chat("3+3?", "6")["messages"]}, None)
    assert parsed.findings.warnings == [layouts.TWO_PROMPTS]


@pytest.mark.parametrize("empty", ["<think>\n\n</think>\n\n", "</think>", "[THINK][/THINK]"])
def test_an_empty_reasoning_block_alone_is_no_answer(answers, tmp_path, empty):
    rows = [chat("a", empty), {"prompt": "a", "completion": f"{empty}<|im_end|>"}, chat("a", "b")]
    assert answers(write_lines(tmp_path / "a.jsonl", rows)) == ["b<|im_end|>"]
    assert parse_answer(content=empty)[1].warnings == [messages.EMPTY_ANSWER]
    assert parse_answer(content=f"{empty}4")[1].warnings == []


def test_blank_reasoning_alone_is_no_answer():
    assert parse_answer(content="", reasoning_content="\n")[1].warnings == [messages.EMPTY_ANSWER]


def test_a_second_reasoning_field_is_reported_if_it_differs():
    message, findings = parse_answer(content="4", thinking="short", reasoning="long")
    assert (message["reasoning_content"], findings.unread_columns) == ("short", ["reasoning (in a message)"])
    assert parse_answer(content="4", thinking="same", reasoning="same")[1].unread_columns == []


def test_bare_strings_are_joined_only_at_white_space():
    lines = ["Line one.", "Line two."]
    for row in (
        chat("a", lines),
        {"prompt": "a", "completion": [{"type": "text", "text": lines}]},
        {"text": lines},
        chat("a", [1, 2]),
    ):
        with pytest.raises(BadRow, match="would run together"):
            layouts.parse(row, None)
    assert parse_answer(content=["Line one.\n", "Line two."])[0]["content"] == "Line one.\nLine two."
