"""What a sidecar is, whoever stops and starts its agent: its parts, its status, and the agent's signals."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import ParamSpec, TypeVar

from rollbackd.agent.heartbeat_file import HeartbeatFile
from rollbackd.api.metrics import Metrics
from rollbackd.checkpoint.cache import PackCache
from rollbackd.checkpoint.checkpoints import Checkpoints
from rollbackd.checkpoint.pieces import Pieces
from rollbackd.checkpoint.scratch import Scratch
from rollbackd.checkpoint.state import State
from rollbackd.errors import RollbackdError
from rollbackd.health.deferral import Deferral
from rollbackd.health.life import Life
from rollbackd.journal.records import Armed, Cause, Checkpoint, Damage, Failure, Good, Record
from rollbackd.journal.writer import Journal
from rollbackd.policy.model import CheckpointPolicy, Policy
from rollbackd.protocol.status import Status
from rollbackd.recovery.keep import retention_of
from rollbackd.recovery.steps import Recovery
from rollbackd.store.interface import StoreError
from rollbackd.views.events import event_of
from rollbackd.views.status import recorded_status

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger(__name__)

TICK = 0.2


def checkpoints_for(
    journal: Journal, state: State, revision: str, policy: CheckpointPolicy, scratch: Path | None
) -> Checkpoints:
    remote = journal.store.url.startswith("s3://")
    pieces = Pieces(journal.store, PackCache(scratch, policy.cache_size) if remote else None)
    return Checkpoints(journal, pieces, state, revision, Scratch(scratch, policy.scratch_size), policy.max_pause)


class Sidecar:
    def __init__(
        self,
        name: str,
        policy: Policy,
        checkpoints: Checkpoints,
        heartbeat_file: HeartbeatFile,
        status: Callable[[], Status],
    ) -> None:
        self.name, self.policy, self.checkpoints, self.journal = name, policy, checkpoints, checkpoints.journal
        self.recovery = Recovery(checkpoints, policy.recover)
        self.metrics = Metrics(self.journal, status)
        self.retention = retention_of(policy)
        self.deferral = Deferral(policy.checkpoint.max_defer)
        self.life: Life | None = None
        self.store_error: str | None = None
        self.checkpoint_error: str | None = None
        self.records_queued = asyncio.Event()
        self._heartbeat_file = heartbeat_file
        self._heard = False
        self._last_tick = time.monotonic()
        self._announced = 0
        self._worker = ThreadPoolExecutor(1, "state")

    async def work(self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs what touches the state: off the event loop, so that probes answer, and one job at a time."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._worker, partial(job, *args, **kwargs))
        finally:
            self.announce()

    def queue(self, record: Record) -> None:
        self.journal.queue(record)
        self.records_queued.set()

    @property
    def armed(self) -> bool:
        by_policy = self.policy.detect.heartbeat_timeout is not None
        return by_policy or self._heard or self.journal.history.armed_revision == self.checkpoints.revision

    def begin_life(self, checkpoint: int | None, under_way: bool = False) -> Life:
        now = self._last_tick = time.monotonic()
        self.life = Life(self.policy, now, self.armed or under_way, under_way)
        self.life.started_from = checkpoint
        self.deferral.defer(0, now)
        if checkpoint is not None:
            self.life.add_candidate(checkpoint, now)
        self.records_queued.set()
        return self.life

    def heartbeat(self, earliest: float | None = None) -> None:
        if self.life:
            now = time.monotonic()
            self.life.heartbeat(earliest or now, now)
            if not self._heard and self.journal.history.armed_revision != self.checkpoints.revision:
                self.queue(Armed(revision=self.checkpoints.revision))
            self._heard = True

    def listen(self) -> float | None:
        """One tick. If the heartbeat file was touched since the last, returns when that one was."""
        before, self._last_tick = self._last_tick, time.monotonic()
        if self.life and self._last_tick - before > 2 * TICK:
            self.life.excuse(self._last_tick - before, self._last_tick)
        return before if self._heartbeat_file.touched() else None

    def hang(self) -> Failure | None:
        detail = self.life.hang(time.monotonic()) if self.life else None
        return self.failure("hang", detail) if detail and self.policy.recover.actions.hang != "ignore" else None

    def failure(self, cause: Cause, detail: str, when: float | None = None, key: str | None = None) -> Failure:
        onset = when = when or time.time()
        if self.life and self.life.last_heartbeat:
            onset = min(when, time.time() - (time.monotonic() - self.life.last_heartbeat))
        return Failure(time=when, cause=cause, detail=detail, onset=onset, revision=self.checkpoints.revision, key=key)

    def promote(self) -> None:
        history = self.journal.history
        proven = [history.checkpoints.get(number) for number in self.life.promote()] if self.life else []
        if good := tuple(c.number for c in proven if c and not c.torn and history.verdict(c.number) != "good"):
            self.queue(Good(checkpoints=good))

    async def take_checkpoint(self, save: Callable[[], Checkpoint | None]) -> Checkpoint | None:
        life = self.life
        try:
            if self.store_error:
                raise StoreError(self.store_error)
            saved = await self.work(save)
        except RollbackdError as error:
            self.metrics.checkpoint_failures += 1
            if str(error) not in (self.checkpoint_error, self.store_error):
                log.error("no checkpoint: %s", error)
            self.checkpoint_error = str(error)
            raise
        self.checkpoint_error = None
        if life and saved:
            life.add_candidate(saved.number, time.monotonic())
        return saved

    def base_status(self) -> Status:
        loaded = self.journal.loaded
        status = (
            recorded_status(self.name, self.journal.history) if loaded else Status(agent=self.name, phase="Starting")
        )
        live = {"store_error": self.store_error, "checkpoint_error": self.checkpoint_error, "protected": self.armed}
        return status.model_copy(update=live | {"history_known": loaded, "paths": self.checkpoints.state.scope.paths})

    def announce(self) -> None:
        """Logs the events that this sidecar has added to the journal."""
        if not self.journal.claimed:
            return
        for sequence, record in self.journal.history.events:
            if sequence > max(self._announced, self.journal.claimed_at):
                self._announced = sequence
                if not isinstance(record, Damage):  # logged where it was found, with what to do
                    event = event_of(sequence, record)
                    log.log(logging.WARNING if event.warning else logging.INFO, "%s", event.message)
