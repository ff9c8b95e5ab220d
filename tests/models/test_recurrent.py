"""Recurrent hybrids, packed, against transformers on each document alone."""

import functools
import json
import shutil

import peft
import pytest
import torch
import torch.nn.functional as F
from support import hf_oracle, oracle, peft_oracle
from support.building import built
from support.compiling import recorded_graphs
from support.families import write_tiny
from support.hf_oracle import ROWS
from support.processes import TUNE, execute, on_two_ranks
from support.recurrent_kernels import installed
from support.runs import (
    ALL_WEIGHTS,
    CONFIG,
    PLAIN_SGD,
    Output,
    Runner,
    Toys,
    chat,
    demo_chats,
    edit_weights,
    write_lines,
)

from tt_ext.data.batch import Batch
from tt_ext.models.hf import recurrent
from tt_ext.models.hf.root import TransformersRoot
from tt_ext.models.interface import forward
from tt_ext.runtime.execution_mode import safe_mode

ONE_STEP = (*PLAIN_SGD, "max_steps=1")
CHECKPOINTING = "enable_activation_checkpointing=True"
BOTH_PACKED = {"student": True, "teacher": True}
WITH_BOUNDARIES, AS_ROWS = "give their kernels the document boundaries", "as a row of its own"
# No prefix is worth sharing, and the last two are near enough in length to be the rows of one call.
UNSHARED = [chat(f"{n} " * 12, f"{n + 1} " * count) for n, count in enumerate((30, 6, 4))]
FAMILIES = ("qwen3_5_text", "lfm2", "nemotron_h", "jamba")
# A router loss is of a whole micro-batch, which hf_oracle knows for a dense model only if it is off.
FIELDS = {"jamba": {"router_aux_loss_coef": 0.0}}


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


def with_long_memory(weights):
    """As initialised, a state fades within a few tokens, and adds little to what the convolution does."""
    for name, weight in weights.items():
        if name.endswith("A_log"):
            weight.copy_(0.3 * weight.tanh() - 3)
        elif name.endswith(("dt_bias", "dt_proj.bias")):
            weight.copy_(weight.tanh() + 1)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    @functools.cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        models = [write_tiny(folder / str(seed), family, seed, **FIELDS.get(family, {})) for seed in (0, 1)]
        for model in models:
            edit_weights(model, with_long_memory)
        return Toys(*models)

    return write


def train(toys, folder, *overrides, rows=ROWS):
    run = Runner(toys, folder)
    return run(run.data(rows), *ONE_STEP, *overrides)


def packed(output):
    return json.loads((output.folder / "run.json").read_text())["packed"]


def kernels_of(family, **faults):
    return installed(family.removesuffix("_text"), **faults)


@pytest.mark.parametrize(
    ("family", "rows"),
    [
        ("nemotron_h", ROWS),
        ("lfm2", UNSHARED),
        soak("qwen3_5_text", ROWS),
        soak("qwen3_5_text", UNSHARED),
        soak("nemotron_h", UNSHARED),
        soak("jamba", demo_chats(3)),
    ],
)
def test_all_weights_get_the_gradient_of_each_document_alone(pair, tmp_path, capsys, family, rows):
    toys = pair(family)
    output = train(toys, tmp_path, ALL_WEIGHTS, CHECKPOINTING, rows=rows)
    assert packed(output) == BOTH_PACKED
    assert capsys.readouterr().out.count(AS_ROWS) == 2
    hf_oracle.assert_took_step(output, toys.student, toys.teacher, [rows])


@pytest.mark.soak
@pytest.mark.parametrize("family", FAMILIES)
def test_these_checkpoints_would_show_a_leak(pair, tmp_path, monkeypatch, family):
    monkeypatch.setattr(TransformersRoot, "probe", lambda *_: None)
    monkeypatch.setattr(recurrent, "find_recurrent_layers", lambda _blocks: [])
    toys = pair(family)
    output = train(toys, tmp_path, ALL_WEIGHTS, rows=demo_chats(3))
    with pytest.raises(AssertionError):
        hf_oracle.assert_took_step(output, toys.student, toys.teacher, [demo_chats(3)], tolerance=1e-2)


@pytest.mark.parametrize("family", ["lfm2", *map(soak, ("qwen3_5_text", "nemotron_h", "jamba"))])
def test_lora_gets_the_gradient_of_peft(pair, tmp_path, family):
    base = pair(family).student
    adapter = peft_oracle.write_adapter(
        tmp_path / "adapter", base, target_modules=["in_proj", "in_proj_qkv", "v_proj"]
    )
    output = train(Toys(adapter, "null"), tmp_path, "kd_ratio=0", "model.train_tokens=null", CHECKPOINTING)
    assert packed(output) == {"student": True, "teacher": None}
    before, after = (
        peft.PeftModel.from_pretrained(hf_oracle.load(base), folder, is_trainable=True)
        for folder in (adapter, output.folder / "adapter")
    )
    loss = F.cross_entropy(*oracle.supervised_logits(before, base, ROWS))
    loss.backward()
    assert output.column("loss") == pytest.approx([loss.item()], rel=1e-5)
    expected = {name: weight - weight.grad for name, weight in peft_oracle.trainable(before).items()}
    torch.testing.assert_close(peft_oracle.trainable(after), expected, atol=2e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["lfm2", *map(soak, ("qwen3_5_text", "nemotron_h", "jamba"))])
def test_compiled_blocks_are_exact_and_other_lengths_need_no_new_graph(pair, tmp_path, toys, family):
    student = pair(family).student
    backend = "counting" if family == "lfm2" else "counting_with_autograd"
    settings = (ALL_WEIGHTS, CHECKPOINTING, "compile=True", "teacher=null", "kd_ratio=0")
    with recorded_graphs(backend) as graphs:
        run = built(Toys(student, toys.teacher), tmp_path, *settings, Runner(toys, tmp_path).data(UNSHARED))
        documents, counts = run.data.train[0], []
        for some in (documents, documents[1:]):
            batch, results = Batch.of(some, run.world.device), []
            for mode in (run.mode, safe_mode(run.mode)):
                with run.student.running():
                    hidden = forward(run.student, batch, mode).hidden
                    weights = list(run.student.blocks()[0].parameters())
                    results.append((hidden, torch.autograd.grad(hidden.sin().mean(), weights)))
            torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
            counts.append(len(graphs))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    ("family", "rows", "used"),
    [
        soak("lfm2", ROWS, {"causal_conv1d_fn"}),
        soak("qwen3_5_text", UNSHARED, {"causal_conv1d_fn", "fla"}),
        ("qwen3_5_text", ROWS, {"causal_conv1d_fn", "fla"}),
        soak("kimi_linear", ROWS, {"causal_conv1d_fn", "fla"}),
        soak(
            "nemotron_h",
            ROWS,
            {"causal_conv1d_fn", "mamba_chunk_scan_combined", "mamba_split_conv1d_scan_combined"},
        ),
    ],
)
def test_kernels_get_the_boundaries(pair, tmp_path, capsys, monkeypatch, family, rows, used):
    toys, probe = pair(family), TransformersRoot.probe

    def probe_uncounted(root, world):
        probe(root, world)
        kernels.bounded_calls.clear()

    monkeypatch.setattr(TransformersRoot, "probe", probe_uncounted)
    with kernels_of(family) as kernels:
        output = train(toys, tmp_path, ALL_WEIGHTS, CHECKPOINTING, rows=rows)
    assert capsys.readouterr().out.count(WITH_BOUNDARIES) == 2
    assert set(kernels.bounded_calls) == used
    hf_oracle.assert_took_step(output, toys.student, toys.teacher, [rows])


@pytest.mark.parametrize(
    ("family", "faults", "found"),
    [
        soak("qwen3_5_text", {"ignoring": "fla"}, "they pass state"),
        ("lfm2", {"ignoring_backward": "causal_conv1d_fn"}, "they pass gradients"),
        soak("lfm2", {"ignoring": "causal_conv1d_fn"}, "they pass state"),
        soak("qwen3_5_text", {"ignoring_backward": "fla"}, "they pass gradients"),
        soak("nemotron_h", {"ignoring": "mamba_chunk_scan_combined"}, "they pass state"),
        soak(
            "nemotron_h", {"ignoring": "mamba_split_conv1d_scan_combined"}, "they pass state"
        ),  # only in training
        soak("jamba", {}, "they pass state"),  # transformers drops the argument that its scan lacks.
    ],
)
def test_a_kernel_that_ignores_boundaries_gets_none(pair, tmp_path, capsys, family, faults, found):
    toys = pair(family)
    with kernels_of(family, **faults):
        output = train(toys, tmp_path, ALL_WEIGHTS)
    assert f"{AS_ROWS}. Given the document boundaries, {found}" in capsys.readouterr().out
    assert packed(output) == BOTH_PACKED
    hf_oracle.assert_took_step(output, toys.student, toys.teacher)


@pytest.mark.parametrize(
    ("family", "dtype", "ignoring"),
    [
        ("nemotron_h", "bf16", "mamba_chunk_scan_combined"),
        soak("nemotron_h", "bf16", None),
        soak("qwen3_5_text", "bf16", None),
        soak("qwen3_5_text", "fp16", None),
        soak("qwen3_5_text", "bf16", "fla"),
    ],
)
def test_half_precision_neither_hides_a_faint_leak_nor_looks_like_one(
    toys, tmp_path, capsys, family, dtype, ignoring
):
    teacher = write_tiny(tmp_path / "teacher", family)  # Its memory is short.
    with kernels_of(family, ignoring=ignoring):
        built(Toys(toys.student, teacher), tmp_path, f"dtype={dtype}")
    assert (AS_ROWS if ignoring else WITH_BOUNDARIES) in capsys.readouterr().out


@pytest.mark.soak
def test_the_probe_allows_for_tritons_rounding_of_fp32(pair, toys, tmp_path, monkeypatch):
    models = Toys(toys.student, pair("qwen3_5_text").teacher)
    with kernels_of("qwen3_5_text", in_tf32=True):
        assert built(models, tmp_path).models["teacher"].root.recurrent.cu_seqlens_names
        monkeypatch.setattr("tt_ext.models.hf.probe._TRITON_PACKAGES", ())
        assert not built(models, tmp_path).packed["teacher"]


def test_a_layer_whose_state_does_not_show_yet_gets_no_boundaries(pair, toys, tmp_path, capsys):
    student = shutil.copytree(pair("lfm2").student, tmp_path / "student")
    edit_weights(
        student, lambda weights: [x.zero_() for name, x in weights.items() if "conv.out_proj" in name]
    )
    with kernels_of("lfm2", ignoring="causal_conv1d_fn"):
        built(Toys(student, toys.teacher), tmp_path, ALL_WEIGHTS)
    assert "they cannot be checked" in capsys.readouterr().out


def test_the_guards_safe_path_does_without_boundaries(pair, toys, tmp_path):
    with kernels_of("lfm2") as kernels:
        run = built(Toys(toys.student, pair("lfm2").teacher), tmp_path)
        batch = Batch.of(run.data.train[0], run.world.device)
        for mode, calls in ((run.mode, 2), (safe_mode(run.mode), 0)):
            kernels.bounded_calls.clear()
            forward(run.models["teacher"], batch, mode)
            assert kernels.bounded_calls.total() == calls


def test_run_json_says_what_ran_packed(run, tmp_path):
    unpacked = write_tiny(tmp_path / "bloom", "bloom")
    assert packed(run("max_steps=1")) == BOTH_PACKED  # on torchtune's modules
    assert packed(run("max_steps=1", f"student={unpacked}", run.cache())) == {
        "student": False,
        "teacher": None,
    }
    routed = run.data([ROWS[0], ROWS[1] | {"teacher_id": "other"}])
    assert packed(run("max_steps=1", routed, f"teachers.other={unpacked}")) == {
        "student": True,
        "teacher": False,
    }


@pytest.mark.soak  # tests/formats resumes the runs of earlier releases.
def test_a_run_json_without_it_resumes_and_gains_it(run):
    first = run("max_steps=1", into="run")
    record = json.loads((file := first.folder / "run.json").read_text())
    del record["packed"]
    file.write_text(json.dumps(record))
    resumed = run("resume_from_checkpoint=True", into="run")
    assert (resumed.column("step"), packed(resumed)) == ([1, 2], BOTH_PACKED)


@pytest.mark.soak
def test_two_ranks_with_other_numbers_of_documents(pair, tmp_path):
    """Rank 0 has four documents and so several calls of each recurrent layer. Rank 1 has one, or none."""
    long = chat("Count.", "1 2 3 4 5 6 7 8 9 " * 6)
    cases = {"uneven": [[*UNSHARED[1:], ROWS[2], ROWS[2]], [long]], "idle": [UNSHARED[1:]]}
    jobs, settings = {}, (*ONE_STEP, ALL_WEIGHTS, CHECKPOINTING, "frozen_weights=shard", "shuffle=False")
    for case, by_rank in cases.items():
        data = write_lines(tmp_path / f"{case}.jsonl", [row for rows in by_rank for row in rows])
        packing = (f"data={data}", "dataset.packed=True", "tokenizer.max_seq_len=192", "batch_size=1")
        for family in FAMILIES:
            jobs[case + family] = (
                "distill",
                CONFIG,
                pair(family).settings(tmp_path / (case + family), *settings, *packing),
            )
    said, failures = on_two_ranks(jobs, tmp_path)
    assert not failures
    assert "training on 5 documents in 2 packs" in said
    for case, by_rank in cases.items():
        for family in FAMILIES:
            output, toys = Output(tmp_path / (case + family)), pair(family)
            assert packed(output) == BOTH_PACKED
            hf_oracle.assert_took_step(output, toys.student, toys.teacher, by_rank)


@pytest.mark.soak
def test_tune_run_with_compile_from_one_hybrid_into_another(pair, tmp_path):
    toys = Toys(pair("qwen3_5_text").student, pair("nemotron_h").teacher)
    data = f"data={write_lines(tmp_path / 'rows.jsonl', ROWS)}"
    settings = toys.settings(tmp_path / "out", data, *ONE_STEP, ALL_WEIGHTS, CHECKPOINTING, "compile=True")
    execute(
        [*TUNE, "tt_ext/kd_distributed", "--config", CONFIG, *settings], TORCH_COMPILE_BACKEND="aot_eager"
    )
    output = Output(tmp_path / "out")
    assert (packed(output), output.column("incident")) == (BOTH_PACKED, [None])
    hf_oracle.assert_took_step(output, toys.student, toys.teacher)
