"""The loop and the commands that are the same under `run` and in a pod."""

import asyncio
import logging
import os
import signal
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import partial
from pathlib import Path

from rollbackd.agent.heartbeat_file import HeartbeatFile
from rollbackd.checkpoint.checkpoints import Checkpoints
from rollbackd.checkpoint.prune import preview
from rollbackd.errors import RollbackdError
from rollbackd.journal.lookup import find_checkpoint
from rollbackd.journal.records import Failure, Started
from rollbackd.policy.model import Policy
from rollbackd.protocol.calls import (
    CheckpointCall,
    DeferCall,
    Message,
    PinCall,
    PruneAnswer,
    PruneCall,
    RestoreAnswer,
    RestoreCall,
    ResumeAnswer,
    ResumeCall,
)
from rollbackd.protocol.pod import HEARTBEAT_NAME
from rollbackd.protocol.status import CheckpointInfo, Phase, Status
from rollbackd.recovery import manual
from rollbackd.recovery.decide import retest
from rollbackd.store.interface import StoreError
from rollbackd.supervisor.gate import Gate
from rollbackd.supervisor.lease import keep_lease
from rollbackd.supervisor.periodic import take_periodic
from rollbackd.supervisor.sidecar import Sidecar
from rollbackd.supervisor.upkeep import Upkeep
from rollbackd.views.status import checkpoint_info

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
        self._control = asyncio.Lock()
        self._upkeep = Upkeep(self.sidecar)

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
            asyncio.create_task(self._upkeep.run(self._due), name="upkeep"),
        ]
        try:
            while not self.stopping:
                self.wake.clear()
                for task in tasks:
                    if task.done():
                        task.result()
                async with self._control:
                    wait = await self.step()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.wake.wait(), wait)
        finally:
            self.stopping = True
            try:
                async with self._control:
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
        failed_since = any(isinstance(record, Failure) for record in list(self.journal.queued))
        if failed_since or not retest(self.journal.history, self.recovery.policy, time.time()):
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
        return status.model_copy(
            update={
                "phase": self._phase(),
                "message": str(self.gate.obstacle or "") or status.message,
                "held": status.held or self.gate.other_files,
                "waiting_for": self.gate.waiting_for,
                "started": self.started,
                "alive": alive,
                "ready": alive
                and not self.stopping
                and life is not None
                and bool(not life.armed or life.last_heartbeat),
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

    async def checkpoint(self, call: CheckpointCall) -> CheckpointInfo:
        if not self.recovery.prepared:
            raise RollbackdError(
                f"the state is not ready to be checkpointed: {self.gate.obstacle or 'try again shortly'}"
            )
        saved = await self.sidecar.take_checkpoint(partial(manual.checkpoint, self.recovery, call.label))
        assert saved
        return checkpoint_info(self.journal.history, saved)

    async def defer(self, call: DeferCall) -> Message:
        seconds = self.sidecar.policy.checkpoint.max_defer if call.seconds is None else call.seconds
        self.sidecar.deferral.defer(seconds, time.monotonic())
        return Message()

    async def pin(self, call: PinCall) -> CheckpointInfo:
        self._require_store()
        return checkpoint_info(self.journal.history, await self.sidecar.work(manual.pin, self.journal, call))

    async def prune(self, call: PruneCall) -> PruneAnswer:
        self._require_store()
        if call.dry_run:
            return await self.sidecar.work(preview, self.journal.history, self._upkeep.keep)
        return await self._upkeep.prune()

    async def restore(self, call: RestoreCall) -> RestoreAnswer:
        async with self._control:
            self._require_store()
            history = self.journal.history
            if call.key and call.key in history.restored_keys:
                return RestoreAnswer(checkpoint=history.head or 0, undo=None, done=True)
            if call.key and history.pending and history.pending.key == call.key:
                return RestoreAnswer(checkpoint=history.pending.checkpoint or 0, undo=history.head, done=False)
            number = find_checkpoint(history, call.checkpoint).number
            try:
                if not self.running:
                    return await self.sidecar.work(manual.restore, self.recovery, number, call.key)
                # A working agent is not stopped for a checkpoint that cannot be restored.
                await self.sidecar.work(self.sidecar.checkpoints.verify, number, beside_disk=True)
                return await self.restore_running(number, call.key)
            finally:
                self.wake.set()

    async def resume(self, call: ResumeCall) -> ResumeAnswer:
        async with self._control:
            self._require_store()
            try:
                return await self.sidecar.work(manual.resume, self.recovery, call.keep_disk, self.running)
            finally:
                self.wake.set()

    def _require_store(self) -> None:
        if self.stopping or self.sidecar.store_error or not self.journal.claimed:
            why = (
                "it is stopping"
                if self.stopping
                else self.sidecar.store_error or self.gate.obstacle or "it is starting"
            )
            raise StoreError(f"the sidecar cannot do that yet: {why}")

    def _due(self) -> bool:
        return self.checkpoints_due and not self.stopping

    def _on_signal(self, number: int) -> None:
        if self.stopping and number == signal.SIGINT:
            os._exit(1)  # a second Ctrl-C; every step is safe to interrupt
        self.stopping = True
        self.wake.set()
