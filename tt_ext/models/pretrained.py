"""The `model` and `teacher_model` components that load their own weights.

`tt_ext/kd_distributed` reads their arguments through `model_settings`, and chooses an implementation itself.
Called directly, as by a stock recipe, they return torchtune modules.
"""

from typing import Literal

import torch
from torchtune.modules import TransformerDecoder

from tt_ext.errors import UserError
from tt_ext.models.quantize import Scheme
from tt_ext.models.settings import student_settings, teacher_settings
from tt_ext.models.token_rows import TrainTokens
from tt_ext.models.torchtune.pretrained import build_pretrained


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
    quantize: Scheme | None = None,
    use_dora: bool = False,
    base_revision: str | None = None,
) -> TransformerDecoder:
    """A Llama, Mistral, Qwen2, Qwen2.5 or Qwen3 checkpoint as torchtune modules, with its weights.

    It takes torch's default device and dtype. On the meta device it stays empty, for the recipe to shard
    and then load. As a block of `tt_ext/kd_distributed`, it takes any transformers causal LM.

    Args:
        source: a folder or a hub id, of a model or of a PEFT adapter to go on training.
        lora_rank: None trains all weights.
        lora_alpha: twice the rank unless set.
        lora_dropout: on the adapters' inputs.
        lora_attn_modules: `q_proj`, `v_proj` and `output_proj` unless set.
        apply_lora_to_mlp: adapt the three MLP projections.
        apply_lora_to_output: adapt the head, which must not be tied.
        train_tokens: tokens or ids whose embedding and head rows `tt_ext/kd_distributed` trains beside LoRA.
            `auto` takes the special tokens in the data that the checkpoint never learned.
        revision: a branch, tag or commit of a hub model.
        quantize: QLoRA: store the layers' frozen weights as `nf4`, `int8` or `fp8`.
        use_dora: DoRA: also train the norm of each adapted output's weights.
        base_revision: if `source` is an adapter, a revision of its base model in place of the one that it names.
    """
    settings = student_settings(
        source,
        lora_rank=lora_rank,
        lora_alpha=lora_alpha,
        lora_dropout=lora_dropout,
        lora_attn_modules=lora_attn_modules,
        apply_lora_to_mlp=apply_lora_to_mlp,
        apply_lora_to_output=apply_lora_to_output,
        train_tokens=train_tokens,
        revision=revision,
        quantize=quantize,
        use_dora=use_dora,
        base_revision=base_revision,
    )
    if isinstance(settings.train_tokens, list) and torch.get_default_device().type != "meta":
        raise UserError(
            "Only `tune run tt_ext/kd_distributed` trains model.train_tokens. Use it, or set null."
        )
    return build_pretrained(settings)


def frozen_from_pretrained(
    source: str, quantize: Scheme | None = None, revision: str | None = None, base_revision: str | None = None
) -> TransformerDecoder:
    """As `tt_ext.models.from_pretrained`, but frozen and in eval mode.

    Args:
        source: a folder or a hub id, of a model or of a PEFT adapter.
        quantize: store the layers' weights as `nf4`, `int8` or `fp8`, a tensor at a time as they load.
        revision: a branch, tag or commit of a hub model.
        base_revision: if `source` is an adapter, a revision of its base model in place of the one that it names.
    """
    return build_pretrained(teacher_settings(source, quantize, revision, base_revision)).eval()
