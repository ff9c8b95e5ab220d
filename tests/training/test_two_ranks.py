"""FSDP2 on gloo. One launch makes every run, and each test looks at one of them."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from support import exports, hf_oracle, oracle, other_tokenizers
from support.families import write_tiny
from support.harness_tasks import write_tasks
from support.jobs import score_tasks
from support.processes import on_two_ranks
from support.runs import (
    ALL_WEIGHTS,
    CONFIG,
    PLAIN_SGD,
    Output,
    Runner,
    Toys,
    assert_same_weights,
    demo_chats,
    edit_weights,
    inject,
    weights_in,
    write_lines,
)
from support.stock import stock_config

from tt_ext.answers.evaluate import evaluate
from tt_ext.answers.generate import generate
from tt_ext.cli import main
from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy
from tt_ext.training import distill
from tt_ext.training.replay import replay

pytestmark = pytest.mark.slow

ROWS = demo_chats(7)
SGD = (*PLAIN_SGD, "optimizer.lr=0.1", "optimizer.momentum=0.9")
ONE_STEP = (*PLAIN_SGD, ALL_WEIGHTS, "max_steps=1", "dataset.packed=False")
SAMPLING = "on_policy={fraction: 0.5, max_new_tokens: 40, batch_size: 2}"
COPYING = (*SGD, "on_policy={fraction: 1, max_new_tokens: 6}", "dataset.packed=False", "max_steps=1")
ANSWERING = ("generate.samples=2", "generate.keep_unfinished=True", "frozen_weights=shard")
# Seven validation documents, so one rank has a document less to score.
HARMFUL = (
    ALL_WEIGHTS,
    SAMPLING,
    "optimizer.maximize=True",
    "optimizer.lr=0.002",
    "val_data=0.09",
    "max_steps=3",
)
LIKE_ONE_RANK = {
    "lora": (*SGD, "gradient_accumulation_steps=2", "val_data=0.2", "clip_grad_norm=0.05"),
    "checkpointed": (*SGD, ALL_WEIGHTS, "enable_activation_checkpointing=True"),
    "kept_gathered": (*SGD, "fsdp_reshard_after_forward=False", "fsdp_cpu_offload=True"),
    "nf4": (*SGD, "teacher_model.quantize=nf4"),
    "int8": (*SGD, "teacher_model.quantize=int8"),
    "qlora_dora": (*SGD, "model.quantize=nf4", "model.use_dora=True", "enable_activation_checkpointing=True"),
    "on_policy": (*SGD, SAMPLING, "max_steps=4"),
    "own_teacher": (
        *SGD,
        SAMPLING,
        "teacher=${student}",
        "teacher_prompt=Be brief.",
        "model.train_tokens=[2]",
    ),
    "token_rows": (*SGD, "model.train_tokens=[2]", SAMPLING, "gradient_accumulation_steps=2"),
}
# Each rank has the micro-batches that one rank would, so bf16 rounds alike and only the sums can differ.
IN_BF16 = (*SGD, "dtype=bf16", "export_dtype=fp32", "max_steps=1", "optimizer.lr=0.01")
QDORA = ("model.use_dora=True", "model.quantize_base=True")
MASTER_WEIGHTS = {
    "bf16_lora": (*IN_BF16, "model.train_tokens=[2]"),
    "bf16_qlora": (*IN_BF16, "model.quantize=int8", "model.train_tokens=[2]"),
    "bf16_all": (*IN_BF16, ALL_WEIGHTS, "enable_activation_checkpointing=True", "fsdp_cpu_offload=True"),
}
FROM_BF16 = {
    "rounded_dora": ("model.use_dora=True", "model.train_tokens=[2]"),
    "rounded_all": (*IN_BF16, ALL_WEIGHTS),
}
QUANTIZED_IN_HALF = {
    f"{scheme}_{dtype}": (f"teacher_model.quantize={scheme}", f"dtype={dtype}", "max_steps=1")
    for scheme, dtype in [("int8", "bf16"), ("nf4", "bf16"), ("fp8", "bf16"), ("int8", "fp16")]
}

# The teacher has another tokenizer. With one row, rank 1 has no document.
ALIGNED = {
    "aligned": (*SGD, "teacher_alignment=bytes", SAMPLING, "on_policy.max_new_tokens=8", "val_data=0.1"),
    "aligned_idle": (*ONE_STEP, "teacher_alignment=bytes"),
}

# On transformers' modules: a dense model, a mixture of experts, a recurrent hybrid, and one that runs unpacked.
HF_FAMILIES = ("gemma2", "qwen3_moe", "lfm2", "bloom")
# Rank 0 gets two documents that cannot share a pass, and rank 1 gets one.
HF_STEP = (*ONE_STEP, "batch_size=2", "shuffle=False", "enable_activation_checkpointing=True")
HF_LIKE_ONE_RANK = {
    "lfm2": (*SGD, SAMPLING, "model.train_tokens=[2]", "val_data=0.1", "on_policy.max_new_tokens=6"),
    "qwen3_moe": (*IN_BF16, "model.quantize=nf4", "teacher_model.quantize=int8"),
    "gemma2": (*IN_BF16, ALL_WEIGHTS),
}
# In order, rank 1 gets only rows of the teacher "code", and rank 0 none of them.
ROUTED = [
    row | {"teacher_id": name} for row, name in zip(ROWS, ("math", "code", "teacher", "code"), strict=False)
]
ROUNDED = {
    "qat_calibrated": (
        *SGD,
        ALL_WEIGHTS,
        "qat={scheme: w4a16, calibration_tokens: 1200}",
        "optimizer.lr=1e-4",
    ),
    "qat_all": (*SGD, ALL_WEIGHTS, "qat.scheme=q4_0", "val_data=0.2", "fsdp_cpu_offload=True"),
    "qat_lora": (
        *SGD,
        "qat.scheme=nvfp4",
        "model.train_tokens=[2, 399]",
        SAMPLING,
        "on_policy.max_new_tokens=6",
    ),
}
SHARDED = "frozen_weights=shard"
REPLICATED = {
    f"{name}_replicated": name
    for name in ("token_rows", "own_teacher", "qlora_dora", "bf16_lora", "more_lfm2", "routed", "qat_lora")
}


@dataclass
class Launch:
    """Each job's output folder is an attribute, which fails the test that reads it if the job crashed."""

    root: Path
    said: str
    failures: dict[str, str]

    def check(self, job):
        assert job not in self.failures, f"The job {job} failed:\n{self.failures[job]}"

    def __getattr__(self, job):
        if job.startswith("_"):
            raise AttributeError(job)
        self.check(job)
        return Output(self.root / job)


@pytest.fixture(scope="module")
def ran(toys, tmp_path_factory):
    root = tmp_path_factory.mktemp("two_ranks")
    seven, one = (f"data={write_lines(root / f'{n}.jsonl', ROWS[:n])}" for n in (7, 1))
    copies = [ROWS[0] | {"teacher_prompt": f"Give {n % 3} reasons."} for n in range(8)]
    untied = write_toy(root / "untied", "qwen3", vocab_size=401)
    Runner(toys, root)(*SGD, "batch_size=2", into="from_one_rank")
    cache = f"teacher_cache={root / 'cache'}"
    runs = {name: ("distill", *settings) for name, settings in LIKE_ONE_RANK.items()} | {
        "oracle": ("distill", *ONE_STEP, seven, "batch_size=2", "gradient_accumulation_steps=2"),
        "idle_rank": ("distill", *ONE_STEP, one),
        "copies": ("distill", *COPYING, f"data={write_lines(root / 'copies.jsonl', copies)}", "batch_size=4"),
        "idle_sampler": ("distill", one, SAMPLING, "on_policy.fraction=1"),
        "untied": ("distill", *ONE_STEP, seven, "batch_size=4", f"student={untied}"),
        "fp16": ("distill", *ONE_STEP, seven, "batch_size=4", "dtype=fp16"),
        "from_one_rank": ("distill", *SGD, "max_steps=4", "resume_from_checkpoint=True"),
        "to_one_rank": ("unlike", *SGD),
        "building": ("cache", cache),
        "cached": ("distill", *SGD, cache),
        "incident": ("distill", inject("poisoned_document", step=2, rank=1), "batch_size=2"),
        "fatal": ("expect_stop", inject("gradient_inf", rank=1), "guard.fatal=True"),
        "harmful": ("expect_stop", *HARMFUL),
    }
    runs |= {name: ("cudas_copy", *settings) for name, settings in QUANTIZED_IN_HALF.items()}
    for name, settings in MASTER_WEIGHTS.items():
        runs[name] = ("cudas_copy", *settings, f"student={untied}", "gradient_accumulation_steps=2")
    half = shutil.copytree(untied, root / "half")
    edit_weights(half, lambda weights: weights.update({name: x.bfloat16() for name, x in weights.items()}))
    for name, settings in FROM_BF16.items():
        runs[name] = ("distill", *settings, f"student={half}")
    three = f"data={write_lines(root / '3.jsonl', hf_oracle.ROWS)}"
    for family in HF_FAMILIES:
        models = [
            f"{role}={write_tiny(root / role / family, family, seed)}"
            for seed, role in enumerate(("student", "teacher"))
        ]
        runs[family] = ("distill", *HF_STEP, three, *models)
        if family in HF_LIKE_ONE_RANK:
            runs[f"more_{family}"] = ("cudas_copy", *HF_LIKE_ONE_RANK[family], *models)
    other = other_tokenizers.write_checkpoint(root / "other", other_tokenizers.sentencepiece(380, seed=1))
    for (name, settings), data in zip(ALIGNED.items(), (seven, one), strict=True):
        runs[name] = ("distill", *settings, data, f"teacher={other}")
    routed = f"data={write_lines(root / 'routed.jsonl', ROUTED)}"
    named = (f"teachers.math={root / 'teacher/lfm2'}", f"teachers.code={root / 'teacher/gemma2'}")
    runs["routed"] = ("distill", *HF_STEP, routed, *named)
    runs["routed_samples"] = ("distill", *SGD, SAMPLING, "on_policy.max_new_tokens=6", routed, *named)
    blocks_of_32 = write_toy(root / "blocks_of_32", intermediate_size=64, vocab_size=401)
    runs |= {name: ("distill", *settings, f"student={blocks_of_32}") for name, settings in ROUNDED.items()}
    runs["idle_unpacked"] = (*runs["bloom"], one)
    for name, like in REPLICATED.items():
        runs[name] = (*runs[like], "frozen_weights=auto")
    # Toys would be replicated, and sharding them is the harder case.
    jobs = {
        name: (recipe, CONFIG, toys.settings(root / name, SHARDED, *rest))
        for name, (recipe, *rest) in runs.items()
    }
    jobs["evaluation"] = ("evaluate", CONFIG, toys.settings(root / "lora", *LIKE_ONE_RANK["lora"]))
    jobs["answers"] = (
        "generate",
        CONFIG,
        toys.settings(root, *ANSWERING, f"generate.output={root}/two.jsonl"),
    )
    jobs["tasks"] = ("tasks", toys.student, write_tasks(root / "tasks"), root / "two")
    jobs["stock"] = ("distill", stock_config(root / "stock", toys), [*SGD, SHARDED, "max_steps=2"])
    wide = Toys(write_toy(root / "wide", hidden_size=256, intermediate_size=256, head_dim=128), toys.teacher)
    jobs["qdora"] = ("distill", stock_config(root / "qdora", wide), [*IN_BF16, *QDORA, SHARDED])
    # Every other job runs after this crash, so each test also shows that a crash fails only its own job.
    return Launch(root, *on_two_ranks({"crash": ("crash",)} | jobs, root))


def test_a_crash_fails_the_tests_of_its_own_job(ran):
    with pytest.raises(AssertionError, match="The job crash failed"):
        ran.check("crash")


def test_gradient_is_that_of_float64(ran, toys):
    oracle.assert_took_step(ran.oracle, toys.student, oracle.step(toys.student, toys.teacher, ROWS))


def test_a_rank_with_nothing_to_supervise_adds_nothing(ran, toys):
    oracle.assert_took_step(ran.idle_rank, toys.student, oracle.step(toys.student, toys.teacher, ROWS[:1]))


@pytest.mark.parametrize("job", ["routed", "routed_replicated"])
def test_a_rank_with_no_row_for_some_teacher_gives_the_mean_over_all_tokens(ran, toys, job):
    folders = {
        "teacher": toys.teacher,
        "math": ran.root / "teacher/lfm2",
        "code": ran.root / "teacher/gemma2",
    }
    oracle.assert_took_step(
        getattr(ran, job), toys.student, oracle.routed_step(toys.student, folders, ROUTED)
    )
    assert ran.routed_samples.column("on_policy") == [None, True]


def test_untied_head_with_rows_that_do_not_divide(ran, toys):
    student = ran.root / "untied"
    expected = oracle.step(student, toys.teacher, ROWS, shared_vocab_size=400)
    oracle.assert_took_step(ran.untied, student, expected)


@pytest.mark.parametrize("family", HF_FAMILIES)
def test_transformers_modules_give_their_own_gradient(ran, family):
    by_rank = [hf_oracle.ROWS[0::2], hf_oracle.ROWS[1::2]]
    models = (ran.root / role / family for role in ("student", "teacher"))
    hf_oracle.assert_took_step(getattr(ran, family), *models, by_rank)


def test_a_rank_with_no_document_keeps_step_with_one_that_runs_them_unpacked(ran):
    models = (ran.root / role / "bloom" for role in ("student", "teacher"))
    hf_oracle.assert_took_step(ran.idle_unpacked, *models, [ROWS[:1]])


@pytest.mark.parametrize("family", HF_LIKE_ONE_RANK)
def test_transformers_modules_train_as_on_one_rank(ran, run, family):
    models = [f"{role}={ran.root / role / family}" for role in ("student", "teacher")]
    alone = run(*HF_LIKE_ONE_RANK[family], *models, "gradient_accumulation_steps=2")
    together = getattr(ran, f"more_{family}")
    assert together.column("loss") == pytest.approx(alone.column("loss"), rel=1e-4)
    assert_same_weights(alone, together, 1e-4)


def test_rounding_does_not_depend_on_the_number_of_ranks(ran, run):
    main(["export", str(ran.rounded_dora.folder), "--to", str(run.root / "model")])
    together = ran.rounded_dora.folder / "final/model.safetensors"
    assert (run.root / "model/model.safetensors").read_bytes() == together.read_bytes()
    alone = run(*FROM_BF16["rounded_all"], f"student={ran.root / 'half'}", "gradient_accumulation_steps=2")
    assert_same_weights(alone, ran.rounded_all, 1e-5)  # Other offsets would differ by about 1e-3.


@pytest.mark.parametrize("name", ROUNDED)
def test_each_rank_quantizes_its_shard_as_one_rank_does_the_whole(ran, run, name):
    alone = run(*ROUNDED[name], f"student={ran.root / 'blocks_of_32'}", "batch_size=2")
    assert getattr(ran, name).column("loss") == pytest.approx(alone.column("loss"), rel=1e-4)


def test_two_ranks_write_the_quantized_files_that_one_process_does(ran, tmp_path):
    file, folder = ran.qat_all.folder / "final.gguf", ran.qat_lora.folder / "final"
    for written, name in ((file, "model.gguf"), (folder, "model")):
        main(["export", str(written.parent), "--to", str(tmp_path / name)])
    assert (tmp_path / "model.gguf").read_bytes() == file.read_bytes()
    assert (tmp_path / "model/model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()
    found = exports.read_by_transformers(file, ran.root / "blocks_of_32").state_dict()
    torch.testing.assert_close(found, ran.qat_all.weights, atol=0, rtol=0)


def test_fp16_keeps_master_weights(ran, toys):
    oracle.assert_took_step(ran.fp16, toys.student, oracle.step(toys.student, toys.teacher, ROWS), 0.01)


@pytest.mark.parametrize("name", LIKE_ONE_RANK)
def test_equals_one_rank_with_twice_the_batch(ran, run, name):
    alone, together = run(*LIKE_ONE_RANK[name], "batch_size=2"), getattr(ran, name)
    assert_same_weights(alone, together, 1e-6)
    assert together.column("tokens") == alone.column("tokens")
    assert together.column("loss") == pytest.approx(alone.column("loss"), rel=1e-5)
    torch.testing.assert_close(together.validations, alone.validations, rtol=1e-5, atol=0)


@pytest.mark.parametrize(("name", "rows"), list(zip(ALIGNED, (7, 1), strict=True)))
def test_a_teacher_with_another_tokenizer_teaches_as_on_one_rank(ran, run, name, rows):
    alone = run(
        *ALIGNED[name], f"data={ran.root / f'{rows}.jsonl'}", f"teacher={ran.root / 'other'}", "batch_size=2"
    )
    together = getattr(ran, name)
    assert together.column("kd_loss") == pytest.approx(alone.column("kd_loss"), rel=1e-5)
    assert together.column("aligned") == alone.column("aligned")
    assert_same_weights(alone, together, 1e-5)


@pytest.mark.parametrize("name", REPLICATED)
def test_replicating_frozen_weights_changes_no_result(ran, name):
    replicated, sharded = getattr(ran, name), getattr(ran, REPLICATED[name])
    assert "Each rank holds all frozen weights" in ran.said
    assert replicated.column("loss") == pytest.approx(sharded.column("loss"), rel=1e-6)
    assert_same_weights(replicated, sharded, 1e-6)


@pytest.mark.parametrize("name", QUANTIZED_IN_HALF)
def test_a_quantized_teacher_survives_cudas_all_gather(ran, run, name):
    alone = run(*QUANTIZED_IN_HALF[name], "gradient_accumulation_steps=2")
    assert getattr(ran, name).column("kd_loss") == pytest.approx(alone.column("kd_loss"), rel=1e-6)


@pytest.mark.parametrize("name", MASTER_WEIGHTS)
def test_bf16_gradients_are_summed_and_applied_in_fp32(ran, run, name):
    student = ran.root / "untied"
    alone = run(*MASTER_WEIGHTS[name], f"student={student}", "gradient_accumulation_steps=4")
    together = getattr(ran, name)
    assert together.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=1e-4)
    assert_same_weights(alone, together, 1e-5)


@pytest.mark.parametrize("name", ["token_rows", "bf16_lora"])
def test_token_rows_train_though_there_are_fewer_than_ranks(ran, toys, name):
    before = weights_in(toys.student if name == "token_rows" else ran.root / "untied")
    for key in before.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        start = before[key].bfloat16() if name == "bf16_lora" else before[key]
        assert (getattr(ran, name).weights[key] != start).any(1).nonzero().tolist() == [[2]]


def test_a_quantized_stock_student_with_dora_shards_in_bf16(ran, toys, tmp_path):
    config = stock_config(tmp_path, Toys(ran.root / "wide", toys.teacher))
    distill(config, [*IN_BF16, *QDORA, "gradient_accumulation_steps=2"])
    together, alone = (weights_in(folder / "out/adapter") for folder in (ran.qdora.folder, tmp_path))
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-5)


def test_a_rank_with_no_prompt_does_not_hang_the_sampler(ran):
    assert ran.idle_sampler.column("completions") == [1, 1]


def test_copies_of_a_prompt_get_the_samples_of_one_rank(ran, run):
    assert_same_weights(ran.copies, run(*COPYING, f"data={ran.root / 'copies.jsonl'}", "batch_size=8"), 1e-6)


def test_ranks_may_choose_unlike_attention(ran):
    ran.check("to_one_rank")
    assert "Attention for the student on rank 1: the back end of GPU 1" in ran.said


def test_a_run_resumes_on_another_number_of_ranks(ran, run):
    straight = run(*SGD, "batch_size=2", "max_steps=4")
    assert_same_weights(ran.from_one_rank, straight, 1e-6)
    shutil.copytree(ran.to_one_rank.folder, run.root / "on")
    resumed = run(*SGD, "batch_size=2", "max_steps=4", "resume_from_checkpoint=True", into="on")
    assert_same_weights(resumed, straight, 1e-6)


def test_a_cache_from_two_ranks_serves_any_number(ran, run):
    live = run(*SGD, "batch_size=2")
    assert_same_weights(ran.cached, live, 1e-6)
    assert_same_weights(run(*SGD, "batch_size=2", f"teacher_cache={ran.root / 'cache'}"), live, 1e-6)


def test_an_incident_from_two_ranks_replays_in_one_process(ran):
    record = ran.incident.incident(2)
    assert {entry["rank"] for entry in record["documents"]} == {0, 1}
    diagnosis = replay(ran.incident.folder / "incidents/step_2")
    assert diagnosis.documents == record["injected_into"] == record["blamed"]
    assert diagnosis.first_bad_module.rank == 1


def test_all_ranks_stop_for_a_fault_that_one_saw(ran):
    assert "Stopped: The guard stopped the run at step 1" in ran.said
    assert ran.fatal.incident(1)["symptoms"]["ranks_with_bad_gradient"] == [1]


def test_all_ranks_refuse_a_harmed_student_with_the_scores_of_one_rank(ran, run):
    with pytest.raises(UserError, match="training made the student worse") as caught:
        run(*HARMFUL, "batch_size=2")
    assert f"Stopped: {str(caught.value).splitlines()[0]}" in ran.said
    assert not (ran.harmful.folder / "final").exists()


def test_evaluation_equals_that_of_one_rank(ran, toys):
    ran.check("evaluation")
    file = ran.lora.folder / "evaluation.json"
    together = json.loads(file.read_text())
    evaluate(load_config(CONFIG, toys.settings(ran.lora.folder, *LIKE_ONE_RANK["lora"])))
    alone = json.loads(file.read_text())
    torch.testing.assert_close(together["scores"], alone["scores"], rtol=1e-5, atol=1e-7)
    assert together["answers"] == alone["answers"]
    assert together["generations"] == alone["generations"]


def test_the_teachers_answers_equal_those_of_one_rank(ran, toys):
    ran.check("answers")
    generate(
        load_config(CONFIG, toys.settings(ran.root, *ANSWERING, f"generate.output={ran.root}/one.jsonl"))
    )
    assert (ran.root / "two.jsonl").read_text() == (ran.root / "one.jsonl").read_text()


def test_task_scores_equal_those_of_one_rank(ran, toys):
    ran.check("tasks")
    score_tasks(toys.student, write_tasks(ran.root / "tasks"), ran.root / "one")
    alone, *ranks = (json.loads((ran.root / f"{x}.json").read_text()) for x in ("one_0", "two_0", "two_1"))
    assert ranks[0] == ranks[1]
    together, alone = ({name: x[2:] for name, x in scores.items()} for scores in (ranks[0], alone))
    torch.testing.assert_close(together, alone, rtol=1e-5, atol=0)


def test_stock_builders_and_checkpointers_shard(ran, toys, tmp_path):
    distill(stock_config(tmp_path, toys), [*SGD, "max_steps=2", "batch_size=2"])
    together, alone = (weights_in(folder / "out/final") for folder in (ran.stock.folder, tmp_path))
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-6)
