"""Writes a Llama checkpoint with a byte-level BPE tokenizer as an fp32 GGUF file, for the llama.cpp tests.

conda-forge's llama.cpp has no converter. Usage: python -m tools.write_gguf FOLDER_OR_HUB_ID FILE.gguf
"""

import sys
from pathlib import Path

import gguf
from safetensors import safe_open

from tt_ext.runtime.files import read_json
from tt_ext.runtime.hub import model_folder
from tt_ext.teacher.vocabulary import read_chat_template, read_vocabulary


def write_gguf(folder: Path, target: Path, pre_tokenizer: str = "smollm") -> Path:
    config = read_json(folder / "config.json")
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_name(target.stem)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base((config.get("rope_parameters") or config)["rope_theta"])
    _add_tokenizer(writer, folder, config, pre_tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    with safe_open(folder / "model.safetensors", "pt") as tensors:
        for name in tensors.keys():  # noqa: SIM118
            tensor = tensors.get_tensor(name).float()
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # llama.cpp's RoPE rotates neighbouring pairs, and transformers' the two halves of a head.
                halves = tensor.unflatten(0, (heads if "q_proj" in name else kv_heads, 2, -1))
                tensor = halves.transpose(1, 2).reshape(tensor.shape)
            writer.add_tensor(str(names.get_name(name, try_suffixes=(".weight",))), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict, pre_tokenizer: str) -> None:
    vocabulary, ids = read_vocabulary(folder), range(config["vocab_size"])
    assert vocabulary is not None
    kinds = dict.fromkeys(vocabulary.tokens, gguf.TokenType.NORMAL)
    kinds |= dict.fromkeys(vocabulary.special, gguf.TokenType.CONTROL)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list([vocabulary.tokens.get(number, f"[PAD{number}]") for number in ids])
    writer.add_token_types([kinds.get(number, gguf.TokenType.UNUSED) for number in ids])
    writer.add_token_merges(vocabulary.rules)
    writer.add_bos_token_id(config["bos_token_id"] or 0)
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    if template := read_chat_template(folder):
        writer.add_chat_template(template)


if __name__ == "__main__":
    write_gguf(model_folder(sys.argv[1], weights=True), Path(sys.argv[2]))
