"""From a hub id or a path to a model folder on this disk."""

import functools
import re
from contextlib import nullcontext
from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError
from huggingface_hub.utils import disable_progress_bars

from tt_ext.errors import UserError, first_line

_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")


def looks_like_hub_id(source: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) is not None


def model_folder(source: str, weights: bool = False) -> Path:
    """The folder with the model's config and tokenizer; with `weights`, its tensors too."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists() or not looks_like_hub_id(source):
        raise UserError(f"'{source}' is neither a model folder nor a hub id (owner/name). Check the path.")
    if not weights:
        return _download(source, _SMALL_FILES)
    folder = _download(source, (*_SMALL_FILES, "model*.safetensors"))
    if any(folder.glob("model*.safetensors")):
        return folder
    return _download(source, (*_SMALL_FILES, "pytorch_model*.bin"))


def downloaded_folder(source: str) -> Path | None:
    """The model's folder if it is on this disk already. Asks no server."""
    if (path := Path(source).expanduser()).is_dir():
        return path.resolve()
    config = try_to_load_from_cache(source, "config.json") if looks_like_hub_id(source) else None
    return Path(config).parent if isinstance(config, str) else None


@functools.cache
def _download(repo: str, patterns: tuple[str, ...]) -> Path:
    try:
        # A bar for the weights only.
        with disable_progress_bars() if patterns == _SMALL_FILES else nullcontext():
            return Path(snapshot_download(repo, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
    except GatedRepoError as error:
        raise UserError(
            f"{repo} is gated. Accept its licence at https://huggingface.co/{repo}, then run `hf auth login`."
        ) from error
    except Exception as error:  # The hub client lets its HTTP library's own errors through.
        raise UserError(
            f"'{repo}' is no folder here, and the hub did not give it: {first_line(error)}.\n"
            "Check the name and the connection; for a private model run `hf auth login`."
        ) from error
