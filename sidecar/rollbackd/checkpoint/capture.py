"""Optimistic capture: read what changed, then look again. If nothing moved, that was one instant."""

import os
import stat
import time
from dataclasses import dataclass, replace
from pathlib import Path

from rollbackd.checkpoint.blobs import SQLITE_PIECE_SIZE
from rollbackd.checkpoint.pieces import Pieces
from rollbackd.checkpoint.reading import Content, read_files, read_moving_file
from rollbackd.checkpoint.scope import COMPANIONS, database_of, parent_of
from rollbackd.checkpoint.state import State
from rollbackd.checkpoint.threads import Progress
from rollbackd.checkpoint.tree import Entry, Tree, store_tree
from rollbackd.checkpoint.volume import Volume
from rollbackd.checkpoint.walk import Look, Stamp, look_at
from rollbackd.protocol.calls import Consistency

ROUNDS = 3
TICK = 0.012  # the kernel stamps files from a clock that may move only every 10 ms
COARSE_TICK = 2.0  # and some file systems keep only whole or even seconds
REREAD_INTERVAL = 600.0

Files = dict[str, tuple[Stamp, Content]]
_Version = Stamp | tuple[str, Stamp]


@dataclass(frozen=True)
class Capture:
    sha256: str
    tree: Tree
    consistency: Consistency
    began: float
    ended: float
    looks: dict[Volume, Look]
    files: Files

    @property
    def file_count(self) -> int:
        return sum(entry.type != "folder" for entry in self.tree.entries.values())

    @property
    def size(self) -> int:
        return sum(content.blob.size for _, content in self.files.values())


class Capturer:
    def __init__(self, state: State, pieces: Pieces, scratch: Path | None, progress: Progress) -> None:
        self._state, self._pieces, self._scratch, self._progress = state, pieces, scratch, progress
        self._contents: dict[_Version, Content] = {}
        self._last: Capture | None = None
        self._reread_at = 0.0

    def forget(self) -> None:
        """Makes the next capture read every byte. Stamps miss writes through mmap, and damage in the store."""
        self._contents, self._last, self._reread_at = {}, None, time.monotonic() + REREAD_INTERVAL

    def capture(self) -> Capture:
        """All its pieces are in the store on return."""
        if time.monotonic() > self._reread_at:
            self.forget()
        try:
            self._last = self._capture()
        except BaseException:
            self.forget()  # a failed upload takes pieces with it
            raise
        return self._last

    def _capture(self) -> Capture:
        began, looks = time.time(), look_at(self._state)
        if self._last and self._last.consistency == "instant" and _same(looks, self._last.looks):
            return replace(self._last, began=began, ended=time.time(), looks=looks)
        for _ in range(ROUNDS):
            self._read_changed(looks)
            before, looks = looks, look_at(self._state)
            if _same(looks, before) and not any(self._unread(look) for look in looks.values()):
                return self._finish(began, looks, self._settled(looks), "instant")
        files = self._settled(looks)
        for volume, look in looks.items():
            self._read_moving(volume, look, files)
        return self._finish(began, looks, files, "per-file")

    def _unread(self, look: Look) -> dict[str, Stamp]:
        files = ((path, stamp) for path, stamp in look.stamps.items() if stat.S_ISREG(stamp.mode))
        return {path: stamp for path, stamp in files if _version(path, stamp) not in self._contents}

    def _read_changed(self, looks: dict[Volume, Look]) -> None:
        for volume, look in looks.items():
            paths = {_version(path, stamp): path for path, stamp in self._unread(look).items()}
            stamps = {path: look.stamps[path] for path in paths.values()}
            if stamps:
                _outwait(list(stamps.values()))
                sizes = {path: stamp.size for path, stamp in stamps.items()}
                for path, content in read_files(self._pieces, volume, sizes, self._progress).items():
                    self._contents[_version(path, stamps[path])] = content

    def _settled(self, looks: dict[Volume, Look]) -> Files:
        """The files that have not moved since they were read. Older versions are forgotten."""
        files = {
            path: (stamp, content)
            for look in looks.values()
            for path, stamp in look.stamps.items()
            if (content := self._contents.get(_version(path, stamp)))
        }
        self._contents = {_version(path, stamp): content for path, (stamp, content) in files.items()}
        return files

    def _read_moving(self, volume: Volume, look: Look, files: Files) -> None:
        moving = set(self._unread(look))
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

    def _finish(self, began: float, looks: dict[Volume, Look], files: Files, consistency: Consistency) -> Capture:
        ended, tree = time.time(), _tree(self._state, looks, files)
        sha256 = store_tree(self._pieces, tree)
        self._pieces.flush()
        return Capture(sha256, tree, consistency, began, ended, looks, files)


def _version(path: str, stamp: Stamp) -> _Version:
    """Hard links share a version, so that they are read once."""
    return stamp if stamp.links > 1 else (path, stamp)


def _same(one: dict[Volume, Look], other: dict[Volume, Look]) -> bool:
    return all(look.stamps == other[volume].stamps for volume, look in one.items())


def _outwait(stamps: list[Stamp]) -> None:
    """A write within the same tick leaves a stamp as it was, so let that tick pass before reading."""
    coarse = all(stamp.ctime % 10**9 == 0 for stamp in stamps)
    time.sleep(COARSE_TICK if coarse else TICK)


def _tree(state: State, looks: dict[Volume, Look], files: Files) -> Tree:
    entries: dict[str, Entry] = {}
    for look in looks.values():
        for path, stamp in look.stamps.items():
            if stat.S_ISDIR(stamp.mode):
                entries[path] = Entry("folder", stat.S_IMODE(stamp.mode), stamp.uid, stamp.gid)
            elif stamp.target:
                entries[path] = Entry("symlink", 0, stamp.uid, stamp.gid, link=stamp.target)
    first_links: dict[tuple[str, tuple[int, int]], str] = {}
    for path in sorted(files):
        stamp, content = files[path]
        link = None
        if stamp.links > 1:
            root = state.scope.root_of(path)
            first = first_links.setdefault((root, stamp.inode), path)
            link = None if first == path else first[len(root) + 1 :]
        entries[path] = Entry("file", stat.S_IMODE(stamp.mode), stamp.uid, stamp.gid, stamp.mtime, content.blob, link)
    # A state folder, or the way to a volume inside it, may not have been made yet.
    unmade = Entry("folder", 0o755, os.geteuid(), os.getegid())
    for volume in state.volumes:
        path = volume.path
        while path in entries and path not in state.scope.paths:
            entries.setdefault(path := parent_of(path), unmade)
    return Tree(state.scope, dict.fromkeys(state.scope.paths, unmade) | entries)
