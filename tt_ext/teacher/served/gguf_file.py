"""`teacher=FILE.gguf`: the config, tokenizer, head and final norm, from the file that llama.cpp serves."""

import functools
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from torch import Tensor

from tt_ext.errors import UserError, first_line
from tt_ext.models.digests import file_fingerprint
from tt_ext.models.weights import gguf_parts
from tt_ext.runtime import files
from tt_ext.teacher.interface import ModelProfile
from tt_ext.teacher.served.checkpoint import FinalNorm, StoredHead
from tt_ext.teacher.vocabulary import FROM_GGUF

# These architectures divide their logits by `logit_scale`. The others multiply.
_DIVIDES_LOGITS = ("granite", "minicpm")
# These pre-tokenizers split off each digit before they apply GPT-2's rules. transformers misses that step.
_SPLITS_DIGITS = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone")
_CACHE_HINT = "Free some space, or point TT_EXT_CACHE at a folder that you can write to."


class GgufCheckpoint:
    """Of a split model, name the first file, as for llama-server."""

    commit: str | None = None
    is_fp32 = False  # llama.cpp runs the file's weights as they are stored.

    def __init__(self, source: str) -> None:
        self.source, self.file = source, Path(source).expanduser()
        readers = [_open(part) for part in gguf_parts(self.file)]
        self.fields = readers[0].fields
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        self.architecture = self.field("general.architecture")
        self._head_name = "output.weight" if "output.weight" in self.tensors else "token_embd.weight"
        if self._head_name not in self.tensors or "tokenizer.ggml.tokens" not in self.fields:
            raise UserError(
                f"{source} holds no head or no tokenizer. Name a language model's first GGUF file."
            )
        self.hidden_size, vocab_size = map(int, self.tensors[self._head_name].shape)
        num_params = sum(int(tensor.n_elements) for tensor in self.tensors.values())
        max_positions = self.setting("context_length")
        self.profile = ModelProfile(source, self._tokenizer_folder(), vocab_size, num_params, max_positions)

    @functools.cached_property
    def head(self) -> StoredHead:
        scale = self.setting("logit_scale") or 1.0
        if self.architecture.startswith(_DIVIDES_LOGITS):
            scale = 1 / scale
        weight, soft_cap = self.read(self._head_name), self.setting("final_logit_softcapping") or None
        assert weight is not None
        return StoredHead(weight, self.read("output.bias"), scale, soft_cap)

    def final_norm(self) -> FinalNorm | None:
        if (weight := self.read("output_norm.weight")) is None:
            return None
        eps = self.setting("attention.layer_norm_rms_epsilon") or self.setting("attention.layer_norm_epsilon")
        return FinalNorm(weight, self.read("output_norm.bias"), eps or 1e-5)

    def field(self, key: str) -> Any:
        return self.fields[key].contents() if key in self.fields else None

    def setting(self, name: str) -> Any:
        return self.field(f"{self.architecture}.{name}")

    def read(self, name: str) -> Tensor | None:
        if (tensor := self.tensors.get(name)) is None:
            return None
        try:
            values = gguf.dequantize(tensor.data, tensor.tensor_type)
        except NotImplementedError as error:
            raise UserError(
                f"{self.source} stores {name} as {tensor.tensor_type.name}, which the gguf package cannot "
                "read. Upgrade that package, or name the original checkpoint in its place."
            ) from error
        return torch.from_numpy(np.require(values, np.float32, ["WRITEABLE"]))

    def _tokenizer_folder(self) -> Path:
        """The tokenizer in transformers' files, which is how the rest of tt_ext reads one. It is converted once."""
        folder = files.cache_root() / "gguf" / file_fingerprint(self.file)
        if not folder.is_dir():
            with files.writing(folder, _CACHE_HINT), files.locked(folder.with_suffix(".lock")):
                if not folder.is_dir():  # Another rank may have written it while this one waited.
                    with files.atomic_folder(folder, _CACHE_HINT, disposable=True) as draft:
                        self._write_tokenizer(draft)
        return folder

    def _write_tokenizer(self, folder: Path) -> None:
        try:
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
                self.file.parent, gguf_file=self.file.name
            )
        except Exception as error:  # Each of transformers' converters fails in its own way.
            raise UserError(
                f"transformers cannot read the tokenizer in {self.source}: {first_line(error)}. "
                "Name the original checkpoint in its place; the server can still run this file."
            ) from error
        tokens = self.field("tokenizer.ggml.tokens")
        # Set from the file, since a converter may fill in its tokenizer class's defaults.
        for role, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
            number = self.field(f"tokenizer.ggml.{key}_token_id")
            setattr(tokenizer, f"{role}_token", None if number is None else tokens[number])
        tokenizer.save_pretrained(folder)
        # llama.cpp's converter names the head's unused rows [PAD123]. They are no tokens.
        padding = {token for number, token in enumerate(tokens) if token == f"[PAD{number}]"}
        record = files.read_json(folder / "tokenizer.json")
        record["added_tokens"] = [
            added
            for added in record["added_tokens"]
            if added["id"] < len(tokens) and added["content"] not in padding
        ]
        if isinstance(vocab := record["model"]["vocab"], dict):
            record["model"]["vocab"] = {token: n for token, n in vocab.items() if token not in padding}
        if self.field("tokenizer.ggml.pre") in _SPLITS_DIGITS:
            steps = [{"type": "Digits", "individual_digits": True}, record["pre_tokenizer"]]
            record["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
        files.write_json(folder / "tokenizer.json", record)
        (folder / FROM_GGUF).touch()


def _open(file: Path) -> gguf.GGUFReader:
    try:
        return gguf.GGUFReader(file)
    except (OSError, ValueError, IndexError, KeyError) as error:
        raise UserError(
            f"Cannot read {file} as GGUF: {first_line(error)}. Check the path, or download it again."
        ) from error
