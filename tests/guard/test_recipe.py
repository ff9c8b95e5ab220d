"""The guard inside real runs."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from support.processes import PATIENCE, PYTHON, TT_EXT, execute, started
from support.runs import (
    ALL_WEIGHTS,
    Output,
    assert_same_weights,
    chat,
    demo_chats,
    edit_weights,
    inject,
    weights_in,
)
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tt_ext.api import distill
from tt_ext.errors import UserError
from tt_ext.guard import policy
from tt_ext.guard.drill import SCENARIOS, drill
from tt_ext.guard.health import LossScaler
from tt_ext.guard.injection import FaultInjector
from tt_ext.guard.toys import write_toy
from tt_ext.losses import closed_form
from tt_ext.runtime.world import World

RESUME = "resume_from_checkpoint=True"
NEVER_DUE = inject("student_nan", step=99)  # It only installs the injector, for a test to patch.


def checkpoint(output, step):
    dcp_to_torch_save(output.folder / f"checkpoints/step_{step}", output.folder / "whole.pt")
    return torch.load(output.folder / "whole.pt")


@pytest.mark.soak
def test_the_drill_on_one_rank(tmp_path, capsys, monkeypatch):
    def forked(command, stdout, stderr):
        with started([*PYTHON, *command[1:]]) as process:
            stdout.write(process.communicate(PATIENCE)[0].encode())

    monkeypatch.setattr("tt_ext.guard.drill.subprocess", SimpleNamespace(run=forked))
    drill(distill, None, [], 1, tmp_path)
    assert capsys.readouterr().out.count("| pass ") == len(SCENARIOS) == 17


@pytest.mark.soak
def test_the_drill_on_two_ranks(tmp_path):
    said = execute([*TT_EXT, "drill", "--ranks", "2", "--output-dir", tmp_path, "batch_size=1"])
    assert said.count("| pass ") == len(SCENARIOS)
    assert "is not, on rank 1" in said


@pytest.mark.slow
def test_the_drill_fails_without_the_guard(tmp_path, monkeypatch):
    monkeypatch.setattr("tt_ext.guard.drill.SCENARIOS", {"spike": SCENARIOS["spike"]})
    with pytest.raises(UserError, match="mishandled: spike"):
        drill(distill, None, ["guard.enabled=False"], 1, tmp_path)


@pytest.mark.parametrize("fault", ["teacher_nan", "backward_nan", "gradient_inf", "no_labels"])
def test_a_skipped_step_leaves_weights_and_optimizer_bit_for_bit(run, fault):
    output = run(inject(fault, step=3), "max_steps=3", "save_every_n_steps=2")
    assert output.column("skipped") == [False, False, True]
    torch.testing.assert_close(checkpoint(output, 3), checkpoint(output, 2), rtol=0, atol=0)


def test_a_finite_gradient_whose_square_overflows_is_skipped_and_named(run, monkeypatch):
    def enlarge(injector, step, _ranks):
        if step == 2:
            injector.student.trainable()["norm.scale"].grad.fill_(1e20)

    monkeypatch.setattr(FaultInjector, "after_backward", enlarge)
    output = run(ALL_WEIGHTS, NEVER_DUE)
    assert "norm.scale is so large" in output.incident(2)["verdict"]
    assert_same_weights(output, run(ALL_WEIGHTS, "max_steps=1"))


def test_nan_in_the_head_gradient_under_a_finite_loss_stops_after_repeats(run, monkeypatch):
    def spoil(injector, *_):
        injector.student.trainable()["tok_embeddings.weight"].grad[3, 3] = torch.nan

    monkeypatch.setattr(FaultInjector, "after_backward", spoil)
    with pytest.raises(UserError, match=r"(?s)step 4: more than.*loss is finite.*tok_embeddings.weight"):
        run(ALL_WEIGHTS, NEVER_DUE, "guard.max_skipped_steps=3", "max_steps=9")


def test_a_component_at_fault_again_and_again_stays_off_across_a_resume(run, capsys):
    fault = inject("fast_attention", steps=99)
    run(fault, "max_steps=4", into="run")
    output = run(fault, "max_steps=6", RESUME, into="run")
    assert output.column("incident") == ["fast_attention"] * 3 + [None] * 3
    assert capsys.readouterr().out.count("stays off") == 1
    assert_same_weights(output, run("max_steps=6"), 1e-4)


def test_a_faulty_fused_loss_is_blamed_and_no_batch_is_lost(run, monkeypatch):
    clean = run()
    monkeypatch.setitem(closed_form._DIVERGENCES, "forward_kl", lambda s, *_: (s.sum(-1), s * torch.nan))
    output = run()
    assert output.column("incident") == ["fused_loss"] * 2
    assert_same_weights(output, clean, 1e-4)


def test_a_faulty_compiler_is_blamed(run, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda work, **_: lambda *a, **k: work(*a, **k) * torch.nan)
    output = run("compile=True")
    assert output.column("incident") == ["compile"] * 2
    assert output.column("skipped") == [False] * 2


def test_fp16_overflow_in_a_layer_finishes_in_fp32(run, tmp_path):
    student = write_toy(tmp_path / "hot")
    edit_weights(student, lambda w: [x.mul_(500) for name, x in w.items() if "0.mlp" in name])
    output = run(f"student={student}", "dtype=fp16", "max_steps=5")
    assert output.column("incident") == ["precision"] * 3 + [None] * 2
    assert not any(output.column("skipped"))
    assert "layers.0.mlp" in output.incident(1)["first_bad_module"]["module"]


def test_routine_fp16_overflows_are_no_incidents(run, monkeypatch):
    monkeypatch.setattr(policy, "LossScaler", lambda: LossScaler(2.0**24))
    output = run("dtype=fp16", ALL_WEIGHTS, run.data([chat("Hi", "a")]))
    state = json.loads((output.folder / "checkpoints/step_2/state.json").read_text())
    assert state["guard"]["scaler"]["scale"] < 2**24
    assert output.column("skipped") == [False, False]
    assert not (output.folder / "incidents").exists()


def test_rollback_restores_the_checkpoint_and_goes_past_the_batches(run):
    settings = ("save_every_n_steps=2", "guard.rollback_after=2", "keep_last_n_checkpoints=null")
    output = run(inject("divergence", step=4), *settings, "max_steps=7")
    assert output.column("skipped") == [False] * 3 + [True] * 2 + [False] * 2
    assert output.steps[4]["rolled_back_to"] == 2
    assert output.column("tokens") == run("max_steps=7").column("tokens")
    assert not (output.folder / "checkpoints/step_4").exists()
    at_rollback = run(inject("divergence", step=4), *settings, "max_steps=5")
    torch.testing.assert_close(checkpoint(at_rollback, 5), checkpoint(output, 2), rtol=0, atol=0)


def test_a_spent_budget_stops_with_a_diagnosis_and_saves_no_model(run):
    with pytest.raises(UserError, match=r"(?s)max_rollbacks=1 is spent.*teacher's forward.*tt-ext replay"):
        run(
            inject("teacher_nan", steps=99),
            "guard={rollback_after: 2, max_rollbacks: 1}",
            "max_steps=9",
            into="r",
        )
    assert Output(run.root / "r").column("loss") == [None] * 4
    assert not (run.root / "r/final").exists()


def test_non_finite_weights_are_never_saved_even_with_the_guard_off(run):
    with pytest.raises(UserError, match=r"No model is saved: \S+ is not finite"):
        run(inject("student_nan"), "guard.enabled=False", into="r")
    assert not list((run.root / "r").glob("[fac]*/*"))


def test_the_spike_window_is_part_of_the_checkpoint(run):
    run("max_steps=9", into="run")
    assert run(inject("spike", step=10), "max_steps=10", RESUME, into="run").column("incident")[-1] == "spike"


def test_a_healthy_run_with_warm_up_and_a_change_of_data_skips_nothing(run):
    rows = [chat("Say yes", "yes")] * 60 + demo_chats(20)
    schedule = (
        "lr_scheduler={_component_: torchtune.training.get_cosine_schedule_with_warmup, num_warmup_steps: 20}"
    )
    settings = ("shuffle=False", "dataset.packed=False", "max_steps=80", "optimizer.lr=0.01", "kd_ratio=0.1")
    output = run(run.data(rows), schedule, *settings, ALL_WEIGHTS)
    assert output.steps[60]["loss"] > 5 * output.steps[59]["loss"]
    assert not any(output.column("skipped"))


def test_the_long_prompt_that_ruins_a_stock_run_trains_cleanly(run, capsys):
    output = run(run.data([chat("word " * 600, "No."), chat("Hi", "Hello")]), "dataset.packed=False")
    assert "1 dropped for having no supervised token" in capsys.readouterr().out
    assert all(x.isfinite().all() for x in output.weights.values())


def test_a_healthy_step_makes_three_small_collectives_beside_those_of_fsdp(run, monkeypatch):
    calls = []

    def noting(name, plain):
        return lambda world, value: (
            calls.append((name, len(value) if "sum" in name else None)) or plain(world, value)
        )

    for name in ("sum", "sum_counts", "gather", "on_main"):
        monkeypatch.setattr(World, name, noting(name, getattr(World, name)))

    def count(steps):
        calls.clear()
        run("gradient_accumulation_steps=3", f"max_steps={steps}")
        return Counter(calls)

    # On the device: both losses, the norm and the FLOPs. On the host: the token count and whether a rank has lost
    # its teacher; then whether to stop, whether to save, and whether a callback has raised.
    assert count(4) - count(3) == {("sum", 4): 1, ("sum_counts", 2): 1, ("sum_counts", 3): 1}


def test_an_incident_tells_what_happened_and_keeps_no_secret(run, tmp_path):
    token = "hf_" + "x" * 30
    logger = (
        f"{{_component_: torchtune.training.metric_logging.DiskLogger, log_dir: {tmp_path}, token: {token}}}"
    )
    rows = demo_chats(4)
    output = run(
        run.data(rows), inject("poisoned_document", step=2), f"metric_logger={logger}", "batch_size=2"
    )
    record = output.incident(2)
    (blamed,) = (entry for entry in record["documents"] if entry["is_blamed"])
    assert rows[int(blamed["origin"].rpartition(" ")[2]) - 1]["messages"][-1]["content"] in blamed["text"]
    assert record["first_bad_module"].items() >= {"model": "student", "direction": "forward"}.items()
    assert record["history"]["recent"][0]["grad_norm"] == output.steps[0]["grad_norm"]
    assert record["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    files = [file for file in output.folder.rglob("*") if file.is_file()]
    assert not any(token.encode() in file.read_bytes() for file in files)
    assert {file.suffix for file in files if "incidents" in file.parts} == {".json", ".safetensors"}


def test_incidents_stay_within_their_cap(run, tmp_path):
    student = write_toy(tmp_path / "wide", hidden_size=256)
    size = sum(x.nbytes for x in weights_in(student).values())
    cap = 1.5 * size + 2**20
    settings = (f"student={student}", ALL_WEIGHTS, f"guard.max_incident_gb={cap / 1e9}", "max_steps=3")
    output = run(*settings, inject("one_off", steps=3))
    assert [output.incident(step)["has_weights"] for step in (1, 2, 3)] == [True, False, False]
    assert sum(file.stat().st_size for file in output.folder.glob("incidents/*/*")) <= cap
