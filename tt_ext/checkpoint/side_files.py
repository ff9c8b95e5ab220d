"""The files beside the weights: config, generation config and tokenizer."""

import copy
from pathlib import Path
from typing import Any

import torch

from tt_ext.data.tokenizer import HFTokenizer
from tt_ext.runtime.files import copy_matching, read_json, write_json

_TOKENIZER_FILES = ("tokenizer*", "vocab.json", "merges.txt", "*tokens*.json", "chat_template.*")


def write_tokenizer(folder: Path, source: Path, tokenizer: Any, trained_on_chats: bool) -> list[int]:
    """Returns the ids that the student has learned to end with."""
    if not isinstance(tokenizer, HFTokenizer):
        copy_matching(source, _TOKENIZER_FILES, folder)
        return []
    saved, end = copy.deepcopy(tokenizer.hf), tokenizer.eos_id
    if trained_on_chats and tokenizer.template is not None:
        # A base model ends on another token than the template that it has just been taught.
        end = tokenizer.end_of_turn_id
        saved.chat_template = tokenizer.template.text
        if end is not None:
            saved.eos_token = saved.convert_ids_to_tokens(end)
    saved.save_pretrained(folder)
    return [] if end is None else [end]


def write_model_config(folder: Path, source: Path, dtype: torch.dtype, tied: bool, ends: list[int]) -> None:
    config = read_json(source / "config.json")
    generation_file = source / "generation_config.json"
    if generation_file.is_file():
        generation = read_json(generation_file)
    else:
        generation = {
            key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config
        }
    generation.pop("_from_model_config", None)
    dtype_keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
    config |= dict.fromkeys(dtype_keys, str(dtype).removeprefix("torch.")) | {"tie_word_embeddings": tied}
    if ends and ends[0] not in _as_list(config.get("eos_token_id")):
        config["eos_token_id"] = ends[0]
    stops = _as_list(generation.get("eos_token_id"))
    if ends and ends[0] not in stops:
        generation["eos_token_id"] = ends + stops
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", generation)


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else ids
