"""The loss kernel, launched as the recipe does but only compiled, for each GPU. tests/gpu runs it."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from tt_ext.attention.tiles import MAX_SHARED_MEMORY
from tt_ext.losses import on_triton
from tt_ext.losses.reference import Divergence
from tt_ext.losses.triton_kernel import DIVERGENCES, WARPS, distill_loss_kernel

pytestmark = pytest.mark.slow


def case(capability, name):
    """CI compiles every divergence for an H100, and the one with the most terms for every GPU."""
    marks = () if capability == (9, 0) or name == "jsd" else pytest.mark.soak
    return pytest.param(capability, name, marks=marks, id=f"{capability}-{name}")


@pytest.mark.parametrize(("capability", "name"), [case(c, n) for c in MAX_SHARED_MEMORY for n in DIVERGENCES])
def test_it_fits_shared_memory_and_spills_no_register(capability, name, tmp_path, monkeypatch):
    target = GPUTarget("cuda", 10 * capability[0] + capability[1], 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: target.arch,
        get_current_stream=lambda _: 0,
    )
    kernels, run = [], distill_loss_kernel.run
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(
        distill_loss_kernel, "run", lambda *a, **k: kernels.append(run(*a, **k | {"warmup": True}))
    )
    dtype = torch.float16 if capability < (8, 0) else torch.bfloat16
    logits = [torch.empty(2, width, dtype=dtype) for width in (151_936, 152_064)]
    for settings in (Divergence(name, 2.0, shared_vocab_size=151_665), Divergence(name)):
        on_triton.loss_and_gradient(*logits, torch.zeros(2).long(), settings, (0.5, 0.5))

    assert len(kernels) == 2
    for kernel in kernels:
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", tmp_path / "kernel.cubin"]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
        assert kernel.metadata.target == target
        assert kernel.metadata.shared <= MAX_SHARED_MEMORY[capability]
        assert (usage["STACK"], usage["LOCAL"]) == ("0", "0")
        assert int(usage["REG"]) * 32 * WARPS <= 2**16
