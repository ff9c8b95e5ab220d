"""How a teacher with another tokenizer reads the student's sample, under real chat templates."""

import functools
import importlib.util
from pathlib import Path

import numpy as np
import pytest
from support import other_tokenizers as toys

from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.samples import Chat, document, prompt_document
from tt_ext.teacher.alignment.aligned_teacher import SampleTranslator
from tt_ext.teacher.alignment.vocabularies import VocabularyPair

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
QUESTION = {"role": "user", "content": "Why?"}
# What the student samples after its generation prompt, and whether that is with reasoning.
SAMPLES = [
    ("qwen3", "<think>\nthe 48\n</think>\n\nthere", True),
    ("qwen3", "<think>\n\n</think>\n\nthere", False),
    ("qwen3_5_think", "the 48\n</think>\n\nthere", True),
    ("qwen3_5_nothink", "there", False),
    ("qwen2_5", "there", False),
    ("glm4moe", "\n<think>the 48</think>\nthere", True),
]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("tokenizer") for _ in range(2)]
    for seed, folder in enumerate(folders):
        tokenizer = toys.byte_level(330, seed, added=["<think>", "</think>"])
        names = ("start", "channel", "message", "end", "return", "assistant")
        tokenizer.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
        tokenizer.save_pretrained(folder)

    @functools.cache
    def tokenizer_with(seed, template):
        return HFTokenizer(str(folders[seed]), None, (TEMPLATES / f"{template}.jinja").read_text())

    return tokenizer_with


def translator(student, teacher):
    return SampleTranslator(VocabularyPair.of(student, teacher, (340, 340)), student, teacher)


@pytest.mark.parametrize(
    "of_teacher", ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen2_5", "gptoss", "glm4moe"]
)
def test_the_teacher_reads_a_sample_as_it_would_a_row_with_that_answer(load, of_teacher):
    teacher = load(1, of_teacher)
    for of_student, sample, has_reasoning in SAMPLES:
        student = load(0, of_student)
        prompt, view = (
            one.encode_prompt(Chat([QUESTION], [False])).documents[0] for one in (student, teacher)
        )

        context, ids = translator(student, teacher).translate(
            prompt._replace(teacher_view=view), student.encode(sample)
        )

        answer = {"role": "assistant", "content": "<think>\nthe 48\n</think>\n\n" * has_reasoning + "there"}
        (row,) = teacher.encode_chat(Chat([QUESTION, answer], [False, True])).documents
        assert teacher.decode([*context, *ids]) == teacher.decode(row.tokens).rstrip("\n"), of_student


def test_plain_text_gets_no_reasoning_block_after_a_line_break(load):
    student, teacher = load(0, "qwen3_5_think"), load(1, "qwen3")
    start, view = (one.encode("the 48\n", add_eos=False) for one in (student, teacher))
    prompt = document(start, np.zeros(len(start)))._replace(teacher_view=prompt_document(view))
    context, ids = translator(student, teacher).translate(prompt, student.encode("there", add_eos=False))
    assert teacher.decode([*context, *ids]) == "the 48\nthere"
