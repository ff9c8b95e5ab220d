"""Makes and measures what is missing from RESULTS, and prints the table.

python -m benchmarks.qat DATA RESULTS [--peers NAME ...] [--add NAME=PATH ...]

DATA holds c4_demo.jsonl and alpaca_en_demo.json, from the data/ folder of hiyouga/LlamaFactory. The last 60 pages of
the first and the last 64 instructions of the second are measured, so never train or tune on them. The other rows
are written to RESULTS/train_pages.jsonl and RESULTS/train_chats.jsonl.

PATH is a GGUF file or a w4a16 folder. Each file is measured once. LLAMA_CPP names the prefix of llama.cpp's
programs, LLAMA_CPP_SOURCE the folder of its converter, and PEERS_PYTHON an interpreter that has the peers.
"""

import argparse
import math
import os
import resource
import tempfile
from pathlib import Path

import numpy as np
import transformers
from scipy import stats

from benchmarks.common import STUDENT, run, write_lines
from benchmarks.qat import measure, split
from tt_ext.runtime.console import table
from tt_ext.runtime.files import checksum, read_json, write_json
from tt_ext.runtime.hub import model_folder

PEERS = {
    "q4_0": "`llama-quantize`",
    "q4_0_imatrix": "`llama-quantize --imatrix`",
    "auto_round": "auto-round, `iters=0`",
    "auto_round_tuned": "auto-round, `iters=50`",
    "w4a16": "w4a16, rounded",
    "w4a16_gptq": "w4a16, llm-compressor's GPTQ",
}


class Benchmark:
    def __init__(self, data, folder):
        self.data, self.folder = data.resolve(), folder.resolve()
        self.source = model_folder(STUDENT, weights=True)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.source)
        self.original, self.logits = self.folder / "original.gguf", self.folder / "original.logits"
        self.prompts = [
            self.tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
            for chat in split.chats(data)[1]
        ]

    def prepare(self):
        if (result := self.folder / "original.json").exists():
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        (training, held_out), chats = split.pages(self.data), split.chats(self.data)[0]
        write_lines(self.folder / "train_pages.jsonl", [{"text": text} for text in training])
        write_lines(self.folder / "train_chats.jsonl", [{"messages": chat} for chat in chats])
        for name, texts in {"calibration.txt": training, "held_out.txt": held_out}.items():
            (self.folder / name).write_text(split.starts(texts, self.tokenizer), encoding="utf-8")
        measure.convert(self.source, self.original)
        perplexity = measure.store_logits(self.original, self.folder / "held_out.txt", self.logits)
        answers = measure.greedy_answers(self.original, self.prompts)
        write_json(result, {"perplexity": perplexity, "answers": answers})

    def add_peer(self, name):
        if not (made := self.folder / name / "made.json").exists():
            made.parent.mkdir(exist_ok=True)
            started = _children_seconds()
            if name.startswith("q4_0"):
                self._llama_quantize(made.parent, with_imatrix=name.endswith("imatrix"))
            else:
                arguments = [name, self.source, self.data, made.parent]
                run(
                    [os.environ["PEERS_PYTHON"], "-m", "benchmarks.qat.peers", *arguments],
                    OMP_NUM_THREADS="1",
                )
            write_json(made, {"cpu_seconds": _children_seconds() - started})
        self.add(name, next(made.parent.rglob("*.gguf"), made.parent))

    def _llama_quantize(self, folder, with_imatrix):
        # Without these, an importance matrix gives some layers a larger type.
        options = ["--pure", "--token-embedding-type", "q8_0"]
        if with_imatrix:
            matrix = self.folder / "imatrix.gguf"
            text = ["-f", self.folder / "calibration.txt", "--chunks", 64, "--no-ppl"]
            run(
                [measure.program("llama-imatrix"), "-m", self.original, *measure.CHUNKED, *text, "-o", matrix]
            )
            options += ["--imatrix", matrix]
        run([measure.program("llama-quantize"), *options, self.original, folder / "model.gguf", "Q4_0", 1])

    def add(self, name, path):
        files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
        result, digest = self.folder / f"{name}.json", checksum(*files)
        if result.exists() and read_json(result)["checksum"] == digest:
            return
        with tempfile.TemporaryDirectory() as scratch:
            file = measure.w4a16_as_gguf(path, self.source, Path(scratch)) if path.is_dir() else path
            values = measure.by_chunk(file, self.logits)
            values["answers"] = measure.greedy_answers(file, self.prompts)
        size = sum(each.stat().st_size for each in files)
        plain = "w4a16" if path.is_dir() else "q4_0"
        write_json(result, {"checksum": digest, "bytes": size, "plain": plain, **values})


def _children_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _interval(values):
    """The mean over chunks, and half of its 95% interval."""
    return np.mean(values), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def _ratio(values, others):
    """Of the means, with a 95% interval from resampling the same chunks of both."""
    draws = np.random.default_rng(0).integers(len(values), size=(10_000, len(values)))
    low, high = np.quantile(np.array(values)[draws].mean(1) / np.array(others)[draws].mean(1), [0.025, 0.975])
    return f"{np.mean(values) / np.mean(others):.2f} ({low:.2f} to {high:.2f})"


def summary(folder):
    results = {file.stem: read_json(file) for file in sorted(folder.glob("*.json"))}
    original = results.pop("original")
    rows = [("the original, in fp32", "", "0", "", f"{original['perplexity']:.1f}", "", "")]
    for name in sorted(results, key=lambda name: (results[name]["plain"], [*PEERS, name].index(name))):
        result, plain = results[name], results.get(results[name]["plain"])
        (kl, kl_error), (loss, loss_error) = _interval(result["kl"]), _interval(result["loss"])
        same = sum(a == b for a, b in zip(result["answers"], original["answers"], strict=True))
        share = stats.binomtest(same, len(result["answers"]))
        low, high = share.proportion_ci(method="wilson")
        rows.append(
            (
                PEERS.get(name, name),
                f"{result['bytes'] / 1e6:.1f}",
                f"{kl:.3f} ± {kl_error:.3f}",
                "" if plain in (None, result) else _ratio(result["kl"], plain["kl"]),
                f"{math.exp(loss):.1f} ({math.exp(loss - loss_error):.1f} to {math.exp(loss + loss_error):.1f})",
                "{:.1f}% ± {:.1f}".format(*_interval(result["same_top"])),
                f"{share.statistic:.0%} ({100 * low:.0f} to {100 * high:.0f})",
            )
        )
    return table(("", "MB", "KL", "of plain rounding's", "perplexity", "same top token", "same answer"), rows)


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.qat", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[x for x in PEERS if "tuned" not in x])
    parser.add_argument("--add", nargs="*", default=[], metavar="NAME=PATH")
    arguments = parser.parse_args()
    benchmark = Benchmark(arguments.data, arguments.results)
    benchmark.prepare()
    for name in arguments.peers:
        benchmark.add_peer(name)
    for name, _, path in (each.partition("=") for each in arguments.add):
        benchmark.add(name, Path(path).resolve(strict=True))
    print(summary(benchmark.folder))


if __name__ == "__main__":
    main()
