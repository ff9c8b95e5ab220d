"""Compiled training. The runs are few and each covers much, because each takes a compile."""

import json

import pytest
from support.runs import weights_in

pytestmark = pytest.mark.slow

QWEN = ("student=Qwen/Qwen2.5-0.5B-Instruct", "teacher=Qwen/Qwen2.5-1.5B-Instruct")
VARLEN = "attention.backend=varlen"
# Each adapted projection adds seconds to a compile. `make test-null-gpu-full` adapts all that the configs name.
ONE_ADAPTER = ("model.lora_attn_modules=[q_proj]", "model.apply_lora_to_mlp=False")


def assert_healthy(result, graphs, peak_gib):
    """The peaks are those of torch 2.14. tests/planner holds the planner to the peaks of the full-size runs."""
    assert result.problems() == {}
    for rank in result.ranks:
        assert rank.end["compiles"] <= graphs
        assert rank.end["peak"] / 2**30 == pytest.approx(peak_gib, rel=0.1)


def test_flex_on_a_shard_with_a_quantized_teacher_sampling_and_saving(shallow_run):
    on_policy = "on_policy={fraction: 0.5, max_new_tokens: 40}"
    settings = ("attention.backend=flex", "teacher_model.quantize=nf4", on_policy, "save_every_n_steps=2")
    result = shallow_run(
        "h100_8B_to_3B", *ONE_ADAPTER, *settings, "frozen_weights=shard", ranks=4, only_rank_0=True
    )
    assert_healthy(result, graphs=8, peak_gib=5.03)
    rank, output = result.ranks[0], shallow_run.folder / "output"
    assert [count > 0 for count in rank.in_each_step("graph_replays")] == [False, True, False, True]
    assert sorted(path.name for path in output.glob("checkpoints/*")) == ["step_2", "step_4"]
    assert weights_in(output / "final")["model.layers.2.mlp.up_proj.weight"].shape == (8192, 3072)
    assert "(null GPU)" in json.loads((output / "run.json").read_text())["versions"]["gpu"]


@pytest.mark.soak
def test_all_weights_on_two_ranks_with_long_documents_and_then_samples(shallow_run):
    shorter = ("on_policy.start=0.5", "on_policy.max_new_tokens=40", "gradient_accumulation_steps=1")
    settings = (*QWEN, *shorter, VARLEN, "compile=False", "frozen_weights=auto")
    result = shallow_run("h100_qwen3_32B_to_4B_reasoning", *settings, ranks=2)
    replays = result.ranks[1].in_each_step("graph_replays")
    assert [count > 0 for count in replays] == [False, False, True, True]
    assert_healthy(result, graphs=0, peak_gib=4.35)
    assert "Each rank holds all frozen weights" in result.output  # The planner's choice.
    assert max(rank.end["peak"] for rank in result.ranks) <= shallow_run.planned_peak()


@pytest.mark.soak
def test_transformers_modules_with_varlen_fp8_and_activation_checkpointing(shallow_run):
    settings = (VARLEN, "fp8_matmul=both", "enable_activation_checkpointing=True")
    result = shallow_run("h100_gemma3_12B_to_1B", *ONE_ADAPTER, *settings)
    assert_healthy(result, graphs=8, peak_gib=6.01)
    assert json.loads((shallow_run.folder / "output/run.json").read_text())["fp8"]["used"]
