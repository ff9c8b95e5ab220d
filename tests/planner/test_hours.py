"""The planner's hours and cost. What it counts is compared with real runs, and with torch's count of FLOPs."""

import json
import random
import re
import time

import numpy as np
import pytest
import torch
import transformers
from support.runs import ALL_WEIGHTS, CONFIG, chat, demo_chats, edit_json, weights_in, write_lines
from torch.utils.flop_counter import FlopCounterMode

from tt_ext.cli import main
from tt_ext.generation import continuous_batching, local, sampling
from tt_ext.guard.toys import write_toy
from tt_ext.planner import plan as command
from tt_ext.planner import schedule, workload
from tt_ext.planner.simulation import Footprint, max_seq_len
from tt_ext.training import validation

NOT_IN_STEPS = ("validation", "scoring checkpoints", "sampling: prefill", "sampling: decode", "recomputation")
HUB_DATA = "data=some/hub-id"


@pytest.fixture
def planned(toys, tmp_path, capsys, monkeypatch):
    """`tt-ext plan`, without the simulation of memory, which takes seconds and has its own tests."""

    def simulate(config, hardware, *_, **__):
        tokens = max_seq_len(config) * config.batch_size * config.gradient_accumulation_steps * hardware.ranks
        layout = "shard" if config.frozen_weights == "shard" else "replicate"
        return Footprint({}, 0, tokens, 0, layout, config.fsdp_shard_size or hardware.ranks)

    monkeypatch.setattr(command, "simulate", simulate)
    monkeypatch.setattr(command, "to_use_spare", lambda *_, **__: None)

    def plan(*arguments, config=CONFIG, as_json=True):
        capsys.readouterr()
        settings = ["--tflops", "1", *toys.settings(tmp_path / "plan")] if config == CONFIG else []
        main(["plan", "--config", config, *["--json"] * as_json, *settings, *map(str, arguments)])
        said = capsys.readouterr().out
        return json.loads(said)["speed_estimate"] if as_json else said

    return plan


def flops_of_steps(speed):
    return sum(part["flops"] for name, part in speed["parts"].items() if name not in NOT_IN_STEPS)


def logged_flops(output):
    return sum(1e12 * line["tflops"] * line["seconds"] for line in output.steps)


def token_rows(lengths, prompt=0):
    draw = random.Random(0)
    rows = [[draw.randrange(3, 400) for _ in range(length)] for length in lengths]
    return [{"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]} for ids in rows]


@pytest.mark.parametrize(
    "overrides",
    [
        ("max_steps=null", "epochs=2", "batch_size=2", "gradient_accumulation_steps=2", "val_data=0.2"),
        ("max_steps=5", "epochs=4", "max_steps_per_epoch=2", "dataset.packed=False", "batch_size=3"),
        (
            "max_steps=3",
            "teacher_prompt=Answer as a pirate would.",
            "val_data=0.2",
            "run_val_every_n_steps=2",
        ),
        ("max_steps=2", "teacher=null", "kd_ratio=0", ALL_WEIGHTS),
    ],
)
def test_steps_tokens_and_flops_are_those_that_a_run_logs(run, planned, overrides):
    system = {
        "role": "system",
        "content": "You are a patient teacher, and you answer in a few plain words. " * 2,
    }
    data = run.data([{"messages": [system, *row["messages"]]} for row in demo_chats(14)])
    output, speed = run(data, *overrides), planned(data, *overrides)
    assert (speed["steps"], speed["validations"]) == (len(output.steps), len(output.validations))
    assert speed["supervised_tokens"] == sum(output.column("tokens"))
    assert flops_of_steps(speed) == pytest.approx(logged_flops(output))


def test_a_cached_teacher_costs_only_its_head(run, planned):
    data = run.data(demo_chats(6))
    cache = run.cache(data)
    speed = planned(data, cache)
    assert flops_of_steps(speed) == pytest.approx(logged_flops(run(data, cache)))
    assert flops_of_steps(speed) < flops_of_steps(planned(data))
    assert "building the teacher cache" not in speed["parts"]


def test_a_cache_that_is_not_built_yet_is_priced_and_sized(planned, tmp_path):
    facts = "--tokens=2B", "--document-length=1024", "--answer-length=512", "val_data=null", "epochs=2"
    live = planned(*facts, config="h100_8B_to_3B")
    cached = planned(*facts, f"teacher_cache={tmp_path / 'none'}", "--price=2", config="h100_8B_to_3B")
    # The teacher reads the data once, and not in each epoch.
    building = cached["parts"]["building the teacher cache"]
    assert 0.5 < building["flops"] / live["parts"]["teacher's layers"]["flops"] < 0.52
    assert cached["cost"] == pytest.approx(2 * sum(part["hours"] for part in cached["parts"].values()))
    assert "It will take 8.19TB" in cached["note"]  # A billion hidden states of 4,096 values in bf16.


def test_a_run_that_could_not_start_gets_no_price(planned, run, tmp_path):
    for data, cause in (
        (f"data={tmp_path / 'typo.jsonl'}", "Check the path"),
        (run.data([{"unheard_of": 1}]), "unheard_of"),
    ):
        speed = planned(data, "--price=2")
        assert (speed["cost"], speed["cost_per_billion_tokens"]) == (None, None)
        assert "could not start" in speed["note"]
        assert cause in speed["note"]


def test_given_lengths_that_leave_room_in_a_pack_take_as_many_steps_as_real_ones(planned, run):
    settings = "max_steps=null", "tokenizer.max_seq_len=128"
    real = planned(run.data(token_rows([80] * 10)), *settings)
    told = planned(HUB_DATA, *settings, "--tokens=800", "--document-length=80")
    assert told["steps"] == real["steps"] == 10
    assert flops_of_steps(told) == pytest.approx(flops_of_steps(real), rel=0.001)


def test_an_h100_on_pcie_is_slower(planned):
    sxm, pcie = (
        planned(f"--gpu={gpu}", "--ranks=8", config="h100_8B_to_3B") for gpu in ("H100 SXM", "H100-PCIe")
    )
    assert pcie["seconds_per_step"] > 1.25 * sxm["seconds_per_step"]


def test_a_teacher_that_is_quantized_already_needs_no_library(planned, tmp_path):
    teacher = write_toy(tmp_path / "awq")
    awq = {"quant_method": "awq", "bits": 4, "group_size": 16}
    edit_json(teacher / "config.json", lambda fields: fields.update(quantization_config=awq))
    for data in (HUB_DATA, "--tokens=1M"):
        assert planned(f"teacher={teacher}", data)["hours"] > 0


@pytest.mark.parametrize(("family", "window"), [("llama", None), ("mistral", 8)])
def test_flops_are_those_that_torch_counts_in_transformers(planned, tmp_path, family, window):
    folder = write_toy(tmp_path / "model", family, **{"sliding_window": window} if window else {})
    lengths, prompt = [40, 25, 12], 5
    rows = token_rows(lengths, prompt)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")

    def counted():
        """Eager attention multiplies every query with every key, so only the visible pairs' share is kept."""
        flops = 0.0
        for length, row in zip(lengths, rows, strict=True):
            with FlopCounterMode(display=False) as counter:
                hidden = model.model(torch.tensor([row["input_ids"]]), use_cache=False).last_hidden_state
                model.lm_head(hidden[0, prompt - 1 : -1]).sum().backward()
            by_operation = counter.get_flop_counts()["Global"]
            visible = torch.ones(length, length).tril().triu(1 - (window or length)).mean().item()
            flops += by_operation[torch.ops.aten.mm] + visible * by_operation[torch.ops.aten.bmm]
        return flops

    data = write_lines(tmp_path / "rows.jsonl", rows)
    settings = f"student={folder}", "teacher=null", "kd_ratio=0", ALL_WEIGHTS, f"data={data}", "max_steps=1"
    speed = planned(*settings, "enable_activation_checkpointing=True")
    assert flops_of_steps(speed) == pytest.approx(counted(), rel=0.002)
    model.train().gradient_checkpointing_enable({"use_reentrant": True})
    assert flops_of_steps(speed) + speed["parts"]["recomputation"]["flops"] == pytest.approx(
        counted(), rel=0.002
    )


@pytest.fixture
def watched(monkeypatch):
    """What real runs do outside their steps. No sample stops early, so its length is known beforehand."""
    seen = {"sampled": 0, "evaluated": 0, "decode_steps": 0}
    append, compute_loss = sampling.Sample.append, validation.compute_loss
    logits = continuous_batching.ContinuousBatcher._logits

    def counting_append(sample, token, params):
        append(sample, token, params)
        sample.stopped = False
        seen["sampled"] += 1

    def counting_loss(run, batch, mode, *others):
        for model in run.models.values():
            seen["evaluated"] += model.spec.flops.forward.of_batch(
                batch.tokens.shape[1], len(batch.targets), batch.lengths
            )
        return compute_loss(run, batch, mode, *others)

    def counting_logits(batcher, kind, *arguments):
        seen["decode_steps"] += kind == "decode"
        return logits(batcher, kind, *arguments)

    monkeypatch.setattr(sampling.Sample, "append", counting_append)
    monkeypatch.setattr(validation, "compute_loss", counting_loss)
    monkeypatch.setattr(continuous_batching.ContinuousBatcher, "_logits", counting_logits)
    return seen


def test_two_stages_are_counted_as_they_run(run, planned, watched):
    settings = [
        run.data(token_rows([40] * 24, prompt=20)),
        "val_data=0.125",
        "max_steps=5",
        "optimizer.lr=1e-6",
    ]
    settings += ["on_policy={fraction: 1, start: 0.6, divergence: reverse_kl, max_new_tokens: 6}"]
    settings += ["tokenizer.max_seq_len=128", "guard.enabled=False"]
    output, speed = run(*settings), planned(*settings)
    assert speed["validations"] == len(output.validations) == 3
    assert speed["sampled_tokens"] == watched["sampled"]
    assert speed["supervised_tokens"] == sum(output.column("tokens"))


def test_samples_in_steps_and_in_validation_are_those_of_a_run(run, planned, watched):
    prompts = [chat(row["messages"][0]["content"]) for row in demo_chats(8)]
    held_out = write_lines(run.root / "held_out.jsonl", prompts[:3])
    settings = [run.data(token_rows([40] * 12, prompt=20)), f"val_data={held_out}", "max_steps=5"]
    settings += ["on_policy.fraction=0.4", "on_policy.max_new_tokens=6", "run_val_every_n_steps=2"]
    settings += ["tokenizer.max_seq_len=128", "guard.enabled=False", "optimizer.lr=1e-6"]
    output, speed = run(*settings), planned(*settings)
    assert speed["validations"] == len(output.validations) == 4
    assert speed["sampled_tokens"] == watched["sampled"] > (2 * 3 + 4 * 3) * 6
    assert speed["supervised_tokens"] == sum(output.column("tokens"))
    assert flops_of_steps(speed) == pytest.approx(logged_flops(output), rel=0.01)


@pytest.mark.parametrize(
    "overrides",
    [
        ("val_data=0.3", "max_steps=36", "save_every_n_steps=16"),
        ("val_data=0.1", "max_steps=5", "run_val_every_n_steps=5"),
    ],
)
def test_validation_and_scoring_run_as_many_flops_as_in_a_run(run, planned, watched, overrides):
    settings = [run.data(token_rows([16] * 60)), "tokenizer.max_seq_len=32", "optimizer.lr=1e-6", *overrides]
    run(*settings)
    parts = planned(*settings)["parts"]
    assert parts["validation"]["flops"] + parts["scoring checkpoints"]["flops"] == pytest.approx(
        watched["evaluated"]
    )


@pytest.mark.parametrize("gpu", [False, True])
def test_decode_steps_are_those_of_the_batcher(run, planned, watched, monkeypatch, gpu):
    build = local.LocalGenerator
    counts, cost_of = [], schedule.Schedule.cost_of
    monkeypatch.setattr(local, "LocalGenerator", lambda *given: build(*given[:4], fixed_shapes=gpu))
    monkeypatch.setattr(
        schedule.Schedule, "cost_of", lambda *args: counts.append(cost_of(*args)) or counts[-1]
    )
    # Only `max_seq_len` ends these samples, so they have different lengths.
    rows = [row for prompt in (4, 30, 20, 37, 11, 25, 33) for row in token_rows([40], prompt)]
    settings = [run.data(rows), "tokenizer.max_seq_len=40", "dataset.packed=False", "batch_size=7"]
    settings += ["max_steps=1", "on_policy.fraction=1", "on_policy.batch_size=3", "shuffle=False"]
    run(*settings)
    planned(*settings, *["--gpu", "h100"] * gpu)
    assert counts[0].everything.counts["decode_steps"] == watched["decode_steps"]


@pytest.mark.parametrize(
    "overrides", [("dataset.packed=False", "batch_size=16"), ("batch_size=2", "--ranks=3")]
)
def test_large_data_and_long_runs_are_estimated_from_samples(planned, tmp_path, monkeypatch, overrides):
    # Sorted, so that the first rows say nothing of the others.
    lengths = np.sort(np.random.RandomState(0).randint(10, 100, 1500))
    data = write_lines(tmp_path / "rows.jsonl", token_rows(lengths.tolist(), prompt=5))
    settings = f"data={data}", "max_steps=null", "val_data=0.2", "tokenizer.max_seq_len=256", *overrides
    settings += ("--gpu=h100",)
    exact = planned(*settings)
    monkeypatch.setattr(workload, "_SAMPLE_ROWS", 400)
    monkeypatch.setattr(schedule, "_MAX_STEPS", 16)
    sampled = planned(*settings)
    assert "all 1,500 rows" in exact["assumptions"][0]
    assert "a random 400 of the 1,500 rows" in sampled["assumptions"][0]
    assert exact["tokens"] == pytest.approx(0.8 * lengths.sum(), rel=0.02)
    for key in ("steps", "tokens", "supervised_tokens", "hours"):
        assert sampled[key] == pytest.approx(exact[key], rel=0.06)
    assert sampled["parts"]["validation"]["flops"] == pytest.approx(
        exact["parts"]["validation"]["flops"], rel=0.08
    )


@pytest.mark.slow
@pytest.mark.parametrize(("family", "has_cache"), [("lfm2", True), ("openai-gpt", False)])
def test_a_student_that_cannot_pack_samples_in_whole_batches(planned, tmp_path, family, has_cache):
    fields = {"layer_types": ["conv", "full_attention"]} if has_cache else {}
    student = write_toy(tmp_path / "student", family, **fields)
    facts = "--document-length", 200, "--answer-length", 11
    speed = planned(f"student={student}", HUB_DATA, *facts, "dataset.packed=False", "on_policy.fraction=1")
    decode, prefill = (speed["parts"][f"sampling: {part}"]["flops"] for part in ("decode", "prefill"))
    # With no cache, each of the ten further tokens runs the whole sequence again.
    assert decode < prefill if has_cache else 10 * prefill < decode < 11 * prefill


@pytest.mark.slow
def test_what_makes_a_step_on_an_h100_slower_or_faster(planned):
    def seconds(*overrides):
        facts = "--document-length", 1024, "--tokens", "1M"
        return planned(*facts, *overrides, config="h100_8B_to_3B")["seconds_per_step"]

    plain = seconds()
    assert seconds("fp8_matmul=both") < seconds("fp8_matmul=teacher") < plain
    for slower in ("--document-length=8192", "teacher_model.quantize=nf4", "compile=False"):
        assert seconds(slower) > plain
    assert (
        plain
        < seconds("--ranks=8", "max_steps=1")
        < seconds("--ranks=16", "frozen_weights=shard", "max_steps=1")
    )


def test_decoding_reads_the_weights_for_each_token(planned):
    """With little bandwidth nothing else matters: Llama 3.2 3B has 3.21 billion weights of two bytes."""
    facts = "--document-length=120", "--answer-length=101", "--bandwidth=10", "--tokens=120", "val_data=null"
    settings = "on_policy.fraction=1", "dataset.packed=False", "on_policy.max_new_tokens=101"
    decode = planned(*facts, *settings, config="h100_8B_to_3B")["parts"]["sampling: decode"]
    with_capture = 100 + 4
    assert 3600 * decode["hours"] == pytest.approx(with_capture * 2 * 3.21e9 / (0.75 * 10e9), rel=0.02)


SERVER = "on_policy.url=http://127.0.0.1:8000"  # The planner never connects.
ONE_STEP = HUB_DATA, "--gpu=h100", "max_steps=1", "on_policy.fraction=1", "dtype=bf16", "guard.enabled=False"


def seconds_of(speed, part):
    return 3600 * speed["parts"].get(f"sampling: {part}", {"hours": 0})["hours"]


@pytest.mark.parametrize("sampler", ["on_policy.engine=local", "on_policy.engine=vllm", SERVER])
def test_a_long_sample_reads_its_own_cache_for_each_token(planned, sampler):
    def decoding(prompt):
        facts = f"--document-length={prompt + 2001}", "--answer-length=2001", "--bandwidth=1"
        settings = "tokenizer.max_seq_len=8192", "on_policy.max_new_tokens=2001", "dataset.packed=False"
        speed = planned(*facts, *ONE_STEP, *settings, "batch_size=1", "on_policy.overlap=False", sampler)
        return seconds_of(speed, "decode") / 2000

    # The toy caches a key and a value of 16 numbers in each of two layers.
    assert decoding(5000) - decoding(1000) == pytest.approx(4000 * 2 * 2 * 16 * 2 / 0.75e9, rel=0.01)


def test_a_step_waits_for_its_longest_sample(planned):
    def with_limit(limit):
        settings = "dataset.packed=False", "batch_size=9", f"on_policy.max_new_tokens={limit}"
        return planned("--document-length=220", "--answer-length=200", *ONE_STEP, *settings)

    alike, mixed = with_limit(200), with_limit(360)
    assert mixed["sampled_tokens"] == alike["sampled_tokens"]
    assert seconds_of(mixed, "decode") / seconds_of(alike, "decode") == pytest.approx(360 / 200, rel=0.1)


def test_a_server_samples_beside_training_and_gets_the_weights_first(planned, toys):
    def served(*overrides):
        facts = "--document-length=400", "--answer-length=300", "--bandwidth=0.01", "--ranks=2"
        return planned(*facts, *ONE_STEP, "on_policy.max_new_tokens=300", "batch_size=8", SERVER, *overrides)

    waiting, beside = served("on_policy.overlap=False"), served()
    sampling = seconds_of(waiting, "prefill") + seconds_of(waiting, "decode")
    training = waiting["seconds_per_step"] - sampling
    assert beside["seconds_per_step"] == pytest.approx(max(sampling, training), rel=0.01)
    wider = served("on_policy.overlap=False", "--server-gpus=4")
    assert 0.25 < seconds_of(wider, "decode") / seconds_of(waiting, "decode") < 0.6
    assert any("4 GPUs" in line and "not in the cost" in line for line in wider["assumptions"])

    weights = sum(x.numel() for x in weights_in(toys.student).values())
    whole = served(ALL_WEIGHTS)
    assert seconds_of(whole, "sending weights") == pytest.approx(2 * 2 * weights / 2e9)
    assert seconds_of(beside, "sending weights") < seconds_of(whole, "sending weights")


def test_given_facts_and_a_part_of_the_data_stand_for_all_of_it(planned, tmp_path):
    rows = token_rows([64] * 320, prompt=24)
    settings = "max_steps=null", "epochs=2", "batch_size=4", "--ranks=2", "tokenizer.max_seq_len=128"
    real = planned(f"data={write_lines(tmp_path / 'all.jsonl', rows)}", *settings)
    size = "--tokens", "20,480"
    part = planned(f"data={write_lines(tmp_path / 'part.jsonl', rows[:1])}", *settings, *size)
    told = planned(HUB_DATA, *settings, *size, "--document-length", 64, "--answer-length", 40)
    for speed in (part, told):
        assert (speed["tokens"], speed["steps"], speed["supervised_tokens"]) == (40_960, 40, 25_600)
        assert flops_of_steps(speed) == pytest.approx(flops_of_steps(real), rel=0.001)


def test_what_is_missing_is_named(planned, toys, tmp_path, capsys):
    speed = planned(HUB_DATA, "max_steps=null", "--price", "2")
    assert (speed["hours"], speed["tokens"], speed["cost"]) == (None, None, None)
    assert speed["cost_per_billion_tokens"] == pytest.approx(2 * 1e9 / speed["tokens_per_second"] / 3600)
    assert "with --tokens" in speed["note"]
    assert "for each billion tokens" in planned(HUB_DATA, "max_steps=null", as_json=False)
    assert planned(HUB_DATA, "max_steps=7")["steps"] == 7
    (broken := tmp_path / "broken.jsonl").write_text('{"text": "fine"}\n{"text": \n')
    assert "row 2" in planned(f"data={broken}")["note"]
    main(["plan", "--config", CONFIG, "--gpu", "96GB", "--price", "2", *toys.settings(tmp_path)])
    said = capsys.readouterr().out
    assert "No estimate of the time or the cost" in said
    assert "The run has 2 steps" in said


@pytest.mark.parametrize(
    ("option", "text", "each", "currency"),
    [
        ("--price", "2.49", 2.49, ""),
        ("--price", "$2.49/hr", 2.49, "$"),
        ("--price", "2,49 €", 2.49, "€"),
        ("--price", "USD 3", 3, "USD"),
        ("--price", "0,399", 0.399, ""),
        ("--total-price", "20", 5, ""),
    ],
)
def test_the_cost_is_for_all_gpus(planned, option, text, each, currency):
    speed = planned(HUB_DATA, "--ranks", 4, option, text)
    assert (speed["price_per_gpu_hour"], speed["currency"], speed["gpus"]) == (each, currency, 4)
    assert speed["cost"] == pytest.approx(speed["hours"] * 4 * each)
    assert sum(part["hours"] for part in speed["parts"].values()) == pytest.approx(speed["hours"])


def test_the_text_says_what_the_price_is_for(planned):
    arguments = HUB_DATA, "max_steps=null", "--tokens", "2B", "--ranks", 4, "--price", "$2.5"
    cost = planned(*arguments)["cost"]
    assert f"${cost:,.2f} for the run, at $2.50 an hour for one GPU, which is $10.00 for all 4." in planned(
        *arguments, as_json=False
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--price", ".49"], "what the shell left of a price such as $2.49"),
        (["--price", "bash.50"], "is not a price"),
        (["--price", "1,200"], "may mean 1200 or 1.200"),
        (["--price", "0"], "above 0"),
        (["--price", "nan"], "is not a price"),
        (["--price", "2", "--total-price", "16"], "not allowed with"),
        (["--tokens", "1.5"], "is not a whole number"),
        (["--tflops", "inf"], "is not a number above 0"),
        (["--document-length", "600"], "cuts every document at 512"),
        (["--document-length", "50", "--answer-length", "50"], "includes the prompt"),
    ],
)
def test_bad_options_are_refused(planned, capsys, arguments, message):
    with pytest.raises(SystemExit):
        planned(*arguments)
    assert message in capsys.readouterr().err


def test_a_slow_plan_shows_progress_and_keeps_stdout_clean(planned, toys, tmp_path, capsys, monkeypatch):
    simulate, shown = command.simulate, []

    def slow(config, hardware, report):
        report("simulating 2 packs")
        deadline = time.monotonic() + 30
        while not any("2 packs" in text for text in shown) and time.monotonic() < deadline:
            time.sleep(0.02)
            shown.append(capsys.readouterr().err)
        return simulate(config, hardware)

    monkeypatch.setattr(command, "simulate", slow)
    monkeypatch.setattr(command, "_SECONDS_BETWEEN_REPORTS", 0.01)
    assert planned(HUB_DATA)["steps"] == 2
    assert re.search(r"^Planning: simulating 2 packs \(\d+ s\)\n", "".join(shown), re.MULTILINE)


def test_rounding_is_paid_once_a_step_and_calibration_once_a_run(planned, tmp_path):
    student = write_toy(tmp_path / "student", intermediate_size=64)
    settings = (f"student={student}", ALL_WEIGHTS, "qat={scheme: q4_0, calibration_tokens: 1000}")
    once, accumulated, longer = (
        planned(*settings, other)["parts"]
        for other in ("seed=0", "gradient_accumulation_steps=2", "max_steps=4")
    )
    assert accumulated["rounding"]["hours"] == pytest.approx(once["rounding"]["hours"])
    assert longer["rounding"]["hours"] == pytest.approx(2 * once["rounding"]["hours"])
    assert longer["calibration"]["hours"] == pytest.approx(once["calibration"]["hours"])
