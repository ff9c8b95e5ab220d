"""The judge and GGUF files against the real llama.cpp. `make test-llama-cpp` runs it; CI does not collect it."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from support.chat_servers import answers, question
from support.exports import write_gguf
from support.gguf_files import ARCHITECTURES, toy_gguf
from support.processes import free_port

from tt_ext.answers.chat_server import ChatServer
from tt_ext.answers.gguf_model import write_dequantized
from tt_ext.answers.judge import API_KEY_VARIABLE, Judgement, judge
from tt_ext.answers.stored import Store
from tt_ext.errors import UserError
from tt_ext.runtime.hub import model_folder

PROGRAMS = Path(os.environ["LLAMA_CPP"]) / "bin"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FRANCE = question("What is the capital of France?", reference="Paris.")


def call(program, *arguments):
    subprocess.run([PROGRAMS / program, *arguments], check=True, capture_output=True)


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    if not isinstance(
        try_to_load_from_cache(MODEL, "model.safetensors"), str
    ):  # conftest.py turns the hub off.
        script = f"from tt_ext.runtime.hub import model_folder; model_folder({MODEL!r}, weights=True)"
        subprocess.run([sys.executable, "-c", script], env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True)
    file = write_gguf(model_folder(MODEL, weights=True), tmp_path_factory.mktemp("gguf") / "smollm.gguf")
    yield file
    file.unlink()


@contextmanager
def llama_server(file, *options):
    url = f"http://127.0.0.1:{(port := free_port())}"
    exact = ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    command = [PROGRAMS / "llama-server", "-m", file, "--host", "127.0.0.1", "--port", str(port), *exact]
    command += ["-t", "1", "-np", "1", "-c", "512", *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while True:
                assert process.poll() is None, "llama-server did not start"
                with suppress(httpx.TransportError):
                    if httpx.get(f"{url}/health", trust_env=False).is_success:
                        break
                time.sleep(0.1)
            yield url
        finally:
            process.kill()


def connect(url):
    return ChatServer(url, "evaluate.judge_url", API_KEY_VARIABLE)


def post(url, **body):
    return httpx.post(url, json=body, trust_env=False, timeout=300).raise_for_status().json()


@torch.no_grad()
def log_prob_error(url, folder, tokens):
    """The largest difference over the server's ten likeliest next tokens."""
    # The server reports nothing for a token that is part of a character. The bias applies after the probabilities.
    reply = post(f"{url}/completion", prompt=tokens, n_predict=1, n_probs=10, logit_bias=[["a", 100]])
    served = {x["id"]: x["logprob"] for x in reply["completion_probabilities"][0]["top_logprobs"]}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    ours = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)
    return max(abs(ours[token].item() - value) for token, value in served.items())


def test_answers_are_those_of_transformers(smollm, monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    questions = [FRANCE, question("Once upon a time", is_text=True)]
    with llama_server(smollm, "--api-key", "sesame", "--repeat-penalty", "2") as url:
        monkeypatch.setenv(API_KEY_VARIABLE, "sesame")
        server = connect(f"{url}/v1")
        given = dict(server.answer(questions, 16))
        with pytest.raises(UserError, match="does not fit the context"):
            list(server.answer([question("word " * 2000)], 16))
        monkeypatch.setenv(API_KEY_VARIABLE, "wrong")
        with pytest.raises(UserError, match=API_KEY_VARIABLE):
            list(connect(url).answer(questions, 16))
    chat = tokenizer.apply_chat_template(FRANCE.messages, add_generation_prompt=True, tokenize=False)
    for index, text in enumerate([chat, questions[1].text]):
        prompt = tokenizer(text, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt.input_ids.shape[1] :]
        expected = tokenizer.decode(tokens, skip_special_tokens=True), len(tokens), index == 0
        assert given[index][1:4] == expected


def test_a_real_judge(smollm, tmp_path):
    """SmolLM2 is too small to judge. A grammar makes it a judge that always favours the first position."""
    first, second = answers("Paris.", "Paris.", "Paris."), answers("Rome.", "Paris.", "word " * 2000)
    with llama_server(smollm, "--grammar", r'root ::= "Both are short.\nVerdict: A"') as url:
        expected = [Judgement(0.5, is_inconsistent=True), Judgement(0.5), Judgement(None, unreadable=2)]
        server = connect(url)
        assert judge(server, [FRANCE] * 3, first, second, tmp_path / "biased") == expected
    with llama_server(smollm) as url:
        assert connect(url).description == server.description
        [judgement] = judge(connect(url), [FRANCE], first[:1], second[:1], tmp_path / "free")
    replies = list(Store(tmp_path / "free").values())
    print(server.description, judgement, [reply["content"][:200] for reply in replies])
    assert len(replies) == 2
    assert judgement.unreadable >= sum("verdict" not in reply["content"].lower() for reply in replies)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_computes_what_llama_cpp_does(tmp_path, architecture):
    file, _ = toy_gguf(tmp_path, architecture)
    write_dequantized(file, tmp_path / "out")
    with llama_server(file) as url:
        error = log_prob_error(url, tmp_path / "out", list(range(5, 305)))
    print(f"{architecture}: {error:.1e}")
    assert error < 5e-3


def test_a_file_that_llama_cpp_quantized_and_split(smollm, tmp_path):
    """The oracle is llama.cpp's own fp32 copy of the file. On the file itself it rounds the activations too."""
    quantized, restored, folder = tmp_path / "q4.gguf", tmp_path / "restored.gguf", tmp_path / "out"
    call("llama-quantize", smollm, quantized, "Q4_K_M", "1")
    call("llama-quantize", "--allow-requantize", quantized, restored, "F32", "1")
    call("llama-gguf-split", "--split-max-tensors", "200", quantized, tmp_path / "part")
    write_dequantized(tmp_path / "part-00001-of-00002.gguf", folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": "Is  12345 + 6 naïve?\n\n 7"}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    tokens = tokenizer.encode(text)
    with llama_server(restored) as url:
        assert post(f"{url}/apply-template", messages=messages)["prompt"] == text
        assert post(f"{url}/tokenize", content=text, add_special=True)["tokens"] == tokens
        error, unrounded = (log_prob_error(url, x, tokens) for x in (folder, MODEL))
    print(f"Q4_K_M: {error:.1e}. The original weights: {unrounded:.1e}")
    assert error < 5e-3 < unrounded
    for file in (restored, *tmp_path.glob("**/*.safetensors")):
        file.unlink()
