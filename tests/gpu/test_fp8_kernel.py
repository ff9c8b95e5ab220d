import pytest
import torch

from tt_ext.config.loading import load_config
from tt_ext.data.batch import Batch
from tt_ext.models import fp8
from tt_ext.models.interface import forward
from tt_ext.runtime.execution_mode import safe_mode
from tt_ext.runtime.world import World
from tt_ext.training.fp8 import kernel_failure, start_fp8
from tt_ext.training.setup import build_run

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9),
    reason="fp8 needs capability 8.9",
)


@pytest.mark.parametrize("tokens", [1, 77, 4096])
def test_the_product_matches_float64(device, tokens):
    assert kernel_failure(device) is None
    width = 4096 if device.type == "cuda" else 64
    x, weight = (
        torch.randn(n, width, device=device) * torch.rand(n, 1, device=device) for n in (tokens, 144)
    )
    operands = *fp8.quantize_rows(x), *fp8.quantize_rows(weight)
    found = (fp8.scaled_matmul if device.type == "cuda" else fp8.emulated_matmul)(*operands)
    rounded = (operands[0].double() * operands[1]) @ (operands[2].double() * operands[3]).T
    assert (found - rounded).norm() < 0.01 * rounded.norm()
    assert (found - x.double() @ weight.double().T).norm() < 0.06 * rounded.norm()


@pytest.mark.parametrize("quantize", ["null", "int8"])
def test_compiled_fp8_gives_gradients_close_to_bf16(device, toys, tmp_path, record_property, quantize):
    if device.type == "cpu" and quantize == "null":
        pytest.skip("one case rehearses this test, and each takes a long trace")
    settings = ("fp8_matmul=both", "dtype=bf16", "compile=True", "attention.backend=sdpa")
    settings += (f"model.quantize={quantize}", f"device={device.type}")
    config = load_config("cpu_360M_to_135M", toys.settings(tmp_path / "run", *settings))
    run = start_fp8(build_run(config, World(device)))
    record_property("fp8", run.fp8_report)
    assert run.mode.fp8_matmul
    assert 0 < run.fp8_report["teacher"]["kl"] < 0.1
    batch, gradients = Batch.of(run.data.train[0], device), []
    for mode in (run.mode, safe_mode(run.mode)):
        loss = torch.nn.functional.cross_entropy(forward(run.student, batch, mode).logits(), batch.targets)
        parts = torch.autograd.grad(loss, list(run.student.trainable().values()))
        gradients.append(torch.cat([part.flatten() for part in parts]))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.97
