"""The sidecar in a pod, in replace mode: the kubelet starts the agent, and the operator deletes the pod."""

import asyncio
import hashlib
import logging
import time
from contextlib import suppress
from pathlib import Path

from rollbackd.api.doors import on_port, on_socket
from rollbackd.api.routes import add_operator_routes, admin_app, agent_app, port_app
from rollbackd.checkpoint.checkpoints import Checkpoints
from rollbackd.checkpoint.state import mounted_state
from rollbackd.errors import RollbackdError
from rollbackd.journal.records import Cause, Decision, Failure, Restart
from rollbackd.journal.writer import Fenced, Journal
from rollbackd.protocol.calls import RestoreAnswer
from rollbackd.protocol.pod import (
    AGENT_SOCKET_NAME,
    DRAINING_NAME,
    SYNC_WAIT,
    Exit,
    PodConfig,
    Report,
    SyncAnswer,
    SyncCall,
)
from rollbackd.protocol.signing import Verifier
from rollbackd.protocol.status import Status
from rollbackd.recovery import manual
from rollbackd.store.interface import Store
from rollbackd.supervisor.commands import Commands
from rollbackd.supervisor.driver import Driver
from rollbackd.supervisor.marker import MarkerFile
from rollbackd.supervisor.place import ADMIN_SOCKET_NAME
from rollbackd.supervisor.sidecar import TICK, checkpoints_for

log = logging.getLogger(__name__)

OPERATOR_SILENCE = 3 * SYNC_WAIT
VERIFY_RETRY = 2.0


class PodDriver(Driver):
    def __init__(self, config: PodConfig, checkpoints: Checkpoints, markers: MarkerFile) -> None:
        super().__init__(config.name, config.policy, checkpoints, Path(config.shared_folder))
        self._markers = markers
        self._draining_file = Path(config.private_folder, DRAINING_NAME)
        self._draining_file.unlink(missing_ok=True)  # the kubelet also runs preStop to restart just the sidecar
        self._report: Report | None = None
        self._reported_at = time.monotonic()
        self._start_checkpoint: int | None = None
        self._verified: Decision | None = None
        self.started = self.recovery.prepared = markers.marker.live
        if markers.marker.beating:
            self.sidecar.begin_life(None, under_way=True)

    @property
    def running(self) -> bool:
        return self.started

    @property
    def checkpoints_due(self) -> bool:
        """Not while init containers prepare the state. With no operator to say when they are done, assume so."""
        silent = time.monotonic() - self._reported_at > OPERATOR_SILENCE
        return self.started and (self._markers.marker.begun or silent)

    @property
    def _draining(self) -> bool:
        return bool(self._report and self._report.terminating) or self._draining_file.exists()

    async def step(self) -> float:
        with suppress(Fenced):
            if not self.journal.fenced:
                return await (self._watch() if self.started else self._open_gate())
        self.sidecar.life = None
        return SYNC_WAIT

    async def finish(self) -> None:
        if self.started and (self.checkpoints_due or self._report is None) and not self.journal.fenced:
            if not self.journal.claimed:
                await self.sidecar.work(self.journal.claim, self.sidecar.retention)
            saved = await self.sidecar.work(self.recovery.save_final)
            log.info("stopped; %s", f"the state is checkpoint {saved.number}" if saved else "the state is empty")

    async def restore_running(self, number: int, key: str | None) -> RestoreAnswer:
        return await self.sidecar.work(manual.decide_restore, self.recovery, number, key)

    async def retest(self) -> None:
        await self.sidecar.work(self.recovery.retest)

    def heartbeat(self, earliest: float | None = None) -> None:
        if self.started and not self._draining and not self.journal.fenced:
            self._ensure_life()
            self.sidecar.heartbeat(earliest)
            self._markers.update(beating=True)

    def status(self) -> Status:
        """The pod's readiness rests on neither the operator nor the store."""
        status, pending = super().status(), self._pending()
        alive = self.started and not self.journal.fenced and not (pending and _is_for_a_failure(pending))
        ready = alive and (self._markers.marker.beating or not self.sidecar.armed)
        replace = pending is not None and pending is self._verified and not status.store_error
        return status.model_copy(update={"alive": alive, "ready": ready, "replace": replace})

    async def sync(self, call: SyncCall) -> SyncAnswer:
        self._report, self._reported_at = call.report, time.monotonic()
        self.wake.set()
        # Uptime is only as fresh as the last report.
        deadline = time.monotonic() + min(SYNC_WAIT, max(self.sidecar.policy.checkpoint.confirm_after / 3, 1))
        while True:
            status = self.status()
            version = hashlib.sha256(status.model_dump_json().encode()).hexdigest()[:16]
            if version != call.seen or time.monotonic() > deadline:
                return SyncAnswer(status=status, version=version)
            await asyncio.sleep(TICK)

    async def _open_gate(self) -> float:
        try:
            wait = await self.gate.wait_left()
        finally:
            self._markers.update(claimed=self._markers.marker.claimed or self.journal.claimed)
        if wait or self.stopping:
            return wait
        self._start_checkpoint = self.recovery.starting()
        await self._flush()
        self._markers.update(live=True)
        self.started = True
        log.info("the state is ready, and the agent may start")
        return 0

    async def _watch(self) -> float:
        sidecar, report = self.sidecar, self._report
        touched = sidecar.listen()
        if report and (report.running or report.restart_count):
            self._markers.update(begun=True)
        if self._draining:
            sidecar.life = None  # a draining agent looks hung, and its exit is no failure
            return TICK
        if report and report.exit:
            await self._on_exit(report.exit, report.running)
        if touched:
            self.heartbeat(touched)
        if report and report.running and report is self._report:
            self._ensure_life()
            assert sidecar.life
            sidecar.life.seen_running(self._reported_at)
        if pending := self._pending():
            return await self._await_replacement(pending)
        sidecar.promote()
        if failure := sidecar.hang():
            await self._fail(failure)
            sidecar.begin_life(None, under_way=True)  # we cannot stop it, so the same process goes on
            return 0
        await self.confirm()
        return TICK

    async def _on_exit(self, exited: Exit, restarted: bool) -> None:
        key = f"{self.journal.owner}/{exited.container}/{exited.restart_count}"
        if key in (self._markers.marker.handled_exit, self.journal.history.failure_key):
            return
        cause: Cause = "oom" if exited.oom else "crash"
        age = time.time() - exited.time
        if restarted and age > max(OPERATOR_SILENCE, self.sidecar.policy.checkpoint.confirm_after):
            # The operator was away, and the kubelet's restart has held since.
            if exited.code:
                self.sidecar.queue(Restart(cause=cause, action="resume"))
        elif exited.code and not self._pending():
            # Kubernetes rounds the time down to a second.
            when = min(time.time(), exited.time + 1)
            await self._fail(self.sidecar.failure(cause, f"{exited.container}: exit code {exited.code}", when, key))
        else:
            self.sidecar.life = None
            self._markers.update(beating=False)
        self._markers.update(handled_exit=key)

    async def _fail(self, failure: Failure) -> None:
        sidecar = self.sidecar
        sidecar.life = self._start_checkpoint = None
        self._markers.update(beating=False)
        await sidecar.work(self.recovery.fail, failure, sidecar.store_error)
        decision = self.recovery.plain or self.journal.history.pending
        if failure.cause != "hang" and decision and decision.action in ("resume", "restart") and not decision.rung:
            self._start_checkpoint = self.recovery.starting()  # the kubelet's restart is ours
            await self._flush()
        self.recovery.plain = None

    async def _await_replacement(self, pending: Decision) -> float:
        life = self.sidecar.life
        if life and life.confirmed and _is_for_a_failure(pending):
            life.confirmation_due, self._verified = False, None
            self.recovery.confirm()  # the decision lapses
            await self._flush()
        elif pending is not self._verified and not self.sidecar.store_error:
            try:
                await self.sidecar.work(self.recovery.verify_decided)
            except RollbackdError as error:
                log.error("the pod cannot be replaced yet: %s", error)
                return VERIFY_RETRY
            self._verified = self.journal.history.pending
        return TICK

    def _pending(self) -> Decision | None:
        """The decision that waits for the pod to be replaced. One that a queued record ends does not."""
        return None if self.recovery.settling or not self.journal.claimed else self.journal.history.pending

    def _ensure_life(self) -> None:
        if not self.sidecar.life:
            self.sidecar.begin_life(self._start_checkpoint)
            self._start_checkpoint = None
            self._markers.update(begun=True)

    async def _flush(self) -> None:
        if not self.sidecar.store_error:
            with suppress(RollbackdError):  # they stay queued
                await self.sidecar.work(self.journal.flush)


def _is_for_a_failure(decision: Decision) -> bool:
    return decision.cause != "manual" and decision.action != "retest"


async def run_sidecar(config: PodConfig, pod_uid: str, store: Store) -> None:
    private = Path(config.private_folder)
    markers = MarkerFile(private)
    journal = Journal(store, pod_uid, f"pod/{pod_uid}", claimed_before=markers.marker.claimed)
    state = mounted_state(config.policy.state, config.mounts)
    checkpoints = checkpoints_for(journal, state, config.revision, config.policy.checkpoint, scratch=private)
    driver = PodDriver(config, checkpoints, markers)
    commands = Commands(driver)
    port = port_app(commands, driver.sidecar.metrics)
    add_operator_routes(port, Verifier(config.public_key, pod_uid), commands, driver.sync)
    async with (
        on_socket(agent_app(commands), Path(config.shared_folder, AGENT_SOCKET_NAME), 0o666),
        on_socket(admin_app(commands), private / ADMIN_SOCKET_NAME, 0o600),
        on_port(port, config.host, config.port),
    ):
        log.info("protecting %s as %s in %s", ", ".join(config.policy.state.paths), config.name, store.url)
        await driver.supervise()
