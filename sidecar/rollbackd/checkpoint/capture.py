"""Optimistic capture: read what changed, then look again. If nothing moved, that was one instant."""

import os
import stat
import time
from dataclasses import dataclass, replace

from rollbackd.checkpoint.blobs import SQLITE_PIECE_SIZE
from rollbackd.checkpoint.contents import Contents, Files, outwait
from rollbackd.checkpoint.pausing import Pause, PausedRound
from rollbackd.checkpoint.pieces import Pieces
from rollbackd.checkpoint.reading import read_files, read_moving_file
from rollbackd.checkpoint.scope import COMPANIONS, database_of, parent_of
from rollbackd.checkpoint.scratch import Scratch
from rollbackd.checkpoint.state import State
from rollbackd.checkpoint.threads import Progress
from rollbackd.checkpoint.tree import Entry, Tree, store_tree
from rollbackd.checkpoint.volume import Volume
from rollbackd.checkpoint.walk import Look, look_at
from rollbackd.protocol.calls import Consistency

ROUNDS = 3
REREAD_INTERVAL = 600.0


@dataclass(frozen=True)
class Capture:
    sha256: str
    tree: Tree
    consistency: Consistency
    began: float
    ended: float
    looks: dict[Volume, Look]
    files: Files
    paused: float = 0

    @property
    def file_count(self) -> int:
        return len(self.tree.entries) - len(self.tree.listings)

    @property
    def size(self) -> int:
        return sum(content.blob.size for _, content in self.files.values())


class Capturer:
    def __init__(self, state: State, pieces: Pieces, scratch: Scratch, max_pause: float, progress: Progress) -> None:
        self.pause: Pause | None = None
        """How to pause the agent, while there is a way."""
        self.last: Capture | None = None
        self._state, self._pieces, self._scratch, self._progress = state, pieces, scratch, progress
        self._paused_round = PausedRound(state, pieces, scratch, max_pause) if max_pause else None
        self._contents = Contents()
        self._reread_at = 0.0
        self._repeatable = False

    def forget(self) -> None:
        """Makes the next capture read every byte, and store again whatever the store has lost."""
        self._contents, self.last, self._reread_at = Contents(), None, time.monotonic() + REREAD_INTERVAL

    def capture(self, thoroughly: bool = False) -> Capture:
        """All its pieces are in the store on return. Be thorough when no later capture could make up for this one."""
        if time.monotonic() > self._reread_at:
            self.forget()
        try:
            self.last = self._capture(thoroughly)
        except BaseException:
            self.forget()  # a failed upload takes pieces with it
            raise
        return self.last

    def _capture(self, thoroughly: bool) -> Capture:
        began, looks, contents = time.time(), look_at(self._state), self._contents
        doubts = contents.doubt(thoroughly)
        if self.last and self._repeatable and not doubts and _same(looks, self.last.looks):
            return replace(self.last, began=began, ended=time.time(), looks=looks)
        self._repeatable = False
        pause = self.pause if self._paused_round else None
        for _ in range(ROUNDS - bool(pause)):
            all_read = self._read_changed(looks)
            before, looking, looks = looks, time.monotonic(), look_at(self._state)
            if all_read and _same(looks, before):
                self._repeatable = True
                return self._finish(began, time.time(), looks, contents.settled(looks), "instant", 0)
        paused = 0.0
        if pause and self._paused_round:
            frozen = self._paused_round.run(pause, contents, looks, time.monotonic() - looking)
            paused = self._paused_round.paused
            if frozen:
                files = contents.settled(frozen.looks, frozen.copied)
                return self._finish(began, frozen.ended, frozen.looks, files, "instant", paused)
        files = contents.settled(looks)
        for volume, look in looks.items():
            self._read_moving(volume, look, files)
        return self._finish(began, time.time(), looks, files, "per-file", paused)

    def _read_changed(self, looks: dict[Volume, Look]) -> bool:
        all_read = True
        for volume, look in looks.items():
            if stamps := self._contents.unread(look):
                read_at = outwait(list(stamps.values()))
                sizes = {path: stamp.size for path, stamp in stamps.items()}
                read = read_files(self._pieces, volume, sizes, self._progress)
                trusted = [self._contents.add(path, stamps[path], content, read_at) for path, content in read.items()]
                all_read &= sum(trusted) == len(stamps)
        return all_read

    def _read_moving(self, volume: Volume, look: Look, files: Files) -> None:
        moving = {path for path, stamp in look.stamps.items() if stat.S_ISREG(stamp.mode) and path not in files}
        # A write to its WAL or journal moves a database too.
        moving |= {database for path in moving if (database := database_of(path)) and database in files}
        superseded: set[str] = set()
        for path in sorted(moving):
            files.pop(path, None)
            if path not in superseded and (read := read_moving_file(self._pieces, volume, path, self._scratch)):
                files[path] = read
                if read[1].blob.piece == SQLITE_PIECE_SIZE:
                    superseded.update(path + suffix for suffix in COMPANIONS)
        for path in superseded:
            files.pop(path, None)

    def _finish(
        self,
        began: float,
        ended: float,
        looks: dict[Volume, Look],
        files: Files,
        consistency: Consistency,
        paused: float,
    ) -> Capture:
        sha256, tree = store_tree(
            self._pieces, _tree(self._state, looks, files, self.last), self.last.tree if self.last else None
        )
        self._pieces.flush()
        return Capture(sha256, tree, consistency, began, ended, looks, files, paused)


def _same(one: dict[Volume, Look], other: dict[Volume, Look]) -> bool:
    return all(look.stamps == other[volume].stamps for volume, look in one.items())


def _tree(state: State, looks: dict[Volume, Look], files: Files, last: Capture | None) -> Tree:
    entries: dict[str, Entry] = {}
    for look in looks.values():
        for path, stamp in look.stamps.items():
            if stamp.target:
                entries[path] = Entry("symlink", 0, stamp.uid, stamp.gid, link=stamp.target)
            elif stat.S_ISDIR(stamp.mode):
                entries[path] = Entry("folder", stat.S_IMODE(stamp.mode), stamp.uid, stamp.gid)
    last_files, last_entries = (last.files, last.tree.entries) if last else ({}, {})
    for path, (stamp, content) in files.items():
        if stamp.links == 1 and last_files.get(path) == files[path]:
            entries[path] = last_entries[path]
        else:
            entries[path] = Entry("file", stat.S_IMODE(stamp.mode), stamp.uid, stamp.gid, stamp.mtime, content.blob)
    first_links: dict[tuple[str, tuple[int, int]], str] = {}
    for path in sorted(path for path, (stamp, _) in files.items() if stamp.links > 1):
        root = state.scope.root_of(path)
        if (first := first_links.setdefault((root, files[path][0].inode), path)) != path:
            entries[path] = entries[path]._replace(link=first[len(root) + 1 :])
    # A state folder, or the way to a volume inside it, may not have been made yet.
    unmade = Entry("folder", 0o755, os.geteuid(), os.getegid())
    for volume in state.volumes:
        path = volume.path
        while path in entries and path not in state.scope.paths:
            entries.setdefault(path := parent_of(path), unmade)
    return Tree(state.scope, dict.fromkeys(state.scope.paths, unmade) | entries)
