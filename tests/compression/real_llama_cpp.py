"""GGUF files against llama.cpp's converter and server. `make test-llama-cpp` runs it; CI does not collect it."""

import os
import random
import re
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import gguf
import httpx
import numpy as np
import pytest
import torch
import transformers
from support import exports, other_tokenizers
from support.families import write_tiny
from support.processes import free_port
from support.runs import CONFIG, chat, demo_chats, edit_json, write_lines

from tt_ext.api import prune
from tt_ext.compression.gguf import tokenizer as gguf_tokenizer
from tt_ext.data.chat.tokenizer import load_tokenizer
from tt_ext.runtime.logging import captured_logs
from tt_ext.training import distill

PROGRAMS, SOURCE = Path(os.environ["LLAMA_CPP"]) / "bin", Path(os.environ["LLAMA_CPP_SOURCE"])
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [other_tokenizers.random_text(random.Random(seed), length=12) for seed in range(100)]
TEXTS += [message["content"] for row in demo_chats(20) for message in row["messages"]]
TEXTS += [
    "I'M sure it's 1234567.\r\n\r\n  x <think> <|im_end|>\n",
    "नमस्ते привет",
    "CamelCase a/b/\n",
    "a:\n\n1.   2",
]
MESSAGES = chat("Hello there, 12 friends!", "Good day.", "Tell me\nmore")["messages"]
# It knows a BPE tokenizer by a hash that no toy has, so it is told the answer.
_CONVERT = """
import runpy, sys
sys.path.insert(0, source := sys.argv.pop(1))
from conversion.base import TextModel
if name := sys.argv.pop(1):
    TextModel.get_vocab_base_pre = lambda *_: name
runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
"""


def succeed(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not done.returncode, done.stderr[-3000:]
    return done.stdout


def convert(folder, file, pre_tokenizer=""):
    succeed(
        sys.executable, "-c", _CONVERT, SOURCE, pre_tokenizer, folder, "--outtype", "f32", "--outfile", file
    )
    return file


def contents(file):
    reader = gguf.GGUFReader(file)
    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return fields, {each.name: gguf.dequantize(each.data, each.tensor_type) for each in reader.tensors}


def assert_like_the_converters(ours, theirs, except_for=()):
    (fields, tensors), (their_fields, their_tensors) = contents(ours), contents(theirs)
    for key, value in their_fields.items():
        is_description = key.startswith("general.") and not key.startswith(
            ("general.arch", "general.sampling")
        )
        if not is_description and not key.endswith(tuple(except_for)):
            assert fields.get(key) == value, key
    assert tensors.keys() == their_tensors.keys()
    for name, values in their_tensors.items():
        np.testing.assert_allclose(
            tensors[name][: len(values)], values, rtol=1e-6 * ("rope" in name), err_msg=name
        )


@contextmanager
def server(file):
    port = free_port()
    options = ["--host", "127.0.0.1", "--port", str(port), "-t", "1", "-np", "1", "-c", "512", "--jinja"]
    with (
        subprocess.Popen(
            [PROGRAMS / "llama-server", "-m", file, *options],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client,
    ):
        try:
            while not _is_healthy(client):
                assert process.poll() is None, "llama-server did not start"
                time.sleep(0.1)
            yield lambda path, **body: client.post(path, json=body).raise_for_status().json()
        finally:
            process.kill()


def _is_healthy(client):
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def assert_same_tokens(ask, folder, texts=TEXTS):
    tokenizer = load_tokenizer(folder, "the student")
    prompt = ask("/apply-template", messages=MESSAGES)["prompt"]
    expected = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert ask("/tokenize", content=prompt, add_special=True)["tokens"] == expected
    # After a special token, as all the text of a chat is.
    for text in (tokenizer.eos_token + text for text in texts):
        assert ask("/tokenize", content=text)["tokens"] == tokenizer.encode(text, add_special_tokens=False), (
            text
        )


def train(folder, student, *overrides):
    data = write_lines(folder / "rows.jsonl", demo_chats(2))
    settings = [f"student={student}", f"teacher={student}", f"data={data}", "val_data=null", "max_steps=1"]
    return distill(CONFIG, [*settings, f"output_dir={folder / 'run'}", *overrides])


@pytest.mark.parametrize("family", exports.FAMILIES)
def test_a_family_has_the_converters_contents_and_transformers_tokens_and_predictions(family, tmp_path):
    result = train(tmp_path, exports.write_student(tmp_path / "student", family), "qat.scheme=q4_0")
    final, pre_tokenizer = result.model_dir, {"llama": "llama-bpe"}.get(family, "qwen2")
    differing = []
    if not family.startswith(("llama", "qwen")):
        # Without a tokenizer.model the converter loses the merges' order, so only transformers is a judge here.
        differing = [key for key in gguf.GGUFReader(result.gguf_file).fields if key.startswith("tokenizer.")]
        differing += ["merges", "context_length"]  # It also ignores Mistral's window.
    if family == "gemma3":  # It writes a cap that transformers does not apply to this class.
        differing += ["final_logit_softcapping"]
    if family == "llama":  # It looks for this beside rope_parameters, and otherwise takes Llama 3's own.
        edit_json(final / "config.json", lambda config: config.update(original_max_position_embeddings=64))
    assert_like_the_converters(
        result.gguf_file, convert(final, tmp_path / "theirs.gguf", pre_tokenizer), differing
    )

    tokens = torch.randint(3, 380, (1, 200))
    expected = transformers.AutoModelForCausalLM.from_pretrained(final)(tokens).logits[0, -1].log_softmax(-1)
    # With quantized weights llama.cpp rounds the activations too, so only the fp32 file can be held close.
    for file, tolerance in {
        exports.write_gguf(final, tmp_path / "f32.gguf"): 0.005,
        result.gguf_file: 0.1,
    }.items():
        with server(file) as ask:
            assert_same_tokens(ask, final)
            reply = ask(
                "/completion", prompt=tokens[0].tolist(), n_predict=1, n_probs=20, grammar='root ::= "a"'
            )
        top = {each["id"]: each["logprob"] for each in reply["completion_probabilities"][0]["top_logprobs"]}
        assert list(top.values()) == pytest.approx(expected[list(top)].tolist(), abs=tolerance)


TOKENIZERS = {
    "gpt-2": lambda: other_tokenizers.byte_level(380, seed=1),
    "smollm": lambda: other_tokenizers.byte_level(380, seed=1, single_digits=True),
    "smaug-bpe": lambda: exports.split_by(exports.LLAMA3_SPLIT),
    "tekken": lambda: exports.split_by(gguf_tokenizer._TEKKEN, ignore_merges=True),
    "no bos in chats": lambda: exports.split_by(exports.LLAMA3_SPLIT, True, bos="<|endoftext|>"),
    "a space after each special token": lambda: other_tokenizers.sentencepiece(380, seed=1),
    "a space only at the start": lambda: exports.sentencepiece(
        "first", other_tokenizers.INST_TEMPLATE.removeprefix("{{ bos_token }}")
    ),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_other_tokenizers_give_transformers_tokens(kind, tmp_path):
    folder = exports.write_student(tmp_path / "student", "llama", TOKENIZERS[kind]())
    with server(exports.write_gguf(folder, tmp_path / "model.gguf")) as ask:
        assert_same_tokens(ask, folder)


def test_the_server_stops_at_every_end_token(tmp_path):
    tokenizer = other_tokenizers.byte_level(380, seed=1)
    tokenizer.add_tokens(["<call>", "<done>", "<other>"], special_tokens=True)
    *ends, other = tokenizer.convert_tokens_to_ids(
        ["<|im_end|>", "<|endoftext|>", "<call>", "<done>", "<other>"]
    )
    folder = exports.write_student(tmp_path / "student", "llama", tokenizer)
    edit_json(folder / "generation_config.json", lambda config: config.update(eos_token_id=ends))
    with server(exports.write_gguf(folder, tmp_path / "model.gguf")) as ask:
        for token in (*ends, other):
            reply = ask("/completion", prompt="Hello", n_predict=3, logit_bias=[[token, 100]])
            assert reply["stop_type"] == ("limit" if token == other else "eos")


@pytest.mark.parametrize("scheme", ["q4_0", "q8_0"])
def test_the_commands_for_another_family_keep_the_trained_values(scheme, tmp_path):
    student = write_tiny(tmp_path / "student", "granite", **exports.SIZES)
    with captured_logs() as logs:
        final = train(tmp_path, student, f"qat.scheme={scheme}").model_dir
    (advice,) = (line.getMessage() for line in logs if "llama-quantize" in line.getMessage())
    assert f"{final} --outtype f32" in advice
    exact = convert(final, tmp_path / "student-f32.gguf", "gpt-2")
    command = shlex.split(re.search(r"llama-quantize [\w .-]*", advice)[0])
    succeed(PROGRAMS / command[0], *command[1:], cwd=tmp_path)
    assert_like_the_converters(tmp_path / "student.gguf", exact)
    kinds = {each.tensor_type.name for each in gguf.GGUFReader(tmp_path / "student.gguf").tensors}
    assert kinds == {"F32", "Q8_0", scheme.upper()}


def test_a_real_model_is_like_the_converters_and_chats_until_it_stops(tmp_path):
    script = (
        "import sys; from tt_ext.runtime.hub import model_folder; model_folder(sys.argv[1], weights=True)"
    )
    succeed(sys.executable, "-c", script, SMALL, env=os.environ | {"HF_HUB_OFFLINE": "0"})
    result = train(tmp_path, SMALL, "qat.scheme=q4_0", "optimizer.lr=1e-5")
    theirs = convert(result.model_dir, tmp_path / "theirs.gguf")
    # llama.cpp assumes the first. For the second, transformers drops this tokenizer.json's step for digits, and the
    # file follows what the student trained on: `assert_same_tokens` checks that.
    assert_like_the_converters(result.gguf_file, theirs, ["add_space_prefix", "ggml.pre"])
    with server(result.gguf_file) as ask:
        assert_same_tokens(ask, result.model_dir)
        messages = chat("What is the capital of France?")["messages"]
        for answer, question in (("Paris", "And of Italy?"), ("Rome", "")):
            (choice,) = ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=200)[
                "choices"
            ]
            assert choice["finish_reason"] == "stop"
            assert answer in choice["message"]["content"]
            messages += [choice["message"], {"role": "user", "content": question}]


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text"])
def test_a_pruned_model_converts_and_predicts_as_in_transformers(family, tmp_path):
    teacher = exports.write_student(tmp_path / "teacher", family)
    was = transformers.AutoConfig.from_pretrained(teacher)
    shape = {
        key: getattr(was, key) // 2 for key in ("hidden_size", "intermediate_size", "num_attention_heads")
    }
    shape |= {"num_hidden_layers": was.num_hidden_layers - 1, "samples": 8}
    data = write_lines(tmp_path / "rows.jsonl", demo_chats(8))
    folder = prune({"teacher": teacher, "data": data, "output_dir": tmp_path, "prune": shape}).model_dir
    tokens = torch.randint(3, 380, (1, 200))
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens).logits[0, -1].log_softmax(-1)
    if family == "llama":  # As above.
        edit_json(folder / "config.json", lambda config: config.update(original_max_position_embeddings=64))
    with server(
        convert(folder, tmp_path / "pruned.gguf", {"llama": "llama-bpe"}.get(family, "qwen2"))
    ) as ask:
        reply = ask("/completion", prompt=tokens[0].tolist(), n_predict=1, n_probs=20, grammar='root ::= "a"')
    top = {each["id"]: each["logprob"] for each in reply["completion_probabilities"][0]["top_logprobs"]}
    assert list(top.values()) == pytest.approx(expected[list(top)].tolist(), abs=0.005)
