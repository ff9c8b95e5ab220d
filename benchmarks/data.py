"""Tokenising and packing: ours beside torchtune's PackedDataset, and ours at ten times the size."""

import itertools
import sys
import time

from torchtune.datasets import chat_dataset

from benchmarks.common import STUDENT, agree, in_child, read_lines, reply, write_lines
from tt_ext.data import auto_dataset, hf_tokenizer


def measure(data, scratch, chats=100_000):
    rows, caches = (
        read_lines(data),
        {"TT_EXT_CACHE": str(scratch / "ours"), "HF_DATASETS_CACHE": str(scratch / "hf")},
    )
    small, large = (write_lines(scratch / f"{n}.jsonl", _chats(rows, n)) for n in (chats, 10 * chats))
    turns = {
        "tt_ext": ("ours", small),
        "torchtune": ("stock", small),
        "tt_ext, second start": ("ours", small),
        "tt_ext, ten times the chats": ("ours", large),
    }
    results = {name: in_child("benchmarks.data", *arguments, **caches) for name, arguments in turns.items()}
    agree("Supervised tokens", results["tt_ext"]["supervised"], results["torchtune"]["supervised"], 0)
    return {"chats": chats, "contenders": results}


def _chats(rows, count):
    for number, row in zip(range(count), itertools.cycle(rows)):
        turns = [("user", f"Problem {number}. {row['question']}"), ("assistant", row["answer"])]
        yield {"messages": [{"role": role, "content": content} for role, content in turns]}


if __name__ == "__main__":
    who, file = sys.argv[1:]
    tokenizer = hf_tokenizer(STUDENT, max_seq_len=2048)
    started = time.perf_counter()
    if who == "ours":
        dataset = auto_dataset(tokenizer, file, packed=True)
        packs, seconds = len(dataset), time.perf_counter() - started
        corpus = dataset.packs.corpus
        supervised, fill = corpus.counts.supervised_tokens, corpus.lengths.sum() / packs / 2048
    else:
        layout = {"conversation_column": "messages", "conversation_style": "openai"}
        dataset = chat_dataset(
            tokenizer, source="json", data_files=file, split="train", packed=True, **layout
        )
        packs, seconds = len(dataset), time.perf_counter() - started
        supervised = sum(int((pack["labels"] != -100).sum()) for pack in dataset.packs)
        # A chat ends one line break after its last label.
        fill = sum(int((pack["labels"] != -100).nonzero().max()) + 2 for pack in dataset.packs) / packs / 2048
    reply(seconds=seconds, supervised=supervised, fill=fill)
