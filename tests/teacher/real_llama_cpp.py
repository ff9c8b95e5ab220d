"""Against a real llama-server on loopback, with real models. `make test-llama-cpp` runs it; CI does not collect it."""

import os
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub import try_to_load_from_cache
from support.exports import write_gguf
from support.processes import TUNE, free_port, output_of, started
from support.runs import CONFIG, Output, chat, demo_chats, read_lines, write_lines

from tt_ext.answers.generate import generate
from tt_ext.config import blocks
from tt_ext.config.loading import load_config
from tt_ext.data.samples import document
from tt_ext.errors import UserError
from tt_ext.generation.interface import Request, SamplingParams, complete_all
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.hub import model_folder
from tt_ext.runtime.world import World
from tt_ext.teacher.interface import TeacherUnavailable
from tt_ext.teacher.served import verification
from tt_ext.teacher.served.checkpoint import HFCheckpoint
from tt_ext.teacher.served.endpoint import Endpoint
from tt_ext.teacher.served.protocols import Launch, LlamaCpp, checked_states, detect
from tt_ext.teacher.served.served_teacher import ServedTeacher
from tt_ext.teacher.vocabulary import read_vocabulary
from tt_ext.training import distill

PROGRAMS = Path(os.environ["LLAMA_CPP"]) / "bin"
TEACHER, SMALL, SMALL_BASE = (
    f"HuggingFaceTB/SmolLM2-{x}" for x in ("360M-Instruct", "135M-Instruct", "135M")
)
STATES = ("--embeddings", "--pooling", "none")


@pytest.fixture(scope="module", autouse=True)
def _download_models():
    """conftest.py turns the hub off, so another process fetches what is missing."""
    online = os.environ | {"HF_HUB_OFFLINE": "0"}
    script = (
        "import sys; from tt_ext.runtime.hub import model_folder; model_folder(sys.argv[1], weights=True)"
    )
    for model in (TEACHER, SMALL, SMALL_BASE):
        if not isinstance(try_to_load_from_cache(model, "model.safetensors"), str):
            subprocess.run([sys.executable, "-c", script, model], env=online, check=True)


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")

    def file_of(model, kind="F32"):
        file = folder / f"{model.partition('/')[2]}-{kind}.gguf"
        if not file.exists() and kind == "F32":
            write_gguf(model_folder(model, weights=True), file)
        elif not file.exists():
            command = [PROGRAMS / "llama-quantize", file_of(model), file, kind, "1"]
            subprocess.run(command, check=True, capture_output=True)
        return file

    yield file_of
    for file in folder.iterdir():
        file.unlink()


@contextmanager
def llama_server(file, options=STATES, port=None, batch=512):
    port = port or free_port()
    sizes = ["-t", "1", "-np", "1", "-c", "512", "-b", str(batch), "-ub", str(batch)]
    command = [
        PROGRAMS / "llama-server",
        "-m",
        file,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        *sizes,
        *options,
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_healthy(port):
                assert process.poll() is None, "llama-server did not start"
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def _is_healthy(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


def settings(folder, rows, *overrides):
    data = write_lines(folder.with_suffix(".jsonl"), rows)
    fixed = [
        "val_data=null",
        "dataset.packed=False",
        "batch_size=1",
        "seed=0",
        "save_adapter_weights_only=True",
    ]
    return [
        f"student={SMALL}",
        f"teacher={TEACHER}",
        f"data={data}",
        f"output_dir={folder}",
        *fixed,
        *overrides,
    ]


def connected(teacher, url, *overrides):
    config = load_config(
        CONFIG, ["output_dir=unused", f"teacher={teacher}", f"teacher_url={url}", *overrides]
    )
    served = ServedTeacher(blocks.teacher_config(config), torch.float32)
    served.connect(World(torch.device("cpu")))
    return served


def test_fp32_matches_the_local_teachers_losses_and_answers(gguf, tmp_path):
    def losses(name, *overrides):
        distill(CONFIG, settings(tmp_path / name, demo_chats(3), "max_steps=3", *overrides))
        return torch.tensor([Output(tmp_path / name).column(key) for key in ("loss", "kd_loss")])

    def answers(name, *overrides):
        prompts = [chat("What is the capital of France?"), chat("Count to twenty.")]
        options = f"output: {tmp_path}/{name}_answers.jsonl, temperature: 0, max_new_tokens: 12, keep_unfinished: True"
        generate(
            load_config(CONFIG, settings(tmp_path / name, prompts, f"generate={{{options}}}", *overrides))
        )
        return read_lines(tmp_path / f"{name}_answers.jsonl")

    with llama_server(gguf(TEACHER)) as url:
        served = losses("served", f"teacher_url={url}")
        served_answers = answers("served", f"teacher_url={url}", f"teacher={gguf(TEACHER)}")
    difference = (served - losses("local")).abs().max()
    print(f"\nfp32: the largest difference from the local teacher's losses is {difference:.1e}")
    assert difference < 1e-3
    assert served_answers == answers("local")


def test_q8_0_trains_the_student_through_a_restart(gguf, tmp_path):
    file, port, folder = gguf(TEACHER, "Q8_0"), free_port(), tmp_path / "run"
    held_out = write_lines(tmp_path / "held_out.jsonl", demo_chats(10)[8:])
    overrides = (
        f"teacher={file}",
        f"teacher_url=http://127.0.0.1:{port}",
        f"val_data={held_out}",
        "max_steps=8",
    )
    command = [
        *TUNE,
        "tt_ext/kd_distributed",
        "--config",
        CONFIG,
        *settings(folder, demo_chats(8), *overrides),
    ]
    with started(command) as process:
        with llama_server(file, port=port):
            while not (folder / "metrics.jsonl").exists() or not Output(folder).steps:
                assert process.poll() is None, output_of(process)
                time.sleep(0.1)
        while "Trying again" not in Path(process.stdout.name).read_text():
            assert process.poll() is None, output_of(process)
            time.sleep(0.1)
        with llama_server(file, port=port):
            output_of(process)
    output = Output(folder)
    before, after = (output.validations[index]["val_loss"] for index in (0, -1))
    print(f"\nQ8_0: the held-out loss went from {before:.3f} to {after:.3f}")
    assert output.column("step") == list(range(1, 9)) and not any(output.column("skipped"))
    assert after < before


@pytest.mark.parametrize(
    ("teacher", "model", "options", "message"),
    [
        (SMALL, SMALL_BASE, STATES, "another model.*do not belong to the teacher's head"),
        (TEACHER, SMALL, STATES, "another model.*hidden size of 576"),
        (SMALL, SMALL, ("--embeddings", "--pooling", "mean"), "pooled embeddings"),
        (SMALL, SMALL, ("--embeddings", "--pooling", "last"), "pooled embeddings"),
        (SMALL, SMALL, (), "gives no hidden states"),
    ],
)
def test_a_wrong_server_is_refused(gguf, teacher, model, options, message):
    with llama_server(gguf(model, "Q8_0"), options) as url, pytest.raises(UserError, match=message):
        connected(teacher, url)


def test_a_server_that_normalises_by_default_is_asked_not_to(gguf):
    with llama_server(gguf(SMALL, "Q8_0"), (*STATES, "--embd-normalize", "2")) as url:
        (states,) = connected(SMALL, url).fetch(document(range(100, 110), [True] * 10))
    assert states.norm(dim=1).min() > 2


def test_a_gguf_files_tokenizer_splits_text_as_the_server_does(gguf):
    text = "It's  12345 o'clock.\n\n  7 caf\u00e9s<|im_end|>"
    with llama_server(file := gguf(SMALL, "Q8_0")) as url:
        teacher = connected(file, url)
        assert read_vocabulary(teacher.profile.folder).encode(text) == teacher.servers[0].tokenize(text)


def test_a_short_context_is_refused(gguf, tmp_path):
    with llama_server(gguf(SMALL, "Q8_0"), batch=128) as url:
        rows = [{"input_ids": list(range(100, 300))}]
        with pytest.raises(UserError, match="context that is too short"):
            distill(CONFIG, settings(tmp_path / "run", rows, f"teacher={SMALL}", f"teacher_url={url}"))


def test_a_restart_passes_with_the_same_file_and_with_no_other(gguf):
    port, doc = free_port(), document(range(100, 110), [True] * 10)
    # Under one name, so that the name tells nothing.
    options = (*STATES, "--alias", "SmolLM2-135M-Instruct")
    with llama_server(gguf(SMALL, "Q8_0"), options, port) as url:
        teacher = connected(SMALL, url)
        # The second request shares its whole prefix with the first, and must still get every state.
        torch.testing.assert_close(teacher.fetch(doc), teacher.fetch(doc))
    for model, kind in ((SMALL, "F32"), (SMALL, "Q4_0"), (SMALL_BASE, "Q8_0")):
        with llama_server(gguf(model, kind), options, port):
            with pytest.raises(TeacherUnavailable, match="another model or quantization") as refusal:
                teacher.fetch(doc)
            print(f"\n{model} {kind}: {refusal.value}")
            if model == SMALL:  # At the start of a command, any quantization will do.
                later = connected(SMALL, url).server_fingerprints()
                assert verification.servers_difference(teacher.server_fingerprints(), later)
    with llama_server(gguf(SMALL, "Q8_0"), (*options, "-t", "2"), port):
        teacher.fetch(doc)


def test_the_printed_command_generates_in_several_slots_and_stays_the_same_model(gguf):
    port, file = free_port(), gguf(SMALL, "Q4_0")
    launch = Launch(str(file), context=128, generates=True)
    options = shlex.split(LlamaCpp.command(launch))[3:]
    with llama_server(file, options, port) as url:
        teacher = connected(SMALL, url, "teacher_server.retry_minutes=0")
        generator = teacher.generator(teacher.world, ExecutionMode(), 64)
        assert (generator.batch_size, teacher.servers[0].context >= 128) == (4, True)
        requests = [Request(np.arange(100, 110 + n), 4 + 3 * n, n) for n in range(12)]
        answers = complete_all(generator, requests, SamplingParams())
    assert [len(answer.tokens) for answer in answers] == [request.max_new_tokens for request in requests]


def test_the_final_norm_tells_a_quantized_copy_from_the_base_model(gguf):
    """Prints the table in docs/served_teachers.md."""
    checkpoint = HFCheckpoint(SMALL, None)
    tokens = read_vocabulary(checkpoint.folder).encode(verification.PROBE_TEXT)[:64]

    def in_transformers(model, dtype):
        decoder = transformers.AutoModel.from_pretrained(model, dtype=dtype).requires_grad_(False)
        return decoder(torch.tensor([tokens])).last_hidden_state[0].float()

    def in_llama_cpp(model, kind):
        with llama_server(gguf(model, kind)) as url:
            return checked_states(detect(Endpoint(url, 60), None), tokens, checkpoint.hidden_size)

    exact = in_transformers(SMALL, torch.float32)
    expected = verification.log_probs_of(checkpoint.head, exact).double()
    for model, kinds in {
        SMALL: ("F32", "bf16", "Q8_0", "Q4_K_M", "Q4_0"),
        SMALL_BASE: ("bf16", "Q8_0"),
    }.items():
        for kind in kinds:
            states = in_transformers(model, torch.bfloat16) if kind == "bf16" else in_llama_cpp(model, kind)
            error = verification.final_norm_error(states, checkpoint.final_norm(), is_trained=True)
            found = verification.log_probs_of(checkpoint.head, states).double().log_softmax(-1)
            kl = F.kl_div(found, expected.log_softmax(-1), log_target=True, reduction="batchmean")
            print(
                f"\n{model} {kind}: {error:.2g} | {verification.state_distance(states, exact):.1%} | {kl:.2g}"
            )
            assert (error < 1) == (model == SMALL)


def test_it_samples_answers_that_are_not_valid_utf8(gguf):
    with llama_server(gguf(SMALL, "Q8_0")) as url:
        teacher = connected(SMALL, url, "teacher_server.retry_minutes=0")
        generator = teacher.generator(teacher.world, ExecutionMode(), 64)
        # SmolLM2 spells these in single bytes, so an answer may end in the middle of a character.
        prompt = np.array(read_vocabulary(teacher.profile.folder).encode("\U0001f9ec\u9f98" * 6))
        requests = [Request(prompt, length, length) for length in range(1, 9)]
        for temperature in (0, 3):
            answers = complete_all(generator, requests, SamplingParams(temperature))
            assert [len(answer.tokens) for answer in answers] == list(range(1, 9))
