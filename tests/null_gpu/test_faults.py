"""Each fault is written into a layer of a copy of tt_ext, and must turn a run red."""

import os
import shutil

import pytest

from tools.null_gpu.environment import HERE
from tools.null_gpu.runs import RunFailed
from tt_ext.config.shipped import PACKAGE

SMALL = ("student=HuggingFaceTB/SmolLM2-135M-Instruct", "teacher=HuggingFaceTB/SmolLM2-360M-Instruct")
CHEAP = ("attention.backend=varlen", "model.lora_attn_modules=[q_proj]", "model.apply_lora_to_mlp=False")
LAST_LINE = "        return self.output_proj(out.transpose(1, 2).flatten(2))\n"


@pytest.fixture
def with_fault(shallow_run, tmp_path):
    def run(line, *overrides):
        copy = tmp_path / "copy"
        shutil.copytree(PACKAGE, copy / "tt_ext")
        (copy / "configs").symlink_to(PACKAGE.parent / "configs")
        layer = copy / "tt_ext/models/torchtune/modules.py"
        source = layer.read_text()
        assert source.count(LAST_LINE) == 1
        layer.write_text(source.replace(LAST_LINE, f"        {line}\n{LAST_LINE}"))
        path = os.pathsep.join(map(str, (HERE / "site", copy, PACKAGE.parent)))
        # Graph breaks and recompiles are Dynamo's, so Inductor's time is saved.
        variables = {"PYTHONPATH": path, "TORCH_COMPILE_BACKEND": "eager"}
        return shallow_run("h100_8B_to_3B", *SMALL, *CHEAP, *overrides, variables=variables)

    return run


def test_a_tensor_left_on_the_cpu(with_fault):
    with pytest.raises(RunFailed, match="Expected all tensors to be on the same device"):
        with_fault("out = out * torch.ones(self.head_dim, dtype=out.dtype)", "compile=False")


@pytest.mark.soak
def test_an_item_in_a_layer(with_fault):
    result = with_fault("out = out * (1 + out.amax().item())")
    assert result.problems().keys() >= {"graph breaks", "host syncs"}


@pytest.mark.soak
def test_a_leak_of_activations(with_fault, shallow_run):
    result = with_fault("vars(self).setdefault('kept', []).append(out.detach())", "compile=False")
    assert result.problems().keys() == {"leak"}
    assert result.ranks[0].end["peak"] > shallow_run.planned_peak()
