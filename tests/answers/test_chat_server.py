import json
import os
import threading

import pytest
from support.chat_servers import ChatStandIn, question
from support.servers import Refusal

from tt_ext.answers import chat_server
from tt_ext.answers.chat_server import ChatServer
from tt_ext.errors import UserError

KEY, VARIABLE = "evaluate.models.other", "TT_EXT_TEST_KEY"


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(chat_server, "_BACKOFF", lambda _state: 0)


def connect(url):
    return ChatServer(url, KEY, VARIABLE)


def answer_of(stand_in, asked=None):
    return dict(connect(stand_in.url).answer([asked or question("Hi")], 20))[0]


def test_answers_come_as_they_end():
    released = threading.Event()

    def reply(body):
        text = body["messages"][0]["content"]
        return text.upper() if text == "quick" or released.wait(30) else "never released"

    with ChatStandIn(reply) as stand_in:
        arriving = connect(f"{stand_in.url}/v1/").answer([question("slow"), question("quick")], 20)
        assert next(arriving) == (1, ("QUICK", "QUICK", 7, True, [], False))
        released.set()
        assert [(index, answer.content) for index, answer in arriving] == [(0, "SLOW")]
    assert {(x["model"], x["temperature"], x["max_tokens"]) for x in stand_in.bodies} == {("stand-in", 0, 20)}


def test_plain_text_is_continued():
    with ChatStandIn(lambda _: {"text": " a time", "finish_reason": "length"}) as stand_in:
        answer = answer_of(stand_in, question("Once upon", is_text=True))
    assert (answer.content, answer.stopped) == (" a time", False)
    assert (stand_in.requests[-1][0], stand_in.bodies[0]["prompt"]) == ("/v1/completions", "Once upon")


@pytest.mark.parametrize(
    "message",
    [
        {"content": "4", "reasoning_content": "Hmm"},
        {"content": "4", "reasoning": "Hmm"},
        {"content": "<think>Hmm</think>\n4"},
    ],
)
def test_reasoning_is_not_content(message):
    with ChatStandIn(lambda _: {"message": message}) as stand_in:
        assert answer_of(stand_in)[:2] == ("<think>Hmm</think>\n4", "4")


def test_tools_are_sent_and_calls_are_read():
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    before = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "2"}]
    made = [{"function": {"name": "add", "arguments": text}} for text in ('{"a": 1}', '{"a": ')]
    with ChatStandIn(lambda _: {"message": {"content": None, "tool_calls": made}}) as stand_in:
        answer = answer_of(stand_in, question("Again", before, [{"name": "add"}], {"enable_thinking": False}))
    assert (answer.content, answer.tool_calls, answer.has_unreadable_call) == ("", [call], True)
    [body] = stand_in.bodies
    [sent] = body["messages"][0]["tool_calls"]
    assert (sent["function"]["arguments"], sent["id"]) == ('{"a": 1}', body["messages"][1]["tool_call_id"])
    assert body["tools"] == [{"type": "function", "function": {"name": "add"}}]
    assert body["chat_template_kwargs"] == {"enable_thinking": False}
    assert "tool_call_id" not in before[1]


def test_one_of_several_models_must_be_named():
    with ChatStandIn(lambda body: body["model"], [{"id": "org/big"}, {"id": "small@q4"}]) as stand_in:
        with pytest.raises(UserError, match=f"{KEY}={stand_in.url}#org/big"):
            connect(stand_in.url)
        with pytest.raises(UserError, match="Did you mean 'org/big'"):
            connect(f"{stand_in.url}#org/bog")
        server = connect(f"{stand_in.url}/v1#small%40q4")
        assert (server.name, server.url) == ("small@q4", stand_in.url)
        assert next(server.answer([question("Hi")], 5))[1].content == "small@q4"


def test_the_description_outlasts_a_restart_but_not_new_weights(tmp_path):
    (weights := tmp_path / "model.safetensors").touch()
    models = [{"id": "student", "root": str(tmp_path)}]
    with ChatStandIn(str, models) as one, ChatStandIn(str, models) as other:
        described = json.dumps(connect(one.url).description)
        assert json.dumps(connect(other.url).description) == described
        os.utime(weights, (1, 1))
        assert json.dumps(connect(one.url).description) != described


def test_errors_name_the_key_and_no_secret(monkeypatch):
    with ChatStandIn(lambda _: "Hello", api_key="right") as stand_in:
        monkeypatch.setenv(VARIABLE, "hunter2")
        with pytest.raises(UserError, match=f"{KEY}: .*401.*{VARIABLE}") as caught:
            connect(stand_in.url)
        assert "hunter2" not in str(caught.value)
        monkeypatch.setenv(VARIABLE, "right")
        assert answer_of(stand_in).content == "Hello"
    with pytest.raises(UserError, match=f"{KEY}: .*connection refused"):
        connect(stand_in.url)
    with pytest.raises(UserError, match=f"{KEY} must look like"):
        connect(stand_in.url.removeprefix("http://"))
    with pytest.raises(UserError, match="%23"):
        connect(f"{stand_in.url}#ter2@127.0.0.1")


def test_passing_faults_are_retried_and_lasting_ones_end():
    faults = [Refusal(429), {"message": None}, {"finish_reason": "abort"}, Refusal(503)]

    def reply(_body):
        if isinstance(outcome := faults.pop() if faults else "Hello", Refusal):
            raise outcome
        return outcome

    with ChatStandIn(reply) as stand_in:
        assert answer_of(stand_in).content == "Hello"
        faults += [Refusal(500, "out of memory")] * 100
        with pytest.raises(UserError, match=f"{KEY}: .*out of memory"):
            answer_of(stand_in)
        faults.append(Refusal(500, "Failed to parse input at pos 3"))
        assert answer_of(stand_in, question("Hi", tools=[{"name": "add"}])).has_unreadable_call


def test_a_limit_beyond_the_context_is_dropped_and_a_prompt_beyond_it_is_refused():
    def reply(body):
        if len(body["messages"][0]["content"]) + (body["max_tokens"] or 1) > 10:
            raise Refusal(400, "This model's maximum context length is 10 tokens")
        return "Hello"

    with ChatStandIn(reply) as stand_in:
        assert answer_of(stand_in).content == "Hello"
        with pytest.raises(UserError, match="row 1 does not fit"):
            answer_of(stand_in, question("Far too long"))


def test_parameters_that_a_reasoning_model_refuses_are_replaced():
    def reply(body):
        if "max_tokens" in body:
            raise Refusal(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        if "temperature" in body:
            raise Refusal(400, "Unsupported value: 'temperature' does not support 0 with this model.")
        return str(body["max_completion_tokens"])

    with ChatStandIn(reply) as stand_in:
        assert answer_of(stand_in).content == "20"
