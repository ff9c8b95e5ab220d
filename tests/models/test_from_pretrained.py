import shutil

import pytest
import torch
from support import oracle
from support.runs import Touches, edit_json, edit_weights, weights_in

from tt_ext import models
from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy
from tt_ext.models.weights import HFWeights
from tt_ext.runtime import onednn

LLAMA3 = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
CHECKPOINTS = {
    "Llama 3.2": ("llama", {"tie_word_embeddings": True, "rope_scaling": LLAMA3 | {"factor": 32.0}}),
    "Llama 3.1": ("llama", {"rope_scaling": LLAMA3 | {"factor": 8.0}, "rope_theta": 5e5}),
    "Llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-2}),
    "Llama, linear": (
        "llama",
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "num_key_value_heads": 2},
    ),
    "Mistral": ("mistral", {"sliding_window": 20, "head_dim": 24}),
    "Qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "Qwen2.5, YaRN": ("qwen2", {"rope_scaling": YARN}),
    "Qwen2, window": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "Qwen3": ("qwen3", {"head_dim": 40}),
}
TOKENS = torch.randint(400, (2, 150), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def copy(toys, tmp_path):
    return shutil.copytree(toys.student, tmp_path / "copy")


def assert_same_logits(folder, **options):
    expected = oracle.load(folder, torch.float32)(TOKENS).logits
    torch.testing.assert_close(
        models.from_pretrained(str(folder), **options)(TOKENS), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_are_those_of_transformers(tmp_path, name):
    family, fields = CHECKPOINTS[name]
    assert_same_logits(write_toy(tmp_path, family, **fields))
    assert_same_logits(tmp_path, lora_rank=2)


def test_a_config_in_the_older_spelling(copy):
    def respell(fields):
        del fields["rope_parameters"], fields["head_dim"]
        fields |= {"rope_theta": 300.0, "rope_scaling": {"type": "linear", "factor": 3.0}}

    edit_json(copy / "config.json", respell)
    assert_same_logits(copy)


@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "gemma2"},
        {"architectures": ["LlamaForSequenceClassification"]},
        {"hidden_act": "gelu"},
        {"quantization_config": {"quant_method": "awq"}},
        {"partial_rotary_factor": 0.5},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_is_not_implemented_is_refused_by_name(copy, fields):
    edit_json(copy / "config.json", lambda record: record.update(fields))
    with pytest.raises(UserError, match=next(iter(fields))):
        models.from_pretrained(str(copy))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w["model.norm.weight"].fill_(torch.nan), "model.norm.weight holds NaN"),
        (lambda w: w.update({"module.model.norm.weight": torch.ones(32)}), "name the same tensor"),
        (lambda w: w.pop("model.norm.weight"), "no tensor model.norm.weight"),
        (lambda w: w.update({"model.norm.weight": torch.ones(3)}), r"model.norm.weight has shape \(3,\)"),
        (lambda w: w.update({"score.weight": torch.ones(3)}), "score.weight that the model has no place for"),
    ],
)
def test_a_wrong_tensor_is_named(copy, change, message):
    edit_weights(copy, change)
    with pytest.raises(UserError, match=message):
        models.from_pretrained(str(copy))


@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_bad_shard_is_named(toys, tmp_path, damage):
    oracle.load(toys.student, torch.float32).save_pretrained(tmp_path, max_shard_size="30KB")
    assert_same_logits(tmp_path)
    shard = next(tmp_path.glob("model-00002*"))
    shard.unlink() if damage == "missing" else shard.write_bytes(shard.read_bytes()[:-5])
    with pytest.raises(UserError, match=f"{shard.name} is {damage}"):
        models.from_pretrained(str(tmp_path))


def test_a_pickle_loads_only_if_it_holds_tensors_alone(copy, toys):
    (copy / "model.safetensors").unlink()
    torch.save({"model.norm.weight": Touches(copy / "touched")}, copy / "pytorch_model.bin")
    with pytest.raises(UserError, match="unsafe to load"):
        models.from_pretrained(str(copy))
    assert not (copy / "touched").exists()
    torch.save(weights_in(toys.student), copy / "pytorch_model.bin")
    assert_same_logits(copy)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: f"_fsdp_wrapped_module.{name}".replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
    ],
)
def test_names_from_a_wrapped_model_load(copy, toys, wrap):
    edit_weights(copy, lambda w: w.update({wrap(name): w.pop(name) for name in list(w)}))
    expected = oracle.load(toys.student, torch.float32)(TOKENS).logits
    torch.testing.assert_close(models.from_pretrained(str(copy))(TOKENS), expected, atol=1e-4, rtol=0)
    assert HFWeights(str(copy)).fingerprint == HFWeights(str(toys.student)).fingerprint


def test_a_state_dict_loads_and_one_of_unknown_order_is_pointed_out(toys, tmp_path, capsys):
    model = models.from_pretrained(str(toys.student))
    model.load_state_dict({name: 1.01 * x for name, x in model.state_dict().items()})
    assert not capsys.readouterr().out
    other = write_toy(tmp_path, seed=5, tie_word_embeddings=True)
    model.load_state_dict(models.from_pretrained(str(other)).state_dict())
    assert "cannot check the order" in capsys.readouterr().out


def test_no_code_runs_from_a_model_folder(run, copy):
    (copy / "own.py").write_text(f"open({str(copy / 'touched')!r}, 'w')")
    classes = {"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B", "AutoTokenizer": [None, "own.C"]}
    for name in ("config.json", "tokenizer_config.json"):
        edit_json(copy / name, lambda record: record.update(auto_map=classes))
    assert len(run(f"student={copy}").steps) == 2
    assert not (copy / "touched").exists()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
@pytest.mark.parametrize(("width", "outputs"), [(130, 70), (30, 300)])
def test_onednn_products_match_float64(width, outputs):
    inputs = [
        torch.randn(shape, requires_grad=True) for shape in ((1, 301, width), (outputs, width), (outputs,))
    ]
    exact, upstream = [x.detach().double().requires_grad_() for x in inputs], torch.randn(1, 301, outputs)
    with onednn.OneDnnLinears():
        found = torch.nn.functional.linear(*inputs)
    expected = torch.nn.functional.linear(*exact)
    assert (found.grad_fn.name(), expected.dtype) == ("_LinearBackward", torch.float64)
    torch.testing.assert_close(
        (found, *torch.autograd.grad(found, inputs, upstream)),
        (expected, *torch.autograd.grad(expected, exact, upstream.double())),
        check_dtype=False,
        rtol=0,
        atol=2e-4,
    )
