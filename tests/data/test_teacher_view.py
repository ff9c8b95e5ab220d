"""The teacher's rendering of each document, against transformers' own `apply_chat_template`."""

import importlib.util
import random
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
from support.runs import chat
from transformers import PreTrainedTokenizerFast

from tt_ext.data import hf_tokenizer
from tt_ext.data.batch import Batch
from tt_ext.data.corpus import in_packs
from tt_ext.errors import UserError

CPU = torch.device("cpu")
END = "<|im_end|>"
TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
WORDS = ["the", "sky", "blue", "12345", "\U0001f600", "你好", "café", "   ", "\n", "x_1=f(2)"]
OTHER = (
    "{{ bos_token }}{% for m in messages %}SYSTEM[{{ m.role }}]\n{{ m.content | trim }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
NO_SYSTEM = {
    "refuses": "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}",
    "drops": "{% if m.role == 'system' %}{% continue %}{% endif %}",
}


def sentence(rng, words):
    return "a " + " ".join(rng.choices(WORDS, k=words)) + " z"


def system(text):
    return {"role": "system", "content": text}


@pytest.fixture(scope="module")
def other_folder(tmp_path_factory):
    """SentencePiece with byte fallback and a BOS, where the toy student has byte-level BPE and none."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *"▁theskyblu"]
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("▁", "s"), ("k", "y"), ("▁", "▁")]
    vocab = {piece: n for n, piece in enumerate([*pieces, *map("".join, merges)])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    decoders = tokenizers.decoders
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    folder = tmp_path_factory.mktemp("other")
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(
        folder
    )
    return folder


@pytest.fixture
def make(toys, other_folder, tmp_path):
    def tokenizer(kind="student", template=None, length=2048):
        if isinstance(template, str):
            (file := tmp_path / "template.jinja").write_text(template.replace("SYSTEM", ""))
            template = file
        return hf_tokenizer(
            str(toys.student if kind == "student" else other_folder), length, template and str(template)
        )

    return tokenizer


def documents(data):
    return list(data.train.corpus)


def answers(doc, tokenizer):
    edges = np.flatnonzero(np.diff(doc.supervised, prepend=False, append=False)).reshape(-1, 2)
    return [tokenizer.decode(doc.tokens[start:stop].tolist()) for start, stop in edges]


def templated(tokenizer, messages, **options):
    template = tokenizer.template.text
    return tokenizer.hf.apply_chat_template(messages, chat_template=template, return_dict=False, **options)


def test_the_prompt_comes_from_the_key_or_the_column_and_precedes_the_rows_system_text(make, prepare):
    student, turns = make(), chat("Hi", "Hello", "And?", "Bye")["messages"]
    rows = [
        {"messages": turns},
        {"messages": turns, "teacher_prompt": "Own."},
        {"messages": [system("Mine."), *turns], "teacher_prompt": ""},
        {"messages": turns[:1]},
    ]
    data = prepare(rows, student, "teacher_prompt=Secret.", "on_policy.fraction=0.5")
    expected = zip(rows, ["Secret.", "Own.", "Secret.\n\nMine.", "Secret."], documents(data), strict=True)
    for row, text, doc in expected:
        view, asks = doc.teacher_view, doc.is_prompt
        seen = [system(text), *(m for m in row["messages"] if m["role"] != "system")]
        assert doc.tokens.tolist() == templated(student, row["messages"], add_generation_prompt=asks)
        assert view.tokens.tolist() == templated(student, seen, add_generation_prompt=asks)
        assert (
            answers(view, student) == answers(doc, student) == ([] if asks else [f"Hello{END}", f"Bye{END}"])
        )
        assert view.is_prompt == asks
    without_key = prepare(rows[:2], student)
    assert [doc.teacher_view is None for doc in documents(without_key)] == [True, False]
    seen = without_key.train.corpus.for_teacher()
    assert seen.lengths.tolist() == [len(doc.for_teacher.tokens) for doc in documents(without_key)]
    assert seen[1].tokens.tolist() == templated(student, [system("Own."), *turns])
    assert (
        prepare(rows[:1], student, "teacher_prompt=A").train.digest
        != prepare(rows[:1], student, "teacher_prompt=B").train.digest
    )


@pytest.mark.parametrize("kind", NO_SYSTEM)
def test_a_template_with_no_system_role_gets_the_prompt_in_the_first_user_turn(make, prepare, kind):
    student = make("other", OTHER.replace("SYSTEM", NO_SYSTEM[kind]))
    (doc,) = documents(prepare([chat("Hi", "Hello")], student, "teacher_prompt=Secret."))
    assert doc.teacher_view.tokens.tolist() == templated(student, chat("Secret.\n\nHi", "Hello")["messages"])


def test_no_template_of_trl_loses_the_prompt_or_an_answer(make, prepare):
    families = ("gemma", "llama3", "qwen3", "gptoss", "deepseekv3", "glm4moe", "phi3", "cohere")
    for family in families:
        student = make("other", TEMPLATES / f"{family}.jinja")
        found = documents(
            prepare([chat("One?", "First", "Two?", "Second")], student, "teacher_prompt=Secret.")
        )
        for doc in found:
            assert "Secret." in student.decode(doc.teacher_view.tokens.tolist()), family
            assert "Secret." not in student.decode(doc.tokens.tolist()), family
            assert answers(doc.teacher_view, student) == answers(doc, student), family
        first, second = (text for doc in found for text in answers(doc, student))
        assert "First" in first and "Second" in second, family


def test_each_model_uses_its_own_template_and_end_token(make, prepare):
    student, teacher = make(), make("other", OTHER)
    row = chat("Hi", "the sky \U0001f600\n", "And?", "你好")
    (doc,) = documents(prepare([row], student, teacher=teacher))
    assert doc.tokens.tolist() == templated(student, row["messages"])
    assert doc.teacher_view.tokens.tolist() == templated(teacher, row["messages"])
    assert answers(doc.teacher_view, teacher) == ["the sky \U0001f600</s>", "你好</s>"]


def test_a_student_with_no_template_gets_a_plain_one(make, prepare):
    student, teacher = make("other"), make()
    row, text = chat("Hi", "Hello", "And?", "Bye"), {"text": "User:\nHi\n\nAssistant:\nHello"}
    doc, plain = documents(prepare([row, text], student, teacher=teacher))
    assert (
        student.decode(doc.tokens.tolist())
        == "<s>User:\nHi\n\nAssistant:\nHello</s>\nUser:\nAnd?\n\nAssistant:\nBye</s>\n"
    )
    assert doc.tokens.tolist() == templated(student, row["messages"])
    assert answers(doc, student) == ["Hello</s>", "Bye</s>"]
    assert plain.teacher_view is not None


@pytest.mark.parametrize("splitter", ["student", "teacher"])
def test_a_chat_that_one_template_splits_is_split_for_both(make, prepare, splitter):
    pair = [make(template=TEMPLATES / "qwen3.jinja"), make("other", OTHER)]
    student, teacher = pair if splitter == "student" else pair[::-1]
    row = chat("One?", "First", "Two?", "Second")
    for message, thought in zip(row["messages"][1::2], ("why", "how"), strict=True):
        message["reasoning_content"] = thought
    found = documents(prepare([row], student, teacher=teacher))
    thoughts = ["<think>\nwhy\n</think>\n\nFirst", "<think>\nhow\n</think>\n\nSecond"]
    if splitter == "student":  # The teacher's template has no place for reasoning, so it reads that as text.
        assert [answers(doc, student) for doc in found] == [[text + END] for text in thoughts]
        assert [answers(doc.teacher_view, teacher) for doc in found] == [[f"{text}</s>"] for text in thoughts]
    else:
        assert [answers(doc, student) for doc in found] == [["First</s>"], ["Second</s>"]]
        assert [answers(doc.teacher_view, teacher) for doc in found] == [[text + END] for text in thoughts]
        assert found[1].teacher_view.tokens.tolist() == templated(teacher, row["messages"])


@pytest.mark.parametrize("same_tokenizer", [True, False])
@pytest.mark.parametrize(("length", "context"), [(90, None), (2048, 110), (100, 100)])
def test_truncation_on_either_side_ends_both_at_the_same_text(make, prepare, same_tokenizer, length, context):
    rng, student = random.Random(0), make(length=length)
    teacher = None if same_tokenizer else make("other", OTHER)
    rows = [chat("Q", sentence(rng, rng.randrange(12)), "R", sentence(rng, 40)) for _ in range(30)]
    data = prepare(rows, student, "teacher_prompt=Secret.", teacher=teacher, context=context)
    assert len(documents(data)) == len(rows)
    assert (data.summary["over_teacher_limit"] > 0) == (context is not None)
    for doc in documents(data):
        assert len(doc.tokens) <= length and len(doc.teacher_view.tokens) <= (context or 2048)
        seen = [text.replace("</s>", END) for text in answers(doc.teacher_view, teacher or student)]
        assert seen == answers(doc, student)
        # Little is lost: one side is within a few tokens of its limit, or the cut falls between two answers.
        is_full = len(doc.tokens) > length - 8 or len(doc.teacher_view.tokens) > (context or 2048) - 8
        assert is_full or seen[-1].endswith(END)


@pytest.mark.parametrize(
    "kinds", [("student", "other"), ("other", "student"), ("student", None), ("other", None)]
)
def test_long_text_is_split_at_the_same_places_and_every_piece_keeps_the_prompt(make, prepare, kinds):
    student = make(kinds[0], length=64)
    teacher = kinds[1] and make(kinds[1])
    text = "\U0001f600 " + sentence(random.Random(1), 150)
    found = documents(prepare([{"text": text}], student, "teacher_prompt=Secret.", teacher=teacher))
    assert len(found) > 5
    prompt = (teacher or student).hf.encode("Secret.\n\n")
    for doc in found:
        assert doc.teacher_view.tokens[: len(prompt)].tolist() == prompt
        pair = ((doc, student), (doc.teacher_view, teacher or student))
        first, second = (t.decode(d.tokens[d.supervised].tolist(), True).strip() for d, t in pair)
        assert first == second
    whole = len(student.encode(text)) - 1
    assert sum(doc.supervised.sum() for doc in found) >= (0.9 * whole if teacher else whole)


def test_answers_that_the_teacher_cannot_read_are_counted_and_left_out(make, prepare, capsys):
    strict = (
        "{% if messages[0].role != 'user' or 'X' in m.content %}{{ raise_exception('not so') }}{% endif %}"
    )
    student, teacher = make(), make("other", OTHER.replace("SYSTEM", strict))
    data = prepare([chat("Hi", "Hello"), chat("X", "One", "And?", "Two")], student, teacher=teacher)
    assert [answers(doc, student) for doc in documents(data)] == [[f"Hello{END}"]]
    assert data.summary["unpaired_answers"] == 2
    assert "1 rows are left out, because as the teacher reads them" in capsys.readouterr().out

    needs_question = (
        "{% if messages | length == 1 and m.role != 'user' %}{{ raise_exception('no') }}{% endif %}"
    )
    greeting = {"messages": [{"role": "assistant", "content": "Welcome"}, *chat("Hi", "Hello")["messages"]]}
    teacher = make("other", OTHER.replace("SYSTEM", needs_question))
    data = prepare([greeting], student, teacher=teacher)
    (doc,) = documents(data)
    assert (answers(doc, student), answers(doc.teacher_view, teacher)) == ([f"Hello{END}"], ["Hello</s>"])
    assert data.summary["unpaired_answers"] == 1


@pytest.mark.parametrize(
    ("row", "override", "message"),
    [
        ({"input_ids": [5, 6, 7]}, "shuffle=True", "holds token ids"),
        (
            {"text": f"<|im_start|>user\nHi{END}\n<|im_start|>assistant\nHo"},
            "shuffle=True",
            "rendered already",
        ),
        (chat("a", "b"), "dataset.train_on_input=True", "train_on_input=False"),
    ],
)
def test_a_prompt_that_cannot_be_given_is_refused(make, prepare, row, override, message):
    with pytest.raises(UserError, match=message):
        prepare([row | {"teacher_prompt": "Secret."}], make(), override)


def test_packs_bound_the_teachers_tokens_and_count_a_shared_prompt_once(make, prepare):
    student, rng = make(length=256), random.Random(2)
    rows = [chat(f"Q{n}", sentence(rng, 2)) for n in range(120)]
    prompt = sentence(rng, 20)
    plain = prepare(rows, student, "dataset.packed=True").train
    shared = prepare([row | {"teacher_prompt": prompt} for row in rows], student, "dataset.packed=True").train
    own = prepare(
        [row | {"teacher_prompt": f"{n} {prompt}"} for n, row in enumerate(rows)],
        student,
        "dataset.packed=True",
    ).train
    assert len(shared) < 1.5 * len(plain) < len(own)
    for packs in (shared, own):
        regrouped = in_packs([packs.corpus[n] for n in range(len(rows))], 256)
        for pack in (*(packs[n] for n in range(len(packs))), *regrouped):
            assert len(Batch.of([doc.for_teacher for doc in pack], CPU).unique_index) <= 2 * 256
            assert sum(len(doc.tokens) for doc in pack) <= 256
