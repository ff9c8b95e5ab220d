"""One training step of any transformers model, from its own eager forward pass on each chat alone."""

import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence

from support import oracle
from support.runs import chat

_QUESTION = "Please tell me, in a few plain words, the "
# They share a prefix, differ in length, and are longer than the tiny checkpoints' sliding windows.
ROWS = [
    chat(_QUESTION + "capital of France.", "It is Paris."),
    chat(
        _QUESTION + "sum of 2 and 3.", "The sum is 5, since two and three make five.", "And twice that?", "10"
    ),
    chat("Hi", "Hello there."),
]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def logits(model, folder, rows=ROWS):
    return oracle.supervised_logits(model, folder, rows)[0]


def router_loss(model, folder, rows):
    """As transformers' own trainer gets it: from one padded batch."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokens = [oracle.chatml(tokenizer, row)[0] for row in rows]
    mask = pad_sequence([torch.ones_like(ids) for ids in tokens], batch_first=True)
    return model(
        pad_sequence(tokens, batch_first=True), attention_mask=mask, output_router_logits=True
    ).aux_loss


def assert_took_step(output, student_folder, teacher_folder, microbatches=(ROWS,), tolerance=1e-4):
    """For one step of PLAIN_SGD on all weights. It reads the gradient from the export, through transformers."""
    student, rows = load(student_folder), [row for rows in microbatches for row in rows]
    ours, targets = oracle.supervised_logits(student, student_folder, rows)
    with torch.no_grad():
        theirs = logits(load(teacher_folder), student_folder, rows)
    expected = {
        "class_loss": F.cross_entropy(ours, targets),
        "kd_loss": oracle.divergence(ours, theirs).mean(),
    }
    expected["loss"] = (expected["class_loss"] + expected["kd_loss"]) / 2
    if coef := getattr(student.config, "router_aux_loss_coef", None):
        shares = [len(logits(student, student_folder, rows)) / len(targets) for rows in microbatches]
        each = [router_loss(student, student_folder, rows) for rows in microbatches]
        expected["router_loss"] = sum(share * loss for share, loss in zip(shares, each, strict=True))
        expected["loss"] = expected["loss"] + coef * expected["router_loss"]
    expected["loss"].backward()

    (line,) = output.steps
    assert ("router_loss" in line) == ("router_loss" in expected)
    for name, value in expected.items():
        assert abs(line[name] - value.item()) <= tolerance * value.item(), (name, line[name], value.item())
    trained = dict(load(output.folder / "final").named_parameters())
    largest = max(p.grad.abs().max().item() for p in student.parameters() if p.grad is not None)
    for name, before in student.named_parameters():
        gradient = torch.zeros_like(before) if before.grad is None else before.grad
        assert (before - trained[name] - gradient).abs().max() <= tolerance * largest, name
