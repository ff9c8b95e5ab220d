import json
import re
from unittest import mock

import pytest
import torch
import transformers
from support.processes import REPOSITORY
from support.runs import CONFIG, chat
from support.templates import FOLDER

from tt_ext.attention.varlen import SUPPORTS_GQA
from tt_ext.cli import main
from tt_ext.config.loading import load_config
from tt_ext.config.shipped import shipped_configs
from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy
from tt_ext.planner.hardware import GIB, hardware_for
from tt_ext.planner.known_models import KNOWN
from tt_ext.planner.plan import PlanOptions, make_plan
from tt_ext.stages.configs import Stages
from tt_ext.stages.plan import plan_stages
from tt_ext.training import on_policy
from tt_ext.training.step import TrainingStep

# A plan takes 10 to 20 seconds.
PLANNED_IN_CI = ("h100_8B_to_3B",)
FOR_GPUS = [
    pytest.param(name, marks=() if name in PLANNED_IN_CI else pytest.mark.soak)
    for name in shipped_configs()
    if not name.startswith("cpu_")
]


@pytest.mark.slow
@pytest.mark.parametrize("name", FOR_GPUS)
def test_it_fits_its_gpu_with_no_network_and_uses_it_as_the_docs_say(name):
    config = load_config(name)
    if config.prune.is_asked_for:
        plan = plan_stages(Stages.load(name), PlanOptions(config.sized_for.gpu)).stages["distill"]
    else:
        plan = make_plan(config, hardware_for(config, config.sized_for.gpu), look_for_spare=False)
    assert plan.fits
    assert plan.footprint.peak > 0.6 * plan.hardware.budget
    table = (REPOSITORY / "docs/gpus.md").read_text()
    on_null_gpu, stated = re.search(rf"`{name}`.*\| ([^|]+) \| ([\d.]+) of ", table).groups()
    planned = plan.footprint.peak / GIB
    # With torch 2.11, varlen attention needs more.
    assert planned == pytest.approx(float(stated), rel=0.01 if SUPPORTS_GQA else 0.06)
    if name == "h100_8B_to_4B" and planned < float(on_null_gpu) <= min(
        1.01 * planned, plan.hardware.budget / GIB
    ):
        pytest.xfail("The planner is up to 1% too low for this config, as docs/gpus.md says.")
    assert float(on_null_gpu) <= planned <= 1.1 * float(on_null_gpu)


@pytest.mark.slow
@pytest.mark.parametrize("name", shipped_configs())
def test_it_takes_two_steps_with_toys_of_its_family(run, tmp_path, monkeypatch, name):
    monkeypatch.setenv("TORCH_COMPILE_BACKEND", "eager")
    config = load_config(name)
    sizes = {"intermediate_size": 64} if config.qat.scheme else {}  # whole blocks of 32
    pair = [
        f"{role}={write_toy(tmp_path / role, KNOWN[getattr(config, role)]['model_type'], seed, **sizes)}"
        for seed, role in enumerate(("student", "teacher"))
    ]
    rows = [{"question": f"Is {n} odd?", "answer": "It may be."} for n in range(4)]
    # Compiling is slow, so only fp16 is compiled here. The null GPU compiles the other configs.
    eager = [] if config.dtype == "fp16" else ["compile=False"]
    output = run(*pair, run.data(rows), "device=cpu", "on_policy.max_new_tokens=8", *eager, config=name)
    assert output.column("skipped") == [False, False]
    assert all(x.isfinite().all() for x in output.weights.values())


def test_the_reasoning_config_trains_on_the_reasoning_and_then_lets_the_student_think(run, monkeypatch):
    prompts, complete_all = [], on_policy.complete_all

    def recording(generator, requests, params):
        prompts.extend(tokenizer.decode(request.tokens) for request in requests)
        return complete_all(generator, requests, params)

    monkeypatch.setattr(on_policy, "complete_all", recording)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.toys.student)
    trace = "<think>\nTwo and two make four.\n</think>\n\nIt is 4."
    # The columns of the config's own data, of which only `messages` has the reasoning.
    row = {"problem": "2+2?", "solution": "Add.", "answer": "4", "generations": [trace]} | chat("2+2?", trace)
    settings = f"tokenizer.chat_template={FOLDER / 'qwen3.jinja'}", "on_policy.max_new_tokens=8"
    output = run(
        run.data([row]), *settings, "device=cpu", "compile=False", config="h100_qwen3_32B_to_4B_reasoning"
    )
    assert output.column("on_policy") == [None, True]
    assert output.column("tokens")[0] == len(tokenizer.encode(f"{trace}<|im_end|>"))
    assert set(prompts) == {"<|im_start|>user\n2+2?<|im_end|>\n<|im_start|>assistant\n"}


@pytest.mark.soak
def test_the_advice_for_a_smaller_gpu_makes_it_fit(toys, tmp_path, capsys):
    settings = toys.settings(
        tmp_path, "tokenizer.max_seq_len=8192", "batch_size=64", "kd_loss.chunk_size=65536"
    )

    def plan(*overrides):
        main(["plan", "--config", CONFIG, "--gpu", "2GiB", "--tflops=100", "--json", *settings, *overrides])
        return json.loads(capsys.readouterr().out)

    before = plan()
    assert not before["fits"]
    after = plan(*before["advice"]["overrides"])
    assert after["fits"]
    assert (after["peak"], after["tokens"]) == (before["advice"]["peak"], before["tokens"])
    assert before["speed_estimate"] == after["speed_estimate"] | {"subject": mock.ANY}
    assert "the changes that make it fit" in before["speed_estimate"]["subject"]


@pytest.mark.soak
def test_advice_that_cuts_documents_says_so_and_keeps_no_needless_saving(toys, tmp_path):
    # A simulation's time grows with the tokens, and a wide student overflows with fewer of them.
    wide = f"student={write_toy(tmp_path / 'wide', intermediate_size=8192)}"
    settings = toys.settings(tmp_path, "tokenizer.max_seq_len=16384", "enable_activation_checkpointing=True")
    config = load_config(CONFIG, [*settings, wide])
    plan = make_plan(config, hardware_for(config, "2GiB"))
    assert f"no document may then have over {plan.advice.cuts_at:,} tokens" in plan.hint
    assert [x.partition("=")[0] for x in plan.advice.overrides] == [
        "tokenizer.max_seq_len",
        "gradient_accumulation_steps",
    ]


def test_a_kv_cache_that_is_too_large_is_met_with_fewer_samples_at_once(toys, tmp_path):
    sampling = "on_policy={fraction: 0.5, batch_size: 2048}"
    config = load_config(
        CONFIG, toys.settings(tmp_path, "tokenizer.max_seq_len=2048", "batch_size=2", sampling)
    )
    plan = make_plan(config, hardware_for(config, "2GiB"))
    assert not plan.fits
    assert plan.advice.overrides == ["on_policy.batch_size=1024"]


def test_each_sampler_gets_the_memory_that_it_would_take(toys, tmp_path):
    def planned(*overrides):
        sampling = "on_policy={fraction: 1, max_new_tokens: 2048, batch_size: 40000}"
        settings = toys.settings(tmp_path, "tokenizer.max_seq_len=4096", "dtype=bf16", sampling, *overrides)
        config = load_config(CONFIG, settings)
        return config, make_plan(config, hardware_for(config, "12GiB"), look_for_spare=False)

    # At 128 bytes a token, all the slots would take 19.5 GiB. The sampler makes do with 70% of what is free.
    config, own = planned()
    assert own.fits
    assert own.footprint.cache_tokens == pytest.approx(0.7 * 12 * GIB / 128, rel=0.01)
    assert 0.7 * 12 * GIB < own.footprint.peak < 0.8 * 12 * GIB
    assert own.footprint.samples_at_once(config) == pytest.approx(0.7 * 12 * GIB / 128 / 3072, rel=0.01)
    served, beside = (planned(x)[1].footprint for x in ("on_policy.url=http://x", "on_policy.engine=vllm"))
    assert "sampling" not in served.parts
    assert beside.peak == served.peak + 2 * GIB < 3 * GIB


@pytest.mark.soak
def test_running_out_of_memory_ends_with_advice(run, monkeypatch):
    monkeypatch.setattr(
        TrainingStep, "accumulate_gradients", lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    with pytest.raises(
        UserError, match=r"(?s)ran out of memory.*add batch_size=\d gradient_accumulation_steps"
    ):
        run("batch_size=2")
