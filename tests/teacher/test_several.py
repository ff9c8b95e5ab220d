import json
import shutil

import pytest
import torch
from support import oracle, other_tokenizers, peft_oracle
from support.answers import MAX_NEW_TOKENS, greedy
from support.building import built
from support.families import write_tiny
from support.runs import (
    ALL_WEIGHTS,
    CONFIG,
    PLAIN_SGD,
    assert_same_weights,
    demo_chats,
    edit_weights,
    inject,
    read_lines,
    write_lines,
)
from support.servers import LlamaCpp, Vllm

from tt_ext.answers.evaluate import evaluate
from tt_ext.answers.generate import generate
from tt_ext.cli import main
from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy
from tt_ext.teacher.routing import Teachers
from tt_ext.training.cache_teacher import cache_teacher
from tt_ext.training.replay import replay

NAMES = ("math", None, "code", "math", "code", None, "math")
ROWS = [row | ({"teacher_id": name} if name else {}) for row, name in zip(demo_chats(7), NAMES, strict=True)]
# All rows are in one pack.
ONE_STEP = (*PLAIN_SGD, ALL_WEIGHTS, "max_steps=1", "tokenizer.max_seq_len=2048")
ANSWERS = (
    f"generate.max_new_tokens={MAX_NEW_TOKENS}",
    "generate.temperature=0",
    "generate.keep_unfinished=True",
)


@pytest.fixture(scope="module")
def folders(toys, tmp_path_factory):
    """They differ in size and in architecture, and one runs on transformers' modules."""
    root = tmp_path_factory.mktemp("several")
    math = write_toy(root / "math", "qwen3", seed=5, hidden_size=48, num_hidden_layers=3)
    return {"teacher": toys.teacher, "math": math, "code": write_tiny(root / "code", "gemma2", 6)}


@pytest.fixture
def named(folders):
    return [f"teachers.{name}={folders[name]}" for name in ("math", "code")]


def rows_of(name):
    return [{"messages": row["messages"]} for row in ROWS if row.get("teacher_id", "teacher") == name]


def config_of(run, *overrides, into="unused"):
    return load_config(CONFIG, run.toys.settings(run.root / into, *overrides))


@pytest.mark.parametrize(
    "settings",
    [(), ("kd_loss.chunk_size=7",), ("loss.label_smoothing=1e-12",)],
    ids=["fused", "small chunks", "on logits"],
)
def test_one_pack_with_rows_of_three_teachers_matches_transformers(run, toys, folders, named, settings):
    output = run(*ONE_STEP, run.data(ROWS), *named, *settings)
    assert json.loads((output.folder / "run.json").read_text())["data"]["packs"] == 1
    oracle.assert_took_step(output, toys.student, oracle.routed_step(toys.student, folders, ROWS))


def test_a_live_a_cached_and_a_served_teacher_share_a_step(run, toys, folders, named, serve, monkeypatch):
    monkeypatch.setenv("TT_EXT_TEACHER_API_KEY", "only for the default teacher")
    monkeypatch.setenv("TT_EXT_TEACHER_API_KEY_MATH", "sesame")
    server = serve(Vllm, folders["math"], api_key="sesame")
    settings = (*ONE_STEP, run.data(ROWS), *named, f"teachers.code.cache={run.root / 'cache'}")
    cache_teacher(config_of(run, *settings))
    output = run(*settings, f"teachers.math.url={server.url}")
    oracle.assert_took_step(output, toys.student, oracle.routed_step(toys.student, folders, ROWS))
    with pytest.raises(UserError, match=r"(?s)The teacher code: .* lacks 5 of 7 documents"):
        everything = [row | {"teacher_id": "code"} for row in ROWS]
        run(*settings, run.data(everything, "code.jsonl"), "~teachers.math")


@pytest.mark.parametrize("on_policy", [False, True])
def test_each_teacher_keeps_its_own_tokenizer_prompt_and_quantization(run, folders, tmp_path, on_policy):
    other = other_tokenizers.write_checkpoint(tmp_path / "other", other_tokenizers.sentencepiece(380, seed=1))
    padded = write_toy(tmp_path / "padded", seed=7, vocab_size=448)
    own = {
        "math": {"source": str(padded), "quantize": "int8", "prompt": "Show your work: 1 #2"},
        "code": {"source": str(other), "alignment": "bytes"},
    }
    alone = {
        "teacher": [],
        "math": [f"teacher={padded}", "teacher_model.quantize=int8", "teacher_prompt=Show your work: 1 #2"],
        "code": [f"teacher={other}", "teacher_alignment=bytes"],
    }
    step = (
        *ONE_STEP,
        "optimizer.lr=0.01",
        f"on_policy={{fraction: {int(on_policy)}, temperature: 0, max_new_tokens: 6}}",
    )
    keys = [f"teachers.{name}.{key}={x}" for name, block in own.items() for key, x in block.items()]
    together = run(*step, run.data(ROWS), *keys)
    (line,), expected = together.steps, dict.fromkeys(together.weights, 0)
    for name, settings in alone.items():
        one = run(*step, run.data(rows_of(name), f"{name}.jsonl"), *settings)
        assert line[f"kd_loss/{name}"] == pytest.approx(one.steps[0]["kd_loss"], rel=1e-4)
        share = one.steps[0]["tokens"] / line["tokens"]
        expected = {key: total + share * one.weights[key] for key, total in expected.items()}
    torch.testing.assert_close(together.weights, expected, atol=3e-7, rtol=0)


@pytest.mark.parametrize("base", ["teacher", "code"], ids=["torchtune's modules", "transformers' modules"])
def test_adapters_on_one_base_load_it_once_and_match_peft(run, toys, folders, tmp_path, base):
    base, merged = folders[base], {"teacher": folders[base]}
    settings = {
        "math": {"r": 2, "use_dora": True},
        "code": {"r": 6, "target_modules": ["q_proj", "down_proj"]},
    }
    for name, options in settings.items():
        adapter = peft_oracle.write_adapter(tmp_path / name, base, **options)
        peft_oracle.load(base, adapter).merge_and_unload().save_pretrained(tmp_path / f"merged_{name}")
        merged[name] = tmp_path / f"merged_{name}"
    teachers = (f"teacher={base}", *(f"teachers.{name}={tmp_path / name}" for name in settings))
    assert list(built(toys, tmp_path, run.data(ROWS), *teachers).models) == ["teacher", "student"]
    output = run(*ONE_STEP, run.data(ROWS), *teachers)
    oracle.assert_took_step(output, toys.student, oracle.routed_step(toys.student, merged, ROWS))


def test_a_data_set_names_its_teacher_and_a_column_overrides_that(run, toys, folders, named, tmp_path):
    math = write_lines(
        tmp_path / "math.jsonl", [*rows_of("math"), rows_of("teacher")[0] | {"teacher_id": "teacher"}]
    )
    code = tmp_path / "code.csv"
    cells = [
        json.dumps(row["messages"]).replace('"', '""') for row in (*rows_of("code"), rows_of("teacher")[1])
    ]
    code.write_text(f'Messages,Teacher_ID\r\n"{cells[0]}", code \r\n"{cells[1]}",code\r\n"{cells[2]}",\r\n')
    sets = f"dataset=[{{source: {math}, teacher_id: math}}, {{source: {code}}}]"
    output = run(*ONE_STEP, "data=null", "~dataset", sets, *named)
    oracle.assert_took_step(output, toys.student, oracle.routed_step(toys.student, folders, ROWS))


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (
            [*ROWS, ROWS[0] | {"teacher_id": "maths"}],
            (),
            r"rows.jsonl, row 8: .*'maths'.*teacher, code, math",
        ),
        ([*ROWS, ROWS[0] | {"teacher_id": "Math"}], ("dataset.skip_bad_rows=True",), "row 8: .*'Math'"),
        (ROWS, ("dataset.teacher_id=law",), "The data set .*rows.jsonl: its teacher_id is 'law'"),
        (
            ROWS,
            ("dataset.columns.teacher_id=domian", "data=${tt_ext.bundled:demo_chats.jsonl}"),
            "no column 'domian'",
        ),
        (ROWS[2:4], ("val_data=${tt_ext.bundled:demo_chats.jsonl}",), "Rows of val_data name no teacher"),
        (ROWS, ("teachers.Math=x",), "Math and math differ only in case"),
        (ROWS, ("teacher_cache=absent",), "default teacher. If no row is meant for it, pass teacher=null"),
        (ROWS, ("~dataset", "dataset=[{source: a}]", "dataset.teacher_id=math"), "dataset.0.teacher_id"),
        (ROWS, ("teacher=null",), "row 2: it has no teacher_id, and teacher is null.*code, math"),
        (ROWS, ("teachers=null",), "row 1: .*'math'.*dataset.columns.teacher_id=null"),
        (ROWS[:2], (), "No training row goes to the teacher code"),
        (ROWS, ("teachers.teacher=x",), "cannot be called 'teacher'"),
        (ROWS, ("teachers.math.quantise=int8",), "teachers.math.quantise.*quantize"),
        (ROWS, ("teachers.law.url=http://127.0.0.1:1",), "needs 'teachers.law.source'"),
        (ROWS, ("teachers.math.cache=c", "teachers.code.cache=./c"), "the same folder"),
        (ROWS, ("teachers.math.cache=c", "on_policy.fraction=1"), "teachers.math.cache=null"),
        (
            ROWS,
            ("teachers.math.cache=absent",),
            r"(?s)The teacher math: .*teacher_cache is teachers.math.cache",
        ),
        (ROWS, ("teacher=null", "teacher_prompt=Be brief."), "teachers.code.prompt"),
    ],
)
def test_a_mistake_is_refused_before_any_weights_load(run, named, monkeypatch, rows, settings, message):
    monkeypatch.setattr("tt_ext.training.run.Models.load_options", None)
    with pytest.raises(UserError, match=message):
        run(run.data(rows), *named, *settings)


def test_a_default_teacher_with_no_row_is_not_loaded(run, named, capsys):
    data = run.data([row for row in ROWS if "teacher_id" in row])
    output = run(data, *named)
    assert "so it is not loaded" in capsys.readouterr().out
    assert_same_weights(output, run(data, *named, "teacher=null"))


def test_the_column_can_be_ignored_and_means_nothing_without_a_teacher(run):
    plain = run.data([{"messages": row["messages"]} for row in ROWS], "plain.jsonl")
    assert_same_weights(run(run.data(ROWS), "dataset.columns.teacher_id=null"), run(plain))
    alone = ("teacher=null", "kd_ratio=0")
    assert_same_weights(run(run.data(ROWS), *alone), run(plain, *alone))


@pytest.mark.slow
def test_a_resume_is_exact_and_notices_another_teacher_or_routing(run, folders, named, tmp_path, capsys):
    math = shutil.copytree(folders["math"], tmp_path / "math")
    data = (run.data(ROWS), "tokenizer.max_seq_len=256", "on_policy={fraction: 0.5, max_new_tokens: 4}")
    teachers = (*named, f"teachers.math={math}")
    run(*data, *teachers, into="resumed")
    resume = (*data, "resume_from_checkpoint=True")
    assert_same_weights(run(*resume, "max_steps=3", into="resumed"), run(*data, *teachers, "max_steps=3"))
    assert "Warning" not in capsys.readouterr().out

    edit_weights(math, lambda weights: weights["model.norm.weight"].mul_(2))
    run(*resume, "max_steps=4", into="resumed")
    assert "the teacher math has changed since the checkpoint" in capsys.readouterr().out
    run.data([ROWS[0] | {"teacher_id": "code"}, *ROWS[1:]])
    with pytest.raises(UserError, match="Cannot use the checkpoint"):
        run(*resume, "max_steps=5", into="resumed")


def test_a_resume_onto_a_top_k_cache_starts_a_new_baseline(run, named, capsys):
    settings = (run.data(ROWS), f"val_{run.data(ROWS[:1], 'val.jsonl')}", *named)
    cache = (f"teachers.code.cache={run.root / 'cache'}", "teachers.code.cache_top_k=4")
    run(*settings, into="resumed")
    cache_teacher(config_of(run, *settings, *cache))
    output = run(*settings, cache[0], "max_steps=3", "resume_from_checkpoint=True", into="resumed")
    assert "the teacher code gave its whole distribution before" in capsys.readouterr().out
    assert [line.get("new_baseline") for line in output.validations] == [None, None, True, None]


def test_a_weight_of_0_switches_a_teacher_off(run, named, tmp_path):
    files = {name: write_lines(tmp_path / f"{name}.jsonl", rows_of(name)) for name in ("math", "code")}
    sets = [
        {"source": str(file), "teacher_id": name, "weight": int(name == "code")}
        for name, file in files.items()
    ]
    output = run("data=null", "~dataset", f"dataset={json.dumps(sets)}", *named)
    assert [name for name in output.steps[0] if name.startswith("kd_loss/")] == ["kd_loss/code"]


def test_an_incident_replays_with_its_teachers_and_keeps_their_secrets(run, named, serve, folders):
    url = serve(LlamaCpp, folders["math"]).url.replace("//", "//me:sesame@")
    teachers = (*named, f"teachers.math.url={url}", "teachers.code.prompt=A private prompt.")
    clean = run(*ONE_STEP, run.data(ROWS), *teachers).steps[0]
    folder = run(*ONE_STEP, "max_steps=2", run.data(ROWS), *teachers, inject("student_nan")).folder
    terms = replay(folder / "incidents/step_1", ["guard.inject.fault=null"]).metrics.terms
    assert terms == pytest.approx({name: clean[name] for name in terms}, rel=1e-5)
    assert "kd_loss/math" in terms
    assert "private" not in (folder / "incidents/step_1/bug_report.md").read_text()
    assert not [file for file in folder.rglob("*") if file.is_file() and b"sesame" in file.read_bytes()]


def test_each_teacher_answers_its_own_prompts_one_at_a_time(run, folders, named, monkeypatch):
    loaded, load = [], Teachers.load

    def loading(teachers, options):
        assert all(earlier.backend.model is None for earlier in loaded)
        loaded.extend(teachers.values())
        load(teachers, options)

    monkeypatch.setattr(Teachers, "load", loading)
    prompts = [row | {"messages": row["messages"][:1]} for row in ROWS]
    output = run.root / "answers.jsonl"
    settings = (*named, *ANSWERS, f"generate.output={output}")
    with pytest.raises(UserError, match=r"row 8: .*'law'"):
        generate(config_of(run, run.data([*prompts, prompts[0] | {"teacher_id": "law"}]), *settings))
    with pytest.raises(UserError, match="No row goes to the teacher code"):
        generate(config_of(run, run.data(prompts[:2]), *settings))
    assert not loaded
    generate(config_of(run, run.data(prompts), *settings))
    written = read_lines(output)
    assert [row.get("teacher_id") for row in written] == list(NAMES)
    for row, name in zip(written, NAMES, strict=True):
        (expected,) = greedy(folders[name or "teacher"], [row["messages"][:1]])
        assert row["messages"][1]["content"].strip() == expected.content.strip()


def test_evaluation_compares_each_row_with_its_own_teacher(run, toys, folders, named):
    held_out = [row | {"teacher_id": name} for row, name in zip(demo_chats(10)[7:], folders, strict=True)]
    settings = (run.data(ROWS), f"val_data={write_lines(run.root / 'val.jsonl', held_out)}", *named, *ANSWERS)
    output = run(*settings, into="scored")
    expected, _ = oracle.routed_step(toys.student, folders, held_out)
    for name in folders:
        assert output.validations[0][f"val_kd_loss/{name}"] == pytest.approx(
            expected[f"kd_loss/{name}"], rel=1e-4
        )
    assert all(folder.name in (output.folder / "final/README.md").read_text() for folder in folders.values())

    evaluate(config_of(run, *settings, into="scored"))
    results = json.loads((output.folder / "evaluation.json").read_text())
    assert results["scores"]["before"]["kl"] == pytest.approx(expected["kd_loss"], rel=1e-4)
    for row, found in zip(held_out, results["generations"], strict=True):
        assert found["teacher"] == greedy(folders[row["teacher_id"]], [row["messages"][:-1]])[0].text


@pytest.mark.slow
def test_the_plan_holds_every_live_teacher_and_times_each_on_its_own_rows(run, folders, named, capsys):
    def plan(rows, *settings):
        arguments = run.toys.settings("unused", run.data(rows), "max_steps=null", *settings)
        main(["plan", "--config", CONFIG, "--json", "--tflops", "1", *arguments])
        found = json.loads(capsys.readouterr().out)
        return found["parts"]["teacher"], found["speed_estimate"]["parts"]["teacher's layers"]["flops"]

    alone = [plan(rows_of(name), f"teacher={folder}") for name, folder in folders.items()]
    assert plan(ROWS, *named) == pytest.approx(tuple(map(sum, zip(*alone, strict=True))), rel=0.03)
