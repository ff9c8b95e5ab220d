"""The task of docs/tutorial.md: write a three-digit number, given in words, in digits.

python -m benchmarks.number_words FOLDER   # writes prompts.jsonl and held_out.jsonl
"""

import json
import random
import sys
from pathlib import Path

HELD_OUT = 200

_UNITS = ["", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"]
_UNITS += ["twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"]
_TENS = ["", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]


def in_words(number):
    hundreds, rest = divmod(number, 100)
    ending = _UNITS[rest] if rest < 20 else f"{_TENS[rest // 10]}-{_UNITS[rest % 10]}".rstrip("-")
    return f"{_UNITS[hundreds]} hundred {ending}".rstrip()


def prompt(number):
    return [
        {"role": "system", "content": "Answer only."},
        {"role": "user", "content": f"Convert {in_words(number)} to a number."},
    ]


def chat(number, answer):
    return {"messages": [*prompt(number), {"role": "assistant", "content": answer}]}


def numbers():
    """Those to train on, and those held out."""
    shuffled = random.Random(0).sample(range(100, 1000), 900)
    training = shuffled[HELD_OUT:]
    return random.Random(0).sample(training, len(training)), shuffled[:HELD_OUT]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    training, held_out = numbers()
    for name, rows in {
        "prompts.jsonl": [{"messages": prompt(number)} for number in training],
        "held_out.jsonl": [chat(number, str(number)) for number in held_out],
    }.items():
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
