"""Decides what training and validation do with prompts: the rows, or last turns, that have no answer.

Each function also returns the notices that tell the user.
"""

import numpy as np

from tt_ext.config.schema import Config
from tt_ext.data.accounting import Notice, only_prompts_error
from tt_ext.data.corpus import Corpus


def training_documents(corpus: Corpus, config: Config) -> tuple[Corpus, list[Notice]]:
    is_prompt, fraction = corpus.is_prompt, config.on_policy.fraction
    if not (count := int(is_prompt.sum())):
        return corpus, []
    start = f"{count:,} prompts have no answer"
    if fraction == 1:
        # A chat that ends with a user turn is answered there. Its earlier answers are often few-shot examples.
        rows = corpus.row_starts().cumsum()
        kept = corpus.select(is_prompt | ~np.isin(rows, rows[is_prompt]))
        return kept, [Notice(f"{start}. The student answers them, since every step is on-policy.")]
    if is_prompt.all():
        raise only_prompts_error("The training data", corpus)
    if fraction == 0:
        text = (
            f"{start}, and are left out, since no step is on-policy. To use them, set on_policy.fraction, or have "
            "the teacher answer them with `tune run tt_ext/generate`."
        )
        return corpus.answered(), [Notice(text, "warning")]
    text = (
        f"{start}. On-policy steps use them. An off-policy step skips its prompts and trains on its answered rows; "
        "if it has none, it becomes an on-policy step."
    )
    return corpus, [Notice(text)]


def validation_prompts(held_out: Corpus, config: Config) -> tuple[Corpus | None, list[Notice]]:
    """The held-out prompts that validation has the student answer, if any."""
    prompts = held_out.prompts()
    if not len(prompts):
        return None, []
    start = f"{len(prompts):,} validation prompts have no answer"
    if not config.has_teacher or config.teacher_cache:
        text = f"{start}, and no teacher runs that could score the student's. Only evaluation uses them."
        return None, [Notice(text)]
    if not config.on_policy.fraction and len(prompts) < len(held_out):
        text = f"{start}. Validation uses the answered rows, and only evaluation uses the prompts."
        return None, [Notice(text)]
    text = f"{start}. Validation takes the KD loss on the student's own answers, under fixed seeds."
    return prompts, [Notice(text)]
