"""Renders a row as the teacher reads it: with its own tokenizer, template or prompt."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np

from tt_ext.config.schema import DEFAULT_TEACHER
from tt_ext.data.chat import chat_tokens, turns
from tt_ext.data.chat.messages import quote
from tt_ext.data.chat.pairing import Pairing, TemplatePair
from tt_ext.data.chat.reasoning import with_inline_reasoning
from tt_ext.data.chat.template import PROBE_QUESTION, Message, without_nulls
from tt_ext.data.chat.text_rows import HFEncoder
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.chat.torchtune_tokenizer import TorchtuneEncoder
from tt_ext.data.samples import (
    BadRow,
    Chat,
    Document,
    Encoded,
    Tokenizer,
    UnknownTeacher,
    document,
    with_rendered_prompts,
)

UNPAIRED = (
    "hold an answer that the teacher's rendering does not hold, so it is not trained. To keep it, give the chat "
    "turns that both models' templates take."
)
REFUSED = "are left out, because as the teacher reads them, {cause}. Change them to suit its chat template."
LEFT_OUT_FOR_TEACHER = (
    "hold a message, a tool or a part of an answer that the teacher's chat template leaves out or rewrites, so "
    "the teacher does not read it as the student does. To avoid that, write it as plain message text."
)
READ_AS_THE_STUDENT_DOES = (
    "hold token ids or rendered text, or train on their input, so the teacher reads them in the student's chat "
    "template and not in its own. Give messages and train on the answers, or set one template for both with "
    "tokenizer.chat_template=FILE."
)
_SYSTEM_LEFT_OUT = turns.MESSAGE.format(kind="system message")
_USER_LEFT_OUT = turns.MESSAGE.format(kind="user message")
# The teacher's template may give these warnings although it leaves nothing out.
_HARMLESS = (
    chat_tokens.WARNING,
    turns.UNREAD_KWARGS,
    turns.NO_PROMPT,
    turns.CALLS_AS_TEXT,
    turns.THINKING_TURNED_ON.partition("{")[0],
)


class TeacherRenderer:
    """Each `add_to_*` takes the student's encoding of a row, and gives its documents their `teacher_view`.

    `row_prompt` is the row's own `teacher_prompt`, which replaces that of the config.
    """

    def __init__(
        self,
        student: Tokenizer,
        teacher: HFTokenizer | None = None,
        prompt: str | None = None,
        max_positions: int | None = None,
        templates: TemplatePair | None = None,
    ) -> None:
        """`teacher` is given for another vocabulary, and `templates` for the same one with another template.

        `max_positions` is the teacher's context.
        """
        self._student, self._teacher, self._templates = student, teacher, templates
        self._own_tokenizer = templates.teacher if templates else teacher
        self.tokenizer = self._own_tokenizer or student  # of the views
        self._prompt = prompt if prompt and prompt.strip() else None
        self._template_kwargs, backends = {}, None
        if self._own_tokenizer is not None:
            assert isinstance(student, HFTokenizer), "Set-up refuses torchtune's tokenizers."
            self._template_kwargs = student.chat_template_kwargs
            if teacher is not None:
                student.use_plain_template()
                teacher.use_plain_template()
                backends = student.hf.backend_tokenizer, teacher.hf.backend_tokenizer
        self.pairing = Pairing(backends, max_positions, templates)
        self._chat_prefix = functools.lru_cache(maxsize=64)(self._find_chat_prefix)

    @functools.cached_property
    def _encoder(self) -> HFEncoder | TorchtuneEncoder:
        tokenizer = self.tokenizer
        return HFEncoder(tokenizer) if isinstance(tokenizer, HFTokenizer) else TorchtuneEncoder(tokenizer)

    @property
    def fingerprint(self) -> str:
        """Part of the token cache's key."""
        own = self._own_tokenizer and self._own_tokenizer.fingerprint
        return repr((own, self._teacher is None, self._prompt, self.pairing.max_positions))

    def setting_in_use(self, row_prompt: str | None = None) -> str | None:
        """The setting under which every row must have a view, if there is one."""
        if self._teacher is not None:
            return "teacher_alignment"
        return "teacher_prompt" if row_prompt or self._prompt else None

    def without_view(self, row_prompt: str | None, cause: str, hint: str) -> tuple[str, ...]:
        """For a row that can have no view. Raises if it needs one, and otherwise returns its warnings."""
        if setting := self.setting_in_use(row_prompt):
            raise BadRow(
                f"it {cause}, so it cannot be rendered again for the teacher, as {setting} needs. {hint}"
            )
        is_foreign = self._templates is not None and not self._templates.agree_on_plain_chats
        return (READ_AS_THE_STUDENT_DOES,) if is_foreign else ()

    def encode_prompt(self, chat: Chat, row_prompt: str | None = None) -> Encoded:
        """What the teacher reads before it answers `chat`."""
        return self._render(self._encoder.encode_prompt, chat, row_prompt or self._prompt)

    def add_to_prompt(self, student: Encoded, chat: Chat, row_prompt: str | None) -> Encoded:
        if not (self._templates or self.setting_in_use(row_prompt)):
            return student
        try:
            teacher = self.encode_prompt(chat, row_prompt)
        except BadRow as error:
            return Encoded([], True, (_refused(error),), unpaired_answers=1)
        return student._replace(
            documents=[self.pairing.with_view(student.documents[0], teacher.documents[0])],
            warnings=self._warnings(student, teacher),
            teacher_prefix=self._chat_prefix(row_prompt or self._prompt),
        )

    def add_to_chat(self, student: Encoded, chat: Chat, row_prompt: str | None) -> Encoded:
        if not (self._templates or self.setting_in_use(row_prompt)):
            return student
        prompt = row_prompt or self._prompt
        try:
            teacher = self._render(self._encoder.encode_chat, chat, prompt)
            if turns.REASONING in set(teacher.warnings) - set(student.warnings):
                # The student trains this reasoning, so the teacher must read it too.
                teacher = self._render(
                    self._encoder.encode_chat, _with_trained_reasoning_inline(chat), prompt
                )
                teacher = with_rendered_prompts(teacher, chat, lambda each: self.encode_prompt(each, prompt))
        except BadRow as error:
            return Encoded([], True, (_refused(error),), unpaired_answers=sum(chat.trained))
        documents, unpaired = self.pairing.pair_chat(student, teacher)
        warnings = self._warnings(student, teacher) + ((UNPAIRED,) if unpaired else ())
        return Encoded(
            documents, True, warnings, unpaired_answers=unpaired, teacher_prefix=self._chat_prefix(prompt)
        )

    def add_to_text(self, student: Encoded, text: str, row_prompt: str | None) -> Encoded:
        """Plain text has no system turn, so the teacher reads its prompt, an empty line, and then the text."""
        if (
            not self.setting_in_use(row_prompt)
            or not student.documents
            or not student.documents[0].supervised.any()
        ):
            return student
        (doc,), prompt = student.documents, row_prompt or self._prompt
        view = doc if self._teacher is None else self._encoder.encode_text(text).documents[0]
        tokenizer = self._teacher or self._student
        inserted = tokenizer.encode(f"{prompt}\n\n", add_bos=False, add_eos=False) if prompt else []
        at = _bos_length(view, tokenizer)
        view = document(
            np.insert(view.tokens, at, inserted), np.insert(view.supervised, at, [False] * len(inserted))
        )
        start = at + len(inserted)
        paired = self.pairing.pair_text(doc, view, (_bos_length(doc, self._student), start))
        if paired is None:
            return student._replace(documents=[], warnings=(UNPAIRED,), unpaired_answers=1)
        return student._replace(documents=[paired], teacher_prefix=view.tokens[:start].tolist())

    def _render(self, encode: Callable[[Chat], Encoded], chat: Chat, prompt: str | None) -> Encoded:
        """A template that refuses or drops a system turn gets its text at the start of the first user turn."""
        row_kwargs = without_nulls(chat.template_kwargs)
        chat = dataclasses.replace(chat, template_kwargs=self._template_kwargs | row_kwargs or None)
        chat = _with_system_text(chat, prompt) if prompt else chat
        if chat.messages[0]["role"] != "system":
            return encode(chat)
        with suppress(BadRow):
            if _SYSTEM_LEFT_OUT not in (encoded := encode(chat)).warnings:
                return encoded
        encoded = encode(_without_system_turn(chat))
        if prompt and _USER_LEFT_OUT in encoded.warnings:
            raise BadRow("the chat template leaves out the turn that holds teacher_prompt")
        return encoded

    def _find_chat_prefix(self, prompt: str | None) -> list[int]:
        with suppress(BadRow):
            return self.encode_prompt(Chat([PROBE_QUESTION], [False]), prompt).documents[0].tokens.tolist()
        return []

    def _warnings(self, student: Encoded, teacher: Encoded) -> tuple[str, ...]:
        # A template variable may be meant for only one of the two templates.
        unread = turns.UNREAD_KWARGS
        warnings = tuple(each for each in student.warnings if each != unread or each in teacher.warnings)
        is_lossy = any(each not in warnings and not each.startswith(_HARMLESS) for each in teacher.warnings)
        return (*warnings, LEFT_OUT_FOR_TEACHER) if is_lossy else warnings


@dataclasses.dataclass(frozen=True)
class TeacherRenderers:
    by_name: Mapping[str, TeacherRenderer]
    reads_ids: bool = True  # False where no teacher is asked, so that a `teacher_id` means nothing

    @classmethod
    def for_student(cls, tokenizer: Tokenizer) -> "TeacherRenderers":
        return cls({DEFAULT_TEACHER: TeacherRenderer(tokenizer)}, reads_ids=False)

    @property
    def fingerprint(self) -> str:
        return repr(({name: each.fingerprint for name, each in self.by_name.items()}, self.reads_ids))

    @property
    def pairings(self) -> dict[str, Pairing]:
        return {name: each.pairing for name, each in self.by_name.items()}

    def choose(self, teacher_id: str | None) -> str:
        """The name of a row's teacher."""
        name = teacher_id if teacher_id is not None and self.reads_ids else DEFAULT_TEACHER
        if name in self.by_name:
            return name
        known = ", ".join(self.by_name)
        if teacher_id is None:
            raise UnknownTeacher(
                f"it has no teacher_id, and teacher is null. Give it one of {known}, or pass teacher=PATH_OR_HUB_ID"
            )
        raise UnknownTeacher(
            f"its teacher_id is {quote(teacher_id)}, but the teachers are: {known}. Correct it, or add that one under "
            "`teachers`. If the column is not meant for this, set dataset.columns.teacher_id=null"
        )


def _refused(error: BadRow) -> str:
    # The roles differ from row to row, and equal warnings are counted as one.
    cause = str(error).partition("): ")[2]
    return REFUSED.format(cause=f"its chat template refuses them: {cause}" if cause else error)


def _bos_length(doc: Document, tokenizer: Tokenizer) -> int:
    return int(doc.tokens[0] == getattr(tokenizer, "bos_id", None))


def _after(text: str, message: Message) -> Message:
    return message | {"content": "\n\n".join(filter(None, [text, message["content"]]))}


def _with_system_text(chat: Chat, text: str) -> Chat:
    """It comes before the row's own system text, so that all rows share it as a prefix."""
    first, *rest = chat.messages
    if first["role"] == "system":
        return dataclasses.replace(chat, messages=[_after(text, first), *rest])
    messages = [{"role": "system", "content": text}, first, *rest]
    return dataclasses.replace(chat, messages=messages, trained=[False, *chat.trained])


def _without_system_turn(chat: Chat) -> Chat:
    system, *rest = chat.messages
    if not rest or rest[0]["role"] != "user":
        return dataclasses.replace(chat, messages=[system | {"role": "user"}, *rest])
    messages = [_after(system["content"], rest[0]), *rest[1:]]
    return dataclasses.replace(chat, messages=messages, trained=chat.trained[1:])


def _with_trained_reasoning_inline(chat: Chat) -> Chat:
    messages = [
        with_inline_reasoning(message) if is_trained and message.get("reasoning_content") else message
        for message, is_trained in zip(chat.messages, chat.trained, strict=True)
    ]
    return dataclasses.replace(chat, messages=messages)
