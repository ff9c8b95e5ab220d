"""Sums of several digits, worked out a step at a time: `8+3-2:` is answered by `8+3=11,11-2=9`.

The task follows reasoning-gym's `chain_sum`, in as few tokens as will do.
"""

import random
import zlib

# No role markers and no system prompt: they would be most of each chat's tokens.
TEMPLATE = (
    "{% for message in messages %}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else ':' }}{% endfor %}"
)
TERMS, LONGER = (3, 4), (5,)
MAX_NEW_TOKENS = 26  # The longest right answer to four terms has 24.
_SPLITS = ("teacher", "teacher", "train", "train", "select", "report", "report")


def problems(split, count, terms=TERMS, seed=0):
    """Distinct questions with their answers. A question's hash decides its split, so no two splits share one."""
    rng, found = random.Random(f"{split} {seed}"), {}
    for _ in range(1000 * count):
        question, answer = _problem(rng, rng.choice(terms))
        if _SPLITS[zlib.crc32(question.encode()) % len(_SPLITS)] == split:
            found[question] = answer
        if len(found) == count:
            return list(found.items())
    raise ValueError(f"The split {split} has fewer than {count:,} problems of {terms} terms.")


def _problem(rng, terms):
    total = rng.randint(1, 9)
    question, steps = str(total), []
    for _ in range(terms - 1):
        digit = rng.randint(1, 9)
        term = -digit if digit <= total and rng.random() < 0.6 else digit
        question += f"{term:+}"
        steps.append(f"{total}{term:+}={total + term}")
        total += term
    return question, ",".join(steps)


def chat(question, answer=None):
    answers = [] if answer is None else [{"role": "assistant", "content": answer}]
    return {"messages": [{"role": "user", "content": question}, *answers]}
