"""The benchmark of docs/recipes.md, on toy models."""

import json
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from scipy import stats

from benchmarks.common import write_lines
from benchmarks.recovery import chain_sum
from benchmarks.recovery.clock import Clock
from benchmarks.recovery.intervals import paired_interval
from benchmarks.recovery.tasks import Reasoning, Text, load, score_continuations
from benchmarks.recovery.trial import Trial
from tt_ext.guard.toys import write_toy


def test_answers_are_right_and_no_two_splits_share_a_question():
    splits = [dict(chain_sum.problems(name, 200)) for name in ("teacher", "train", "select", "report")]
    assert len(set().union(*splits)) == 800
    for question, answer in splits[0].items():
        steps = [step.split("=") for step in answer.split(",")]
        assert all(eval(left) == int(right) for left, right in steps)
        assert int(steps[-1][1]) == eval(question)


def test_one_forward_pass_tells_what_greedy_decoding_writes(toys):
    model, pairs, losses = load(toys.student), [], []
    for prompt, length in [([5, 6, 7], 6), ([9], 3)]:
        tokens = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=length)
        labels = tokens.clone()
        labels[0, : len(prompt)] = -100
        losses.append(model(tokens, labels=labels).loss.item())
        pairs.append((prompt, tokens[0, len(prompt) :].tolist()))
    prompt, answer = pairs[0]
    found, exact = score_continuations(model, [*pairs, (prompt, [*answer[:-1], answer[-1] ^ 1])])
    assert exact == [1, 1, 0]
    assert found[:2] == pytest.approx(losses, abs=1e-3)


def test_the_rate_follows_the_time_that_is_left_after_a_charge():
    weight, clock = torch.nn.Parameter(torch.zeros(())), Clock(13, warmup=0.2, decay="linear")
    optimizer, rates = torch.optim.SGD([weight], lr=1.0), []
    clock.charge(3)
    with mock.patch("benchmarks.recovery.clock.Stopwatch") as stopwatch, clock.running():
        stopwatch().read.side_effect = range(1, 100)
        for _ in range(100):
            weight.data, weight.grad = torch.zeros(()), -torch.ones(())
            optimizer.step()
            rates.append(weight.item())
    assert rates == pytest.approx([0, 0, 0.5, 1, 7 / 8, 6 / 8, 5 / 8, 4 / 8, 3 / 8, 2 / 8])
    assert (clock.updates, clock.trained) == (10, 10)


def test_a_slow_trainer_gets_its_updates_and_a_whole_schedule():
    weight, clock = torch.nn.Parameter(torch.zeros(())), Clock(2, warmup=0.25, decay="linear", min_updates=4)
    optimizer, rates = torch.optim.SGD([weight], lr=1.0), []
    with mock.patch("benchmarks.recovery.clock.Stopwatch") as stopwatch, clock.running():
        stopwatch().read.side_effect = range(1, 100)
        for _ in range(100):
            weight.data, weight.grad = torch.zeros(()), -torch.ones(())
            optimizer.step()
            rates.append(weight.item())
    assert rates == pytest.approx([0, 0, 1, 2 / 3])
    assert (clock.updates, clock.trained) == (4, 4)


def test_with_one_source_of_noise_the_interval_is_students_t():
    values = np.array([0.1, 0.5, 0.2])
    expected, by_item = stats.ttest_1samp(values, 0).confidence_interval(), np.tile(values, (5, 1))
    for differences in (by_item, by_item.T):
        assert paired_interval(differences + 7, np.full_like(differences, 7))[1:] == pytest.approx(expected)


@pytest.mark.soak
def test_the_command_runs_every_method_resumes_and_refuses_other_flags(tmp_path, monkeypatch, capsys):
    from benchmarks.recovery import __main__ as command
    from benchmarks.recovery import plan, runner

    model = write_toy(tmp_path / "model", tie_word_embeddings=True, num_hidden_layers=5)
    pages = write_lines(tmp_path / "pages.jsonl", [{"text": f"Page {n} has words. " * 20} for n in range(60)])
    sweep = [Trial(method, 1e-3, 1, 8, share=0.5) for method in plan.METHODS]
    sweep += [sweep[-1].but(cache=True), sweep[-1].but(off_policy_updates=2)]
    monkeypatch.setattr(plan, "SWEEPS", {"text": sweep, "reasoning": sweep})
    monkeypatch.setattr(plan, "SECONDS", 3)
    monkeypatch.setattr(plan, "_MIN_UPDATES", {"trl_distillation": 5})
    monkeypatch.setattr(runner, "_in_child", lambda work, _name: work())
    # A toy teacher's answers need not end.
    monkeypatch.setattr(
        Reasoning, "_answer", lambda _: {"seconds": 0.1, "answers": chain_sum.problems("train", 20)}
    )
    for kind in (Text, Reasoning):
        monkeypatch.setattr(kind, "select", 6)
        monkeypatch.setattr(kind, "report", 6)
    folder = tmp_path / "results"

    def run(*flags):
        capsys.readouterr()
        monkeypatch.setattr(
            sys, "argv", ["", *map(str, [pages, folder, "--model", model, "--seeds", 2, *flags])]
        )
        command.main()
        return capsys.readouterr().out, [(folder / f"{name}.jsonl").read_text() for name in plan.SWEEPS]

    first_output, stored = run("--teacher-steps", 4)
    for lines in stored:
        trained = [line for line in map(json.loads, lines.splitlines()) if "updates" in line]
        assert {line["name"].split()[0] for line in trained} == set(plan.METHODS)
        assert all(line["charged"] < line["seconds"] for line in trained)
    assert (folder / "recovery.png").stat().st_size > 0
    output, stored_again = run("--teacher-steps", 4)
    assert stored_again == stored and "half the time" in output and first_output.endswith(output)
    with pytest.raises(SystemExit, match="use another folder"):
        run("--teacher-steps", 5)
