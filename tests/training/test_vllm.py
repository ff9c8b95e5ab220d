"""The student samples in a stand-in for vLLM. Greedy runs must train exactly as with the local sampler."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from support.families import write_tiny
from support.processes import free_port, on_two_ranks
from support.runs import (
    ALL_WEIGHTS,
    CONFIG,
    Output,
    Runner,
    assert_same_weights,
    edit_weights,
    inject,
    read_lines,
    weights_in,
)
from support.servers import Refusal
from support.vllm_student import StudentServer, write_program

from tt_ext.cli import main
from tt_ext.config.loading import load_config
from tt_ext.config.secrets import without_secrets
from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy
from tt_ext.models.interface import CausalLM
from tt_ext.runtime.exits import Stopped
from tt_ext.runtime.logging import captured_logs
from tt_ext.training.best_checkpoint import BestCheckpoint, Choice

GREEDY = (
    "on_policy={fraction: 1, max_new_tokens: 4, temperature: 0, overlap: false, retry_minutes: 0.2}",
    *("max_steps=3", "optimizer.lr=0.01", "dataset.packed=False", "batch_size=2", "guard.enabled=False"),
)
OVERLAP = "on_policy.overlap=True"
COMPLETIONS = "/v1/completions"
soak = pytest.mark.soak


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    """To choose the export takes more samples than these runs train on. The two ranks do choose."""
    monkeypatch.setattr(BestCheckpoint, "choose", lambda best, _validations: Choice(best.state.step))
    monkeypatch.setattr("tt_ext.training.vllm.generator.FIRST_DELAY", 0.01)


@pytest.fixture
def serve(toys):
    servers = []

    def start(folder=toys.student, **options):
        servers.append(StudentServer(folder, **options).start())
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture(scope="module")
def local(toys, tmp_path_factory):
    """The same run with our own sampler."""
    runner, runs = Runner(toys, tmp_path_factory.mktemp("local")), {}
    return lambda *more: runs.get(more) or runs.setdefault(more, runner(*GREEDY, *more))


def at(server):
    return f"on_policy.url={server.url}"


def once(server, loads, action, path=COMPLETIONS):
    """Runs `action` before the first request for a step's sample, after the server has had weights that often."""

    def before(asked, body):
        if asked == path and len(server.loads) == loads and (path != COMPLETIONS or body["stop_token_ids"]):
            server.before = None
            action()

    server.before = before


def samples_by_loads(server):
    return [loads for loads, body in server.sampled if body["stop_token_ids"]]  # The probe has none.


def said(records):
    return "\n".join(record.getMessage() for record in records)


@pytest.mark.parametrize(
    ("settings", "sent"),
    [
        ((), "adapter"),
        pytest.param((ALL_WEIGHTS,), "merged", marks=soak),
        (("model.train_tokens=[2]",), "merged"),
        pytest.param(("model.use_dora=True",), "merged", marks=soak),
        pytest.param(("model.quantize=int8",), "merged", marks=soak),
        pytest.param(("model.lora_alpha=5", "model.lora_rank=3", "val_data=0.05"), "adapter", marks=soak),
    ],
)
def test_it_trains_as_with_the_local_sampler(run, serve, local, settings, sent):
    server = serve()
    output = run(*GREEDY, at(server), *settings)
    assert_same_weights(output, local(*settings))
    assert server.loads == [sent] * 3
    assert max(output.column("logprob_gap")) < 1e-5 and min(output.column("sync_seconds")) > 0
    assert not server.adapters and not (output.folder / ".vllm_weights").exists()


@soak
@pytest.mark.parametrize(
    ("student", "settings", "sent"),
    [
        ("blocks", ("qat.scheme=q4_0", "model.train_tokens=[2]"), "merged"),
        ("blocks", ("qat.scheme=w4a16", ALL_WEIGHTS), "merged"),
        ("blocks", ("model.apply_lora_to_output=True",), "merged"),
        ("qwen3_moe", (ALL_WEIGHTS,), "merged"),
        ("gemma2", (), "adapter"),
        ("lfm2", (), "merged"),
    ],
)
def test_other_students(run, serve, tmp_path, student, settings, sent):
    if student == "blocks":
        folder = write_toy(tmp_path / "student", intermediate_size=64)
    else:
        folder = write_tiny(tmp_path / "student", student, 0)
        settings = (*settings, f"teacher={write_tiny(tmp_path / 'teacher', student, 1)}")
    server, settings = serve(folder), (*GREEDY, f"student={folder}", "max_steps=2", *settings)
    output = run(*settings, at(server))
    assert server.loads == [sent] * 2 and max(output.column("logprob_gap")) < 1e-4
    assert output.column("loss") == run(*settings).column("loss")


@soak
def test_a_student_that_is_an_adapter_goes_on_as_one(run, serve, local):
    server, student = serve(), f"student={local().folder / 'adapter'}"
    assert_same_weights(run(*GREEDY, student, at(server)), run(*GREEDY, student))
    assert server.loads == ["adapter"] * 3


@soak
def test_an_update_that_is_below_a_bf16_step_reaches_a_bf16_server(run, serve, tmp_path):
    student = write_toy(tmp_path / "half")
    edit_weights(student, lambda weights: weights.update({name: x.bfloat16() for name, x in weights.items()}))
    start = weights_in(student)
    server = serve(student, dtype=torch.bfloat16)
    settings = (*GREEDY, f"student={student}", ALL_WEIGHTS, "optimizer.lr=2e-5", "export_dtype=fp32")
    run(*settings, at(server), "max_steps=2")
    trained = run(*settings, "max_steps=1").weights

    def share_of_update(weights):
        pairs = [(weights[name].float() - x.float(), trained[name] - x.float()) for name, x in start.items()]
        return sum((got * true).sum() for got, true in pairs) / sum(true.square().sum() for _, true in pairs)

    assert {x.dtype for x in server.received.values()} == {torch.bfloat16}
    assert share_of_update(server.received) == pytest.approx(1, abs=0.15)
    assert share_of_update({name: x.bfloat16() for name, x in trained.items()}) < 0.2


@soak
def test_tokens_that_the_teacher_lacks_are_drawn_again(run, serve, tmp_path):
    server = serve(padded := write_toy(tmp_path / "padded", vocab_size=1200))
    settings = (*GREEDY, f"student={padded}", "max_steps=1")
    assert_same_weights(run(*settings, at(server)), run(*settings))
    assert any(body["logit_bias"] for _, body in server.sampled)


def test_overlap_samples_while_the_step_trains_and_is_one_update_behind(run, serve):
    server, trains = serve(), threading.Event()
    forward = CausalLM.finish_gradients

    def finish_gradients(model):
        trains.set()
        forward(model)

    def before(path, body):
        # The second step's samples come only once the first step's backward pass is over.
        if path == COMPLETIONS and len(samples_by_loads(server)) >= 2:
            assert trains.wait(60)

    server.before = before
    with mock.patch.object(CausalLM, "finish_gradients", finish_gradients):
        output = run(*GREEDY, at(server), OVERLAP, "max_steps=4")
    assert samples_by_loads(server) == [1, 1, 1, 1, 2, 2, 3, 3]
    assert output.column("sampled_ahead") == [None, True, True, True]
    assert max(output.column("logprob_gap")[:3]) < 1e-5  # against the weights that drew them


@pytest.mark.parametrize("settings", [pytest.param((), marks=soak), (ALL_WEIGHTS,)])
def test_a_server_that_comes_back_with_its_first_weights_costs_no_update(run, serve, local, settings):
    server = serve()
    once(server, 2, server.restart)
    with captured_logs() as records:
        assert_same_weights(run(*GREEDY, at(server), *settings), local(*settings))
    assert len(server.loads) == 4 and "no update is lost" in said(records)


@soak
def test_a_stall_costs_no_update_and_a_slow_answer_is_no_stall(run, serve, local):
    server, is_over = serve(), threading.Event()

    def answer_slowly():
        for _ in range(16):
            time.sleep(0.1)
            server.tokens += 1
        once(server, 2, lambda: is_over.wait(60))

    once(server, 1, answer_slowly)
    with captured_logs() as records:
        assert_same_weights(run(*GREEDY, at(server), "on_policy.timeout_seconds=1"), local())
    is_over.set()
    assert said(records).count("has sampled nothing for 1 seconds") == 1


@soak
def test_a_failure_while_sampling_ahead_is_made_up_by_the_next_step(run, serve):
    server = serve()
    once(server, 2, server.restart)
    output = run(*GREEDY, at(server), OVERLAP)
    assert output.column("sampled_ahead") == [None, True, None] and not any(output.column("skipped"))


@soak
def test_an_outage_saves_and_the_resumed_run_sends_its_weights_first(run, serve, local):
    server = serve()

    def refuse(path, _body):
        if len(server.loads) == 3:
            raise Refusal(503, "Service Unavailable")

    server.before = refuse
    with pytest.raises(UserError, match=r"(?s)retry_minutes=0\..*vllm serve.*stopped after step 2"):
        run(*GREEDY, at(server), "on_policy.retry_minutes=0", into="run")
    server = serve()
    assert_same_weights(run(*GREEDY, at(server), "resume_from_checkpoint=True", into="run"), local())
    assert samples_by_loads(server) == [1, 1]


@pytest.mark.parametrize(
    ("loads", "path"), [pytest.param(2, COMPLETIONS, marks=soak), (1, "/v1/load_lora_adapter")]
)
def test_a_signal_ends_the_wait_for_a_stalled_server(run, serve, loads, path):
    server, is_over, answered = serve(), threading.Event(), []
    once(
        server, loads, lambda: (os.kill(os.getpid(), signal.SIGTERM), answered.append(is_over.wait(60))), path
    )
    with pytest.raises(Stopped, match="Stopped after step 1"):
        run(*GREEDY, at(server))
    assert not answered
    is_over.set()


def test_another_model_stops_the_run_before_any_update(run, serve, toys, tmp_path):
    other = tmp_path / "other"
    write_toy(
        other, seed=0, tie_word_embeddings=True, rope_parameters={"rope_type": "default", "rope_theta": 3.0}
    )
    server = serve(other, name=str(toys.student))
    with pytest.raises(UserError, match=r"(?s)runs another model.*differ from the trainer's.*after step 0"):
        run(*GREEDY, at(server))
    assert server.loads == ["adapter", "merged"]


@soak
def test_a_server_whose_logits_are_never_finite_is_stood_in_for_and_then_stops_the_run(run, serve, local):
    def refuse(path, _body):
        if path == COMPLETIONS:
            raise Refusal(400, "Out of range float values are not JSON compliant: nan")

    server = serve()
    server.before = refuse
    with pytest.raises(UserError, match=r"(?s)not finite, 3 times in a row.*after step 2"):
        run(*GREEDY, at(server), into="run")
    assert Output(run.root / "run").column("loss") == local().column("loss")[:2]


def test_weights_that_never_change_are_noticed_though_the_gap_is_small(run, serve):
    server = serve()
    server.model_for = lambda _name: server._started_with
    with pytest.raises(UserError, match=r"(?s)has stale weights.*after step 1"):
        run(*GREEDY, at(server), "optimizer.lr=1e-5")


@soak
@pytest.mark.parametrize(
    "trouble",
    [
        "ignores the adapter",
        "another base",
        "an earlier run's base",
        "no LoRA",
        "no LoRA, and no pip",
        "a low rank",
    ],
)
def test_the_merged_weights_go_where_the_adapter_would_be_wrong(run, serve, local, tmp_path, trouble):
    if trouble == "another base":
        server = serve(write_toy(tmp_path / "other", seed=5, tie_word_embeddings=True))
    else:
        rank = 0 if "no LoRA" in trouble else 8 if "rank" in trouble else 16
        server = serve(max_lora_rank=rank, has_pip="no pip" not in trouble)
    if trouble == "ignores the adapter":
        server.model_for = lambda _name: server.model
    if trouble == "an earlier run's base":
        server.version = "tt_ext-merged-0"
    with captured_logs() as records:
        assert_same_weights(run(*GREEDY, at(server)), local())
    assert "which take longer than the adapter" in said(records)
    assert server.loads == (["adapter"] * 2 + ["merged"] * 2 if "ignores" in trouble else ["merged"] * 3)


@soak
@pytest.mark.parametrize("more", [(), (OVERLAP,)])
def test_after_a_rollback_the_samples_are_of_the_restored_weights(run, serve, more):
    settings = (
        *GREEDY,
        "guard.enabled=True",
        "guard.rollback_after=2",
        "max_steps=6",
        inject("divergence", 3),
    )
    output = run(*settings, at(serve()), *more)
    (rollback,) = [line["step"] for line in output.steps if "rolled_back_to" in line]
    after = output.steps[rollback]
    assert "sampled_ahead" not in after and after["logprob_gap"] < 1e-5 and not after["skipped"]
    if not more:
        assert_same_weights(output, run(*settings))


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"dev_mode": False}, (), "VLLM_SERVER_DEV_MODE=1"),
        ({"context": 100}, (), "context of 100 tokens"),
        ({"settings": {"quantization": "fp8"}}, (), "quantizes its weights"),
        ({"name": "someone/Another-7B"}, (), "runs another model"),
        ({}, ("on_policy.temperature=3",), "at most 2"),
        ({}, ("on_policy.url=localhost:8000",), "on_policy.url must look like"),
        ({}, ("on_policy.engine=local",), "Remove one"),
        ({}, ("teacher_url=${on_policy.url}",), "also a teacher's server"),
        ({}, ("on_policy.url=null", "on_policy.engine=vllm", "on_policy.vllm_path=absent"), "is no program"),
        ({}, ("on_policy.url=null", "on_policy.engine=vllm", "on_policy.vllm_args=-tp 2"), "has -tp"),
        ({}, ("on_policy.url=null", "on_policy.vllm_args=--enforce-eager"), "Add on_policy.engine=vllm"),
    ],
)
def test_bad_settings_are_refused_before_a_model_loads(run, serve, options, settings, message):
    server = serve(**options)
    with (
        mock.patch.object(CausalLM, "load", side_effect=AssertionError),
        pytest.raises(UserError, match=message),
    ):
        run(*GREEDY, at(server), *settings)
    assert not server.loads


def test_a_cpu_server_that_would_keep_its_old_head_is_refused_with_a_command_that_holds_no_key(run, serve):
    keys = "on_policy.vllm_args=--api-key hunter2 --hf-token=hunter2 --max-num-batched-tokens 99"
    with pytest.raises(UserError, match=r"(?s)tied head.*tie_word_embeddings.*batched-tokens 99") as raised:
        run(*GREEDY, at(serve(device="cpu")), ALL_WEIGHTS, keys)
    assert "hunter2" not in str(raised.value)


def test_the_local_engine_is_not_overruled_by_the_files_url():
    config = {"student": "a", "teacher": "b", "data": "c", "output_dir": "d"}
    config["on_policy"] = {"fraction": 1, "url": "http://127.0.0.1:1"}
    with pytest.raises(UserError, match=r"on_policy.url=null"):
        load_config(config, ["on_policy.engine=local"])
    with pytest.raises(UserError, match="also a teacher's server"):
        load_config(config, ["teacher_url=http://localhost:1/v1"])


def test_run_json_holds_no_secret_of_the_server():
    secrets = ["on_policy.url=http://me:hunter2@host:1", "on_policy.vllm_args=--hf-token hunter2"]
    config = load_config(CONFIG, ["on_policy.fraction=1", *secrets])
    assert "hunter2" not in json.dumps(without_secrets(config))


def test_check_prints_a_command_that_is_bound_to_loopback(toys, tmp_path, capsys):
    port = free_port()
    settings = toys.settings(
        tmp_path / "run", *GREEDY, f"on_policy.url=http://127.0.0.1:{port}", "model.lora_rank=20"
    )
    with mock.patch("tt_ext.cli.check.check_fits"):
        main(["check", "--json", "--config", CONFIG, *settings])
    (found,) = [x for x in json.loads(capsys.readouterr().out)["checks"] if x["name"] == "vllm"]
    (command,) = [line for line in found["detail"].splitlines() if "vllm serve" in line]
    assert found["status"] == "warning" and shlex.split(command) == [
        *("VLLM_SERVER_DEV_MODE=1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1", "vllm", "serve", str(toys.student)),
        *("--dtype", "float32", "--max-model-len", "513", "--skip-tokenizer-init"),
        *("--enable-lora", "--max-lora-rank", "32", "--host", "127.0.0.1", "--port", str(port)),
    ]


def engine(program):
    return "on_policy.engine=vllm", f"on_policy.vllm_path={program}"


def test_the_run_starts_its_own_server_and_starts_it_again(run, serve, local, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    program, record = write_program(tmp_path, server := serve())
    once(server, 2, lambda: (os.kill(read_lines(record)[0]["pid"], signal.SIGKILL), server.restart()))
    assert_same_weights(
        run(*GREEDY, *engine(program), OVERLAP, "on_policy.vllm_args=--enforce-eager"), local()
    )
    first, second = read_lines(record)
    assert "TORCHELASTIC_USE_AGENT_STORE" not in first["environment"]
    assert "--host" not in first["arguments"] and first["arguments"][-1] == "--enforce-eager"
    assert not psutil.pid_exists(second["pid"])
    assert not Path(first["arguments"][first["arguments"].index("--uds") + 1]).parent.exists()


@soak
def test_a_server_that_does_not_start_is_quoted(run, serve, tmp_path):
    program, _ = write_program(tmp_path, serve())
    with pytest.raises(UserError, match=r"(?s)does not start.*unrecognized arguments: --no-such-option"):
        run(*GREEDY, *engine(program), "on_policy.vllm_args=--no-such-option")


def test_a_server_that_shares_the_gpu_is_awake_only_to_load_and_to_sample(run, serve, tmp_path):
    program, _ = write_program(tmp_path, server := serve())
    backward = CausalLM.finish_gradients

    def finish_gradients(model):
        server.requests.append(("backward", None))
        backward(model)

    with (
        mock.patch("tt_ext.training.vllm.process.VllmProcess.can_sleep", True),
        mock.patch.object(CausalLM, "finish_gradients", finish_gradients),
    ):
        run(*GREEDY, *engine(program), "max_steps=2")
    shown = ("/sleep", "/wake_up", "/v1/load_lora_adapter", COMPLETIONS, "backward")
    step = ["/wake_up", "/v1/load_lora_adapter", *[COMPLETIONS] * 3, "/sleep", "backward"]
    assert [path for path, _ in server.requests if path in shown] == ["/sleep", *step, *step]


@soak
def test_a_killed_run_leaves_no_server(toys, serve, tmp_path):
    program, record = write_program(tmp_path, server := serve())
    script = "import sys; from tt_ext.api import distill; distill(sys.argv[1], sys.argv[2:])"
    settings = toys.settings(tmp_path / "run", *GREEDY, *engine(program))
    with subprocess.Popen([sys.executable, "-c", script, CONFIG, *settings]) as process:
        once(server, 1, process.kill)
    assert process.returncode == -signal.SIGKILL
    pid, deadline = read_lines(record)[0]["pid"], time.monotonic() + 30
    while psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.1)


@soak
def test_two_ranks(toys, serve, tmp_path):
    shared = (*GREEDY, "frozen_weights=shard", "guard.enabled=True")
    servers = {name: serve() for name in ("lora", "all", "ahead", "down")}
    for name in ("lora", "all", "ahead"):
        once(servers[name], 2, servers[name].restart)

    def refuse(_path, _body):
        if len(samples_by_loads(servers["down"])) > 4:
            raise Refusal(503, "Service Unavailable")

    servers["down"].before = refuse
    runs = {
        "local_lora": ("distill",),
        "local_all": ("distill", ALL_WEIGHTS),
        "lora": ("distill", at(servers["lora"])),
        "all": ("distill", at(servers["all"]), ALL_WEIGHTS),
        "ahead": (
            "distill",
            at(servers["ahead"]),
            OVERLAP,
            "val_data=0.04",
            "on_policy.divergence=reverse_kl",
        ),
        "down": ("expect_stop", at(servers["down"]), "on_policy.retry_minutes=0"),
    }
    jobs = {
        name: (kind, CONFIG, toys.settings(tmp_path / name, *shared, *rest))
        for name, (kind, *rest) in runs.items()
    }
    output, failures = on_two_ranks(jobs, tmp_path)
    assert not failures
    for name in ("lora", "all"):
        assert_same_weights(Output(tmp_path / name), Output(tmp_path / f"local_{name}"))
    assert Output(tmp_path / "ahead").column("sampled_ahead") == [None, True, None]
    assert "stopped after step 1" in output and (tmp_path / "down/checkpoints/step_1").is_dir()
