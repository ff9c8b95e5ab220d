"""Each model's prompt is that of inference. The oracle is transformers' `apply_chat_template`."""

import json

import pytest
import tokenizers
from support import other_tokenizers
from support.building import prepared
from support.runs import CONFIG, chat, write_lines
from support.templates import answer, byte_backend, encode, system, template_text, toy_for, user
from torchtune.datasets import PackedDataset, chat_dataset

from tt_ext.config.loading import load_config
from tt_ext.data import hf_tokenizer
from tt_ext.data.chat.pairing import TemplatePair
from tt_ext.data.chat.teacher_view import TeacherRenderer
from tt_ext.data.chat.template import ChatTemplate
from tt_ext.data.samples import MOST_SPLIT_ANSWERS, BadRow, answer_spans

END = "<|im_end|>"
TURNS = [user("One?"), answer("First"), user("Two?"), answer("Second")]
# As in the templates of Vicuna and Orca, the generation prompt ends with white space.
SPACE_LAST = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\n' }}{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)


def prompt_of(tokenizer, messages, **kwargs):
    return tokenizer.hf.apply_chat_template(
        messages,
        chat_template=tokenizer.template.text,
        add_generation_prompt=True,
        return_dict=False,
        **kwargs,
    )


def answered(documents, tokenizer):
    """The tokens before each answer, and its text."""
    pieces = tokenizer.hf.convert_ids_to_tokens
    for doc in documents:
        for span in answer_spans(doc):
            text = tokenizer.decode(doc.tokens[span].tolist())
            if pieces(int(doc.tokens[span.start])).startswith("▁"):
                text = " " + text  # SentencePiece's decoder drops it.
            yield doc.tokens[: span.start].tolist(), text


@pytest.fixture
def toy(tmp_path):
    """Tokenizers with one vocabulary, whatever their template."""

    def tokenizer(name, length=2048):
        backend = byte_backend()
        backend.add_special_tokens(["<|im_start|>", END, "<|end|>", "<|endoftext|>"])
        backend.add_tokens(
            ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
        )
        backend.add_special_tokens(["<s>", "</s>"])
        made = toy_for(template_text(name), tmp_path / name, backend)
        made.max_seq_len = length
        return made

    return tokenizer


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_nothink", "qwen3_5_think", "glm4moe"])
@pytest.mark.parametrize("setting", ["shuffle=True", "teacher_prompt=Secret.", "dataset.train_on_input=True"])
def test_the_prompt_does_not_depend_on_the_answer(toy, prepare, name, setting):
    student = toy(name)
    endings = [[], [answer("4")], [answer("4", reasoning="add")], [answer("<think>add</think>4")]]
    rows = [{"messages": [user("2+2?"), *ending]} for ending in endings]
    documents = list(prepare(rows, student, setting, "on_policy.fraction=0.5").train.corpus)
    secret = [system("Secret.")] if "Secret" in setting else []
    assert [doc.prompt.tolist() for doc in documents] == [prompt_of(student, [user("2+2?")])] * 4
    expected = prompt_of(student, [*secret, user("2+2?")])
    assert [doc.for_teacher.prompt.tolist() for doc in documents] == [expected] * 4


def test_the_prompt_of_a_truncated_chat_is_that_of_its_last_answer_that_fits(toy, prepare):
    student = toy("qwen3_5_nothink", length=80)
    call = {"type": "function", "function": {"name": "f", "arguments": {}}}
    messages = [
        user("?"),
        answer("", call, reasoning="a"),
        {"role": "tool", "content": "x" * 60},
        answer("4", reasoning="b"),
    ]
    (doc,) = prepare([{"messages": messages}], student).train.corpus
    assert doc.prompt.tolist() == prompt_of(student, messages[:1])


def test_a_teacher_with_another_tokenizer_gets_its_generation_prompt(toy, prepare, tmp_path):
    other_tokenizers.sentencepiece(380, 1, template_text("qwen3")).save_pretrained(tmp_path / "teacher")
    student, teacher = toy("qwen2_5"), hf_tokenizer(str(tmp_path / "teacher"))
    documents = prepare([{"messages": TURNS}], student, teacher=teacher).train.corpus
    for doc, end in zip(documents, (1, 3), strict=True):
        assert doc.prompt.tolist() == prompt_of(student, TURNS[:end])
        assert doc.teacher_view.prompt.tolist() == prompt_of(teacher, TURNS[:end])


def with_trimmed_offsets(tokenizer):
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
    return tokenizer


def with_metaspace(tokenizer):
    tokenizer.backend_tokenizer.normalizer = None
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)
    return tokenizer


KINDS = {
    "byte-level": lambda: other_tokenizers.byte_level(400, 0),
    "byte-level, space last": lambda: other_tokenizers.byte_level(400, 0, template=SPACE_LAST),
    "trimmed offsets": lambda: with_trimmed_offsets(other_tokenizers.byte_level(400, 0, template=SPACE_LAST)),
    "two line breaks": lambda: other_tokenizers.byte_level(
        400, 0, template=SPACE_LAST.replace(": ", ":\n\n")
    ),
    "sentencepiece": lambda: other_tokenizers.sentencepiece(400, 0, SPACE_LAST),
    "metaspace": lambda: with_metaspace(other_tokenizers.sentencepiece(400, 0, SPACE_LAST)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_answer_never_changes_the_tokens_of_its_prompt(prepare, tmp_path, kind):
    KINDS[kind]().save_pretrained(tmp_path)
    student = hf_tokenizer(str(tmp_path))
    texts = ["    return x", "the", "\nthe", "😀 ok", "  # no"]
    messages = [message for text in texts for message in (user("def f(x):"), answer(text))]
    whole = student.hf.apply_chat_template(messages, return_dict=False)
    prompts = [prompt_of(student, messages[:end]) for end in range(1, len(messages), 2)]
    assert any(whole[: len(prompt)] != prompt for prompt in prompts)
    expected = [(prompt, text + student.hf.eos_token) for prompt, text in zip(prompts, texts, strict=True)]

    assert list(answered(prepare([{"messages": messages}], student).train.corpus, student)) == expected
    rendered = student.hf.apply_chat_template(messages[:1], add_generation_prompt=True, tokenize=False)
    for prompt in ("def f(x):", rendered):
        found = prepare([{"prompt": prompt, "completion": text} for text in texts], student).train.corpus
        assert list(answered(found, student)) == [(prompts[0], text) for _, text in expected]


def test_an_indented_answer_may_spell_a_control_token(tmp_path):
    other_tokenizers.byte_level(400, 0).save_pretrained(tmp_path)
    student, texts = hf_tokenizer(str(tmp_path)), [f"    a {END} b", f"    {END}"]
    documents = encode(student, [user(END), answer(texts[0]), user("?"), answer(texts[1])]).documents
    assert [text for _, text in answered(documents, student)] == [text + END for text in texts]
    assert [doc.tokens.tolist().count(student.eos_id) for doc in documents] == [2, 4]


def paired(toys, tmp_path, rows, student, teacher, *overrides):
    file = write_lines(tmp_path / "rows.jsonl", rows)
    config = load_config(CONFIG, toys.settings("unused", f"data={file}", *overrides))
    renderer = TeacherRenderer(
        student, prompt=config.teacher_prompt, templates=TemplatePair(student, teacher)
    )
    return prepared(config, student, tmp_path / "s", renderer).train


@pytest.mark.parametrize(
    ("of_student", "of_teacher", "thought", "turn"),
    [
        ("smollm2", "qwen2_5", None, f"⟦ 4 {END}"),
        ("smollm2", "phi3", None, "⟦ 4 <|end|>"),
        ("qwen2_5", "qwen3", None, f"<think>\n\n</think>\n\n⟦ 4 {END}"),
        ("qwen3", "qwen2_5", None, f"⟦ 4 {END}"),
        ("qwen3", "qwen3_5_think", None, f"\n</think>\n\n⟦ 4 {END}"),
        ("qwen3_5_think", "qwen3", "add", f"<think>\n⟦add\n</think>\n\n4{END}"),
        ("qwen3_5_think", "qwen2_5", "add", f"<think>\n⟦add\n</think>\n\n4{END}"),
    ],
)
def test_the_teacher_reads_its_own_prompt_and_the_students_answer(
    toy, toys, tmp_path, of_student, of_teacher, thought, turn
):
    student, teacher, messages = (
        toy(of_student),
        toy(of_teacher),
        [user("2+2?"), answer(" 4 ", reasoning=thought)],
    )
    (doc,) = paired(toys, tmp_path, [{"messages": messages}], student, teacher).corpus
    view, prompt = doc.teacher_view, prompt_of(teacher, messages[:1])
    ((context, text),) = answered([view], teacher)
    assert f"{teacher.decode(context)}⟦{text}" == teacher.decode(prompt) + turn
    assert view.prompt.tolist() == prompt
    assert view.tokens[view.supervised][:-1].tolist() == doc.tokens[doc.supervised][:-1].tolist()


def test_the_student_opens_the_reasoning_that_the_teachers_prompt_would(toy, toys, tmp_path):
    rows, teacher = [chat("2+2?", "<think>\nadd\n</think>\n\n4")], toy("qwen3_5_think")
    (doc,) = paired(toys, tmp_path, rows, toy("qwen3"), teacher).corpus
    assert (
        doc.teacher_view.tokens.tolist()
        == teacher.hf.apply_chat_template(rows[0]["messages"], return_dict=False)[:-1]
    )
    assert (
        doc.teacher_view.tokens[doc.teacher_view.supervised].tolist() == doc.tokens[doc.supervised].tolist()
    )


def test_later_prompts_hold_an_answer_as_the_teachers_template_writes_it(toy, toys, tmp_path):
    teacher, messages = toy("gemma"), [user("?"), answer("  trimmed "), *TURNS]
    documents = paired(toys, tmp_path, [{"messages": messages}], toy("smollm2"), teacher).corpus
    assert list(answered([doc.teacher_view for doc in documents], teacher)) == [
        (prompt_of(teacher, messages[:end]), messages[end]["content"] + "<end_of_turn>") for end in (1, 3, 5)
    ]


def test_templates_that_render_the_rows_alike_leave_the_data_as_it_is(toy, toys, tmp_path, prepare):
    student, rows = toy("smollm2"), [{"messages": [system("Be brief."), *TURNS]}, {"text": "Plain text."}]
    assert paired(toys, tmp_path, rows, student, toy("qwen2_5")).digest == prepare(rows, student).train.digest


def test_rows_with_no_messages_are_reported_as_read_in_the_students_template(toy, toys, tmp_path, capsys):
    (doc,) = paired(toys, tmp_path, [{"input_ids": [5, 6, 7]}], toy("smollm2"), toy("qwen2_5")).corpus
    assert doc.teacher_view is None and "in the student's chat template" in capsys.readouterr().out


@pytest.mark.parametrize("prompt", ["null", "Secret."])
def test_the_teachers_context_limits_a_row_as_max_seq_len_does(toy, prepare, capsys, prompt):
    student, text = toy("smollm2"), "".join(f"{n} " for n in range(200))
    rows = [chat("Hi", "Hello"), chat("Count", text), {"text": text}, chat(text)]
    settings = (f"teacher_prompt={prompt}", "on_policy.fraction=0.5")
    data = prepare(rows, student, *settings, context=150)
    short, truncated, *pieces = data.train.corpus
    assert [len(doc.for_teacher.tokens) for doc in (truncated, *pieces[:-1])] == [150] * len(pieces)
    assert "".join(student.decode(doc.tokens[doc.supervised].tolist()) for doc in pieces) == f"{text[1:]}</s>"
    assert data.summary["over_teacher_limit"] == 3
    (kept,) = prepare(rows, student, *settings, "dataset.overlong=drop", context=150).train.corpus
    assert kept.tokens.tolist() == short.tokens.tolist()
    said = capsys.readouterr().out
    assert "3 truncated, split or dropped for the teacher's context" in said and "Warning" not in said


def self_packing(tokenizer, **options):
    return PackedDataset(chat_dataset(tokenizer, **options), max_seq_len=256, padding_idx=tokenizer.pad_id)


@pytest.mark.parametrize(
    ("component", "options"),
    [
        ("torchtune.datasets.chat_dataset", {"packed": True}),
        ("torchtune.datasets.chat_dataset", {"train_on_input": True}),
        (f"{__name__}.self_packing", {}),
    ],
)
def test_a_torchtune_data_set_trains_what_auto_dataset_does(toy, toys, tmp_path, capsys, component, options):
    student, teacher = toy("qwen3"), toy("qwen3" if "train_on_input" in options else "qwen2_5")
    rows = [{"messages": TURNS}, chat("2+2?", "<think>add</think>4", "Doubled?", "8")]
    layout = {"conversation_column": "messages", "conversation_style": "openai", "split": "train"}
    block = {"_component_": component, "source": "json", "data_files": str(tmp_path / "rows.jsonl"), **layout}
    on_input = f"dataset.train_on_input={'train_on_input' in options}"

    def contents(*overrides):
        documents = paired(toys, tmp_path, rows, student, teacher, *overrides).corpus
        views = [view for doc in documents for view in (doc, doc.for_teacher)]
        return [(view.tokens.tolist(), view.supervised.tolist(), view.prompt.tolist()) for view in views]

    found = contents("~dataset", f"dataset={json.dumps(block | options)}", "~data")
    assert found == contents(on_input)
    assert [prompt for _, _, prompt in found[:4:2]] == [prompt_of(student, TURNS[:end]) for end in (1, 3)]
    assert "Warning" not in capsys.readouterr().out


def test_a_split_chat_of_too_many_turns_is_refused_before_its_answers_are_rendered(toy, monkeypatch):
    calls, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *a, **k: calls.append(1) or render(*a, **k))
    messages = TURNS[:2] * (MOST_SPLIT_ANSWERS + 1)
    with pytest.raises(BadRow, match="at most 500 answers"):
        encode(toy("qwen3"), messages)
    assert len(calls) < 40
    assert len(encode(toy("smollm2"), messages).documents) == 1
