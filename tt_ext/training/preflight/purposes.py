"""How the commands differ in what they ask of `build_run`."""

from dataclasses import dataclass
from typing import Literal

from tt_ext.checkpoint.resume_point import ResumePoint
from tt_ext.data.identity import DataIdentity


@dataclass(frozen=True)
class Purpose:
    checks: tuple[str, ...]  # in order; `Preflight` has a method for each
    # "shapes" shards the models, but leaves them on the meta device.
    load: Literal["weights", "shapes", "nothing"]
    ignores_cache: bool = False  # The teacher is live, whatever `teacher_cache` says.
    uses_training_data: bool = True
    pins_revisions: bool = True
    checks_files: bool = False  # The "models" check also runs the "files" check.
    may_share_weights: bool = False  # A LoRA student's base weights may serve as the teacher.
    # Otherwise `fp8_matmul` is only checked. A replay takes its mode from the incident.
    uses_fp8: bool = False


TRAINING = Purpose(
    (
        "logger",
        "models",
        "vocabulary",
        "server",
        "files",
        "loss",
        "disk",
        "memory",
        "data",
        "resume",
        "train_tokens",
        "attention",
    ),
    "weights",
    may_share_weights=True,
    uses_fp8=True,
)
CHECKING = Purpose(
    ("logger", "models", "vocabulary", "server", "loss", "attention", "disk", "data"),
    "nothing",
    checks_files=True,
    may_share_weights=True,
)
# The cache builder loads the teacher itself, and only if part of the cache is missing.
CACHING = Purpose(
    ("models", "vocabulary", "server", "files", "loss", "data", "teacher_attention"),
    "nothing",
    ignores_cache=True,
)
EVALUATION = Purpose(
    ("models", "vocabulary", "server", "files", "loss", "data", "attention"),
    "weights",
    uses_training_data=False,
)
# An incident's config has its revisions pinned already, and the planner must work with no network.
REPLAY = Purpose(
    ("models", "server", "loss", "attention"), "weights", pins_revisions=False, may_share_weights=True
)
PLANNING = Purpose(
    ("models", "loss"),
    "shapes",
    ignores_cache=True,
    pins_revisions=False,
    may_share_weights=True,
    uses_fp8=True,
)


@dataclass(frozen=True)
class Recorded:
    """Choices that an earlier run made, and that this one must keep. None leaves the choice open."""

    seed: int | None = None
    revisions: dict[str, str] | None = None
    train_token_ids: list[int] | None = None
    shared_vocab_size: int | None = None  # for a replay, which has no tokenizer to find it with
    injected_into: list[str] | None = None  # for a replay: the documents that `guard.inject` poisoned
    attention: dict[str, str] | None = None  # the back end's name for "student" and "teacher"
    gpu: str | None = None  # the GPU for which those were chosen. None keeps them on any GPU.
    data: DataIdentity | None = None  # It keeps the rows that the run held out held out.
    checkpoint: ResumePoint | None = None

    @classmethod
    def of(cls, checkpoint: ResumePoint | None) -> "Recorded":
        if checkpoint is None:
            return cls()
        run = checkpoint.state["run"]
        # Format version 1 records only the seed.
        return cls(
            seed=run["seed"],
            revisions=run.get("revisions"),
            train_token_ids=run.get("train_token_ids", []),
            attention=run.get("attention"),
            gpu=run.get("gpu", "CPU"),
            data=checkpoint.data,
            checkpoint=checkpoint,
        )


NOTHING_RECORDED = Recorded()
