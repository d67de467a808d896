"""The loop and the status that are the same under `run` and in a pod."""

import asyncio
import logging
import os
import signal
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

from rollbackd.agent.heartbeat_file import HeartbeatFile
from rollbackd.checkpoint.checkpoints import Checkpoints
from rollbackd.errors import RollbackdError
from rollbackd.journal.records import Started
from rollbackd.policy.model import Policy
from rollbackd.protocol.calls import (
    RestoreAnswer,
)
from rollbackd.protocol.pod import HEARTBEAT_NAME
from rollbackd.protocol.status import Phase, Status
from rollbackd.recovery.decide import retest
from rollbackd.supervisor.gate import Gate
from rollbackd.supervisor.lease import keep_lease
from rollbackd.supervisor.periodic import take_periodic
from rollbackd.supervisor.sidecar import Sidecar
from rollbackd.supervisor.upkeep import Upkeep

log = logging.getLogger(__name__)


class Driver(ABC):
    """Subclasses know how the agent is stopped and started."""

    def __init__(self, name: str, policy: Policy, checkpoints: Checkpoints, shared_folder: Path) -> None:
        self.sidecar = Sidecar(name, policy, checkpoints, HeartbeatFile(shared_folder / HEARTBEAT_NAME), self.status)
        self.journal, self.recovery, self.gate = self.sidecar.journal, self.sidecar.recovery, Gate(self.sidecar)
        self.started = False
        """Whether the agent has been allowed to start."""
        self.stopping = False
        self.wake = asyncio.Event()
        self.control = asyncio.Lock()
        """Held by whoever may stop or start the agent."""
        self.upkeep = Upkeep(self.sidecar)

    @abstractmethod
    async def step(self) -> float:
        """Looks at the agent and does what is due. Returns the seconds until the next step."""

    @abstractmethod
    async def finish(self) -> None:
        """Takes the final checkpoint."""

    @abstractmethod
    async def restore_running(self, number: int, key: str | None) -> RestoreAnswer: ...

    @abstractmethod
    async def retest(self) -> None: ...

    @property
    @abstractmethod
    def running(self) -> bool:
        """Whether the agent may be using the state."""

    @property
    @abstractmethod
    def checkpoints_due(self) -> bool: ...

    async def supervise(self) -> None:
        """Until a signal, or until the agent is done. A task that dies takes the sidecar with it."""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        tasks = [
            asyncio.create_task(keep_lease(self.sidecar), name="lease"),
            asyncio.create_task(take_periodic(self.sidecar, self._due), name="periodic"),
            asyncio.create_task(self.upkeep.run(self._due), name="upkeep"),
        ]
        try:
            while not self.stopping:
                self.wake.clear()
                for task in tasks:
                    if task.done():
                        task.result()
                async with self.control:
                    wait = await self.step()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.wake.wait(), wait)
        finally:
            self.stopping = True
            try:
                async with self.control:
                    await self.finish()
            finally:
                for task in tasks:
                    task.cancel()
                if self.journal.claimed and not self.sidecar.store_error:
                    with suppress(RollbackdError):  # the lease then expires
                        await self.sidecar.work(self.journal.release)

    async def confirm(self) -> None:
        """Once in each life, when the agent has gone on working."""
        life = self.sidecar.life
        if not (life and life.confirmation_due and life.confirmed and self.journal.claimed):
            return
        if life.started_from and life.started_from != self.journal.history.started_from:
            self.sidecar.queue(Started(checkpoint=life.started_from))
            life.started_from = None
        if self.recovery.failure_queued or not retest(self.journal.history, self.recovery.policy, time.time()):
            life.confirmation_due = False
            self.recovery.confirm()
            self.sidecar.records_queued.set()
        elif not self.sidecar.store_error:
            life.confirmation_due = False
            try:
                await self.retest()
            except RollbackdError as error:
                log.error("the failed state is not tried again: %s", error)
                self.recovery.confirm()

    def status(self) -> Status:
        status, life = self.sidecar.base_status(), self.sidecar.life
        alive = life is not None and not self.journal.fenced
        heard = life is not None and (not life.armed or life.last_heartbeat is not None)
        return status.model_copy(
            update={
                "phase": self._phase(),
                "message": str(self.gate.obstacle or "") or status.message,
                "held": status.held or self.gate.other_files,
                "waiting_for": self.gate.waiting_for,
                "started": self.started,
                "alive": alive,
                "ready": alive and heard and not self.stopping,
            }
        )

    def _phase(self) -> Phase:
        history = self.journal.history
        if self.journal.fenced:
            return "Fenced"
        if self.stopping:
            return "Stopping"
        if self.gate.other_files or (history.held and self.journal.claimed and not self.running):
            return "Held"
        if self.journal.claimed and (history.incident or history.pending or self.recovery.plain):
            return "Recovering"
        return "Running" if self.running else "Starting"

    def heartbeat(self) -> None:
        self.sidecar.heartbeat()

    def _due(self) -> bool:
        return self.checkpoints_due and not self.stopping

    def _on_signal(self, number: int) -> None:
        if self.stopping and number == signal.SIGINT:
            os._exit(1)  # a second Ctrl-C; every step is safe to interrupt
        self.stopping = True
        self.wake.set()
