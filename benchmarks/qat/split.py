"""Which text may be trained on, and which is measured. It needs only the standard library and a tokenizer.

| file in DATA | training, calibration and the choice of settings | measuring |
| --- | --- | --- |
| c4_demo.jsonl, web pages that people wrote | all but the last 60 | KL and perplexity: the start of each of those 60 |
| alpaca_en_demo.json, instructions | all but the last 64 | greedy answers: those 64 |
"""

import json
from pathlib import Path

HELD_OUT_PAGES, HELD_OUT_PROMPTS = 60, 64
CONTEXT = 256


def pages(data):
    """Those to train on, and those held out."""
    lines = (Path(data) / "c4_demo.jsonl").read_text(encoding="utf-8").strip().split("\n")
    texts = [json.loads(line)["text"] for line in lines]
    return texts[:-HELD_OUT_PAGES], texts[-HELD_OUT_PAGES:]


def chats(data):
    """Those to train on, and those held out. Each is a user's message and an answer."""
    rows = json.loads((Path(data) / "alpaca_en_demo.json").read_text(encoding="utf-8"))
    messages = [
        [
            {"role": "user", "content": f"{row['instruction']}\n{row['input']}".strip()},
            {"role": "assistant", "content": row["output"]},
        ]
        for row in rows
    ]
    return messages[:-HELD_OUT_PROMPTS], messages[-HELD_OUT_PROMPTS:]


def starts(texts, tokenizer):
    """The first `CONTEXT` tokens of each, as one text, so that a few long pages do not make up all of it."""
    return "\n\n".join(tokenizer.decode(tokenizer.encode(text)[:CONTEXT]) for text in texts)


def calibration(data, tokenizer, count):
    """`count` rows of `CONTEXT` token ids, from the pages to train on."""
    ids = tokenizer.encode(starts(pages(data)[0], tokenizer))
    assert len(ids) >= count * CONTEXT
    return [ids[start : start + CONTEXT] for start in range(0, count * CONTEXT, CONTEXT)]
