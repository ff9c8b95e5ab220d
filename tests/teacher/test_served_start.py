"""The commands that start a server, the wait for one, and what is quoted of its replies."""

import base64
import html
import json
import re
import socket
import threading
import time
import urllib.parse
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.runs import CONFIG
from support.servers import LlamaCpp, Refusal, Sglang, Vllm

from tt_ext.config.blocks import API_KEY_VARIABLE
from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.generation.interface import Request, SamplingParams, complete_all
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.teacher.served.checkpoint import HFCheckpoint
from tt_ext.teacher.served.endpoint import Endpoint, Rejected, TooLong, Unreachable
from tt_ext.teacher.served.protocols import Sampling

GENERATING = {"task": "generate"}


def refusal(connect, *arguments, **options):
    with pytest.raises(UserError) as raised:
        connect(*arguments, **options)
    return str(raised.value)


@pytest.mark.parametrize(
    ("kind", "options", "dtype", "needs_outputs"),
    [
        (Vllm, {}, torch.bfloat16, True),
        (Vllm, {}, torch.float16, True),
        (Vllm, GENERATING, torch.bfloat16, True),
        (Sglang, {"hidden_states": False}, torch.bfloat16, False),
    ],
)
def test_an_fp32_teacher_that_the_server_has_cast_is_refused(
    connect, serve, others, kind, options, dtype, needs_outputs
):
    server = serve(kind, others.half, dtype=dtype, **options)
    assert re.search(
        "rounds the fp32 weights(?s:.*)--dtype float32", refusal(connect, server, needs_outputs=needs_outputs)
    )
    teacher = connect(server, settings=[f"teacher={others.half}"], needs_outputs=needs_outputs)
    assert "--dtype" not in teacher.generating_commands()


def test_the_command_for_generating_does_not_pool_and_holds_a_prompt_and_its_answer(connect, serve, toys):
    server = serve(Vllm)
    settings = "tokenizer.max_seq_len=100", "generate.max_new_tokens=200"
    command = f"\n  vllm serve {toys.teacher} --dtype float32 --max-model-len 308 --host 127.0.0.1 --port {server.port}"
    assert refusal(connect, server, settings=settings, needs_outputs=False).endswith(command)
    teacher = connect(server, settings=settings)
    assert teacher.generating_commands() == command
    assert f"--max-model-len {teacher.profile.max_positions} " in teacher.generating_commands(10**6)


def test_more_top_tokens_than_vllm_allows_get_the_command_that_allows_them(connect, serve):
    message = refusal(connect, serve(Vllm, **GENERATING), settings=["teacher_server.top_k=32"])
    assert "--max-logprobs 32" in message and "pooling" not in message
    assert (
        connect(serve(Vllm, max_logprobs=32, **GENERATING), settings=["teacher_server.top_k=32"]).top_k == 32
    )


def test_an_adapter_has_its_base_models_context(connect, serve):
    server = serve(Vllm, adapters=["sql"], context=24, **GENERATING)
    teacher = connect(server, settings=["teacher_server.model=sql"], needs_outputs=False)
    generator = teacher.generator(teacher.world, ExecutionMode(), 1)
    with pytest.raises(UserError, match="holds 24 tokens"):
        complete_all(generator, [Request(np.arange(10, 40), 5)], SamplingParams())
    with pytest.raises(TooLong):
        teacher.servers[0].complete([10, 11], Sampling(100, 0.0, 1.0, seed=0))


def test_sglang_is_known_by_the_weights_that_it_has_and_not_those_that_it_started_with(
    connect, serve, toys, others
):
    updated = serve(Sglang, others.lora, name="someone/tuned", started_with=str(toys.teacher))
    assert "calls its model someone/tuned" in refusal(connect, updated)
    connect(serve(Sglang, started_with="someone/tuned"))


@pytest.mark.parametrize("how", ["refuses connections", "503"])
def test_a_server_that_is_loading_is_waited_for(connect, serve, monkeypatch, capsys, how):
    server, clock = serve(Vllm if how == "refuses connections" else LlamaCpp), SimpleNamespace(now=0.0)

    def loading(*_):
        raise Refusal(503, "Loading model")

    def sleep(seconds):
        clock.now += seconds
        if clock.now >= 120:
            server.fault = None
            if how == "refuses connections":
                server.start()

    server.fault = loading
    if how == "refuses connections":
        server.stop()
    for module in ("tenacity", "tenacity.nap"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    message = refusal(connect, server, settings=["teacher_server.retry_minutes=0.1"])
    assert clock.now == pytest.approx(6) and "retry_minutes=0.1" in message
    assert message.count("--host 127.0.0.1") == 3
    capsys.readouterr()
    connect(server)
    said = capsys.readouterr().err
    assert said.count(f"Waiting up to 10 minutes for {server.url}") == 1
    assert ("connection refused" if how == "refuses connections" else "503 (Loading model)") in said


@contextmanager
def sending(chunks, pause=0.0):
    """The URL of a server that answers one request with these bytes."""

    def answer():
        with suppress(OSError), listener.accept()[0] as client:
            client.recv(2**16)
            for chunk in chunks:
                client.sendall(chunk)
                time.sleep(pause)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize(
    "start", [b"HTTP/1.1 200 OK\r\nX-Slow: ", b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n"]
)
def test_a_reply_that_comes_a_byte_at_a_time_times_out(start):
    with (
        sending([start, *[b"1"] * 3000], pause=0.01) as url,
        pytest.raises(Unreachable, match=r"within 0\.1 s"),
    ):
        Endpoint(url, 0.1).request("/v1/models")


def _each_character(form):
    return lambda text: "".join(form.format(ord(character)) for character in text)


ESCAPES = [
    str,
    repr,
    json.dumps,
    html.escape,
    urllib.parse.quote_plus,
    lambda text: repr(text.encode()),
    lambda text: json.dumps(json.dumps(text).replace("/", "\\/")),
    lambda text: json.dumps(html.escape(text)).replace("&", "\\u0026"),
    lambda text: html.escape(html.escape(text)),
    lambda text: urllib.parse.quote(urllib.parse.quote(text, safe="")),
    lambda text: base64.b64encode(text.encode()).decode(),
    _each_character("\\u{:04X}"),
    _each_character("&#{};"),
]


@pytest.mark.parametrize("in_url", [False, True])
def test_an_echoed_secret_is_removed_however_it_is_escaped(serve, monkeypatch, in_url):
    secret, server = "open/\"se'sa\\me <7>&+" + ("\u00e9" if in_url else ""), serve(Vllm)
    monkeypatch.setenv(API_KEY_VARIABLE, "" if in_url else secret)
    user = f"me:{urllib.parse.quote(secret, safe='')}@" if in_url else ""
    endpoint = Endpoint(server.url.replace("//", f"//{user}"), 30)

    def echo(*_):
        raise Refusal(400, f"[{echoed}]")

    server.fault = echo
    texts = [escape(secret) for escape in ESCAPES]
    if in_url:
        texts.append(urllib.parse.quote(base64.b64encode(f"me:{secret}".encode())))
    for echoed in texts:
        with pytest.raises(Rejected) as raised:
            endpoint.request("/v1/models")
        assert re.fullmatch(r"""[^[]*\[b?['"\\]*<removed>(['"\\=]|%3D)*\]\)""", str(raised.value)), echoed


@pytest.mark.parametrize("line", [b"HTTP/1.1 400 sesame's\r\nContent-Length: 0", b"Bearer sesame's\x00"])
def test_a_secret_is_removed_from_a_status_line(monkeypatch, line):
    monkeypatch.setenv(API_KEY_VARIABLE, "sesame's")
    with sending([line + b"\r\n\r\n"]) as url, pytest.raises((Rejected, Unreachable), match="<removed>"):
        Endpoint(url, 30).request("/v1/models")


@pytest.mark.parametrize(
    "form", ["{}", "--teacher_url={}", "teacher_url=[{}", "teacher_url=[{},3]", "teacher_server={}"]
)
def test_a_password_is_not_quoted_from_an_override_that_cannot_be_read(form):
    with pytest.raises(UserError, match=r"<removed>@127\.0\.0\.1") as raised:
        load_config(CONFIG, ["output_dir=unused", form.format("http://me:sesame@127.0.0.1:1")])
    assert "sesame" not in str(raised.value)


def test_a_model_that_only_the_server_knows_has_the_context_that_yarn_gives_it(tmp_path):
    fields = {"model_type": "unknown", "vocab_size": 8, "hidden_size": 4, "max_position_embeddings": 100}
    (tmp_path / "config.json").write_text(
        json.dumps(fields | {"rope_scaling": {"type": "yarn", "factor": 4}})
    )
    assert HFCheckpoint(str(tmp_path), None).profile.max_positions == 400
