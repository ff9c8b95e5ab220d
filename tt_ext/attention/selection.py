"""Goes down the ladder until a rung passes the probe, and remembers where it stopped."""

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
from tt_ext.utils import device as machine
from tt_ext.utils import files


@dataclass(frozen=True)
class Choice:
    candidate: BackendCandidate
    reason: str

    def __str__(self) -> str:
        return f"{self.candidate.name}, since {self.reason}"


def choose(heads: AttentionSpec, device: torch.device, settings: AttentionConfig) -> Choice:
    """Uses no collective, so ranks on unlike GPUs each get their own answer."""
    gpu = machine.gpu_info(device)
    backends = candidates(heads, gpu, settings)
    if backends == [SDPA]:
        return Choice(
            SDPA, "attention.backend asks for it" if settings.backend == "sdpa" else "this is a CPU"
        )
    key = repr((gpu, machine.versions(device), heads, backends))
    file = files.cache_root() / "attention" / f"{xxhash.xxh3_128_hexdigest(key.encode())}.json"
    if remembered := _recall(file, backends):
        return remembered
    failures: list[str] = []
    for candidate in backends:
        failure = candidate.unsupported_reason(heads, gpu)
        if failure is None and candidate != SDPA:
            failure = probe(candidate.backend(heads.dtype), heads, device)
        if failure is None:
            passed = f"it passed the probe on {gpu.name if gpu else 'the CPU'} at head dim {heads.dim}"
            choice = Choice(candidate, "; ".join(failures) or passed)
            _remember(file, choice, backends)
            return choice
        failures.append(f"{candidate.name} failed ({failure})")
    raise UserError(f"attention.backend is {settings.backend}, but {'; '.join(failures)}. Set it to auto.")


def _recall(file: Path, backends: list[BackendCandidate]) -> Choice | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads(file.read_bytes())
        return Choice(backends[record["rung"]], f"{record['reason']} (remembered in {file})")
    return None


def _remember(file: Path, choice: Choice, backends: list[BackendCandidate]) -> None:
    with suppress(OSError):  # A read-only cache, or another rank's write, only costs a probe next time.
        file.parent.mkdir(parents=True, exist_ok=True)
        record = {"rung": backends.index(choice.candidate), "reason": choice.reason}
        files.write_json(file, record | {"chosen": dataclasses.asdict(choice.candidate)})
