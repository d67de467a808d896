"""The agent as a child process, in a process group of its own."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

from rollbackd.agent.group import Group

POLL = 0.002
GROUP_EXIT_TIMEOUT = 1.0

# If we are killed, its input closes and it ends the agent, which the next `run` must not restore beneath.
_GUARD = 'read -r group && ! read -r _ && kill -s KILL -- "-$group"'


class Child:
    def __init__(self, process: asyncio.subprocess.Process, guard: "subprocess.Popen[bytes]") -> None:
        self.group = Group(process.pid)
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
        if grace and self.group.signal(signal.SIGTERM):
            await self._gone(grace)
        self.group.signal(signal.SIGKILL)
        await self._process.wait()
        await self._gone(GROUP_EXIT_TIMEOUT)
        self.group.ended = True
        self._guard.communicate(b"\n")

    async def _gone(self, timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self.group.alive:
                    await asyncio.sleep(POLL)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    return f"killed by signal {-code} ({signal.strsignal(-code)})"
