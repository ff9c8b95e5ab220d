"""The oracle for pruning: the original in float64, with the dropped parts' weights zeroed and its norms replaced."""

import json

import torch

from tt_ext.models.hf.architecture import auto_class

TOKENS = torch.arange(5, 45)[None]


def load(folder):
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    model, report = auto_class(model_type).from_pretrained(
        folder, dtype=torch.float64, output_loading_info=True, experts_implementation="eager"
    )
    assert not any(report.values()), report
    return model.eval().requires_grad_(False)


def logits(model, tokens=TOKENS):
    return model(input_ids=tokens, use_cache=False).logits[0]


def record(folder):
    return json.loads((folder / "pruning.json").read_text())


def masked(folder, kept):
    model = load(folder)
    config = model.config.get_text_config()
    lists = [m for m in model.get_decoder().modules() if isinstance(m, torch.nn.ModuleList)]
    layers = next(each for each in lists if len(each) == config.num_hidden_layers)
    for number, layer in enumerate(layers):
        if number not in kept["layers"]:
            layer.register_forward_hook(
                lambda _, args, out: args[0] if torch.is_tensor(out) else (args[0], *out[1:])
            )
        if heads := kept["attention_heads"].get(str(number)):
            by_head = layer.self_attn.o_proj.weight.unflatten(1, (config.num_attention_heads, -1))
            by_head[:, [head for head in range(config.num_attention_heads) if head not in heads]] = 0
        if channels := kept["mlp_channels"].get(str(number)):
            layer.mlp.down_proj.weight[:, sorted(set(range(config.intermediate_size)) - set(channels))] = 0
    if hidden := kept["hidden_channels"]:
        for name, norm in model.get_decoder().named_modules():
            if name == "norm" or name.endswith("layernorm"):
                gain = norm.weight + ("Gemma" in type(norm).__name__)
                norm.forward = lambda x, gain=gain: _norm_over(hidden, x, config.rms_norm_eps) * gain
    return model


def _norm_over(channels, x, eps):
    result, kept = torch.zeros_like(x), x[..., channels]
    result[..., channels] = kept / (kept.square().mean(-1, keepdim=True) + eps).sqrt()
    return result


def kl(teacher, student, documents):
    pairs = [[logits(model, tokens).log_softmax(-1) for model in (teacher, student)] for tokens in documents]
    return float(torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in pairs]).mean())
