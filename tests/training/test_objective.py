"""One step of the recipe against transformers in float64."""

import pytest
import torch
import transformers
from support import oracle
from support.runs import ALL_WEIGHTS, PLAIN_SGD, assert_same_weights, chat, demo_chats, weights_in
from torchtune.modules.loss import SymmetricKLLoss

from tt_ext.data.batch import Batch
from tt_ext.guard.toys import TOKENS, write_toy

ROWS = [*demo_chats(5), chat("Hi", "a"), chat("One?", "Yes.", "And two?", "Two as well, of course.")]
ONE_STEP = (*PLAIN_SGD, ALL_WEIGHTS, "max_steps=1", "batch_size=8")


@pytest.fixture(scope="module")
def expected(toys):
    return oracle.step(toys.student, toys.teacher, ROWS)


@pytest.mark.parametrize("name", ["forward_kl", "reverse_kl", "jsd", "tvd"])
@pytest.mark.parametrize("temperature", [1.0, 2.5])
def test_each_divergence(run, toys, name, temperature):
    loss = f"kd_loss={{divergence: {name}, temperature: {temperature}, beta: 0.3, chunk_size: 37}}"
    output = run(*ONE_STEP, run.data(ROWS), loss, "kd_ratio=0.7")
    expected = oracle.step(
        toys.student, toys.teacher, ROWS, 0.7, name=name, temperature=temperature, beta=0.3
    )
    oracle.assert_took_step(output, toys.student, expected)


@pytest.mark.parametrize(
    "split",
    [
        "dataset.packed=False",
        "dataset.packed=False batch_size=1 gradient_accumulation_steps=7",
        "dataset.packed=False batch_size=3 gradient_accumulation_steps=3",
        "tokenizer.max_seq_len=4096 batch_size=1",
        "batch_size=1 gradient_accumulation_steps=8 shuffle=False",
        "enable_activation_checkpointing=True",
        "enable_activation_offloading=True",
        "optimizer=tt_ext.guard.guarded optimizer.optimizer=torch.optim.SGD",
    ],
)
def test_gradient_is_the_same_however_the_step_is_split(run, toys, expected, split):
    oracle.assert_took_step(run(*ONE_STEP, run.data(ROWS), *split.split()), toys.student, expected)


def test_documents_that_start_alike_share_their_work_and_not_their_gradient(run, toys, monkeypatch):
    start = "Answer as briefly as you can. "
    rows = [
        chat(start + "A", "x"),
        chat(start + "B", "y"),
        chat(start + "A", "x"),
        chat(start + "A", "x", "C", "z"),
    ]
    batches, of = [], Batch.of
    monkeypatch.setattr(Batch, "of", lambda *given: batches.append(of(*given)) or batches[-1])
    output = run(*ONE_STEP, run.data(rows))
    batch = next(batch for batch in batches if len(batch.lengths) == len(rows))
    assert batch.tokens.numel() < sum(batch.lengths) / 2
    oracle.assert_took_step(output, toys.student, oracle.step(toys.student, toys.teacher, rows))


@pytest.mark.slow
def test_compiled_step_and_a_bounded_number_of_graphs(run, toys, expected, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_BACKEND", "aot_eager")
    torch._dynamo.reset()
    counters = torch._dynamo.utils.counters["stats"]
    counters.clear()
    oracle.assert_took_step(run(*ONE_STEP, run.data(ROWS), "compile=True"), toys.student, expected)
    first = counters["unique_graphs"]
    run(ALL_WEIGHTS, "compile=True", "dataset.packed=False", "max_steps=10")
    assert 0 < first <= counters["unique_graphs"] <= 2 * first


@pytest.mark.slow
@pytest.mark.parametrize("widths", [(151_936, 152_064), (152_064, 151_936), (TOKENS + 4, TOKENS + 12)])
def test_heads_that_differ_only_in_padding_train(run, tmp_path, capsys, widths):
    student, teacher = (
        write_toy(tmp_path / f"m{seed}", "qwen2", seed, vocab_size=width, hidden_size=16)
        for seed, width in enumerate(widths)
    )
    rows, pair = ROWS[-2:], (f"student={student}", f"teacher={teacher}")
    output = run(*ONE_STEP, run.data(rows), *pair, "kd_loss.divergence=jsd")
    expected = oracle.step(student, teacher, rows, shared_vocab_size=TOKENS, name="jsd")
    oracle.assert_took_step(output, student, expected)
    assert f"over the {TOKENS} real tokens" in capsys.readouterr().out
    assert oracle.load(output.folder / "final").lm_head.out_features == widths[0]


def test_a_teacher_equal_to_the_student_gives_no_divergence(run, toys, capsys):
    assert run(f"teacher={toys.student}", "max_steps=1").column("kd_loss") == [pytest.approx(0, abs=1e-7)]
    said = capsys.readouterr().out
    assert "student's own checkpoint" in said
    assert "nothing to teach" in said


def test_clipping_scales_the_update_and_the_log_has_the_norm_before_it(run, toys, expected):
    output = run(*ONE_STEP, run.data(ROWS), "clip_grad_norm=0.01")
    before = weights_in(toys.student)
    moved = torch.cat([(x - before[name]).flatten() for name, x in output.weights.items()]).norm()
    assert moved.item() == pytest.approx(0.01, rel=1e-3)
    assert output.column("grad_norm") == [pytest.approx(expected[0]["grad_norm"], rel=1e-5)]


def test_validation_is_the_objective_with_each_row_once(run, expected):
    held_out = run.data(ROWS, "held_out.jsonl").replace("data=", "val_data=", 1)
    output = run(
        run.data(demo_chats()[40:]), held_out, "max_steps=5", "run_val_every_n_steps=2", "batch_size=2"
    )
    assert [line["step"] for line in output.validations] == [0, 2, 4, 5]
    for name in ("loss", "class_loss", "kd_loss"):
        assert output.validations[0][f"val_{name}"] == pytest.approx(expected[0][name], rel=1e-5)
    assert output.validations[-1]["val_loss"] < output.validations[0]["val_loss"]


def test_left_and_right_padding_change_nothing(run, toys, expected):
    tokenizer, outputs = transformers.AutoTokenizer.from_pretrained(toys.student), []
    for side in (0, 1):
        rows = []
        for tokens, supervised in (oracle.chatml(tokenizer, row) for row in ROWS):
            room = [0, 0]
            room[side] = 500 - len(tokens)
            columns = {
                "input_ids": (tokens, 0),
                "labels": (tokens.where(supervised, -100), -100),
                "attention_mask": (torch.ones_like(tokens), 0),
            }
            rows.append(
                {k: torch.nn.functional.pad(x, room, value=v).tolist() for k, (x, v) in columns.items()}
            )
        outputs.append(run(*ONE_STEP, run.data(rows, f"{side}.jsonl")))
    assert_same_weights(*outputs)
    oracle.assert_took_step(outputs[0], toys.student, expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp16", 0.01), ("bf16", 0.05)])
def test_half_precision(run, toys, expected, dtype, tolerance):
    output = run(*ONE_STEP, run.data(ROWS), f"dtype={dtype}")
    oracle.assert_took_step(output, toys.student, expected, tolerance)
    stored = torch.float32 if dtype == "fp16" else torch.bfloat16
    assert {x.dtype for x in output.weights.values()} == {stored}


def test_any_other_loss_gets_real_logits(run, toys, capsys):
    loss = ("~kd_loss", "kd_loss=torchtune.modules.loss.SymmetricKLWithChunkedOutputLoss")
    (line,) = run(*ONE_STEP, run.data(ROWS), *loss).steps
    (ours, targets), (theirs, _) = (
        oracle.supervised_logits(oracle.load(folder), toys.student, ROWS)
        for folder in (toys.student, toys.teacher)
    )
    assert line["kd_loss"] == pytest.approx(SymmetricKLLoss()(ours, theirs, targets).item(), rel=1e-5)
    assert "gets the full logits" in capsys.readouterr().out
