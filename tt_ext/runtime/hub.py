"""From a hub id or a path to a model folder on this disk."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from huggingface_hub import constants, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import disable_progress_bars

from tt_ext.errors import UserError, first_line

_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")

# The commit that each (hub id, revision) first resolved to, kept because a branch may move during the run.
_commits: dict[tuple[str, str | None], str] = {}
# The downloads that are running: each one's hub id, and the folders that it writes to.
_downloads: list[tuple[str, list[Path]]] = []


def looks_like_hub_id(source: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) is not None


def is_gguf(source: object) -> bool:
    return str(source).lower().endswith(".gguf") and not Path(str(source)).expanduser().is_dir()


def is_hub_model(source: str) -> bool:
    return looks_like_hub_id(source) and not is_gguf(source) and not Path(source).expanduser().exists()


def model_folder(source: str, weights: bool = False, revision: str | None = None) -> Path:
    """The folder with the model's config and tokenizer; with `weights`, its tensors too."""
    commit = resolved_revision(source, revision)
    if commit is None:
        return Path(source).expanduser().resolve()
    if not weights:
        return download_files(source, commit, _SMALL_FILES)
    folder = download_files(source, commit, (*_SMALL_FILES, "model*.safetensors"))
    if any(folder.glob("model*.safetensors")):
        return folder
    return download_files(source, commit, (*_SMALL_FILES, "pytorch_model*.bin"))


def resolved_revision(source: str, revision: str | None = None) -> str | None:
    """The commit hash of a branch, tag or commit, the same for this whole process. None for a local folder."""
    path = Path(source).expanduser()
    if path.is_dir():
        if revision is not None:
            raise UserError(
                f"'{source}' is a local folder, so it has no revision '{revision}'. "
                "Give a hub id, or set that block's revision to null."
            )
        return None
    if is_gguf(source):
        raise UserError(f"'{source}' is a GGUF file, which can only be the teacher, with a teacher_url.")
    if not is_hub_model(source):
        raise UserError(f"'{source}' is neither a model folder nor a hub id (owner/name). Check the path.")
    if (source, revision) not in _commits:
        _commits[source, revision] = current_commit(source, revision)
    return _commits[source, revision]


def current_commit(repo: str, revision: str | None) -> str:
    """The commit that a revision points to now. Offline, it is the one recorded in the hub cache."""
    # `__wrapped__` bypasses functools.cache. The hub client names each snapshot folder after its commit.
    return download_files.__wrapped__(repo, revision, _SMALL_FILES).name


def downloaded_folder(source: str, revision: str | None = None) -> Path | None:
    """The model's folder if it is on this disk already. It makes no network request."""
    if (path := Path(source).expanduser()).is_dir():
        return path.resolve()
    if not looks_like_hub_id(source):
        return None
    config = try_to_load_from_cache(
        source, "config.json", revision=_commits.get((source, revision), revision)
    )
    return Path(config).parent if isinstance(config, str) else None


@contextmanager
def downloading(repo: str, repo_type: str = "model", *other_folders: Path) -> Iterator[None]:
    """Marks work that writes to the repository's folder in the hub cache, or to `other_folders`, until it ends."""
    folder = Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=repo, repo_type=repo_type)
    _downloads.append(download := (repo, [folder / "blobs", *other_folders]))
    try:
        yield
    finally:
        _downloads.remove(download)


def running_download() -> tuple[str, set[tuple[Path, int, int]]] | None:
    """For the watchdog's thread: the hub id, and a value that changes whenever more data reaches the disk.

    It looks at the files, since the client may be waiting for another process that downloads the same ones.
    """
    for repo, folders in _downloads[-1:]:
        files = set()
        for file in (
            Path(root, name) for top in folders for root, _, names in os.walk(top) for name in names
        ):
            with suppress(OSError):  # The client renames a file when it is complete.
                files.add((file, file.stat().st_size, file.stat().st_mtime_ns))
        return repo, files
    return None


@functools.cache
def download_files(repo: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    try:
        # Show a progress bar only for the weights.
        with downloading(repo), disable_progress_bars() if patterns == _SMALL_FILES else nullcontext():
            return Path(
                snapshot_download(
                    repo,
                    revision=revision,
                    allow_patterns=list(patterns),
                    ignore_patterns=["*/*"],
                    # Some versions of the client otherwise list the files of a commit, even offline.
                    local_files_only=constants.HF_HUB_OFFLINE,
                )
            )
    except GatedRepoError as error:
        raise UserError(
            f"{repo} is gated. Accept its licence at https://huggingface.co/{repo}, then run `hf auth login`."
        ) from error
    except RevisionNotFoundError as error:
        raise UserError(
            f"{repo} has no revision '{revision}'. Set `revision` to a branch, a tag or a commit hash from "
            f"https://huggingface.co/{repo}/commits."
        ) from error
    except Exception as error:  # The hub client lets its HTTP library's own errors through.
        wanted = "it" if revision is None else f"its revision '{revision}'"
        raise UserError(
            f"'{repo}' is not a local folder, and the hub did not return {wanted}: {first_line(error)}.\n"
            "Check the name and the connection; for a private model run `hf auth login`."
        ) from error
