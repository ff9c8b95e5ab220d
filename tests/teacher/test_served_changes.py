"""A server whose model or quantization changes at the same URL: during a command, or between two."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.runs import CONFIG, PLAIN_SGD, Output, assert_same_weights, demo_chats, read_lines
from support.servers import LlamaCpp, Sglang, Vllm

from tt_ext.answers.generate import generate
from tt_ext.config.loading import load_config
from tt_ext.data.samples import document
from tt_ext.errors import UserError
from tt_ext.teacher.interface import TeacherUnavailable
from tt_ext.teacher.served.pool import ServerPool
from tt_ext.teacher.served.verification import servers_difference

DOC = document(range(10, 30), np.arange(20) % 3 > 0)
GENERATING = {"task": "generate"}
ROWS = [{"input_ids": [10 + n, *range(30, 50 - n)]} for n in range(6)]


@pytest.mark.parametrize("options", [{}, GENERATING])
@pytest.mark.parametrize(
    ("how", "model", "dtype"),
    [
        ("outage", "lora", torch.float32),
        ("between requests", "quantized", torch.float32),
        ("in place", "quantized", torch.float32),
        ("in place", "smaller", torch.float32),
        ("in place", None, torch.bfloat16),
    ],
)
def test_the_first_reply_of_another_model_is_not_used(
    connect, serve, toys, others, options, how, model, dtype
):
    server = serve(Vllm, **options)
    teacher = connect(server)
    teacher.fetch(DOC)
    server.load(getattr(others, model) if model else toys.teacher, dtype)
    if model == "smaller":
        server.name = "smaller"
    if how != "in place":
        server.stop()
        threading.Timer(0.05, server.start).start() if how == "outage" else server.start()
    with pytest.raises(TeacherUnavailable, match="now runs another model or quantization"):
        teacher.fetch(DOC)


@pytest.mark.parametrize(
    ("kind", "setting", "message"),
    [
        (LlamaCpp, {"size": 1000}, "its size was .* bytes, and is 1,000 bytes"),
        (Sglang, {"quantization": "fp8"}, "its quantization was none, and is fp8"),
    ],
)
def test_a_quantization_that_rounding_could_hide_is_told_by_the_servers_settings(
    connect, serve, others, kind, setting, message
):
    server = serve(kind, others.half, dtype=torch.bfloat16 if kind is Sglang else torch.float32)
    teacher = connect(server, settings=[f"teacher={others.half}"])
    server.load(others.quantized, server.model.dtype)
    server.options |= setting
    with pytest.raises(TeacherUnavailable, match=message):
        teacher.fetch(DOC)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_server_that_grows_noisy_under_load_is_still_the_same(connect, serve, others, dtype):
    server, draw = serve(Vllm, others.half, dtype=dtype), torch.Generator().manual_seed(0)
    teacher, states = connect(server, settings=[f"teacher={others.half}"]), server.states

    def noisy(tokens):
        exact = states(tokens)
        return (exact + 0.06 * exact.std(0) * torch.randn(exact.shape, generator=draw)).to(dtype).float()

    server.states = noisy
    for _ in range(5):
        assert teacher.fetch(DOC)[0].shape == (DOC.supervised.sum(), 64)


def test_each_answer_waits_for_a_probe_that_was_sent_after_it():
    probing, release, events = threading.Event(), threading.Event(), []
    arrived = threading.Barrier(5, action=release.set)

    def probe(_server):
        events.append("probe")
        probing.set()
        assert release.wait(30)

    def request(_server):
        events.append("reply")
        if probing.is_set():
            arrived.wait(30)

    pool = ServerPool([object()], probe, retry_seconds=0, rank=0)
    with ThreadPoolExecutor(6) as threads:
        calls = [threads.submit(pool.call, request, "a row")]
        assert probing.wait(30)
        calls += [threads.submit(pool.call, request, "a row") for _ in range(5)]
        for call in calls:
            call.result()
    assert events[:8] == ["reply", "probe", *["reply"] * 5, "probe"]


@pytest.mark.parametrize(
    ("kind", "options", "needs_outputs"),
    [(Vllm, {}, True), (Vllm, GENERATING, True), (LlamaCpp, {"embeddings": False}, False)],
)
def test_stored_signatures_tell_another_model_and_not_another_url_name_or_length(
    connect, serve, others, toys, kind, options, needs_outputs
):
    def fingerprints(folder, *settings, **more):
        server = serve(kind, folder, **{"name": str(toys.teacher)} | options | more)
        teacher = connect(server, settings=settings, needs_outputs=needs_outputs)
        return json.loads(json.dumps(teacher.server_fingerprints(), allow_nan=False))

    stored = fingerprints(toys.teacher)
    assert (
        servers_difference(
            stored, fingerprints(toys.teacher, "tokenizer.max_seq_len=30", name="/moved/teacher-F32")
        )
        is None
    )
    assert servers_difference(stored, fingerprints(others.quantized, size=1000))
    assert servers_difference(None, stored) is None


def test_a_change_at_the_last_row_trains_nothing_on_it_and_the_run_resumes(run, toys, serve, others):
    server, rows = serve(Vllm), itertools.count(1)
    settings = run.data(ROWS), *PLAIN_SGD, "dataset.packed=False", "batch_size=1", "max_steps=6", "seed=1"
    settings += "shuffle=False", "val_data=null", f"teacher_url={server.url}"
    on_pooling = server.on_pooling

    def change_before_the_last_row(body):
        if body["input"][:2] == ROWS[-1]["input_ids"][:2] and next(rows) == 1:
            server.load(others.quantized)
        return on_pooling(body)

    server.on_pooling = change_before_the_last_row
    with pytest.raises(TeacherUnavailable, match=r"another model(?s:.*)stopped after step [1-5]"):
        run(*settings, into="changed")
    assert not (run.root / "changed/final").exists()
    server.load(toys.teacher)
    run(*settings, "resume_from_checkpoint=True", into="changed")
    assert_same_weights(Output(run.root / "changed"), run(*settings, "teacher_url=null"), 1e-6)


def test_generate_keeps_no_answer_of_a_model_that_was_put_in_place_midway(run, toys, serve, others):
    server, completions = serve(Vllm, **GENERATING), itertools.count(1)
    data, on_completions = run.data(demo_chats(4)), server.on_v1_completions

    def answers(name, *overrides):
        options = f"output: {run.root / name}, temperature: 0, max_new_tokens: 5, keep_unfinished: True, batch_size: 1"
        generate(load_config(CONFIG, toys.settings("unused", data, f"generate={{{options}}}", *overrides)))
        return read_lines(run.root / name)

    def change_at_the_last_answer(body):
        if body["max_tokens"] == 5 and next(completions) == 4:
            server.load(others.lora)
        return on_completions(body)

    server.on_v1_completions = change_at_the_last_answer
    for message in (
        "now runs another model",
        "another model",
    ):  # The second start finds it from the beginning.
        with pytest.raises(UserError, match=message):
            answers("served.jsonl", f"teacher_url={server.url}")
    server.load(toys.teacher)
    assert answers("served.jsonl", f"teacher_url={server.url}") == answers("local.jsonl")
    assert next(completions) == 6  # Only the last was asked for again.
