import csv
import gc
import json
import shutil
from unittest import mock

import pytest
import sacrebleu
from support import other_tokenizers
from support.answers import MAX_NEW_TOKENS, greedy
from support.chat_servers import ChatStandIn, by_reference
from support.gguf_files import toy_gguf
from support.harness_tasks import TASKS, write_task
from support.processes import TUNE, execute
from support.runs import ALL_WEIGHTS, CONFIG, Runner, demo_chats, write_lines

from tt_ext import api
from tt_ext.answers.answering import Answerer
from tt_ext.answers.evaluate import evaluate
from tt_ext.cli import main
from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.models.interface import CausalLM
from tt_ext.training import distill

pytestmark = pytest.mark.slow  # Each evaluation loads three models.

CHATS = [row["messages"][:1] for row in demo_chats(10)]
NOTES = [
    "=1+1",
    "@SUM(A1)",
    " -2+3",
    "\uff1dA1",
    "\t=A1",
    'caf\u00e9, "quoted"\nnext',
    "<script>x</script>",
    7,
    None,
    [1],
]


@pytest.fixture(scope="module")
def trained(toys, tmp_path_factory):
    """A student that has learnt to give every prompt the answer that the held-out rows have too."""
    runner = Runner(toys, root := tmp_path_factory.mktemp("verdict"))
    answer = [{"role": "assistant", "content": "That is so."}]
    held_out = [{"messages": [*chat, *answer], "=id": n, "note": NOTES[n]} for n, chat in enumerate(CHATS)]
    rows = [{"messages": [row["messages"][0], *answer]} for row in demo_chats(40)[10:]]
    settings = [runner.data(rows), f"val_data={write_lines(root / 'val.jsonl', held_out)}", ALL_WEIGHTS]
    settings += [
        "max_steps=25",
        "optimizer.lr=0.01",
        "kd_ratio=0.01",
        f"generate.max_new_tokens={MAX_NEW_TOKENS}",
    ]
    return runner(*settings).folder, settings


@pytest.fixture
def scored(toys, trained, tmp_path):
    def score(*overrides, metrics=None):
        return evaluate(load_config(CONFIG, [*score.settings, *overrides]), metrics)

    score.folder = shutil.copytree(trained[0], tmp_path / "run")
    score.settings = toys.settings(score.folder, *trained[1])
    return score


def test_the_verdict_tells_a_better_a_worse_and_an_equal_model(toys, scored, tmp_path):
    copy = shutil.copytree(scored.folder / "final", tmp_path / "copy")
    other = other_tokenizers.write_checkpoint(
        tmp_path / "other", other_tokenizers.byte_level(380, seed=1), padding=0
    )
    result = scored(f"evaluate.models={{copy: {copy}, other: {other}}}")
    found = {(each["model"], each["against"]): each for each in result.record["comparisons"]}
    assert (result.outcome, result.record["verdict"]["measure"]) == ("better", "chrf_reference")
    assert [found[name, "after"]["outcome"] for name in ("copy", "other")] == ["not distinguishable", "worse"]
    assert {each["outcome"] for each in found["copy", "after"]["by_measure"].values()} == {
        "not distinguishable"
    }
    for name, folder in {
        "before": toys.student,
        "after": copy,
        "teacher": toys.teacher,
        "other": other,
    }.items():
        scores = [
            sacrebleu.sentence_chrf(each.content, ["That is so."]).score for each in greedy(folder, CHATS)
        ]
        assert result.means[name]["chrf_reference"] == pytest.approx(sum(scores) / 10)
    assert result.means["copy"]["perplexity"] == pytest.approx(result.means["after"]["perplexity"], rel=1e-4)
    assert "perplexity" not in result.means["other"]
    assert result.verdict.startswith(
        "The trained student is better than the untrained student, by chrF to the reference"
    )
    assert "closed all of its lead" in result.verdict and "of the teacher's" in result.verdict
    page = result.report.read_text()
    assert (
        page.index("is better than")
        < page.index("got worse")
        < page.index("Means over")
        < page.index("Training")
    )


def test_the_first_metric_decides_and_orders_the_rows_that_got_worse(scored):
    def unlike_training(completion, row, **_):
        return -row["=id"] * (completion == "That is so.")

    result = scored(metrics=[unlike_training])
    assert result.outcome == "worse"
    assert result.record["verdict"]["worse_rows"] == list(range(9, 0, -1))
    assert "It is better, though, by chrF to the reference" in result.verdict


def test_the_share_of_the_teachers_lead_that_was_closed(toys, scored):
    of_teacher = {each.content for each in greedy(toys.teacher, CHATS)}

    def quality(completion, **_):
        return 5 if completion in of_teacher else 2 if completion == "That is so." else 1

    assert "training closed 25% of its lead" in scored(metrics=[quality]).verdict


def test_a_metric_that_raises_or_a_kill_costs_no_answer(scored, monkeypatch):
    answer, answered, loads = Answerer.answer, [], []

    def killed_at_the_13th(*arguments):
        for each in answer(*arguments):
            if len(answered) == 12 and not loads:
                raise KeyboardInterrupt
            answered.append(each)
            yield each

    monkeypatch.setattr(Answerer, "answer", killed_at_the_13th)
    with pytest.raises(KeyboardInterrupt):
        scored()
    loads.append("from now on")
    with pytest.raises(UserError, match=r"raised KeyError.*val.jsonl, row 1\."):
        scored(metrics=[lambda row, **_: row["absent"]])
    assert len(answered) == 30
    monkeypatch.setattr(CausalLM, "load", None)
    first = scored(metrics=[lambda completion, **_: len(completion)])
    assert (len(answered), first.means["after"]["lambda"]) == (30, len("That is so."))
    assert not list(scored.folder.glob(".evaluation/teacher_outputs"))


def test_stored_answers_are_not_taken_for_those_of_other_weights_or_limits(scored):
    first = scored()
    assert scored("generate.max_new_tokens=2").record["answers"]["after"]["length"] == 2
    for file in scored.folder.glob(".evaluation/models/*/*.jsonl"):
        file.write_text(file.read_text().replace("That is", "This is"))
    assert scored().record["generations"] == first.record["generations"]
    more = ["max_steps=26", "resume_from_checkpoint=True", "optimizer.lr=0.001"]
    distill(CONFIG, [*scored.settings, *more])
    assert not (scored.folder / "answers.csv").exists()
    assert scored().means["after"]["perplexity"] != first.means["after"]["perplexity"]


def test_one_model_is_in_memory_at_a_time(toys, scored):
    load, most = CausalLM.load, []

    def counting(model, options):
        load(model, options)
        loaded = [each for each in gc.get_objects() if type(each) is CausalLM and hasattr(each, "root")]
        most.append(len([each for each in loaded if id(each) not in earlier]))

    gc.collect()
    earlier = {id(each): each for each in gc.get_objects() if type(each) is CausalLM}
    with mock.patch.object(CausalLM, "load", counting):
        scored(f"evaluate.models.other={toys.teacher}", "teacher_prompt=Be brief.")
    assert most == [1] * 5


def test_a_served_model_a_gguf_file_and_a_judge(toys, scored, tmp_path, monkeypatch):
    monkeypatch.setenv("TT_EXT_MODEL_API_KEY_MY_API", "sesame")
    file, rounded = toy_gguf(tmp_path, "qwen3", "Q4_0")
    rounded.save_pretrained(tmp_path / "qwen3")
    with (
        ChatStandIn(lambda _: "That is not so.", api_key="sesame") as served,
        ChatStandIn(by_reference) as judge,
    ):
        settings = [
            f"evaluate.models={{my-api: '{served.url}', q4: {file}}}",
            f"evaluate.judge_url={judge.url}",
        ]
        result = scored(*settings, "tokenizer.chat_template_kwargs.enable_thinking=false")
    assert {json.dumps(body["chat_template_kwargs"]) for body in served.bodies} == {
        '{"enable_thinking": false}'
    }
    assert {row["my-api"] for row in result.record["generations"]} == {"That is not so."}
    expected = [each.content for each in greedy(tmp_path / "qwen3", CHATS)]
    assert [row["q4"] for row in result.record["generations"]] == expected
    assert not (scored.folder / ".evaluation/dequantized").exists()
    assert (result.outcome, result.record["verdict"]["measure"]) == ("better", "judge")
    assert "model-labelled" in result.verdict
    found = {(each["model"], each["against"]): each["outcome"] for each in result.record["comparisons"]}
    assert found["my-api", "after"] == found["q4", "after"] == "worse"
    assert "sesame" not in result.report.read_text() + json.dumps(result.record)


def test_a_task_shows_what_the_student_forgot(scored, tmp_path):
    task = write_task(tmp_path / "tasks", "likelihood", **TASKS["likelihood"])
    result = scored(f"evaluate.tasks=[{task}]")
    assert result.outcome == "better" and "It has got worse at likelihood" in result.verdict


def test_answers_csv_keeps_the_rows_columns_and_holds_no_formula(scored):
    result = scored()
    assert result.answers_csv.read_bytes().startswith(b"\xef\xbb\xbf")
    with result.answers_csv.open(encoding="utf-8-sig", newline="") as file:
        lines = list(csv.DictReader(file))
    assert [line["'=id"] for line in lines] == [str(n) for n in range(10)]
    assert [line["note"] for line in lines] == [*(f"'{x}" for x in NOTES[:5]), *NOTES[5:7], "7", "", "[1]"]
    assert {(line["after.answer"], line["after.chrf_reference"]) for line in lines} == {
        ("That is so.", "100.0")
    }
    assert "<script>" not in result.report.read_text()

    edited = result.answers_csv.read_text(encoding="utf-8") + "my own note\n"
    result.answers_csv.write_text(edited, encoding="utf-8")
    with pytest.raises(UserError, match="not as tt_ext wrote it"):
        scored()
    assert result.answers_csv.read_text(encoding="utf-8") == edited


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("evaluate.models.after=x", "cannot be called 'after'"),
        ("evaluate.models.mine=/absent/folder", "evaluate.models.mine: .*absent"),
        ("evaluate.models.mine=absent.gguf", "evaluate.models.mine: .*absent.gguf"),
        ("evaluate.metrics=[repetitions]", "Did you mean 'repetition'"),
        ("evaluate.checkpoint=first", "last or best or a whole number"),
    ],
)
def test_a_mistake_is_refused_before_any_weights_load(scored, monkeypatch, override, message):
    monkeypatch.setattr(CausalLM, "load", None)
    with pytest.raises(UserError, match=message):
        scored(override)


@pytest.mark.soak
def test_the_recipe_takes_a_metric_from_the_working_folder(scored, tmp_path):
    (tmp_path / "mine.py").write_text("def length(completion, **_):\n    return len(completion)\n")
    command = [
        *TUNE,
        "tt_ext/evaluate",
        "--config",
        CONFIG,
        *scored.settings,
        "evaluate.metrics=[mine.length]",
    ]
    assert "the untrained student, by length" in execute(command, cwd=tmp_path)
    (scored.folder / "report.html").unlink()
    main(["report", str(scored.folder)])
    (sentence, *_) = json.loads((scored.folder / "evaluation.json").read_text())["verdict"]["sentences"]
    assert sentence in (scored.folder / "report.html").read_text()


def test_the_runs_settings_hold_even_once_its_checkpoints_are_deleted(run):
    folder = run(
        run.data(demo_chats(12)), "val_data=0.3", "answer_pattern=\\w+", "generate.max_new_tokens=3"
    ).folder
    shutil.rmtree(folder / "checkpoints")
    record = api.evaluate(CONFIG, {"output_dir": folder}).record
    assert (record["answer_pattern"], record["max_new_tokens"]) == ("\\w+", 3)
