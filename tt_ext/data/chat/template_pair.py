"""A teacher with the student's vocabulary and another chat template.

It reads the prompt in its own template, and then the student's tokens of the answer, so that both models are
scored on the same tokens. Only the token that ends the turn is each model's own.
"""

import functools
from collections.abc import Sequence

import numpy as np

from tt_ext.data.chat import reasoning
from tt_ext.data.chat.template import PROBE_ANSWER, PROBE_QUESTION
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.samples import BadRow, Chat

_TAG_TOKENS = 16  # the most that white space and a reasoning tag take at the start of an answer
_PROBE_CHAT = Chat([PROBE_QUESTION, PROBE_ANSWER], [False, True])


class TemplatePair:
    def __init__(self, student: HFTokenizer, teacher: HFTokenizer) -> None:
        self.student, self.teacher = student, teacher

    @functools.cached_property
    def stop_ids(self) -> tuple[int, int] | None:
        """The tokens that end the student's turn and the teacher's, if they differ."""
        own, other = self.student.end_of_turn_id, self.teacher.end_of_turn_id
        return None if own is None or other is None or own == other else (own, other)

    @functools.cached_property
    def agree_on_plain_chats(self) -> bool:
        """Many templates differ only in how they write tools."""
        try:
            own, other = (each.encode_chat(_PROBE_CHAT).documents[0] for each in (self.student, self.teacher))
        except BadRow:
            return False
        return np.array_equal(own.tokens, other.tokens)

    def teachers_answer(self, answer: Sequence[int] | np.ndarray) -> np.ndarray:
        tokens = np.array(answer, dtype=np.int32)
        if self.stop_ids and tokens[-1:].tolist() == [self.stop_ids[0]]:
            tokens[-1] = self.stop_ids[1]
        return tokens

    def teachers_context(
        self, context: np.ndarray, teacher_context: np.ndarray, answer: Sequence[int] | np.ndarray
    ) -> np.ndarray:
        """What the teacher reads before the student's `answer`. It is in a reasoning block only if the student is."""
        (own, _), (other, start) = self.student.prefill_in(context), self.teacher.prefill_in(teacher_context)
        own_block, other_block = self._empty_blocks
        if own.is_open:
            prefill = other.text if other.is_open else own.text
        elif self._opens_reasoning(answer):
            prefill = ""
        elif other.is_closed:
            prefill = other.text
        else:
            # A student that was free to reason must learn that the teacher would have.
            prefill = "" if own_block and not own.is_closed else other_block
        if prefill == other.text:
            return teacher_context
        added = np.array(self.teacher.encode(prefill, add_bos=False, add_eos=False), dtype=np.int32)
        return np.concatenate([teacher_context[:start], added])

    def _opens_reasoning(self, answer: Sequence[int] | np.ndarray) -> bool:
        assert self.student.template is not None
        tags = reasoning.tags_of(self.student.template) or reasoning.THINK
        return self.student.decode([int(n) for n in answer[:_TAG_TOKENS]]).lstrip().startswith(tags.start)

    @functools.cached_property
    def _empty_blocks(self) -> tuple[str, str]:
        return _empty_block(self.student), _empty_block(self.teacher)


def _empty_block(tokenizer: HFTokenizer) -> str:
    """The reasoning block that the template writes before an answer with no reasoning, if it writes one."""
    assert tokenizer.template is not None
    try:
        (prompt,) = tokenizer.encode_prompt(_PROBE_CHAT.before_last_answer()).documents
        (doc,) = tokenizer.encode_chat(_PROBE_CHAT).documents
    except BadRow:
        return ""
    turn = doc.tokens[tokenizer.prefill_in(prompt.tokens)[1] :]
    return reasoning.empty_block(tokenizer.template, tokenizer.decode(turn.tolist()))
