"""Builds torchtune modules from a Hugging Face checkpoint, with new adapters, a PEFT adapter, or neither."""

import dataclasses

import torch
from torchtune.modules import TransformerDecoder

from tt_ext.errors import UserError
from tt_ext.models.adapters import AttachedAdapter
from tt_ext.models.loading import Devices
from tt_ext.models.lora import add_lora
from tt_ext.models.quantize import check_gpu, quantize_blocks
from tt_ext.models.settings import ModelSettings
from tt_ext.models.torchtune.architecture import read_architecture
from tt_ext.models.torchtune.builder import build_decoder, lora_target_modules
from tt_ext.models.torchtune.identity import architecture_identity
from tt_ext.models.torchtune.loading import load_weights, match_checkpoint, place_buffers
from tt_ext.models.torchtune.names import hf_name
from tt_ext.models.torchtune.stock_checks import check_loaded_state_dicts
from tt_ext.runtime.device import gpu_info


def build_pretrained(settings: ModelSettings) -> TransformerDecoder:
    """On torch's default device. The decoder also carries what `TorchtuneCausalLM` needs to load it later."""
    weights, adapter, device = settings.weights, settings.adapter, torch.get_default_device()
    architecture = read_architecture(weights.folder, weights.label)
    if architecture.tie_word_embeddings and "output" in settings.lora_targets:
        raise UserError("This model's head is tied to its embeddings. Set model.apply_lora_to_output=False.")
    identity = architecture_identity(architecture) | settings.identity()
    is_untied = (
        architecture.tie_word_embeddings
        and adapter is not None
        and adapter.unties("model.embed_tokens", "lm_head")
    )
    if is_untied:
        settings = settings.with_untied_head()
        architecture = dataclasses.replace(architecture, tie_word_embeddings=False)
    with torch.device("meta"):
        decoder = build_decoder(architecture).requires_grad_(not settings.frozen)
    if settings.lora is not None:
        add_lora(decoder, dict.fromkeys(lora_target_modules(decoder, settings.lora_targets), settings.lora))
    decoder.attached_adapter = adapter and AttachedAdapter(
        adapter, decoder, hf_name, frozen=settings.frozen, dropout=settings.adapter_dropout
    )
    decoder.pretrained, decoder.identity, decoder.is_untied_by_adapter = weights, identity, is_untied
    decoder.quantize, decoder.train_tokens = settings.quantize, settings.train_tokens
    if device.type != "meta":
        match_checkpoint(decoder, weights)
        if settings.quantize:
            check_gpu(settings.quantize, gpu_info(device), "teacher_model" if settings.frozen else "model")
            quantize_blocks(decoder.layers, settings.quantize)
        load_weights(decoder, weights, Devices(device, device), seed=torch.initial_seed() % 2**32)
        place_buffers(decoder, device)
    decoder.state_dict_check = check_loaded_state_dicts(decoder, weights)
    return decoder
