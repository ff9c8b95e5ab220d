"""Several PEFT adapters on one base model, against PEFT and against each adapter loaded alone."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import oracle, peft_oracle
from support.families import write_tiny
from support.models import BACKBONES, CPU, TOKENS, build, logits_of, one_rank_sharding, states_of
from support.peft_oracle import write_adapter

from tt_ext.generation.interface import Request, SamplingParams, complete_all
from tt_ext.generation.local import local_generator
from tt_ext.models.adapters import open_weights
from tt_ext.models.interface import LoadOptions
from tt_ext.runtime.execution_mode import ExecutionMode

ADAPTERS = {
    "maths": {"r": 2, "rank_pattern": {"layers.1.self_attn.q_proj": 3}, "use_rslora": True},
    "code.v2": {"r": 8, "target_modules": ["q_proj", "k_proj"], "use_dora": True},
    "head": {"target_modules": ["v_proj", "lm_head"], "use_dora": True},
}


@pytest.fixture(scope="module")
def adapters(toys, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {name: write_adapter(root / name, toys.student, **each) for name, each in ADAPTERS.items()}


def teacher(source, backbone, adapters=None, sharding=None, **settings):
    model = build(source, backbone, role="teacher", **settings)
    for name, folder in (adapters or {}).items():
        assert model.add_adapter(name, open_weights(str(folder)))
    model.load(LoadOptions(CPU, sharding=sharding))
    return model


@torch.no_grad()
def logits_by_adapter(model, names):
    """As in a step: all forward passes come first, and the loss calls the heads after them."""
    states = {}
    for name in names:
        with model.using_adapter(name):
            states[name] = states_of(model)
    return {name: each.logits() for name, each in states.items()}


@torch.no_grad()
def peft_logits(base, adapter):
    model = oracle.load(base) if adapter is None else peft_oracle.load(base, adapter)
    return model(torch.tensor([TOKENS])).logits[0, :-1].float()


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("layout", ["plain", "sharded and compiled"])
def test_each_adapter_gives_the_logits_of_peft(toys, adapters, backbone, layout, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_BACKEND", "eager")
    names = [*adapters, None]
    with nullcontext() if layout == "plain" else one_rank_sharding() as sharding:
        model = teacher(toys.student, backbone, adapters, sharding, compile=layout != "plain")
        found = logits_by_adapter(model, names)
    expected = {name: peft_logits(toys.student, adapters.get(name)) for name in names}
    torch.testing.assert_close(list(found.values()), list(expected.values()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gpt2", {"use_dora": True, "fan_in_fan_out": True}), ("gemma3", {}), ("granite", ADAPTERS["head"])],
)
def test_other_families(tmp_path, family, settings):
    base = write_tiny(tmp_path / "base", family)
    adapter = write_adapter(tmp_path / "adapter", base, **settings)
    found = logits_by_adapter(teacher(base, "transformers", {"a": adapter}), ["a", None])
    expected = [peft_logits(base, each) for each in (adapter, None)]
    torch.testing.assert_close(list(found.values()), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_on_a_quantized_base_each_equals_itself_loaded_alone(toys, adapters, backbone):
    sources = {name: adapters.get(name, toys.student) for name in ("maths", "code.v2", None)}
    settings = {"quantize": "nf4", "dtype": torch.bfloat16}
    found = logits_by_adapter(teacher(toys.student, backbone, adapters, **settings), sources)
    for name, source in sources.items():
        with torch.no_grad():
            assert torch.equal(found[name], logits_of(teacher(source, backbone, **settings)))


@pytest.mark.parametrize("backbone", BACKBONES)
def test_sampling_follows_the_active_adapter(toys, adapters, backbone):
    model = teacher(toys.student, backbone, adapters)
    for name, folder in adapters.items():
        with model.using_adapter(name):
            generator = local_generator(model, CPU, ExecutionMode(), 1)
            (found,) = complete_all(generator, [Request(np.array(TOKENS), 4)], SamplingParams(temperature=0))
        with torch.no_grad():
            logits = peft_oracle.load(toys.student, folder)(torch.tensor([[*TOKENS, *found.tokens]])).logits
        assert list(found.tokens) == logits[0, len(TOKENS) - 1 : -1].argmax(-1).tolist()


@pytest.mark.parametrize("backbone", BACKBONES)
def test_an_adapter_that_needs_weights_of_its_own_is_not_taken(toys, tmp_path, backbone):
    def with_head(name, change):
        file = write_adapter(tmp_path / name, toys.student, **ADAPTERS["head"]) / "adapter_model.safetensors"
        save_file({k: change(x) if "base_layer" in k else x for k, x in load_file(file).items()}, file)
        return file.parent

    folders = [
        write_adapter(tmp_path / "saved", toys.student, modules_to_save=["norm"]),
        write_adapter(tmp_path / "rows", toys.student, trainable_token_indices=[1, 2]),
        write_adapter(tmp_path / "other_base", toys.teacher),
        with_head("resized", lambda weight: torch.cat([weight, weight[:2]])),
        with_head("changed", lambda weight: weight + 1),
    ]
    model = build(toys.student, backbone, role="teacher")
    names = list(model.module.state_dict())
    assert not any(model.add_adapter("a", open_weights(str(folder))) for folder in folders)
    model.load(LoadOptions(CPU))
    assert list(model.module.state_dict()) == names
