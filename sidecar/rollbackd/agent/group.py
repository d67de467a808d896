"""The agent's process group: signalling it, and pausing it for a bounded time."""

import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from glob import glob
from pathlib import Path

POLL = 0.0003
SYSCALL_WAIT = 0.005
_AT_REST = {b"T", b"t", b"Z", b"X"}


class Group:
    """Only Linux tells us the state of each member. Elsewhere a group has no members that we can see."""

    def __init__(self, leader: int) -> None:
        self._id = leader
        self.ended = False
        """Once it has, its number may be another group's."""

    def signal(self, number: int) -> bool:
        if self.ended:
            return False
        try:
            os.killpg(self._id, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    @property
    def alive(self) -> bool:
        """Orphans that nobody reaps, as in a container with no init, stay in their group and do not count."""
        return self.signal(0) and _thread_states(self._members()) != {b"Z"}

    def mapped(self) -> set[int] | None:
        """The inodes of the files that it can write to with no system call, and so with no sign."""
        inodes: set[int] = set()
        for process in self._members():
            try:
                maps = Path(process, "maps").read_bytes()
            except (FileNotFoundError, ProcessLookupError):
                continue
            except OSError:
                return None
            inodes.update(map(int, re.findall(rb" rw.s \S+ \S+ (\d+)", maps)))
        return inodes if self.ended or os.path.exists("/proc/self/maps") else None

    @contextmanager
    def paused(self, deadline: float, report: Callable[[float], None]) -> Iterator[None]:
        """A thread of its own resumes the group at the deadline, whatever the caller is stuck in."""
        members, done = self._members(), threading.Event()

        def resume() -> None:
            done.wait(deadline - time.monotonic())
            with stopping:
                self.signal(signal.SIGCONT)
                report(time.monotonic() - began)

        stopping, resumer = threading.Lock(), threading.Thread(target=resume, name="resume")
        with stopping:
            resumer.start()
            began = time.monotonic()
            self.signal(signal.SIGSTOP)
        try:
            while time.monotonic() < deadline:
                time.sleep(POLL)
                # One that is deep in a system call, such as vfork, stops as it comes out.
                waited = time.monotonic() - began > SYSCALL_WAIT
                if (members or waited) and _thread_states(members) <= _AT_REST | ({b"D"} if waited else set()):
                    break
            yield
        finally:
            done.set()
            resumer.join()

    def _members(self) -> list[str]:
        return [
            folder for folder in glob("/proc/[0-9]*") if not self.ended and _status(folder)[2:3] == [b"%d" % self._id]
        ]


def _thread_states(processes: list[str]) -> set[bytes]:
    return {state for process in processes for thread in glob(f"{process}/task/*") for state in _status(thread)[:1]}


def _status(folder: str) -> list[bytes]:
    """State, parent, group and so on. Nothing, for a process that has gone."""
    with suppress(OSError), open(f"{folder}/stat", "rb", buffering=0) as file:
        return file.read(1024).rpartition(b")")[2].split()
    return []
