"""Each swap alone and all together, in torchtune's unmodified recipes, through its own command line."""

import json
import shutil
import sys

import pytest
import torch
from omegaconf import OmegaConf
from support import oracle
from support.processes import TUNE, execute
from support.runs import Toys, chat, demo_chats, edit_json, weights_in
from support.stock import KD, logged, stock_config, swaps
from torchtune._cli.tune import main as tune

from tt_ext.attention.packed import PackedAttention
from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy

RECIPES = [KD, "lora_finetune_single_device", "full_finetune_single_device"]
LONG_PROMPT = [chat("Hi", "Hello"), chat("word " * 600, "No."), chat("Bye", "Goodbye")]


def tune_run(recipe, config, *overrides):
    """`tune run`, in this process, where it runs too when it has no launcher."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["tune", "run", recipe, "--config", config, *overrides])
        try:
            tune()
        except SystemExit as stop:
            assert not stop.code


def train(folder, toys, recipe, *overrides, **changes):
    tune_run(recipe, stock_config(folder, toys, recipe, **changes), *overrides)
    return saved(folder)


def saved(folder):
    return weights_in(folder / "out/epoch_0")


@pytest.fixture(scope="module", params=RECIPES)
def plain(request, toys, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return request.param, train(folder, toys, request.param)


def test_each_swap_alone_trains_to_the_same_weights(plain, toys, tmp_path):
    recipe, expected = plain
    for key in swaps(toys, tmp_path, recipe):
        found = train(tmp_path / key, toys, recipe, **{key: swaps(toys, tmp_path / key, recipe)[key]})
        torch.testing.assert_close(
            found, expected, rtol=0, atol=2e-5, msg=lambda text, key=key: f"{key}: {text}"
        )


@pytest.mark.slow
def test_all_swaps_together_in_a_real_process(plain, toys, tmp_path):
    recipe, expected = plain
    said = execute(
        [*TUNE, recipe, "--config", stock_config(tmp_path, toys, recipe, **swaps(toys, tmp_path, recipe))]
    )
    assert "causal SDPA per document" in said
    torch.testing.assert_close(saved(tmp_path), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("recipe", RECIPES)
def test_packed_attention_is_swapped_and_gives_the_same_losses(toys, tmp_path, monkeypatch, recipe):
    calls, attend = [], PackedAttention.attend
    monkeypatch.setattr(
        PackedAttention, "attend", lambda *args: calls.append(args[0].lengths) or attend(*args)
    )
    packed = {"rows": demo_chats(12), "batch_size": 2, "enable_activation_checkpointing": True}
    for name in ("stock", "swapped"):
        changes = swaps(toys, tmp_path / name, recipe)
        model = {"model": changes["model"]} if name == "swapped" else {}
        train(
            tmp_path / name,
            toys,
            recipe,
            "dataset.packed=True",
            dataset=changes["dataset"],
            **model,
            **packed,
        )
        assert bool(calls) == (name == "swapped")
    assert logged(tmp_path / "swapped", "loss") == pytest.approx(logged(tmp_path / "stock", "loss"), rel=1e-5)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_optimizer_saves_a_run_from_a_step_with_no_labels(toys, tmp_path, capsys, recipe):
    weights = train(tmp_path, toys, recipe, "optimizer=tt_ext.guard.AdamW", rows=LONG_PROMPT)
    assert all(x.isfinite().all() for x in weights.values())
    assert "optimizer step 2 is skipped: non-finite gradient" in capsys.readouterr().out


def test_optimizer_in_bwd_is_refused_by_name(toys, tmp_path):
    with pytest.raises(UserError, match="optimizer_in_bwd"):
        train(tmp_path, toys, RECIPES[2], "optimizer=tt_ext.guard.AdamW", "optimizer_in_bwd=True")


def use_from_pretrained(file, key, source):
    """In place of a stock builder."""
    package = "teacher" if key == "teacher_model" else "models"
    block = {"_component_": f"tt_ext.{package}.from_pretrained", "source": str(source)}
    config = OmegaConf.load(file)
    config[key] = block | {name: value for name, value in config[key].items() if "lora" in name}
    OmegaConf.save(config, file)


@pytest.mark.parametrize(
    ("recipe", "key"), [*((recipe, "model") for recipe in RECIPES), (KD, "teacher_model")]
)
def test_from_pretrained_refuses_the_weights_of_a_llama_checkpointer(toys, tmp_path, recipe, key):
    config = stock_config(tmp_path, toys, recipe)
    use_from_pretrained(config, key, toys.student if key == "model" else toys.teacher)
    with pytest.raises(UserError, match=r"q and k rows.*tt_ext/kd_distributed"):
        tune_run(recipe, config)


def test_from_pretrained_is_right_with_a_checkpointer_that_keeps_the_row_order(toys, tmp_path):
    """The model saved after one step must have the loss that a longer run logs at its second step."""
    student, rows = write_toy(tmp_path / "qwen2", "qwen2", tie_word_embeddings=True), demo_chats(1)
    recipe, checkpointer = RECIPES[1], {"checkpoint_dir": str(student), "model_type": "QWEN2"}
    for steps in (1, 2):
        folder = tmp_path / str(steps)
        dataset = swaps(toys, folder, recipe)["dataset"]
        config = stock_config(folder, toys, recipe, rows * steps, checkpointer=checkpointer, dataset=dataset)
        use_from_pretrained(config, "model", student)
        tune_run(recipe, config)
    trained = tmp_path / "1/out/epoch_0"
    (trained / "adapter_config.json").unlink()  # transformers would add the adapter again.
    expected = [
        torch.nn.functional.cross_entropy(
            *oracle.supervised_logits(oracle.load(x), toys.student, rows)
        ).item()
        for x in (student, trained)
    ]
    assert logged(tmp_path / "2", "loss") == pytest.approx(expected, rel=1e-5)


def test_a_teacher_with_other_padding_trains(toys, tmp_path, capsys):
    wider = Toys(toys.student, write_toy(tmp_path / "wider", seed=1, vocab_size=416))
    changes = {key: swaps(wider, tmp_path, KD)[key] for key in ("kd_loss", "teacher_checkpointer")}
    train(tmp_path, wider, KD, **changes)
    assert len(logged(tmp_path, "kd_loss")) == 4
    said = capsys.readouterr().out
    assert "over the 400 real tokens" in said


def test_the_checkpointer_warns_of_special_tokens_and_refuses_another_tokenizer(toys, tmp_path, capsys):
    other = Toys(toys.student, shutil.copytree(toys.teacher, tmp_path / "other"))
    block, file = swaps(other, tmp_path, KD)["teacher_checkpointer"], other.teacher / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text())).replace("<|im_start|>", "<|other|>"))
    train(tmp_path / "a", other, KD, teacher_checkpointer=block)
    assert "1 special or added tokens differ" in capsys.readouterr().out
    edit_json(file, lambda fields: fields.update(normalizer={"type": "Lowercase"}))
    with pytest.raises(UserError, match="The tokenizers differ"):
        train(tmp_path / "b", other, KD, teacher_checkpointer=block)


@pytest.mark.soak
def test_all_swaps_in_a_compiled_recipe(toys, tmp_path, monkeypatch):
    """The student has one key head, whose expanded view crosses a graph break."""
    torch.compiler.reset()  # Shapes seen by earlier tests would make these dynamic, which hides that case.
    monkeypatch.setenv("TORCH_COMPILE_BACKEND", "aot_eager")
    for name in ("eager", "compiled"):
        changes = swaps(toys, tmp_path / name, KD)
        train(
            tmp_path / name,
            toys,
            KD,
            "dataset.packed=True",
            "kd_loss.divergence=jsd",
            compile=name == "compiled",
            **changes,
        )
    assert logged(tmp_path / "compiled", "loss") == pytest.approx(
        logged(tmp_path / "eager", "loss"), rel=1e-5
    )
