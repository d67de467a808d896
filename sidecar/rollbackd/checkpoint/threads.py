"""Work on many files or packs at once, and word of how far it has come."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

Progress = Callable[[str, int, int], None]
"""Is told what is being done, how much of it is done, and how much there is."""


def no_progress(activity: str, done: int, total: int) -> None:
    pass


def in_threads(work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """The first error cancels what has not begun. No thread outlives the call."""
    if len(items) < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


class Meter:
    def __init__(self, progress: Progress, activity: str, total: int) -> None:
        self._progress, self._activity, self._total = progress, activity, total
        self._done = 0
        self._lock = threading.Lock()

    def advance(self, amount: int) -> None:
        with self._lock:
            self._done += amount
            self._progress(self._activity, self._done, self._total)
