"""Tokenises the data, and tells the user what became of every row."""

import itertools
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from tt_ext.data.chat.messages import quote
from tt_ext.data.corpus import Corpus
from tt_ext.data.io import sources
from tt_ext.data.samples import Document, Tokenizer
from tt_ext.data.store import Counts
from tt_ext.data.tokenising import DatasetSpec, tokenise
from tt_ext.errors import UserError
from tt_ext.runtime.logging import logger

_MAX_SPAN_CHARACTERS = 300
_MAX_SPANS = 6
# Of the supervised tokens. A few long answers that lose their ends are normal. With many, the student seldom sees one.
_HARMLESS_LOSS = 0.05


class Notice(NamedTuple):
    """A sentence of the data summary. A warning asks the user to act."""

    text: str
    level: Literal["info", "warning"] = "info"

    def log(self) -> None:
        if self.level == "warning":
            logger.warning(self.text)
        else:
            logger.info(f"Data: {self.text}")


def load_corpus(title: str, specs: list[DatasetSpec], scratch: Path) -> Corpus:
    """Tokenises each data set, or finds it in the cache, and logs the counts under `title`."""
    for spec in specs:
        sources.log_files(title, [part.name for part in spec.parts], spec.left_out)
    corpus = Corpus([tokenise(spec, scratch / str(number)) for number, spec in enumerate(specs)])
    _log_counts(title, specs, corpus)
    return corpus


def _log_counts(title: str, specs: list[DatasetSpec], corpus: Corpus) -> None:
    """Raises if nothing is left to train on."""
    counts, names = corpus.counts, [part.name for spec in specs for part in spec.parts]
    source = names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
    changes = _describe_changes(counts, specs[0].max_seq_len)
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
    if counts.lost_tokens:
        share = counts.lost_tokens / (counts.lost_tokens + counts.supervised_tokens)
        lost = (
            f"rows that are too long lose {counts.lost_tokens:,} supervised tokens, {share:.1%} of all. "
            f"The longest has {counts.longest:,} tokens."
        )
        is_over_max_seq_len = counts.truncated or counts.too_long or counts.unsupervised
        if share > _HARMLESS_LOSS and is_over_max_seq_len and any(spec.overlong is None for spec in specs):
            logger.warning(
                f"{lost} Raise tokenizer.max_seq_len, or accept it with dataset.overlong=truncate."
            )
        else:
            logger.info(f"{title}: {lost}")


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
        f"\nIf a column holds answers to train on, name it: {hint}"
        + (f"\nThese columns are not read: {unread}." if unread else "")
    )


def without_training_rows(validation: Corpus, train: Corpus) -> tuple[Corpus, int, list[Notice]]:
    """Removes and counts the validation rows with the tokens of a training row, since they flatter the scores."""
    is_trained = np.isin(validation.column("row_hash"), train.column("row_hash"))
    starts = validation.row_starts()
    if not (overlap := int(is_trained[starts].sum())):
        return validation, 0, []
    if is_trained.all():
        text = (
            f"all {overlap:,} validation rows are also training rows, so validation scores will look better than "
            "they are. Give val_data rows of its own."
        )
        return validation, overlap, [Notice(text, "warning")]
    text = (
        f"{overlap:,} of {int(starts.sum()):,} validation rows are also training rows, so they are not scored. "
        f"The first is {validation[int(is_trained.argmax())].origin}."
    )
    return validation.select(~is_trained), overlap, [Notice(text)]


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
