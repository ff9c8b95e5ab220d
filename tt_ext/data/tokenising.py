"""Encodes the rows of a data set in worker processes, and caches the result as a token store."""

import functools
import itertools
import json
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from tt_ext.config.schema import DEFAULT_TEACHER
from tt_ext.data import store
from tt_ext.data.chat.pairing import Overlong, Pairing
from tt_ext.data.io.readers import Note
from tt_ext.data.io.sources import DataFile
from tt_ext.data.io.values import JsonText
from tt_ext.data.samples import BadRow, Document, Encoded, UnknownTeacher
from tt_ext.data.store import Chunk, Counts, TokenStore, index_entry
from tt_ext.errors import UserError
from tt_ext.runtime.console import progress
from tt_ext.runtime.files import atomic_folder, cache_root, checksum, locked, writing
from tt_ext.runtime.logging import logger

Task = tuple[int, list[tuple[int, Any]]]  # the index of a source file, and some of its numbered rows

_ROWS_PER_TASK = 500
_CHARACTERS_PER_TASK = 2**22
_MAX_WORKERS = 32


@dataclass(frozen=True)
class DatasetSpec:
    """One data set to tokenise: its rows, how to encode them, and what identifies the result."""

    parts: Sequence[DataFile]
    encode: Callable[[Any], Encoded]  # encodes one row
    settings: str | None  # identifies `encode` in the cache key; None turns the cache off
    max_seq_len: int | None
    overlong: Overlong | None  # None truncates chats and splits text
    skip_bad_rows: bool | None = None  # None for a data set that has no such option
    left_out: dict[str, str] = field(default_factory=dict)  # skipped files, each with the reason
    # By teacher. Each cuts the documents to fit both models.
    pairings: Mapping[str, Pairing] = field(default_factory=lambda: {DEFAULT_TEACHER: Pairing()})
    # A row as its source holds it, where `parts` give only an index. It returns None if that cannot be known.
    content: Callable[[Any], Any] = lambda value: value

    @property
    def hint(self) -> str:
        return "" if self.skip_bad_rows is None else "\nFix the row, or set dataset.skip_bad_rows=True."


def tokenise(spec: DatasetSpec, scratch: Path) -> TokenStore:
    """Opens the cached store, or builds it. An uncacheable data set is built in `scratch`, which the caller clears."""
    cacheable = spec.settings is not None and all(part.fingerprint for part in spec.parts)
    sources = [(part.name, part.fingerprint) for part in spec.parts]
    key = repr(
        (store.VERSION, _rules(), sources, spec.settings, spec.max_seq_len, spec.overlong, spec.skip_bad_rows)
    )
    folder = (cache_root() / "tokens" if cacheable else scratch) / xxhash.xxh3_128_hexdigest(key.encode())
    if not store.is_intact(folder):
        hint = "Free some space, or point TT_EXT_CACHE at a folder that you can write to."
        with writing(folder, hint), locked(folder.with_suffix(".lock")):
            if not store.is_intact(folder):  # Another rank may have built it while this one waited.
                if folder.exists():
                    logger.warning(f"the token cache {folder} is damaged, so it is rebuilt from the data.")
                with atomic_folder(folder, hint, disposable=True) as draft:
                    store.write_store(
                        draft, [part.name for part in spec.parts], list(spec.pairings), _chunks(spec)
                    )
    return TokenStore(folder)


@functools.cache
def _rules() -> str:
    """A hash of the code that turns rows into documents, so that no cached token outlives the rule that made it."""
    return checksum(*sorted(Path(__file__).parent.rglob("*.py")))


def _chunks(spec: DatasetSpec) -> Iterator[Chunk]:
    tasks = _tasks(spec)
    first = list(itertools.islice(tasks, 3))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    with progress("Tokenising", unit=" rows", delay=2) as bar:
        # A small data set takes less time than starting the workers would.
        if len(first) < 3 or cores == 1:
            chunks: Iterator[Chunk] = (_encode(spec, task) for task in itertools.chain(first, tasks))
        else:
            chunks = _in_workers(spec, itertools.chain(first, tasks), min(cores, _MAX_WORKERS))
        for chunk in chunks:
            bar.update(chunk.counts.rows)
            yield chunk


def _tasks(spec: DatasetSpec) -> Iterator[Task]:
    for number, part in enumerate(spec.parts):
        rows, characters = [], 0
        for row in part.rows():
            rows.append(row)
            cells = row[1].values() if isinstance(row[1], dict) else [row[1]]
            characters += sum(len(cell) for cell in cells if isinstance(cell, str))
            if len(rows) == _ROWS_PER_TASK or characters > _CHARACTERS_PER_TASK:
                yield number, rows
                rows, characters = [], 0
        if rows:
            yield number, rows


def _in_workers(spec: DatasetSpec, tasks: Iterator[Task], workers: int) -> Iterator[Chunk]:
    # Forked workers need neither a picklable tokenizer nor seconds of imports.
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, context, _start_worker, (spec, os.getpid())) as pool:
        waiting: deque[Future[Chunk]] = deque()
        for task in tasks:
            waiting.append(pool.submit(_work, task))
            if len(waiting) > 2 * workers:  # Read no further ahead, so that memory stays flat.
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


_worker_spec: DatasetSpec


def _start_worker(spec: DatasetSpec, parent: int) -> None:
    global _worker_spec
    _worker_spec = spec
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.

    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _work(task: Task) -> Chunk:
    return _encode(_worker_spec, task)


def _encode(spec: DatasetSpec, task: Task) -> Chunk:
    part, rows = task
    counts = Counts()
    kept: list[Document] = []
    index: list[tuple[int, ...]] = []
    source_rows: list[tuple[int, int, int]] = []
    for number, value in rows:
        if isinstance(value, Note):
            counts.notes.append(str(value))
            continue
        counts.rows += 1
        origin = f"{spec.parts[part].name}, row {number}"
        try:
            encoded = spec.encode(value)
        except UnknownTeacher as error:
            raise UserError(f"{origin}: {error}.") from None
        except BadRow as error:
            source_rows.append((part, number, _content_hash(spec, value, [])))
            if not spec.skip_bad_rows:
                raise UserError(f"{origin}: {error}.{spec.hint}") from None
            counts.bad += 1
            counts.first_bad = counts.first_bad or f"{origin}: {error}"
            continue
        source_rows.append((part, number, _content_hash(spec, value, encoded.documents)))
        if encoded.is_marked_bad:
            counts.marked_bad += 1
            continue
        for sentence in dict.fromkeys(encoded.warnings):
            counts.add_warning(sentence, 1, origin)
        counts.add_unread_columns(encoded.unread_columns)
        counts.chats += encoded.is_chat
        counts.unpaired_answers += encoded.unpaired_answers
        docs = _apply_length_limit(spec, encoded, counts)
        if lost := _supervised_tokens(encoded.documents) - _supervised_tokens(docs):
            counts.lost_tokens += lost
            counts.longest = max(counts.longest, *(len(doc.tokens) for doc in encoded.documents))
        row_hash = xxhash.xxh3_64_intdigest(b"".join(doc.tokens.tobytes() for doc in docs)) >> 1  # fits int64
        kept += docs
        teacher = list(spec.pairings).index(encoded.teacher_id)
        index += [index_entry(doc, part, number, row_hash, encoded.teacher_prefix, teacher) for doc in docs]
    counts.supervised_tokens = _supervised_tokens(kept)
    return Chunk.of(kept, index, counts, source_rows)


def _supervised_tokens(documents: Sequence[Document]) -> int:
    return sum(int(doc.supervised.sum()) for doc in documents)


def _content_hash(spec: DatasetSpec, value: Any, documents: Sequence[Document]) -> int:
    """Runs store this hash, so it must stay as it is. A user's own component has no content but its tokens."""
    if (content := spec.content(value)) is None:
        content = [[doc.tokens.tolist(), doc.supervised.tolist()] for doc in documents]
    if isinstance(content, JsonText):
        return xxhash.xxh3_64_intdigest(content.strip().encode(errors="surrogatepass"))
    # The repr of another object, such as an image, may hold its address.
    text = json.dumps(content, default=lambda other: other.hex() if isinstance(other, bytes) else None)
    return xxhash.xxh3_64_intdigest(text.encode())


def _apply_length_limit(spec: DatasetSpec, encoded: Encoded, counts: Counts) -> list[Document]:
    """Applies the `overlong` rule, drops the documents with nothing to learn from, and counts the row."""
    limit, rule = spec.max_seq_len, spec.overlong or ("truncate" if encoded.is_chat else "split")
    overlong = limit is not None and any(whole.supervised[limit:].any() for whole in encoded.documents)
    if overlong and rule == "drop":
        counts.too_long += 1
        return []
    docs, over_teacher_limit, pairing = [], False, spec.pairings[encoded.teacher_id]
    for whole in encoded.documents:
        if whole.is_prompt:
            # A prompt is never cut, since that would remove its generation prompt. It needs room for an answer.
            if limit is None or len(whole.tokens) < limit:
                has_room = pairing.has_room_for_answer(whole)
                docs += [whole] if has_room else []
                over_teacher_limit |= not has_room
        else:
            pieces, is_cut = pairing.cut(whole, limit, rule, encoded.teacher_prefix)
            docs += pieces
            over_teacher_limit |= is_cut
    docs = [doc for doc in docs if doc.is_prompt or doc.supervised.any()]
    if over_teacher_limit:
        counts.over_teacher_limit += 1
        docs = [] if rule == "drop" else docs
    if not docs and not (over_teacher_limit or encoded.unpaired_answers):
        if encoded.documents and encoded.documents[0].is_prompt:
            counts.too_long += 1
        else:
            counts.unsupervised += 1
    elif docs and docs[0].is_prompt:
        counts.prompts += 1
    elif docs and overlong and rule == "split":
        counts.split += 1
    elif docs and overlong:
        counts.truncated += 1
    return docs
