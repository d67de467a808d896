"""One look at the state: what is there, and the stamps that show whether it has moved."""

import errno
import os
import stat
from dataclasses import dataclass, field
from typing import NamedTuple

from rollbackd.checkpoint.errors import StateError
from rollbackd.checkpoint.scope import Scope, database_of, is_within, name_of
from rollbackd.checkpoint.sqlite import is_database
from rollbackd.checkpoint.state import State
from rollbackd.checkpoint.volume import FOLDER_FLAGS, Volume, opened

MAX_DEPTH = 200
GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE, errno.ENXIO, errno.EISDIR, errno.ESPIPE)
"""What opening or reading a path says when the agent has removed it, or put another kind of thing there."""


class Stamp(NamedTuple):
    mode: int
    uid: int
    gid: int
    size: int = 0
    mtime: int = 0
    ctime: int = 0
    inode: tuple[int, int] = (0, 0)
    links: int = 1
    target: str | None = None


def file_stamp(s: os.stat_result) -> Stamp:
    return Stamp(
        s.st_mode, s.st_uid, s.st_gid, s.st_size, s.st_mtime_ns, s.st_ctime_ns, (s.st_dev, s.st_ino), s.st_nlink
    )


@dataclass
class Look:
    """What one volume holds."""

    stamps: dict[str, Stamp] = field(default_factory=dict)
    """All that is stored or preserved."""
    transient: set[str] = field(default_factory=set)
    excluded: set[str] = field(default_factory=set)
    special: set[str] = field(default_factory=set)
    """Sockets, FIFOs and devices."""

    @property
    def empty(self) -> bool:
        return all(stat.S_ISDIR(stamp.mode) for stamp in self.stamps.values())


def look_at(state: State) -> dict[Volume, Look]:
    return {volume: _Walk(volume, state.scope).run() for volume in state.volumes}


def is_empty(volume: Volume, scope: Scope) -> bool:
    walk = _Walk(volume, scope, until_a_file=True)
    try:
        return walk.run().empty
    except StateError:
        return False  # what cannot be read may hold files


class _Walk:
    def __init__(self, volume: Volume, scope: Scope, until_a_file: bool = False) -> None:
        self._volume, self._scope, self._look, self._until_a_file = volume, scope, Look(), until_a_file
        self._foreign = {*volume.mounts, f"{volume.path}/lost+found"}

    def run(self) -> Look:
        path = self._volume.path
        try:
            with self._volume.folder(path) as root:
                found = os.fstat(root)
                self._look.stamps[path] = Stamp(found.st_mode, found.st_uid, found.st_gid)
                self._folder(root, path, 1)
        except FileNotFoundError:
            pass  # the agent has not made it yet
        except OSError as error:
            raise StateError.at("read the state folder", path, error) from None
        return self._look

    def _folder(self, folder: int, folder_path: str, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise StateError(f"{folder_path!r} is over {MAX_DEPTH} folders deep. Add it to state.exclude.")
        with os.scandir(folder) as scan:
            entries = list(scan)
        for entry in entries:
            if self._until_a_file and not stat.S_ISDIR(next(reversed(self._look.stamps.values())).mode):
                return
            path = f"{folder_path}/{entry.name}"
            try:
                if self._entry(folder, entry, path):
                    with opened(entry.name, FOLDER_FLAGS, folder) as inner:
                        self._folder(inner, path, depth + 1)
            except OSError as error:
                if error.errno not in (*GONE, errno.EINVAL):
                    raise StateError.at("read", path, error) from None
                for gone in [known for known in self._look.stamps if is_within(known, path)]:
                    del self._look.stamps[gone]

    def _entry(self, folder: int, entry: os.DirEntry[str], path: str) -> bool:
        """Notes one entry, and says whether to look inside it."""
        is_folder = entry.is_dir(follow_symlinks=False)
        database = database_of(path)
        if database and not is_database(folder, name_of(database)):
            database = None
        role = "excluded" if path in self._foreign else self._scope.role(path, is_folder, database)
        if role == "excluded":
            self._look.excluded.add(path)
            return False
        if role == "transient":
            self._look.transient.add(path)
            return is_folder
        found = entry.stat(follow_symlinks=False)
        if stat.S_ISREG(found.st_mode):
            self._look.stamps[path] = file_stamp(found)
        elif stat.S_ISDIR(found.st_mode):
            self._look.stamps[path] = Stamp(found.st_mode, found.st_uid, found.st_gid)
        elif stat.S_ISLNK(found.st_mode):
            target = os.readlink(entry.name, dir_fd=folder)
            self._look.stamps[path] = Stamp(found.st_mode, found.st_uid, found.st_gid, target=target)
        else:
            self._look.special.add(path)
        return stat.S_ISDIR(found.st_mode)
