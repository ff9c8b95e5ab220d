"""Each test states what torchtune 0.6.1 should do, and is expected to fail on the installed package."""

import inspect
import runpy
import sys
from importlib import metadata
from unittest import mock

import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file
from support import oracle
from support.stock import checkpointer_block, model_block
from torchtune import config, modules, training
from torchtune.datasets import PackedDataset
from torchtune.models.gemma2 import gemma2
from torchtune.modules import attention_utils, loss

from tt_ext.guard.toys import write_toy
from tt_ext.stock.patch.fixes import FIXES, NEW_FILES
from tt_ext.stock.patch.new_files import tiny_kd

fault = pytest.mark.xfail(strict=True, raises=(AssertionError, pytest.fail.Exception))


def reproductions():
    with mock.patch.dict(sys.modules, {"tests.recipes.tiny_kd": tiny_kd}):
        for name, fix in FIXES.items():
            for test in runpy.run_path(str(NEW_FILES / fix.test.rpartition("/")[2])).values():
                if getattr(test, "__name__", "").startswith("test_"):
                    yield pytest.param(test, id=f"{name}: {test.__name__}")


@fault
@pytest.mark.parametrize("test", list(reproductions()))
def test_what_our_patches_fix(test, tmp_path):
    test(*[tmp_path][: len(inspect.signature(test).parameters)])


@fault
def test_it_declares_torchao():
    assert any(requirement.startswith("torchao") for requirement in metadata.requires("torchtune"))


@fault
def test_the_distributed_recipe_logs_the_whole_step(tmp_path):
    first, last = tiny_kd.ROW, {"tokens": [5] * 16, "labels": [5] * 16}
    recipe, lines = distributed_loop(tmp_path, [first, last], gradient_accumulation_steps=2)
    alone = distributed_loop(tmp_path, [last])[1]
    assert lines[0]["class_loss"] != pytest.approx(alone[0]["class_loss"])
    assert recipe.global_step == 1


@fault
def test_the_distributed_recipe_clips(tmp_path):
    moved = [
        tiny_kd.trained_weights(distributed_loop(tmp_path, [tiny_kd.ROW], clip_grad_norm=n)[0])
        for n in (1e-9, None)
    ]
    assert not torch.equal(*moved)


def distributed_loop(folder, rows, **settings):
    """Its `train`, as the only rank, on the parts that the single-device recipe has set up."""
    recipe, lines = tiny_kd.set_up(folder, rows, **settings), []
    vars(recipe).update(
        rank=0, world_size=1, _is_rank_zero=True, _sampler=mock.Mock(), save_checkpoint=mock.Mock()
    )
    recipe._metric_logger.log_dict = lambda line, step: lines.append(line)
    with mock.patch("torch.distributed.all_reduce"), mock.patch.object(training, "cleanup_before_training"):
        tiny_kd.recipe_globals("distributed")["KDRecipeDistributed"].train(recipe)
    return recipe, lines


@fault
def test_forward_kl_is_zero_for_identical_models():
    logits = torch.randn(4, 9)
    assert loss.ForwardKLLoss()(logits, logits, torch.zeros(4).long()).item() == pytest.approx(0, abs=1e-6)


@fault
def test_a_teachers_nan_at_an_ignored_position_stays_out():
    teacher = torch.randn(2, 9).index_fill(0, torch.tensor(0), torch.nan)
    assert loss.ForwardKLLoss()(torch.randn(2, 9), teacher, torch.tensor([-100, 1])).isfinite()


@fault
def test_no_target_crosses_a_document_boundary():
    (pack,) = PackedDataset([{"tokens": [1, 2, 3], "labels": [1, 2, 3]}] * 2, max_seq_len=6).packs
    assert pack["labels"][3] == -100  # The recipes shift it to the first document's last token.


@fault
def test_packing_leaves_the_rows_where_they_are():
    rows = mock.MagicMock()
    rows.__iter__.return_value = [{"tokens": [1], "labels": [1]}] * 9
    assert len(PackedDataset(rows, max_seq_len=2).packs) < 5


@fault
def test_the_path_without_flex_builds_no_mask_of_length_squared():
    assert attention_utils.create_block_causal_mask([torch.tensor([500, 500])]).numel() < 1000**2


@fault
def test_a_qwen2_adapter_is_exported_with_its_rows_in_order(tmp_path):
    folder = write_toy(tmp_path / "qwen2", "qwen2")
    checkpointer = training.FullModelHFCheckpointer(folder, ["model.safetensors"], "QWEN2", tmp_path / "out")
    rows = torch.arange(32.0)[:, None]
    state = checkpointer.load_checkpoint() | {"adapter": {"layers.0.attn.q_proj.lora_b.weight": rows}}
    checkpointer.save_checkpoint(state, epoch=0, adapter_only=True)
    (exported,) = load_file(tmp_path / "out/epoch_0/adapter_model.safetensors").values()
    assert torch.equal(exported, rows)


@fault
def test_queries_are_normed_before_they_are_rotated():
    order = []
    parts = {
        name: torch.nn.Identity()
        for name in ("q_norm", "k_norm", "q_proj", "k_proj", "v_proj", "output_proj")
    }
    parts["pos_embeddings"] = modules.RotaryPositionalEmbeddings(4)
    for name in ("q_norm", "pos_embeddings"):
        parts[name].register_forward_hook(lambda *_, name=name: order.append(name))
    x = torch.randn(1, 3, 4)
    modules.MultiHeadAttention(embed_dim=4, num_heads=1, num_kv_heads=1, head_dim=4, **parts)(x, x)
    assert order[0] == "q_norm"


@fault
def test_gemma2_caps_its_logits():
    model = gemma2(9, 1, 1, 8, 1, 8, 8, 8, final_capping_value=2.0)
    torch.nn.init.normal_(model.tok_embeddings.weight, std=10)
    assert model(torch.arange(4)[None]).abs().max() <= 2


@fault
def test_llama3_2_scales_rope_only_if_asked(toys, tmp_path):
    block = OmegaConf.create(model_block(toys.student, lora=False))
    del block["scale_factor"]
    model = config.instantiate(block)
    checkpointer = config.instantiate(
        OmegaConf.create(checkpointer_block(toys.student) | {"output_dir": str(tmp_path)})
    )
    model.load_state_dict(checkpointer.load_checkpoint()["model"])
    tokens = torch.arange(400)[None]
    torch.testing.assert_close(
        model(tokens), oracle.load(toys.student, torch.float32)(tokens).logits, atol=1e-4, rtol=0
    )


@fault
def test_a_tied_head_has_a_weight():
    assert hasattr(modules.TiedLinear(torch.nn.Embedding(2, 2)), "weight")


@fault
def test_shard_model_takes_a_mixed_precision_policy():
    assert "mp_policy" in inspect.signature(training.shard_model).parameters


@fault
def test_saving_leaves_the_live_weights_alone(tmp_path):
    recipe = tiny_kd.set_up(tmp_path)
    with mock.patch.object(recipe, "save_checkpoint"):
        recipe.train()
    before = {name: x.clone() for name, x in recipe._model.state_dict().items()}
    recipe.save_checkpoint(epoch=0)
    torch.testing.assert_close(recipe._model.state_dict(), before, rtol=0, atol=0)


@fault
def test_memory_statistics_do_not_stop_the_distributed_recipe_on_the_cpu():
    try:
        training.get_memory_stats(torch.device("cpu"))
    except ValueError as error:
        pytest.fail(str(error))
