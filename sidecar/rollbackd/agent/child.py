"""The agent as our own child, for `rollbackd run`."""

import asyncio
import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import PurePath
from typing import NamedTuple

from rollbackd.agent import proc
from rollbackd.agent.execution import Execution, exit_of, why_unrunnable
from rollbackd.agent.group import Group
from rollbackd.agent.members import MARK_VARIABLE
from rollbackd.agent.runner import UNRUNNABLE_CODE, Changes, Ended, Load, Ran, Streams, describe_exit
from rollbackd.agent.stderr import StderrRelay, stderr_writer
from rollbackd.policy.recover import Fallback

SETTLE_TIMEOUT = 1.0
SETTLE_POLL = 0.005

# If we are killed, its input closes and it ends the agent, which the next `run` must not restore beneath.
_GUARD = 'read -r group && ! read -r _ && kill -s KILL -- "-$group"'


class _Life(NamedTuple):
    group: Group
    guard: "subprocess.Popen[bytes]"
    watch: "asyncio.Task[None]"
    relay: StderrRelay | None


class Child:
    def __init__(self, command: Sequence[str], variables: Mapping[str, str], lock: int, mark: str) -> None:
        """The descriptor `lock` stays open for as long as the agent may be running."""
        self.on_change: Callable[[], None] = lambda: None
        self.ended: Ended | None = None
        self._command, self._lock, self._mark = command, lock, mark
        self._variables = {**os.environ, **variables}
        if self._variables.get(MARK_VARIABLE) == mark:  # the agent itself started us
            del self._variables[MARK_VARIABLE]
        self._life: _Life | None = None
        self._ending_with_agent: set[Execution] = set()
        self._stderr_writer = stderr_writer()

    async def sweep(self) -> None:
        """Kills what an earlier `run` left behind when it was killed."""
        await Group(None, self._mark).end()

    async def start(self, fallback: Fallback | None) -> None:
        if self._life:
            await self.stop()
        self.ended = None
        changes = Changes.of(fallback, command_length=1)
        command = [*self._command[: changes.keep], *changes.words]
        try:
            self._life = self._spawn(command, {**self._variables, **changes.variables, MARK_VARIABLE: self._mark})
        except (OSError, ValueError) as error:
            self._end(Ended(UNRUNNABLE_CODE, why_unrunnable(error, command[0]), unrunnable=True))

    async def stop(self, grace: float = 0) -> None:
        if life := self._life:
            life.watch.cancel()
        await self._cancel_commands()
        if life:
            await life.group.end(grace)
            await self._cancel_commands()
        if life and life.relay:
            life.relay.close()
            await life.relay.flush()
        if life and life is self._life:
            self._life = None
            life.guard.communicate(b"\n")
        self.ended = None

    async def execute(
        self,
        command: Sequence[str],
        timeout: float,
        variables: Mapping[str, str] | None = None,
        folder: str | None = None,
        outlives_agent: bool = False,
        streams: Streams | None = None,
    ) -> Ran:
        # The mark lets the next `run` sweep away a load of ours, which could otherwise finish after its own.
        mark = {MARK_VARIABLE: self._mark} if streams and streams.input is not None else {}
        try:
            execution = Execution(
                command, {**self._variables, **(variables or {}), **mark}, folder, streams or Streams()
            )
        except (OSError, ValueError) as error:
            return Ran("unrunnable", output=why_unrunnable(error, command[0], folder))
        if not outlives_agent:
            self._ending_with_agent.add(execution)
        try:
            return await execution.result(timeout)
        finally:
            self._ending_with_agent.discard(execution)

    async def recent_stderr(self, seconds: float) -> str:
        return life.relay.recent(seconds) if (life := self._life) and life.relay else ""

    async def load(self) -> Load | None:
        return self._life.group.load() if self._life else None

    def paused(self, deadline: float, report: Callable[[float], None]) -> AbstractContextManager[None]:
        return life.group.paused(deadline, report) if (life := self._life) else nullcontext()

    def mapped(self) -> set[int] | None:
        return life.group.mapped() if (life := self._life) else set()

    def _spawn(self, command: Sequence[str], variables: Mapping[str, str]) -> _Life:
        guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            env=self._variables,
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=[self._lock],
            start_new_session=True,
        )
        assert guard.stdin
        relay = StderrRelay.open(self._stderr_writer)
        stdout, stderr = (relay.stdout, relay.stderr) if relay else (None, None)
        try:
            process = subprocess.Popen(command, env=variables, stdout=stdout, stderr=stderr, start_new_session=True)
        except (OSError, ValueError):
            if relay:
                relay.close()
            guard.communicate()
            raise
        guard.stdin.write(b"%d\n" % process.pid)
        group = Group(process.pid, self._mark)
        watch = asyncio.create_task(self._watch(exit_of(process), group, command, relay), name="exit")
        return _Life(group, guard, watch, relay)

    async def _watch(
        self, exited: "asyncio.Future[int]", group: Group, command: Sequence[str], relay: StderrRelay | None
    ) -> None:
        code = await exited
        if relay:
            await relay.agent_exited()
        try:
            restarted = code == 0 and await _left_a_copy(group, command)
        except OSError:  # out of descriptors, say: the exit must be told all the same
            restarted = False
        self._end(Ended(code, describe_exit(code), restarted_itself=restarted))

    def _end(self, ended: Ended) -> None:
        self.ended = ended
        self.on_change()

    async def _cancel_commands(self) -> None:
        await asyncio.gather(*(execution.cut_off("cancelled") for execution in self._ending_with_agent))


async def _left_a_copy(group: Group, command: Sequence[str]) -> bool:
    name = PurePath(next((word for word in command[1:] if not word.startswith("-")), command[0])).name
    deadline = time.monotonic() + SETTLE_TIMEOUT
    while True:
        # One that is still busy may be on its way to setsid or exec.
        settled = not proc.thread_states(one.id for one in group.members()) & {"R", "D"}
        if any(name in _names(proc.arguments(one.id)) for one in group.detached()):
            return True
        if settled or time.monotonic() > deadline:
            return False
        await asyncio.sleep(SETTLE_POLL)


def _names(arguments: list[str]) -> set[str]:
    """Words inside an argument count too, for `sh -c 'sleep 1; python agent.py'`."""
    return {PurePath(word).name for argument in arguments for word in (argument, *argument.split())} - {""}
