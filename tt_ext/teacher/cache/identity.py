"""What a teacher cache was made from, so that a mismatch can be named."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from tt_ext.config.adapter_source import is_adapter_folder
from tt_ext.config.schema import Config
from tt_ext.errors import UserError
from tt_ext.models.adapters import PeftAdapter
from tt_ext.models.digests import file_fingerprint
from tt_ext.models.weights import HFWeights
from tt_ext.utils.files import read_json
from tt_ext.utils.hub import downloaded_folder, is_gguf, looks_like_hub_id

_NO_EFFECT = ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache")


def teacher_identity(config: Config) -> dict[str, Any]:
    """Uses only what is on this disk, since training from a cache must not need the teacher's files."""
    block = config.teacher_model
    source = str(block.get("source") or (config.teacher_checkpointer or {}).get("checkpoint_dir"))
    adapter = _downloaded_adapter(source, block.get("revision"))
    settings = weights = adapter_fingerprint = folder = None
    if is_gguf(source):
        with suppress(OSError):
            weights = file_fingerprint(Path(source).expanduser())
    elif adapter is None:
        folder = downloaded_folder(source, block.get("revision"))
    else:
        with suppress(UserError):  # The adapter's tensors, or its base model, may not be on this disk.
            adapter_fingerprint = adapter.fingerprint
            folder = downloaded_folder(adapter.base[0], block.get("base_revision") or adapter.base[1])
    if folder is not None:
        if (folder / "config.json").is_file():
            settings = {k: v for k, v in read_json(folder / "config.json").items() if k not in _NO_EFFECT}
        with suppress(UserError):
            weights = HFWeights(str(folder)).fingerprint
    if weights and adapter:
        weights = adapter.fingerprint_on(weights)
    name = str(Path(source).resolve()) if Path(source).exists() else source
    return {
        "name": name,
        "revision": block.get("revision"),
        "config": settings,
        "weights": weights,
        "quantize": block.get("quantize"),
        "adapter": adapter_fingerprint,
    }


def _downloaded_adapter(source: str, revision: str | None) -> PeftAdapter | None:
    folder = downloaded_folder(source, revision)
    if folder is None and looks_like_hub_id(source):
        file = try_to_load_from_cache(source, "adapter_config.json", revision=revision)
        folder = Path(file).parent if isinstance(file, str) else None
    return PeftAdapter(str(folder)) if folder is not None and is_adapter_folder(folder) else None


def teacher_differences(stored: dict[str, Any], now: dict[str, Any]) -> list[str]:
    found = []
    if stored.get("adapter") and now["adapter"] and stored["adapter"] != now["adapter"]:
        found.append(
            f"the teacher: it holds {stored['name']}, and the adapter {now['name']} has other weights"
        )
    elif stored["weights"] and now["weights"]:
        if stored["weights"] != now["weights"]:
            found.append(f"the teacher: it holds {stored['name']}, and {now['name']} has other weights")
    elif stored["name"] not in (now["name"], str(Path(now["name"]).resolve())):
        found.append(f"the teacher: it holds {stored['name']}, not {now['name']}")
    elif _is_commit(now["revision"]) and stored.get("revision") not in (None, now["revision"]):
        # The cache records a commit. Without the weights, a branch or tag cannot be compared with it.
        found.append(f"teacher_model.revision: it was {stored['revision']}, and is {now['revision']}")
    if not found and stored["config"] and now["config"] and stored["config"] != now["config"]:
        keys = sorted(
            k for k in stored["config"] | now["config"] if stored["config"].get(k) != now["config"].get(k)
        )
        found.append(f"the teacher's config.json: {', '.join(keys)}")
    if stored["quantize"] != now["quantize"]:
        found.append(f"teacher_model.quantize: it was {stored['quantize']}, and is {now['quantize']}")
    return found


def _is_commit(revision: str | None) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision or "") is not None
