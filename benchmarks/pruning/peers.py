"""Other ways to choose what to remove. Each takes a transformers model and returns it pruned to about that size."""

import functools
from unittest import mock

import optipfair
import torch
from optipfair.pruning import mlp_glu


def optipfair_width(model, width, documents):
    """Its ranking by weights and activations together. The activations are measured once for all sizes."""
    options = {"pruning_percentage": 100 * (1 - width / model.config.intermediate_size) + 1e-6}
    is_measured = bool(_activations)
    with mock.patch.object(mlp_glu, "get_activation_norms", _once(mlp_glu.get_activation_norms)):
        batches = _batches(documents[:1] if is_measured else documents)
        return optipfair.prune_model(model, dataloader=batches, show_progress=False, **options)


def optipfair_depth(model, width, documents):
    """Its least important layers, as many as hold the parameters that the narrower MLP would lose."""
    config = model.config
    removed = 3 * config.hidden_size * (config.intermediate_size - width) * config.num_hidden_layers
    count = round(removed / sum(p.numel() for p in model.model.layers[0].parameters()))
    if not _layer_scores:
        _layer_scores.update(
            optipfair.analyze_layer_importance(model, _batches(documents[::4]), show_progress=False)
        )
    layers = sorted(sorted(_layer_scores, key=_layer_scores.get)[:count])
    return optipfair.prune_model(model, pruning_type="DEPTH", layer_indices=layers, show_progress=False)


def by_weight_size(model, width, _documents):
    def sizes(mlp):
        return torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight.T], 1).norm(dim=1)

    return _narrowed(model, width, sizes)


def at_random(model, width, _documents):
    generator = torch.Generator().manual_seed(0)
    return _narrowed(model, width, lambda mlp: torch.rand(mlp.up_proj.out_features, generator=generator))


PEERS = {
    "optipfair, MLP": optipfair_width,
    "optipfair, layers": optipfair_depth,
    "weight size": by_weight_size,
    "random": at_random,
}
_activations, _layer_scores = {}, {}


def _once(measure):
    @functools.wraps(measure)
    def remembered():
        _activations.update(_activations or measure())
        return _activations

    return remembered


def _batches(documents):
    return [
        {"input_ids": tokens[None], "attention_mask": torch.ones_like(tokens)[None]} for tokens in documents
    ]


def _narrowed(model, width, score):
    for layer in model.model.layers:
        mlp = layer.mlp
        kept = score(mlp).topk(width).indices.sort().values
        for linear, dimension in ((mlp.gate_proj, 0), (mlp.up_proj, 0), (mlp.down_proj, 1)):
            linear.weight.data = linear.weight.data.index_select(dimension, kept)
    model.config.intermediate_size = width
    return model
