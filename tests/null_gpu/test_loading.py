import json
import sys
from pathlib import Path

import pytest
from support.processes import execute

from tools.null_gpu.environment import environment
from tools.null_gpu.inputs import write_model


@pytest.mark.soak
def test_the_host_only_sends_the_bytes_of_a_teacher_that_is_quantized(tmp_path, scratch):
    sizes = {"num_hidden_layers": 1, "vocab_size": 512}
    on_torchtune = write_model(tmp_path / "qwen", "Qwen/Qwen2.5-72B-Instruct", 512, **sizes)
    on_transformers = write_model(
        tmp_path / "gelu", "Qwen/Qwen2.5-72B-Instruct", 512, hidden_act="gelu", **sizes
    )
    teachers = [f"{on_torchtune}:nf4", f"{on_torchtune}:fp8", f"{on_transformers}:int8"]
    script = Path(__file__).with_name("load_teachers.py")
    loads = json.loads(execute([sys.executable, script, *teachers], **environment(scratch)).splitlines()[-1])
    assert [load["backbone"] for load in loads] == ["torchtune"] * 2 + ["transformers"]
    for load in loads:
        assert load["host operations"] == []
        assert load["bytes sent"] == pytest.approx(
            (on_torchtune / "model.safetensors").stat().st_size, rel=1e-3
        )
        # A quantized tensor also has a small buffer to send.
        assert load["host syncs"] <= 2 * load["tensors"]
        assert 0 < load["temporary bytes"] < 256 * 2**20
