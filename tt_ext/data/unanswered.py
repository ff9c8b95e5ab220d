"""Decides what training and validation do with prompts: the rows, or last turns, that have no answer.

Each function also returns the sentences that tell the user.
"""

import numpy as np

from tt_ext.config.schema import Config
from tt_ext.data.accounting import only_prompts_error
from tt_ext.data.corpus import Corpus


def training_documents(corpus: Corpus, config: Config) -> tuple[Corpus, list[str]]:
    is_prompt, fraction = corpus.is_prompt, config.on_policy.fraction
    if not (count := int(is_prompt.sum())):
        return corpus, []
    if fraction == 1:
        # A chat that ends with a user turn is answered there. Its earlier answers are often few-shot examples.
        rows = corpus.row_starts().cumsum()
        kept = corpus.select(is_prompt | ~np.isin(rows, rows[is_prompt]))
        return kept, [
            f"{count:,} prompts have no answer. The student answers them, since every step is on-policy."
        ]
    if is_prompt.all():
        raise only_prompts_error("The training data", corpus)
    if fraction == 0:
        return corpus.answered(), [
            f"{count:,} prompts have no answer, and are left out, since no step is on-policy. To use them, set "
            "on_policy.fraction, or have the teacher answer them with `tune run tt_ext/generate`."
        ]
    return corpus, [
        f"{count:,} prompts have no answer. On-policy steps use them. An off-policy step skips its prompts and "
        "trains on its answered rows; if it has none, it becomes an on-policy step."
    ]


def validation_prompts(held_out: Corpus, config: Config) -> tuple[Corpus | None, list[str]]:
    """The held-out prompts that validation has the student answer, if any."""
    prompts = held_out.prompts()
    if not len(prompts):
        return None, []
    start = f"{len(prompts):,} validation prompts have no answer"
    if not config.has_teacher or config.teacher_cache:
        return None, [
            f"{start}, and no teacher runs that could score the student's. Only evaluation uses them."
        ]
    if not config.on_policy.fraction and len(prompts) < len(held_out):
        return None, [f"{start}. Validation uses the answered rows, and only evaluation uses the prompts."]
    return prompts, [
        f"{start}. Validation takes the KD loss on the student's own answers, under fixed seeds."
    ]
