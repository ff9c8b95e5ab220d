"""Checks every causal or multimodal LM type that transformers has, and writes the table in docs/models.md.

It fails if any type gives wrong numbers or crashes. With types named, it leaves the table as it is.
"""

import argparse
import dataclasses
import gc
import json
import multiprocessing
import os
import re
import resource
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
import transformers
import xxhash

from tools.model_check import Result, check_model_type
from tt_ext.models.hf.architecture import auto_class

_ROOT = Path(__file__).parent.parent
_PAGE = _ROOT / "docs" / "models.md"
_MAX_CPU_SECONDS, _MAX_BYTES = 120, 8 * 2**30  # for each type
_FAILURES = ("WRONG", "CRASHED")
_OUTCOMES = {
    "packed": "exact, packed",
    "unpacked": "exact, unpacked",
    "refused": "refused",
    "not built": "not tested: no tiny checkpoint that transformers runs",
    "WRONG": "**wrong**",
    "CRASHED": "**crashed**",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.sweep_models", description=__doc__)
    parser.add_argument("types", nargs="*", help="model types, such as gemma2; all if none is named")
    parser.add_argument(
        "--resume", action="store_true", help="keep the last result of each type that was exact"
    )
    parser.add_argument(
        "--folder", type=Path, default=_ROOT / "outputs" / "sweep", help="for checkpoints, logs and results"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.types if auto_class(name) is None]:
        parser.error(f"transformers has no causal or multimodal LM of type {', '.join(unknown)}")
    folder = arguments.folder.resolve()
    types = arguments.types or sorted(filter(_is_decoder_only, transformers.CONFIG_MAPPING.keys()))

    torch.set_num_threads(1)
    # Lazy imports would otherwise be repeated in each child. gc.freeze keeps the children from copying memory.
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TT_EXT_CACHE"] = scratch
        check_model_type("mixtral", Path(scratch), Path(scratch))
    gc.freeze()
    results = {}
    for name in types:
        if arguments.resume and (last := _stored(folder, name)) and last.outcome in ("packed", "unpacked"):
            results[name] = last
            continue
        results[name] = result = _check_in_child(name, folder)
        summary = result.detail.strip().rpartition("\n")[2] or f"{result.error:.0e}"
        print(f"{name}: {result.outcome}: {summary}", flush=True)
    if not arguments.types:
        markers = r"(?s)(?<=<!-- sweep -->).*(?=<!-- end of sweep -->)"
        _PAGE.write_text(re.sub(markers, lambda _: f"\n{_tables(results)}\n", _PAGE.read_text()))
    if failed := [name for name, result in results.items() if result.outcome in _FAILURES]:
        sys.exit(f"Wrong or crashed: {' '.join(failed)}. Their logs and results are in {folder}.")


def _is_decoder_only(model_type: str) -> bool:
    if (auto := auto_class(model_type)) is None or auto is transformers.AutoModelForCausalLM:
        return auto is not None
    # The types with this ending join any encoder to any decoder, and so have no default config.
    if model_type.endswith("encoder-decoder"):
        return False
    return not transformers.CONFIG_MAPPING[model_type]().is_encoder_decoder


def _check_in_child(model_type: str, folder: Path) -> Result:
    """A process for each type bounds its time and memory, and survives a crash in a kernel."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{model_type}.json").unlink(missing_ok=True)
    child = multiprocessing.get_context("fork").Process(target=_check_and_store, args=(model_type, folder))
    child.start()
    child.join()
    result = _stored(folder, model_type) or Result(
        "CRASHED", f"The process ended with status {child.exitcode}."
    )
    _store(folder, model_type, result)
    return result


def _check_and_store(model_type: str, folder: Path) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (_MAX_CPU_SECONDS, _MAX_CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    with (folder / f"{model_type}.log").open("w") as log, tempfile.TemporaryDirectory() as scratch:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
        os.environ["TT_EXT_CACHE"] = scratch
        checkpoints = folder / f"checkpoints_{_builder_version()}" / model_type
        _store(folder, model_type, check_model_type(model_type, checkpoints, Path(scratch)))


def _builder_version() -> str:
    """Changes with anything that decides a checkpoint's content, so that no stale one is reused."""
    sources = "".join(path.read_text() for path in sorted(Path(__file__).parent.glob("tiny_*.py")))
    return xxhash.xxh32_hexdigest(f"{transformers.__version__}{sources}".encode())


def _store(folder: Path, model_type: str, result: Result) -> None:
    (folder / f"{model_type}.json").write_text(json.dumps(dataclasses.asdict(result)))


def _stored(folder: Path, model_type: str) -> Result | None:
    file = folder / f"{model_type}.json"
    return Result(**json.loads(file.read_text())) if file.exists() else None


def _tables(results: dict[str, Result]) -> str:
    by_outcome, by_reason = defaultdict(list), defaultdict(list)
    for name, result in results.items():
        by_outcome[result.outcome].append(f"`{name}`")
        if result.outcome == "refused":
            by_reason[result.detail].append(f"`{name}`")
    lines = ["| result | count | model types |", "| --- | --- | --- |"]
    for outcome, label in _OUTCOMES.items():
        if names := by_outcome[outcome]:
            lines.append(f"| {label} | {len(names)} | {', '.join(names)} |")
    lines += ["", "| refused | reason |", "| --- | --- |"]
    lines += [f"| {', '.join(names)} | {reason}. |" for reason, names in by_reason.items()]
    largest = max(result.error for result in results.values())
    versions = f"transformers {transformers.__version__} and torch {torch.__version__.partition('+')[0]}"
    lines += ["", f"These are the {len(results)} types of {versions}. The largest error was {largest:.0e}."]
    return "\n".join(lines)


if __name__ == "__main__":
    main()
