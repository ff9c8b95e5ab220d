"""Does a run's final/ have the validation loss that the run reported? This uses transformers, and no code of tt_ext.

python benchmarks/validation_loss.py OUTPUT_DIR

It reads JSON or JSONL files of Alpaca rows, or of chats with one answer, for a run with one chat template and the
forward KL at temperature 1. It ends with status 1 unless the export keeps at least 95% of the reported gain.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_LEAST_SHARE = 0.95  # of the gain


def read_rows(file):
    text = Path(file).read_text(encoding="utf-8")
    if text.lstrip().startswith("["):
        return json.loads(text)
    return [json.loads(line) for line in text.split("\n") if line.strip()]


def encode(tokenizer, row, max_seq_len=None):
    """A chat's tokens as far as its end token, and the number of them that are its prompt."""
    messages = row.get("messages") or [
        {"role": "user", "content": "\n\n".join(filter(None, [row["instruction"], row.get("input")]))},
        {"role": "assistant", "content": row["output"]},
    ]
    if [message["role"] for message in messages].count("assistant") != 1:
        sys.exit("This script scores only chats with one answer.")
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, tokenize=False)
    answer = tokenizer.apply_chat_template(messages, tokenize=False).removeprefix(prompt).rstrip("\n")
    prompt_ids, answer_ids = tokenizer([prompt, answer], add_special_tokens=False)["input_ids"]
    return (prompt_ids + answer_ids)[:max_seq_len], len(prompt_ids)


def load(source, revision=None):
    """Each stored weight is exact in fp32, so this is the model as stored, with no noise from its activations."""
    return AutoModelForCausalLM.from_pretrained(source, revision=revision, dtype=torch.float32).to(DEVICE)


@torch.no_grad()
def log_probabilities(model, tokens, prompt_length):
    """For each token of the answer."""
    inputs = torch.tensor([tokens[:-1]], device=DEVICE)
    return model(inputs).logits[0, prompt_length - 1 :].float().log_softmax(-1)


def cross_entropy_sum(predicted, tokens):
    return F.nll_loss(
        predicted, torch.tensor(tokens[-len(predicted) :], device=DEVICE), reduction="sum"
    ).item()


def validation_chats(config, tokenizer):
    def read(file):
        chats = [encode(tokenizer, row, config["tokenizer"].get("max_seq_len")) for row in read_rows(file)]
        return [(tokens, prompt_length) for tokens, prompt_length in chats if len(tokens) > prompt_length]

    train = read(config["dataset"]["source"])
    if isinstance(config["val_data"], str):
        held_out = read(config["val_data"])
    else:
        shuffled = [train[number] for number in np.random.RandomState([0]).permutation(len(train))]
        count = max(1, round(len(train) * config["val_data"]))
        held_out, train = shuffled[:count], shuffled[count:]
    # A run does not score the rows that it also trained on, unless it has no others.
    trained = {tuple(tokens) for tokens, _ in train}
    return [chat for chat in held_out if tuple(chat[0]) not in trained] or held_out


def mean_losses(student, teacher, chats, kd_ratio):
    class_loss = kd_loss = 0.0
    for chat in chats:
        predicted = log_probabilities(student, *chat)
        class_loss += cross_entropy_sum(predicted, chat[0])
        if teacher is not None:
            wanted = log_probabilities(teacher, *chat)
            kd_loss += F.kl_div(predicted, wanted, reduction="sum", log_target=True).item()
    sums = {"val_class_loss": class_loss, "val_kd_loss": kd_loss}
    sums["val_loss"] = class_loss if teacher is None else (1 - kd_ratio) * class_loss + kd_ratio * kd_loss
    count = sum(len(tokens) - prompt_length for tokens, prompt_length in chats)
    return {name: total / count for name, total in sums.items()}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output_dir", type=Path)
    folder = parser.parse_args(arguments).output_dir
    record = json.loads((folder / "run.json").read_text(encoding="utf-8"))
    config, step = record["config"], record["exported_step"]
    reported = {line["step"]: line for line in read_rows(folder / "metrics.jsonl") if "val_loss" in line}
    if not {0, step} <= reported.keys():
        sys.exit(f"The run did not validate at both step 0 and step {step}. Set val_data.")
    chats = validation_chats(config, AutoTokenizer.from_pretrained(folder / "final"))
    if len(chats) != record["data"]["validation_documents"]:
        sys.exit(
            f"The run held out {record['data']['validation_documents']} chats, but this finds {len(chats)}."
        )

    block = config["teacher_model"]
    teacher = load(block["source"], block.get("revision")) if block["source"] else None
    found = mean_losses(load(folder / "final"), teacher, chats, config["kd_ratio"])
    stored = json.loads((folder / "final/config.json").read_text(encoding="utf-8"))
    print(f"final/ is step {step} in {stored.get('dtype') or stored['torch_dtype']}. On {len(chats)} chats:")
    print(f"{'':16}{'step 0':>10}{'reported':>10}{'final/':>10}")
    for name, value in found.items():
        print(f"{name:16}{reported[0][name]:10.5f}{reported[step][name]:10.5f}{value:10.5f}")
    start = reported[0]["val_loss"]
    if not reported[step]["val_loss"] < start:
        sys.exit("The run reported no gain, so there is none to keep.")
    share = (start - found["val_loss"]) / (start - reported[step]["val_loss"])
    print(f"The export keeps {share:.2%} of the reported gain.")
    if not share >= _LEAST_SHARE:
        sys.exit("The export is not the model that the run validated.")


if __name__ == "__main__":
    main()
