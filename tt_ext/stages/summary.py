"""From the last stage's evaluation: each model's size, speed and quality, and whether each stage helped."""

import math
import os
import statistics
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tt_ext.answers.results import JUDGE_MEASURE
from tt_ext.answers.scored_models import AFTER, BEFORE, PROMPTED, TEACHER
from tt_ext.answers.verdict import JUDGE, Measure, Verdict
from tt_ext.compression.export import GGUF_FILE
from tt_ext.compression.schemes import GGUF_SCHEMES
from tt_ext.config.schema import Component
from tt_ext.errors import UserError
from tt_ext.models.weights import HFWeights, gguf_parts
from tt_ext.runtime import hub
from tt_ext.runtime.console import size_in_words
from tt_ext.stages.configs import DISTILL, PRUNE, QAT, Stage, without_adapter

MODEL_NAMES = {
    TEACHER: "the teacher",
    "student": "the untrained student",
    "prompted": "the untrained student with the teacher's prompt",
    "pruned": "the pruned model",
    "distilled": "the distilled model",
    "rounded": "plain rounding",
    "quantized": "the quantized model",
}
# These count words in common, or the likelihood of one wording. A model that has come closer to its teacher may lose by
# them only because it now writes as the teacher does.
_ABOUT_WORDING = ("chrf_reference", "chrf_teacher", "loss", "repetition")
_PLOTTED = ("exact_match", "chrf_reference", "chrf_teacher", "loss")
_Z = statistics.NormalDist().inv_cdf(0.975)


def earlier_models(done: Mapping[str, Stage]) -> dict[str, str]:
    """Those that the last stage's evaluation does not have as its "before" or "after"."""
    if QAT not in done or DISTILL not in done:
        return {}
    first = done[DISTILL].config.model
    source = first["source"]
    if hub.is_hub_model(source):  # At the commit that it was trained from.
        source = str(hub.model_folder(source, weights=True, revision=first.get("revision")))
    return {_first_name(done): source, "distilled": done[QAT].config.model["source"]}


def summarize(done: Mapping[str, Stage], evaluation: Mapping[str, Any] | None) -> dict[str, Any]:
    """The results that compress.json holds. `evaluation` is None with no held-out rows."""
    last = done[list(done)[-1]]
    names = (
        {BEFORE: "rounded", AFTER: "quantized"}
        if QAT in done
        else {BEFORE: _first_name(done), AFTER: "distilled"}
    )
    names[PROMPTED] = "prompted"
    models = _own_models(done)
    found: dict[str, Any] = {"models": models, "final": names[AFTER], "refusal": None}
    found |= {"sentences": _sizes(models, names[AFTER]), "warnings": [], "measures": {}, "prompts": 0}
    found |= {"comparisons": [], "notes": _notes(last)}
    if evaluation is None:
        found["warnings"].append(
            "No rows were held out, so nothing tells how good this model is. Set val_data."
        )
        return found

    found |= {"prompts": evaluation["prompts"], "measures": _shown_measures(evaluation)}
    found["notes"] += [note for note in evaluation["notes"] if "run dequantized" not in note]
    for key, model in evaluation["models"].items():
        own = models.setdefault(
            names.get(key, key), {"kind": "other", "bytes": model["bytes"], "folder": None}
        )
        own |= {name: model[name] for name in ("parameters", "tokens_per_second")}
        own.setdefault("source", model["source"])
        own["perplexity"] = evaluation["scores"].get(key, {}).get("perplexity")
        own["means"], own["errors"] = _means(evaluation, key, found["measures"])

    measures = {
        key: Measure(x["label"], x["greater_is_better"], x["is_rate"])
        for key, x in evaluation["measures"].items()
    }
    measures[JUDGE] = JUDGE_MEASURE
    verdicts = {
        (names.get(x["model"], x["model"]), names.get(x["against"], x["against"])): x
        for x in evaluation["comparisons"]
    }

    def verdict(model: str, against: str) -> Verdict | None:
        stored = verdicts.get((model, against))
        return stored and Verdict.from_json(stored)._replace(model=model, against=against)

    final = names[AFTER]
    if against_teacher := verdict(final, TEACHER):
        found["sentences"] += _in_words(against_teacher, measures, "loss")
    for name, pair in {DISTILL: ("distilled", _first_name(done)), QAT: ("quantized", "rounded")}.items():
        if name not in done or (gain := verdict(*pair)) is None:
            continue
        sentence, *more = _in_words(gain, measures)
        if gain.outcome != "worse":
            found["comparisons"] += [sentence, *more]
            continue
        found["warnings"] += [f"The stage {name} did harm. {sentence}", *more]
        is_closer = (kl := gain.comparisons.get("kl")) is not None and kl.outcome == "better"
        is_chosen = gain.measure in last.config.evaluate.metrics[:1]
        if not found["refusal"] and (is_chosen or not is_closer or gain.measure not in _ABOUT_WORDING):
            found["refusal"] = _refusal(done[name], last, sentence)
    if cost := verdict("distilled", "quantized"):
        found["comparisons"] += _in_words(cost, measures)
    for name in last.config.evaluate.models:
        if (other := verdict(name, final)) is None:
            continue
        (sentence, *more), size = _in_words(other, measures), models[name]["bytes"]
        if other.outcome == "better" and size and size <= models[final]["bytes"]:
            found["warnings"].append(f"{sentence} At {size_in_words(size)} it is no larger, so prefer it.")
        else:
            found["comparisons"].append(sentence)
        found["comparisons"] += more
    if not evaluation["comparisons"]:
        found["warnings"].append("No held-out prompt could be asked, so the stages are not compared.")
    return found


def _first_name(done: Mapping[str, Stage]) -> str:
    return "pruned" if PRUNE in done else "student"


def _own_models(done: Mapping[str, Stage]) -> dict[str, dict[str, Any]]:
    """In the order that they were made. `folder` is that of the stage's own report."""
    config, models = done[list(done)[-1]].config, {}
    if config.has_teacher:
        size = None if config.teachers else _bytes_of(config.teacher_model)
        models[TEACHER] = {"kind": "teacher", "bytes": size, "folder": None}
    if DISTILL in done:
        stage = done[DISTILL]
        model = stage.config.model
        models[_first_name(done)] = {"kind": "stage", "bytes": _bytes_of(model), "folder": None}
        models[_first_name(done)]["source"] = model["source"]
        models["distilled"] = _written_by(stage, stage.folder / "final")
    if QAT in done:
        stage = done[QAT]
        path = stage.folder / (GGUF_FILE if (stage.folder / GGUF_FILE).is_file() else "final")
        quantized = _written_by(stage, path)
        source = f"{stage.config.model['source']}, rounded to {stage.config.qat.scheme} with no training"
        models["rounded"] = quantized | {"kind": "baseline", "folder": None, "source": source}
        models["quantized"] = quantized
    return models


def _written_by(stage: Stage, path: Path) -> dict[str, Any]:
    size = _bytes_of({"source": str(path)})
    return {"kind": "stage", "bytes": size, "folder": stage.folder.name, "source": str(path)}


def _bytes_of(model: Component) -> int | None:
    """Of the files of weights. None if they are not on this disk, as those of a served teacher need not be."""
    with suppress(UserError, OSError, KeyError):
        if hub.is_gguf(model["source"]):
            return sum(map(os.path.getsize, gguf_parts(Path(model["source"]).expanduser())))
        model = without_adapter(model)
        if (weights := HFWeights(model["source"], model.get("revision"))).is_downloaded:
            return sum(map(os.path.getsize, weights.files))
    return None


def _sizes(models: Mapping[str, Mapping[str, Any]], final: str) -> list[str]:
    size, of_teacher = models[final]["bytes"], models.get(TEACHER, {}).get("bytes")
    share = f", {size / of_teacher:.0%} of the teacher's {size_in_words(of_teacher)}" if of_teacher else ""
    return [f"{MODEL_NAMES[final].capitalize()} takes {size_in_words(size)}{share}."]


def _notes(last: Stage) -> list[str]:
    config, notes = last.config, []
    if config.qat.scheme and config.val_data is not None:
        notes.append(
            f"Speeds are those of tt_ext's own sampler, which runs {config.qat.scheme} dequantized. So they show what "
            "a smaller shape gains, and not what a server gains from the smaller file."
        )
    if config.qat.scheme in GGUF_SCHEMES and not (last.folder / GGUF_FILE).is_file():
        notes.append(
            "This family has no GGUF writer here, so the size is that of the rounded values in fp32. "
            "docs/quantization.md has the commands that write the small file."
        )
    if scheme := config.teacher_model.get("quantize"):
        notes.append(f"The teacher's size is that of its files. Its speed and quality are those in {scheme}.")
    return notes


def _shown_measures(evaluation: Mapping[str, Any]) -> dict[str, Any]:
    """The one that decides the verdict if each model has a mean of it, and the KL."""
    known, decisive = evaluation["measures"], (evaluation["verdict"] or {}).get("measure")
    first: str = next((x for x in (decisive or "", *_PLOTTED) if x in known and x != "repetition"), "kl")
    return {
        key: {name: x for name, x in known[key].items() if name != "means"}
        for key in (first, "kl")
        if key in known
    }


def _means(
    evaluation: Mapping[str, Any], model: str, measures: Mapping[str, Any]
) -> tuple[dict[str, float], dict[str, float]]:
    """By measure: the mean over the prompts, and half the width of its 95% interval."""
    means, errors = ({"kl": 0.0} if model == TEACHER and "kl" in measures else {}), {}
    for key in measures:
        rows = (row["scores"][model] for row in evaluation["generations"])
        if scores := [row[key] for row in rows if key in row]:
            means[key] = statistics.fmean(scores)
        if len(scores) > 1:
            errors[key] = _Z * statistics.stdev(scores) / math.sqrt(len(scores))
    return means, errors


def _in_words(verdict: Verdict, measures: Mapping[str, Measure], second: str = "kl") -> list[str]:
    """With a second sentence if that measure disagrees: it tells a change from chance with fewer rows."""
    other = verdict.comparisons.get(second)
    shown = [verdict] + [verdict._replace(measure=second)] * bool(other and other.outcome != verdict.outcome)
    return [each.sentence(measures, MODEL_NAMES) for each in shown]


def _refusal(stage: Stage, last: Stage, sentence: str) -> str:
    return (
        f"No model is put into {last.folder.parent / 'final'}: the stage {stage.name} made it worse. {sentence}\n"
        f"That stage started from {stage.config.model['source']}. Try a lower compress.{stage.name}.optimizer.lr, and "
        f"check that the teacher suits the task. To have the model anyway, take {last.folder / 'final'}."
    )
