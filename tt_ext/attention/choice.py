"""Goes down the ladder until a rung passes the probe, and remembers where it stopped."""

import dataclasses
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash

from tt_ext.attention.ladder import SDPA, Heads, Rung, ladder
from tt_ext.attention.probe import probe
from tt_ext.config.schema import AttentionConfig
from tt_ext.errors import UserError
from tt_ext.runtime import files, machine


@dataclass(frozen=True)
class Choice:
    rung: Rung
    reason: str

    def __str__(self) -> str:
        return f"{self.rung.name}, since {self.reason}"


def choose(heads: Heads, device: torch.device, settings: AttentionConfig) -> Choice:
    """Uses no collective, so ranks on unlike GPUs each get their own answer."""
    card = machine.card_of(device)
    rungs = ladder(heads, card, settings)
    if rungs == [SDPA]:
        return Choice(
            SDPA, "attention.backend asks for it" if settings.backend == "sdpa" else "this is a CPU"
        )
    key = repr((card, machine.versions(device), heads, rungs))
    file = files.cache_root() / "attention" / f"{xxhash.xxh3_128_hexdigest(key.encode())}.json"
    if remembered := _recall(file, rungs):
        return remembered
    failures: list[str] = []
    for rung in rungs:
        failure = rung.obstacle(heads, card)
        if failure is None and rung != SDPA:
            failure = probe(rung.backend(heads.dtype), heads, device)
        if failure is None:
            passed = f"it passed the probe on {card.name if card else 'the CPU'} at head dim {heads.dim}"
            choice = Choice(rung, "; ".join(failures) or passed)
            _remember(file, choice, rungs)
            return choice
        failures.append(f"{rung.name} failed ({failure})")
    raise UserError(f"attention.backend is {settings.backend}, but {'; '.join(failures)}. Set it to auto.")


def _recall(file: Path, rungs: list[Rung]) -> Choice | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads(file.read_bytes())
        return Choice(rungs[record["rung"]], f"{record['reason']} (remembered in {file})")
    return None


def _remember(file: Path, choice: Choice, rungs: list[Rung]) -> None:
    with suppress(OSError):  # A read-only cache, or another rank's write, only costs a probe next time.
        file.parent.mkdir(parents=True, exist_ok=True)
        record = {"rung": rungs.index(choice.rung), "reason": choice.reason}
        files.write_json(file, record | {"chosen": dataclasses.asdict(choice.rung)})
