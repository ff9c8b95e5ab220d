"""The checks before step 1, faults during a run, and sampling, on a served teacher alone."""

import base64
import itertools
import shutil
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import parse_local_safetensors_file_metadata
from support.exports import write_gguf
from support.runs import chat
from support.servers import LlamaCpp, Refusal, Sglang, Vllm

from tt_ext.data.samples import document
from tt_ext.errors import UserError
from tt_ext.generation.interface import Request, SamplingParams, complete_all
from tt_ext.guard.toys import write_toy
from tt_ext.losses.objective import TopK
from tt_ext.models.weights import shapes_in
from tt_ext.runtime import hub
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.world import World
from tt_ext.teacher import prefetch
from tt_ext.teacher.interface import TeacherUnavailable
from tt_ext.teacher.served import verification
from tt_ext.teacher.served.checkpoint import HFCheckpoint
from tt_ext.teacher.served.endpoint import Endpoint
from tt_ext.teacher.served.protocols import top_k_tensors

WORLD = World(torch.device("cpu"))
DOC = document(range(10, 30), np.arange(20) % 3 > 0)
GENERATING = {"task": "generate"}


@pytest.mark.parametrize(
    ("kind", "model", "options", "message"),
    [
        *((kind, "fine_tune", {}, "another model.*final norm") for kind in (LlamaCpp, Vllm, Sglang)),
        *((kind, "head", {}, "another model.*away from the server's own") for kind in (LlamaCpp, Sglang)),
        (Vllm, "smaller", {}, "another model.*hidden size of 32"),
        (Vllm, "vocabulary", GENERATING, "another model.*another vocabulary"),
        (LlamaCpp, None, {"pooling": "mean"}, "pooled embeddings(?s:.*)--pooling none"),
        (Vllm, None, {"task": "embed"}, "pooled embeddings(?s:.*)--pooler-config.task token_embed"),
        (LlamaCpp, None, {"normalises": True}, "normalised embeddings"),
        (LlamaCpp, None, {"embeddings": False}, "gives no hidden states(?s:.*)--embeddings"),
        (Sglang, None, {"chunk": 8192}, "chunked prefill(?s:.*)--chunked-prefill-size -1"),
        (Sglang, None, {"before_norm": True}, "do not belong to the teacher's head"),
        (Vllm, None, {"adapters": ["sql"]}, "several models: alias, sql"),
    ],
)
def test_a_wrong_server_is_refused_by_name(connect, serve, toys, others, kind, model, options, message):
    server = serve(kind, getattr(others, model) if model else toys.teacher, name=str(toys.teacher), **options)
    with pytest.raises(UserError, match=message):
        connect(server)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (LlamaCpp, {"ubatch": 100}),
        (LlamaCpp, {"ubatch": 20}),
        (Vllm, {"context": 100}),
        (Vllm, {"context": 120, **GENERATING}),
        (Sglang, {"context": 100}),
    ],
)
def test_a_short_context_is_refused(run, serve, kind, options):
    rows = run.data([{"input_ids": list(range(3, 123))}])
    with pytest.raises(UserError, match="context that is too short"):
        run(rows, f"teacher_url={serve(kind, **options).url}")


def test_top_k_from_llama_cpp_is_refused_with_the_key_to_remove(connect, serve):
    with pytest.raises(UserError, match=r"no log-probabilities.*Remove teacher_server\.top_k"):
        connect(serve(LlamaCpp), settings=["teacher_server.top_k=20"])


def test_the_context_must_hold_the_teachers_prompt_and_a_whole_sample(run, serve):
    settings = run.data([chat("Hi", "Hello")]), "val_data=null", "tokenizer.max_seq_len=100"
    settings += "on_policy={fraction: 1, max_new_tokens: 100}", f"teacher_prompt={'Be brief. ' * 3}"
    with pytest.raises(UserError, match=r"context that is too short.*longest document has 1[1-9]\d tokens"):
        run(*settings, f"teacher_url={serve(Vllm, context=108).url}")


@pytest.mark.parametrize("options", [{}, GENERATING])
def test_a_quantized_copy_passes_and_one_wrong_url_among_several_does_not(connect, serve, others, options):
    good, quantized, wrong = (
        serve(Vllm, **options),
        *(serve(Vllm, x, **options) for x in (others.quantized, others.lora)),
    )
    connect(good, quantized)
    with pytest.raises(UserError, match=f"{good.url} and {wrong.url} do not run the same model"):
        connect(good, quantized, wrong)


def test_a_model_that_differs_only_in_its_layers_is_told_by_its_files_or_its_name(
    connect, serve, toys, others, tmp_path
):
    connect(serve(Vllm, shutil.copytree(toys.teacher, tmp_path / "copy")))
    with pytest.raises(UserError, match="has other weights"):
        connect(serve(Vllm, shutil.copytree(others.lora, tmp_path / toys.teacher.name)))
    server = serve(Vllm, others.lora, name="someone/tuned")
    with pytest.raises(UserError, match=r"calls its model someone/tuned.*teacher_server\.model=alias"):
        connect(server)
    connect(server, settings=["teacher_server.model=alias"])
    assert [body for _, body in server.requests if body][-1]["model"] == "alias"


@pytest.mark.parametrize(
    ("served", "teacher", "is_same"),
    [
        ("Qwen/Qwen3-8B-AWQ", "Qwen/Qwen3-8B", True),
        ("RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w4a16", "meta-llama/Llama-3.1-8B-Instruct", True),
        ("/models/gemma-3-27b-it-Q4_K_M-00001-of-00002.gguf", "google/gemma-3-27b-it", True),
        ("unsloth/Qwen3-8B-GGUF:Q4_K_M", "Qwen/Qwen3-8B", True),
        ("/hub/models--Qwen--Qwen3-8B/snapshots/0123", "Qwen/Qwen3-8B", True),
        ("Qwen/Qwen3-8B-Base", "Qwen/Qwen3-8B", False),
        ("meta-llama/Llama-3.1-8B", "meta-llama/Llama-3.1-8B-Instruct", False),
        ("meta-llama/Llama-3.1-70B-Instruct", "meta-llama/Llama-3.3-70B-Instruct", False),
        ("microsoft/phi-1", "microsoft/phi", False),
    ],
)
def test_names(served, teacher, is_same):
    assert verification.is_same_name(served, teacher) == is_same


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("granite", {"logits_scaling": 4.0}),
        ("cohere", {"logit_scale": 0.5, "pad_token_id": 0}),
        ("phi", {}),
        ("gpt2", {}),
    ],
)
def test_the_head_and_final_norm_of_other_families(tmp_path, family, fields):
    folder = write_toy(tmp_path, family, **fields)
    checkpoint, tokens = HFCheckpoint(str(folder), None), torch.arange(10, 74)[None]
    for dtype in (torch.bfloat16, torch.float32):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)
        states = model.base_model(tokens).last_hidden_state[0].float()
        assert verification.final_norm_error(states, checkpoint.final_norm(), is_trained=False) < 1
        assert verification.final_norm_error(1.1 * states, checkpoint.final_norm(), is_trained=False) > 1
    expected = model(tokens).logits[0].log_softmax(-1)
    torch.testing.assert_close(verification.log_probs_of(checkpoint.head, states), expected)


def test_of_a_hub_model_only_the_heads_file_is_downloaded(toys, tmp_path, monkeypatch):
    model, remote = transformers.AutoModelForCausalLM.from_pretrained(toys.student), tmp_path / "remote"
    model.save_pretrained(remote, max_shard_size="52KB")  # It is tied, so the norm is in another shard.
    snapshot = shutil.copytree(remote, tmp_path / "snapshot", ignore=shutil.ignore_patterns("*.safetensors"))

    def download(_repo, _revision, patterns):
        for file in itertools.chain(*map(remote.glob, patterns)):
            shutil.copy(file, snapshot)
        return snapshot

    hub_files = SimpleNamespace(open=lambda path, **_: (remote / path.rpartition("/")[2]).open("rb"))
    monkeypatch.setattr(hub, "download_files", download)
    monkeypatch.setattr(hub, "resolved_revision", lambda *_: "a" * 40)
    monkeypatch.setattr("tt_ext.teacher.served.checkpoint.HfFileSystem", lambda: hub_files)
    monkeypatch.setattr(
        "tt_ext.teacher.served.checkpoint.parse_safetensors_file_metadata",
        lambda _repo, name, revision: parse_local_safetensors_file_metadata(remote / name),
    )
    checkpoint = HFCheckpoint("owner/name", None)
    assert torch.equal(checkpoint.head.weight, model.lm_head.weight)
    assert torch.equal(checkpoint.final_norm().weight, model.model.norm.weight)
    (file,) = snapshot.glob("*.safetensors")
    assert "model.norm.weight" not in shapes_in(file)


def _refusing(status, **headers):
    def fault(_reply):
        raise Refusal(status, "busy", headers)

    return fault


def _pooling_data(change):
    def fault(reply):
        values = change(np.frombuffer(base64.b64decode(reply["data"][0]["data"]), np.float32))
        reply["data"][0]["data"] = base64.b64encode(values.tobytes()).decode()

    return fault


FAULTS = {
    "429": (LlamaCpp, {}, _refusing(429, **{"Retry-After": 0})),
    "500": (Sglang, {}, _refusing(500)),
    "503": (Vllm, {}, _refusing(503)),
    "not json": (LlamaCpp, {}, lambda _: b'[{"embedding": [[0.1,'),
    "no field": (Sglang, {}, lambda reply: reply["meta_info"].clear()),
    "short": (LlamaCpp, {}, lambda reply: reply[0]["embedding"].__delitem__(0)),
    "ragged": (LlamaCpp, {}, lambda reply: reply[0]["embedding"][1].__delitem__(0)),
    "null": (LlamaCpp, {}, lambda reply: reply[0]["embedding"][1].__setitem__(0, None)),
    "zeros": (LlamaCpp, {}, lambda reply: reply[0]["embedding"].__setitem__(1, [0.0] * 64)),
    "cut": (Vllm, {}, _pooling_data(lambda values: values[:-1])),
    "infinite": (Vllm, {}, _pooling_data(lambda values: values + np.float32("inf"))),
    "few positions": (Vllm, GENERATING, lambda reply: reply["choices"][0]["prompt_logprobs"].__delitem__(1)),
    "few tokens": (
        Sglang,
        {"hidden_states": False},
        lambda r: r["meta_info"]["input_top_logprobs"][1].clear(),
    ),
    "nan": (
        Vllm,
        GENERATING,
        lambda r: r["choices"][0]["prompt_logprobs"][1].update({"7": {"logprob": np.nan}}),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_retried_and_never_used(connect, serve, name):
    kind, options, fault = FAULTS[name]
    server, count = serve(kind, **options), itertools.count()
    teacher = connect(server, settings=["teacher_server.retry_minutes=0.05"])
    expected = teacher.fetch(DOC)
    server.fault = lambda _path, _body, reply: fault(reply) if next(count) < 2 else None
    torch.testing.assert_close(teacher.fetch(DOC), expected, rtol=0, atol=0)
    assert next(count) > 2
    server.fault = lambda _path, _body, reply: fault(reply)
    teacher.pool._retry_seconds = 0.02
    with pytest.raises(TeacherUnavailable, match=server.url):
        teacher.fetch(DOC)


def test_a_time_out_is_retried_and_a_dead_server_leaves_the_work_to_another(connect, serve):
    slow, dead, count, release = serve(Vllm), serve(Vllm), itertools.count(), threading.Event()
    teacher = connect(slow, dead, settings=["teacher_server.timeout_seconds=1"])
    expected = teacher.fetch(DOC)
    dead.stop()
    slow.fault = lambda *_: release.wait(30) and b"late" if next(count) == 0 else None
    for _ in range(3):
        torch.testing.assert_close(teacher.fetch(DOC), expected)
    release.set()


def test_a_redirect_and_a_proxy_are_not_followed(connect, serve, monkeypatch):
    server, elsewhere = serve(Vllm), serve(Vllm)
    monkeypatch.setenv("HTTP_PROXY", elsewhere.url)
    monkeypatch.setenv("NO_PROXY", "")
    server.fault = lambda path, *_: _refusing(307, Location=elsewhere.url + path)(None)
    with pytest.raises(UserError, match="Redirects are not followed"):
        connect(server)
    assert not elsewhere.authorizations


@pytest.mark.parametrize(
    "url", ["me:sesame@127.0.0.1:1", "http://me:se/same@127.0.0.1", "http://127.0.0.1?k=sesame"]
)
def test_a_malformed_url_is_refused_without_quoting_it(url):
    with pytest.raises(UserError, match="teacher_url must look like") as refusal:
        Endpoint(url, 1)
    assert "same" not in str(refusal.value)


def test_top_tokens_that_the_student_lacks_are_left_out():
    log_probs, ids = top_k_tensors([{9: np.log(0.5), 1: np.log(0.25), 2: np.log(0.125)}], vocab_size=4)
    found = TopK(ids, log_probs, 4, 1.0).full_logits(torch.zeros(1, 4), slice(None)).exp()
    torch.testing.assert_close(found, torch.tensor([[0.125, 0.5, 0.25, 0.125]]))


@pytest.mark.parametrize(
    ("kind", "options"), [(LlamaCpp, {}), (LlamaCpp, {"embeddings": False}), (Vllm, GENERATING), (Sglang, {})]
)
def test_completions_match_transformers_with_our_stop_and_allowed_ids(connect, serve, kind, options):
    server, prompt = serve(kind, **options), list(range(10, 20))
    generator = connect(server, needs_outputs=False).generator(WORLD, ExecutionMode(), batch_size=2)

    def greedy(**settings):
        ids = server.model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=6, **settings)
        return ids[0, len(prompt) :].tolist()

    def complete(**params):
        (completion,) = complete_all(generator, [Request(np.array(prompt), 6)], SamplingParams(0, **params))
        return completion.tokens, completion.stopped

    plain = greedy()
    server.model.config.eos_token_id = plain[0]  # The server stops there, but we did not ask it to.
    assert complete() == (plain, False)
    assert complete(stop_ids=[plain[2]]) == (plain[: plain.index(plain[2]) + 1], True)
    allowed = [token for token in range(400) if token != plain[1]]
    assert complete(allowed_ids=allowed) == (greedy(suppress_tokens=[plain[1]]), False)
    requests = [Request(np.array(prompt), 1, seed) for seed in range(20)]
    drawn = {each.tokens[0] for each in complete_all(generator, requests, SamplingParams())}
    assert drawn - set(server.log_probs(prompt)[-1].topk(40).indices.tolist())  # No default top-k applied.


def test_no_more_completions_are_sent_than_llama_cpp_has_slots(connect, serve):
    teacher = connect(serve(LlamaCpp), serve(LlamaCpp), needs_outputs=False)
    requests = iter([Request(np.arange(10, 20), 1)] * 10)
    answers = teacher.generator(WORLD, ExecutionMode(), 64).generate(requests, SamplingParams())
    next(answers)
    assert len(list(requests)) == 10 - 4
    assert len(list(answers)) == 3


def test_an_answer_that_the_servers_context_cuts_short_is_an_error(connect, serve):
    teacher = connect(serve(LlamaCpp, context=16), needs_outputs=False)
    generator = teacher.generator(WORLD, ExecutionMode(), 1)

    def answer(max_new_tokens, **params):
        request = Request(np.arange(10, 20), max_new_tokens)
        return complete_all(generator, [request], SamplingParams(0, **params))[0].tokens

    assert len(tokens := answer(5)) == 5
    assert answer(6, stop_ids=tokens[:1]) == tokens[:1]
    with pytest.raises(UserError, match=r"context is too short(?s:.*)llama-server"):
        answer(6)


def test_a_key_that_only_generating_needs_is_asked_for(connect, serve):
    server = serve(LlamaCpp)
    server.fault = lambda path, *_: _refusing(401)(None) if path == "/completion" else None
    with pytest.raises(UserError, match="Put its API key"):
        connect(server, needs_outputs=False)


def test_a_gguf_tokenizer_that_splits_text_differently_from_the_server_is_refused(
    connect, serve, toys, tmp_path
):
    server, file = serve(LlamaCpp), write_gguf(toys.teacher, tmp_path / "teacher.gguf")
    server.fault = lambda path, _, reply: {"tokens": reply["tokens"][1:]} if path == "/tokenize" else None
    with pytest.raises(UserError, match="splits text differently"):
        connect(server, settings=[f"teacher={file}"], needs_outputs=False)


def test_llama_cpp_gives_an_answer_that_is_not_valid_utf8(connect, serve):
    server = serve(LlamaCpp)
    teacher = connect(server, settings=["teacher_server.retry_minutes=0"], needs_outputs=False)
    generator = teacher.generator(WORLD, ExecutionMode(), 1)
    (answer,) = complete_all(generator, [Request(np.arange(10, 20), 20)], SamplingParams())
    assert "\ufffd" in server.tokenizer.decode(answer.tokens)


def test_a_pooling_server_has_no_generator(connect, serve):
    assert "does not generate" in connect(serve(Vllm)).why_no_answers()


def test_the_prefetcher_drops_released_steps_and_bounds_what_it_keeps(monkeypatch):
    monkeypatch.setattr(prefetch, "_RECENT_BYTES", 8)
    order, gate, documents = [], threading.Event(), [document([0, n], [False, True]) for n in range(6)]

    def fetch(doc):
        order.append(int(doc.tokens[1]))
        gate.wait(30)
        return [torch.tensor(order[-1:])]

    prefetcher = prefetch.Prefetcher(fetch, 1, WORLD)
    for step in range(4):
        prefetcher.prefetch(step, documents[step : step + 1])
    while not order:
        time.sleep(0.001)
    prefetcher.release(1)
    with pytest.raises(TeacherUnavailable, match="stopped while it waited"):
        prefetcher.wait(3, should_stop=lambda: True)
    gate.set()
    prefetcher.wait(2, should_stop=lambda: False)
    assert prefetcher.columns([documents[3], documents[0], documents[3]])[0].tolist() == [3, 0, 3]
    assert sorted(order) == [0, 2, 3]
    prefetcher.release(3)
    for number in (3, 3, 4, 3):  # Only one output that no step holds fits.
        prefetcher.columns([documents[number]])
    assert order[3:] == [4, 3]
