"""Tokens a second of our Generator, and of transformers' `generate` and `generate_batch`, at one batch size.

python -m benchmarks.generation GSM8K.jsonl

Decoding is greedy, so that all write the same answers. Each ends at its stop token or at --max-new-tokens.
With --rounds, the prompts are sorted by length and divided, and each part is timed apart, which gives an interval.
On a CPU the samplers run at once, each on one thread, so a change in the machine's load hits all alike.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.common import BASELINE, DEVICE, STUDENT, machine, wait
from benchmarks.recovery.intervals import paired_interval
from tt_ext.config.blocks import model_config
from tt_ext.config.loading import load_config
from tt_ext.generation.interface import Request, SamplingParams, complete_all
from tt_ext.generation.local import local_generator
from tt_ext.models.build import build_model
from tt_ext.models.interface import LoadOptions
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.world import World

DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
# On a CPU that is shared with other work, only a thread's own time can be compared.
clock = time.perf_counter if DEVICE.type == "cuda" else time.thread_time
_PAGE_SIZE = 256  # generate_batch's default


def tt_ext(settings, tokenizer):
    """A new LoRA student, as in an on-policy step. Merging its adapters is part of the time."""
    world = World(DEVICE)
    model = build_model(model_config(load_config(BASELINE, [f"student={settings.model}"])), DTYPE)
    model.load(LoadOptions(world))
    generator = local_generator(model, world, ExecutionMode(), settings.batch_size)
    params = SamplingParams(temperature=0, stop_ids={tokenizer.eos_token_id})

    def answer(prompts, max_new_tokens):
        requests = [Request(np.array(prompt), max_new_tokens) for prompt in prompts]
        return [completion.tokens for completion in complete_all(generator, requests, params)]

    return answer


def generate(settings, tokenizer, attention="sdpa", cache=None):
    model, stop = _load(settings, attn_implementation=attention), tokenizer.eos_token_id

    def answer(prompts, max_new_tokens):
        answers = {}
        # Sorted by length, so that it pads as little as it can.
        order = sorted(range(len(prompts)), key=lambda number: len(prompts[number]))
        for start in range(0, len(order), settings.batch_size):
            numbers = order[start : start + settings.batch_size]
            batch = tokenizer.pad({"input_ids": [prompts[n] for n in numbers]}, return_tensors="pt").to(
                DEVICE
            )
            output = model.generate(
                **batch, generation_config=_greedy(tokenizer, max_new_tokens, cache_implementation=cache)
            )
            for number, row in zip(numbers, output[:, batch["input_ids"].shape[1] :].tolist(), strict=True):
                answers[number] = row[: row.index(stop) + 1] if stop in row else row
        return [answers[number] for number in range(len(prompts))]

    return answer


def generate_batch(settings, tokenizer):
    model = _load(settings)

    def answer(prompts, max_new_tokens):
        pages = -(-(max(map(len, prompts)) + max_new_tokens) // _PAGE_SIZE)
        batching = transformers.ContinuousBatchingConfig(
            max_requests_per_batch=settings.batch_size,
            max_batch_tokens=settings.max_batch_tokens,
            num_blocks=2 * pages * settings.batch_size,  # twice what a full batch needs
        )
        results = model.generate_batch(prompts, _greedy(tokenizer, max_new_tokens), batching)
        by_prompt = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
        return [by_prompt[tuple(prompt)] for prompt in prompts]

    return answer


def _load(settings, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(settings.model, dtype=DTYPE, **options).to(
        DEVICE
    )


def _greedy(tokenizer, max_new_tokens, **options):
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    return transformers.GenerationConfig(do_sample=False, max_new_tokens=max_new_tokens, **ends, **options)


def _timed(prompts, max_new_tokens, answer):
    torch.set_num_threads(1)  # OpenMP's setting is for each thread.
    started = clock()
    answers = answer(prompts, max_new_tokens)
    wait()
    return answers, clock() - started


SAMPLERS = {sampler.__name__: sampler for sampler in (tt_ext, generate, generate_batch)} | {
    "generate_static": partial(generate, cache="static"),
    "generate_eager": partial(generate, attention="eager"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSONL with a `question` in each row, such as GSM8K")
    parser.add_argument("--model", default=STUDENT)
    parser.add_argument("--prompts", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--max-new-tokens", type=int, default=384)
    parser.add_argument("--max-batch-tokens", type=int, default=256, help="in one pass of generate_batch")
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    parser.add_argument("--rounds", type=int, default=1)
    settings = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model, padding_side="left")
    rows = map(json.loads, settings.data.read_text().splitlines()[: settings.prompts])
    chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    print(f"{len(prompts)} prompts of {np.mean([len(prompt) for prompt in prompts]):.0f} tokens on average.")
    print(machine())
    samplers = {name: SAMPLERS[name](settings, tokenizer) for name in settings.samplers}
    answers, speeds, seconds = ({name: [] for name in samplers} for _ in range(3))
    for answer in samplers.values():
        answer(prompts[:2], 2)  # warm-up
    by_length = np.argsort([len(prompt) for prompt in prompts], kind="stable")
    for number, part in enumerate(np.array_split(by_length, settings.rounds)):
        timed = partial(_timed, [prompts[n] for n in sorted(part)], settings.max_new_tokens)
        with ThreadPoolExecutor(1 if DEVICE.type == "cuda" else len(samplers)) as pool:
            results = list(pool.map(timed, samplers.values()))
        for name, (found, taken) in zip(samplers, results, strict=True):
            seconds[name].append(taken)
            speeds[name].append(sum(map(len, found)) / seconds[name][-1])
            answers[name] += found
            print(f"Round {number + 1}, {name}: {speeds[name][-1]:.1f} tokens/s", flush=True)
    first = settings.samplers[0]
    for name, found in answers.items():
        tokens, total = sum(map(len, found)), sum(seconds[name])
        same = sum(one == other for one, other in zip(found, answers[first], strict=True))
        stopped = sum(one[-1] == tokenizer.eos_token_id for one in found)
        print(
            f"{name}: {tokens / total:.1f} tokens/s ({tokens:,} in {total:.1f} s). {stopped} answers stop, "
            f"and {same} equal those of {first}."
        )
        if name != first and settings.rounds > 1:
            mean, low, high = np.exp(paired_interval(np.log([speeds[first]]), np.log([speeds[name]])))
            print(f"{first} is {mean:.2f} times as fast as {name} (95% interval: {low:.2f} to {high:.2f}).")


if __name__ == "__main__":
    main()
