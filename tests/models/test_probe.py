"""The probe of transformers' models, under the rounding of a GPU, which is emulated here."""

import pytest
import torch
from support.building import built
from support.families import write_tiny
from support.runs import Toys
from torch.utils._python_dispatch import TorchDispatchMode

from tt_ext.attention import packed
from tt_ext.errors import UserError
from tt_ext.models.hf.root import TransformersRoot
from tt_ext.teacher.live import LiveTeacher

_MATMULS = (torch.ops.aten.mm, torch.ops.aten.bmm, torch.ops.aten.addmm)


class Tf32(TorchDispatchMode):
    """Keeps ten bits of each fp32 operand's mantissa, if torch's setting asks for that or if it is forced."""

    def __init__(self, is_forced):
        super().__init__()
        self.is_forced = is_forced

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        is_on = self.is_forced or torch.backends.cuda.matmul.fp32_precision == "tf32"
        if is_on and func.overloadpacket in _MATMULS and args[-1].dtype == torch.float32:
            rounded = (((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF) for x in args[-2:])
            args = (*args[:-2], *(x.view(torch.float32) for x in rounded))
        return func(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("gemma"), "gemma3_text")


@pytest.fixture
def torch_settings():
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


def break_packing(monkeypatch, fault):
    own = packed.causal_attention
    monkeypatch.setattr(packed, "causal_attention", lambda *arguments: own(*fault(*arguments)))


def teacher_of(toys, folder, tmp_path, *overrides):
    return built(Toys(toys.student, folder), tmp_path, *overrides).models["teacher"]


@pytest.mark.parametrize(
    "turn_on",
    [
        # TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1, which NVIDIA's containers set, makes torch start with this value.
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
    ids=["older setting", "newer setting"],
)
def test_tf32_is_off_during_the_probe_and_only_then(
    toys, gemma, tmp_path, monkeypatch, torch_settings, turn_on
):
    turn_on()
    with Tf32(is_forced=False):
        assert teacher_of(toys, gemma, tmp_path).spec.can_pack
        # TF32's own noise would hide a fault this small.
        break_packing(monkeypatch, lambda q, *others: (q * 1.001, *others))
        assert not teacher_of(toys, gemma, tmp_path).spec.can_pack
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert torch.backends.cudnn.enabled


def test_tf32_that_cannot_be_turned_off_is_told_from_a_fault(toys, gemma, tmp_path, monkeypatch):
    with Tf32(is_forced=True):
        assert teacher_of(toys, gemma, tmp_path).spec.can_pack
        break_packing(monkeypatch, lambda q, *others: (q * 1.1, *others))
        assert not teacher_of(toys, gemma, tmp_path).spec.can_pack


@pytest.fixture
def with_fp8_inputs(monkeypatch):
    """As in a pre-quantized teacher on a GPU: no fp32, and each layer rounds its inputs to e4m3."""
    own_probe = TransformersRoot.probe

    def round_input(_layer, inputs):
        scale = inputs[0].float().abs().amax(-1, keepdim=True) / 448
        return ((inputs[0] / scale).to(torch.float8_e4m3fn).float() * scale).to(inputs[0].dtype)

    def probe(root, world):
        root.can_upcast = False
        for layer in torch.nn.ModuleList(root.backbone.blocks()).modules():
            if isinstance(layer, torch.nn.Linear):
                layer.register_forward_pre_hook(round_input)
        own_probe(root, world)

    monkeypatch.setattr(TransformersRoot, "probe", probe)


@pytest.mark.parametrize(
    "fault",
    [
        None,
        lambda q, k, v, dropout, _window, scores: (q, k, v, dropout, 3, scores),
        lambda q, k, *others: (q, k.roll(1, 2), *others),
    ],
    ids=["healthy", "another window", "keys at other positions"],
)
def test_a_quantized_teacher_packs_unless_packing_is_wrong(
    toys, gemma, tmp_path, monkeypatch, with_fp8_inputs, fault
):
    if fault:
        break_packing(monkeypatch, fault)
    assert teacher_of(toys, gemma, tmp_path, "dtype=bf16").spec.can_pack == (fault is None)


def test_a_quantized_encoder_is_still_refused(toys, tmp_path, with_fp8_inputs):
    encoder = write_tiny(tmp_path / "encoder", "gemma3_text", use_bidirectional_attention=True)
    with pytest.raises(UserError, match="not causal"):
        teacher_of(toys, encoder, tmp_path, "dtype=bf16")


def test_the_watchdog_allows_the_teacher_any_time_after_the_students_probe(run, toys, gemma, monkeypatch):
    own_load, counts = LiveTeacher.load, []

    def load(teacher, options):
        counts.extend(options.world.watchdog.status(0)[0] for _ in range(2))
        own_load(teacher, options)

    monkeypatch.setattr(LiveTeacher, "load", load)
    run(f"student={gemma}", "max_steps=1")
    assert counts[1] > counts[0]  # The watchdog ends a job in which this count stands still.
