"""How far is a divergence from a top-k teacher from the true one? On a student's own samples.

python -m benchmarks.top_k ALPACA.json

For each student and k: the share of the true value that is left, and the error of the gradient at the student's logits.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers

from benchmarks.common import STUDENT, TEACHER
from tt_ext.losses.objective import TopK
from tt_ext.losses.reference import Divergence, divergence_by_token
from tt_ext.runtime.console import table

_PROMPTS, _MAX_NEW_TOKENS, _KS, _RESAMPLES = 16, 48, (20, 64), 1000
_NAMES = ("forward_kl", "jsd", "tvd", "reverse_kl")


def load(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(
        False
    )


def logits_on_samples(student, teacher, tokenizer, prompts):
    """For each sample, both models' logits at its tokens."""
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    torch.manual_seed(0)
    end, start = tokenizer.eos_token_id, inputs["input_ids"].shape[1]
    output = student.generate(
        **inputs, do_sample=True, top_k=0, max_new_tokens=_MAX_NEW_TOKENS, eos_token_id=end
    )
    for row, mask in zip(output, inputs["attention_mask"], strict=True):
        count = [*row[start:].tolist(), end].index(end) + 1
        answer = row[start : start + count]
        tokens = torch.cat([row[:start][mask.bool()], answer])[None, :-1]
        yield [model(tokens, logits_to_keep=len(answer)).logits[0] for model in (student, teacher)]


def value_and_gradient(student, teacher, name):
    student = student.clone().requires_grad_()
    value = divergence_by_token(student, teacher, Divergence(name)).sum()
    return value.detach(), torch.autograd.grad(value, student)[0]


def sums(student, teacher, name):
    """For each k: the value and the true one, and the squared norms of the gradient's error and the true gradient."""
    value, gradient = value_and_gradient(student, teacher, name)
    approximate = (
        value_and_gradient(student, TopK.of(teacher, k, 1.0).full_logits(student, slice(None)), name)
        for k in _KS
    )
    return torch.tensor(
        [[x, value, (g - gradient).square().sum(), gradient.square().sum()] for x, g in approximate]
    )


def with_interval(by_sample, power):
    """A ratio of sums, with a 95% interval from resampling the samples."""
    drawn = by_sample[torch.randint(len(by_sample), (_RESAMPLES, len(by_sample)))].sum(1)
    low, high = ((drawn[:, 0] / drawn[:, 1]) ** power).quantile(torch.tensor([0.025, 0.975]))
    return f"{(by_sample[:, 0].sum() / by_sample[:, 1].sum()) ** power:.0%} ({low:.0%} to {high:.0%})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a JSON list of rows with an `instruction` and an `input`")
    rows = json.loads(parser.parse_args().data.read_text(encoding="utf-8"))
    prompts = [row["instruction"] for row in rows if not row["input"]][:_PROMPTS]
    tokenizer, teacher = (
        transformers.AutoTokenizer.from_pretrained(TEACHER, padding_side="left"),
        load(TEACHER),
    )
    results = []
    for source in (STUDENT, STUDENT.removesuffix("-Instruct")):
        samples = list(logits_on_samples(load(source), teacher, tokenizer, prompts))
        for name in _NAMES:
            found = torch.stack([sums(*logits, name) for logits in samples])
            for k, own in zip(_KS, found.unbind(1), strict=True):
                results.append(
                    (source, name, str(k), with_interval(own[:, :2], 1), with_interval(own[:, 2:], 0.5))
                )
    print(table(("student", "divergence", "k", "share of the value", "error of the gradient"), results))


if __name__ == "__main__":
    main()
