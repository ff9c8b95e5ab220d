"""Prunes SmolLM2-360M-Instruct by each method, and measures it before and after the same recovery.

python -m benchmarks.pruning DATA RESULTS

DATA holds c4_demo.jsonl. Calibration, recovery and measuring each have pages of their own, of which the first
`CONTEXT` tokens are read. Measuring uses transformers alone. After a kill, the same command goes on.
"""

import argparse
import json
import shutil
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.common import TEACHER, machine, write_lines
from benchmarks.pruning.peers import PEERS
from benchmarks.qat import split
from tt_ext import api
from tt_ext.runtime.console import table

CONTEXT = 128
SIZES = {1536: "268M", 1792: "292M"}  # by the width that a peer gives the MLP
SEARCH = "tt_ext, search"
# At each size, tt_ext also gets the shape with which optipfair does best.
EXACT = {
    1536: ("tt_ext, MLP", {"intermediate_size": 1536}),
    1792: ("tt_ext, layers", {"num_hidden_layers": 25}),
}


def load(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()


class Benchmark:
    def __init__(self, arguments):
        self.arguments, self.folder = arguments, arguments.results
        self.folder.mkdir(parents=True, exist_ok=True)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(TEACHER)
        training, held_out = (
            [
                torch.tensor(ids)
                for text in texts
                if len(ids := self.tokenizer.encode(text[:2000])[:CONTEXT]) == CONTEXT
            ]
            for texts in split.pages(arguments.data)
        )
        self.calibration, self.measured = training[: arguments.samples], held_out[: arguments.pages]
        self.recovery = training[arguments.samples :][: 2 * arguments.steps]
        self.file = self.folder / "results.json"
        self.results = json.loads(self.file.read_text()) if self.file.exists() else {}
        self._teachers = None

    def as_data(self, name, documents):
        """Each loses its last token, which leaves room for the end token."""
        rows = [{"text": self.tokenizer.decode(tokens[:-1])} for tokens in documents]
        return str(write_lines(self.folder / f"{name}.jsonl", rows))

    def once(self, name, build):
        """`build` returns a model, which is measured unless it has been."""
        if name not in self.results:
            started = time.process_time()
            model = build()
            seconds = time.process_time() - started
            self.results[name] = {"params": model.num_parameters(), "seconds": seconds, **self.measure(model)}
            self.file.write_text(json.dumps(self.results))
            print(f"{name}: KL {np.mean(self.results[name]['kl']):.3f}, in {seconds:.0f} s", flush=True)

    @torch.no_grad()
    def measure(self, model):
        """For each page, the mean KL from the teacher and the mean negative log-likelihood."""
        tokens = torch.stack(self.measured)
        if self._teachers is None:
            teacher = load(TEACHER)
            self._teachers = teacher.lm_head, teacher.model(tokens).last_hidden_state[:, :-1]
        (head, states), kl, nll = self._teachers, [], []
        own = states if model.name_or_path == TEACHER else model.model(tokens).last_hidden_state[:, :-1]
        for page, wanted, found in zip(tokens, states, own, strict=True):
            p, q = head(wanted).log_softmax(-1), model.lm_head(found).log_softmax(-1)
            kl.append(float((p.exp() * (p - q)).sum(-1).mean()))
            nll.append(float(torch.nn.functional.nll_loss(q, page[1:])))
        return {"kl": kl, "nll": nll}

    def place(self, method, width):
        return self.folder / f"{method.replace(', ', '_').replace(' ', '_')}_{width}"

    def prune(self, method, width):
        folder = self.place(method, width)
        if method not in PEERS:
            search = {"params": SIZES[width], "candidates": self.arguments.candidates}
            settings = search if method == SEARCH else dict(EXACT[width][1])
            settings |= {"samples": len(self.calibration), "output": str(folder)}
            api.prune(
                {"teacher": TEACHER, "data": self.as_data("calibration", self.calibration), "prune": settings}
            )
        else:
            with torch.no_grad():
                PEERS[method](load(TEACHER), width, self.calibration).bfloat16().save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)
        return load(folder)

    def recover(self, method, width):
        """The defaults of tt_ext/kd_distributed for all weights, from a cached teacher, on two pages a step."""
        run = self.folder / "run"
        shutil.rmtree(run, ignore_errors=True)
        config = {
            "student": str(self.place(method, width)),
            "teacher": TEACHER,
            "data": self.as_data("recovery", self.recovery),
            "output_dir": str(run),
            "teacher_cache": str(self.folder / "cache"),
            "tokenizer": {"max_seq_len": 2 * CONTEXT + 8},
            "optimizer": {"lr": self.arguments.lr, "fused": True},
            "seed": 0,
        }
        api.cache_teacher(config)
        model = load(api.distill(config).model_dir)
        shutil.rmtree(run)
        return model

    def printed_kl(self, method, width):
        return json.loads((self.place(method, width) / "pruning.json").read_text())["kl"]

    def run(self):
        """Of each tool's two results, the better one is recovered. tt_ext's is chosen by its own held-out KL."""
        self.once("teacher", lambda: load(TEACHER))
        for width in SIZES:
            ours = SEARCH, EXACT[width][0]
            for method in (*PEERS, *ours):
                self.once(f"{method}|{width}|before", partial(self.prune, method, width))
            kls = {x: np.mean(self.results[f"{x}|{width}|before"]["kl"]) for x in PEERS if "optipfair" in x}
            best = min(ours, key=partial(self.printed_kl, width=width)), min(kls, key=kls.get)
            for method in (*best, *(x for x in PEERS if x not in kls)):
                self.once(f"{method}|{width}|after", partial(self.recover, method, width))


def summary(results):
    """The interval is a bootstrap over pages, paired with the best peer."""
    rows = [
        ["the original", f"{results['teacher']['params'] / 1e6:.0f}M", *cells(results["teacher"]), "", ""]
    ]
    notes = []
    for width in reversed(SIZES):
        for method in (SEARCH, EXACT[width][0], *PEERS):
            before, after = (results.get(f"{method}|{width}|{when}") for when in ("before", "after"))
            rows.append([method, f"{before['params'] / 1e6:.0f}M", *cells(before), *cells(after)])
        chosen = SEARCH if f"{SEARCH}|{width}|after" in results else EXACT[width][0]
        for when in ("before", "after"):
            kls = {
                x: np.array(results[key]["kl"]) for x in PEERS if (key := f"{x}|{width}|{when}") in results
            }
            best, ours = (
                min(kls, key=lambda x: kls[x].mean()),
                np.array(results[f"{chosen}|{width}|{when}"]["kl"]),
            )
            pages = np.random.default_rng(0).integers(len(ours), size=(10_000, len(ours)))
            low, high = np.quantile(1 - ours[pages].mean(1) / kls[best][pages].mean(1), [0.025, 0.975])
            gain = 1 - ours.mean() / kls[best].mean()
            notes.append(f"{SIZES[width]}, {when}: {gain:.0%} less KL than {best} ({low:.0%} to {high:.0%})")
    columns = ["", "size", "KL", "perplexity", "KL after recovery", "perplexity after"]
    return "\n".join([table(columns, rows), "", *notes, f"Measured on {machine()}."])


def cells(result):
    return (
        ["", ""]
        if result is None
        else [f"{np.mean(result['kl']):.3f}", f"{np.exp(np.mean(result['nll'])):.1f}"]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--samples", type=int, default=64, help="pages to calibrate on")
    parser.add_argument("--candidates", type=int, default=2, help="shapes that tt_ext tries")
    parser.add_argument("--steps", type=int, default=10, help="of recovery")
    parser.add_argument("--pages", type=int, default=16, help="to measure on")
    parser.add_argument("--lr", type=float, default=5e-5)
    benchmark = Benchmark(parser.parse_args())
    benchmark.run()
    print(summary(benchmark.results))
