import numpy as np
import pytest
import torch
from support import oracle
from support.building import built
from support.runs import assert_same_weights, chat, edit_weights, read_lines, write_lines

from tt_ext.errors import UserError
from tt_ext.generation.local import local_generator
from tt_ext.guard.toys import write_toy
from tt_ext.teacher.cache.storage import key_of
from tt_ext.training.on_policy import Rollouts

HALF = "on_policy={fraction: 0.5, max_new_tokens: 12}"


def rollouts_of(run):
    return Rollouts(run, local_generator(run.student, run.world, run.mode, run.config.on_policy.batch_size))


def test_only_generated_tokens_are_scored_at_the_temperature_of_the_loss(run, toys, monkeypatch):
    microbatches_by_rank, replace = [], Rollouts.replace_answers
    monkeypatch.setattr(
        Rollouts,
        "replace_answers",
        lambda *a: microbatches_by_rank.append(replace(*a)) or microbatches_by_rank[-1],
    )
    data = run.data([chat("Name a colour", "Red, for one.")])
    (line,) = run(data, HALF, "on_policy={fraction: 1, temperature: 0.7}", "max_steps=1").steps
    ((sample,),) = microbatches_by_rank[0][0]
    tokens, count = torch.tensor(sample.tokens)[None].long(), line["tokens"]
    logits = [
        oracle.load(folder)(tokens).logits[0, -count - 1 : -1] for folder in (toys.student, toys.teacher)
    ]
    assert count == sample.supervised.sum() == 12
    assert line["kd_loss"] == pytest.approx(oracle.divergence(*logits).mean().item(), rel=1e-5)
    assert line["class_loss"] == 0


def test_the_fraction_holds_and_resume_is_exact(run):
    straight = run(HALF, "max_steps=6")
    assert straight.column("on_policy") == [None, True] * 3
    run(HALF, "max_steps=3", into="broken")
    assert_same_weights(run(HALF, "max_steps=6", "resume_from_checkpoint=True", into="broken"), straight)


def test_empty_completions_are_counted_and_compared_with_the_steps_before_a_resume(run, tmp_path, capsys):
    def always_end(weights):
        weights["model.embed_tokens.weight"].fill_(100)
        weights["model.norm.weight"].fill_(1)
        weights["lm_head.weight"][2] = 3

    edit_weights(student := write_toy(tmp_path / "mute"), always_end)
    settings = (f"student={student}", "on_policy.fraction=1")
    output = run(*settings, "max_steps=4", into="mute")
    line = output.steps[0]
    assert line["empty_completions"] == line["completions"] == line["tokens"] > 0
    assert (line["completion_length"], line["stop_rate"]) == (1, 1)
    assert "have shrunk" not in capsys.readouterr().out

    file = output.folder / "metrics.jsonl"
    write_lines(file, [line | {"completion_length": 50} for line in read_lines(file)])
    run(*settings, "max_steps=8", "resume_from_checkpoint=True", into="mute")
    assert "have shrunk from 50.0 to 1.0 tokens" in capsys.readouterr().out


def test_a_sample_is_drawn_as_in_the_last_release(toys, tmp_path):
    """One random number for each token, from the run's seed, the step and the document."""
    run = built(toys, tmp_path, "on_policy={fraction: 1, max_new_tokens: 12, temperature: 0.7}", "seed=3")
    doc = run.data.train.corpus[0]
    (sample,) = rollouts_of(run).sample(5, [doc], run.mode)
    logits = oracle.load(toys.student)(torch.tensor(sample.tokens)[None].long()).logits[0, :-1]
    cumulative = (logits[sample.supervised[1:]] / 0.7).softmax(-1).cumsum(-1)
    uniforms = torch.tensor(np.random.RandomState([3, 5, key_of(doc) % 2**32]).random_sample(12))
    assert sample.tokens[sample.supervised].tolist() == (cumulative <= uniforms[:, None]).sum(-1).tolist()


def test_prompts_chats_and_texts_are_sampled_together_with_the_teachers_view(run, toys, tmp_path):
    rows = [
        chat("Name a colour"),
        chat("Hi", "Hello", "Name a fruit", "A pear."),
        {"text": "One two three four five six."},
    ]
    settings = (run.data(rows), "on_policy={fraction: 1, max_new_tokens: 5}", "teacher_prompt=Be brief.")
    built_run = built(toys, tmp_path, *settings)
    corpus, decode = built_run.data.train.corpus, built_run.tokenizer.decode
    documents = [corpus[number] for number in range(len(corpus))]
    batches, metrics = rollouts_of(built_run).replace_answers(1, [documents], built_run.mode)
    samples = [sample for batch in batches for sample in batch]
    endings = ["colour<|im_end|>\n<|im_start|>assistant\n", "fruit<|im_end|>\n<|im_start|>assistant\n"]
    endings.append(decode(documents[2].tokens[1 : len(documents[2].tokens) // 2]))
    for sample, ending in zip(samples, endings, strict=True):
        view = sample.teacher_view
        assert view.tokens[view.supervised].tolist() == sample.tokens[sample.supervised].tolist()
        prompt, teachers_prompt = (decode(doc.tokens[~doc.supervised]) for doc in (sample, view))
        assert prompt.endswith(ending) and teachers_prompt.endswith(ending)
        assert "Be brief." in teachers_prompt and "Be brief." not in prompt
    assert metrics["completion_length"] == np.mean([sample.supervised.sum() for sample in samples])


def test_logits_that_are_not_finite_reach_the_guard(toys, tmp_path, capsys):
    run = built(toys, tmp_path, "on_policy.fraction=1")
    next(iter(run.student.trainable().values())).data.fill_(torch.nan)
    rollouts = rollouts_of(run)
    ((sample,),), metrics = rollouts.replace_answers(1, [[run.data.train.corpus[0]]], run.mode)
    assert sample.supervised.sum() == metrics["non_finite_completions"] == 1
    assert "logits are not finite" in capsys.readouterr().out


def test_it_is_refused_beside_a_cache(run):
    with pytest.raises(UserError, match="on_policy needs a live teacher"):
        run(HALF, "teacher_cache=somewhere")
