"""Measures one file with llama.cpp's own tools, on one thread."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
from safetensors.torch import load_file, save_file

from benchmarks.common import run
from benchmarks.qat.split import CONTEXT, HELD_OUT_PROMPTS
from tt_ext.runtime.files import read_json

CHUNKS = 40  # llama-perplexity scores the second half of each
ANSWER_TOKENS = 32
CHUNKED = ("-c", CONTEXT, "-b", CONTEXT, "-t", 1)
# A line of llama-perplexity's table: the means so far of perplexity, its log ratio, KL, and two percentages.
_LINE = re.compile(r"^\s*\d+" + r"\s+(\S+) ±\s+\S+(?: %)?" * 5, re.MULTILINE)


def program(name):
    return Path(os.environ["LLAMA_CPP"]).resolve() / "bin" / name


def convert(folder, file):
    converter = Path(os.environ["LLAMA_CPP_SOURCE"]).resolve() / "convert_hf_to_gguf.py"
    run([sys.executable, converter, folder, "--outfile", file, "--outtype", "f32"])


def store_logits(original, text, logits):
    """Returns the original's perplexity."""
    options = ["-f", text, "--chunks", CHUNKS, "--kl-divergence-base", logits]
    output, _ = run([program("llama-perplexity"), "-m", original, *CHUNKED, *options])
    return float(re.search(r"Final estimate: PPL = (\S+)", output)[1])


def by_chunk(file, logits):
    """llama-perplexity's own errors take tokens as independent. Those of one page are not, so each chunk is kept."""
    options = ["--kl-divergence", "--kl-divergence-base", logits]
    output, _ = run([program("llama-perplexity"), "-m", file, *CHUNKED, *options])
    means = np.array(_LINE.findall(output), dtype=float)
    assert len(means) == CHUNKS, output[-3000:]
    means[:, 0] = np.log(means[:, 0])
    each = np.diff(means * np.arange(1, CHUNKS + 1)[:, None], axis=0, prepend=0).round(5)
    return {"loss": each[:, 0].tolist(), "kl": each[:, 2].tolist(), "same_top": each[:, 4].tolist()}


def greedy_answers(file, prompts):
    """The first `ANSWER_TOKENS` of each. `prompts` are token ids."""
    request = {"prompt": prompts, "n_predict": ANSWER_TOKENS, "temperature": 0, "top_k": 1}
    with _server(file) as client:
        answers = client.post("/completion", json=request).raise_for_status().json()
    return [answer["content"] for answer in sorted(answers, key=lambda answer: answer["index"])]


@contextmanager
def _server(file):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", str(port), "-t", "1", "--cache-ram", "0"]
    # All at once: conda-forge's build multiplies by BLAS only from 32 rows, and is several times slower without it.
    options += ["-np", str(HELD_OUT_PROMPTS), "--kv-unified", "-c", "12288"]
    command = [program("llama-server"), "-m", file, *options]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=3600, trust_env=False) as client,
    ):
        try:
            while not _is_healthy(client):
                assert process.poll() is None, "llama-server did not start"
                time.sleep(0.2)
            yield client
        finally:
            process.kill()


def _is_healthy(client):
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def w4a16_as_gguf(folder, original, scratch):
    """llama.cpp has no such type, so it gets the same values in fp32."""
    from compressed_tensors.compressors import unpack_from_int32

    tensors = {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}
    for layer in [name.removesuffix("_packed") for name in tensors if name.endswith("_packed")]:
        packed, scales, shape = (tensors.pop(f"{layer}_{part}") for part in ("packed", "scale", "shape"))
        codes = unpack_from_int32(packed, 4, shape.tolist()).unflatten(1, (scales.shape[1], -1))
        tensors[layer] = (codes * scales.float()[..., None]).flatten(1)
    if read_json(folder / "config.json")["tie_word_embeddings"]:
        tensors.pop("lm_head.weight", None)
    plain = shutil.copytree(original, scratch / "plain", ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(tensors, plain / "model.safetensors")
    convert(plain, file := scratch / "plain.gguf")
    return file
