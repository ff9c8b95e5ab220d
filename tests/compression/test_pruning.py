"""`tt_ext/prune`, against transformers in float64."""

import json

import pytest
import torch
from support import masked
from support.families import write_tiny
from support.runs import chat, demo_chats, edit_weights, weights_in, write_lines
from transformers import AutoTokenizer

from tt_ext.api import UserError, prune

EVERYTHING = {"num_hidden_layers": 3, "hidden_size": 24, "intermediate_size": 32, "num_attention_heads": 2}
OTHER_FAMILIES = [
    "qwen3_moe",
    "qwen3_5",
    "gemma2",
    "gpt_oss",
    "granite",
    "smollm3",
    "gpt_neox",
    "bloom",
    "falcon",
]
OTHER_FAMILIES += ["mixtral", "mamba", "olmo2", "jamba", "nemotron_h", "deepseek_v3", "opt"]
soak = pytest.mark.soak


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def cut(tmp_path):
    data = write_lines(tmp_path / "chats.jsonl", demo_chats(12))

    def run(teacher, *overrides, into="pruned", **keys):
        keys = {"samples": 6, "max_length": 48, "output": str(tmp_path / into)} | keys
        return prune({"teacher": str(teacher), "data": str(data), "prune": keys}, overrides)

    return run


def assert_equals_masked(teacher, result):
    pruned = masked.load(result.model_dir)
    expected = masked.logits(masked.masked(teacher, masked.record(result.model_dir)["kept"]))
    torch.testing.assert_close(masked.logits(pruned), expected, atol=2e-5, rtol=1e-5)
    assert (expected - masked.logits(masked.load(teacher))).abs().max() > 1e-2
    assert result.params == sum(p.numel() for p in pruned.parameters())


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("phi3", {}),
        ("gemma3", {}),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 2, "layer_types": None},
        ),
        pytest.param("mistral", {}, marks=soak),
        pytest.param("qwen3", {"tie_word_embeddings": True}, marks=soak),
        pytest.param("gemma3_text", {"tie_word_embeddings": False}, marks=soak),
        pytest.param(
            "gemma3_text",
            {"num_hidden_layers": 62, "layer_types": None, "head_dim": 16, "query_pre_attn_scalar": 8},
            marks=soak,
        ),
    ],
)
def test_without_the_refit_it_is_the_original_masked(cut, tmp_path, family, fields):
    teacher = write_tiny(tmp_path / "teacher", family, **fields)
    result = cut(teacher, **EVERYTHING, refit=False)
    assert result.shape == EVERYTHING | {"num_key_value_heads": 2}
    assert_equals_masked(teacher, result)


@pytest.mark.parametrize(("family", "kv_heads"), [("phi3", 4), pytest.param("llama", 2, marks=soak)])
def test_whole_key_value_groups_can_go(cut, tmp_path, family, kv_heads):
    teacher = write_tiny(tmp_path / "teacher", family, num_key_value_heads=kv_heads)
    result = cut(teacher, num_attention_heads=1, refit=False)
    assert result.shape["num_key_value_heads"] == 1
    assert_equals_masked(teacher, result)


@pytest.mark.parametrize(
    "family",
    [
        "gpt2",
        "lfm2",
        *(pytest.param(name, marks=soak) for name in OTHER_FAMILIES),
    ],
)
def test_other_families_lose_layers(cut, tmp_path, family):
    teacher = write_tiny(tmp_path / "teacher", family)
    assert_equals_masked(teacher, cut(teacher, num_hidden_layers=3))


@pytest.mark.parametrize(
    "family", ["llama", "gemma3_text", pytest.param("phi3", marks=soak), pytest.param("qwen2", marks=soak)]
)
def test_the_refit_helps_on_other_documents(cut, tmp_path, family):
    teacher = write_tiny(tmp_path / "teacher", family)
    plain, refitted = (cut(teacher, into=str(x), **EVERYTHING, samples=12, refit=x) for x in (False, True))
    tokenizer = AutoTokenizer.from_pretrained(teacher)
    unseen = [
        tokenizer.apply_chat_template(row["messages"], return_tensors="pt").input_ids[:, :48]
        for row in demo_chats()[-6:]
    ]
    before, after = (
        masked.kl(masked.load(teacher), masked.load(x.model_dir), unseen) for x in (plain, refitted)
    )
    assert after < 0.9 * before


def test_it_finds_the_parts_that_do_nothing(cut, tmp_path):
    teacher = write_tiny(tmp_path / "teacher", "llama")

    def silence(weights):
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            weights[f"model.layers.1.{name}.weight"].zero_()
        for name, weight in weights.items():
            if "up_proj" in name:  # These have the largest weights, and no activation.
                weight[::3] = 0
                weights[name.replace("up", "gate")][::3] *= 50
            if "v_proj" in name:
                weights[name.replace("v_proj", "o_proj")].unflatten(1, (4, 8))[:, [0, 3]] = 0
            if name.endswith("norm.weight"):
                weight[:8] = 0

    edit_weights(teacher, silence)
    kept = masked.record(cut(teacher, **EVERYTHING).model_dir)["kept"]
    assert kept["layers"] == [0, 2, 3]
    assert kept["hidden_channels"] == list(range(8, 32))
    assert list(kept["attention_heads"].values()) == [[1, 2]] * 3
    assert list(kept["mlp_channels"].values()) == [[n for n in range(48) if n % 3]] * 3


def test_the_refit_makes_up_for_a_channel_that_another_repeats(cut, tmp_path):
    teacher = write_tiny(tmp_path / "teacher", "llama")

    def repeat(weights):
        for name, weight in weights.items():
            if "up_proj" in name or "gate_proj" in name:
                weight[40:] = weight[:8]

    edit_weights(teacher, repeat)
    record = masked.record(cut(teacher, intermediate_size=40, samples=12, max_length=512).model_dir)
    assert record["kl"] < 0.05 * record["kl_without_refit"]


def test_a_size_takes_the_shape_with_the_least_kl(cut, llama, capsys):
    result = cut(llama, params="85%", candidates=3)
    assert len({json.dumps(each["shape"]) for each in result.candidates}) == 3
    assert all(0.81 <= each["params"] / result.teacher_params <= 0.85 for each in result.candidates)
    assert result.shape == min(result.candidates, key=lambda each: each["kl"])["shape"]
    assert capsys.readouterr().out.count("| chosen |") == 1


def test_the_kl_is_that_of_the_written_model(cut, tmp_path):
    teacher = write_tiny(tmp_path / "teacher", "llama")
    edit_weights(teacher, lambda weights: weights.update({name: x.bfloat16() for name, x in weights.items()}))
    texts = ["The first of two documents, and the longer one by some words.", "Here is the other document."]
    data = write_lines(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    result = cut(teacher, f"data={data}", **EVERYTHING, max_length=8)
    assert {x.dtype for x in weights_in(result.model_dir).values()} == {torch.bfloat16}
    documents = [
        AutoTokenizer.from_pretrained(teacher)(text, return_tensors="pt").input_ids[:, :7] for text in texts
    ]
    kls = [masked.kl(masked.load(teacher), masked.load(result.model_dir), [each]) for each in documents]
    assert min(abs(kl / result.kl - 1) for kl in kls) < 1e-4


def test_it_reads_the_answer_after_a_long_prompt(cut, llama, tmp_path):
    rows = [chat("The same long question. " * 30, answer) for answer in ("Yes, it is.", "No, never.")]
    data = write_lines(tmp_path / "long.jsonl", rows)
    assert cut(llama, f"data={data}", num_hidden_layers=3, refit=False).kl > 0  # Their starts are equal.


def test_it_overwrites_nothing(cut, llama, tmp_path):
    first = cut(llama, num_hidden_layers=3, refit=False)
    (first.model_dir / "LICENSE").write_text("mine")
    before = {file.name: file.stat().st_mtime_ns for file in first.model_dir.iterdir()}
    assert cut(llama, num_hidden_layers=3, refit=False) == first
    with pytest.raises(UserError, match=r"another pruning. What differs: the size or the shape"):
        cut(llama, num_hidden_layers=2, refit=False)
    with pytest.raises(UserError, match="holds something other than a pruned model"):
        cut(llama, num_hidden_layers=2, output=str(llama))
    assert {file.name: file.stat().st_mtime_ns for file in first.model_dir.iterdir()} == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["chats.jsonl", "pruned"]


@pytest.mark.parametrize(
    ("family", "fields", "keys", "message"),
    [
        ("qwen3_moe", {}, {"intermediate_size": 8}, r"\(qwen3_moe\) can only lose whole layers"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, {"num_hidden_layers": 1}, None),
        pytest.param("gemma4", {}, {"num_hidden_layers": 3}, r"\(gemma4\) cannot be pruned", marks=soak),
    ],
)
def test_what_cannot_be_pruned_is_refused_by_name(cut, tmp_path, family, fields, keys, message):
    teacher = write_tiny(tmp_path / "teacher", family, **fields)
    if message is None:  # With a first layer that does nothing, another takes its number.
        edit_weights(teacher, lambda weights: [x.zero_() for name, x in weights.items() if ".h.0." in name])
    with pytest.raises(UserError, match=message or r"\(gpt2\) cannot be pruned: .* depend on their number"):
        cut(teacher, **keys)
    assert not (tmp_path / "pruned").exists()


def test_named_layers_go_and_with_few_tokens_only_the_layer_before_them_is_refitted(cut, llama):
    plain = cut(llama, into="plain", drop_layers=[1], refit=False)
    assert masked.record(plain.model_dir)["kept"]["layers"] == [0, 2, 3]
    assert_equals_masked(llama, plain)
    with pytest.raises(UserError, match=r"What differs: prune.drop_layers"):
        cut(llama, into="plain", drop_layers=[2], refit=False)

    def refitted_layers(**keys):
        before, after = weights_in(plain.model_dir), weights_in(cut(llama, drop_layers=[1], **keys).model_dir)
        return {int(name.split(".")[2]) for name in before if not torch.equal(before[name], after[name])}

    assert refitted_layers(into="few", samples=3, max_length=24) == {0}
    assert refitted_layers(into="many", samples=12, max_length=256) > {0}


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("llama", {"drop_layers": [4]}, "has the layers 0 to 3"),
        ("llama", {"drop_layers": [1, 1]}, "at most once"),
        ("llama", {"drop_layers": [0, 1, 2, 3]}, "keep at least one"),
        ("llama", {"drop_layers": [1], "num_hidden_layers": 2}, "Set only one"),
        ("gemma2", {"drop_layers": [1]}, "would lose the pattern"),
    ],
)
def test_layers_that_cannot_go_are_refused(cut, tmp_path, family, keys, message):
    with pytest.raises(UserError, match=message):
        cut(write_tiny(tmp_path / "teacher", family), **keys)


def test_a_size_counts_the_layers_that_are_named(cut, tmp_path):
    teacher = write_tiny(tmp_path / "teacher", "nemotron_h")
    size = cut(teacher, drop_layers=[0]).params
    assert cut(teacher, into="sized", drop_layers=[0], params=size).params == size
    with pytest.raises(UserError, match="can be pruned to between"):
        cut(teacher, into="smaller", drop_layers=[0], params=size - 1)
