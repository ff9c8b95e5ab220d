"""Does a base student learn to stop? Distils into SmolLM2-135M with LoRA, then samples through transformers.

python -m benchmarks.stopping DATA [key=value ...]
"""

import argparse
import tempfile
from contextlib import nullcontext
from pathlib import Path

import peft
import torch
import transformers

from benchmarks.common import DEVICE, TUNE, run

BASE_STUDENT = "HuggingFaceTB/SmolLM2-135M"
_STEPS, _MAX_NEW_TOKENS = 40, 256
_PROMPTS = (
    "Hello!",
    "Good morning.",
    "Who are you?",
    "What is your name?",
    "Thank you for your help.",
    "What is the capital of France?",
    "What colour is the sky?",
    "Name a fruit.",
    "Name an animal that can fly.",
    "How many days are in a week?",
    "What is the opposite of hot?",
    "Say goodbye.",
    "Who wrote Hamlet?",
    "Is ice cold?",
    "Which planet do we live on?",
    "What is 2 + 3?",
    "What is half of 18?",
    "Tom has 4 apples and buys 3 more. How many does he have?",
    "A pen costs $2. How much do 6 pens cost?",
    "How many legs do two dogs have?",
)


def count_stops(model, folder):
    """Samples with transformers' defaults: temperature 1, top 50. The template and tokens are the export's."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    chats = [[{"role": "user", "content": prompt}] for prompt in _PROMPTS]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    ).to(DEVICE)
    # An adapter folder has no generation config, and PEFT would use the base model's.
    ends = {"eos_token_id": tokenizer.eos_token_id} if isinstance(model, peft.PeftModel) else {}
    torch.manual_seed(0)
    output = model.to(DEVICE).generate(**inputs, do_sample=True, max_new_tokens=_MAX_NEW_TOKENS, **ends)
    answers = output[:, inputs["input_ids"].shape[1] :]
    stopped = (answers == tokenizer.eos_token_id).any(1).tolist()
    for prompt, answer, has_stopped in zip(_PROMPTS, answers, stopped, strict=True):
        text = tokenizer.decode(answer[answer != tokenizer.pad_token_id])
        print(
            f"{'stops' if has_stopped else 'RUNS ON'}, {len(text):,} characters, {prompt!r}: {text[:120]!r}"
        )
    return sum(stopped)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a file or folder of chats, or of questions and answers")
    parser.add_argument("--adapter", action="store_true", help="also sample from adapter/")
    parser.add_argument("--output-dir", help="keeps the run there")
    parser.add_argument("overrides", nargs="*", help="such as model.train_tokens=null")
    arguments = parser.parse_intermixed_args()
    with (
        nullcontext(arguments.output_dir)
        if arguments.output_dir
        else tempfile.TemporaryDirectory() as scratch
    ):
        settings = [
            f"student={BASE_STUDENT}",
            f"data={arguments.data.resolve()}",
            f"output_dir={scratch}",
            f"max_steps={_STEPS}",
            f"device={DEVICE.type}",
            "val_data=null",
        ]
        said, _ = run(
            [*TUNE, "tt_ext/kd_distributed", "--config", "cpu_360M_to_135M", *settings, *arguments.overrides]
        )
        print(said, flush=True)
        loaders = {"final": transformers.AutoModelForCausalLM}
        loaders |= {"adapter": peft.AutoPeftModelForCausalLM} if arguments.adapter else {}
        for name, loader in loaders.items():
            folder = Path(scratch) / name
            stops = count_stops(loader.from_pretrained(folder, dtype=torch.float32), folder)
            print(f"{name}/: {stops} of {len(_PROMPTS)} answers end their turn by themselves.", flush=True)


if __name__ == "__main__":
    main()
