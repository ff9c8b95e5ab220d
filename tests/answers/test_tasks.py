import json
import random
import sys
from pathlib import Path

import datasets
import pytest
from support.harness_tasks import TASKS, write_task, write_tasks
from support.models import BACKBONES, CPU, build

from tt_ext.answers import tasks
from tt_ext.answers.tasks import check_tasks, run_tasks
from tt_ext.config.schema import EvaluateConfig
from tt_ext.data.chat.tokenizer import hf_tokenizer
from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy
from tt_ext.models.interface import LoadOptions
from tt_ext.runtime.execution_mode import ExecutionMode

pytestmark = pytest.mark.slow  # The harness takes seconds to import.


@pytest.fixture(autouse=True)
def _few_shipped_tasks(monkeypatch):
    """Reading all of the harness's files takes longer than these tests together."""
    from lm_eval import tasks as shipped

    folders = [Path(shipped.__file__).parent / name for name in ("hellaswag", "humaneval")]
    monkeypatch.setattr(
        tasks,
        "_shipped_index",
        lambda: shipped.TaskManager(include_path=folders, include_defaults=False).task_index,
    )


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its context is shorter than the longer rows."""
    return write_toy(tmp_path_factory.mktemp("model"), max_position_embeddings=64, initializer_range=0.3)


def scored(source, entries, backbone=None, **settings):
    model = build(source, backbone)
    model.load(LoadOptions(CPU))
    config = EvaluateConfig(tasks=entries, **settings)
    return run_tasks(config, model, hf_tokenizer(str(source)), CPU, ExecutionMode(compile=False), 4)


def test_scores_are_those_of_the_harness_own_model(source, tmp_path, monkeypatch):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    entries = write_tasks(tmp_path / "tasks")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub")
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    before = set(tmp_path.rglob("*")), random.getstate()
    check_tasks(EvaluateConfig(tasks=entries))
    results = [scored(source, entries, backbone) for backbone in BACKBONES]
    assert (set(tmp_path.rglob("*")), random.getstate()) == before
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _results: None)
    oracle = simple_evaluate(
        HFLM(str(source), device="cpu", dtype="float32"),
        tasks=list(TASKS),
        task_manager=TaskManager(include_path=tmp_path / "tasks", include_defaults=False),
        bootstrap_iters=0,
    )
    lengths = [len(x["resps"][0][0]) for x in oracle["samples"]["writing"]]
    assert min(lengths) < 30 < 60 < max(lengths)  # Some end at a stop string, and some need a second round.
    for scores in results:
        assert [x.metric for x in scores.values()] == ["acc", "log_prob", "bits_per_byte", "checksum"]
        assert json.loads(json.dumps(scores)) == {name: list(x) for name, x in scores.items()}
        for name, (metric, greater_is_better, value, by_document) in scores.items():
            assert value == pytest.approx(oracle["results"][name][f"{metric},none"], rel=1e-5)
            assert greater_is_better == (name != "rolling")
            expected = [x[metric] for x in oracle["samples"][name]]
            assert by_document == (None if name == "rolling" else pytest.approx(expected, rel=1e-5))


def test_a_group_has_one_score_if_it_aggregates(source, tmp_path):
    for name in ("one", "two"):
        write_task(tmp_path, name, **TASKS["choice"])
    (tmp_path / "plain.yaml").write_text("group: plain\ntask: [one, two]\n")
    (tmp_path / "both.yaml").write_text(
        "group: both\ntask: [one, two]\naggregate_metric_list: [{metric: acc}]\n"
    )
    scores = scored(source, [str(tmp_path / "plain.yaml"), str(tmp_path / "both.yaml")], tasks_limit=3)
    assert list(scores) == ["one", "two", "both"]
    assert scores["both"].by_document == scores["one"].by_document + scores["two"].by_document
    assert len(scores["both"].by_document) == 6


def test_unsafe_tasks_are_refused_before_their_code_is_imported(tmp_path):
    unsafe = write_task(tmp_path, "unsafe", unsafe_code=True, **TASKS["writing"])
    (tmp_path / "functions.py").write_text("raise SystemExit")
    (tmp_path / "group.yaml").write_text("group: all\ntask: [{task: unsafe, num_fewshot: 1}]\n")
    for entry in (unsafe, str(tmp_path / "group.yaml"), "humaneval"):
        with pytest.raises(UserError, match="runs code that the model writes"):
            check_tasks(EvaluateConfig(tasks=[entry]))


def test_mistakes_are_named(source, tmp_path, monkeypatch):
    no_data = write_task(tmp_path, "no_data", dataset_kwargs={"data_files": str(tmp_path / "gone.jsonl")})
    for entry, message in [
        ("helaswag", "Did you mean hellaswag"),
        (str(tmp_path / "gone.yaml"), "cannot read .*gone.yaml"),
        (no_data, "cannot load .*gone.jsonl"),
    ]:
        with pytest.raises(UserError, match=message):
            check_tasks(EvaluateConfig(tasks=[entry]))
    broken = write_task(tmp_path, "broken", **TASKS["likelihood"] | {"process_results": "F.checksum"})
    with pytest.raises(UserError, match=r"failed on .*broken.yaml with AttributeError"):
        scored(source, [broken])
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    check_tasks(EvaluateConfig())
    with pytest.raises(UserError, match=r"\[tasks\]"):
        check_tasks(EvaluateConfig(tasks=["hellaswag"]))
