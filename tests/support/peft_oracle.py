"""Adapters that PEFT itself writes, and the loss and gradient that PEFT gives them in float64."""

import peft
import torch
import torch.nn.functional as F

from support import oracle


def write_adapter(folder, base, **settings):
    """Every trained tensor is moved from its initial value, as after training."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(oracle.load(str(base), torch.float32), config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return folder


def load(base, adapter):
    return peft.PeftModel.from_pretrained(oracle.load(base), adapter, is_trainable=True).double().eval()


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def assert_same_logits(model, expected, tokenizer_folder, rows):
    with torch.no_grad():
        found, wanted = (oracle.supervised_logits(m, tokenizer_folder, rows)[0] for m in (model, expected))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def assert_took_step(output, base, start, tokenizer_folder, rows):
    """The run's last step was PLAIN_SGD on the class loss of `rows`, from the adapter `start` on `base`."""
    before, after = load(base, start), load(base, output.folder / "adapter")
    loss = F.cross_entropy(*oracle.supervised_logits(before, tokenizer_folder, rows))
    loss.backward()
    torch.testing.assert_close(output.steps[-1]["loss"], loss.item(), rtol=1e-5, atol=0)
    expected = {name: p if p.grad is None else p - p.grad for name, p in trainable(before).items()}
    torch.testing.assert_close(trainable(after), expected, atol=2e-5, rtol=0)
    assert_same_logits(oracle.load(output.folder / "final"), after, tokenizer_folder, rows)
