"""SmolLM2-135M learns from its Instruct version, on samples of a real vLLM. Only `make test-vllm` runs it."""

import os
import shlex
import statistics
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
import torch
import transformers
from support.processes import free_port
from support.runs import ALL_WEIGHTS, CONFIG, Output, demo_chats, write_lines

from tt_ext.api import distill
from tt_ext.training.preflight.check import check_run

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, KILLED_AFTER = 8, 4
# The template's own system prompt is longer than these questions.
CHATS = [[{"role": "system", "content": "Help."}, *row["messages"][-2:]] for row in demo_chats()]
TRAINING, VALIDATION, HELD_OUT = CHATS[:64], CHATS[64:66], CHATS[66:]
LORA = ("optimizer.lr=5e-4",)
FULL = (ALL_WEIGHTS, "optimizer.lr=5e-5")
ENGINE = (
    "on_policy.engine=vllm",
    f"on_policy.vllm_path={os.environ.get('VLLM')}",
    "on_policy.vllm_args=--enforce-eager",
)
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


@pytest.fixture(scope="module", autouse=True)
def _downloaded():
    """conftest.py turns the hub off, so another process fetches the models."""
    script = "import sys; from tt_ext.runtime.hub import model_folder as f; [f(x, weights=True) for x in sys.argv[1:]]"
    subprocess.run(
        [sys.executable, "-c", script, STUDENT, TEACHER], env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True
    )


@pytest.fixture
def settings(tmp_path):
    def write(name, chats):
        return write_lines(tmp_path / name, [{"messages": messages} for messages in chats])

    return [
        *(
            f"student={STUDENT}",
            f"teacher={TEACHER}",
            f"tokenizer.source={TEACHER}",
            "tokenizer.max_seq_len=128",
        ),
        *(f"data={write('training.jsonl', TRAINING)}", f"val_data={write('validation.jsonl', VALIDATION)}"),
        *(
            "model.train_tokens=null",
            "dataset.packed=False",
            "batch_size=8",
            f"max_steps={STEPS}",
            "kd_ratio=1",
        ),
        *(
            "on_policy={fraction: 1, max_new_tokens: 16}",
            "metric_for_best_model=loss",
            f"run_val_every_n_steps={STEPS}",
            "export_dtype=fp32",
        ),
    ]


@pytest.fixture(scope="module")
def held_out_kl():
    """From the teacher to a model, on the answers of chats that no run sees. transformers computes it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEACHER)

    def tokens(messages, **options):
        return tokenizer.apply_chat_template(messages, return_dict=False, **options)

    documents = [(tokens(chat), len(tokens(chat[:-1], add_generation_prompt=True))) for chat in HELD_OUT]

    @torch.no_grad()
    def log_probs(source):
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        logits = [model(torch.tensor([ids[: start + 15]])).logits[0, start - 1 :] for ids, start in documents]
        return torch.cat(logits).log_softmax(-1)

    teacher = log_probs(TEACHER)

    def kl(source):
        return float((teacher.exp() * (teacher - log_probs(source))).sum(-1).mean())

    return kl, kl(STUDENT)


def kill(process):
    with suppress(psutil.NoSuchProcess):
        for each in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait(30)


class Midway:
    def __init__(self, action):
        self.action = action

    def on_step(self, line):
        if line["step"] == KILLED_AFTER:
            self.action()


def compare(name, settings, in_vllm, midway, held_out_kl, tmp_path):
    """Trains with vLLM and with our own sampler, and returns the first run."""
    kl, at_first = held_out_kl
    distill(CONFIG, [*settings, *in_vllm, f"output_dir={tmp_path / 'vllm'}"], callbacks=[Midway(midway)])
    for child in psutil.Process().children():
        if "serve" in child.cmdline():
            kill(child)
    distill(CONFIG, [*settings, f"output_dir={tmp_path / 'local'}"])
    output, (theirs, ours) = (
        Output(tmp_path / "vllm"),
        (kl(tmp_path / x / "final") for x in ("vllm", "local")),
    )
    # The first step, and the one after the kill, wait for a server to warm up. The last may send nothing.
    steps = [line for line in output.steps if line["step"] not in (1, KILLED_AFTER + 1, STEPS)]
    print(
        f"\n{name}: the KL falls from {at_first:.3f} to {theirs:.3f} with vLLM, and to {ours:.3f} with our sampler."
    )
    for key in ("sync_seconds", "check_seconds"):
        shares = [line[key] / line["seconds"] for line in steps]
        print(
            f"{key}: median {statistics.median(line[key] for line in steps):.2f} s, or "
            f"{statistics.median(shares):.1%} of a step ({min(shares):.1%} to {max(shares):.1%})."
        )
    print(f"logprob_gap: at most {max(filter(None, output.column('logprob_gap'))):.2g}.")
    assert len(output.steps) == STEPS and not any(output.column("skipped"))
    # The samples differ, and are few: of two runs with our own sampler, one gained 0.68 of what the other did.
    assert ours < 0.8 * at_first and at_first - theirs > 0.65 * (at_first - ours)
    return output


def test_lora_on_a_server_that_is_started_as_printed(settings, held_out_kl, tmp_path):
    url, results, servers = f"on_policy.url=http://127.0.0.1:{free_port()}", [], []
    check_run(
        CONFIG, [*settings, *LORA, url, f"output_dir={tmp_path / 'vllm'}"], lambda _: None, results.append
    )
    (line,) = [line for result in results for line in result.detail.splitlines() if "vllm serve" in line]
    words = shlex.split(line)
    variables = dict(word.split("=") for word in words[: words.index("vllm")])
    command = [os.environ["VLLM"], *words[words.index("serve") :], "--enforce-eager"]

    def restart():
        if servers:
            kill(servers[-1])
        with (tmp_path / "vllm.log").open("a") as log:
            servers.append(
                psutil.Popen(command, env=os.environ | ENVIRONMENT | variables, stdout=log, stderr=log)
            )

    restart()
    try:
        output = compare("LoRA", [*settings, *LORA], [url], restart, held_out_kl, tmp_path)
    finally:
        kill(servers[-1])
    log = (tmp_path / "vllm.log").read_text()
    assert "Loaded new LoRA adapter" in log and "Reloading weights" not in log
    assert len(servers) == 2 and output.column("sampled_ahead").count(True) == STEPS - 2


def test_all_weights_on_the_runs_own_server(settings, held_out_kl, tmp_path):
    def kill_server():
        (server,) = [child for child in psutil.Process().children() if "--uds" in child.cmdline()]
        server.kill()

    output = compare("All weights", [*settings, *FULL], ENGINE, kill_server, held_out_kl, tmp_path)
    assert (output.folder / "vllm_rank_0.log").read_text().count("Application startup complete") == 2


def test_rounding_in_bf16_is_no_other_model(settings, tmp_path):
    more = ("dtype=bf16", "max_steps=3", "batch_size=4", f"output_dir={tmp_path / 'run'}")
    distill(CONFIG, [*settings, *LORA, *ENGINE, *more])
    gaps = Output(tmp_path / "run").column("logprob_gap")
    print(f"\nbf16: logprob_gap is {', '.join(f'{gap:.3f}' for gap in gaps)}.")
    assert "Reloading weights" not in (tmp_path / "run/vllm_rank_0.log").read_text() and max(gaps) < 0.1
