"""$ROLLBACKD_HEARTBEAT: a file to touch, for a heartbeat with no code."""

import os
from contextlib import suppress
from pathlib import Path


class HeartbeatFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with suppress(FileExistsError):
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
            os.fchmod(descriptor, 0o666)  # the agent may be another user; its folder decides who gets here
            os.close(descriptor)
        self._seen = self._stamp()

    def touched(self) -> bool:
        """Since the last call."""
        before, self._seen = self._seen, self._stamp()
        return self._seen is not None and self._seen != before

    def _stamp(self) -> tuple[int, int] | None:
        try:
            found = self.path.lstat()
        except OSError:
            return None
        return found.st_mtime_ns, found.st_ctime_ns
