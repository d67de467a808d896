"""The agent as a child process, in a process group of its own."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

POLL = 0.01
GROUP_EXIT_TIMEOUT = 1.0

# If we are killed, its input closes and it ends the agent, which the next `run` must not restore beneath.
_GUARD = 'read -r group && ! read -r _ && kill -s KILL -- "-$group"'


class Child:
    def __init__(self, process: asyncio.subprocess.Process, guard: "subprocess.Popen[bytes]") -> None:
        self._process, self._guard = process, guard

    @classmethod
    async def start(cls, command: Sequence[str], variables: Mapping[str, str], lock: int) -> "Child":
        """The descriptor `lock` stays open for as long as the agent may be running."""
        guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, bufsize=0, pass_fds=[lock], start_new_session=True
        )
        assert guard.stdin
        try:
            process = await asyncio.create_subprocess_exec(
                *command, env=os.environ | dict(variables), start_new_session=True
            )
        except OSError:
            guard.communicate()
            raise
        guard.stdin.write(b"%d\n" % process.pid)
        return cls(process, guard)

    @property
    def exit_code(self) -> int | None:
        """Negative for a signal, and None while it runs."""
        return self._process.returncode

    async def wait(self) -> None:
        await self._process.wait()

    async def stop(self, grace: float = 0) -> None:
        """Ends the whole group: what the agent left running would write to the state during a restore."""
        if grace and self._signal(signal.SIGTERM):
            await self._gone(grace)
        self._signal(signal.SIGKILL)
        await self._process.wait()
        await self._gone(GROUP_EXIT_TIMEOUT)
        self._guard.communicate(b"\n")

    async def _gone(self, timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._signal(0) and not _only_zombies(self._process.pid):
                    await asyncio.sleep(POLL)

    def _signal(self, number: int) -> bool:
        try:
            os.killpg(self._process.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True


def _only_zombies(group: int) -> bool:
    """Orphans that nobody reaps, as in a container with no init, stay in their group. Only Linux can tell us."""
    states = set()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, ValueError):
            state, _, its_group, *_ = path.read_bytes().rpartition(b")")[2].split()
            if int(its_group) == group:
                states.add(state)
    return states == {b"Z"}


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    return f"killed by signal {-code} ({signal.strsignal(-code)})"
