"""A capture's last round: with the agent paused, the files that keep moving are copied to scratch."""

import gc
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from rollbackd.checkpoint.contents import Contents, Version, version_of
from rollbackd.checkpoint.pieces import Pieces
from rollbackd.checkpoint.reading import Content, read_copies
from rollbackd.checkpoint.scope import name_of, parent_of
from rollbackd.checkpoint.scratch import Scratch
from rollbackd.checkpoint.state import State
from rollbackd.checkpoint.volume import READ_FLAGS, Volume, opened, write_all
from rollbackd.checkpoint.walk import Look, Stamp, file_stamp, look_at

Pause = Callable[[float, Callable[[float], None]], AbstractContextManager[None]]
"""Keeps the agent stopped while it is open, but no longer than the given monotonic time, and reports for how long."""

MARGIN = 0.2  # of maxPause, for a busy machine to get round to resuming the agent
CHUNK = 1 << 20


class Frozen(NamedTuple):
    looks: dict[Volume, Look]
    ended: float
    copied: dict[Version, Content]


class _Overrun(Exception):
    """The copy will not be one instant."""


class PausedRound:
    def __init__(self, state: State, pieces: Pieces, scratch: Scratch, max_pause: float) -> None:
        self.paused = 0.0
        """For how long the last `run` stopped the agent."""
        self._state, self._pieces, self._scratch = state, pieces, scratch
        self._budget = max_pause * (1 - MARGIN)
        self._rate = 4e9  # bytes copied a second: hopeful until it has been measured
        self._copied = 0
        self._buffer = memoryview(bytearray(CHUNK))

    def run(self, pause: Pause, contents: Contents, looks: dict[Volume, Look], look_time: float) -> Frozen | None:
        """None if a pause is not enough. The agent is not paused when that can be foreseen."""
        self.paused = 0
        moving = sum(stamp.size for look in looks.values() for stamp in contents.unread(look).values())
        if look_time + moving / self._rate > self._budget:
            self._rate *= 1.05  # so that one slow copy does not rule out all later ones
            return None
        try:
            if moving > (room := self._scratch.room()):
                return None
            with self._scratch.file() as scratch:
                looks, spans = self._while_paused(pause, contents, scratch.fileno(), room)
                return Frozen(looks, time.time(), read_copies(self._pieces, scratch.fileno(), spans))
        except (_Overrun, OSError):
            return None

    def _while_paused(
        self, pause: Pause, contents: Contents, scratch: int, room: int
    ) -> tuple[dict[Volume, Look], dict[Version, range]]:
        self._copied, spans = 0, {}
        gc.disable()  # a collection could outlast the whole pause
        copying = time.monotonic()
        deadline = copying + self._budget
        try:
            with pause(deadline, self._note_pause):
                looks = look_at(self._state)
                moved = [(v, path, stamp) for v, look in looks.items() for path, stamp in contents.unread(look).items()]
                if sum(stamp.size for _, _, stamp in moved) > room:
                    raise _Overrun
                copying = time.monotonic()
                for volume, path, stamp in moved:
                    spans[version_of(path, stamp)] = self._copy(volume, path, stamp, scratch, deadline)
                # A process that has left the agent's group is not paused.
                if any(_stamp_now(v, path) != stamp for v, path, stamp in moved) or time.monotonic() >= deadline:
                    raise _Overrun
            return looks, spans
        finally:
            gc.enable()
            if self._copied > 8 * CHUNK:
                self._rate = self._copied / (time.monotonic() - copying)

    def _copy(self, volume: Volume, path: str, stamp: Stamp, scratch: int, deadline: float) -> range:
        start = self._copied
        with volume.folder(parent_of(path)) as folder, opened(name_of(path), READ_FLAGS, folder) as file:
            while left := stamp.size - (self._copied - start):
                length = os.preadv(file, [self._buffer[:left]], self._copied - start)
                if not length or time.monotonic() >= deadline:
                    raise _Overrun
                write_all(scratch, self._buffer[:length], self._copied)
                self._copied += length
        return range(start, self._copied)

    def _note_pause(self, seconds: float) -> None:
        self.paused = seconds


def _stamp_now(volume: Volume, path: str) -> Stamp:
    with volume.folder(parent_of(path)) as folder:
        return file_stamp(os.lstat(name_of(path), dir_fd=folder))
