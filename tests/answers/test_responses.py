"""An answer that a template renders must parse back to itself, for every template that TRL ships."""

import json
import re

import numpy as np
import pytest
from support.templates import NAMES, answer, encode, template_text, toy_for, user
from trl.chat_template_utils import add_response_schema

from tt_ext.answers.responses import ResponseParser
from tt_ext.data.chat.tool_calls import call_format
from tt_ext.data.samples import BadRow
from tt_ext.generation.interface import Completion

# These write calls in a syntax that only a declared `response_template` can parse.
MAY_BE_UNREADABLE = re.compile("deepseekv4|gemma4|diffusion_gemma|inkling|lfm2|muse|olmo3")
PROPERTIES = {"city": {"type": "string", "description": "c"}, "days": {"type": "integer", "description": "d"}}
FUNCTION = {"name": "weather", "description": "f", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]


def call(**arguments):
    return {"type": "function", "function": {"name": "weather", "arguments": arguments}}


ANSWERS = [
    answer("SAY it"),
    answer("SAY", reasoning="WHY\nso"),
    answer("", call(city="7", days=3)),
    answer("", call(city="A b"), call(city="B")),
    answer("", call()),
    answer("SAY", call(city="A"), reasoning="WHY"),
]


def rendered(tokenizer, message):
    doc = encode(tokenizer, [user("ASK"), message], TOOLS).documents[-1]
    return doc.tokens[: np.argmax(doc.supervised)].tolist(), Completion(
        doc.tokens[doc.supervised].tolist(), True
    )


@pytest.mark.parametrize("name", NAMES)
def test_round_trip(name, tmp_path):
    tokenizer = toy_for(template_text(name), tmp_path)
    parser, checked = ResponseParser(tokenizer), 0
    for given in ANSWERS:
        try:
            prompt, completion = rendered(tokenizer, given)
        except BadRow:
            continue
        text, calls = tokenizer.decode(completion.tokens), given.get("tool_calls", [])
        if calls and (call_format(tokenizer.template) is None or text.count("weather") < len(calls)):
            continue  # The template has no syntax for these calls.
        response = parser.parse(prompt, completion, TOOLS)
        if response.has_unreadable_call:
            assert calls
            assert MAY_BE_UNREADABLE.match(name)
            continue
        kept = given["content"] if "SAY" in text else ""
        reasoning = given.get("reasoning_content") if "WHY" in text else None
        assert response == (answer(kept, *calls, reasoning=reasoning), False, False)
        checked += 1
    assert checked >= 2


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen3", "<think>\nWHY and", answer("", reasoning="WHY and")),
        ("qwen3_thinking_2507", "WHY and", answer("", reasoning="WHY and")),
        ("qwen3", "Write <think> and </think>.", answer("Write <think> and </think>.")),
        ("qwen3", "A<|im_start|>B", answer("AB")),
        ("qwen3", '<tool_call>\n{"name": "weather", "arguments": {"city": ', None),
        (
            "gptoss",  # A call's header in another order than the template's.
            "<|channel|>analysis<|message|>WHY<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.weather json<|message|>{"city":"A"}',
            answer("", call(city="A"), reasoning="WHY"),
        ),
    ],
)
def test_what_models_write_beyond_their_templates(name, text, expected, tmp_path):
    tokenizer = toy_for(template_text(name), tmp_path)
    prompt = tokenizer.hf.apply_chat_template([user("ASK")], add_generation_prompt=True)["input_ids"]
    completion = Completion(tokenizer.encode(text, add_bos=False, add_eos=False), False)
    response = ResponseParser(tokenizer).parse(prompt, completion, TOOLS)
    assert (None if response.has_unreadable_call else response.message) == expected


def test_a_declared_response_template_parses_other_calls(tmp_path):
    tokenizer = toy_for(template_text("gemma4"), tmp_path)
    add_response_schema(tokenizer.hf)
    given = answer("", call(city="A", days=3))
    assert ResponseParser(tokenizer).parse(*rendered(tokenizer, given), TOOLS) == (given, False, False)


STRING, NULL = {"type": "string"}, {"type": "null"}
TYPED = [
    ({"anyOf": [STRING, NULL]}, "12345"),
    ({"anyOf": [STRING, NULL]}, None),
    ({"anyOf": [{"type": "integer"}, NULL]}, 12),
    ({"oneOf": [{"type": "integer"}, STRING]}, "02134"),
    ({"oneOf": [{"type": "array"}, STRING]}, ["a", 1]),
    ({"allOf": [{"$ref": "#/$defs/Code"}]}, "1.50"),
    ({"$ref": "#/$defs/Cycle"}, "7"),
    ({"type": ["string", "null"]}, "true"),
    ({"type": ["boolean", "null"]}, True),
    ({"type": "number"}, 1.5),
    ({"type": "object"}, {"a": "1"}),
    ({"type": "str, optional"}, "12"),
    ({"type": "List[str]"}, ["12"]),
    (STRING, "null"),
    (STRING, '{"a": 1}'),
    ({"enum": ["1", "2"]}, "1"),
    ({"enum": ["all", 1]}, 1),
    ({"const": "7"}, "7"),
]


@pytest.mark.parametrize("name", ["qwen3_5_think", "glm4moe"])
def test_tagged_arguments_get_the_types_of_their_schema(name, tmp_path):
    tokenizer = toy_for(template_text(name), tmp_path)
    definitions = {"Code": STRING, "Cycle": {"anyOf": [{"$ref": "#/$defs/Cycle"}, STRING]}}
    schemas = {f"key_{n}": schema for n, (schema, _) in enumerate(TYPED)}
    tools = [{"name": "weather", "parameters": {"properties": schemas, "$defs": definitions}}]
    given = answer("", call(**{key: value for key, (_, value) in zip(schemas, TYPED, strict=True)}))
    parsed = ResponseParser(tokenizer).parse(*rendered(tokenizer, given), tools).message
    assert json.dumps(parsed) == json.dumps(given)  # In Python, True equals 1.


def test_a_declared_response_template_follows_the_schema_too(tmp_path):
    tokenizer = toy_for(template_text("gemma4"), tmp_path)
    add_response_schema(tokenizer.hf)
    tools = [{"name": "weather", "parameters": {"properties": {"city": {"anyOf": [STRING, NULL]}}}}]
    given = answer("", call(city="12345"))
    assert ResponseParser(tokenizer).parse(*rendered(tokenizer, given), tools).message == given
