import json
import shutil
import signal

import pytest
import torch
from support import oracle
from support.processes import TUNE, output_of, started, wait_for
from support.runs import ALL_WEIGHTS, CONFIG, PLAIN_SGD, assert_same_weights, demo_chats, edit_json

from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy
from tt_ext.teacher.live import LiveTeacher

ROWS = demo_chats(6)
ONE_STEP = (*PLAIN_SGD, ALL_WEIGHTS, "max_steps=1", "batch_size=6")


@pytest.mark.parametrize("name", ["forward_kl", "reverse_kl", "jsd", "tvd"])
def test_it_is_exact_with_the_teacher_gone(run, toys, tmp_path, name):
    teacher = shutil.copytree(toys.teacher, tmp_path / "teacher")
    settings = (f"teacher={teacher}", run.data(ROWS))
    cache = run.cache(*settings)
    shutil.rmtree(teacher)
    output = run(*settings, cache, *ONE_STEP, f"kd_loss={{divergence: {name}, temperature: 2}}")
    oracle.assert_took_step(
        output, toys.student, oracle.step(toys.student, toys.teacher, ROWS, name=name, temperature=2)
    )


def test_it_survives_another_order_packing_batch_and_student(run, tmp_path):
    cache = run.cache(run.data(ROWS))
    student = write_toy(tmp_path / "second", seed=5, hidden_size=16)
    settings = (
        run.data(ROWS[::-1], "b.jsonl"),
        f"student={student}",
        "seed=3",
        "dataset.packed=False",
        "val_data=0.3",
    )
    cached, live = run(*settings, *PLAIN_SGD, cache), run(*settings, *PLAIN_SGD)
    assert_same_weights(cached, live, 1e-6)
    torch.testing.assert_close(cached.validations, live.validations, rtol=1e-5, atol=0)


def test_it_states_its_size(run, capsys):
    run.cache()
    stated = float(capsys.readouterr().out.partition("tokens take ")[2].partition(" MB")[0]) * 1e6
    assert sum(file.stat().st_size for file in run.root.glob("cache/*.safetensors")) == pytest.approx(
        stated, abs=1e5
    )


def test_top_k_keeps_the_mass_of_the_tail(run, toys):
    (line,) = run(run.data(ROWS), run.cache(run.data(ROWS), "teacher_cache_top_k=5"), *ONE_STEP).steps
    s, t = (
        oracle.supervised_logits(oracle.load(x), x, ROWS)[0].softmax(-1) for x in (toys.student, toys.teacher)
    )
    tops = [p.gather(1, t.topk(5).indices) for p in (s, t)]
    outcomes = [torch.cat([top, 1 - top.sum(1, keepdim=True)], dim=1).log() for top in tops]
    assert line["kd_loss"] == pytest.approx(oracle.divergence(*outcomes).mean().item(), rel=1e-4)


def test_a_cache_from_something_else_is_refused_with_what_differs(run, toys, tmp_path):
    cache = run.cache(data := run.data(ROWS))
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    lower = shutil.copytree(toys.student, tmp_path / "lower")
    edit_json(lower / "tokenizer.json", lambda fields: fields.update(normalizer={"type": "Lowercase"}))
    changes = {
        f"teacher={toys.student}": "has other weights",
        "teacher_model.quantize=int8": "teacher_model.quantize",
        f"student={lower}": "tokenizers differ",
        f"tokenizer.chat_template={tmp_path}/t.jinja": "the chat template",
        "tokenizer.max_seq_len=60": "max_seq_len",
        run.data(demo_chats(7), "more.jsonl"): r"(?s)1 of 7 documents.* row 7.*the data set",
    }
    for change, message in changes.items():
        with pytest.raises(UserError, match=message):
            run(data, cache, change)


@pytest.mark.parametrize("name", ["shard_000000", "head", "index"])
@pytest.mark.parametrize("damage", ["flipped", "cut", "gone"])
def test_damage_is_refused_and_building_again_mends_it(run, name, damage):
    cache, file = run.cache(), run.root / f"cache/{name}.safetensors"
    whole = file.read_bytes()
    at = len(whole) * 3 // 4
    file.write_bytes(whole[:at] + (bytes([whole[at] ^ 1]) + whole[at + 1 :] if damage == "flipped" else b""))
    if damage == "gone":
        file.unlink()
    with pytest.raises(UserError, match=f"damaged: .*{name}"):
        run(cache)
    run.cache()
    assert file.read_bytes() == whole


@pytest.mark.soak
def test_a_killed_build_goes_on_where_it_was(run, toys, capsys):
    rows = [{"input_ids": [3 + n % 300, 3 + n // 300, *range(3, 300)]} for n in range(900)]
    data, cache = run.data(rows), f"teacher_cache={run.root / 'cache'}"
    with started(
        [*TUNE, "tt_ext/cache_teacher", "--config", CONFIG, *toys.settings("unused", data, cache)]
    ) as process:
        wait_for(run.root / "cache/shard_000002.safetensors", process)
        process.kill()
        output_of(process, -signal.SIGKILL)
    with pytest.raises(UserError, match="is not finished"):
        run(data, cache)
    first = run.root / "cache/shard_000000.safetensors"
    written = first.stat().st_mtime_ns
    run.cache(data)
    assert first.stat().st_mtime_ns == written
    assert run(data, cache).column("loss") == pytest.approx(run(data).column("loss"), rel=1e-5)


def test_a_finished_cache_stays_usable_when_building_it_again_is_interrupted(run, monkeypatch):
    cache = run.cache()
    record = json.loads((run.root / "cache/cache.json").read_text())
    assert (record["format_version"], record["complete"]) == (4, True)

    def interrupt(*_arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(LiveTeacher, "load", interrupt)
    run.cache()  # Nothing is missing, so the teacher is not loaded.
    shard = (run.root / "cache/shard_000000.safetensors").rename(run.root / "aside")
    with pytest.raises(KeyboardInterrupt):
        run.cache()
    shard.rename(run.root / "cache/shard_000000.safetensors")
    assert len(run(cache).steps) == 2
