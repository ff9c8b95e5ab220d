"""A model's config.json and tensors, in the keys, names and row order that llama.cpp reads."""

from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tt_ext.errors import UserError

FAMILIES = "Llama, Mistral, Qwen2, Qwen3 and Gemma 3"
ARCHITECTURES = {  # by model_type
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "gemma3": gguf.MODEL_ARCH.GEMMA3,  # Its text model alone.
}
_TEXT_PREFIXES = {"language_model.": "", "model.language_model.": "model."}
_OTHER_TOWERS = ("vision_tower.", "multi_modal_projector.")
_GEMMA_PERIOD = 6  # what llama.cpp assumes: every sixth layer attends to the whole context
_GEMMA_27B_LAYERS = 62  # llama.cpp knows that model by its depth, and scales its attention differently


class Architecture:
    """Refuses a config for which llama.cpp would compute something else than transformers does."""

    def __init__(self, config: Any, label: str) -> None:
        self.label, self.kind = label, ARCHITECTURES[config.model_type]
        self.name = gguf.MODEL_ARCH_NAMES[self.kind]
        self.config = text = config.get_text_config()
        self.is_tied = config.tie_word_embeddings
        self.is_gemma = self.kind == gguf.MODEL_ARCH.GEMMA3
        self._caps_logits = config.model_type == "gemma3_text"  # The multimodal class ignores that field.
        self.head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        self.rope = text.rope_parameters["full_attention"] if self.is_gemma else text.rope_parameters
        self._names = gguf.get_tensor_name_map(self.kind, text.num_hidden_layers)
        self._check_layers()
        self._check_rope()

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        config, rope = self.config, self.rope
        writer.add_vocab_size(config.vocab_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(self.ignored_window() or self._positions())
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_dim)
        writer.add_value_length(self.head_dim)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(self.head_dim)
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        if not self.is_gemma:
            return
        if self._caps_logits and config.final_logit_softcapping:
            writer.add_final_logit_softcapping(config.final_logit_softcapping)
        if (period := self._sliding_period()) > 1:
            writer.add_sliding_window(config.sliding_window)
            writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
            if period != _GEMMA_PERIOD:
                writer.add_sliding_window_pattern(period)

    def ignored_window(self) -> int | None:
        """llama.cpp slides only Gemma's window. For the others, the file's context ends where theirs would begin."""
        window = getattr(self.config, "sliding_window", None) or 0
        slides = "sliding_attention" in (getattr(self.config, "layer_types", None) or ["sliding_attention"])
        is_ignored = window and slides and self.config.model_type != "llama" and not self.is_gemma
        return window if is_ignored and window < self._positions() else None

    def extra_tensors(self) -> dict[str, Tensor]:
        """Llama 3's RoPE is stored as the number by which it divides each frequency."""
        if self.rope["rope_type"] != "llama3":
            return {}
        plain = self.rope["rope_theta"] ** -(torch.arange(0, self.head_dim, 2).double() / self.head_dim)
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](self.config, "cpu")
        return {"rope_freqs.weight": (plain / scaled).float()}

    def tensor_name(self, stored: str) -> str | None:
        """None for a tensor that llama.cpp has no use for."""
        if stored.removeprefix("model.").startswith(_OTHER_TOWERS) or stored.endswith("inv_freq"):
            return None
        for old, new in _TEXT_PREFIXES.items():
            stored = new + stored.removeprefix(old) if stored.startswith(old) else stored
        if stored == "lm_head.weight" and self.is_tied:
            return None
        # A checkpoint of the bare decoder has no prefix.
        stored = stored if stored.startswith(("model.", "lm_head.")) else f"model.{stored}"
        if (name := self._names.get_name(stored, try_suffixes=(".weight", ".bias"))) is None:
            raise UserError(f"GGUF has no place for {stored} of {self.label}. Export a folder instead.")
        return name

    def in_file_order(self, name: str, rows: Tensor) -> Tensor:
        """For Llama, llama.cpp's RoPE rotates neighbouring pairs, and transformers' the two halves of a head."""
        if self.kind == gguf.MODEL_ARCH.LLAMA and (".attn_q." in name or ".attn_k." in name):
            return rows.unflatten(0, (-1, 2, self.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        return rows

    def as_applied(self, name: str, values: Tensor) -> Tensor:
        """Gemma's norms multiply by 1 + weight, in fp32, and llama.cpp's by the weight alone."""
        return values + 1 if self.is_gemma and name.endswith("norm.weight") else values

    def _positions(self) -> int:
        """Model cards extend the context by adding YaRN, and leave `max_position_embeddings` as it is."""
        rope, positions = self.rope, self.config.max_position_embeddings
        if rope["rope_type"] != "yarn":
            return positions
        return max(positions, int(rope["original_max_position_embeddings"] * rope["factor"]))

    def _sliding_period(self) -> int:
        slides = [kind == "sliding_attention" for kind in self.config.layer_types]
        for period in (_GEMMA_PERIOD, *range(1, len(slides) + 2)):
            if slides == [(layer + 1) % period != 0 for layer in range(len(slides))]:
                return period
        raise self._refusal("layer_types", "one full layer after each equal number of sliding ones")

    def _check_layers(self) -> None:
        config = self.config
        needed: dict[str, Any] = {} if self.kind == gguf.MODEL_ARCH.LLAMA else {"attention_bias": False}
        width = config.hidden_size // config.num_attention_heads
        if self.kind == gguf.MODEL_ARCH.QWEN2:
            needed = {"head_dim": width}
        if self.is_gemma:
            needed |= {
                "hidden_activation": "gelu_pytorch_tanh",
                "attn_logit_softcapping": None,
                "use_bidirectional_attention": False,
                "query_pre_attn_scalar": width
                if config.num_hidden_layers == _GEMMA_27B_LAYERS
                else self.head_dim,
            }
            self._sliding_period()
        else:
            needed["hidden_act"] = "silu"
        for field, value in needed.items():
            if getattr(config, field, None) not in (None, value):
                raise self._refusal(field, repr(value))

    def _check_rope(self) -> None:
        rope = self.rope
        kinds = ["default", "linear", "yarn", *["llama3"] * (self.kind == gguf.MODEL_ARCH.LLAMA)]
        if rope["rope_type"] not in kinds or rope.get("partial_rotary_factor") not in (None, 1):
            raise self._refusal("rope_parameters", f"a rope_type of {', '.join(kinds)}, over the whole head")
        if self.is_gemma and self.config.rope_parameters["sliding_attention"]["rope_type"] != "default":
            raise self._refusal("rope_parameters", "no scaling in the sliding layers")
        # The file has keys for these, but llama.cpp does not read them for these families.
        usual: dict[str, Any] = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
        usual |= dict.fromkeys(("attention_factor", "mscale", "mscale_all_dim"))
        if rope["rope_type"] == "yarn" and (
            not rope.get("factor") or any(rope.get(key) not in (None, value) for key, value in usual.items())
        ):
            raise self._refusal("rope_parameters", "YaRN with only a factor and an original length")

    def _refusal(self, field: str, needed: str) -> UserError:
        return UserError(
            f"llama.cpp would not run {self.label} as it is trained: its config.json has {field}="
            f"{getattr(self.config, field)!r}, and llama.cpp needs {needed}. Use another student, or serve it with "
            "vLLM: qat.scheme=w4a16."
        )
