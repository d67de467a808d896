"""What was read of each file, for as long as its stamp can be trusted to say that it has not changed."""

import os
import stat
import time

from rollbackd.checkpoint.blobs import SQLITE_PIECE_SIZE
from rollbackd.checkpoint.reading import Content
from rollbackd.checkpoint.volume import Volume
from rollbackd.checkpoint.walk import Look, Stamp

# A write through mmap moves a file's time only when it dirties a clean page, and Linux cleans pages within 35 s.
RECENT = 40.0
TICK = 0.012  # the kernel stamps files from a clock that may move only every 10 ms
COARSE_TICK = 2.0  # and some file systems keep only whole or even seconds
LARGE = 1 << 20
PAGE = 4096

Files = dict[str, tuple[Stamp, Content]]
Version = Stamp | tuple[str, Stamp]


def version_of(path: str, stamp: Stamp) -> Version:
    """Hard links share a version, so that they are read once."""
    return stamp if stamp.links > 1 else (path, stamp)


class Contents:
    def __init__(self) -> None:
        self._trusted: dict[Version, Content] = {}
        self._doubted: dict[Version, Content] = {}
        self._recent: dict[Version, bool] = {}
        """The versions that were recent when they were read, and whether each looks like a mapped file."""

    def doubt(self, thoroughly: bool) -> bool:
        """Has the files read again in which mmap may have hidden a write. Says whether there are any."""
        versions = [version for version, mappable in self._recent.items() if mappable or thoroughly]
        if thoroughly:
            # These devices are tmpfs and the like, where such a write may never move a file's time.
            versions += [v for v in self._trusted if os.major((v if isinstance(v, Stamp) else v[1]).inode[0]) == 0]
        self._doubted = {version: self._trusted.pop(version) for version in versions if version in self._trusted}
        return bool(self._doubted)

    def unread(self, look: Look) -> dict[str, Stamp]:
        """One path for each version."""
        trusted = self._trusted
        files = ((path, stamp) for path, stamp in look.stamps.items() if stat.S_ISREG(stamp.mode))
        unread = {v: (path, stamp) for path, stamp in files if (v := version_of(path, stamp)) not in trusted}
        return dict(unread.values())

    def add(self, path: str, stamp: Stamp, content: Content, read_at: float) -> bool:
        """Says whether it is trusted."""
        version = version_of(path, stamp)
        if self._doubted.get(version, content) != content:
            self._doubted[version] = content  # it moves with no sign, so it must read the same twice
            return False
        self._trusted[version] = content
        self._recent.pop(version, None)
        if abs(read_at - stamp.mtime / 1e9) < RECENT:
            shaped = stamp.size >= LARGE or (stamp.size > 0 and stamp.size % PAGE == 0)
            self._recent[version] = shaped and content.blob.piece != SQLITE_PIECE_SIZE  # SQLite uses write()
        return True

    def settled(self, looks: dict[Volume, Look], copied: dict[Version, Content] | None = None) -> Files:
        """The files that have not moved since they were read or copied. Older versions are forgotten."""
        files, trusted = {}, {}
        for look in looks.values():
            for path, stamp in look.stamps.items():
                if content := self._trusted.get(version := version_of(path, stamp)):
                    trusted[version] = content
                if content := content or (copied and copied.get(version)) or None:
                    files[path] = stamp, content
        self._trusted = trusted
        self._recent = {version: mappable for version, mappable in self._recent.items() if version in trusted}
        return files


def outwait(stamps: list[Stamp]) -> float:
    """A write within the same tick leaves a stamp as it was, so lets that tick pass. Returns the time."""
    coarse = all(stamp.ctime % 10**9 == 0 for stamp in stamps)
    time.sleep(COARSE_TICK if coarse else TICK)
    return time.time()
