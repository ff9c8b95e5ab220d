"""`model.train_tokens`. The toys' template uses <|im_start|> and <|im_end|>, whose ids are 1 and 2."""

import json

import peft
import pytest
import torch
from support import oracle
from support.building import built
from support.runs import PLAIN_SGD, chat, demo_chats, edit_weights, weights_in

from tt_ext import models
from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy
from tt_ext.models.token_rows import unlearned_tokens
from tt_ext.models.weights import HFWeights
from tt_ext.runtime.world import World
from tt_ext.training.preflight.tokens import choose_train_tokens

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
WORLD = World(torch.device("cpu"))
UNLEARNED = {
    "a near-copy": lambda matrix: matrix[399] * (1 + 0.01 * torch.randn(32)),
    "zero": lambda matrix: torch.full((32,), 1e-21),
    "the mean": lambda matrix: matrix.mean(0),
    "as initialized": lambda matrix: 0.1 * torch.randn(32),
}


def base_student(folder, tied=True):
    """Its end-of-turn token shares its rows with 20 unused tokens."""

    def copy_rows(weights):
        for name in weights.keys() & {EMBEDDINGS, HEAD}:
            weights[name][380:] = weights[name][2]

    edit_weights(write_toy(folder, tie_word_embeddings=tied), copy_rows)
    return folder


@pytest.mark.parametrize("name", [EMBEDDINGS, HEAD])
@pytest.mark.parametrize("kind", UNLEARNED)
def test_an_unlearned_row_is_found_in_either_matrix(tmp_path, kind, name):
    def change(weights):
        weights[name] = 4 * weights[name] + 0.3  # Training has moved every other row.
        weights[name][2] = UNLEARNED[kind](weights[name])

    edit_weights(write_toy(tmp_path), change)
    assert unlearned_tokens(HFWeights(str(tmp_path)), [EMBEDDINGS, HEAD], [0, 1, 2]) == [2]


def test_a_student_that_knows_its_template_gets_none(run, capsys):
    folder = run().folder
    assert "trainable_token_indices" not in json.loads((folder / "adapter/adapter_config.json").read_text())
    assert "Tokens:" not in capsys.readouterr().out


def test_a_base_student_learns_to_stop(run, tmp_path, capsys):
    student, rows = base_student(tmp_path / "base"), [chat("Hi", "Hello")]

    def chance_of_stopping(*overrides):
        settings = (f"student={student}", run.data(rows), "kd_ratio=0", "optimizer.lr=0.03", "max_steps=30")
        final = run(*settings, *overrides).folder / "final"
        logits, _ = oracle.supervised_logits(oracle.load(final), final, rows)
        return logits[-1].softmax(-1)[2].item()

    assert chance_of_stopping("model.train_tokens=null") < 1 / 21
    assert chance_of_stopping() > 0.9
    assert "rows of '<|im_end|>' (2), which the checkpoint never learned" in capsys.readouterr().out


def test_with_the_divergence_alone_it_learns_to_stop_where_the_data_does(run, tmp_path):
    """The toy teacher is random, so it does not stop there."""
    student, rows = base_student(tmp_path / "base"), [chat("Hi", "Hello")]
    final = (
        run(f"student={student}", run.data(rows), "kd_ratio=1", "optimizer.lr=0.03", "max_steps=30").folder
        / "final"
    )
    logits, _ = oracle.supervised_logits(oracle.load(final), final, rows)
    assert logits[-1].softmax(-1)[2] > 0.9


@pytest.mark.parametrize("tied", [True, False])
def test_unlearned_head_rows_take_a_rate_that_suits_their_size(run, tmp_path, tied):
    """Adam's first step moves each value by its rate."""
    student = base_student(tmp_path / "base", tied)
    before = weights_in(student)
    after = run(f"student={student}", "max_steps=1", "optimizer.lr=5e-4").weights
    head = EMBEDDINGS if tied else HEAD
    rates = {EMBEDDINGS: 5e-4} | {head: 0.04 * before[head].square().mean().sqrt().item()}
    for name, rate in rates.items():
        assert (after[name] - before[name])[2].abs().median().item() == pytest.approx(rate, rel=1e-2)


@pytest.mark.parametrize("tied", [True, False])
def test_the_rows_get_the_float64_gradient_and_no_other_row_moves(run, toys, tmp_path, tied):
    student, rows = write_toy(tmp_path / "student", tie_word_embeddings=tied), demo_chats(2)
    settings = (f"student={student}", run.data(rows), "max_steps=1", "kd_loss.chunk_size=7")
    after = run(*PLAIN_SGD, *settings, "model.train_tokens=['<|im_end|>', 1]").weights
    before, (_, gradients) = weights_in(student), oracle.step(student, toys.teacher, rows)
    for name in before.keys() & {EMBEDDINGS, HEAD}:
        expected = torch.zeros_like(before[name])
        expected[1:3] = gradients[name][1:3]
        torch.testing.assert_close(before[name] - after[name], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("tied", "lora_head"), [(True, False), (False, False), (False, True)])
def test_both_exports_carry_the_rows(run, tmp_path, tied, lora_head):
    student, rows = base_student(tmp_path / "base", tied), demo_chats(3)
    data = run.data(rows)
    output = run(
        f"student={student}",
        data,
        f"val_{data}",
        f"model.apply_lora_to_output={lora_head}",
        "optimizer.lr=0.02",
    )
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(output.folder / "adapter")
    assert adapted.peft_config["default"].trainable_token_indices
    for model in (oracle.load(output.folder / "final"), adapted):
        loss = torch.nn.functional.cross_entropy(*oracle.supervised_logits(model, student, rows))
        assert loss.item() == pytest.approx(output.validations[-1]["val_class_loss"], rel=1e-5)


def test_a_resume_goes_on_with_the_rows(run, tmp_path):
    student = f"student={base_student(tmp_path / 'base', tied=False)}"
    run(student, into="on")
    resumed = run(student, "max_steps=3", "resume_from_checkpoint=True", into="on")
    torch.testing.assert_close(resumed.weights, run(student, "max_steps=3").weights, rtol=0, atol=0)


def test_recorded_ids_replace_auto_and_must_match_a_list(toys, tmp_path):
    def chosen(setting, recorded):
        run = built(toys, tmp_path, f"student={student}", f"model.train_tokens={setting}")
        return choose_train_tokens(run.student, run.tokenizer, run.data.corpora, run.world, recorded)

    student = base_student(tmp_path)
    assert chosen("auto", []) == []
    assert chosen("auto", [2]) == [2]
    with pytest.raises(UserError, match=r"gives the ids \[1\], but the run has trained \[2\]"):
        chosen("[1]", [2])
    model = built(toys, tmp_path, f"student={student}", "model.train_tokens=[2]").student
    delta = model.trainable()["embedding_rows.delta"]
    delta.detach().fill_(1)
    model.reset(seed=0)
    assert not delta.any()


@pytest.mark.parametrize(
    ("token", "message"), [("'two words'", "not one token"), (400, "0 to 399"), (-1, "id -1")]
)
def test_a_token_that_the_student_lacks_is_refused(run, token, message):
    with pytest.raises(UserError, match=message):
        run(f"model.train_tokens=[{token}]")


def test_a_list_is_refused_where_nothing_would_train_it(toys):
    with pytest.raises(UserError, match="train_tokens"):
        models.from_pretrained(str(toys.student), lora_rank=2, train_tokens=[2])
