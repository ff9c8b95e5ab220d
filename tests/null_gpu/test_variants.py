"""Options and model types that no shipped config has, each through sampling, the guard's retry and a replay."""

import json
import os
import sys
from pathlib import Path

import pytest
from support.processes import REPOSITORY, execute
from support.runs import Runner, Toys

from tools.null_gpu.environment import environment
from tt_ext.errors import UserError

PACKED = (
    "llama dtype=fp16 enable_activation_offloading=True",
    "llama model.quantize=int8 model.use_dora=True teacher_model.quantize=fp8",
    "llama teacher_alignment=bytes",
    "llama teacher_prompt=Briefly model.lora_rank=null",
    "llama qat.scheme=nvfp4 model.train_tokens=[2]",
    "llama qat.scheme=q4_0 qat.calibration_tokens=500 model.lora_rank=null",
    "gemma2",
    "qwen3_moe",
    "gpt_oss",
    "gpt2 dtype=fp32",
)
RECURRENT = ("lfm2", "qwen3_5")  # They pack too, but sample with transformers' cache.


@pytest.mark.soak
def test_each_runs_on_the_cuda_path_and_no_real_run_goes_on_from_it(tmp_path, scratch):
    command = [sys.executable, Path(__file__).with_name("run_variants.py"), tmp_path, *PACKED, *RECURRENT]
    variables = environment(scratch)
    variables["PYTHONPATH"] += os.pathsep + str(REPOSITORY / "tests")
    found = json.loads(execute(command, **variables).splitlines()[-1])
    models = ["teacher", "pruned", "distilled", "rounded", "quantized"]
    assert found.pop("compress") == {"models": models, "has_file": True, "refused_calls": 0}
    healthy = {"incidents": [None, "fused_loss", None], "replayed": "fused_loss", "refused_calls": 0}
    healthy["packed"] = {"student": True, "teacher": True}
    assert found == {name: healthy | {"has_graphs": name in PACKED} for name in (*PACKED, *RECURRENT)}

    # The first variant's run, resumed outside the null GPU.
    on_cpu = Runner(Toys(tmp_path / "0/0", tmp_path / "0/1"), tmp_path / "0")
    with pytest.raises(UserError, match="other weights"):
        on_cpu("resume_from_checkpoint=True", "device=cpu", "val_data=0.2", "max_steps=4", into="run_0")
