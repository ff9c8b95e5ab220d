"""The `model` component that carries its own weights."""

from typing import Literal

import torch
from torchtune.modules import TransformerDecoder
from torchtune.modules.peft import get_adapter_params, set_trainable_params

from tt_ext.errors import UserError
from tt_ext.models.quantize import Scheme, check_gpu, quantize_layers
from tt_ext.models.token_rows import TrainTokens
from tt_ext.models.torchtune.architecture import Architecture, read_architecture
from tt_ext.models.torchtune.builder import Lora, build_decoder
from tt_ext.models.torchtune.identity import pretrained_identity
from tt_ext.models.torchtune.loading import load_weights, match_checkpoint, place_buffers
from tt_ext.models.torchtune.stock_checks import check_loaded_state_dicts
from tt_ext.models.weights import HFWeights
from tt_ext.utils.device import gpu_info


def from_pretrained(
    source: str,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    lora_dropout: float = 0.0,
    lora_attn_modules: list[Literal["q_proj", "k_proj", "v_proj", "output_proj"]] | None = None,
    apply_lora_to_mlp: bool = True,
    apply_lora_to_output: bool = False,
    train_tokens: TrainTokens = "auto",
    revision: str | None = None,
) -> TransformerDecoder:
    """A Llama, Mistral, Qwen2, Qwen2.5 or Qwen3 checkpoint as torchtune modules, with its weights.

    It takes torch's default device and dtype. On the meta device it stays empty, for the recipe to shard
    and then load.

    Args:
        source: a folder or a hub id.
        lora_rank: None trains all weights.
        lora_alpha: twice the rank unless set.
        lora_dropout: on the adapters' inputs.
        lora_attn_modules: `q_proj`, `v_proj` and `output_proj` unless set.
        apply_lora_to_mlp: adapt the three MLP projections.
        apply_lora_to_output: adapt the head, which must not be tied.
        train_tokens: tokens or ids whose embedding and head rows `tt_ext/kd_distributed` trains beside LoRA.
            `auto` takes the special tokens in the data that the checkpoint never learned.
        revision: a branch, tag or commit of a hub model.
    """
    weights = HFWeights(source, revision)
    shape = read_architecture(weights.folder, source)
    lora = None
    if lora_rank is not None:
        attention = ["q_proj", "v_proj", "output_proj"] if lora_attn_modules is None else lora_attn_modules
        switches = {"mlp": apply_lora_to_mlp, "output": apply_lora_to_output}
        targets = frozenset([*attention, *(name for name, is_on in switches.items() if is_on)])
        lora = Lora(lora_rank, 2 * lora_rank if lora_alpha is None else lora_alpha, lora_dropout, targets)
        _check(lora, shape.tied)
    if lora is not None and isinstance(train_tokens, list) and torch.get_default_device().type != "meta":
        raise UserError(
            "Only `tune run tt_ext/kd_distributed` trains model.train_tokens. Use it, or set null."
        )
    decoder = build_pretrained(shape, weights, lora)
    decoder.train_tokens = None if lora is None else train_tokens  # Without LoRA, all rows are trained.
    return decoder


def frozen_from_pretrained(
    source: str, quantize: Scheme | None = None, revision: str | None = None
) -> TransformerDecoder:
    """As `tt_ext.models.from_pretrained`, but frozen and in eval mode.

    Args:
        source: a folder or a hub id.
        quantize: store the layers' weights as `nf4`, `int8` or `fp8`, a tensor at a time as they load.
        revision: a branch, tag or commit of a hub model.
    """
    weights = HFWeights(source, revision)
    decoder = build_pretrained(read_architecture(weights.folder, source), weights, quantize=quantize)
    return decoder.requires_grad_(False).eval()


def build_pretrained(
    shape: Architecture, weights: HFWeights, lora: Lora | None = None, quantize: Scheme | None = None
) -> TransformerDecoder:
    device = torch.get_default_device()
    with torch.device("meta"):
        decoder = build_decoder(shape, lora)
    if lora is not None:
        set_trainable_params(decoder, get_adapter_params(decoder))
    decoder.pretrained, decoder.quantize = weights, quantize
    decoder.identity = pretrained_identity(shape, lora)
    if device.type != "meta":
        match_checkpoint(decoder, weights)
        if quantize:
            check_gpu(quantize, gpu_info(device))
            quantize_layers(decoder, quantize)
        load_weights(decoder, weights, device, seed=torch.initial_seed() % 2**32)
        place_buffers(decoder, device)
    decoder.state_dict_check = check_loaded_state_dicts(decoder, weights)
    return decoder


def _check(lora: Lora, tied: bool) -> None:
    if lora.rank < 1:
        raise UserError(f"model.lora_rank is {lora.rank}. Make it at least 1, or null to train all weights.")
    if not lora.alpha > 0:
        raise UserError(f"model.lora_alpha is {lora.alpha}, but it must be above 0.")
    if not 0 <= lora.dropout < 1:
        raise UserError(f"model.lora_dropout is {lora.dropout}, but it must be from 0 to below 1.")
    if not lora.targets:
        raise UserError("LoRA has nothing to adapt. Set model.lora_attn_modules or model.apply_lora_to_mlp.")
    if tied and "output" in lora.targets:
        raise UserError("This model's head is tied to its embeddings. Set model.apply_lora_to_output=False.")
