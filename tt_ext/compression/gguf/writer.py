"""Writes one GGUF file, and holds one tensor at a time."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import gguf
import torch
from torch import Tensor

from tt_ext.compression.formats import Q4_0, Quantized
from tt_ext.compression.gguf.architecture import Architecture
from tt_ext.compression.gguf.tokenizer import Vocabulary
from tt_ext.data.chat.tokenizer import load_tokenizer
from tt_ext.models.hf.architecture import read_config
from tt_ext.runtime.files import read_json

_FILE_TYPES = {
    "f32": gguf.LlamaFileType.ALL_F32,
    "q4_0": gguf.LlamaFileType.MOSTLY_Q4_0,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}


class GgufModel:
    """All but the weights, from the config and tokenizer of a model folder. Building it refuses what cannot work."""

    def __init__(self, folder: Path, label: str) -> None:
        self.architecture = Architecture(read_config(folder, label), label)
        config, tokenizer = self.architecture.config, load_tokenizer(folder, label)
        generation_file = folder / "generation_config.json"
        self._generation = read_json(generation_file) if generation_file.is_file() else {}
        ends = [
            number
            for ids in (tokenizer.eos_token_id, self._generation.get("eos_token_id", config.eos_token_id))
            for number in (ids if isinstance(ids, list) else [ids])
            if number is not None
        ]
        self.vocabulary = Vocabulary(tokenizer, config.vocab_size, ends, config.bos_token_id, label)

    def write(self, file: Path, tensors: Iterable[tuple[str, Quantized | Tensor]], file_type: str) -> None:
        """`tensors` have the names and row order of a Hugging Face checkpoint. Plain ones are stored in fp32."""
        architecture = self.architecture
        writer = gguf.GGUFWriter(file, architecture.name, use_temp_file=True)
        self._add_metadata(writer, file_type)
        # The header lists the tensors, so they wait on disk. The library's own folder for that may be in memory.
        with tempfile.TemporaryFile(dir=file.parent) as writer.temp_file:  # type: ignore[assignment]
            for name, values in architecture.extra_tensors().items():
                writer.add_tensor(name, values.numpy())
            for stored, tensor in tensors:
                if (known := architecture.tensor_name(stored)) is None:
                    continue
                if isinstance(tensor, Quantized):
                    rows, kind = _packed(tensor), gguf.GGMLQuantizationType[tensor.format.name.upper()]
                else:
                    rows, kind = architecture.as_applied(known, tensor.float()), None
                writer.add_tensor(known, architecture.in_file_order(known, rows).numpy(), raw_dtype=kind)
            try:
                writer.write_header_to_file()
                writer.write_kv_data_to_file()
                writer.write_tensors_to_file()
            finally:
                writer.close()

    def _add_metadata(self, writer: gguf.GGUFWriter, file_type: str) -> None:
        writer.add_type("model")
        # Not the folder's name: a file is made to be published, and llama.cpp changes some tokenizers by this name.
        writer.add_name("tt_ext student")
        writer.add_file_type(_FILE_TYPES[file_type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, add in {
            "temperature": writer.add_sampling_temp,
            "top_k": writer.add_sampling_top_k,
            "top_p": writer.add_sampling_top_p,
            "min_p": writer.add_sampling_min_p,
        }.items():
            if (value := self._generation.get(key)) is not None:
                add(value)
        self.architecture.add_to(writer)
        self.vocabulary.add_to(writer)


def _packed(matrix: Quantized) -> Tensor:
    """Each row's bytes. `gguf.quantize` would derive the scales again, so it cannot serve.

    A block is its fp16 scale, and then its codes. In Q4_0, a byte holds one code from each half of the block.
    """
    codes = matrix.codes.unflatten(1, (-1, matrix.format.block_size))
    if isinstance(matrix.format, Q4_0):
        low, high = (codes + 8).view(torch.uint8).chunk(2, -1)
        codes = low | (high << 4)
    scales = matrix.scales.contiguous().view(torch.uint8).unflatten(1, (-1, 2))
    return torch.cat([scales, codes.view(torch.uint8)], -1).flatten(1)
