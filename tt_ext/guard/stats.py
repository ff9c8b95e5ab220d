"""The guard's counts of what it has done. Checkpoints store them."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class GuardStats:
    faults: dict[str, int] = field(default_factory=dict)  # by component
    switched_off: list[str] = field(default_factory=list)
    streak: int = 0  # skipped steps in a row
    skipped: int = 0
    recovered: int = 0
    unsupervised: int = 0
    updates: int = 0  # that the weights hold now
    rollbacks: int = 0
    rollbacks_at_stop: int = 0  # A run that is resumed after a stop gets `max_rollbacks` anew.

    def to_json(self) -> dict[str, Any]:
        return {
            "faults": dict(self.faults),
            "switched_off": list(self.switched_off),
            "streak": self.streak,
            "skipped": self.skipped,
            "recovered": self.recovered,
            "unlabelled": self.unsupervised,
            "updates": self.updates,
            "rollbacks": self.rollbacks,
            "rollbacks_at_stop": self.rollbacks_at_stop,
        }

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "GuardStats":
        return cls(
            faults=dict(record["faults"]),
            switched_off=list(record["switched_off"]),
            streak=record["streak"],
            skipped=record["skipped"],
            recovered=record["recovered"],
            unsupervised=record["unlabelled"],
            updates=record["updates"],
            rollbacks=record["rollbacks"],
            rollbacks_at_stop=record.get("rollbacks_at_stop", 0),
        )
