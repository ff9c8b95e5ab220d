"""What a step of the headline config costs, counted on fake ranks with one layer in each model."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn

from benchmarks import headline
from benchmarks.step_counts import count_graphs, count_step
from tt_ext.attention.varlen import VarlenAttention
from tt_ext.config.loading import load_config

IN_ATTENTION = "of them in attention's forward"
# Rank 256 on the attention's four projections and the MLP's three, in one layer of the 3B student.
ADAPTER_WEIGHTS = 256 * (2 * (3072 + 3072) + 2 * (3072 + 1024) + 3 * (3072 + 8192))


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    models = headline.model_overrides(tmp_path_factory.mktemp("headline"), num_hidden_layers=1)

    def of(microbatches, *overrides):
        shorter = ("tokenizer.max_seq_len=1024", f"gradient_accumulation_steps={microbatches}")
        return load_config(headline.CONFIG, [*models, *shorter, *overrides])

    return of


@pytest.mark.slow
def test_a_layer_is_one_graph_under_fsdp(config):
    assert count_graphs(config(1, "frozen_weights=replicate"), 8) == 1


def test_one_rank_syncs_once_and_attention_copies_nothing(config):
    counts = count_step(config(2), 1)
    assert counts["host syncs"] == 1
    # In torch 2.11 varlen_attn takes no grouped heads, so the key heads must be repeated.
    assert (counts[IN_ATTENTION] == 0) == ("enable_gqa" in inspect.signature(varlen_attn).parameters)
    assert not any(name.startswith(("all-", "reduce-")) for name in counts)


def test_the_counts_would_show_a_sync_or_a_padded_copy(config, monkeypatch):
    def wasteful(self, q, *_args, **_kwargs):
        torch.zeros(()).add(q.sum()).item()
        return F.pad(q, (0, 0, 0, 1))[:, :, :-1]

    monkeypatch.setattr(VarlenAttention, "attend", wasteful)
    counts = count_step(config(1), 1)
    assert (counts["host syncs"], counts[IN_ATTENTION]) == (3, 2 * 1025 * (4096 + 3072))


@pytest.mark.parametrize("microbatches", [1, 3])
def test_replicating_gathers_only_the_adapters_and_only_once(config, microbatches):
    counts = count_step(config(microbatches, "frozen_weights=replicate"), 8)
    assert (counts["all-gather calls"], counts["all-gather bytes"]) == (1, 2 * ADAPTER_WEIGHTS)
    assert (counts["reduce-scatter calls"], counts["reduce-scatter bytes"]) == (1, 4 * ADAPTER_WEIGHTS)
    assert (counts["host syncs"], counts["all-reduce calls"], counts["gloo all-reduce calls"]) == (1, 1, 1)


def test_sharding_gathers_the_frozen_weights_for_each_microbatch(config):
    one, two = (count_step(config(count, "frozen_weights=shard"), 8)["all-gather bytes"] for count in (1, 2))
    assert two > 1.5 * one > 100 * ADAPTER_WEIGHTS


def test_full_gradients_cross_the_nodes_once_and_full_weights_are_gathered_once(config):
    settings = ("frozen_weights=replicate", "fsdp_shard_size=4", "model.lora_rank=null")
    one, two = (count_step(config(count, *settings), 8) for count in (1, 2))
    assert (
        two["all-reduce bytes"] == one["all-reduce bytes"] == pytest.approx(one["reduce-scatter bytes"] / 4)
    )
    assert two["all-gather bytes"] == one["all-gather bytes"]
