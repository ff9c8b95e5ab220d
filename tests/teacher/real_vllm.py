"""The printed commands on a real vLLM on loopback. CI does not collect it.

VLLM=PATH/bin/vllm pytest -s tests/teacher/real_vllm.py
"""

import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
import torch
import transformers
from support.processes import free_port
from support.runs import CONFIG

from tt_ext.config import blocks
from tt_ext.config.loading import load_config
from tt_ext.data.samples import document
from tt_ext.errors import UserError
from tt_ext.runtime.world import World
from tt_ext.teacher.interface import TeacherUnavailable
from tt_ext.teacher.served.checkpoint import HFCheckpoint
from tt_ext.teacher.served.connection import launch_for, start_command
from tt_ext.teacher.served.protocols import Vllm
from tt_ext.teacher.served.served_teacher import ServedTeacher

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENTS = [document(range(1000, 1010 + 7 * n), [True] * (10 + 7 * n)) for n in range(12)]
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The model in bf16 and in fp32. conftest.py turns the hub off, so another process fetches it."""
    script = (
        "import sys; from tt_ext.runtime.hub import model_folder; model_folder(sys.argv[1], weights=True)"
    )
    subprocess.run(
        [sys.executable, "-c", script, MODEL], env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True
    )
    saved = [tmp_path_factory.mktemp("model") / "teacher" for _ in range(2)]
    for folder, dtype in zip(saved, (torch.bfloat16, torch.float32), strict=True):
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return saved


@contextmanager
def vllm_server(folder, port, top_k=None):
    """It does not wait for the server to load: tt_ext does."""
    launch = launch_for(HFCheckpoint(str(folder), None), 128, generates=False, top_k=top_k)
    _, *arguments = shlex.split(start_command(Vllm, launch))
    command = [os.environ["VLLM"], *arguments, "--port", str(port), "--enforce-eager"]
    with (
        (folder.parent / "vllm.log").open("a") as log,
        psutil.Popen(command, env=os.environ | ENVIRONMENT, stdout=log, stderr=log) as process,
    ):
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            for each in (*process.children(recursive=True), process):
                each.kill()


def connected(folder, url, *overrides):
    config = load_config(CONFIG, ["output_dir=unused", f"teacher={folder}", f"teacher_url={url}", *overrides])
    teacher = ServedTeacher(blocks.teacher_config(config), torch.float32)
    teacher.connect(World(torch.device("cpu")))
    return teacher


def fetch_all(teacher):
    with ThreadPoolExecutor(8) as threads:
        return [output[0] for output in threads.map(teacher.fetch, DOCUMENTS)]


def test_a_cast_is_noticed_and_batches_in_bf16_are_no_other_model(folders):
    (half, full), port = folders, free_port()
    with vllm_server(half, port) as url:
        teacher = connected(half, url)
        fetch_all(teacher)
        with pytest.raises(UserError, match="rounds the fp32 weights"):
            connected(full, url)
    with vllm_server(full, port):
        with pytest.raises(TeacherUnavailable, match="computes in fp32"):
            teacher.fetch(DOCUMENTS[0])
        states = fetch_all(connected(full, url))[-1]
    decoder = transformers.AutoModel.from_pretrained(full).requires_grad_(False)
    expected = decoder(torch.tensor(DOCUMENTS[-1].tokens)[None, :-1]).last_hidden_state[0]
    torch.testing.assert_close(states[-len(expected) :], expected, rtol=0, atol=1e-2)


def test_top_tokens_past_the_default_limit_and_a_cast_that_only_they_show(folders):
    (half, full), top_k = folders, "teacher_server.top_k=32"
    with vllm_server(half, free_port(), top_k=32) as url:
        assert fetch_all(connected(half, url, top_k))[0].shape[1] == 32 + 1
        with pytest.raises(UserError, match="rounds the fp32 weights"):
            connected(full, url, top_k)
