"""Writes final/, a Hugging Face model folder, and adapter/, a PEFT adapter. All ranks gather one tensor at a time.

The config and tokenizer files are copies of the source's, edited only where training has changed their meaning.
Saving them through transformers would rewrite them in a form that its older versions cannot read.
"""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from tt_ext.attention.tiles import DTYPES
from tt_ext.config.blocks import ModelConfig
from tt_ext.config.components import instantiate
from tt_ext.data.chat.tokenizer import HFTokenizer, config_corrections
from tt_ext.data.samples import Tokenizer
from tt_ext.errors import UserError
from tt_ext.models.adapters import TokenIndices, write_peft_adapter
from tt_ext.models.backbone import Backbone, NamedTensors
from tt_ext.models.loading import dither_dtype
from tt_ext.models.lora import is_adapter, lora_modules, merged_parameter
from tt_ext.models.quantize import full_parameter
from tt_ext.models.rounding import HALF_DTYPES, round_stochastically, without_dither
from tt_ext.models.torchtune.architecture import FAMILIES
from tt_ext.models.weights import CheckpointerWeights
from tt_ext.runtime.device import is_finite
from tt_ext.runtime.files import MANIFEST, atomic_folder, copy_matching, read_json, write_json
from tt_ext.runtime.sharding import in_batches, whole
from tt_ext.runtime.world import World

_SHARD_BYTES = 2**30  # All that rank 0 holds at once.
_HINT = "The last checkpoint is whole. Free some space, then add resume_from_checkpoint=True."
_EPOCH = "epoch_0"  # the folder that torchtune's checkpointers write
# A multimodal export keeps the source's other towers, and so needs their processors' settings.
_PROCESSOR_FILES = ("*processor_config.json",)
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


class Fp16Overflow(UserError):
    """Every rank raises it at the same tensor."""


class _Folder(NamedTuple):
    name: str
    write: Callable[[Path, NamedTensors], None]
    tensors: NamedTensors


class FinalWeights(NamedTuple):
    """What final/ holds in place of the merged weights, such as quantized ones."""

    tensors: NamedTensors
    dtype: torch.dtype  # for config.json
    finish: Callable[[Path], None] | None = None  # edits the folder, when all else is in it


def export(
    backbone: Backbone,
    config: ModelConfig,
    tokenizer: Tokenizer,
    trained_on_chats: bool,
    output_dir: Path,
    world: World,
    final: FinalWeights | None = None,
) -> list[Path]:
    weights, checkpoint = backbone.settings.weights, backbone.checkpoint
    dtype = export_dtype(config, backbone.dtype, weights.stored_dtype)
    merged = partial(_merged, backbone, dither_dtype(backbone))
    if isinstance(weights, CheckpointerWeights) and not exports_hf_folder(backbone):
        names = [name for name, _ in backbone.module.named_parameters() if not is_adapter(name)]
        write = partial(_write_through_checkpointer, weights, dtype)
        epoch = _Folder(_EPOCH, write, ((name, merged(name, dtype)) for name in names))
        return _write_folders(Path(weights.block["output_dir"]), [epoch], world)

    final = final or FinalWeights(merged_tensors(backbone, dtype, world), dtype)

    def write_final(folder: Path, tensors: NamedTensors) -> None:
        write_shards(folder, tensors)
        write_all_but_weights(folder, backbone, tokenizer, trained_on_chats, final.dtype)
        if final.finish is not None:
            final.finish(folder)

    def write_adapter(folder: Path, tensors: NamedTensors) -> None:
        layers = {
            checkpoint.peft_target(name): layer for name, layer in lora_modules(backbone.module).items()
        }
        write_peft_adapter(folder, tensors, layers, _token_indices(backbone), weights)
        _write_tokenizer(folder, weights.folder, tokenizer, trained_on_chats)

    folders, has_adapters = [], backbone.has_adapters()
    if not (has_adapters and config.save_adapter_weights_only):
        folders.append(_Folder("final", write_final, final.tensors))
    if has_adapters:
        folders.append(_Folder("adapter", write_adapter, checkpoint.peft_tensors(_trained_tensors(backbone))))
    return _write_folders(output_dir, folders, world)


def merged_tensors(backbone: Backbone, dtype: torch.dtype, world: World) -> NamedTensors:
    """The tensors of final/. Every rank must read them all, since each is a collective."""
    return backbone.checkpoint.final_tensors(partial(_merged, backbone, dither_dtype(backbone)), dtype, world)


def write_all_but_weights(
    folder: Path, backbone: Backbone, tokenizer: Tokenizer, trained_on_chats: bool, dtype: torch.dtype
) -> None:
    source = backbone.settings.weights.folder
    token_ids = _write_tokenizer(folder, source, tokenizer, trained_on_chats)
    _write_model_config(folder, source, dtype, backbone.checkpoint.ties_word_embeddings(), token_ids)
    copy_matching(source, _PROCESSOR_FILES, folder)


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


@torch.no_grad()
def _merged(backbone: Backbone, dither: torch.dtype | None, name: str, dtype: torch.dtype) -> Tensor:
    """One whole parameter in `dtype`, with its adapter or its token rows merged in. This is a collective.

    What training changed is rounded stochastically, and the rest is cast. The live weights are only read.
    """
    root, (owner_name, _, kind) = backbone.module, name.rpartition(".")
    owner, parameter, tensor = (
        root.get_submodule(owner_name),
        root.get_parameter(name),
        full_parameter(root, name),
    )
    if not tensor.is_floating_point():
        return tensor
    if hasattr(owner, "lora_a"):
        # In fp32, the last bit of a matrix product depends on the device and on its number of threads.
        stored = round_stochastically(merged_parameter(owner, kind, tensor, torch.float64), dtype, name)
    elif parameter.requires_grad and dtype == backbone.dtype:
        stored = tensor.to(dtype)  # What the run computed with. See `dither_master_weights`.
    elif parameter.requires_grad:
        name = _first_name(root, parameter)
        stored = round_stochastically(without_dither(tensor, dither, name) if dither else tensor, dtype, name)
    else:
        changes = [x for of, x in backbone.token_rows().items() if root.get_submodule(of).weight is parameter]
        stored = tensor.to(dtype, copy=bool(changes))
        for rows in changes:
            stored[rows.ids] = round_stochastically(
                rows.trained_rows(tensor), dtype, _first_name(root, parameter)
            )
    if dtype == torch.float16 and not is_finite(stored):
        raise Fp16Overflow(
            f"{name} is too large for fp16, so the model is not exported. The last checkpoint is whole: "
            "add resume_from_checkpoint=True export_dtype=bf16."
        )
    return stored


def _first_name(root: nn.Module, parameter: Tensor) -> str:
    """A checkpoint may store a tied tensor under each of its names, and all of them must be rounded alike."""
    return next(name for name, other in root.named_parameters() if other is parameter)


def _trained_tensors(backbone: Backbone) -> NamedTensors:
    """Token rows are given as PEFT stores them: their new values, not their change."""
    for name, parameter in backbone.trainable().items():
        if not name.endswith("_rows.delta"):
            yield name, whole(parameter)
    for owner, rows in backbone.token_rows().items():
        yield f"{owner}.token_rows", rows.trained_rows(full_parameter(backbone.module, f"{owner}.weight"))


def _token_indices(backbone: Backbone) -> TokenIndices:
    ids = {owner: rows.ids.tolist() for owner, rows in backbone.token_rows().items()}
    if backbone.head_name not in ids:
        return ids.get(backbone.embedding_name)
    return {backbone.checkpoint.peft_target(owner): each for owner, each in ids.items()}


def exports_hf_folder(backbone: Backbone) -> bool:
    """If not, only one of torchtune's checkpointers knows the format."""
    if not isinstance(weights := backbone.settings.weights, CheckpointerWeights):
        return True
    file = weights.folder / "config.json"
    reads_hf = weights.block["_component_"].endswith(("FullModelHFCheckpointer", "VocabCheckedCheckpointer"))
    return reads_hf and file.is_file() and read_json(file).get("model_type") in FAMILIES


def _write_through_checkpointer(
    weights: CheckpointerWeights, dtype: torch.dtype, folder: Path, named: NamedTensors
) -> None:
    """Only the checkpointer knows this format, so it writes the merged weights as a stock recipe would.

    It overwrites whatever is in its `output_dir`, so it gets an empty one.
    """
    merged = {name: x.cpu() for name, x in named}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        checkpointer = instantiate(weights.key, weights.block | {"output_dir": scratch})
        checkpointer.load_checkpoint()  # This is how it learns which file each tensor belongs in.
        checkpointer.save_checkpoint({"model": merged}, epoch=0)
        for path in list((Path(scratch) / _EPOCH).iterdir()):
            path.rename(folder / path.name)
    # It copies the source's files, of which the card describes another model, and the config another dtype.
    for name in ("README.md", MANIFEST):
        (folder / name).unlink(missing_ok=True)
    if (config_file := folder / "config.json").is_file():
        write_json(config_file, _with_dtype(read_json(config_file), dtype))


def _write_folders(output_dir: Path, folders: Sequence[_Folder], world: World) -> list[Path]:
    """Every rank calls it, and rank 0 writes."""
    for name, write, tensors in folders:
        if world.is_main:
            with atomic_folder(output_dir / name, _HINT) as draft:
                write(draft, tensors)
        for _ in tensors:  # The other ranks only take part in the gathers.
            pass
        world.barrier()
    return [output_dir / folder.name for folder in folders]


def write_shards(folder: Path, named: NamedTensors) -> None:
    shards: list[list[str]] = []
    total = 0
    for batch in in_batches(named, _SHARD_BYTES):
        save_file(batch, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(batch))
        total += sum(tensor.nbytes for tensor in batch.values())
    count = len(shards)
    files = (
        [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
        if count > 1
        else ["model.safetensors"]
    )
    for number, file in enumerate(files):
        (folder / str(number)).rename(folder / file)
    if count > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        write_json(
            folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": places}
        )


class _TokenIds(NamedTuple):
    ends: list[int]  # every token that ends an answer; first, the one that the student was trained to write
    pad: int | None


def copy_tokenizer(source: Path, folder: Path) -> None:
    copy_matching(source, _TOKENIZER_FILES, folder)
    if (source / _NAMED_TEMPLATES).is_dir():
        (folder / _NAMED_TEMPLATES).mkdir()
        copy_matching(source / _NAMED_TEMPLATES, ["*.jinja"], folder / _NAMED_TEMPLATES)


def _write_tokenizer(folder: Path, source: Path, tokenizer: Tokenizer, trained_on_chats: bool) -> _TokenIds:
    """`source` is the student's folder, which serves if the run used one of torchtune's tokenizers."""
    source = Path(tokenizer.hf.name_or_path) if isinstance(tokenizer, HFTokenizer) else source
    copy_tokenizer(source, folder)
    config_file, template_file = folder / "tokenizer_config.json", folder / "chat_template.jinja"
    config = read_json(config_file) if config_file.is_file() else {}
    tokens, ids = dict[str, str](), _TokenIds([], None)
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


def _special_tokens(tokenizer: HFTokenizer, learned_template: bool) -> tuple[dict[str, str], _TokenIds]:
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
    return changed, _TokenIds(ends, vocabulary.get(tokens.get("pad_token", hf.pad_token)))


def _write_model_config(folder: Path, source: Path, dtype: torch.dtype, tied: bool, ids: _TokenIds) -> None:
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
    config = _with_dtype(config, dtype) | {"tie_word_embeddings": tied}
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


def _with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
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
