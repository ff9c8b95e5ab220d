"""What "the same model" means to caches, checkpoints, incidents, evaluation and servers.

Two models are the same if their weights, adapter, config and quantization are, wherever their files lie.
"""

import copy
import dataclasses
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from tt_ext.config import components
from tt_ext.config.blocks import ModelConfig
from tt_ext.config.schema import Component
from tt_ext.config.sources import is_adapter_folder
from tt_ext.errors import UserError
from tt_ext.models import digests
from tt_ext.models.adapters import AdaptedWeights, PeftAdapter
from tt_ext.models.weights import CheckpointerWeights, HFWeights, Weights, gguf_parts
from tt_ext.runtime import files
from tt_ext.runtime.hub import downloaded_folder, is_gguf, looks_like_hub_id
from tt_ext.runtime.world import World

# The fields of config.json that do not change a model's logits.
_NO_EFFECT = re.compile(
    r"_.*|.*(_version|_token_id|dropout|drop)|(torch_)?dtype|architectures|auto_map|initializer_range"
    r"|output_(attentions|hidden_states|router_logits)|pretraining_tp|transformers\.js_config|use_cache"
)
_ROPE_OF_ANY_LENGTH = ("default", "linear", "llama3", "yarn")  # The others scale with the context length.
_FIELDS_SHOWN = 5
_HARMLESS_BUILDER_ARGUMENTS = ("max_seq_len", "attention_backend", "kernel_options")


@dataclass(frozen=True)
class ModelIdentity:
    """A field is None if it is not known: the files were not on this disk, or an earlier release stored less."""

    name: str | None = None  # a hub id or an absolute path
    revision: str | None = None
    digest: str | None = None  # of every value of the weights; for an adapter, of its base model's
    adapter: str | None = None  # the digest of the adapter, if it is one
    config: dict[str, Any] | None = None  # config.json
    builder: dict[str, Any] | None = None  # the arguments of a torchtune builder, if one builds it
    quantize: str | None = None  # the scheme, or "none"
    # All that releases up to 0.2 knew of the weights: `Weights.fingerprint`, or a hash of a served teacher's head.
    fingerprint: str | None = None
    head: str | None = None
    # Of the files that were read. It saves reading them again, and is never compared.
    stamp: str | None = None

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any] | str) -> "ModelIdentity":
        """Also reads what releases up to 0.2 stored: a bare fingerprint, or the `teacher` of a cache."""
        if isinstance(stored, str):
            return cls(head=stored) if stored.startswith("head ") else cls(fingerprint=stored)
        if "weights" in stored:
            stored = stored | {"fingerprint": stored["weights"], "quantize": stored["quantize"] or "none"}
        return cls(**{field.name: stored.get(field.name) for field in dataclasses.fields(cls)})

    def differences(self, now: "ModelIdentity", role: str, key: str | None = None) -> list[str]:
        """How `now` differs from this stored identity, a phrase each. Empty if they are the same model."""
        key = key or ("model" if role == "student" else "teacher_model")
        if other := self._other_weights(now, key):
            found = [f"the {role}: {other}"]
        else:
            found = []
            if self.config and now.config and (fields := _config_changes(self.config, now.config)):
                found.append(f"the {role}'s config.json: {fields}")
            if self.builder and now.builder and (fields := _changes(self.builder, now.builder)):
                found.append(f"the {role}'s builder: {fields}")
            # torchtune's checkpointers reorder the rows of q and k, so the trained tensors would not fit.
            if role == "student" and self.digest and bool(self.builder) != bool(now.builder):
                found.append(f"{key}._component_: only one of the two is a builder with a checkpointer")
        if self.quantize and now.quantize and self.quantize != now.quantize:
            found.append(f"{key}.quantize: it was {self.quantize}, and is {now.quantize}")
        return found

    def _other_weights(self, now: "ModelIdentity", key: str) -> str | None:
        """By the most exact evidence that both sides have."""
        was = f"it was {self.name}, and " if self.name not in (None, now.name) else ""
        if self.adapter and now.adapter and self.adapter != now.adapter:
            return f"{was}the adapter {now.name} has other weights"
        if self.digest and now.digest and bool(self.adapter) != bool(now.adapter):
            return f"{was}{now.name} {'is an adapter' if now.adapter else 'lacks the adapter'}"
        subject = f"the base model of {now.name}" if self.adapter and now.adapter else now.name
        for field in ("digest", "fingerprint", "head"):
            if getattr(self, field) and getattr(now, field):
                is_same = getattr(self, field) == getattr(now, field)
                return None if is_same else f"{was}{subject} has other weights"
        if self.name and now.name and self.name not in (now.name, str(Path(now.name).resolve())):
            return f"it was {self.name}, and is {now.name}"
        # Without the weights, a branch or a tag cannot be compared with a commit.
        if _is_commit(self.revision) and _is_commit(now.revision) and self.revision != now.revision:
            return f"{key}.revision was {self.revision}, and is {now.revision}"
        return None


def identify(
    config: ModelConfig,
    world: World,
    weights: Weights | None = None,
    known: ModelIdentity | None = None,
) -> ModelIdentity:
    """Every rank calls it, and rank 0 reads the files.

    Args:
        weights: those of a model that runs here, which are downloaded if need be. With None, only what is on this
            disk is used, since a cached or served teacher must not need its files.
        known: a stored identity. If the files are still the ones that it was taken from, they are not read, even
            on a machine whose `TT_EXT_CACHE` is empty.
    """
    with world.watchdog.paused():
        return world.on_main(lambda: _identify(config, weights, known))


def builder_identity(block: Component) -> dict[str, Any]:
    """For a torchtune builder: its arguments, with their defaults filled in."""
    arguments = dict(block)
    builder = arguments.pop("_component_")
    builder = arguments.pop("builder", builder)  # tt_ext.attention.device_aware wraps the real one.
    defaults: dict[str, Any] = {
        name: parameter.default
        for name, parameter in components.parameters("model", {"_component_": builder}).items()
        if isinstance(parameter.default, bool | int | float | str | None)
    }
    identity: dict[str, Any] = {"model._component_": builder.rpartition(".")[2]}
    for name, value in (defaults | arguments).items():
        if name not in _HARMLESS_BUILDER_ARGUMENTS and not name.endswith("dropout"):
            identity[f"model.{name}"] = sorted(value) if name == "lora_attn_modules" else value
    return identity


def _identify(config: ModelConfig, weights: Weights | None, known: ModelIdentity | None) -> ModelIdentity:
    block, checkpointer = config.component, config.checkpointer
    stock = (
        None
        if block.get("source") or not checkpointer
        else CheckpointerWeights(config.checkpointer_key, checkpointer)
    )
    source = stock.label if stock else str(block.get("source"))
    path = Path(source).expanduser()
    identity = ModelIdentity(
        name=str(path.resolve()) if path.exists() else source,
        revision=block.get("revision"),
        builder=json.loads(files.to_json(builder_identity(block))) if stock else None,
        quantize=block.get("quantize") or "none",
    )
    if weights is not None:
        return _with_weights(_with_config(identity, weights.folder), weights, known)
    try:
        if is_gguf(source):
            return _with_files(identity, gguf_parts(path), [], lambda: digests.file_fingerprint(path), known)
        folder = downloaded_folder(source, identity.revision)
        if adapter := _downloaded_adapter(source, identity.revision):
            identity = replace(identity, adapter=_digest_of_adapter(adapter))
            folder = downloaded_folder(adapter.base[0], block.get("base_revision") or adapter.base[1])
        if folder is not None:
            identity, base = _with_config(identity, folder), HFWeights(str(folder))
            paths = stock.files if stock and stock.files else base.files
            return _with_files(
                identity, paths, _files_of(adapter), lambda: _fingerprint(base, adapter), known
            )
    except digests.ChangedWhileRead:
        raise
    except UserError:
        pass  # Any of the files may be absent. What was found before that is kept.
    return identity


def _with_config(identity: ModelIdentity, folder: Path) -> ModelIdentity:
    file = folder / "config.json"
    return replace(identity, config=_without_no_effect(files.read_json(file))) if file.is_file() else identity


def _with_weights(identity: ModelIdentity, weights: Weights, known: ModelIdentity | None) -> ModelIdentity:
    if isinstance(weights, CheckpointerWeights):
        # Its fingerprint is of the converted tensors, so it is not the one that is cached for these files.
        paths = weights.files
        digest = (
            digests.digest_of_files(paths, weights.label) if paths else digests.digest_of_weights(weights)
        )
        return replace(identity, digest=digest, fingerprint=weights.fingerprint)
    adapter = weights.adapter if isinstance(weights, AdaptedWeights) else None
    identity = replace(identity, adapter=_digest_of_adapter(adapter) if adapter else None)
    return _with_files(identity, weights.files, _files_of(adapter), lambda: weights.fingerprint, known)


def _with_files(
    identity: ModelIdentity,
    paths: Sequence[Path],
    adapter_paths: Sequence[Path],
    fingerprint: Callable[[], str | None],
    known: ModelIdentity | None,
) -> ModelIdentity:
    every_path = [*paths, *adapter_paths]
    stamp = digests.stamp_of(every_path)
    if known is not None and known.stamp == stamp:
        return replace(identity, digest=known.digest, fingerprint=known.fingerprint, stamp=stamp)

    def read() -> dict[str, Any]:
        return {"digest": digests.digest_of_files(paths, str(identity.name)), "fingerprint": fingerprint()}

    return replace(identity, stamp=stamp, **digests.cached("model", every_path, read))


def _fingerprint(base: HFWeights, adapter: PeftAdapter | None) -> str | None:
    with suppress(UserError):  # A folder in Meta's format has none.
        return adapter.fingerprint_on(base.fingerprint) if adapter else base.fingerprint
    return None


def _digest_of_adapter(adapter: PeftAdapter) -> str:
    adapter.shapes  # noqa: B018 (downloads its tensors)
    return digests.cached("adapter", _files_of(adapter), lambda: {"digest": adapter.fingerprint})["digest"]


def _files_of(adapter: PeftAdapter | None) -> list[Path]:
    return (
        sorted([*adapter.folder.glob("adapter_model.*"), adapter.folder / "adapter_config.json"])
        if adapter
        else []
    )


def _downloaded_adapter(source: str, revision: str | None) -> PeftAdapter | None:
    folder = downloaded_folder(source, revision)
    if folder is None and looks_like_hub_id(source):
        file = try_to_load_from_cache(source, "adapter_config.json", revision=revision)
        folder = Path(file).parent if isinstance(file, str) else None
    return PeftAdapter(str(folder)) if folder is not None and is_adapter_folder(folder) else None


def _is_commit(revision: str | None) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision or "") is not None


def _without_no_effect(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: _without_no_effect(x) for name, x in value.items() if not _NO_EFFECT.fullmatch(str(name))}


def _config_changes(was: dict[str, Any], now: dict[str, Any]) -> str:
    """Both are read by today's transformers, since a model that it saves again gains defaults and new spellings."""
    if _without_no_effect(was) == _without_no_effect(now):
        return ""
    try:
        was, now = _with_defaults(was), _with_defaults(now)
    except Exception:  # A family that only a server knows, or one of the validators' own errors.
        was, now = _without_no_effect(was), _without_no_effect(now)
    before, after = dict(_flattened(was)), dict(_flattened(now))
    ropes = [x for name, x in (*before.items(), *after.items()) if name.endswith("rope_type")]
    if ropes and all(rope in _ROPE_OF_ANY_LENGTH for rope in ropes):
        before, after = (
            {name: x for name, x in fields.items() if name.rpartition(".")[2] != "max_position_embeddings"}
            for fields in (before, after)
        )
    return _changes(before, after)


def _with_defaults(fields: dict[str, Any]) -> dict[str, Any]:
    from transformers import CONFIG_MAPPING  # Slow to import, and configs seldom differ.

    config = CONFIG_MAPPING[fields["model_type"]].from_dict(copy.deepcopy(fields))
    return _without_no_effect(json.loads(config.to_json_string(use_diff=False)))


def _flattened(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif name != "type" or "rope_type" not in fields:  # `type` is its older spelling.
            yield f"{prefix}{name}", value


def _changes(was: dict[str, Any], now: dict[str, Any]) -> str:
    names = sorted(name for name in was | now if was.get(name) != now.get(name))
    phrases = [f"{name} was {was.get(name)}, and is {now.get(name)}" for name in names]
    shown = [phrase if len(phrase) < 120 else name for name, phrase in zip(names, phrases, strict=True)]
    more = [f"and {len(names) - _FIELDS_SHOWN} more"] if len(names) > _FIELDS_SHOWN else []
    return "; ".join(shown[:_FIELDS_SHOWN] + more)
