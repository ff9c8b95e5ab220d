"""Whether today's data is that of a recorded run: the same tokens, the same rows under changed rules, or other data.

Tokens depend on the rows, on the user's settings, and on tt_ext's rules for reading and labelling a row. A run records
the first two beside a digest of its tokens. If only the digest differs, the rules have changed.
"""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
import xxhash

from tt_ext.config.schema import DEFAULT_TEACHER
from tt_ext.config.secrets import safe_settings
from tt_ext.data.chat.teacher_view import TeacherRenderers
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.corpus import Corpus, PackedDataset
from tt_ext.data.loader import Cursor
from tt_ext.data.row_selection import Holdout
from tt_ext.data.samples import Tokenizer

# These say where something lies. What it holds is compared instead.
_PLACES = ("source", "revision", "data_files", "data_dir", "path", "merges_file")
_TOKENIZER = "the tokenizer or its chat template"
_LONGEST_VALUE = 60
_SHORTEST_START = 40  # characters that are compared of a plain text, which has no prompt


@dataclass(frozen=True)
class DataIdentity:
    """What run.json and each checkpoint record of the data. A field is None if the run did not record it."""

    tokens: str | None  # `PackedDataset.digest`
    packs: int | None  # of an epoch when the run began, for a `Cursor` that does not say
    row_count: int | None
    sources: list[str]
    settings: dict[str, Any]  # the user's, as far as they decide the tokens
    rows: str | None = None  # a hash of the rows as the sources hold them
    holdout: Holdout | None = None
    held_out_rows: str | None = None  # the same hash, of the rows that `holdout` gives
    held_out_tokens: str | None = None
    # The counts of run.json. They stand in for `rows` and `holdout`, which the first two releases did not record.
    summary: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    @property
    def tokenizers(self) -> str:
        """The hashes of all models' tokenizers and chat templates."""
        return " ".join(x for name, x in self.settings.items() if name.endswith("or its chat template"))

    @classmethod
    def of(
        cls,
        train: PackedDataset,
        held_out: Corpus | None,
        holdout: Holdout | None,
        settings: dict[str, Any],
        summary: Mapping[str, Any],
        recorded: "DataIdentity | None",
    ) -> "DataIdentity":
        corpus = train.corpus
        sizes = np.array([len(store.rows) for store in corpus.stores], dtype=np.uint64)
        return cls(
            train.digest,
            (recorded and recorded.packs) or len(train),
            summary["rows"],
            summary["sources"],
            settings,
            _hash(np.concatenate([sizes, corpus.content_hashes()])),
            holdout,
            _held_out_rows(holdout, corpus) if holdout else None,
            _hash(held_out.row_hashes()) if holdout and held_out else None,
            summary,
        )

    def has_other_tokenizer(self, tokenizer: Tokenizer) -> bool:
        return self.settings.get(_TOKENIZER) not in (None, _tokenizer_hash(tokenizer))

    def to_json(self) -> dict[str, Any]:
        stored = {key: value for key, value in vars(self).items() if key != "summary"}
        return stored | {"holdout": self.holdout and dataclasses.asdict(self.holdout)}

    @classmethod
    def from_run(
        cls, record: Mapping[str, Any], stored: Mapping[str, Any] | str | None = None
    ) -> "DataIdentity":
        """`record` is the content of run.json, or empty if that is lost. `stored` is a checkpoint's `data` entry.

        In the first two releases that entry is the digest of the tokens alone.
        """
        summary = record.get("data") or {}
        if fields := stored if isinstance(stored, Mapping) else summary.get("identity"):
            found = cls(**{**fields, "holdout": fields["holdout"] and Holdout(**fields["holdout"])})
        else:
            config = safe_settings(record["config"]) if summary else None
            settings = _config_settings(config, bool(summary.get("prompts"))) if config else {}
            if os.path.isfile(os.path.expanduser(settings.get("teacher_prompt") or "")):  # noqa: PTH111, PTH113
                del settings[
                    "teacher_prompt"
                ]  # The same setting gave the file's name then, and gives its text now.
            if os.path.isfile(os.path.expanduser(settings.get("teacher_prompt") or "")):  # noqa: PTH111, PTH113
                del settings["teacher_prompt"]  # Those releases took a file's name for the text.
            packs = summary.get("packs") or summary.get("documents")
            found = cls(
                None, packs, summary.get("rows"), summary.get("sources", []), settings, summary=summary
            )
        return dataclasses.replace(found, tokens=stored) if isinstance(stored, str) else found


@dataclass(frozen=True)
class Comparison:
    verdict: Literal["same", "changed_rules", "other"]
    # For "other", a clause that names the cause. For "changed_rules", the sentences that tell the user.
    message: str
    cursor: Cursor  # where to go on
    has_same_validation: bool = False  # Otherwise the earlier validation losses are no baseline for the next.


def compare(recorded: DataIdentity, now: DataIdentity, cursor: Cursor) -> Comparison:
    """Whether a run can go on from `cursor`. `now` must come from `prepare_data(..., recorded=recorded)`."""
    # The first two releases gave each epoch the mix of the first, which is the one that the digest covers.
    mix = now.summary.get("mix") or ()
    has_other_mix = cursor.packs is None and cursor.epoch > 0 and any(entry["left_out"] for entry in mix)
    place = dataclasses.replace(cursor, packs=cursor.packs or recorded.packs)
    if recorded.tokens == now.tokens and not has_other_mix:
        # The first two releases also validated on rows that are training rows.
        sizes = {each.summary.get("validation_documents") for each in (recorded, now)} - {None}
        return Comparison("same", "", place, len(sizes) == 1)
    if recorded.tokens != now.tokens and (
        cause := _other_rows(recorded, now) or _other_settings(recorded, now)
    ):
        return Comparison("other", cause, cursor)
    message = (
        f"{_same_rows(recorded)}, but this version of tt_ext gives them other tokens, labels or packs. The run goes "
        "on from its weights, its optimizer state and its place in the epoch, on today's labels."
    )
    if _has_lost_holdout(now):
        message += (
            " Which rows it held out can no longer be told, so it trains on all, and does not validate."
        )
    return Comparison("changed_rules", message, place)


def held_out_change(recorded: DataIdentity, now: DataIdentity) -> str | None:
    """Why `now` does not hold out the rows that the run did, as a clause. None if it does, or has no `holdout`.

    `now` must come from `prepare_data(..., recorded=recorded)`. Rows that the run did not hold out may have changed.
    """
    if now.holdout is None:
        return None
    if recorded.rows is None:
        if recorded.tokens == now.tokens:
            return None
        if cause := _other_rows(recorded, now):
            return cause
    if _has_lost_holdout(now):
        return "an earlier version of tt_ext dropped other rows than this one, so which it held out cannot be told"
    if recorded.rows is None:
        return _changed(recorded.settings, now.settings, "val_data")
    is_same = recorded.held_out_rows == now.held_out_rows or recorded.held_out_tokens == now.held_out_tokens
    if is_same and now.held_out_tokens is not None:
        return None
    return (
        _other_rows(recorded, now)
        or _other_settings(recorded, now)
        or "none of the rows that the run held out gives a document"
    )


def holdout_for(corpus: Corpus, fraction: float, recorded: DataIdentity | None) -> Holdout:
    """That of the recorded run if the rows that it held out are still in their places, and otherwise a new one."""
    if recorded is None or recorded.settings.get("val_data") != fraction:
        return Holdout.draw(corpus, fraction)
    rows = corpus.counts.rows
    if (holdout := recorded.holdout) is not None:
        if holdout.rows <= rows and _held_out_rows(holdout, corpus) == recorded.held_out_rows:
            return holdout
    elif recorded.row_count == rows:
        return Holdout.among(_candidates_of_old_run(corpus, recorded), rows, fraction)
    return Holdout.draw(corpus, fraction)


def _candidates_of_old_run(corpus: Corpus, recorded: DataIdentity) -> np.ndarray:
    """The rows that gave a document in a run that recorded only how many did. Empty if that cannot be told."""
    kept, summary, today = np.unique(corpus.source_rows), recorded.summary, corpus.counts.to_json()
    causes = ("too_long", "unsupervised", "bad", "marked_bad")
    dropped = sum(summary.get(cause, 0) for cause in causes)
    if recorded.settings.get("on_policy.fraction") == "0":
        dropped -= summary[
            "prompts"
        ]  # They are counted as unsupervised, but were dropped only after the draw.
    # These two count rows that were only shortened together with those that were dropped.
    partial = ("over_teacher_limit", "unpaired_answers")
    if any(summary.get(key) for key in partial):
        is_same = dropped == sum(today[cause] for cause in causes) and all(
            summary[k] == today[k] for k in partial
        )
        return kept if is_same else kept[:0]
    # The first release had no prompts: it dropped such rows.
    choices = (
        kept if "prompts" in summary else np.unique(corpus.answered().source_rows),
        np.arange(summary["rows"]),
    )
    return next((rows for rows in choices if len(rows) == summary["rows"] - dropped), kept[:0])


def settings_of(
    config: Mapping[str, Any], tokenizer: Tokenizer, teachers: TeacherRenderers, has_prompts: bool
) -> dict[str, Any]:
    """What the user chose that decides the tokens, from the config as it is stored. Files are named by a hash."""
    settings = _config_settings(config, has_prompts)
    settings[_TOKENIZER] = own = _tokenizer_hash(tokenizer)
    for name, teacher in teachers.by_name.items():
        whose = "the teacher's" if name == DEFAULT_TEACHER else f"the teacher {name}'s"
        settings[f"{whose} tokenizer or its chat template"] = (
            own if teacher.tokenizer is tokenizer else _tokenizer_hash(teacher.tokenizer)
        )
        if context := teacher.pairing.max_positions:
            settings[f"{whose} context"] = min(context, tokenizer.max_seq_len or context)
    stored: dict[str, Any] = json.loads(json.dumps(settings, default=str))
    return stored


def _config_settings(config: Mapping[str, Any], has_prompts: bool) -> dict[str, Any]:
    blocks = config["dataset"] if isinstance(config["dataset"], list) else [config["dataset"]]
    settings = {"tokenizer": _options(config["tokenizer"])}
    settings |= {"dataset" + f"[{n}]" * (len(blocks) > 1): _options(block) for n, block in enumerate(blocks)}
    fraction = None if isinstance(config.get("val_data"), str | dict) else config.get("val_data")
    others = {"val_data": fraction} | {
        key: config.get(key) or None for key in ("teacher_prompt", "teacher_alignment")
    }
    for name, block in config.get("teachers", {}).items():
        others |= {f"teachers.{name}.{key}": block[key] or None for key in ("prompt", "alignment")}
    if has_prompts:
        on_policy = config["on_policy"]
        share = on_policy["fraction"] * (1 - on_policy.get("start", 0))
        others["on_policy.fraction"] = {0: "0", 1: "1"}.get(share, "between 0 and 1")
        others["on_policy.max_new_tokens"] = on_policy["max_new_tokens"] if on_policy["fraction"] else None
    return settings | others


def _options(block: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out None and False, since a block that omits a key means the same."""
    return {key: x for key, x in block.items() if key not in _PLACES and x is not None and x is not False}


def _tokenizer_hash(tokenizer: Tokenizer) -> str:
    """Unlike the token cache's key, it does not depend on the version of any library."""
    content: list[Any] = [tokenizer.encode("Is 12 + 345 = 357?  Yes,\nit's so: café 你好", False, False)]
    if isinstance(tokenizer, HFTokenizer):
        content += [sorted(tokenizer.hf.get_vocab().items()), tokenizer.template and tokenizer.template.text]
    return xxhash.xxh3_128_hexdigest(json.dumps(content).encode())


def _other_rows(recorded: DataIdentity, now: DataIdentity) -> str | None:
    if recorded.row_count is None:
        return "the data or its tokens have changed, and only the lost run.json could tell which"
    if recorded.row_count != now.row_count:
        return f"the data has changed: it had {recorded.row_count:,} rows, and has {now.row_count:,}"
    if recorded.rows is not None:
        is_same = recorded.rows == now.rows
        return (
            None if is_same else f"the data has changed: {_named(now)} holds other rows, or in another order"
        )
    # A run's folder may have moved, and its data with it.
    before, after = ([PurePath(source).name for source in each.sources] for each in (recorded, now))
    if before != after:
        return f"the data has changed: it was {_named(recorded)}, and is {_named(now)}"
    # The same number of supervised tokens with another first row is a shuffled file, and no change of rules.
    old, new = recorded.summary, now.summary
    has_same_counts = all(0 < old[key] == new[key] for key in ("supervised_tokens", "documents"))
    is_comparable = bool(old.get("mix")) == bool(new["mix"]) and not _other_settings(recorded, now)
    if has_same_counts and is_comparable and not _begin_alike(old["sample"], new["sample"]):
        return f"the data has changed: {_named(now)} begins with another row"
    return None


def _begin_alike(sample: str, other: str) -> bool:
    """Compares the prompts of two previews, wherever white space or supervision begins."""
    starts = (text[: max(text.find("[["), _SHORTEST_START)] for text in (sample, other))
    shorter, longer = sorted((re.sub(r"[\s\[\]]", "", start) for start in starts), key=len)
    return longer.startswith(shorter)


def _other_settings(recorded: DataIdentity, now: DataIdentity) -> str | None:
    # A setting that only one of them has was not recorded, or has no effect on this data.
    causes = (
        _changed(recorded.settings, now.settings, key) for key in now.settings if key in recorded.settings
    )
    return next(filter(None, causes), None)


def _changed(before: Mapping[str, Any], after: Mapping[str, Any], key: str, prefix: str = "") -> str | None:
    old, new = before.get(key), after.get(key)
    if old == new:
        return None
    if isinstance(old, dict) and isinstance(new, dict):
        return next(filter(None, (_changed(old, new, inner, f"{prefix}{key}.") for inner in old | new)), None)
    is_hash = key.startswith("the ")
    old, new = ("not set" if value is None else str(value) for value in (old, new))
    values = "" if is_hash or max(len(old), len(new)) > _LONGEST_VALUE else f": it was {old}, and is {new}"
    return f"{prefix}{key} has changed{values}"


def _same_rows(recorded: DataIdentity) -> str:
    if recorded.rows is None:
        return "The data has the sources and the number of rows that the run began with"
    return "The rows are those that the run began with"


def _has_lost_holdout(identity: DataIdentity) -> bool:
    return identity.holdout is not None and not len(identity.holdout.held_rows())


def _held_out_rows(holdout: Holdout, corpus: Corpus) -> str:
    return _hash(corpus.content_hashes()[holdout.held_rows()])


def _named(identity: DataIdentity) -> str:
    first, *more = identity.sources
    return first + (f" and {len(more)} more" if more else "")


def _hash(values: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(values.tobytes())
