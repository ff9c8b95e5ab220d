"""What a row holds is trained as it was meant, in any file format, or else it is named."""

import bz2
import importlib.util
import json
import lzma
import shutil
from pathlib import Path
from types import SimpleNamespace

import datasets
import jinja2
import openpyxl
import pandas
import pyarrow
import pytest
import tokenizers
from support.building import prepared
from support.runs import CONFIG, chat, write_lines

from tt_ext.config.loading import load_config
from tt_ext.data import auto_dataset, hf_tokenizer
from tt_ext.data.chat import layouts, text_rows
from tt_ext.data.corpus import Corpus, PackedDataset
from tt_ext.data.io import readers
from tt_ext.data.io.sources import DataFile
from tt_ext.data.row_selection import Holdout
from tt_ext.data.samples import LONGEST_CHAT, Encoded, document
from tt_ext.data.tokenising import DatasetSpec, tokenise
from tt_ext.errors import UserError
from tt_ext.runtime import text_files

END = "<|im_end|>"
RENDERED = f"<|im_start|>user\nHi{END}\n<|im_start|>assistant\n"


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool_chat(*calls):
    turns = [
        {"role": "user", "content": 'It\'s "go"'},
        {"role": "assistant", "content": "", "tool_calls": list(calls)},
    ]
    return {"messages": turns}


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


def through_arrow(rows):
    return pyarrow.Table.from_pandas(pandas.DataFrame(rows))


def write_stream(rows, file):
    table = through_arrow(rows)
    with pyarrow.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)


def as_json_cells(rows):
    return pandas.DataFrame(
        [{k: json.dumps(v) if isinstance(v, list) else v for k, v in r.items()} for r in rows]
    )


def compressed(compress):
    return lambda rows, file: file.write_bytes(
        b"".join(compress(f"{json.dumps(r)}\n".encode()) for r in rows)
    )


WRITERS = {
    "wrapped.json": lambda rows, file: file.write_text(json.dumps({"version": 1, "data": rows}, indent=1)),
    "splits.json": lambda rows, file: file.write_text(json.dumps({"test": rows[:1], "train": rows})),
    **{
        f"{orient}.json": lambda rows, file, orient=orient: pandas.DataFrame(rows).to_json(
            file, orient=orient
        )
        for orient in ("columns", "index", "split", "table", "records")
    },
    "a.jsonl.zst": compressed(lambda data: pyarrow.compress(data, "zstd", asbytes=True)),
    "a.jsonl.bz2": compressed(bz2.compress),
    "a.jsonl.xz": compressed(lzma.compress),
    "python.csv": lambda rows, file: pandas.DataFrame(rows).to_csv(file),
    "numpy.tsv": lambda rows, file: through_arrow(rows).to_pandas().to_csv(file, sep="\t"),
    "json.csv": lambda rows, file: as_json_cells(rows).to_csv(file, index=False),
    "a.xlsx": lambda rows, file: pandas.DataFrame(rows).to_excel(file),
    "a.parquet": lambda rows, file: pandas.DataFrame(rows).to_parquet(file),
    "file.arrow": lambda rows, file: pandas.DataFrame(rows).to_feather(file),
    "stream.arrow": write_stream,
    "saved": lambda rows, file: datasets.Dataset(through_arrow(rows)).save_to_disk(file),
}
TABLES = {
    "tool calls": [
        tool_chat(call("add", a=2)),
        tool_chat(call("find", city="Z\u00fcrich"), call("add", a=7)),
    ],
    "message lists": [
        {"prompt": chat(q)["messages"], "completion": chat(q, a)["messages"][1:]}
        for q, a in (("a", "b"), ("c", "d"))
    ],
    "text": [
        {"instruction": "=1+1", "input": "", "output": "007"},
        {"instruction": "Lines", "input": "NA", "output": " a\nb "},
        {"instruction": "Nothing", "input": "", "output": ""},
        {"instruction": "", "input": "", "output": "[1, 2]"},
    ],
    "labels": [chat("a", "b") | {"label": True}, chat("a", "c") | {"label": False}],
    "token ids": [{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}, {"input_ids": [8, 9], "labels": [8, 9]}],
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_same_rows_give_the_same_tokens_in_every_format(samples, tmp_path, name):
    for kind, rows in TABLES.items():
        WRITERS[name](rows, file := tmp_path / f"{kind} {name}")
        assert samples(file) == samples(write_lines(tmp_path / "plain.jsonl", rows)), kind


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx"])
def test_a_whole_number_stays_whole_beside_a_fraction(answers, tmp_path, name):
    WRITERS[name]([{"question": "a", "answer": 4}, {"question": "b", "answer": 2.5}], tmp_path / name)
    assert answers(tmp_path / name) == [f"4{END}", f"2.5{END}"]


def test_a_carriage_return_in_a_cell_is_kept_unless_it_is_the_files_line_end(answers, tmp_path):
    (tmp_path / "unix.csv").write_bytes(b'question,answer\na,"b\r\nc"\n')
    (tmp_path / "windows.csv").write_bytes(b'question,answer\r\na,"b\r\nc"\r\n')
    assert answers(tmp_path / "unix.csv") + answers(tmp_path / "windows.csv") == [
        f"b\r\nc{END}",
        f"b\nc{END}",
    ]


def test_a_space_after_each_separator_is_not_part_of_the_cells(answers, tmp_path):
    (tmp_path / "a.csv").write_text('question, answer\na, b\nquestion, answer\nc, "d, e"\n')
    assert answers(tmp_path / "a.csv") == [f"b{END}", f"d, e{END}"]


def test_an_empty_prompt_is_reported(answers, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("question,answer\n,b\n")
    assert answers(tmp_path / "a.csv") == [f"b{END}"]
    assert "1 rows have an empty prompt" in capsys.readouterr().out


def test_a_workbook_shows_its_numbers_and_names_its_other_sheets(answers, tmp_path, capsys):
    book = openpyxl.Workbook()
    book.active.append(["About this file"])
    sheet = book.create_sheet("Rows")
    for line in (["A title"], [], ["question", "answer"], ["Half?", 0.5]):
        sheet.append(line)
    sheet["B4"].number_format = "0%"
    book.save(tmp_path / "a.xlsx")
    for _ in ("tokenised", "cached"):
        assert answers(tmp_path / "a.xlsx") == [f"50%{END}"]
        assert "the sheet 'Sheet' of" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["a.jsonl.zst", "a.jsonl.xz", "a.xlsx", "stream.arrow"])
def test_a_file_that_was_cut_short_is_refused(samples, tmp_path, name):
    WRITERS[name](TABLES["text"], file := tmp_path / name)
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(UserError, match=f"Cannot read .*{name}"):
        samples(file)


def test_rows_may_be_wrapped_beyond_the_limit_for_one_row(answers, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "LONGEST_ROW", 100)
    monkeypatch.setattr(readers, "_BLOCK", 64)
    (tmp_path / "a.json").write_text(json.dumps({"data": [chat("a", "b")] * 9}))
    assert answers(tmp_path / "a.json") == [f"b{END}"] * 9


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-32"])
def test_an_encoding_is_found_where_its_first_sign_is_far_into_the_file(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(text_files, "_BLOCK", 64)
    for start in range(300, 308):
        text = "a" * start + "caf\u00e9 \u00b1 \u20ac3 ====\x1b[0m\n" * 40
        (file := tmp_path / "a.txt").write_bytes(text.encode(encoding))
        with text_files.open_text(file, text_files.detect_encoding(file)) as opened:
            assert opened.read() == text


GOOD, BAD = chat("2+2?", "4")["messages"], chat("2+2?", "5")["messages"]
ALIKE = {
    "chosen": {"prompt": "2+2?", "chosen": "4", "rejected": "5"},
    "chosen turns": {"prompt": GOOD[:1], "chosen": GOOD[1:], "rejected": BAD[1:]},
    "chosen chat": {"chosen": GOOD, "rejected": BAD},
    "chosen chat and its prompt": {"prompt": "2+2?", "chosen": GOOD, "rejected": BAD, "messages": BAD},
    "chosen message": {"conversations": sharegpt(("human", "2+2?")), "chosen": GOOD[1], "rejected": BAD[1]},
    "good label": {"prompt": "2+2?", "completion": "4", "label": True},
    "value parts": {"messages": [m | {"content": [{"type": "text", "value": m["content"]}]} for m in GOOD]},
    "an end token by hand": {"prompt": "2+2?", "completion": f"4{END}"},
    "an empty last answer": {"messages": [*GOOD, {"role": "assistant", "content": " "}]},
}


@pytest.mark.parametrize("name", ALIKE)
def test_a_layout_gives_the_tokens_of_plain_messages(samples, tmp_path, name):
    given, plain = samples(write_lines(tmp_path / "a.jsonl", [ALIKE[name], {"messages": GOOD}]))
    assert given == plain


def parsed(row):
    return layouts.parse(row, None).sample


def test_history_comes_first_after_the_system_prompt():
    row = {"instruction": "And doubled?", "output": "8", "history": [["2+2?", "4"]], "system": "Be brief."}
    expected = [
        {"role": "system", "content": "Be brief."},
        *chat("2+2?", "4", "And doubled?", "8")["messages"],
    ]
    assert (parsed(row).messages, parsed(row).trained) == (expected, [False, False, True, False, True])


def test_a_sharegpt_function_call_becomes_tool_calls():
    calls = [call("add", a=2), call("stop")]
    turns = sharegpt(("human", 'It\'s "go"'), ("function_call", json.dumps([c["function"] for c in calls])))
    sample = parsed({"conversations": turns, "tools": '[{"name": "add"}]'})
    assert sample.messages == tool_chat(*calls)["messages"]
    assert sample.tools == [{"type": "function", "function": {"name": "add"}}]


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": "add"},
        {"reasoning": "add"},
        {"content": [{"type": "thinking", "thinking": "add"}, {"type": "text", "text": "4"}]},
    ],
)
def test_reasoning_and_template_arguments_reach_the_chat(fields):
    sample = parsed({"messages": [GOOD[0], GOOD[1] | fields], "chat_template_kwargs": '{"effort": "low"}'})
    assert sample.messages[1] == GOOD[1] | {"reasoning_content": "add"}
    assert sample.template_kwargs == {"effort": "low"}


def test_a_role_is_escaped_in_its_error(samples, tmp_path):
    with pytest.raises(UserError, match=r"the role '\\x1b\[2j'"):
        samples(write_lines(tmp_path / "a.jsonl", [{"messages": sharegpt(("\x1b[2J", "a"))}]))


@pytest.fixture
def with_bos(toys, tmp_path):
    """Like Llama 3's: the tokenizer adds a start token to text, and the template writes one too."""
    folder = shutil.copytree(toys.student, tmp_path / "with_bos")
    hf, bos = hf_tokenizer(str(folder)).hf, "<|endoftext|>"
    hf.bos_token, hf.chat_template = bos, "{{ bos_token }}" + hf.chat_template
    hf.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        f"{bos} $A", None, [(bos, 0)]
    )
    hf.save_pretrained(folder)
    return hf_tokenizer(str(folder))


def test_rendered_text_is_not_wrapped_again(with_bos, tmp_path):
    rows = [
        chat("Hi", "Hello"),
        {"text": f"<|endoftext|>{RENDERED}Hello{END}\n"},
        {"prompt": f"<|endoftext|>{RENDERED}", "completion": f"Hello{END}\n"},
        {"prompt": RENDERED, "completion": "Hello"},
        {"text": "Plain"},
        {"text": f"<|endoftext|>Plain{END}"},
    ]
    *chats, plain, with_ends = auto_dataset(with_bos, str(write_lines(tmp_path / "a.jsonl", rows)))
    for sample in chats:
        assert with_bos.decode(sample["tokens"]).rstrip() == f"<|endoftext|>{RENDERED}Hello{END}"
    for sample in chats[2:]:
        assert with_bos.decode([n for n in sample["labels"] if n != -100]) == f"Hello{END}"
    assert with_bos.decode(plain["tokens"]) == f"<|endoftext|>Plain{END}"
    assert with_ends == plain


def test_text_is_recognised_as_rendered_under_each_family_of_trls_templates(toys):
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    system = {"role": "system", "content": "Be brief."}
    hf, recognised = hf_tokenizer(str(toys.student)).hf, 0
    hf.bos_token = "<|endoftext|>"
    for file in folder.glob("*.jinja"):
        if "training" in file.name or "_v" in file.name:
            continue
        template = SimpleNamespace(text=file.read_text())
        encoder = text_rows.HFEncoder(SimpleNamespace(hf=hf, template=template, template_owner=hf))
        assert not encoder.is_rendered("User: what does <|im_end|> mean?\n\nAssistant:"), file.name
        for messages in (GOOD, [system, *GOOD]):
            try:
                text = hf.apply_chat_template(messages, chat_template=template.text, tokenize=False)
            except (jinja2.TemplateError, TypeError):
                continue
            if "2+2?" in text:  # Some vision templates render only content that is a list of parts.
                assert encoder.is_rendered(text), file.name
                recognised += 1
    assert recognised > 40


def test_a_long_text_is_encoded_in_chunks_to_the_same_tokens(tokenizer, samples, tmp_path, monkeypatch):
    monkeypatch.setattr(text_rows, "_CHUNK", 50)
    text = "The sky is blue,  and the sea\n\nis the colour of the sky. " * 20
    (sample,) = samples(write_lines(tmp_path / "a.jsonl", [{"text": text}]))
    assert sample["tokens"] == [*tokenizer.hf.encode(text), tokenizer.eos_id]


def test_training_on_input_trains_the_shared_prefix_of_a_split_chat_once(toys, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    tokenizer = hf_tokenizer(str(toys.student), chat_template=str(tmp_path / "t.jinja"))
    file = write_lines(
        tmp_path / "a.jsonl", [chat("ONE", "<think>WHY</think>x", "TWO", "<think>HOW</think>y")]
    )
    documents = list(auto_dataset(tokenizer, str(file), train_on_input=True))
    trained = tokenizer.decode([n for doc in documents for n in doc["labels"] if n != -100])
    assert len(documents) == 2
    assert [trained.count(word) for word in ("ONE", "WHY", "TWO", "HOW")] == [1, 1, 1, 1]


def test_a_chat_too_long_to_tokenise_is_refused_by_its_row(samples, tmp_path):
    with pytest.raises(UserError, match="row 2: it is longer than the limit"):
        samples(write_lines(tmp_path / "a.jsonl", [chat("a", "b"), chat("a", "b" * LONGEST_CHAT)]))


@pytest.fixture
def summary(toys, tokenizer, tmp_path):
    def prepare(*overrides):
        config = load_config(CONFIG, toys.settings("unused", *overrides))
        return prepared(config, tokenizer, tmp_path / "scratch").summary

    return prepare


def test_what_is_not_trained_is_counted_or_named_once(summary, tmp_path, capsys):
    rows = [
        *[{"question": "a", "answer": "b", "rationale": "c", "empty": ""}] * 2,
        chat("a", "bad") | {"label": False},
        *[{"prompt": "a", "completion": ""}] * 2,
        {"prompt": "<|start_header_id|>user<|end_header_id|>a", "completion": "b"},
    ]
    found = summary(f"data={write_lines(tmp_path / 'a.jsonl', rows)}")
    assert [found[key] for key in ("rows", "documents", "marked_bad", "prompts", "unsupervised")] == [
        6,
        3,
        1,
        2,
        0,
    ]
    assert found["unread_columns"] == ["rationale"]
    assert [(seen["rows"], seen["first"][-5:]) for seen in found["warnings"].values()] == [
        (2, "row 4"),
        (1, "row 6"),
    ]
    said = capsys.readouterr().out
    assert said.count("'rationale'") == said.count("2 rows have an empty answer") == 1


def test_a_folder_is_read_by_a_tight_rule_and_its_files_are_listed(summary, tmp_path, capsys):
    trained = ["dev_tools.jsonl", "latest.jsonl", "train/part-0.jsonl", "train_qa.jsonl"]
    left_out = [
        "LICENSE",
        "README.txt",
        "valset.jsonl",
        "train/test.jsonl",
        "test_qa.jsonl",
        "gsm8k_test.jsonl",
    ]
    left_out += ["dev/a.jsonl", "test_sft-00000-of-00001.jsonl"]
    for name in trained + left_out:
        (file := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        write_lines(file, [chat(name, "b")])
    found = summary(f"data={tmp_path}/set", f"val_data={tmp_path}/set")
    assert found["sources"] == [f"{tmp_path}/set/{name}" for name in trained]
    assert found["left_out_files"].keys() == {f"{tmp_path}/set/{name}" for name in left_out}
    assert (found["validation_documents"], found["validation_overlap"]) == (1, 0)
    said = capsys.readouterr().out
    assert all(name in said for name in trained + left_out)


def test_a_folder_of_held_out_files_is_trained_on_only_when_asked(summary, tmp_path):
    (folder := tmp_path / "set").mkdir()
    write_lines(folder / "test.jsonl", [chat("a", "b")])
    with pytest.raises(UserError, match=r"named as held out.*dataset.split=test"):
        summary(f"data={folder}")
    assert summary(f"data={folder}", "dataset.split=test")["documents"] == 1


def test_validation_rows_that_are_trained_on_are_not_scored(prepare, tokenizer, tmp_path, capsys):
    rows = [chat(f"Question {n % 30}", "yes") for n in range(40)]
    (tmp_path / "v.csv").write_text("question,answer\nQuestion 3,yes\nx,y\n")
    for val_data, drawn in ((0.25, 10), (tmp_path / "v.csv", 2)):
        data = prepare(rows, tokenizer, f"val_data={val_data}")
        trained, scored = ({doc.tokens.tobytes() for doc in corpus} for corpus in data.corpora)
        assert scored and not trained & scored
        assert 0 < data.summary["validation_overlap"] == drawn - len(data.validation.corpus)
    said = capsys.readouterr().out
    assert "1 of 2 validation rows are also training rows" in said and "Warning" not in said
    assert len(prepare(rows, tokenizer, f"val_data={tmp_path}/rows.jsonl").held_out) == 40
    assert "Warning: all 40 validation rows are also training rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("short_rows", "overrides", "warns"),
    [(400, (), False), (4, (), True), (4, ("dataset.overlong=truncate",), False)],
)
def test_what_long_rows_lose_is_told(prepare, toys, capsys, short_rows, overrides, warns):
    rows = [chat("a", "yes " * 40), *[chat("a", "yes no")] * short_rows]
    whole, cut = (
        prepare(rows, hf_tokenizer(str(toys.student), n), *overrides).train.corpus for n in (512, 32)
    )
    lost = int(whole[0].supervised.sum() - cut[0].supervised.sum())
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "too long lose" in line)
    assert f"lose {lost} supervised tokens" in line and f"longest has {len(whole[0].tokens)} tokens" in line
    assert line.startswith("Warning") == warns


def test_a_notes_words_do_not_make_it_a_warning(prepare, tokenizer, tmp_path, capsys):
    file = write_lines(tmp_path / "left out.jsonl", [chat("a", "b")])
    prepare([], tokenizer, f"data={file}", "dataset.weight=1")
    said = capsys.readouterr().out
    assert "left out.jsonl gives 100.0%" in said and "Warning" not in said
    prepare([chat("a", "b"), chat("c")], tokenizer)
    assert "Warning: 1 prompts have no answer" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["tokens.bin", "supervised.bin", "index.bin", "store.json"])
def test_a_zeroed_block_in_the_token_cache_is_rebuilt(samples, tmp_path, monkeypatch, capsys, name):
    monkeypatch.setenv("TT_EXT_CACHE", str(tmp_path / "cache"))
    file = write_lines(tmp_path / "a.jsonl", [chat("a", "b")])
    whole = samples(file)
    (cached,) = tmp_path.glob(f"cache/tokens/*/{name}")
    cached.write_bytes(bytes(cached.stat().st_size))
    assert samples(file) == whole
    assert "is damaged, so it is rebuilt" in capsys.readouterr().out


def test_the_documents_of_a_row_are_counted_held_out_and_packed_together(tmp_path):
    def encode(lengths):
        return Encoded([document([7] * length, [True] * length) for length in lengths], True)

    rows = [[2 + n % 3, 5, 6 + n % 4] for n in range(20)] + [[30, 40]]
    spec = DatasetSpec([DataFile("rows", None, lambda: enumerate(rows, 1))], encode, None, 24, None)
    corpus = Corpus([tokenise(spec, tmp_path)])
    assert (corpus.counts.rows, corpus.counts.truncated, len(corpus)) == (21, 1, 62)
    trained, held = (
        {part[n].origin for n in range(len(part))} for part in Holdout.draw(corpus, 0.25).split(corpus)
    )
    assert (len(trained), len(held), trained & held) == (16, 5, set())
    items = PackedDataset(corpus, 24, shuffle=True)
    packs = [items[number] for number in range(len(items))]
    assert sum(map(len, packs)) == 62
    assert all(sum(len(doc.tokens) for doc in pack) <= 24 for pack in packs)
    assert sum(len({doc.origin for doc in pack}) for pack in packs) == 22  # Only the last row needs two.
