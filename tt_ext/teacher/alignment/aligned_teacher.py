"""`teacher_alignment=bytes`: a teacher with a tokenizer of its own."""

import functools
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from tt_ext.data.batch import Batch
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.corpus import Corpus
from tt_ext.data.interface import Tokenizer
from tt_ext.data.samples import Document
from tt_ext.errors import UserError
from tt_ext.losses.alignment import Vocabularies
from tt_ext.losses.objective import AlignedStates, HiddenStates
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import logger
from tt_ext.teacher.alignment.samples import SampleTranslator
from tt_ext.teacher.alignment.terms import DocumentTerms, batch_alignment, document_terms
from tt_ext.teacher.alignment.views import ViewTeacher, teacher_views
from tt_ext.teacher.alignment.vocabularies import VocabularyPair
from tt_ext.teacher.interface import Teacher
from tt_ext.teacher.tokenizer_files import find_tokenizer_file

MIN_ALIGNED = 0.5  # With a smaller share of the student's tokens aligned, a run is mostly not distillation.

# By the document's `id`. Each entry holds the document too, so that Python cannot reuse that id.
_Prefetched = dict[int, tuple[Document, Future[DocumentTerms]]]


class AlignedTeacher(ViewTeacher):
    """Call `pair_with` before it is used."""

    has_student_tokenizer = False
    pair: VocabularyPair
    student_tokenizer: HFTokenizer

    def __init__(self, inner: Teacher) -> None:
        super().__init__(inner)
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

    def own_tokenizer(self) -> Tokenizer:
        return self.tokenizer

    def pair_with(self, student_tokenizer: HFTokenizer, student_vocab_size: int) -> None:
        for tokenizer in (student_tokenizer, self.tokenizer):
            tokenizer.use_plain_template()  # if it has no template, which its stop tokens depend on
        self.student_tokenizer = student_tokenizer
        self.pair = VocabularyPair.of(
            student_tokenizer, self.tokenizer, (student_vocab_size, self.profile.vocab_size)
        )

    def check_data(self, tokenizer: Tokenizer, corpora: Sequence[Corpus]) -> None:
        super().check_data(self.tokenizer, corpora)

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

    def output(self, batch: Batch, mode: ExecutionMode) -> AlignedStates:
        device = batch.tokens.device
        teacher_batch = Batch.of(teacher_views(batch.documents), device)
        states = self.inner.output(teacher_batch, mode)
        assert isinstance(states, HiddenStates), "Preflight refuses a top-k teacher."
        # After the teacher's kernels are queued, so that a GPU works meanwhile.
        terms = [self.terms_of(doc) for doc in batch.documents]
        self._warn_if_little_aligns(batch.documents, terms)
        if device not in self._tables:
            self._tables[device] = self.pair.tables.to(device)
        return AlignedStates(
            states, teacher_batch.targets, batch_alignment(self._tables[device], terms).to(device)
        )

    def terms_of(self, doc: Document) -> DocumentTerms:
        for documents in self._prefetched.values():
            if id(doc) in documents:
                return documents[id(doc)][1].result()
        return document_terms(self.pair, doc)

    def _warn_if_little_aligns(self, documents: Sequence[Document], terms: list[DocumentTerms]) -> None:
        """Preflight has seen only a sample of the data, and none of the student's own answers."""
        num_aligned, total = sum(t.num_aligned for t in terms), sum(t.num_positions[0] for t in terms)
        if num_aligned < MIN_ALIGNED * total and not self._has_warned:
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
