"""HSDP on four gloo ranks, as two nodes of two, against one rank. One launch makes every run."""

import json
import shutil

import pytest
from support.processes import TORCHRUN, execute
from support.runs import ALL_WEIGHTS, CONFIG, PLAIN_SGD, Output, Runner, assert_same_weights, inject

from tt_ext.training.replay import replay

pytestmark = pytest.mark.soak

COMMON = (
    *PLAIN_SGD,
    "optimizer.lr=0.1",
    "optimizer.momentum=0.9",
    "clip_grad_norm=0.05",
    "gradient_accumulation_steps=2",
    "tokenizer.max_seq_len=256",
)
ALONE = (*COMMON, "batch_size=4")
HSDP = ("fsdp_shard_size=2", "frozen_weights=shard")
RESUMED = ("resume_from_checkpoint=True", "max_steps=3")
POISONED = inject("poisoned_document", step=2, rank=3)
JOBS = {
    "all_weights": (*HSDP, ALL_WEIGHTS),
    "kept_gathered": ("fsdp_shard_size=2", "frozen_weights=replicate", ALL_WEIGHTS, *RESUMED),
    "no_sharding": ("fsdp_shard_size=1", "frozen_weights=replicate", "max_steps=4"),
    "incident": (*HSDP, POISONED, "model.use_dora=True", "teacher_model.quantize=int8"),
}


@pytest.fixture(scope="module")
def ran(toys, tmp_path_factory):
    root = tmp_path_factory.mktemp("hsdp")
    Runner(toys, root)(*ALONE, ALL_WEIGHTS, "max_steps=1", into="kept_gathered")
    jobs = {
        name: ("expect_stop", CONFIG, toys.settings(root / name, *COMMON, *rest))
        for name, rest in JOBS.items()
    }
    (root / "jobs.json").write_text(json.dumps(jobs))
    said = execute([*TORCHRUN, "--nproc_per_node=4", "-m", "support.outage", root / "jobs.json"])
    assert "sharded over each of 2 groups of 2 (HSDP)" in said
    assert said.count("Stopped: ") == said.count("Stopped: The last rank has lost the teacher") == 1
    return {name: Output(root / name) for name in jobs}


@pytest.mark.parametrize(
    ("name", "settings"),
    [("all_weights", [ALL_WEIGHTS]), ("kept_gathered", [ALL_WEIGHTS, "max_steps=3"])],
)
def test_the_norm_the_clipping_and_the_export_are_those_of_one_rank(ran, run, name, settings):
    """`kept_gathered` starts from one rank's checkpoint."""
    alone, together = run(*ALONE, *settings), ran[name]
    assert min(alone.column("grad_norm")) > 0.05
    for column in ("loss", "grad_norm"):
        assert together.column(column) == pytest.approx(alone.column(column), rel=1e-5)
    assert_same_weights(alone, together, 1e-6)


def test_its_checkpoint_resumes_on_one_rank(ran, run):
    shutil.copytree(ran["all_weights"].folder, run.root / "on")
    resumed = run(*ALONE, ALL_WEIGHTS, *RESUMED, into="on")
    assert_same_weights(resumed, ran["kept_gathered"], 1e-6)


def test_all_ranks_save_and_stop_when_one_loses_the_teacher(ran, run):
    assert ran["no_sharding"].column("step") == [1, 2, 3]
    shutil.copytree(ran["no_sharding"].folder, run.root / "on")
    resumed = run(*ALONE, "resume_from_checkpoint=True", "max_steps=4", into="on")
    straight = run(*ALONE, "max_steps=4")
    assert resumed.column("grad_norm") == pytest.approx(straight.column("grad_norm"), rel=1e-5)
    assert_same_weights(resumed, straight, 1e-6)


def test_a_fault_in_one_replica_is_skipped_by_all_and_replays(ran, run):
    together = ran["incident"]
    assert together.column("skipped") == [False, True]
    first_step = run(*ALONE, "model.use_dora=True", "teacher_model.quantize=int8", "max_steps=1")
    assert_same_weights(together, first_step, 1e-6)
    diagnosis = replay(together.folder / "incidents/step_2")
    assert diagnosis.documents == together.incident(2)["injected_into"]
    assert diagnosis.first_bad_module.rank == 3
