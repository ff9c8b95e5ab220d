"""Tokenises the data, and tells the user what became of every row."""

import itertools
from pathlib import Path

import numpy as np

from tt_ext.data.chat.messages import quote
from tt_ext.data.corpus import Corpus
from tt_ext.data.interface import Tokenizer
from tt_ext.data.io import folders
from tt_ext.data.samples import Document
from tt_ext.data.store import Counts
from tt_ext.data.tokenising import Job, tokenise
from tt_ext.errors import UserError
from tt_ext.utils.logging import logger

_MAX_SPAN_CHARACTERS = 300
_MAX_SPANS = 6


def load_corpus(title: str, jobs: list[Job], scratch: Path) -> Corpus:
    """Tokenises each job, or finds it in the cache, and logs the counts under `title`."""
    for job in jobs:
        folders.log_files(title, [part.name for part in job.parts], job.left_out)
    corpus = Corpus([tokenise(job, scratch / str(number)) for number, job in enumerate(jobs)])
    _log_counts(title, jobs, corpus)
    return corpus


def _log_counts(title: str, jobs: list[Job], corpus: Corpus) -> None:
    """Raises if nothing is left to train on."""
    counts, names = corpus.counts, [part.name for job in jobs for part in job.parts]
    source = names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
    changes = _describe_changes(counts, jobs[0].max_seq_len)
    for note in counts.notes:
        logger.info(f"{title}: {note}")
    if unread := ", ".join(map(quote, counts.unread_columns)):
        logger.info(f"{title}: columns that are not read: {unread}. To use one, name it in dataset.columns.")
    if counts.rows == 0:
        raise UserError(f"{source} holds no rows. Check the path.")
    for sentence, seen in counts.warnings.items():
        logger.warning(f"{seen['rows']:,} rows {sentence.removesuffix('.')}. The first is {seen['first']}.")
    if len(corpus) == 0:
        raise UserError(
            f"No row of {source} is left to learn from: {'; '.join(changes)}.\n"
            "Check that the rows hold answers, and raise tokenizer.max_seq_len if the prompts are long."
        )
    totals = f"{counts.rows:,} rows of {source} give {counts.supervised_tokens:,} supervised tokens"
    logger.info(f"{title}: {'; '.join([totals, *changes])}.")


def _describe_changes(counts: Counts, limit: int | None) -> list[str]:
    """How many rows were truncated, split or dropped, as one phrase for each cause."""
    kinds = {
        f"truncated at max_seq_len {limit}": counts.truncated,
        f"split at max_seq_len {limit}": counts.split,
        f"dropped for being over max_seq_len {limit}": counts.too_long,
        "dropped for having no supervised token"
        + (f" in the first {limit}" if limit else ""): counts.unsupervised,
        "with no answer": counts.prompts,
        "truncated, split or dropped for the teacher's context": counts.over_teacher_limit,
        "answers left out, which the teacher's rendering does not hold": counts.unpaired_answers,
        "left out because the label is false, which marks a bad answer": counts.marked_bad,
        f"skipped as bad, first {counts.first_bad}": counts.bad,
    }
    return [f"{count:,} {what}" for what, count in kinds.items() if count]


def only_prompts_error(source: str, corpus: Corpus) -> UserError:
    unread = ", ".join(map(quote, corpus.counts.unread_columns))
    hint = "dataset.columns.prompt=MY_QUESTION dataset.columns.completion=MY_ANSWER"
    return UserError(
        f"{source} holds only prompts, and off-policy steps need answers. Either:\n"
        "  train on the student's own answers, with on_policy.fraction=1; or\n"
        "  have the teacher answer first, with `tune run tt_ext/generate --config NAME data=PROMPTS "
        "generate.output=answers.jsonl`, and train on that file."
        + (f"\nIf the answers are in a column that is not read ({unread}), name it: {hint}" if unread else "")
    )


def count_overlap(train: Corpus, validation: Corpus, has_own_source: bool) -> int:
    """Counts the validation rows that have the same tokens as a training row, and warns of them."""
    is_trained = np.isin(validation.row_hashes(), train.row_hashes())
    if overlap := int(is_trained.sum()):
        first = validation[np.flatnonzero(validation.row_starts())[is_trained.argmax()]].origin
        hint = (
            "Give val_data rows of its own, or hold some out, as with val_data=0.05"
            if has_own_source
            else "Remove the duplicate rows from the data"
        )
        logger.warning(
            f"{overlap:,} of {len(is_trained):,} validation rows are also training rows, so validation scores "
            f"will look better than they are. The first is {first}. {hint}."
        )
    return overlap


def preview(doc: Document, tokenizer: Tokenizer) -> str:
    """The document's text, shortened, with the supervised spans between [[ and ]]."""
    spans, half = [], _MAX_SPAN_CHARACTERS // 2
    tokens_and_flags = zip(doc.tokens, doc.supervised, strict=True)
    for is_supervised, pairs in itertools.groupby(tokens_and_flags, key=lambda pair: pair[1]):
        text = tokenizer.decode([int(token) for token, _ in pairs])
        if len(text) > _MAX_SPAN_CHARACTERS:
            text = f"{text[:half]} ... {text[-half:]}"
        spans.append(f"[[{text}]]" if is_supervised else text)
    return "".join(spans[:_MAX_SPANS]) + (" ..." if len(spans) > _MAX_SPANS else "")
