"""`teacher_alignment=bytes`: a teacher with a tokenizer of its own, which also reads the student's samples in it."""

import functools
import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import tokenizers
import torch

from tt_ext.data.batch import Batch
from tt_ext.data.chat.reasoning import THINK
from tt_ext.data.chat.teacher_view import TeacherRenderer
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.corpus import Corpus
from tt_ext.data.samples import BadRow, Chat, Document, Tokenizer, common_prefix_length
from tt_ext.errors import UserError
from tt_ext.losses.alignment import Vocabularies
from tt_ext.losses.objective import AlignedStates, HiddenStates
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World
from tt_ext.teacher.alignment import checks
from tt_ext.teacher.alignment.terms import DocumentTerms, batch_alignment, document_terms
from tt_ext.teacher.alignment.vocabularies import STOP_SYMBOL, ByteVocabulary, VocabularyPair, to_symbols
from tt_ext.teacher.interface import ModelProfile, TeacherBackend
from tt_ext.teacher.teacher import Teacher, teacher_views
from tt_ext.teacher.vocabulary import (
    VocabMatch,
    Vocabulary,
    check_own_ids,
    find_tokenizer_file,
    warn_if_smaller,
)

_PROBE_REASONING, _PROBE_ANSWER = "Ponder", "Quiz"
_HEADER_TOKENS = 3
_SPACE = " \n"  # `strip` alone would also take some bytes of a UTF-8 character.
_BYTES_OR_SPECIAL = re.compile(r"[\x00-\xff]+|.", re.DOTALL)
_INVALID_BYTE = re.compile("([\udc80-\udcff])")  # as surrogateescape writes it


class _TurnFormat(NamedTuple):
    """What a model's turn has around its text, such as a space, reasoning tags or a channel's name."""

    before: str = ""  # an answer with no reasoning
    after: str = ""  # up to the stop token
    opening: str = THINK.opening  # of the reasoning
    closing: str = THINK.closing  # from the reasoning to the answer

    def has_reasoning(self, turn: str) -> bool:
        is_empty = self.before.strip(_SPACE) and turn.startswith(self.before)
        return not is_empty and turn.lstrip(_SPACE).startswith(self.opening.strip(_SPACE))


class _Turns:
    """How one model's template writes an assistant's turn, from the end of its header."""

    def __init__(self, tokenizer: HFTokenizer, vocabulary: ByteVocabulary) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._header: list[int] = []
        self._format = _TurnFormat()
        with suppress(BadRow):  # The template takes no chat as simple as these.
            self._find_format()

    def begun_by(self, prompt: np.ndarray) -> tuple[_TurnFormat | None, int]:
        """The turn's format, which plain text does not have, and where in `prompt` the turn starts."""
        block = self._prefill_start(prompt)
        # GLM's turn has a line break before its reasoning block.
        for start in (block, block - 1) if block < len(prompt) else (block,):
            if self._header and prompt[:start][-len(self._header) :].tolist() == self._header:
                return self._format, start
        return None, len(prompt)

    def _prefill_start(self, prompt: np.ndarray) -> int:
        """A generation prompt may open a reasoning block, or hold an empty one."""
        return self._tokenizer.prefill_in(prompt)[1]

    def _find_format(self) -> None:
        context, turn = self._probe("Hello", _PROBE_ANSWER)
        before, found, after = turn.partition(_PROBE_ANSWER)
        if not found:
            return
        other, turn = self._probe("Why?", THINK.opening + _PROBE_REASONING + THINK.closing + _PROBE_ANSWER)
        opening, found, closing = turn.partition(_PROBE_ANSWER)[0].partition(_PROBE_REASONING)
        markers = (
            (opening, closing) if found and opening.strip(_SPACE) else (before + THINK.opening, THINK.closing)
        )
        self._format = _TurnFormat(before, after, *markers)
        shared = common_prefix_length(context[::-1], other[::-1])
        self._header = context[-min(max(1, shared), _HEADER_TOKENS) :].tolist()

    def _probe(self, question: str, answer: str) -> tuple[np.ndarray, str]:
        """The tokens before the turn, and the turn's symbols without its stop token."""
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        doc = self._tokenizer.encode_chat(Chat(messages, [False, True])).documents[-1]
        (prompt,) = self._tokenizer.encode_prompt(Chat(messages[:1], [False])).documents
        start = min(map(self._prefill_start, (doc.tokens[: doc.supervised.argmax()], prompt.tokens)))
        ids = doc.tokens[start : len(doc.tokens) - doc.supervised[::-1].argmax()].tolist()
        return doc.tokens[:start], "".join(self._vocabulary.spell(ids)).removesuffix(STOP_SYMBOL)


def _in_teacher_format(prefill: str, sample: str, student: _TurnFormat, teacher: _TurnFormat) -> str:
    """The teacher's turn, as its template would write a row with this answer."""
    turn = prefill + sample
    if student.has_reasoning(turn):
        for old, new in ((student.opening, teacher.opening), (student.closing, teacher.closing)):
            if old not in turn:  # The student has sampled other white space around it.
                old, new = old.strip(_SPACE), new.strip(_SPACE)
            turn = turn.replace(old, new, 1) if old else turn
    else:
        turn = teacher.before + (turn[len(student.before) :] if turn.startswith(student.before) else sample)
    if turn.endswith(STOP_SYMBOL):
        return turn[:-1].removesuffix(student.after) + teacher.after + STOP_SYMBOL
    return turn


class SampleTranslator:
    def __init__(self, pair: VocabularyPair, student: HFTokenizer, teacher: HFTokenizer) -> None:
        self.pair, self.stop_id = pair, teacher.end_of_turn_id
        self._student, self._teacher = _Turns(student, pair.student), _Turns(teacher, pair.teacher)
        # A sample that spells out one of the teacher's special tokens is still text.
        self._backend = tokenizers.Tokenizer.from_str(teacher.hf.backend_tokenizer.to_str())
        self._backend.encode_special_tokens = True

    def translate(self, prompt: Document, ids: Sequence[int]) -> tuple[np.ndarray, list[int]]:
        """The teacher's prompt, and its tokens for the student's `ids`, which need not be canonical.

        The sample decides whether the teacher is in a reasoning block, whatever its own prompt has begun.
        """
        pair, context = self.pair, prompt.for_teacher.tokens
        student_format, student_start = self._student.begun_by(prompt.tokens)
        teacher_format, teacher_start = self._teacher.begun_by(context)
        student_prefill = "".join(pair.student.spell(prompt.tokens[student_start:].tolist()))
        teacher_prefill = "".join(pair.teacher.spell(context[teacher_start:].tolist()))
        is_same_turn = (student_format, student_prefill) == (teacher_format, teacher_prefill)
        if pair.same_tokens is not None and is_same_turn:
            return context, [pair.same_tokens[number] for number in ids]
        text = "".join(pair.student.spell(ids))
        if student_format or teacher_format:
            text = _in_teacher_format(
                student_prefill, text, student_format or _TurnFormat(), teacher_format or _TurnFormat()
            )
        if not text.startswith(teacher_prefill):
            context, teacher_prefill = context[:teacher_start], ""
        parts = _BYTES_OR_SPECIAL.findall(text.removeprefix(teacher_prefill))
        return context, [number for part in parts for number in self._encode(part)]

    def _encode(self, symbols: str) -> Iterator[int]:
        """What the teacher has no token for is left out, and the student's tokens for it count as unaligned."""
        if symbols >= STOP_SYMBOL:
            number = self.stop_id if symbols == STOP_SYMBOL else self.pair.teacher.id_of(symbols)
            yield from () if number is None else (number,)
            return
        for part in filter(
            None, _INVALID_BYTE.split(symbols.encode("latin-1").decode(errors="surrogateescape"))
        ):
            if not _INVALID_BYTE.fullmatch(part):
                yield from self._encode_text(part)
            elif (number := self.pair.teacher.id_of(chr(ord(part) - 0xDC00))) is not None:
                yield number

    def _encode_text(self, text: str) -> list[int]:
        ids = self._backend.encode(text, add_special_tokens=False).ids
        if "".join(self.pair.teacher.spell(ids)) != " " + to_symbols(text):
            return ids
        # SentencePiece has added its dummy space, which text that follows a prompt does not get. Let a line break
        # take that space, and then drop the line break.
        after_break = self._backend.encode("\n" + text, add_special_tokens=False).ids
        starts = ["", *itertools.accumulate(self.pair.teacher.spell(after_break[:2]))]
        return after_break[starts.index(" \n") :] if " \n" in starts else ids


# By the document's `id`. Each entry holds the document too, so that Python cannot reuse that id.
_Prefetched = dict[int, tuple[Document, Future[DocumentTerms]]]


class AlignedTeacher(Teacher):
    has_student_tokenizer = False
    pair: VocabularyPair
    student_tokenizer: HFTokenizer

    def __init__(self, backend: TeacherBackend) -> None:
        if backend.top_k_vocab_size is not None or backend.config.cache_top_k:
            raise UserError(
                "teacher_alignment=bytes needs the teacher's whole distribution, and this teacher gives only its top "
                "tokens. Use an exact cache (teacher_cache_top_k=null), a server that returns hidden states, "
                "or a live teacher."
            )
        super().__init__(backend)
        self._tables: dict[torch.device, Vocabularies] = {}
        self._thread = ThreadPoolExecutor(1, "alignment")
        self._prefetched: dict[Hashable, _Prefetched] = {}
        self._has_warned = False

    @functools.cached_property
    def tokenizer(self) -> HFTokenizer:
        """The teacher's own. A cache, a server's checkpoint and a GGUF file each have it in `profile.folder`."""
        if find_tokenizer_file(self.profile.folder) is None:
            raise UserError(
                f"teacher_alignment=bytes needs the tokenizer of {self.profile.label}, and {self.profile.folder} "
                "holds none. Download it into that folder."
            )
        tokenizer = HFTokenizer(str(self.profile.folder), None)
        tokenizer.source = self.profile.label
        return tokenizer

    def own_tokenizer(self) -> HFTokenizer:
        return self.tokenizer

    def pair_with(
        self, student: ModelProfile, tokenizer: Tokenizer, vocabulary: Vocabulary | None, keeps_template: bool
    ) -> None:
        if not isinstance(tokenizer, HFTokenizer):
            raise UserError(
                "teacher_alignment needs the student's Hugging Face tokenizer. "
                "Set the tokenizer block to tt_ext.data.hf_tokenizer."
            )
        self._pair(student, tokenizer, vocabulary)
        warn_if_smaller(student, self.profile)
        logger.info(
            f"The student has {self.vocab.num_real_tokens:,} tokens and the teacher {len(self.pair.teacher.ids):,}. "
            f"They are aligned by their bytes, and {len(self.pair.same_tokens or self.pair.shared):,} are in both."
        )

    def restore(
        self, student: ModelProfile, shared_vocab_size: int | None, documents: Sequence[Document]
    ) -> None:
        """An incident has no tokenizer block, so the student's checkpoint supplies the tokenizer."""
        self._pair(student, HFTokenizer(str(student.folder), None), None)

    def _pair(self, student: ModelProfile, tokenizer: HFTokenizer, vocabulary: Vocabulary | None) -> None:
        for each in (tokenizer, self.tokenizer):
            each.use_plain_template()  # if it has no template, which its stop tokens depend on
        self.student_tokenizer, self._student_vocab_size = tokenizer, student.vocab_size
        self.vocab = VocabMatch.of_student(student, vocabulary)
        self.pair = VocabularyPair.of(
            tokenizer, self.tokenizer, (student.vocab_size, self.profile.vocab_size)
        )

    def renderer(self, tokenizer: Tokenizer) -> TeacherRenderer:
        return TeacherRenderer(tokenizer, self.tokenizer, self.config.prompt, self.profile.max_positions)

    def check_data(self, tokenizer: Tokenizer, corpora: Sequence[Corpus]) -> None:
        views = [corpus.for_teacher() for corpus in corpora]
        check_own_ids(corpora, self.config.name, "student", self._student_vocab_size)
        check_own_ids(views, self.config.name, "teacher", self.profile.vocab_size)
        if corpora:
            checks.check_data(self.pair, corpora[0])
        self.backend.check_data(self.tokenizer, views)

    def check_loss(self, takes_logits: bool) -> None:
        if takes_logits:
            raise UserError(
                "teacher_alignment=bytes cannot use a custom loss, since the two models' logits do not correspond. "
                "Set kd_loss to tt_ext.losses.DistillLoss, and loss to torch.nn.CrossEntropyLoss with no options."
            )

    def report_alignment(
        self, corpus: Corpus, load: Callable[[], None], world: World, mode: ExecutionMode
    ) -> None:
        checks.report_probability(self, self.pair, corpus, load, world, mode)

    def num_aligned(self, documents: Sequence[Document]) -> int:
        return sum(self.terms_of(doc).num_aligned for doc in documents)

    def prefetch(self, step: Hashable, documents: Sequence[Document]) -> None:
        super().prefetch(step, documents)
        self._prefetched[step] = {
            id(doc): (doc, self._thread.submit(document_terms, self.pair, doc, in_background=True))
            for doc in documents
        }

    def release(self, step: Hashable) -> None:
        super().release(step)
        for _, terms in self._prefetched.pop(step, {}).values():
            terms.cancel()

    def output(self, batch: Batch, mode: ExecutionMode) -> tuple[AlignedStates, int]:
        device = batch.tokens.device
        teacher_batch = Batch.of(teacher_views(batch.documents), device)
        states = self.backend.output(teacher_batch, mode)
        assert isinstance(states, HiddenStates), "A top-k teacher is refused."
        # After the teacher's kernels are queued, so that a GPU works meanwhile.
        terms = [self.terms_of(doc) for doc in batch.documents]
        self._warn_if_little_aligns(batch.documents, terms)
        if device not in self._tables:
            self._tables[device] = self.pair.tables.to(device)
        alignment = batch_alignment(self._tables[device], terms).to(device)
        return AlignedStates(states, teacher_batch.targets, alignment), self._flops(teacher_batch, states)

    def terms_of(self, doc: Document) -> DocumentTerms:
        for documents in self._prefetched.values():
            if id(doc) in documents:
                return documents[id(doc)][1].result()
        return document_terms(self.pair, doc)

    def _warn_if_little_aligns(self, documents: Sequence[Document], terms: list[DocumentTerms]) -> None:
        """Set-up has seen only a sample of the data, and none of the student's own answers."""
        num_aligned, total = sum(t.num_aligned for t in terms), sum(t.num_positions[0] for t in terms)
        if num_aligned < checks.MIN_ALIGNED * total and not self._has_warned:
            self._has_warned = True
            worst = max(range(len(terms)), key=lambda n: terms[n].num_positions[0] - terms[n].num_aligned)
            logger.warning(
                f"only {num_aligned / total:.0%} of a batch's tokens align with the teacher's text, and the rest "
                f"learn nothing from it. The worst is {documents[worst].origin}. "
                "`aligned` in metrics.jsonl has the share for every step."
            )

    @functools.cached_property
    def _translator(self) -> SampleTranslator:
        return SampleTranslator(self.pair, self.student_tokenizer, self.tokenizer)

    def _in_teacher_ids(self, prompt: Document, ids: Sequence[int]) -> tuple[np.ndarray, Sequence[int]]:
        return self._translator.translate(prompt, ids)
