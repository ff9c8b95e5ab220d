"""torch's own registration of FlashAttention 3 and 4 for CUDA, under Inductor. The packages are stand-ins."""

import json
import os
import sys
from pathlib import Path

import pytest
from support.processes import REPOSITORY, execute

from tools.null_gpu.environment import environment


@pytest.mark.soak
def test_each_back_end_launches_only_its_own_kernels(scratch):
    variables = environment(scratch)
    variables["PYTHONPATH"] += os.pathsep + str(REPOSITORY / "tests/attention/flash_stand_ins")
    output = execute([sys.executable, Path(__file__).with_name("launch_flash_attention.py")], **variables)
    found = json.loads(output.splitlines()[-1])
    for kind, impl in (("flash_attention_3", "FA3"), ("flash_attention_4", "FA4")):
        first, second = found[kind]
        assert first["compiles"] == 1
        assert second == {"kernels": [f"{impl} forward", f"{impl} backward"], "host_syncs": 0, "compiles": 0}
    assert (found["varlen"], found["sdpa"], found["active"]) == ([], [], None)
