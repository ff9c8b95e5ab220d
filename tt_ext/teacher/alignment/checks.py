"""Under `teacher_alignment`: how much of the data and of the teacher aligns."""

from collections.abc import Callable, Sequence

import numpy as np
import psutil
import torch

from tt_ext.data.batch import Batch
from tt_ext.data.corpus import Corpus
from tt_ext.data.samples import Document, answer_spans
from tt_ext.errors import UserError
from tt_ext.losses.aligned import probabilities
from tt_ext.losses.objective import AlignedStates
from tt_ext.models.weights import HFWeights
from tt_ext.runtime.execution_mode import ExecutionMode, safe_mode
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World
from tt_ext.teacher.alignment.terms import document_terms
from tt_ext.teacher.alignment.vocabularies import VocabularyPair, shown
from tt_ext.teacher.live import BaseModelTeacher
from tt_ext.teacher.teacher import Teacher

_SAMPLE_DOCUMENTS, _SAMPLE_TOKENS = 1000, 200_000
MIN_ALIGNED = 0.5  # With a smaller share of the student's tokens aligned, a run is mostly not distillation.
_WELL_ALIGNED = 0.95
_TOKENS_SHOWN = 40
_SCORED_DOCUMENTS, _SCORED_TOKENS, _CHUNK_SIZE = 4, 512, 64


def check_data(pair: VocabularyPair, corpus: Corpus) -> None:
    """Shows one answer in both models' tokens, and refuses data of which most does not align."""
    documents = _spread(corpus, _SAMPLE_DOCUMENTS, _SAMPLE_TOKENS)
    if not documents:
        return
    _show_answer(pair, documents[0])
    terms = [document_terms(pair, doc) for doc in documents]
    unaligned = np.array([of_doc.num_positions[0] - of_doc.num_aligned for of_doc in terms])
    total = sum(of_doc.num_positions[0] for of_doc in terms)
    share, at_boundaries = 1 - unaligned.sum() / total, sum(len(t.token_positions) for t in terms) / total
    logger.info(
        f"Alignment: in {len(documents):,} of {len(corpus):,} documents, {share:.1%} of the student's supervised "
        f"tokens are aligned, and {at_boundaries:.1%} start where one of the teacher's does."
    )
    if share >= _WELL_ALIGNED:
        return
    worst = documents[int(unaligned.argmax())]
    cause = (
        f"{unaligned.sum():,} of {total:,} tokens are text that the teacher's template or tokenizer writes "
        f"differently, so the teacher teaches nothing there. Most are in {worst.origin}."
    )
    if share < MIN_ALIGNED:
        raise UserError(
            f"{cause}\nChoose models whose templates keep the same parts of an answer, such as its reasoning, or "
            "fine-tune on this data with teacher=null kd_ratio=0."
        )
    logger.warning(cause)


def report_probability(
    teacher: Teacher,
    pair: VocabularyPair,
    corpus: Corpus,
    load: Callable[[], None],
    world: World,
    mode: ExecutionMode,
) -> None:
    """For `tt-ext check`: runs the teacher on a few documents, unless that would need a download or much memory."""
    documents = _spread(corpus, _SCORED_DOCUMENTS, _SCORED_TOKENS)
    if not documents:
        logger.info("The data has only prompts. `aligned` in metrics.jsonl will have the share of each step.")
        return
    # By the teacher's id: does the token have a class, and does the student have the same token?
    spellings = pair.teacher.spell(range(teacher.profile.vocab_size))
    kinds = torch.tensor([[bool(pair.class_of(token)), token in pair.shared] for token in spellings]).double()
    sums, total = torch.zeros(2, dtype=torch.float64), 0
    if obstacle := _why_not_to_run(teacher, world.device):
        source = f"Estimated from the teacher's tokens in the data, since {obstacle}"
        for doc in _spread(corpus, _SAMPLE_DOCUMENTS, _SAMPLE_TOKENS):
            targets = doc.for_teacher.tokens[doc.for_teacher.supervised]
            sums += kinds[targets[_aligned_positions(pair, doc)].astype(np.int64)].sum(0)
            total += len(targets)
    else:
        source = f"From the teacher's outputs for {len(documents)} of the documents"
        load()
        for doc in documents:
            output, _ = teacher.output(Batch.of([doc], world.device), safe_mode(mode))
            assert isinstance(output, AlignedStates)
            vocabulary = output.alignment.vocabularies.teacher
            for positions in torch.from_numpy(_aligned_positions(pair, doc)).split(_CHUNK_SIZE):
                with torch.no_grad():
                    probs = probabilities(output.states.head(output.states.hidden[positions]), vocabulary)
                sums += probs.sum(0).cpu() @ kinds[vocabulary.ids.cpu()]
            total += len(output.targets)
    aligned, shared = (sums / max(1, total)).tolist()
    logger.info(
        f"{source}: {aligned:.1%} of the teacher's probability is aligned, "
        f"and {shared:.1%} is on tokens that the student has too."
    )


def _aligned_positions(pair: VocabularyPair, doc: Document) -> np.ndarray:
    return np.flatnonzero(document_terms(pair, doc).is_teacher_aligned)


def _why_not_to_run(teacher: Teacher, device: torch.device) -> str | None:
    if isinstance(teacher.backend, BaseModelTeacher):
        return "it shares the student's weights, which are not loaded"
    if (model := teacher.backend.model) is None:
        return None
    if isinstance(model.weights, HFWeights) and not model.weights.is_downloaded:
        return "its weights are not downloaded yet"
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    is_large = model.spec.num_params * model.dtype.itemsize > free / 2
    return "its weights would take over half of the free memory" if is_large else None


def _spread(corpus: Corpus, max_documents: int, max_tokens: int) -> list[Document]:
    """Documents with answers, evenly spaced, so that each data set of a mix is among them."""
    corpus = corpus.answered()
    if not len(corpus):
        return []
    count = min(len(corpus), max_documents, max(1, int(max_tokens / corpus.lengths.mean())))
    documents = (corpus[int(index)] for index in np.linspace(0, len(corpus) - 1, count))
    return [doc for doc in documents if doc.supervised.any()]


def _show_answer(pair: VocabularyPair, doc: Document) -> None:
    def split(tokens: Sequence[str]) -> str:
        words = [shown(token, pair.specials) for token in tokens[:_TOKENS_SHOWN]]
        return " ".join(words) + (" ..." if len(tokens) > _TOKENS_SHOWN else "")

    lines = [f"Alignment: the first answer of {doc.origin}, as each model splits it:"]
    for role, vocabulary, view in (
        ("student", pair.student, doc),
        ("teacher", pair.teacher, doc.for_teacher),
    ):
        ids = [token for answer in answer_spans(view)[:1] for token in view.tokens[answer].tolist()]
        lines.append(f"    {role}: {split(vocabulary.spell(ids))}")
    logger.info("\n".join(lines))
