"""The two tasks. Each makes a teacher and a damaged copy of it, gives rows to train on, and scores a student."""

import itertools
import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

from benchmarks.common import read_lines
from benchmarks.recovery import chain_sum
from benchmarks.recovery.clock import Stopwatch
from tt_ext import api
from tt_ext.runtime.hub import model_folder

_SCORED_AT_ONCE, _ANSWERED_AT_ONCE = 16, 80


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def score_continuations(model, pairs):
    """For each prompt and continuation, as tokens: the mean loss, and whether greedy decoding writes exactly that.

    It does if each token is the likeliest after those before it, so one forward pass tells.
    """
    losses, exact = [0.0] * len(pairs), [0] * len(pairs)
    by_length = sorted(range(len(pairs)), key=lambda index: sum(map(len, pairs[index])))
    for start in range(0, len(pairs), _SCORED_AT_ONCE):
        indices = by_length[start : start + _SCORED_AT_ONCE]
        inputs = [torch.tensor([*pairs[index][0], *pairs[index][1][:-1]]) for index in indices]
        # Attention is causal, so padding on the right needs no mask.
        padded = torch.nn.utils.rnn.pad_sequence(inputs, batch_first=True)
        hidden = model.eval().model(padded, use_cache=False).last_hidden_state
        lengths = [len(pairs[index][1]) for index in indices]
        states = [row[len(x) - n : len(x)] for row, x, n in zip(hidden, inputs, lengths, strict=True)]
        for index, logits in zip(indices, model.lm_head(torch.cat(states)).split(lengths), strict=True):
            targets = torch.tensor(pairs[index][1])
            losses[index] = round(F.cross_entropy(logits, targets).item(), 4)
            exact[index] = int(torch.equal(logits.argmax(-1), targets))
    return losses, exact


@dataclass(frozen=True)
class Reasoning:
    """A teacher that is fine-tuned on chain sums loses a quarter of its layers, and is recovered from prompts alone."""

    folder: Path
    model: str
    teacher_steps: int = 150
    prompts: int = 240
    select: int = 128
    report: int = 200

    name, metric, max_new_tokens = "reasoning", "exact", chain_sum.MAX_NEW_TOKENS
    supervised_tokens = 18  # in a row, on average

    @property
    def teacher(self):
        return self.folder / "fine_tune/final"

    @property
    def student(self):
        return self.folder / "damaged"

    def prepare(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self.teacher.exists():
            self._fine_tune()
        if not self.student.exists():
            self._drop_layers()
        if not (self.folder / "answers.json").exists():
            (self.folder / "answers.json").write_text(json.dumps(self._answer()))

    def rows(self, count, seed):
        """Chats with the teacher's greedy answers, and the seconds that it takes to write so many."""
        stored = json.loads((self.folder / "answers.json").read_text())
        chosen = random.Random(seed).sample(stored["answers"], len(stored["answers"]))[:count]
        rows = [chain_sum.chat(question, answer) for question, answer in chosen if answer is not None]
        return rows, stored["seconds"] * len(chosen) / len(stored["answers"])

    def trl_rows(self, rows):
        return [{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in rows]

    def trl_prompts(self, rows):
        return [{"prompt": row["messages"][:1]} for row in rows]

    def score(self, model, split):
        loss, exact = self._score(model, chain_sum.problems(split, getattr(self, split)))
        if split == "select":
            return {"exact": exact, "loss": loss}
        _, longer = self._score(model, chain_sum.problems(split, self.report // 3, chain_sum.LONGER))
        return {"exact": exact, "longer": longer}

    def _score(self, model, problems):
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.teacher)
        pairs = [(f"{question}:", answer + tokenizer.eos_token) for question, answer in problems]
        return score_continuations(model, [tokenizer(list(pair))["input_ids"] for pair in pairs])

    def _fine_tune(self):
        (template := self.folder / "template.jinja").write_text(chain_sum.TEMPLATE)
        problems = chain_sum.problems("teacher", 5 * self.teacher_steps, chain_sum.TERMS + chain_sum.LONGER)
        settings = {
            "kd_ratio": 0,
            "model.lora_rank": None,
            "tokenizer.chat_template": str(template),
            "tokenizer.max_seq_len": 128,
            "dataset.packed": False,
            "batch_size": 5,
            "optimizer": {"_component_": "torch.optim.AdamW", "lr": 3e-4, "fused": True},
            "lr_scheduler": {
                "_component_": "torchtune.training.get_cosine_schedule_with_warmup",
                "num_warmup_steps": 8,
            },
            "clip_grad_norm": 1.0,
            "seed": 0,
            "device": "cpu",
            "export_dtype": "fp32",
            "save_every_n_steps": None,
            "resume_from_checkpoint": True,
        }
        rows = list(itertools.starmap(chain_sum.chat, problems))
        run = {"student": self.model, "teacher": None, "data": rows, "output_dir": str(self.teacher.parent)}
        api.distill(run, settings)

    def _drop_layers(self):
        """Those whose output is most like their input."""
        model, unfinished, likeness = load(self.teacher), self.folder / "damaged.partial", {}

        def compare(layer, inputs, output):
            likeness[layer] = F.cosine_similarity(inputs[0], output, dim=-1).mean().item()

        layers = list(model.model.layers)
        for layer in layers:
            layer.register_forward_hook(compare)
        self._score(model, chain_sum.problems("teacher", _SCORED_AT_ONCE, seed=1))
        dropped = sorted(layers, key=likeness.get, reverse=True)[: len(layers) // 4]
        kept = [layer for layer in layers if layer not in dropped]
        model.model.layers, model.config.num_hidden_layers = torch.nn.ModuleList(kept), len(kept)
        model.save_pretrained(unfinished)
        transformers.AutoTokenizer.from_pretrained(self.teacher).save_pretrained(unfinished)
        unfinished.rename(self.student)

    def _answer(self):
        """Once for all methods, by transformers, in large batches of like length. An answer that never ends is None."""
        model = load(self.teacher)
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.teacher, padding_side="left")
        questions = sorted((question for question, _ in chain_sum.problems("train", self.prompts)), key=len)
        answers, stopwatch = [], Stopwatch()

        def read_stopwatch(*_):
            stopwatch.read()

        model.register_forward_pre_hook(read_stopwatch)
        for start in range(0, len(questions), _ANSWERED_AT_ONCE):
            prompts = [f"{question}:" for question in questions[start : start + _ANSWERED_AT_ONCE]]
            inputs = tokenizer(prompts, padding=True, return_tensors="pt")
            output = model.generate(**inputs, do_sample=False, max_new_tokens=self.max_new_tokens)
            for tokens in output[:, inputs["input_ids"].shape[1] :].tolist():
                has_ended = tokenizer.eos_token_id in tokens
                answers.append(tokenizer.decode(tokens, skip_special_tokens=True) if has_ended else None)
        return {"seconds": stopwatch.read(), "answers": list(zip(questions, answers, strict=True))}


@dataclass(frozen=True)
class Text:
    """A model is pruned, and is recovered on passages of web pages."""

    folder: Path
    model: str
    pages: Path  # a JSONL file with a `text` column
    length: int = 48  # of a passage, in tokens
    select: int = 40
    report: int = 80

    name, metric = "text", "loss"

    @property
    def max_new_tokens(self):
        return self.length // 2

    @property
    def supervised_tokens(self):
        return self.length - 1

    @property
    def teacher(self):
        return model_folder(self.model, weights=True)

    @property
    def student(self):
        return self.folder / "damaged"

    def prepare(self):
        if self.student.exists():
            return
        config = transformers.AutoConfig.from_pretrained(self.teacher)
        shutil.rmtree(run := self.folder / "prune", ignore_errors=True)
        texts = [{"text": text} for text, _ in self._pages("train")]
        settings = {"output": str(self.student), "samples": 40, "max_length": 128, "refit": False}
        settings["intermediate_size"] = config.intermediate_size * 2 // 3
        settings["num_hidden_layers"] = round(config.num_hidden_layers * 0.8)
        api.prune(
            {"teacher": str(self.teacher), "data": texts, "output_dir": str(run), "prune": settings},
            {"seed": 0, "device": "cpu", "export_dtype": "fp32"},
        )

    def rows(self, count, seed):
        """Passages as tokens, so that no trainer adds an end token in the middle of a page. They cost no time."""
        passages = [passage for _, tokens in self._pages("train") for passage in self._passages(tokens)[:8]]
        chosen = random.Random(seed).sample(passages, len(passages))[:count]
        return [{"input_ids": passage} for passage in chosen], 0.0

    def trl_rows(self, rows):
        return rows

    def trl_prompts(self, rows):
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.teacher)
        return [{"prompt": tokenizer.decode(row["input_ids"][: -self.max_new_tokens])} for row in rows]

    def score(self, model, split):
        """One passage of each page, so that the scores are independent."""
        rng = random.Random(0)
        passages = [rng.choice(self._passages(tokens)[:8]) for _, tokens in self._pages(split)]
        return {"loss": score_continuations(model, [(x[:1], x[1:]) for x in passages])[0]}

    def _passages(self, tokens):
        return [tokens[end - self.length : end] for end in range(self.length, len(tokens) + 1, self.length)]

    def _pages(self, split):
        """Each page's text and tokens."""
        texts = [row["text"] for row in read_lines(self.pages)]
        tokens = transformers.AutoTokenizer.from_pretrained(self.teacher)(texts, verbose=False)["input_ids"]
        pages = [page for page in zip(texts, tokens, strict=True) if len(page[1]) >= self.length]
        held_out = self.select + self.report
        if len(pages) <= held_out:
            raise ValueError(
                f"{self.pages} has {len(pages)} pages that are long enough, and {held_out} are held out."
            )
        return {
            "select": pages[: self.select],
            "report": pages[self.select : held_out],
            "train": pages[held_out:],
        }[split]
