"""The files beside the weights: config, generation config and tokenizer.

They are copies of the source's files, edited only where training has changed their meaning. Saving them
through transformers would rewrite them in a form that its older versions cannot read.
"""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from tt_ext.attention.tiles import DTYPES
from tt_ext.config.blocks import ModelConfig
from tt_ext.data.chat.tokenizer import HFTokenizer, config_corrections
from tt_ext.data.samples import Tokenizer
from tt_ext.models.rounding import HALF_DTYPES
from tt_ext.runtime.files import copy_matching, read_json, write_json

_TOKENIZER_FILES = (
    "tokenizer*",
    "tokenization*.py",
    "tekken.json",
    "vocab.json",
    "merges.txt",
    "*.tiktoken",
    "*tokens*.json",
    "chat_template.*",
)
_NAMED_TEMPLATES = "additional_chat_templates"
_PAD_TOKENS = ("<|finetune_right_pad_id|>", "<pad>", "<|pad|>", "[PAD]")


def export_dtype(
    config: ModelConfig, student_dtype: torch.dtype, source_dtype: torch.dtype = torch.float32
) -> torch.dtype:
    """By default the narrower of the two. Without `source_dtype`, the result is an upper bound on the size.

    Servers cast fp32 weights to half precision, and round a small update away when they do. So a model that came
    in half precision goes back to it here, where the update is kept and the frozen weights lose nothing.
    """
    if config.export_dtype is not None:
        return DTYPES[config.export_dtype]
    return source_dtype if source_dtype in HALF_DTYPES and student_dtype == torch.float32 else student_dtype


class TokenIds(NamedTuple):
    ends: list[int]  # every token that ends an answer; first, the one that the student was trained to write
    pad: int | None


def write_tokenizer(folder: Path, source: Path, tokenizer: Tokenizer, trained_on_chats: bool) -> TokenIds:
    """`source` is the student's folder, which serves if the run used one of torchtune's tokenizers."""
    source = Path(tokenizer.hf.name_or_path) if isinstance(tokenizer, HFTokenizer) else source
    copy_matching(source, _TOKENIZER_FILES, folder)
    if (source / _NAMED_TEMPLATES).is_dir():
        (folder / _NAMED_TEMPLATES).mkdir()
        copy_matching(source / _NAMED_TEMPLATES, ["*.jinja"], folder / _NAMED_TEMPLATES)
    config_file, template_file = folder / "tokenizer_config.json", folder / "chat_template.jinja"
    config = read_json(config_file) if config_file.is_file() else {}
    tokens, ids = dict[str, str](), TokenIds([], None)
    if isinstance(tokenizer, HFTokenizer):
        learned_template = trained_on_chats and tokenizer.template is not None
        tokens, ids = _special_tokens(tokenizer, learned_template)
        own_template = tokenizer.hf.chat_template and tokenizer.hf.get_chat_template()
        if trained_on_chats and tokenizer.template is not None and tokenizer.template.text != own_template:
            template_file.write_text(tokenizer.template.text, encoding="utf-8")
            (folder / "chat_template.json").unlink(missing_ok=True)
    changes = (config_corrections(tokenizer.hf) if isinstance(tokenizer, HFTokenizer) else {}) | tokens
    # transformers prefers the .jinja file, while ollama and older tools read only tokenizer_config.json.
    if template_file.is_file():
        changes["chat_template"] = template_file.read_text(encoding="utf-8")
    if changes:
        write_json(config_file, config | changes)
    if tokens and (map_file := folder / "special_tokens_map.json").is_file():
        write_json(map_file, read_json(map_file) | tokens)
    return ids


def _special_tokens(tokenizer: HFTokenizer, learned_template: bool) -> tuple[dict[str, str], TokenIds]:
    """The entries of tokenizer_config.json that must change, and the ids for the model's own config."""
    hf, tokens = tokenizer.hf, dict[str, str]()
    vocabulary = hf.get_vocab()
    # A base model ends on another token than the template that it has just been taught.
    end = tokenizer.end_of_turn_id if learned_template else tokenizer.eos_id
    if end is not None:
        tokens["eos_token"] = hf.convert_ids_to_tokens(end)
    if learned_template and tokenizer.template is not None:
        # Where the template prints a special token by its role, it must print the one that it did in training.
        for role in ("bos_token", "eos_token"):
            token = getattr(tokenizer.template_owner, role)
            if role in tokenizer.template.text and token in vocabulary:
                tokens[role] = token
    if hf.pad_token is None:
        # The end token comes last: trainers mask the pad token, and so would never train the end token.
        eos = tokens.get("eos_token")
        options = [token for token in (*_PAD_TOKENS, hf.eos_token, hf.unk_token) if token != eos] + [eos]
        if pad := next((token for token in options if token in vocabulary), None):
            tokens["pad_token"] = pad
    stops = tokenizer.stop_tokens if learned_template else []
    ends = [number for number in dict.fromkeys([end, *stops]) if number is not None]
    changed = {role: token for role, token in tokens.items() if token != getattr(hf, role)}
    return changed, TokenIds(ends, vocabulary.get(tokens.get("pad_token", hf.pad_token)))


def write_model_config(folder: Path, source: Path, dtype: torch.dtype, tied: bool, ids: TokenIds) -> None:
    config = read_json(source / "config.json")
    if "auto_map" in config:
        named = [
            f"{target.partition('.')[0]}.py" for target in config["auto_map"].values() if type(target) is str
        ]
        copy_matching(source, ("configuration*.py", "modeling*.py", *named), folder)
    generation_file = source / "generation_config.json"
    if generation_file.is_file():
        generation = read_json(generation_file)
    else:
        generation = {
            key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config
        }
    generation.pop("_from_model_config", None)
    config = with_dtype(config, dtype) | {"tie_word_embeddings": tied}
    if "tie_word_embeddings" in (config.get("text_config") or {}):
        config["text_config"]["tie_word_embeddings"] = tied
    if ids.ends and ids.ends[0] not in _as_list(config.get("eos_token_id")):
        config["eos_token_id"] = ids.ends[0]
    stops = _as_list(generation.get("eos_token_id"))
    if missing := [number for number in ids.ends if number not in stops]:
        generation["eos_token_id"] = missing + stops
    # Not in config.json, where it would stop later training from changing that token's embedding.
    if generation.get("pad_token_id") is None and ids.pad is not None:
        generation["pad_token_id"] = ids.pad
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", generation)


def with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """A copy of a config.json. transformers and vLLM load the weights in the dtype that it names."""
    # transformers 4.56 renamed the key. A config keeps the names that it has, or else gets both.
    dtypes = dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    config = config | ({key: name for key, name in dtypes.items() if key in config} or dtypes)
    # AutoModelForCausalLM builds some multimodal checkpoints from their text_config alone.
    if text_config := config.get("text_config"):
        config["text_config"] = text_config | {
            key: name for key, name in dtypes.items() if key in text_config
        }
    return config


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else ids
