"""The few parts of a served teacher's checkpoint that are read: its config, tokenizer, head and final norm."""

import functools
import math
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from huggingface_hub import HfFileSystem, parse_safetensors_file_metadata
from safetensors import safe_open
from torch import Tensor

from tt_ext.config.sources import is_adapter_folder
from tt_ext.errors import UserError
from tt_ext.models.backbone import scale_and_cap
from tt_ext.models.weights import read_tensor, shapes_in
from tt_ext.runtime import hub
from tt_ext.runtime.files import read_json
from tt_ext.teacher.interface import ModelProfile

# Tensors are found by name, so that a server can run a model that transformers does not know.
_HEAD = re.compile(r"(.+\.)?(lm_head|embed_out|output|head)\.weight")
_EMBEDDING = re.compile(r"(.+\.)?(embed_tokens|wte|embed_in|embed|(word_|tok_)?embeddings)\.weight")
_FINAL_NORM = re.compile(r"(.+\.)?(norm|norm_f|ln_f|final_(layer_?)?norm)\.weight")
_NOT_THE_DECODER = re.compile(r"\.\d+\.|vision|visual|audio|projector|mtp|embeddings\.")
_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_USE_TOP_K = "Set teacher_server.top_k=20 to use the server's own log-probabilities"
_CHANGES_LOGITS = re.compile(
    r"(?<!attn_)(?<!router_)logits?_(scal|soft)|(lm_head|output)_mult|dim_model_base|mup"
)


@dataclass(frozen=True)
class StoredHead:
    """As `tt_ext.models.interface.Head`, on the CPU."""

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    soft_cap: float | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]


@dataclass(frozen=True)
class FinalNorm:
    weight: Tensor
    bias: Tensor | None
    eps: float


class TeacherCheckpoint(Protocol):
    profile: ModelProfile
    hidden_size: int
    commit: str | None  # of a hub model

    @property
    def is_fp32(self) -> bool:
        """Whether a server that computes in half precision would round its weights."""

    @property
    def head(self) -> StoredHead:
        """It is read once, when it is first used."""

    def final_norm(self) -> FinalNorm | None:
        """None if it cannot be found."""


class HFCheckpoint:
    """A folder or a hub model. Of the weights, only the file with the head is downloaded, when it is needed."""

    def __init__(self, source: str, revision: str | None) -> None:
        self.source, self.commit = source, hub.resolved_revision(source, revision)
        self.folder = folder = hub.model_folder(source, revision=revision)
        if is_adapter_folder(folder):
            raise UserError(
                f"{source} is a PEFT adapter, and nothing shows whether a server applies it. Serve and name the "
                "merged model, or name the base model and set teacher_server.model to the server's adapter."
            )
        if not (folder / "config.json").is_file():
            raise UserError(f"{source} has no config.json. Name a transformers checkpoint or a GGUF file.")
        fields = read_json(folder / "config.json")
        self._fields: dict[str, Any] = fields | (fields.get("text_config") or {})
        self._model = model = _describe(folder, source, self._fields)
        self.hidden_size = model.hidden_size
        self.profile = ModelProfile(source, folder, model.vocab_size, model.num_params, model.max_positions)

    @property
    def is_fp32(self) -> bool:
        """By the largest file that is here, since config.json may give no dtype, or that of the base model."""
        file = max(self.folder.glob("model*.safetensors"), key=lambda file: file.stat().st_size, default=None)
        if file is None:
            return (self._fields.get("dtype") or self._fields.get("torch_dtype")) == "float32"
        sizes: Counter[str] = Counter()
        shapes = shapes_in(file)
        with safe_open(file, "pt") as tensors:
            for name, shape in shapes.items():
                sizes[tensors.get_slice(name).get_dtype()] += math.prod(shape)
        return 2 * sizes["F32"] > sizes.total()

    @functools.cached_property
    def head(self) -> StoredHead:
        model = self._model
        if model.scale is None:
            raise UserError(f"tt_ext cannot tell how {self.source} turns states into logits. {_USE_TOP_K}.")
        name = _only(_HEAD, self._files) or (_only(_EMBEDDING, self._files) if model.is_tied else None)
        if name is None:
            raise UserError(f"{self.source} has no unquantized head among its tensors. {_USE_TOP_K}.")
        weight, bias_name = self._read(name), name.removesuffix("weight") + "bias"
        if weight.dtype not in _FLOAT_TYPES.values():
            raise UserError(f"The head of {self.source} is quantized. Name the unquantized checkpoint.")
        if weight.shape != (model.vocab_size, model.hidden_size):
            raise UserError(
                f"{self.source}: {name} has shape {tuple(weight.shape)}, but config.json gives "
                f"{(model.vocab_size, model.hidden_size)}. Download it again."
            )
        bias = self._read(bias_name) if bias_name in self._files else None
        return StoredHead(weight, bias, model.scale, model.soft_cap)

    def final_norm(self) -> FinalNorm | None:
        if (name := _only(_FINAL_NORM, self._files)) is None:
            return None
        names = [each for each in (name, name.removesuffix("weight") + "bias") if each in self._files]
        tensors = [self._read_without_download(each) for each in names]
        if tensors[0] is None or tensors[-1] is None or tensors[0].shape != (self.hidden_size,):
            return None
        eps = [x for key, x in self._fields.items() if re.search("norm_eps", key) and isinstance(x, float)]
        return FinalNorm(tensors[0], tensors[1] if len(tensors) > 1 else None, max(eps, default=1e-5))

    @functools.cached_property
    def _files(self) -> dict[str, str]:
        """The name of the file that holds each tensor."""
        for single in ("model.safetensors", "pytorch_model.bin"):
            if not (self.folder / single).is_file() and (self.folder / f"{single}.index.json").is_file():
                return read_json(self.folder / f"{single}.index.json")["weight_map"]
            if (file := self._downloaded(single)).is_file():
                return dict.fromkeys(shapes_in(file), single)
        raise UserError(
            f"{self.source} holds no weights, and its head is needed. {_USE_TOP_K}, or download it."
        )

    def _downloaded(self, file_name: str) -> Path:
        if self.commit is not None and not (self.folder / file_name).is_file():
            hub.download_files(self.source, self.commit, (file_name,))
        return self.folder / file_name

    def _read(self, name: str) -> Tensor:
        file = self._downloaded(self._files[name])
        if name not in (shapes := shapes_in(file)):
            raise UserError(f"{file} lacks {name}, though the index lists it there. Download it again.")
        return read_tensor(file, name, shapes[name], slice(None))

    def _read_without_download(self, name: str) -> Tensor | None:
        """A tied head is in the first shard and the norm in the last, so this fetches just the norm's bytes."""
        file_name = self._files[name]
        if (self.folder / file_name).is_file():
            return self._read(name)
        if self.commit is None or not file_name.endswith(".safetensors"):
            return None
        try:
            tensors = parse_safetensors_file_metadata(self.source, file_name, revision=self.commit).tensors
            start, stop = tensors[name].data_offsets
            with HfFileSystem().open(f"{self.source}@{self.commit}/{file_name}", block_size=2**16) as file:
                # The offsets are within the tensors' data, which ends where the file does.
                file.seek(start - max(tensor.data_offsets[1] for tensor in tensors.values()), os.SEEK_END)
                data = bytearray(file.read(stop - start))
            return torch.frombuffer(data, dtype=_FLOAT_TYPES[tensors[name].dtype])
        except Exception:  # Offline, for one. The log then leaves the norm out of what was compared.
            return None


def _only(pattern: re.Pattern[str], names: Iterable[str]) -> str | None:
    """The tensor of the text decoder that matches, if exactly one does."""
    found = [
        name
        for name in names
        if pattern.fullmatch(name) and not _NOT_THE_DECODER.search(name.removesuffix(".weight"))
    ]
    return found[0] if len(found) == 1 else None


class _ModelDescription(NamedTuple):
    vocab_size: int
    hidden_size: int
    num_params: int | None
    max_positions: int | None
    is_tied: bool
    scale: float | None  # None if the logits are not known to be a scaled and capped linear map of the states
    soft_cap: float | None


def _describe(folder: Path, label: str, fields: dict[str, Any]) -> _ModelDescription:
    """`fields` are those of config.json, with its text_config's on top."""
    # Imported here, since transformers' models are slow to import.
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    from tt_ext.models.hf import architecture

    if read_json(folder / "config.json").get("model_type") not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return _from_fields(label, fields)
    model = architecture.build_on_meta(architecture.read_config(folder, label), torch.float32, label)
    architecture.drop_other_modalities(model)
    head, num_params = model.get_output_embeddings(), sum(p.numel() for p in model.parameters())
    sizes = head.out_features, head.in_features, num_params, architecture.max_positions(model)[0]
    return _ModelDescription(*sizes, architecture.is_tied(model), *_measure(model))


def _from_fields(label: str, fields: dict[str, Any]) -> _ModelDescription:
    """For a model that only the server has the code of."""
    from tt_ext.models.hf import architecture

    if not all(isinstance(fields.get(key), int) for key in ("vocab_size", "hidden_size")):
        raise UserError(f"{label}: config.json gives no vocab_size and hidden_size. Name another checkpoint.")
    is_plain = not any(
        _CHANGES_LOGITS.search(key) and value not in (None, 1) for key, value in fields.items()
    )
    rope = fields.get("rope_parameters") or fields.get("rope_scaling") or {}
    rope, positions = {"rope_type": rope.get("type")} | rope, fields.get("max_position_embeddings")
    return _ModelDescription(
        fields["vocab_size"],
        fields["hidden_size"],
        num_params=None,
        max_positions=positions and architecture.context_length(positions, rope),
        is_tied=fields.get("tie_word_embeddings", True),
        scale=1.0 if is_plain else None,
        soft_cap=None,
    )


class _DecoderOutput:
    """Stands in for any of transformers' output classes. Every field but the states is None."""

    def __init__(self, states: Tensor) -> None:
        self.last_hidden_state = states

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, _name: str) -> None:
        return None


@torch.no_grad()
def _measure(model: Any) -> tuple[float | None, float | None]:
    """Runs the model's own code after its decoder on known values, to find its logit scale and soft cap."""
    head, tiny, huge = model.get_output_embeddings(), 2.0**-14, 2.0**20
    given = torch.linspace(-60, 60, head.out_features)
    given[:2] = torch.tensor([tiny, huge])
    output = _DecoderOutput(torch.ones(1, 1, head.in_features))
    for decoder in (model.base_model, model.get_decoder()):
        if decoder is not model:
            decoder.forward = lambda *_args, **_kwargs: output
    # It depends on its input, since some models scale the states and not the logits.
    head.forward = lambda states: states[..., :1] * given
    head.weight = torch.nn.Parameter(torch.empty(0))  # Some models move the states to its device.
    try:
        logits = model.eval()(input_ids=torch.zeros(1, 1, dtype=torch.long)).logits.flatten().float()
        scale, largest = float(logits[0]) / tiny, float(logits[1])
    except Exception:  # It has more layers with weights after the decoder.
        return None, None
    soft_cap = float(f"{largest:.7g}") if largest < scale * huge / 2 else None
    scale = 1.0 if abs(scale - 1) < 1e-6 else float(f"{scale:.7g}")
    is_explained = logits.shape == given.shape and torch.allclose(
        scale_and_cap(given, scale, soft_cap), logits, rtol=1e-5, atol=1e-6
    )
    return (scale, soft_cap) if is_explained else (None, None)
