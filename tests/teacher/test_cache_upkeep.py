"""Whose files a cache may touch, which teacher may add to it, and what becomes of the caches of the releases."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.runs import Output, demo_chats, edit_json, edit_weights, read_lines, write_lines
from support.servers import Vllm

from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy
from tt_ext.runtime.files import FolderLost
from tt_ext.teacher.cache import builder
from tt_ext.teacher.cache.storage import Shards
from tt_ext.training import distill
from tt_ext.training.cache_teacher import cache_teacher

ROWS = demo_chats(6)
FORMATS = Path(__file__).parents[1] / "formats"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def after_first_shard(monkeypatch):
    """Gives each document a shard of its own, and calls a function once, after the next shard is written."""
    monkeypatch.setattr(builder, "_MAX_SHARD_TOKENS", 1)
    write, pending = Shards.write, []

    def write_and_call(*given):
        write(*given)
        if pending:
            pending.pop()()

    monkeypatch.setattr(Shards, "write", write_and_call)
    return pending.append


@pytest.fixture
def interrupted(after_first_shard):
    def interrupt():
        raise KeyboardInterrupt

    def build(command, *overrides):
        after_first_shard(interrupt)
        with pytest.raises(KeyboardInterrupt):
            command(*overrides)

    return build


@pytest.mark.parametrize("name", ["teacher/model.safetensors", "index.safetensors", "cache.json"])
def test_a_folder_with_the_users_files_is_left_as_it_is(run, toys, name):
    folder = run.root / "cache"
    teacher = shutil.copytree(toys.teacher, folder / "teacher") if "/" in name else toys.teacher
    if "/" not in name:
        folder.mkdir()
        (folder / name).write_text('{"format_version": 1}')
    before = contents(folder)
    with pytest.raises(UserError, match=r"holds other files|not the record of a teacher cache"):
        run.cache(f"teacher={teacher}")
    assert contents(folder) == before


def test_the_users_files_inside_a_cache_stay(run, toys):
    folder, teacher = run.root / "cache", shutil.copytree(toys.teacher, run.root / "teacher")
    (folder / ".tokens").mkdir(parents=True)
    (folder / ".tokens/hub").write_text("mine")
    run.cache(f"teacher={teacher}", data := run.data(ROWS))
    shutil.copy(teacher / "model.safetensors", folder / "teacher")
    edit_json(teacher / "generation_config.json", lambda fields: fields.update(top_k=3))
    run.cache(f"teacher={teacher}", data)
    assert json.loads((folder / "teacher/generation_config.json").read_text())["top_k"] == 3
    assert (folder / "teacher/model.safetensors").read_bytes() == (teacher / "model.safetensors").read_bytes()
    assert (folder / ".tokens/hub").read_text() == "mine"


def test_its_files_follow_the_umask(run):
    earlier = os.umask(0o027)
    try:
        run.cache(run.data(ROWS))
    finally:
        os.umask(earlier)
    assert {path.stat().st_mode & 0o777 for path in run.root.glob("cache/*.*")} == {0o640}


def test_a_second_build_is_refused_while_the_first_runs(run, after_first_shard):
    data = run.data(ROWS)
    after_first_shard(lambda: run.cache(data))
    with pytest.raises(UserError, match="Another run is using"):
        run.cache(data)


def test_a_build_whose_folder_was_replaced_stops_and_leaves_the_new_cache_alone(run, toys, after_first_shard):
    data, folder, new = run.data(ROWS), run.root / "cache", {}

    def replace():
        shutil.rmtree(folder)
        run.cache(data, f"teacher={toys.student}", into="other")
        new.update(contents((run.root / "other").rename(folder)))

    after_first_shard(replace)
    with pytest.raises(FolderLost):
        run.cache(data)
    assert contents(folder) == new


def test_a_shard_of_another_teachers_cache_is_not_read(run, tmp_path):
    data, other = run.data(ROWS), write_toy(tmp_path / "other", seed=2, hidden_size=64)
    cache = run.cache(data)
    run.cache(data, f"teacher={other}", into="second")
    shutil.copy(run.root / "second/shard_000000.safetensors", run.root / "cache")
    with pytest.raises(UserError, match="a checksum is wrong"):
        run(data, cache)


def test_a_teacher_that_differs_only_past_the_first_million_values_is_refused(run, tmp_path):
    teacher = write_toy(tmp_path / "wide", intermediate_size=2**15 + 8, num_hidden_layers=1)
    settings = (f"teacher={teacher}", run.data(ROWS[:1]))
    cache = run.cache(*settings)
    edit_weights(teacher, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"][-1].add_(1))
    for command in (run, run.cache):
        with pytest.raises(UserError, match="has other weights"):
            command(*settings, cache)


@pytest.mark.parametrize("kind", ["teacher_cache_top_k=null", "teacher_cache_top_k=4"])
def test_it_is_finished_only_as_it_began(run, interrupted, kind):
    interrupted(run.cache, data := run.data(ROWS), kind)
    before = contents(run.root / "cache")
    for change, message in {
        "dtype=bf16": "it began in fp32, and this is bf16",
        "teacher_model.quantize=int8": "it was none, and is int8",
        "teacher_cache_top_k=5": "teacher_cache_top_k",
    }.items():
        with pytest.raises(UserError, match=message):
            run.cache(data, kind, change)
    assert contents(run.root / "cache") == before


def test_a_start_that_stored_nothing_binds_no_later_one(run, interrupted):
    interrupted(run.cache, data := run.data(ROWS), "dtype=bf16")
    (run.root / "cache/shard_000000.safetensors").unlink()
    assert run(data, run.cache(data)).column("loss") == pytest.approx(run(data).column("loss"), rel=1e-5)


def test_it_is_finished_only_by_a_server_that_runs_the_same_model(run, toys, serve, interrupted):
    server, data = serve(Vllm), run.data(ROWS)
    interrupted(run.cache, data, url := f"teacher_url={server.url}")
    with pytest.raises(UserError, match="it began on a server"):
        run.cache(data)
    server.model.model.layers[0].mlp.down_proj.weight.data.mul_(3)
    with pytest.raises(UserError, match="another model or quantization"):
        run.cache(data, url)
    server.load(toys.teacher)
    assert run(data, run.cache(data, url)).column("loss") == pytest.approx(run(data).column("loss"), rel=1e-4)


def test_documents_are_added_and_the_cache_serves_meanwhile(run, interrupted):
    few, more = run.data(ROWS[:3]), run.data(ROWS[1:], "more.jsonl")
    cache, expected = run.cache(few), run(few).column("loss")
    interrupted(run.cache, more)
    assert run(few, cache).column("loss") == pytest.approx(expected, rel=1e-5)
    written = {path: path.stat().st_mtime_ns for path in run.root.glob("cache/shard_*")}
    run.cache(more)
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert (len(written), len(list(run.root.glob("cache/shard_*")))) == (4, 6)
    assert run(more, cache).column("loss") == pytest.approx(run(more).column("loss"), rel=1e-5)
    assert run(few, cache).column("loss") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("lost", ["shard_000000", "index"])
def test_damage_is_mended_after_the_data_has_changed(run, lost):
    run.cache(run.data(ROWS[:4]))
    (run.root / f"cache/{lost}.safetensors").unlink()
    data = run.data(ROWS[2:], "other.jsonl")
    assert run(data, run.cache(data)).column("loss") == pytest.approx(run(data).column("loss"), rel=1e-5)


@pytest.fixture(params=["v1", "v4"])
def _release(request, tmp_path, monkeypatch):
    """In a copy of what a release stored, with data in which one row has changed."""
    monkeypatch.chdir(shutil.copytree(FORMATS / request.param, tmp_path / "stored"))
    rows = read_lines("chats.jsonl")
    rows[1]["messages"][1]["content"] += " Yes."
    write_lines(Path("edited.jsonl"), rows)


def cached(*overrides):
    cache_teacher(load_config("config.yaml", list(overrides)))


def kd_losses(folder, *overrides):
    distill("config.yaml", [f"output_dir={folder}", "max_steps=1", "val_data=null", *overrides])
    return Output(Path(folder)).column("kd_loss")


@pytest.mark.usefixtures("_release")
@pytest.mark.parametrize(("name", "top_k"), [("exact", "null"), ("top_k", 4)])
def test_a_cache_of_a_release_serves_what_is_unchanged_and_gains_the_rest(name, top_k, capsys):
    settings = ("data=edited.jsonl", f"teacher_cache_top_k={top_k}")
    shard = Path(name, "shard_000000.safetensors")
    written = shard.stat().st_mtime_ns
    with pytest.raises(UserError, match=r"(?s)lacks 1 of 3 documents.*row 2.*tune run tt_ext/cache_teacher"):
        kd_losses("refused", *settings, f"teacher_cache={name}")
    cached(*settings, f"teacher_cache={name}")
    assert "3 documents are there already" in capsys.readouterr().out
    assert shard.stat().st_mtime_ns == written
    if name == "top_k":
        cached(*settings, "teacher_cache=anew")
    expected = kd_losses("expected", *settings, *(["teacher_cache=anew"] if name == "top_k" else []))
    assert kd_losses("extended", *settings, f"teacher_cache={name}") == pytest.approx(expected, rel=1e-4)


@pytest.mark.usefixtures("_release")
def test_a_cache_of_a_release_does_not_serve_the_same_tokens_with_other_labels():
    labels, cache = ("dataset.train_on_input=True", "teacher_prompt=null"), "teacher_cache=exact"
    with pytest.raises(UserError, match="lacks 3 of 3 documents"):
        kd_losses("refused", *labels, cache)
    cached(*labels, cache)
    assert kd_losses("extended", *labels, cache) == pytest.approx(kd_losses("live", *labels), rel=1e-4)


@pytest.mark.usefixtures("_release")
def test_a_cache_of_a_release_takes_documents_only_from_its_own_teacher():
    settings = ("data=edited.jsonl", "teacher_cache=exact")
    with pytest.raises(UserError, match="it began in fp32"):
        cached(*settings, "dtype=bf16")
    with pytest.raises(UserError, match="has other weights"):
        cached(*settings, "teacher=student")
    edit_json(Path("teacher/config.json"), lambda fields: fields.update(rms_norm_eps=0.1))
    with pytest.raises(UserError, match="rms_norm_eps"):
        cached(*settings)


def test_a_head_that_a_releases_fingerprint_did_not_cover_is_compared(run, tmp_path):
    teacher = write_toy(tmp_path / "wide", vocab_size=2**15 + 8)
    run.cache(f"teacher={teacher}", run.data(ROWS[:1]))
    edit_json(run.root / "cache/cache.json", lambda record: record["teacher"].update(digest=None, stamp=None))
    edit_weights(teacher, lambda tensors: tensors["lm_head.weight"][-1].add_(1))
    with pytest.raises(UserError, match="its head has other weights"):
        run.cache(f"teacher={teacher}", run.data(ROWS[:2]))


def test_training_from_a_cache_notices_a_new_template_of_the_teacher(run):
    teacher = shutil.copytree(run.toys.teacher, run.root / "teacher")
    settings = (run.data(demo_chats(2)), f"teacher={teacher}")
    cache = run.cache(*settings)
    template = teacher / "chat_template.jinja"
    template.write_text("<|im_start|>system\nBe brief.<|im_end|>\n" + template.read_text())
    with pytest.raises(UserError, match=r"(?s)lacks 2 of 2 .*the teacher's chat template.*cache_teacher"):
        run(*settings, cache)
