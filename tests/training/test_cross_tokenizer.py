"""`teacher_alignment=bytes` through the recipe and the commands."""

import json
import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from support import byte_oracle
from support import other_tokenizers as tokenizers
from support.building import built
from support.runs import (
    ALL_WEIGHTS,
    CONFIG,
    PLAIN_SGD,
    Runner,
    Toys,
    assert_same_weights,
    chat,
    edit_weights,
    inject,
)
from support.servers import LlamaCpp, Vllm

from tt_ext.cli.check import check
from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.planner.hardware import hardware_for
from tt_ext.planner.simulation import simulate
from tt_ext.teacher.alignment.terms import document_terms
from tt_ext.training.replay import replay

BYTES = "teacher_alignment=bytes"
ROWS = [chat("Count.", "2019 apples 😀", "Again?", "你好 the 48"), chat("Code?", "def f(x):\n    return x")]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """A byte-level student with ChatML, and a SentencePiece teacher with a BOS and another template."""
    folder = tmp_path_factory.mktemp("other")
    return Toys(
        tokenizers.write_checkpoint(folder / "student", tokenizers.byte_level(330, seed=0), seed=0),
        tokenizers.write_checkpoint(
            folder / "teacher", tokenizers.sentencepiece(380, seed=1), hidden_size=48
        ),
    )


@pytest.fixture
def run(other, tmp_path):
    return Runner(other, tmp_path)


def answers_of(folder, model, row):
    """Through transformers: each answer's ids, and the logits that predict them, in the model's own template."""
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(folder), row["messages"]
    for end in range(2, len(messages) + 1, 2):
        prompt = tokenizer.apply_chat_template(
            messages[: end - 1], add_generation_prompt=True, return_dict=False
        )
        ids = tokenizer.apply_chat_template(messages[:end], return_dict=False)
        ids = ids[: ids.index(tokenizer.eos_token_id, len(prompt)) + 1]
        logits = model(torch.tensor([ids])).logits[0, len(prompt) - 1 : -1]
        yield byte_oracle.tokens_of(tokenizer), ids[len(prompt) :], logits


def test_a_step_equals_the_reference_on_transformers_models(run, other):
    """Each model reads its own ids (trl#4562), BOS (trl#5885) and template."""
    output = run(BYTES, run.data(ROWS), "max_steps=1", "kd_loss.divergence=jsd", ALL_WEIGHTS, *PLAIN_SGD)

    student, teacher = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
        for folder in (other.student, other.teacher)
    )
    class_loss = kd_loss = count = 0
    for row in ROWS:
        for ours, theirs in zip(
            answers_of(other.student, student, row), answers_of(other.teacher, teacher, row), strict=True
        ):
            models = byte_oracle.Model(*ours, 1.0), byte_oracle.Model(*theirs[:2], theirs[2].detach(), 1.0)
            kd_loss += byte_oracle.answer_loss(*models, [(0, 0, len(models[0].text))], "jsd")
            class_loss += F.cross_entropy(ours[2], torch.tensor(ours[1]), reduction="sum")
            count += len(ours[1])
    ((class_loss + kd_loss) / 2 / count).backward()
    (step,) = output.steps
    assert (step["tokens"], step["aligned"]) == (count, 1)
    assert step["kd_loss"] == pytest.approx(kd_loss.item() / count, rel=1e-5)
    for name, parameter in student.named_parameters():
        torch.testing.assert_close(
            output.weights[name].double(), parameter - parameter.grad, atol=1e-5, rtol=0
        )


def test_a_teacher_whose_ids_are_shuffled_teaches_the_same_student(toys, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(toys.teacher)
    new_ids = np.random.permutation(len(tokenizer))
    shuffled = tokenizers.write_checkpoint(
        tmp_path / "shuffled",
        tokenizers.with_other_ids(tokenizer, new_ids.tolist()),
        padding=0,
        hidden_size=64,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    rows = ("model.embed_tokens.weight", "lm_head.weight")
    edit_weights(
        shuffled, lambda weights: weights.update({name: weights[name][new_ids.argsort()] for name in rows})
    )
    run, settings = Runner(toys, tmp_path), ["on_policy={fraction: 0.5, max_new_tokens: 8}", *PLAIN_SGD]

    ordinary, aligned = run(*settings), run(*settings, f"teacher={shuffled}", BYTES)

    assert aligned.column("on_policy") == [None, True]
    assert aligned.column("kd_loss") == pytest.approx(ordinary.column("kd_loss"), abs=1e-5)
    assert_same_weights(aligned, ordinary, 1e-5)


def test_an_exact_cache_gives_the_live_teachers_run(run):
    settings = BYTES, run.data(ROWS), "val_data=0.5"
    live, cached = run(*settings), run(*settings, run.cache(*settings))
    assert cached.validations[-1]["val_kd_loss"] == pytest.approx(
        live.validations[-1]["val_kd_loss"], rel=1e-5
    )
    assert_same_weights(cached, live, 1e-5)


def test_a_server_with_hidden_states_gives_the_live_teachers_run_and_a_top_k_one_is_refused(run, other):
    settings = BYTES, run.data(ROWS), "on_policy={fraction: 0.5, max_new_tokens: 8}"
    exact, top_k = LlamaCpp(other.teacher).start(), Vllm(other.teacher, task="generate").start()
    try:
        served = run(*settings, f"teacher_url={exact.url}")
        with pytest.raises(UserError, match=r"top 20 tokens.*teacher_alignment needs"):
            run(*settings, f"teacher_url={top_k.url}")
    finally:
        exact.stop()
        top_k.stop()
    assert served.column("kd_loss") == pytest.approx(run(*settings).column("kd_loss"), rel=1e-4)


def test_on_policy_steps_with_a_random_students_samples(run):
    output = run(
        BYTES, run.data(ROWS), "on_policy={fraction: 1, max_new_tokens: 24}", "kd_loss.divergence=reverse_kl"
    )
    assert all(0 < loss < 100 for loss in output.column("kd_loss")) and min(output.column("aligned")) > 0.8


def test_the_guard_retries_a_step_and_replays_an_incident(run):
    settings = BYTES, run.data(ROWS), *PLAIN_SGD
    assert_same_weights(run(*settings, inject("one_off")), run(*settings), 1e-5)
    skipped = run(*settings, inject("teacher_nan"))
    assert skipped.column("skipped") == [True, False]
    assert replay(skipped.folder / "incidents/step_1", [], False).cause == skipped.steps[0]["incident"]


def test_a_step_with_no_labels(run):
    assert run(BYTES, run.data(ROWS), inject("no_labels")).column("skipped") == [True, False]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((), "(?s)The tokenizers differ.*teacher_alignment=bytes"),
        ((BYTES, "teacher_cache_top_k=8"), "whole distribution"),
        ((BYTES, "loss.label_smoothing=0.1"), "custom loss"),
    ],
)
def test_refusals(run, overrides, message):
    with pytest.raises(UserError, match=message):
        run.cache(*overrides)


def test_data_that_hardly_aligns_is_refused_and_a_little_is_counted(run, tmp_path, capsys):
    lowering = tokenizers.byte_level(300, seed=1, normalizer=tokenizers.normalizers.Lowercase())
    teacher = f"teacher={tokenizers.write_checkpoint(tmp_path / 'lower', lowering)}"
    rows = [chat("Hi", "there then the 48 apples understand " * 3), chat("Hi", "SHOUTED TEXT")]
    with pytest.raises(UserError, match=r"teaches nothing there. Most are in .*rows.jsonl"):
        run(BYTES, teacher, run.data(rows[1:]))

    output = run(BYTES, teacher, run.data(rows), "dataset.packed=False", "shuffle=False")

    assert output.column("aligned") == [1, 0] and output.column("kd_loss")[1] == 0
    said = capsys.readouterr().out
    assert "teaches nothing there" in said and "only 0% of a batch's tokens align" in said


def test_check_shows_both_splits_and_the_shares(other, run, capsys, monkeypatch):
    monkeypatch.setattr("tt_ext.cli.check.check_fits", lambda *_, **__: None)  # slow, and tested below
    check(
        CONFIG,
        other.settings(run.root / "unused", BYTES, run.data([chat("Hi", "2019 🎉\x1b")])),
        1,
        None,
        as_json=True,
    )
    details = {found["name"]: found["detail"] for found in json.loads(capsys.readouterr().out)["checks"]}
    assert re.search(r"teacher: .*'\\xf0' '\\x9f' '\\x8e' '\\x89' '\\x1b' <stop>", details["data"])
    assert re.search(r"student: '20.*🎉.* <stop>", details["data"])
    assert "100.0% of the student's supervised tokens are aligned" in details["data"]

    teacher = transformers.AutoModelForCausalLM.from_pretrained(other.teacher)
    ((tokens, _, logits),) = answers_of(other.teacher, teacher, chat("Hi", "2019 🎉\x1b"))
    of_student = set(
        byte_oracle.tokens_of(transformers.AutoTokenizer.from_pretrained(other.student)).values()
    )
    probs = logits[:, list(tokens)].softmax(-1).mean(0)
    aligned = probs[[token[:1] in of_student for token in tokens.values()]].sum()
    shared = probs[[token in of_student for token in tokens.values()]].sum()
    assert f"{aligned:.1%} of the teacher's probability is aligned, and {shared:.1%}" in details["alignment"]


def test_check_does_not_run_a_teacher_that_is_the_unloaded_student(other, run, capsys, monkeypatch):
    monkeypatch.setattr("tt_ext.cli.check.check_fits", lambda *_, **__: None)
    settings = BYTES, run.data(ROWS), f"teacher={other.student}", "teacher_prompt=Rhyme."
    check(CONFIG, other.settings(run.root / "unused", *settings), 1, None, as_json=False)
    assert "not loaded: 100.0% of the teacher's probability" in capsys.readouterr().out


def test_the_planner_counts_the_aligned_loss(other, tmp_path):
    def loss_bytes(*overrides):
        config = load_config(CONFIG, other.settings(tmp_path, "tokenizer.max_seq_len=32", *overrides))
        return simulate(config, hardware_for(config, ranks=1)).parts["loss"]

    assert loss_bytes(BYTES) > loss_bytes(f"teacher={other.student}")


def before_answer(doc):
    start, view = doc.supervised.argmax(), doc.teacher_view and before_answer(doc.teacher_view)
    return doc._replace(tokens=doc.tokens[:start], supervised=doc.supervised[:start], teacher_view=view)


@pytest.fixture(scope="module")
def teacher(other, tmp_path_factory):
    folder = tmp_path_factory.mktemp("spaced")
    spaced = tokenizers.sentencepiece(380, seed=1, template=tokenizers.SPACED_TEMPLATE)
    tokenizers.write_checkpoint(folder / "teacher", spaced, max_position_embeddings=128)
    data = Runner(other, folder).data(
        [chat("Hi", "the 48 apples"), {"text": "there then 你好世界 the 2019 apples"}]
    )
    run = built(other, folder, BYTES, data, f"teacher={folder / 'teacher'}")
    teacher = run.teachers["teacher"]
    teacher.chat, teacher.text = run.data.train.corpus[0], run.data.train.corpus[1]
    return teacher


class TestSamples:
    """`with_answer`, for a teacher whose template puts a space on each side of an answer."""

    def sampled(self, teacher, symbols):
        """One token for each byte, which is not how the student's tokenizer would split them."""
        prompt = before_answer(teacher.chat)
        sample = teacher.with_answer(prompt, [teacher.pair.student.id_of(symbol) for symbol in symbols])
        view = sample.teacher_view
        return sample, "".join(teacher.pair.teacher.spell(view.tokens[view.supervised]))

    def test_the_teacher_gets_its_own_tokens_for_the_text(self, teacher):
        sample, _ = self.sampled(teacher, "the 48 apples\u0100")
        assert sample.teacher_view.tokens.tolist() == teacher.chat.teacher_view.tokens.tolist()
        assert sample.supervised.sum() == document_terms(teacher.pair, sample).num_aligned == 14

    @pytest.mark.parametrize("text", ["unfinished", "a\xffb\xe4\xbd c\xe4", "</s> is text", " \n\n"])
    def test_every_byte_reaches_the_teacher(self, teacher, text):
        assert self.sampled(teacher, text)[1] == " " + text

    def test_random_tokens_align(self, teacher):
        rng, prompt = (
            random.Random(0),
            before_answer(teacher.chat),
        )
        for _ in range(30):
            sample = teacher.with_answer(prompt, rng.choices(range(3, 330), k=12))
            assert document_terms(teacher.pair, sample).num_aligned == 12

    def test_the_teachers_context_is_kept_to(self, teacher):
        sample, _ = self.sampled(teacher, "\x01" * 200)
        assert len(sample.teacher_view.tokens) == 128 and sample.supervised.sum() == 200

    def test_plain_text_is_cut_at_the_same_byte(self, teacher):
        start = before_answer(teacher.text)
        for length in range(len(start.tokens) + 1, len(teacher.text.tokens)):
            prompt = teacher.with_answer(start, teacher.text.tokens[len(start.tokens) : length].tolist())
            of_teacher = "".join(teacher.pair.teacher.spell(prompt.teacher_view.tokens[1:]))
            assert of_teacher == " " + "".join(teacher.pair.student.spell(prompt.tokens))
