"""The objective from its definition: transformers in float64, one chat at a time, on whole logits."""

import torch
import torch.nn.functional as F
import transformers

from support.runs import weights_in


def load(folder, dtype=torch.float64):
    # The SDPA path of older transformers leaves out Gemma 2's soft cap.
    is_capped = getattr(transformers.AutoConfig.from_pretrained(folder), "attn_logit_softcapping", None)
    attention = "eager" if is_capped else None
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation=attention
    )


def chatml(tokenizer, row):
    """The toys' template, written out: tokens, and which of them are supervised."""
    tokens, supervised = [], []
    for message in row["messages"]:
        pieces = [f"<|im_start|>{message['role']}\n", f"{message['content']}<|im_end|>", "\n"]
        for number, piece in enumerate(pieces):
            ids = tokenizer.encode(piece)
            tokens += ids
            supervised += [number == 1 and message["role"] == "assistant"] * len(ids)
    return torch.tensor(tokens), torch.tensor(supervised)


def divergence(student, teacher, name="forward_kl", temperature=1.0, beta=0.5):
    """By row."""
    s, t = ((logits.double() / temperature).softmax(-1) for logits in (student, teacher))

    def kl(p, q):
        is_there = p > 0
        return (p * (p.where(is_there, 1) / q.where(is_there, 1)).log()).sum(-1)

    m = beta * t + (1 - beta) * s
    values = {
        "forward_kl": lambda: kl(t, s),
        "reverse_kl": lambda: kl(s, t),
        "jsd": lambda: beta * kl(t, m) + (1 - beta) * kl(s, m),
        "tvd": lambda: (s - t).abs().sum(-1) / 2,
    }
    return temperature**2 * values[name]()


def supervised_logits(model, folder, rows):
    """Logits [n, vocabulary] and targets [n]. `folder` has the tokenizer."""
    # AutoTokenizer would give some model types their family's rules for splitting text, not the file's.
    tokenizer, logits, targets = transformers.PreTrainedTokenizerFast.from_pretrained(folder), [], []
    for tokens, supervised in (chatml(tokenizer, row) for row in rows):
        logits.append(model(tokens[None]).logits[0, :-1][supervised[1:]])
        targets.append(tokens[supervised])
    return torch.cat(logits), torch.cat(targets)


def step(student_folder, teacher_folder, rows, ratio=0.5, shared_vocab_size=None, **settings):
    """One step's figures, as metrics.jsonl names them, and its gradients."""
    student = load(student_folder)
    student_logits, targets = supervised_logits(student, student_folder, rows)
    teacher_logits, _ = supervised_logits(load(teacher_folder).requires_grad_(False), student_folder, rows)
    class_loss = F.cross_entropy(student_logits, targets)
    shared = slice(shared_vocab_size)
    kd_loss = divergence(student_logits[:, shared], teacher_logits[:, shared], **settings).mean()
    (loss := (1 - ratio) * class_loss + ratio * kd_loss).backward()
    gradients = {name: p.grad for name, p in student.named_parameters()}
    norm = torch.cat([g.flatten() for g in gradients.values()]).norm()
    figures = {"loss": loss, "class_loss": class_loss, "kd_loss": kd_loss, "grad_norm": norm}
    return {name: x.item() for name, x in figures.items()} | {"tokens": len(targets)}, gradients


def assert_took_step(output, student_folder, expected, tolerance=1e-5):
    """For one step of PLAIN_SGD on all weights."""
    figures, gradients = expected
    (line,) = output.steps
    torch.testing.assert_close({name: line[name] for name in figures}, figures, rtol=tolerance, atol=1e-7)
    before, after = weights_in(student_folder), output.weights
    taken = {name: before[name].double() - after[name].double() for name in before}
    scale = max(gradient.abs().max().item() for gradient in gradients.values())
    rounding = torch.finfo(next(iter(after.values())).dtype).eps  # of a stored weight near 1
    torch.testing.assert_close(taken, gradients, rtol=0, atol=tolerance * scale + rounding)


def routed_step(student_folder, teacher_folders, rows, **settings):
    """As `step`, with each row scored by the teacher that its `teacher_id` names. Every token counts the same."""
    by_name = {
        name: step(student_folder, folder, own, **settings)
        for name, folder in teacher_folders.items()
        if (own := [row for row in rows if row.get("teacher_id", "teacher") == name])
    }
    tokens = sum(figures["tokens"] for figures, _ in by_name.values())
    totals, gradients = {"tokens": tokens}, {}
    for name, (figures, own) in by_name.items():
        share = figures["tokens"] / tokens
        totals |= {
            key: totals.get(key, 0) + share * figures[key] for key in ("loss", "class_loss", "kd_loss")
        }
        totals |= {f"kd_loss/{name}": figures["kd_loss"], f"tokens/{name}": figures["tokens"]}
        gradients = {key: gradients.get(key, 0) + share * gradient for key, gradient in own.items()}
    return totals | {
        "grad_norm": torch.cat([g.flatten() for g in gradients.values()]).norm().item()
    }, gradients
