"""Whole runs against the stand-in servers."""

import json
import shutil
import threading

import pytest
import torch
from safetensors.torch import save_file
from support import oracle
from support.exports import write_gguf
from support.processes import TUNE, output_of, started
from support.runs import (
    ALL_WEIGHTS,
    CONFIG,
    PLAIN_SGD,
    Output,
    assert_same_weights,
    demo_chats,
    inject,
    read_lines,
    weights_in,
)
from support.servers import LlamaCpp, Refusal, Sglang, Vllm

from tt_ext.answers.evaluate import evaluate
from tt_ext.answers.generate import generate
from tt_ext.cli.check import check
from tt_ext.config.blocks import API_KEY_VARIABLE
from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.teacher.served.served_teacher import ServedTeacher

ROWS = demo_chats(6)
ONE_STEP = (*PLAIN_SGD, ALL_WEIGHTS, "max_steps=1", "batch_size=6")
SMALL_STEPS = ("dataset.packed=False", "batch_size=2", "max_steps=4")


def at(*servers):
    return f"teacher_url=[{','.join(server.url for server in servers)}]"


@pytest.mark.parametrize(("kind", "name"), [(LlamaCpp, "forward_kl"), (Vllm, "reverse_kl"), (Sglang, "jsd")])
def test_it_is_exact_and_reads_only_the_file_with_the_head(run, toys, serve, tmp_path, kind, name):
    folder = shutil.copytree(toys.teacher, tmp_path / "head_only" / "teacher")
    weights = weights_in(folder)
    (folder / "model.safetensors").unlink()
    last = {key: weights[key] for key in ("lm_head.weight", "model.norm.weight")}
    save_file(last, folder / "last.safetensors")
    files = {key: "last.safetensors" if key in last else "absent.safetensors" for key in weights}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    settings = f"teacher={folder}", f"teacher_url={serve(kind).url}/v1", "teacher_model.quantize=fp8"
    output = run(run.data(ROWS), *settings, *ONE_STEP, f"kd_loss={{divergence: {name}, temperature: 2}}")
    expected = oracle.step(toys.student, toys.teacher, ROWS, name=name, temperature=2)
    oracle.assert_took_step(output, toys.student, expected)


@pytest.mark.parametrize(
    ("kind", "options"), [(Vllm, {"task": "generate"}), (Sglang, {"hidden_states": False})]
)
def test_without_states_it_uses_the_top_k_and_the_tail(run, toys, serve, capsys, kind, options):
    settings = run.data(ROWS), at(serve(kind, **options)), *ONE_STEP
    (line,) = run(*settings).steps
    s, t = (
        oracle.supervised_logits(oracle.load(x), x, ROWS)[0].softmax(-1) for x in (toys.student, toys.teacher)
    )
    tops = [p.gather(1, t.topk(20).indices) for p in (s, t)]
    outcomes = [torch.cat([top, 1 - top.sum(1, keepdim=True)], dim=1).log() for top in tops]
    assert line["kd_loss"] == pytest.approx(oracle.divergence(*outcomes).mean().item(), rel=1e-4)
    reported = float("".join(capsys.readouterr()).partition("top 20 tokens hold ")[2].partition("%")[0])
    assert reported == pytest.approx(100 * tops[1].sum(1).mean().item(), abs=1)
    with pytest.raises(UserError, match=r"only at kd_loss\.temperature=1"):
        run(*settings, "kd_loss.temperature=2")
    with pytest.raises(UserError, match="an exact cache needs"):
        run.cache(*settings)
    (cached,) = run(*settings, run.cache(*settings, "teacher_cache_top_k=20")).steps
    assert cached["kd_loss"] == pytest.approx(line["kd_loss"], rel=1e-6)


@pytest.mark.slow
def test_on_policy_steps_validation_and_evaluation_match_a_local_teacher(run, toys, serve):
    servers = serve(LlamaCpp), serve(Sglang)
    settings = run.data(ROWS), *SMALL_STEPS, *PLAIN_SGD, "optimizer.lr=0.01", "val_data=0.3", "seed=1"
    settings += "on_policy={fraction: 0.5, max_new_tokens: 4}", "teacher_prompt=Be brief."
    local, served = run(*settings), run(*settings, at(*servers))
    assert any(served.column("on_policy"))
    assert_same_weights(served, local, 1e-6)
    assert all(len(server.requests) > 12 for server in servers)
    scores = []
    for output, extra in ((local, ()), (served, (at(*servers),))):
        short = "generate.max_new_tokens=3"
        evaluate(load_config(CONFIG, toys.settings(output.folder, *settings, short, *extra)))
        scores.append(json.loads((output.folder / "evaluation.json").read_text())["scores"])
    torch.testing.assert_close(*scores, rtol=1e-4, atol=1e-6)


def test_a_gguf_file_gives_the_config_tokenizer_and_head_and_fills_a_cache(run, toys, serve, tmp_path):
    teacher, server = (
        f"teacher={write_gguf(toys.teacher, tmp_path / 'teacher.gguf')}",
        serve(LlamaCpp),
    )
    settings, expected = (run.data(ROWS), teacher, *ONE_STEP), oracle.step(toys.student, toys.teacher, ROWS)
    with pytest.raises(UserError, match=r"only a server can run(?s:.*)llama-server -m .*gguf"):
        run(*settings)
    oracle.assert_took_step(run(*settings, at(server)), toys.student, expected)
    cache = run.cache(*settings, at(server))
    server.requests.clear()
    oracle.assert_took_step(run(*settings, at(server), cache), toys.student, expected)
    assert not server.requests
    with pytest.raises(UserError, match="has other weights"):
        run(*settings, cache, f"teacher={write_gguf(toys.student, tmp_path / 'other.gguf')}")


def test_a_restart_costs_no_step_and_a_guard_rerun_asks_nothing_twice(run, serve, monkeypatch):
    server, fetched, fetch = serve(Vllm), [], ServedTeacher.fetch

    def restart_at_the_fifth(teacher, doc):
        fetched.append(doc.origin)
        if fetched[4:5] == [doc.origin]:
            server.stop()
            threading.Timer(0.3, server.start).start()
        return fetch(teacher, doc)

    settings = run.data(demo_chats(8)), *SMALL_STEPS, *PLAIN_SGD, "seed=1", inject("one_off", step=2)
    local = run(*settings)
    monkeypatch.setattr(ServedTeacher, "fetch", restart_at_the_fifth)
    served = run(*settings, at(server))
    assert served.column("incident")[1] and not any(served.column("skipped"))
    assert len(fetched) == len(set(fetched)) == 8
    assert_same_weights(served, local, 1e-5)


@pytest.mark.soak
def test_a_server_that_stays_down_for_one_rank_stops_both_with_a_checkpoint(run, toys, serve):
    server, folder = serve(Vllm), run.root / "two"
    rows = [{"input_ids": [10 + n, *range(30, 50 - n)]} for n in range(8)]

    def fail_on_the_sixth_row(path, body, _reply):
        if path == "/pooling" and body["input"][0] == 15:
            raise Refusal(503, "Loading model")

    server.fault = fail_on_the_sixth_row
    settings = run.data(rows), *SMALL_STEPS, *PLAIN_SGD, "shuffle=False", "seed=1", at(server)
    launch = [*TUNE, "--nproc_per_node", "2", "tt_ext/kd_distributed", "--config", CONFIG]
    quickly = "batch_size=1", "teacher_server.retry_minutes=0.005"
    with started([*launch, *toys.settings(folder, *settings, *quickly)]) as process:
        text = output_of(process, 1)
    assert "503 (Loading model)" in text and "stopped after step 2" in text
    assert (folder / "checkpoints/step_2").is_dir()
    server.fault = None
    run(*settings, "resume_from_checkpoint=True", into="two")
    assert_same_weights(Output(folder), run(*settings, "teacher_url=null"), 1e-5)


@pytest.mark.parametrize("in_url", [False, True])
def test_a_secret_is_sent_and_is_stored_and_printed_nowhere(run, serve, monkeypatch, capsys, in_url):
    server = serve(LlamaCpp, api_key=None if in_url else "sesame-7")
    url = server.url.replace("//", "//me:sesame-7@") if in_url else server.url
    if not in_url:
        monkeypatch.setenv(API_KEY_VARIABLE, "sesame-7")
    output = run(f"teacher_url={url}", *SMALL_STEPS, inject("student_nan"), "max_steps=2")
    assert output.incident(1)
    assert server.authorizations == {"Basic bWU6c2VzYW1lLTc=" if in_url else "Bearer sesame-7"}
    server.api_key = "another"  # The stand-in quotes the key that it refuses.
    with pytest.raises(UserError, match=f"401.*{API_KEY_VARIABLE}") as refusal:
        run(f"teacher_url={url}")
    stored = b"".join(file.read_bytes() for file in run.root.rglob("*") if file.is_file())
    everything = stored + (str(refusal.value) + "".join(capsys.readouterr())).encode()
    assert b"sesame-7" not in everything and b"bWU6c2VzYW1lLTc" not in everything


def test_check_prints_the_command_that_starts_the_server(run, toys, serve, capsys):
    server = serve(LlamaCpp, pooling="mean")
    settings = toys.settings(run.root / "out", at(server), "tokenizer.max_seq_len=120")
    with pytest.raises(SystemExit):
        check(CONFIG, settings, None, None, as_json=True)
    findings = {found["name"]: found for found in json.loads(capsys.readouterr().out)["checks"]}
    assert [name for name, found in findings.items() if found["status"] == "failed"] == ["server"]
    options = f"--embeddings --pooling none -np 1 -c 128 -b 128 -ub 128 --host 127.0.0.1 --port {server.port}"
    assert options in findings["server"]["detail"]
    assert findings["memory"]["status"] == "ok"


def test_generate_gives_the_local_teachers_greedy_answers(run, toys, serve):
    def answers(name, *overrides):
        settings = f"generate={{output: {run.root / name}, temperature: 0, max_new_tokens: 5, keep_unfinished: True}}"
        generate(load_config(CONFIG, toys.settings("unused", run.data(ROWS[:3]), settings, *overrides)))
        return read_lines(run.root / name)

    assert answers("served.jsonl", at(serve(Vllm, task="generate"))) == answers("local.jsonl")
    with pytest.raises(UserError, match="does not generate"):
        answers("pooled.jsonl", at(serve(Vllm)))


def test_it_serves_teacher_alignment_from_a_gguf_files_tokenizer(run, toys, serve, tmp_path):
    teacher = f"teacher={write_gguf(toys.teacher, tmp_path / 'teacher.gguf')}"
    settings = run.data(ROWS), *ONE_STEP, "teacher_alignment=bytes"
    served = run(*settings, teacher, at(serve(LlamaCpp)))
    assert served.column("kd_loss") == pytest.approx(run(*settings).column("kd_loss"), rel=1e-5)
