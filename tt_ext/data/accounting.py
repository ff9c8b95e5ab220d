"""Tells the user what became of every row."""

import itertools
from pathlib import Path
from typing import Any

from tt_ext.data.chat.messages import quote
from tt_ext.data.corpus import Corpus
from tt_ext.data.io import folders
from tt_ext.data.samples import Document
from tt_ext.data.store import Counts
from tt_ext.data.tokenising import Job, tokenise
from tt_ext.errors import UserError
from tt_ext.utils.logging import logger

_SHOWN = 300  # characters of each stretch of a sample


def counted_corpus(title: str, jobs: list[Job], scratch: Path) -> Corpus:
    for job in jobs:
        folders.announce(title, [part.name for part in job.parts], job.left_out)
    corpus = Corpus([tokenise(job, scratch / str(number)) for number, job in enumerate(jobs)])
    counts, names = corpus.counts, [part.name for job in jobs for part in job.parts]
    source = names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
    losses = _losses(counts, jobs[0].max_seq_len)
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
            f"No row of {source} is left to learn from: {'; '.join(losses)}.\n"
            "Check that the rows hold answers, and raise tokenizer.max_seq_len if the prompts are long."
        )
    totals = f"{counts.rows:,} rows of {source} give {counts.supervised_tokens:,} supervised tokens"
    logger.info(f"{title}: {'; '.join([totals, *losses])}.")
    return corpus


def _losses(counts: Counts, limit: int | None) -> list[str]:
    kinds = {
        f"cut at max_seq_len {limit}": counts.cut,
        f"split at max_seq_len {limit}": counts.split,
        f"dropped for being over max_seq_len {limit}": counts.too_long,
        "dropped for having no supervised token"
        + (f" in the first {limit}" if limit else ""): counts.unsupervised,
        "left out for the label false, which marks a bad answer": counts.marked_bad,
        f"skipped as bad, first {counts.first_bad}": counts.bad,
    }
    return [f"{count:,} {what}" for what, count in kinds.items() if count]


def marked(doc: Document, tokenizer: Any) -> str:
    """Its text, with what is supervised between [[ and ]]."""
    stretches = []
    for is_supervised, pairs in itertools.groupby(zip(*doc[:2], strict=True), key=lambda pair: pair[1]):
        text = tokenizer.decode([int(token) for token, _ in pairs])
        text = text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]} ... {text[-_SHOWN // 2 :]}"
        stretches.append(f"[[{text}]]" if is_supervised else text)
    return "".join(stretches[:6]) + " ..." * (len(stretches) > 6)
