import itertools
import json
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pandas
import pytest
from support.answers import MAX_NEW_TOKENS, greedy, scripted
from support.runs import CONFIG, chat, demo_chats, edit_json, read_lines, write_lines
from support.templates import TOOLS, answer, system, template_text, user

from tt_ext.answers.generate import generate
from tt_ext.answers.responses import ResponseParser
from tt_ext.config.loading import load_config
from tt_ext.data.chat.teacher_view import TeacherRenderer
from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy
from tt_ext.runtime.files import FolderLost

PROMPTS = [{"messages": row["messages"][:1]} for row in demo_chats(8)]
GREEDY, KEEP = "generate.temperature=0", "generate.keep_unfinished=True"
END = "<|im_end|>"


@pytest.fixture
def answered(run):
    def answered(rows, *overrides, into="answers.jsonl"):
        settings = (
            run.data(rows),
            f"generate.output={run.root / into}",
            f"generate.max_new_tokens={MAX_NEW_TOKENS}",
        )
        generate(load_config(CONFIG, run.toys.settings(run.root / "unused", *settings, *overrides)))
        return read_lines(run.root / into)

    return answered


def with_template(run, role, name):
    folder = shutil.copytree(getattr(run.toys, role), run.root / role)
    (folder / "chat_template.jinja").write_text(template_text(name))
    return f"{role}={folder}"


def test_greedy_answers_are_transformers_and_unfinished_ones_are_counted(run, answered, capsys):
    expected = greedy(run.toys.teacher, [row["messages"] for row in PROMPTS])
    rows = [
        {"messages": [*row["messages"], answer(x.content)]} for row, x in zip(PROMPTS, expected, strict=True)
    ]
    unfinished = sum(not each.stopped for each in expected)
    assert 0 < unfinished < len(PROMPTS)
    finished = [row for row, x in zip(rows, expected, strict=True) if x.stopped and x.content.strip()]
    assert answered(PROMPTS, GREEDY, "student=no/such-model") == finished
    assert f"{unfinished} of 8 answers are left out as unfinished" in capsys.readouterr().out
    assert answered(PROMPTS, GREEDY, KEEP, into="all.jsonl") == [
        row for row in rows if row["messages"][-1]["content"].strip()
    ]
    assert run(f"data={run.root / 'answers.jsonl'}").steps[0]["tokens"] > 0


def test_the_teacher_reads_its_prompt_which_is_not_written(run, answered):
    rows = [PROMPTS[0], PROMPTS[1] | {"teacher_prompt": "Row secret."}]
    chats = [[system("Run secret."), *rows[0]["messages"]], [system("Row secret."), *rows[1]["messages"]]]
    written = answered(rows, GREEDY, KEEP, "teacher_prompt=Run secret.")
    assert written == [
        {"messages": [*messages[1:], answer(x.content)]}
        for messages, x in zip(chats, greedy(run.toys.teacher, chats), strict=True)
    ]
    assert not any("secret" in file.read_text() for file in run.root.glob(".answers*/*.json*"))


def test_a_killed_run_resumes_to_the_same_file(run, answered, capsys):
    settings = KEEP, "generate.samples=2"
    whole = answered(PROMPTS, *settings, "seed=3")
    assert len({row["messages"][-1]["content"] for row in whole}) > len(PROMPTS)
    (run.root / "answers.jsonl").unlink()
    (file,) = (run.root / ".answers.jsonl.progress").glob("answers_*")
    lines = file.read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join(lines[:5]) + lines[5][:40])
    assert answered(PROMPTS, *settings, "seed=null", "generate.batch_size=3") == whole
    assert "Resuming: 5 of 16" in capsys.readouterr().out
    assert answered(PROMPTS, *settings, "seed=3") == whole  # A finished job may be started again.
    assert "Resuming" not in capsys.readouterr().out


@contextmanager
def meddling(action):
    """Calls `action` with the number of answers so far, before `generate` stores each."""
    parse, counter = ResponseParser.parse, itertools.count()

    def parse_and_act(*arguments):
        action(next(counter))
        return parse(*arguments)

    with mock.patch.object(ResponseParser, "parse", parse_and_act):
        yield


def test_answers_that_are_lost_meanwhile_are_generated_again(run, answered):
    whole = answered(PROMPTS, KEEP, into="whole.jsonl")

    def lose(count):
        for file in run.root.glob(".answers.jsonl.progress/answers_*"):
            if count == 3:
                file.unlink()
            elif count == 5:
                file.write_text(file.read_text().replace('"answer": {', '"answer": {"x": {', 1))

    with meddling(lose):
        assert answered(PROMPTS, KEEP) == whole


def test_a_folder_that_keeps_losing_answers_gives_no_output(run, answered):
    with (
        meddling(lambda _: [file.unlink() for file in run.root.glob(".answers*/answers_*")]),
        pytest.raises(UserError, match="keep disappearing"),
    ):
        answered(PROMPTS[:2], KEEP)
    assert not (run.root / "answers.jsonl").exists()


def test_rows_are_encoded_as_they_are_needed_and_not_again_on_resume(run, answered, monkeypatch):
    monkeypatch.setattr("tt_ext.answers.prompts._READ_FIRST", 2)
    rows, settings = [chat(f"Q{n}?") for n in range(100)], (KEEP, "generate.batch_size=1")
    monkeypatch.setattr("tt_ext.generation.local._READ_AHEAD", 4)

    def stop_after_10(count):
        if count == 10:
            raise KeyboardInterrupt

    encode = TeacherRenderer.encode_prompt
    for first in (0, 10):
        with (
            mock.patch.object(TeacherRenderer, "encode_prompt", autospec=True, side_effect=encode) as spy,
            meddling(stop_after_10),
            pytest.raises(KeyboardInterrupt),
        ):
            answered(rows, *settings)
        encoded = [call.args[1].messages[0]["content"] for call in spy.call_args_list]
        assert encoded == [f"Q{n}?" for n in range(first, first + 12)]


def test_a_late_bad_row_loses_no_answer(run, answered, monkeypatch, capsys):
    monkeypatch.setattr("tt_ext.answers.prompts._READ_FIRST", 2)
    rows = [*PROMPTS[:3], {"text": "Prose."}, PROMPTS[4]]
    with pytest.raises(UserError, match=r"(?s)row 4: it holds plain text.*The 4 answers so far are kept"):
        answered(rows, KEEP)
    assert not (run.root / "answers.jsonl").exists()
    # The rows that have answers may be written in another way, as long as they give the same prompts.
    corrected = [{"prompt": row["messages"][0]["content"]} for row in PROMPTS[:5]]
    assert answered(corrected, KEEP) == answered(PROMPTS[:5], KEEP, into="straight.jsonl")
    assert "Resuming: 4 of 5" in capsys.readouterr().out


def test_the_configs_chat_template_is_the_teachers_too(run, answered):
    folder = shutil.copytree(run.toys.teacher, run.root / "with_template")
    template = folder / "chat_template.jinja"
    template.write_text("Be terse. " + template.read_text())
    expected = greedy(folder, [row["messages"] for row in PROMPTS[:3]])
    written = answered(PROMPTS[:3], GREEDY, KEEP, f"tokenizer.chat_template={template}")
    assert [row["messages"][-1]["content"] for row in written] == [each.content for each in expected]


def test_other_settings_are_refused_by_name(run, answered):
    answered(PROMPTS[:2], KEEP)
    other_teacher = write_toy(run.root / "other", seed=5)
    for rows, override, named in [
        (PROMPTS[:2], "generate.top_p=0.5", "generate.top_p: it was 1.0, and is 0.5"),
        (PROMPTS[:2], "seed=1", "seed: it was 0"),
        (PROMPTS[:2], "teacher_prompt=Hm", "teacher_prompt"),
        (PROMPTS[:2], f"teacher={other_teacher}", "has other weights"),
        (PROMPTS[:2], with_template(run, "teacher", "qwen2_5"), "the prompts.*row 1"),
        ([PROMPTS[0], PROMPTS[2]], KEEP, "the prompts.*row 2"),
        (PROMPTS[:1], KEEP, "at least 2 rows, and has 1"),
    ]:
        with pytest.raises(UserError, match=named):
            answered(rows, KEEP, override)
    edit_json(
        run.root / ".answers.jsonl.progress/generate.json", lambda record: record.update(format_version=99)
    )
    with pytest.raises(UserError, match="Upgrade tt_ext"):
        answered(PROMPTS[:2], KEEP)


def test_no_file_is_overwritten(run, answered):
    (run.root / "mine.jsonl").write_text("mine")
    answered(PROMPTS[:2], KEEP)
    (run.root / "answers.jsonl").write_text("edited")
    for name, text in {"mine.jsonl": "mine", "answers.jsonl": "edited"}.items():
        with pytest.raises(UserError, match="never overwritten"):
            answered(PROMPTS[:2], KEEP, into=name)
        assert (run.root / name).read_text() == text


def test_a_users_file_in_the_progress_folder_is_kept(run, answered):
    file = run.root / ".answers.jsonl.progress/generate.json"
    file.parent.mkdir()
    file.write_text('{"mine": 1}')
    with pytest.raises(UserError, match="not one of tt_ext's files"):
        answered(PROMPTS[:2], KEEP)
    assert file.read_text() == '{"mine": 1}'


def test_one_process_owns_an_output(run, answered):
    def start_another(_count):
        with pytest.raises(UserError, match="Another run is using"):
            answered(PROMPTS[:2], KEEP)
        (run.root / "answers.jsonl").write_text("mine")

    with meddling(start_another), pytest.raises(UserError, match="never overwritten"):
        answered(PROMPTS[:2], KEEP)
    assert (run.root / "answers.jsonl").read_text() == "mine"

    folder = run.root / ".lost.jsonl.progress"
    with meddling(lambda _: (shutil.rmtree(folder), folder.mkdir())), pytest.raises(FolderLost):
        answered(PROMPTS[:1], KEEP, into="lost.jsonl")
    assert not list(folder.iterdir())


def test_only_right_answers_are_kept_and_the_filter_can_change(run, answered, capsys):
    rows = [chat("A?", "So 12."), {"prompt": "B?", "reference": 7}, chat("C?", "3"), {"prompt": "D?"}]
    settings = "generate.only_correct=True", r"answer_pattern=\d+"
    with scripted(run.toys.teacher, [f"3 and 9: 12{END}", f"7 or 8{END}", "3"]):
        assert answered(rows, *settings) == [chat("A?", "3 and 9: 12")]
    said = capsys.readouterr().out
    assert "1 rows have no reference" in said
    assert "1 of 3 answers are left out as wrong" in said
    (run.root / "answers.jsonl").unlink()
    assert answered(rows, *settings, KEEP) == [chat("A?", "3 and 9: 12"), chat("C?", "3")]


def test_only_right_mathematical_answers_are_kept(run, answered):
    rows, right = [{"prompt": prompt, "reference": 0.5} for prompt in "AB"], r"So \boxed{\frac{1}{2}}."
    with scripted(run.toys.teacher, [right + END, r"Not 0.5: \boxed{\frac{1}{3}}" + END]):
        assert answered(rows, "generate.only_correct=True", "answer_pattern=math") == [
            {"reference": 0.5} | chat("A", right)
        ]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_numeric_references_match_from_any_kind_of_file(run, answered, kind):
    texts = ["So 27.", "It is 0.1", "0.0000001", "10,000,000,000,000,000,000,000", "Not 27.5 but 27"]
    table = pandas.DataFrame({"prompt": list("ABCDE"), "reference": [27.0, 0.1, 1e-7, 1e22, 27.5]})
    file = run.root / f"numbers.{kind}"
    if kind == "parquet":
        table.to_parquet(file)
    elif kind == "csv":
        table.to_csv(file, index=False)
    else:
        write_lines(file, table.to_dict("records"))
    with scripted(run.toys.teacher, [text + END for text in texts]):
        written = answered([], f"data={file}", "generate.only_correct=True", r"answer_pattern=\d+")
    assert [{"messages": row["messages"]} for row in written] == [
        chat(*pair) for pair in zip("ABCD", texts, strict=False)
    ]


@pytest.mark.parametrize(
    ("template", "opening"), [("qwen3", "<think>\n"), ("qwen3_thinking_2507", ""), ("qwen2_5", "<think>")]
)
def test_reasoning_that_never_ends_is_left_out_and_counted(run, answered, capsys, template, opening):
    mention = "A <think> tag has 7."
    texts = [f"{opening}It is 7.{END}", f"{opening}It is 7, or", f"{opening}Hm.\n</think>\n\n{mention}{END}"]
    settings = with_template(run, "teacher", template), KEEP, r"answer_pattern=\d+"
    with scripted(run.toys.teacher, texts):
        (row,) = answered([chat(question, "7") for question in "ABC"], *settings)
    assert row["messages"][-1]["content"].endswith(mention)
    said = capsys.readouterr().out
    assert "2 of 3 answers are left out as reasoning with no answer" in said
    assert "Exact match: 33.3%" in said


def test_reasoning_tools_and_template_arguments_train_as_written(run, answered):
    history = [user("Hi"), answer("Not this") | {"weight": 0}, user("Rain?")]
    row = {"messages": history, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}}
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    text = f"<think>\nWHY\n</think>\n\n<tool_call>\n{json.dumps(function)}\n</tool_call>{END}"
    teacher, student = (with_template(run, role, "qwen3") for role in ("teacher", "student"))
    call = {"type": "function", "function": function}
    with scripted(run.toys.teacher, [text]):
        assert answered([row], teacher, student) == [
            row | {"messages": [*history, answer("", call, reasoning="WHY")]}
        ]
        # The toy's own template has no place for reasoning, and would drop the field.
        (inline,) = answered([row], teacher, into="inline.jsonl")
        assert inline["messages"][-1] == answer("<think>\nWHY\n</think>\n\n", call)
    output = run(
        f"data={run.root / 'answers.jsonl'}", teacher, student, "tokenizer.max_seq_len=2048", "max_steps=1"
    )
    assert f"[[{text}]]" in json.loads((output.folder / "run.json").read_text())["data"]["sample"]


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        (PROMPTS, ["generate.output=null"], "Name the file"),
        (PROMPTS, ["generate.output=a.csv"], "End it in .jsonl"),
        (PROMPTS, ["answer_pattern=(a"], "not a regular expression"),
        (PROMPTS, ["generate.only_correct=True"], "needs answer_pattern"),
        (PROMPTS, ["generate.only_correct=True", "answer_pattern=a"], "no row has one"),
        ([chat("A?", "12")], ["generate.only_correct=True", "answer_pattern=x"], "matches no reference"),
        (PROMPTS, [GREEDY, "generate.samples=2"], "all be the same"),
        ([PROMPTS[0], {"text": "Prose."}], [], "row 2: it holds plain text.*dataset.columns.prompt=text"),
        ([{"text": "Prose."}], ["dataset.skip_bad_rows=True"], "None of the data's 1 rows"),
    ],
)
def test_mistakes_are_named_and_bind_no_later_run(answered, rows, overrides, message):
    with pytest.raises(UserError, match=message):
        answered(rows, *overrides)
    assert answered(PROMPTS[:3], KEEP)


def test_a_stored_run_resumes(tmp_path, monkeypatch, capsys):
    formats = Path(__file__).parents[1] / "formats"
    monkeypatch.chdir(shutil.copytree(formats / "generate_v1", tmp_path / "stored"))
    shutil.copytree(formats / "v1/teacher", "teacher")
    with pytest.raises(UserError, match="the prompts"):
        generate(load_config("config.yaml", [f"data={write_lines(Path('other.jsonl'), PROMPTS[:3])}"]))
    for _ in range(2):  # The second start reads the record that the first one wrote.
        generate(load_config("config.yaml"))
    assert "Resuming: 3 of 6" in capsys.readouterr().out
    assert read_lines("answers.jsonl") == read_lines("expected.jsonl")
