"""Shows a warning of any rank, but only once if several ranks raise it.

Rank 0 prints at once. Another rank waits a moment, and prints with its number unless rank 0 has raised the
same warning. The ranks compare through the launcher's store, since a warning cannot be a collective.
"""

import atexit
import functools
import os
import threading
from collections import Counter
from collections.abc import Callable

import torch.distributed as dist
import xxhash

from tt_ext.utils import launcher

_DELAY_SECONDS = 5


class RankWarnings:
    def __init__(
        self, store: Callable[[], dist.Store], rank: int, size: int, show: Callable[[str], None]
    ) -> None:
        self.store, self.rank, self.size, self.show = store, rank, size, show
        self._occurrences: Counter[str] = Counter()
        self._pending: list[tuple[str, str, threading.Timer]] = []
        self._lock = threading.Lock()
        self._store_answers = True

    def warn(self, message: str) -> None:
        digest = xxhash.xxh3_64_hexdigest(message.encode(errors="backslashreplace"))
        self._occurrences[digest] += 1
        key = f"warning/{digest}/{self._occurrences[digest]}"

        def post() -> list[int]:
            self.store().append(key, f"{self.rank} ")  # type: ignore[attr-defined]
            shown = [f"{key}/shown/{rank}" for rank in range(1, self.size)]
            return [] if self.rank == 0 and self.store().check(shown) else [self.rank]

        is_new = self._ask(post)
        if self.rank != 0:
            timer = threading.Timer(_DELAY_SECONDS, self.flush, [key])
            timer.daemon = True
            with self._lock:
                self._pending.append((key, message, timer))
            timer.start()
        elif is_new:
            self.show(f"Warning: {message}")

    def flush(self, only_key: str | None = None) -> None:
        with self._lock:
            for entry in [entry for entry in self._pending if only_key in (None, entry[0])]:
                self._pending.remove(entry)
                key, message, timer = entry
                timer.cancel()
                if ranks := self._ask(functools.partial(self._claim, key)):
                    self.show(f"Warning ({launcher.name_ranks(ranks)}): {message}")

    def _claim(self, key: str) -> list[int]:
        """The ranks that have raised this warning, and for which nobody has shown it yet."""
        ranks = sorted(set(map(int, self.store().get(key).split())))
        if 0 in ranks:
            return []
        return [rank for rank in ranks if self.store().add(f"{key}/shown/{rank}", 1) == 1]

    def _ask(self, request: Callable[[], list[int]]) -> list[int]:
        """Once the store has failed to respond, each rank prints its own warnings and stops asking it."""
        ranks = launcher.ask_store(request, None) if self._store_answers else None
        self._store_answers = ranks is not None
        return [self.rank] if ranks is None else ranks


@functools.cache
def of_this_rank(show: Callable[[str], None]) -> RankWarnings:
    connection = functools.cache(launcher.new_connection)
    warnings = RankWarnings(
        lambda: launcher.launcher_store(connection()),
        int(os.environ["RANK"]),
        int(os.environ["WORLD_SIZE"]),
        show,
    )
    atexit.register(warnings.flush)
    return warnings
