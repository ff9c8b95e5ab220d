"""Selects the first attention back end that passes the probe, and caches that choice on disk."""

import dataclasses
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash

from tt_ext.attention.candidates import SDPA, AttentionSpec, BackendCandidate, candidates
from tt_ext.attention.probe import probe
from tt_ext.config.schema import AttentionConfig
from tt_ext.errors import UserError
from tt_ext.utils import files
from tt_ext.utils.device import gpu_info, versions


@dataclass(frozen=True)
class Choice:
    candidate: BackendCandidate
    reason: str

    def __str__(self) -> str:
        return f"{self.candidate.name}, since {self.reason}"


class NoUsableBackend(UserError):
    def __init__(self, backend: str, failures: str) -> None:
        super().__init__(f"attention.backend is {backend}, but {failures}. Set it to auto.")
        self.backend, self.failures = backend, failures

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.backend, self.failures)  # Errors are pickled on their way to other ranks.


def choose(spec: AttentionSpec, device: torch.device, settings: AttentionConfig) -> Choice:
    """Uses no collectives, so ranks with different GPUs each choose for themselves."""
    gpu = gpu_info(device)
    backends = candidates(spec, gpu, settings)
    if backends == [SDPA]:
        return Choice(
            SDPA, "attention.backend asks for it" if settings.backend == "sdpa" else "this is a CPU"
        )
    key = repr((gpu, versions(device), spec, backends))
    file = files.cache_root() / "attention" / f"{xxhash.xxh3_128_hexdigest(key.encode())}.json"
    if cached := _load_choice(file, backends):
        return cached
    failures: list[str] = []
    for candidate in backends:
        failure = candidate.unsupported_reason(spec, gpu)
        if failure is None and candidate != SDPA:  # SDPA is the probe's reference.
            failure = probe(candidate.backend(spec.dtype), spec, device)
        if failure is None:
            passed = f"it passed the probe on {gpu.name if gpu else 'the CPU'} at head dim {spec.head_dim}"
            choice = Choice(candidate, "; ".join(failures) or passed)
            _save_choice(file, choice, backends)
            return choice
        failures.append(f"{candidate.name} failed ({failure})")
    raise NoUsableBackend(settings.backend, "; ".join(failures))


def _load_choice(file: Path, backends: list[BackendCandidate]) -> Choice | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads(file.read_bytes())
        return Choice(backends[record["index"]], f"{record['reason']} (cached in {file})")
    return None


def _save_choice(file: Path, choice: Choice, backends: list[BackendCandidate]) -> None:
    # If the cache is read-only or another rank is writing, the next run probes again.
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        record = {"index": backends.index(choice.candidate), "reason": choice.reason}
        files.write_json(file, record | {"chosen": dataclasses.asdict(choice.candidate)})
