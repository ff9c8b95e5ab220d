"""Greedy answers by transformers, and a teacher that says what a test tells it to."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import transformers

from support import oracle
from tt_ext.generation.interface import Completion

MAX_NEW_TOKENS = 10


class Greedy(NamedTuple):
    text: str  # with any stop token
    content: str
    length: int
    stopped: bool


def greedy(folder, chats, **options):
    model, tokenizer = oracle.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    ends, answers = model.generation_config.eos_token_id, []
    for messages in chats:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(
            **inputs, do_sample=False, max_new_tokens=MAX_NEW_TOKENS, pad_token_id=0, **options
        )
        ids = output[0, inputs["input_ids"].shape[1] :].tolist()
        stopped = ids[-1] in (ends if isinstance(ends, list) else [ends])
        content = tokenizer.decode(ids[:-1] if stopped else ids, skip_special_tokens=True)
        answers.append(Greedy(tokenizer.decode(ids), content, len(ids), stopped))
    return answers


@contextmanager
def scripted(folder, texts):
    """The n-th request of `generate` is answered by the n-th text, and the answers end in reverse order."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def answer(requests, _params):
        for index, _ in reversed(list(enumerate(requests))):
            yield (
                index,
                Completion(tokenizer.encode(texts[index]), texts[index].endswith(tokenizer.eos_token)),
            )

    with mock.patch("tt_ext.teacher.live.local_generator", return_value=mock.Mock(generate=answer)):
        yield
