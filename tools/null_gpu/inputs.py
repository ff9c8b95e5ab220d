"""Checkpoints of real shapes and data of exact lengths, written in a moment: the null GPU needs no real values."""

import json
import math
import random
import string
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from huggingface_hub import split_torch_state_dict_into_shards
from transformers.core_model_loading import revert_weight_conversion

from tt_ext.guard.toys import CHAT_TEMPLATE
from tt_ext.planner.known_models import KNOWN

_SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_TEMPLATE_TOKENS = len("user\n\nassistant\n\n") + 4  # around a question and its answer


def write_model(folder: Path, name: str, tokenizer_size: int, **fields: Any) -> Path:
    """The model of a shipped config, with zeros for weights. Its files are sparse, so they take no space on disk."""
    defaults = {
        "max_position_embeddings": 2**17,
        "bos_token_id": None,
        "eos_token_id": 4,
        "dtype": "bfloat16",
    }
    config = transformers.AutoConfig.for_model(**KNOWN[name] | defaults | fields)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    named = revert_weight_conversion(model, dict(model.named_parameters()))
    stored = {name: x.new_empty(x.shape, dtype=torch.bfloat16) for name, x in named.items()}
    shards = split_torch_state_dict_into_shards(stored)  # A file is mapped whole, so none may be huge.
    for file, names in shards.filename_to_tensors.items():
        _write_zeros(folder / file, {name: tuple(stored[name].shape) for name in names})
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    _tokenizer(tokenizer_size).save_pretrained(folder)
    return folder


def _write_zeros(file: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    """safetensors' own writer would need the tensors in memory."""
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + torch.bfloat16.itemsize * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with file.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        stream.truncate(stream.tell() + end)


def _tokenizer(size: int) -> Any:
    """Each byte is a token. Filler makes the vocabulary as large as a real one, as the loss and the sampler see it."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    words = sorted(byte_level.alphabet())
    words[2:2] = _SPECIAL_TOKENS  # The null GPU always samples token 1, which is thus plain text.
    words += [f"w{number}" for number in range(len(words), size)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: n for n, word in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = (
        byte_level(add_prefix_space=False),
        tokenizers.decoders.ByteLevel(),
    )
    backend.add_special_tokens(list(_SPECIAL_TOKENS))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=CHAT_TEMPLATE,
    )


def write_chats(file: Path, sizes: Iterable[tuple[int, int]]) -> Path:
    """A chat for each (tokens of the question, tokens of the whole chat)."""
    draw = random.Random(file.name)

    def message(role: str, length: int) -> dict[str, str]:
        return {"role": role, "content": "".join(draw.choices(string.ascii_letters, k=length))}

    rows = (
        {"messages": [message("user", question), message("assistant", total - question - _TEMPLATE_TOKENS)]}
        for question, total in sizes
    )
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file
