"""A model's greedy answers to the held-out prompts."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tt_ext.answers.questions import Question
from tt_ext.answers.responses import ResponseParser
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.samples import Tokenizer
from tt_ext.generation.interface import Generator, Request, SamplingParams, stop_ids_of
from tt_ext.teacher.interface import ModelProfile
from tt_ext.teacher.teacher import Teacher


class Answer(NamedTuple):
    text: str  # all that the model wrote
    content: str  # without its reasoning, its tool calls and its stop token
    length: int  # in its own tokens, with the stop token
    stopped: bool
    tool_calls: Sequence[dict[str, Any]] = ()  # as in a message
    has_unreadable_call: bool = False


class Answerer(NamedTuple):
    """A model that is ready to answer."""

    generator: Generator
    tokenizer: Tokenizer
    allowed_ids: Sequence[int]
    max_positions: int | None
    max_new_tokens: int

    def answer(
        self, questions: Sequence[Question], prompts: Sequence[np.ndarray]
    ) -> Iterator[tuple[int, Answer]]:
        """Yields each answer as it ends, with its index. `prompts` are the questions in this model's tokens.

        Every rank calls it, each with its own part of the questions, which may be empty.
        """
        tokenizer, parser = self.tokenizer, ResponseParser(self.tokenizer)
        requests = (
            Request(x, new_tokens_limit(self.max_new_tokens, len(x), self.max_positions)) for x in prompts
        )
        params = SamplingParams(temperature=0, stop_ids=stop_ids_of(tokenizer), allowed_ids=self.allowed_ids)
        for index, completion in self.generator.generate(requests, params):
            chat, tokens = questions[index].chat, completion.tokens
            tools, template_kwargs = (chat.tools, chat.template_kwargs) if chat else (None, None)
            response = parser.parse(prompts[index].tolist(), completion, tools, template_kwargs)
            content, calls = response.message["content"], response.message.get("tool_calls", ())
            yield (
                index,
                Answer(
                    tokenizer.decode(tokens),
                    content,
                    len(tokens),
                    completion.stopped,
                    calls,
                    response.has_unreadable_call,
                ),
            )


def real_token_ids(tokenizer: HFTokenizer, profile: ModelProfile) -> list[int]:
    """A head may have padding beyond the tokenizer's ids, which stands for no text."""
    return sorted(n for n in tokenizer.hf.get_vocab().values() if n < profile.vocab_size)


def tokenizer_and_ids(teacher: Teacher, students: Tokenizer) -> tuple[Tokenizer, Sequence[int]]:
    """The tokenizer that a teacher answers with, and the ids that it may write."""
    if own := teacher.own_tokenizer():  # The student's may lack even the teacher's stop token.
        return own, real_token_ids(own, teacher.profile)
    return students, teacher.vocab.shared_ids()


def new_tokens_limit(max_new_tokens: int, prompt_length: int, max_positions: int | None) -> int:
    return (
        max_new_tokens
        if max_positions is None
        else max(1, min(max_new_tokens, max_positions - prompt_length))
    )
