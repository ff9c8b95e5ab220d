import sys
from dataclasses import replace

import numpy as np
import pytest
import sacrebleu
from scipy import stats

from tt_ext.answers.answering import Answer
from tt_ext.answers.judge import Judgement
from tt_ext.answers.measuring import Measured
from tt_ext.answers.metrics import built_in_metrics, repeats_itself, resolve_metrics, score_answers
from tt_ext.answers.questions import Question
from tt_ext.answers.results import Results
from tt_ext.answers.verdict import Verdict, choose_measure, compare
from tt_ext.errors import UserError

QUESTION = Question(
    "rows.jsonl, row 3", "teacher", np.zeros(1), np.zeros(1), "Why?", reference="Because it is."
)


def answer(content="", calls=(), is_unreadable=False):
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return Answer(content, content, 5, True, calls, is_unreadable)


def scores(given, of_teacher, metrics=None):
    found = score_answers(metrics or built_in_metrics(None), [QUESTION], [given], [of_teacher])
    return {name: value for name, (value,) in found.items()}


def test_chrf_is_that_of_sacrebleu_and_nothing_else_applies_to_prose():
    assert scores(answer("It is so."), answer("So it is.")) == {
        "chrf_reference": sacrebleu.sentence_chrf("It is so.", ["Because it is."]).score,
        "chrf_teacher": sacrebleu.sentence_chrf("It is so.", ["So it is."]).score,
        "repetition": 0,
        "stop_rate": 1,
    }


@pytest.mark.parametrize(
    ("text", "is_valid", "matches"),
    [
        ('{"b": [1.0, "x"], "a": true}', 1, 1),
        ('```json\n{"a": true, "b": [1, "x"]}\n```', 1, 1),
        ('{"a": 1, "b": [1, "x"]}', 1, 0),
        ('{"a": true, "b": ["x", 1]}', 1, 0),
        ('{"a": true, "b": [1, "x"]', 0, 0),
        ('{"a": NaN}', 0, 0),
        ('Sure: {"a": true, "b": [1, "x"]}', 0, 0),
        ("[" * 5000, 0, 0),
        ("7", 0, 0),
    ],
    ids=range(9),
)
def test_json_is_compared_by_value(text, is_valid, matches):
    found = scores(answer(text), answer('{"a": true, "b": [1, "x"]}'))
    assert (found["json_valid"], found["json_match"]) == (is_valid, matches)


def test_tool_calls_are_compared_in_any_order():
    calls = [("add", {"a": 1, "b": 2}), ("now", {})]
    given = [
        answer(calls=calls[::-1]),
        answer(calls=calls[:1]),
        answer(calls=calls, is_unreadable=True),
        answer("No."),
    ]
    found = [scores(each, answer(calls=calls)) for each in given]
    assert [(each["tool_call_valid"], each["tool_call_match"]) for each in found] == [
        (1, 1),
        (1, 0),
        (0, 0),
        (0, 0),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I like it. " * 12, True),
        ("!" * 60, True),
        ("\u6211\u559c\u6b22\u5b83\u3002" * 20, True),
        ("Here is a list of things that one could do. " + "1. Go to the shop and buy some milk. " * 6, True),
        ("", False),
        ("Yes.", False),
        ("def f(x):\n" + " " * 80 + "return x", False),
        (str([{"name": name, "age": len(name)} for name in ("Ann", "Barbara", "Cecil", "Dmitri")]), False),
    ],
    ids=range(8),
)
def test_repetition(text, expected):
    assert repeats_itself(text) is expected


def test_a_users_function_gets_the_documented_keywords_and_may_not_spoil_them():
    seen = []

    def spoiling(**arguments):
        seen.append({name: str(value) for name, value in arguments.items()})
        arguments["messages"].clear()
        return np.float32(0.5)

    metrics = resolve_metrics([spoiling, spoiling, lambda **_: None, "stop_rate"], None)
    assert scores(answer("A"), answer("B"), metrics) == {"spoiling": 0.5, "spoiling_2": 0.5, "stop_rate": 1}
    messages = "[{'role': 'user', 'content': 'Why?'}]"
    texts = {"completion": "A", "reference": "Because it is.", "teacher_completion": "B"}
    assert seen == [{"messages": messages, **texts, "row": "{}"}] * 2


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("chrf", "no built-in metric.*chrf_teacher"),
        ("absent_module.f", "evaluate.metrics: .*absent_module"),
        ("math.pi", "not a function"),
        (lambda completion: 1, "cannot take the keywords messages, completion"),
        (lambda **_: 1 / 0, "raised ZeroDivisionError.*rows.jsonl, row 3"),
        (lambda **_: "good", "returned 'good' on rows.jsonl, row 3"),
        (lambda **_: float("nan"), "returned nan"),
        (lambda **_: 1e308, "ordinary size"),
        (lambda **_: sys.exit(3), "raised SystemExit"),
    ],
    ids=range(9),
)
def test_a_bad_metric_is_named(entry, message):
    with pytest.raises(UserError, match=message):
        scores(answer(), answer(), resolve_metrics([entry], None))


def test_the_interval_is_that_of_a_paired_t_test():
    before = np.random.rand(30)
    after = before + 0.02 + 0.01 * np.random.randn(30)
    found = compare([*after, None, 1.0], [*before, 1.0, None], greater_is_better=True)
    assert found.interval == pytest.approx(tuple(stats.ttest_rel(after, before).confidence_interval()))
    assert (found.outcome, found.rows) == ("better", 30)
    assert compare(list(after), list(before), greater_is_better=False).outcome == "worse"


@pytest.mark.parametrize(
    ("rows", "outcome"), [(1, "not distinguishable"), (5, "not distinguishable"), (6, "better")]
)
def test_a_few_rows_that_agree_may_be_chance(rows, outcome):
    assert compare([1.0] * rows, [0.0] * rows, True).outcome == outcome


def test_equally_good_models_are_seldom_told_apart():
    outcomes = [compare(*np.random.binomial(1, 0.4, (2, 40)).tolist(), True).outcome for _ in range(400)]
    assert outcomes.count("not distinguishable") >= 0.92 * 400


def test_repeating_makes_a_model_worse_unless_its_answers_are_more_often_right():
    gain, repeats = compare([1.0] * 10, [0.0] * 10, True), compare([1.0] * 10, [0.0] * 10, False)
    for measure, outcome in {"chrf_reference": "worse", "exact_match": "better"}.items():
        comparisons = {measure: gain, "repetition": repeats}
        assert (
            Verdict.of("after", "before", choose_measure(comparisons, None, 10, 0), comparisons).outcome
            == outcome
        )


def results(questions, judgement=None, **by_model):
    models = {name: Measured(name, answers=[each] * len(questions)) for name, each in by_model.items()}
    judged = {("after", "before"): [judgement] * len(questions)} if judgement else {}
    return Results(questions, models, built_in_metrics(None), judged, None)


def decided(reference, **arguments):
    main = results([replace(QUESTION, reference=reference)] * 8, **arguments).verdicts[0]
    return main.outcome, main.measure


def test_a_right_answer_may_be_repetitive():
    table = "| not applicable | needs no review |\n" * 8
    assert decided(table, before=answer("No."), after=answer(table)) == ("better", "chrf_reference")
    assert decided(table, before=answer("No."), after=answer(table * 3)) == ("worse", "repetition")
    assert scores(answer(str([[1, 2, 3, 4, 5]] * 20)), answer())["repetition"] == 0


def test_the_reference_outranks_the_teacher():
    right, wrong = answer('{"a": 1}'), answer('{"a": 2}')
    assert decided('{"a":1}', before=wrong, after=right, teacher=wrong) == ("better", "json_reference")
    near = answer('{"a": "the sky is blue"}')
    assert decided('{"a": "skies are blue"}', before=wrong, after=near) == ("better", "chrf_reference")


@pytest.mark.parametrize("useless", [Judgement(0.5, is_inconsistent=True), Judgement(None, unreadable=2)])
def test_a_useless_judge_does_not_hide_a_worse_student(useless):
    models = {"before": answer("Because it is."), "after": answer("No.")}
    assert decided("Because it is.", judgement=useless, **models) == ("worse", "chrf_reference")
    assert decided("Because it is.", judgement=Judgement(1.0), **models) == ("better", "judge")
    (note,) = results([QUESTION] * 8, useless, **models).why_measures_do_not_decide()
    assert "stronger judge" in note


def test_a_measure_of_too_few_prompts_is_named():
    questions = [QUESTION] * 2 + [replace(QUESTION, reference=None)] * 6
    found = results(questions, before=answer("A"), after=answer("B"), teacher=answer("B"))
    assert found.verdicts[0].measure == "chrf_teacher"
    assert "chrf_reference applies to only 2 of 8" in found.why_measures_do_not_decide()[0]


def test_a_users_function_sees_tool_calls_and_replaces_no_other_measure():
    def loss(completion, **_):
        return completion == '{"name": "now", "arguments": {}}'

    assert scores(answer(calls=[("now", {})]), answer(), resolve_metrics([loss], None)) == {"loss_2": 1}
