import numpy as np
import pytest
import torch
from support import oracle
from support.runs import CONFIG, assert_same_weights, chat, edit_weights

from tt_ext.commands.drill.toys import TOKENS, write_toy
from tt_ext.config.loading import load_config
from tt_ext.distributed.world import World
from tt_ext.errors import UserError
from tt_ext.generation.rollouts import Rollouts
from tt_ext.generation.sampler import Prompt, Sampler
from tt_ext.models.build import build_model
from tt_ext.models.interface import LoadOptions
from tt_ext.utils.execution_mode import ExecutionMode

HALF = "on_policy={fraction: 0.5, max_new_tokens: 12}"


def sampler(toys, folder, temperature, stops=()):
    model = build_model(
        load_config(CONFIG, toys.settings("unused", f"student={folder}")), "model", torch.float32
    )
    model.load(LoadOptions(World(torch.device("cpu"))))
    return Sampler(model, torch.arange(TOKENS), stops, temperature)


@pytest.mark.parametrize(("family", "fields"), [("qwen3", {}), ("mistral", {"sliding_window": 6})])
def test_batched_greedy_decoding_equals_that_of_transformers(toys, tmp_path, family, fields):
    folder = write_toy(tmp_path, family, **fields)
    prompts = [Prompt(np.arange(5, 5 + n), np.zeros(room)) for n, room in ((9, 3), (1, 12), (4, 8))]
    with torch.no_grad():
        found = sampler(toys, folder, 0.0).complete(prompts, ExecutionMode())
    for prompt, completion in zip(prompts, found, strict=True):
        tokens = torch.tensor(prompt.tokens)[None]
        whole = oracle.load(folder).generate(tokens, max_new_tokens=len(prompt.uniforms), eos_token_id=None)
        assert completion == whole[0, len(prompt.tokens) :].tolist()


def test_samples_follow_the_tempered_distribution(toys):
    count, tokens = 4000, np.array([5, 6])
    prompts = [Prompt(tokens, np.array([(n + 0.5) / count])) for n in range(count)]
    with torch.no_grad():
        drawn = torch.tensor(sampler(toys, toys.student, 0.3).complete(prompts, ExecutionMode()))[:, 0]
        expected = (oracle.load(toys.student)(torch.tensor(tokens)[None]).logits[0, -1] / 0.3).softmax(-1)
    assert (drawn.bincount(minlength=TOKENS) / count - expected).abs().max() <= 1.01 / count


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


def test_empty_completions_are_counted(run, tmp_path):
    def always_end(weights):
        weights["model.embed_tokens.weight"].fill_(100)
        weights["model.norm.weight"].fill_(1)
        weights["lm_head.weight"][2] = 3

    edit_weights(student := write_toy(tmp_path / "mute"), always_end)
    (line,) = run(f"student={student}", "on_policy.fraction=1", "max_steps=1").steps
    assert line["empty_completions"] == line["completions"] == line["tokens"] > 0


def test_it_is_refused_beside_a_cache(run):
    with pytest.raises(UserError, match="on_policy needs a live teacher"):
        run(HALF, "teacher_cache=somewhere")
