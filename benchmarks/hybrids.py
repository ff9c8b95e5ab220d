"""A training step of recurrent hybrids, packed against unpacked, on chats of mixed lengths.

python -m benchmarks.hybrids DATA

Both sides are one run, with the same weights and packs, and take turns. The unpacked side is the path of any model
that cannot pack: documents of similar length are the padded rows of one pass through the whole model.
"""

import argparse
import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.common import BASELINE, DEVICE, STUDENT, agree, machine, wait, write_lines
from tools.tiny_checkpoints import write_tiny
from tt_ext.config.loading import load_config
from tt_ext.guard.toys import TOKENS
from tt_ext.models.hf.passes import group_by_length
from tt_ext.runtime.world import World
from tt_ext.training.setup import build_run
from tt_ext.training.step import TrainingStep, count_tokens

_PACK, _CHATS, _RESAMPLES = 2048, 300, 10_000
_SIZES = {"hidden_size": 384, "intermediate_size": 1152, "num_attention_heads": 6, "num_key_value_heads": 2}
# Four layers each, of which one is attention.
_FAMILIES = {
    "qwen3_5_text": {
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "head_dim": 64,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "linear_num_key_heads": 6,
        "linear_num_value_heads": 6,
    },
    "lfm2": {"layer_types": ["conv"] * 3 + ["full_attention"], "block_auto_adjust_ff_dim": False},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"],
        "head_dim": 64,
        "mamba_num_heads": 12,
        "mamba_head_dim": 64,
        "ssm_state_size": 32,
        "chunk_size": 64,
    },
    # A small state, since the backward pass of transformers' own scan is quadratic in the length.
    "jamba": {"attn_layer_period": 4, "attn_layer_offset": 3, "num_experts": 1, "mamba_d_state": 1},
}
# CPU time does not count the time that other processes take.
_clock = time.process_time if DEVICE.type == "cpu" else time.perf_counter


def write_chats(data, file):
    """With the lengths that a real tokenizer gives them, and ids within the random models' vocabulary."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(STUDENT)
    texts = (
        f"<|im_start|>user\n{row['instruction']}\n{row['input']}<|im_end|>\n"
        f"<|im_start|>assistant\n{row['output']}<|im_end|>\n"
        for row in json.loads(data.read_text(encoding="utf-8"))[:_CHATS]
    )
    return write_lines(
        file, ({"input_ids": [3 + n % (TOKENS - 3) for n in tokenizer.encode(x)]} for x in texts)
    )


def measure(family, chats, folder, count):
    fields = _SIZES | _FAMILIES[family] | {"max_position_embeddings": _PACK}
    student, teacher = (write_tiny(folder / str(seed), family, seed, **fields) for seed in (0, 1))
    settings = [
        f"student={student}",
        f"teacher={teacher}",
        f"data={chats}",
        f"output_dir={folder / 'unused'}",
    ]
    settings += ["val_data=null", f"tokenizer.max_seq_len={_PACK}", f"device={DEVICE.type}"]
    run = build_run(load_config(BASELINE, settings), World(DEVICE))
    assert run.packed == {"student": True, "teacher": True}
    packs = [run.data.train[number] for number in range(count + 1)]  # The first warms up.
    seconds = np.zeros((len(packs), 2))
    for number, pack in enumerate(packs):
        losses = {}
        for can_pack in sorted((False, True), reverse=number % 2 == 1):  # Neither always goes first.
            for model in run.models.values():
                model.root.spec = replace(model.root.spec, can_pack=can_pack)
            step, started = TrainingStep(run, 1, {0: [pack]}, count_tokens([pack]), has_labels=True), _clock()
            losses[can_pack] = step.forward_backward(run.mode).loss
            wait()
            seconds[number, int(can_pack)] = _clock() - started
        agree("The packed loss", losses[True], losses[False])
    seconds, lengths = seconds[1:], [[len(doc.tokens) for doc in pack] for pack in packs[1:]]
    drawn = seconds[np.random.RandomState(0).randint(len(seconds), size=(_RESAMPLES, len(seconds)))].sum(1)
    low, high = np.quantile(drawn[:, 0] / drawn[:, 1], [0.025, 0.975])
    unpacked, packed = seconds.mean(0)
    return (
        f"{family}, {run.student.spec.num_params / 1e6:.1f}M parameters: {unpacked:.2f} s unpacked, {packed:.2f} s "
        f"packed, {unpacked / packed:.2f} times as fast ({low:.2f} to {high:.2f}). A pack has "
        f"{np.mean([len(x) for x in lengths]):.1f} chats of {min(map(min, lengths))} to {max(map(max, lengths))} "
        f"tokens, in {np.mean([len(group_by_length(x, None)) for x in lengths]):.1f} unpacked passes."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="a JSON list of rows with `instruction`, `input` and `output`"
    )
    parser.add_argument("--families", nargs="+", choices=_FAMILIES, default=list(_FAMILIES))
    parser.add_argument("--packs", type=int, default=10)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        chats = write_chats(arguments.data, Path(name) / "chats.jsonl")
        results = [
            measure(family, chats, Path(name) / family, arguments.packs) for family in arguments.families
        ]
    print(machine(), *results, sep="\n")


if __name__ == "__main__":
    main()
