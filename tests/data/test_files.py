"""A file as people save it gives the tokens of a clean one, or a message that names the place."""

import csv
import gzip
import io
import json
import random
import tracemalloc

import datasets
import pytest
from support.runs import chat, write_lines

from tt_ext.data.io import readers
from tt_ext.data.samples import LONGEST_ROW
from tt_ext.errors import UserError

PAIRS = [("Caf\u00e9, or \u201ctea\u201d?", 'Say "tea";\nit costs \u20ac3'), ("2 + 2", "4"), ("NA", "null")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]


def jsonl(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


def table(delimiter=",", header=("question", "answer"), pairs=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header, *pairs])
    return text.getvalue()


def turns(question, answer, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, turn, strict=True)) for turn in zip(roles, (question, answer), strict=True)]


def parts(text):
    return [{"type": "text", "text": text[:1]}, {"type": "text", "text": text[1:]}]


VARIANTS = {
    "bom.jsonl": jsonl(ROWS).encode("utf-8-sig"),
    "crlf.jsonl": jsonl(ROWS, "\r\n").encode(),
    "utf16.jsonl": jsonl(ROWS, "\r\n").encode("utf-16"),
    "utf16_no_mark.jsonl": jsonl(ROWS).encode("utf-16-be"),
    "windows.jsonl": jsonl(ROWS).encode("cp1252"),
    "blank_lines.jsonl": ("\n" + jsonl(ROWS, "\n \n")).encode(),
    "no_last_break.jsonl": jsonl(ROWS).strip().encode(),
    "array.jsonl": json.dumps(ROWS, indent=2).encode(),
    "lines.json": jsonl(ROWS).encode(),
    "indented_objects.json": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "zipped.JSONL.gz": gzip.compress(jsonl(ROWS).encode()),
    "comma.csv": table().encode(),
    "excel.csv": table(";").encode("cp1252"),
    "tabs.csv": table("\t").encode("utf-16"),
    "zipped.tsv.gz": gzip.compress(table("\t").encode("utf-8-sig")),
    "title.csv": ("Export of May, 2026\r\n\r\n" + table(";")).encode(),
    "names.csv": table(header=(" Question", "ANSWER ")).encode(),
    "number.jsonl": jsonl([ROWS[0], {"question": "2 + 2", "answer": 4}, ROWS[2]]).encode(),
    "extra.jsonl": jsonl(r | {"id": x} for r, x in zip(ROWS, (1, "b", [{}]), strict=True)).encode(),
    "alpaca.jsonl": jsonl({"instruction": q, "input": "", "output": a} for q, a in PAIRS).encode(),
    "completion.jsonl": jsonl({"prompt": q, "completion": a} for q, a in PAIRS).encode(),
    "parts.jsonl": jsonl({"messages": turns(parts(q), parts(a))} for q, a in PAIRS).encode(),
    "roles.jsonl": jsonl({"Messages": turns(*p, roles=(" User", "ASSISTANT"))} for p in PAIRS).encode(),
    "sharegpt.json": jsonl(
        {"conversations": turns(*p, ("from", "value"), ("human", "gpt"))} for p in PAIRS
    ).encode(),
}
BROKEN = {
    "cut.jsonl": (jsonl(ROWS)[:-9], "row 3: cannot read the row as JSON"),
    "cut.json": (json.dumps(ROWS)[:-1], "row 4: the file ends inside its array"),
    "two_arrays.json": (json.dumps(ROWS) * 2, "text follows the JSON array"),
    "null.jsonl": (jsonl([ROWS[0], {"question": None, "answer": "So"}]), "row 2: 'question' has no value"),
    "columns.jsonl": (jsonl([{"q": "a", "a": "b"}]), r"row 1: its columns \(q, a\) match no known layout"),
    "role.jsonl": (jsonl([{"messages": turns("a", "b", roles=("user", "critic"))}]), "row 1: .* 'critic'"),
    "image.jsonl": (jsonl([{"messages": turns([{"type": "image"}], "b")}]), "row 1: message 1 holds"),
    "twice.jsonl": (jsonl([ROWS[0] | {"Answer": "other"}]), "row 1: it has two values for 'answer'"),
    "surrogate.jsonl": ('{"question": "a", "answer": "\\ud83d"}', "row 1: .*surrogate"),
    "deep.jsonl": ('{"text": ' + "[" * 100_000 + "]" * 100_000 + "}", "row 1: .*nested more than 64"),
    "ragged.csv": ("question,answer\na,b\nc,d,e\n", "row 3: it has 3 cells under 2 columns"),
    "open_quote.csv": ('question,answer\na,"b\nc,d\n', "row 2: .*Check its quotes"),
    "empty.jsonl": ("", "holds no rows"),
    "text.parquet": ("not parquet", "Cannot read"),
}


@pytest.fixture
def clean(samples, tmp_path):
    return samples(write_lines(tmp_path / "clean.jsonl", [chat(*pair) for pair in PAIRS]))


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_tokens_of_a_clean_file(samples, clean, tmp_path, name):
    (tmp_path / name).write_bytes(VARIANTS[name])
    assert samples(tmp_path / name) == clean


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_row_and_cause(samples, tmp_path, name):
    text, message = BROKEN[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message) as raised:
        samples(tmp_path / name)
    assert name in str(raised.value)


def test_parquet_saved_folders_and_hub_ids(samples, clean, tmp_path, monkeypatch):
    rows = datasets.Dataset.from_list(ROWS)
    splits = datasets.DatasetDict({"test": rows.select([0]), "train": rows})
    rows.to_parquet(tmp_path / "a.parquet")
    splits.save_to_disk(tmp_path / "saved")
    monkeypatch.setattr(datasets, "load_dataset", lambda name, _subset: {"owner/name": splits}[name])
    for source in (tmp_path / "a.parquet", tmp_path / "saved", "owner/name"):
        assert samples(source) == clean
    assert samples(tmp_path / "saved", split="test") == clean[:1]


def test_a_folder_does_not_train_on_its_test_file(samples, clean, tmp_path):
    (folder := tmp_path / "set").mkdir()
    for name, rows in {"train-0": ROWS[:2], "train-1": ROWS[2:], "test": ROWS}.items():
        write_lines(folder / f"{name}.jsonl", rows)
    assert samples(folder) == clean


def test_explicit_columns_override_detection(answers, tmp_path):
    file = write_lines(tmp_path / "a.jsonl", [ROWS[1] | {"Better": "four"}])
    assert answers(file, columns={"prompt": "question", "completion": "better"}) == ["four<|im_end|>"]


def test_plain_text_is_all_supervised_but_its_first_token(answers, tmp_path):
    (tmp_path / "a.txt").write_text("#one\n\n#two\n")
    assert answers(tmp_path / "a.txt") == ["one<|im_end|>", "two<|im_end|>"]


def test_a_number_keeps_its_spelling(answers, tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '{"question": "Price?", "answer": 1.50}\n{"question": "?", "answer": 0}'
    )
    assert answers(tmp_path / "a.jsonl") == ["1.50<|im_end|>", "0<|im_end|>"]


def test_another_code_page_is_refused_until_it_is_named(answers, tmp_path):
    word = "\u3053\u3093\u306b\u3061\u306f\u3002"
    (tmp_path / "a.csv").write_bytes(table(pairs=[("Hi", word)]).encode("shift_jis"))
    with pytest.raises(UserError, match=r"line 2: not UTF-8.*dataset.encoding"):
        answers(tmp_path / "a.csv")
    assert answers(tmp_path / "a.csv", encoding="shift_jis") == [f"{word}<|im_end|>"]


def test_skipped_rows_are_counted(samples, clean, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(jsonl(ROWS[:1]) + '{"cut\n[1]\n' + jsonl(ROWS[1:]))
    assert samples(tmp_path / "a.jsonl", skip_bad_rows=True) == clean
    assert f"2 skipped as bad, first {tmp_path}/a.jsonl, row 2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", "text\n")]
)
def test_an_endless_row_is_refused_in_little_memory(samples, tmp_path, name, start):
    with gzip.open(tmp_path / f"{name}.gz", "wt", compresslevel=1) as file:
        file.writelines([start, *["a" * LONGEST_ROW] * 12])
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="longer than the limit"):
            samples(tmp_path / f"{name}.gz")
        assert tracemalloc.get_traced_memory()[1] < 6 * LONGEST_ROW
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("seed", range(25))
def test_random_text_survives_every_format(answers, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(readers, "_BLOCK", 16)  # So that rows straddle the reads.
    rng, letters = random.Random(seed), 'ab ,;"\\\t\n{}[]\u00e9\u2028\u0085\u4f60\U0001f600'
    pairs = [["x" + "".join(rng.choices(letters, k=rng.randrange(40))) for _ in "qa"] for _ in range(6)]
    rows = [{"question": question, "answer": answer} for question, answer in pairs]
    texts = {
        "a.jsonl": jsonl(rows),
        "a.json": json.dumps(rows),
        "a.csv": table(rng.choice(",;\t"), pairs=pairs),
    }
    for name, text in texts.items():
        data = text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
        (tmp_path / name).write_bytes(rng.choice([bytes, gzip.compress])(data))
        assert answers(tmp_path / name) == [f"{answer}<|im_end|>" for _, answer in pairs]


def test_text_that_is_read_as_windows_1252_is_quoted_as_it_was_read(samples, tmp_path, capsys):
    (tmp_path / "a.csv").write_bytes(table(pairs=[("Hi", "Caf\u00e9")]).encode("cp1252"))
    samples(tmp_path / "a.csv")
    assert "read as Windows-1252, as in 'Hi,Caf\u00e9" in capsys.readouterr().out
    samples(tmp_path / "a.csv")  # from the token cache
    assert "a.csv is read as cp1252." in capsys.readouterr().out
