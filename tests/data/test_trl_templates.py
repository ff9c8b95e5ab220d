"""The labelling rule on every template that TRL ships.

The oracle renders prompts with transformers alone, and takes what it knows of each model from the tables here.
"""

import json
import re

import pytest
from support.templates import (
    BAR,
    LOW,
    NAMES,
    TOOLS,
    answer,
    call,
    encode,
    result,
    stretches,
    system,
    template_text,
    toy_for,
    user,
)
from transformers.utils.chat_template_utils import render_jinja_template

from tt_ext.data.samples import BadRow

# By the start of a template's name: the token that ends an answer, and the one that ends tool calls.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": [f"<{BAR}end{LOW}of{LOW}sentence{BAR}>"],
    "gemma4_v2|gemma4_v6": ["<turn|>"],
    "gemma4|diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "lfm2|nemotron|qwen|smollm|phi4$": ["<|im_end|>"],
    "llama3": ["<|eot_id|>"],
    "llava|mistral|olmo3": ["</s>"],
    "muse": ["<|eot|>"],
    "phi": ["<|end|>"],
}
REASONS = re.compile(
    "deepseek(?!v3_v[34])|diffusion_gemma|gemma4|glm|gptoss|inkling|laguna|lfm2_2_5|lfm2_v3|mistral_(large|medium)"
    "|muse|nemotron|olmo3_think|qwen3(?!_coder|_vl|_instruct_2507$)"
)
NEEDS_PARTS = re.compile("idefics|llava|smolvlm$")
EMPTY_BLOCK = r"(\s*<think>\s*</think>\s*)?"

CHATS = {
    "plain": [user("ASK1"), answer("SAY1")],
    "turns": [user("ASK1"), answer("SAY1"), user("ASK2"), answer("SAY2")],
    "system": [system("RULES"), user("ASK1"), answer("SAY1"), user("ASK2"), answer("SAY2")],
    "field": [user("ASK1"), answer("SAY1", reasoning="WHY1")],
    "inline": [user("ASK1"), answer("<think>WHY1</think>SAY1")],
    "field, turns": [
        *(user("ASK1"), answer("SAY1", reasoning="WHY1")),
        *(user("ASK2"), answer("SAY2")),
        *(user("ASK3"), answer("SAY3", reasoning="WHY3")),
    ],
    "inline, turns": [
        *(user("ASK1"), answer("<think>\nWHY1\n</think>\n\nSAY1")),
        *(user("ASK2"), answer("<think>\nWHY2\n</think>\n\nSAY2")),
    ],
    "call": [user("ASK1"), answer("", call(1, "CITY1")), result(1, "DATA1"), answer("SAY1")],
    "call beside text": [user("ASK1"), answer("SAY1", call(1, "CITY1")), result(1, "DATA1"), answer("SAY2")],
    "parallel calls": [
        *(user("ASK1"), answer("", call(1, "CITY1"), call(2, "CITY2"), call(3, "CITY3"))),
        *(result(1, "DATA1"), result(2, "DATA2"), result(3, "DATA3"), answer("SAY1")),
    ],
    "calls with reasoning": [
        *(user("ASK1"), answer("", call(1, "CITY1"), reasoning="WHY1"), result(1, "DATA1")),
        *(answer("", call(2, "CITY2"), reasoning="WHY2"), result(2, "DATA2")),
        *(answer("SAY1", reasoning="WHY3"), user("ASK2"), answer("SAY2", reasoning="WHY4")),
    ],
}
# The warning that must be given if, and only if, a kind of word is missing.
WARNINGS = {
    "WHY": "hold reasoning that",
    "SAY": "hold text beside a tool call",
    "CITY": "hold tool calls that the chat template leaves out",
    "DATA": "hold a tool result",
    "RULES": "hold a system message",
    "FORECAST": "hold tool definitions",
    "ASK": "hold a user message",
}


def words(value):
    return set(re.findall(rf"(?:{'|'.join(WARNINGS)})\d*", json.dumps(value)))


def client_forms(name, message):
    """The ways in which an inference client might send a message."""
    inline = re.fullmatch(r"<think>\s*(\w+)\s*</think>\s*(\w+)", message["content"])
    calls = message.get("tool_calls", [])
    as_json = [
        c | {"function": c["function"] | {"arguments": json.dumps(c["function"]["arguments"])}} for c in calls
    ]
    lines = "\n".join(filter(None, [message["content"], *(json.dumps(c["function"]) for c in calls)]))
    forms = {
        "as given": message,
        "reasoning parsed": answer(inline[2], reasoning=inline[1]) if inline else message,
        "JSON arguments": message | {"tool_calls": as_json} if calls else message,
        "null content": message | {"tool_calls": as_json, "content": None} if calls else message,
        "calls as text": answer(lines, reasoning=message.get("reasoning_content")) if calls else message,
    }
    if inline and "gemma4" in name:  # Its model has other tags, so <think> would be plain text.
        forms = dict.fromkeys(forms, forms["reasoning parsed"])
    # These templates read the reasoning as `thinking`, a name that older transformers do not add.
    if name.startswith(("gptoss", "lfm2_2_5")):
        forms = {
            key: form | {"thinking": form["reasoning_content"]} if form.get("reasoning_content") else form
            for key, form in forms.items()
        }
    if name.startswith("olmo3_think") and message["role"] == "tool":
        forms = {key: form | {"role": "environment"} for key, form in forms.items()}
    if NEEDS_PARTS.match(name):
        forms = {
            key: form | {"content": [{"type": "text", "text": form["content"]}]}
            for key, form in forms.items()
        }
    return forms.values()


def renderings(name, messages, tools, **kwargs):
    """What transformers renders, for each form that the template takes."""
    texts, text = [], template_text(name)
    forms = {json.dumps(form): form for form in zip(*(client_forms(name, m) for m in messages), strict=True)}
    for form in forms.values():
        try:
            variables = {"bos_token": "<s>", "eos_token": "</s>"} | kwargs
            texts += render_jinja_template([list(form)], tools, chat_template=text, **variables)[0]
        except Exception:
            continue
    return texts


def without_date(text):
    return re.sub(r"\d{4}-\d\d-\d\d|\d\d \w{3} \d{4}|\w+day, \w+ \d+, \d{4}", "DATE", text)


def trained_turns(tokenizer, encoded):
    """(context, completion) of each supervised stretch."""
    for doc in encoded.documents:
        context = ""
        for is_supervised, text in stretches(tokenizer, doc):
            if is_supervised:
                yield context, text
            context += text


def check(name, tokenizer, stops, messages):
    tools = TOOLS if "CITY1" in words(messages) else None
    try:
        encoded = encode(tokenizer, messages, tools)
    except BadRow:
        # Only a chat that the template refuses may be refused. Calls as text are no way round its own syntax.
        rendered = renderings(name, messages, tools)
        assert not [text for text in rendered if '"arguments": {"city"' not in text]
        return
    warned = " ".join(encoded.warnings)
    kwargs = dict.fromkeys(re.findall(r"rendered with (\w+)=true", warned), True)
    indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    turns = list(trained_turns(tokenizer, encoded))
    assert len(turns) == len(indices)

    # On-policy steps and evaluation start from these, whatever the answer was.
    for doc, answers in zip(encoded.documents, encoded.answers, strict=True):
        prompts = renderings(name, messages[: answers[-1]], tools, add_generation_prompt=True)
        assert without_date(tokenizer.decode(doc.prompt.tolist())) in map(without_date, prompts)

    missing = set()
    for index, (context, completion) in zip(indices, turns, strict=True):
        message = messages[index]
        prompts = renderings(name, messages[:index], tools, add_generation_prompt=True, **kwargs)
        masked = "" if "WHY" in completion else EMPTY_BLOCK
        assert any(re.fullmatch(re.escape(without_date(p)) + masked, without_date(context)) for p in prompts)

        stop = stops[-1] if "tool_calls" in message and "line of JSON" not in warned else stops[0]
        assert completion.endswith(stop)
        assert sum(completion.count(token) for token in stops) == 1
        assert words(completion) <= words(message)
        assert all(completion.count(word) == 1 for word in words(completion))
        assert "{'city'" not in completion
        missing |= words(message) - words(completion)

        # What the prompt opens is closed once, and nothing is opened twice.
        turn = re.search(r"(<think>\s*|<\|channel>thought\s*)?\Z", context)[0] + completion
        for start, end in (("<think>", "</think>"), ("<|channel>", "<channel|>")):
            assert turn.count(start) == turn.count(end) <= 1
        # Where the template itself continues the prompt with the whole turn, that is the completion.
        wholes = [
            w for w in renderings(name, messages[: index + 1], tools, **kwargs) if w.startswith(context)
        ]
        continuations = [
            w.removeprefix(context) for w in wholes if words(w[len(context) :]) == words(completion)
        ]
        if continuations and turn == completion and not name.startswith(("deepseek_r1", "deepseekv3_v3")):
            assert any((text + stop).startswith(completion) for text in continuations)

    inputs = [message for message in messages if message["role"] != "assistant"]
    missing |= words([inputs, tools]) - words(turns[-1][0])
    for kind, warning in WARNINGS.items():
        assert (warning in warned) == any(word.startswith(kind) for word in missing), (kind, warned)
    if REASONS.match(name):
        assert not any(word.startswith("WHY") for word in missing)
    assert ("line of JSON" in warned) == bool(tools and "tool_calls" not in template_text(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_answer_is_trained_once_after_the_prompt_of_inference(name, tmp_path):
    stops = next(tokens for pattern, tokens in STOPS.items() if re.match(pattern, name))
    # GLM's template ends a turn with nothing, so only its generation config names the stop tokens.
    tokenizer = toy_for(template_text(name), tmp_path, stops=stops if name.startswith("glm") else ())
    assert {tokenizer.decode([token]) for token in tokenizer.stop_tokens} == {"</s>", *stops}
    assert tokenizer.decode([tokenizer.end_of_turn_id]) == stops[0]
    for title, messages in CHATS.items():
        try:
            check(name, tokenizer, stops, messages)
        except AssertionError as error:
            error.add_note(f"The chat: {title}")
            raise
