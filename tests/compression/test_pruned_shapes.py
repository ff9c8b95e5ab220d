"""Which shapes pruning tries, for real models' configs. No weight is needed."""

import json
import re

import pytest
import torch
import transformers

from tt_ext.compression.gguf.architecture import Architecture
from tt_ext.compression.pruning.candidates import target_params
from tt_ext.compression.pruning.ranking import choose_layers
from tt_ext.errors import UserError
from tt_ext.training.prune import load_prune_config, plan_pruning

KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
MODELS = {
    "llama_8B": ("llama", (32, 4096, 14336, 32, 8), {"vocab_size": 128256}),
    "smollm2_360M": ("llama", (32, 960, 2560, 15, 5), {"vocab_size": 49152, "tie_word_embeddings": True}),
    "qwen2_7B": ("qwen2", (28, 3584, 18944, 28, 4), {"vocab_size": 152064}),
    "gemma3_27B": ("gemma3_text", (62, 5376, 21504, 32, 16), {"head_dim": 128, "query_pre_attn_scalar": 168}),
}


@pytest.fixture
def plan(tmp_path):
    def make(name, *overrides, **keys):
        model_type, sizes, fields = MODELS[name]
        config = {"model_type": model_type, **dict(zip(KEYS, sizes, strict=True)), **fields}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return plan_pruning(
            load_prune_config({"teacher": str(tmp_path), "data": "-", "prune": keys}, overrides)
        )

    return make


def config_of(plan, candidate, folder):
    plan.write_stand_in(folder, candidate)
    return transformers.AutoConfig.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "target", "multiple"),
    [
        ("llama_8B", 4e9, 256),
        pytest.param("smollm2_360M", 3e8, 64, marks=pytest.mark.soak),
        pytest.param("qwen2_7B", 5e9, 128, marks=pytest.mark.soak),
        pytest.param("gemma3_27B", 18e9, 256, marks=pytest.mark.soak),
    ],
)
def test_each_shape_has_the_size_and_suits_llama_cpp(plan, tmp_path, name, target, multiple):
    found = plan(name, "qat.scheme=q4_0", params=target)
    assert len({each.shape for each in found.shapes}) == 6
    for number, candidate in enumerate(found.shapes):
        config = config_of(found, candidate, tmp_path / str(number))
        with torch.device("meta"):
            params = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
        assert 0.96 * target <= candidate.params == params <= target
        assert config.hidden_size % multiple == config.intermediate_size % multiple == 0
        Architecture(config, name)  # It refuses what llama.cpp would compute otherwise.


def test_both_ends_of_the_range_in_a_refusal_can_be_reached(plan):
    for size in ("10M", "1B"):
        with pytest.raises(UserError, match=r"has 362M parameters, and can be pruned to between") as refusal:
            plan("smollm2_360M", params=size)
    for size in re.search(r"between (\w+(?:\.\w+)?) and (\w+)", str(refusal.value)).groups():
        assert plan("smollm2_360M", params=size).shapes[0].params == pytest.approx(
            target_params(size, 0), rel=0.04
        )


@pytest.mark.parametrize(
    "size", ["3B", "3b", "3 B", "3000M", "3e9", 3e9, 3_000_000_000, "3,000,000,000", 0.375, "37.5%"]
)
def test_a_size_as_people_write_it(size):
    assert target_params(size, 8 * 10**9) == 3 * 10**9


@pytest.mark.parametrize("size", [3, "3GB", "1,5B", "1,500B", "-3B", "half", "", "nan"])
def test_an_unclear_size_is_refused(size):
    with pytest.raises(UserError, match="Give a size such as 3B"):
        target_params(size, 8 * 10**9)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("smollm2_360M", [], "Say how small"),
        ("smollm2_360M", ["prune.num_hidden_layers=32"], "nothing to prune"),
        ("smollm2_360M", ["prune.hidden_size=1024"], "has only 960"),
        ("smollm2_360M", ["prune.num_attention_heads=7"], "Choose from: 1, 2, 3, 4, 5, 6, 8, 9, 10, 12, 15"),
        ("smollm2_360M", ["prune.hidden_size=896"], "not a multiple of the number of attention heads"),
        ("smollm2_360M", ["prune.intermediate_size=2000", "qat.scheme=q4_0"], "needs a multiple of 32"),
        ("qwen2_7B", ["prune.num_attention_heads=24", "qat.scheme=q4_0"], "hidden_size is 128 times"),
    ],
)
def test_a_shape_that_cannot_be_is_refused(plan, name, overrides, message):
    with pytest.raises(UserError, match=message):
        plan(name, *overrides)


def test_an_override_of_the_shape_replaces_the_configs_size(plan):
    (only,) = plan("smollm2_360M", "prune.intermediate_size=2048", params="200M").shapes
    assert tuple(only.shape) == (32, 960, 2048, 15, 5)
    both = plan("smollm2_360M", "prune.intermediate_size=2048", "prune.params=250M").shapes
    assert all(each.shape.intermediate_size == 2048 and each.params <= 250e6 for each in both)


def test_gemmas_pattern_of_layers_is_kept(plan):
    original = plan("gemma3_27B", num_hidden_layers=56).original
    scores = [1.0] * 62
    scores[20:26] = [0.1] * 6
    scores[40] = 0.0  # Alone, it cannot go.
    assert choose_layers(original, scores, 56) == [n for n in range(62) if not 20 <= n < 26]
