"""A running sidecar's status: what the journal says, and what only this process knows."""

import time

from rollbackd.api.metrics import Counts
from rollbackd.protocol.status import Condition, Phase, Status
from rollbackd.supervisor.driver import Driver
from rollbackd.supervisor.sidecar import wall
from rollbackd.views.conditions import effects_condition
from rollbackd.views.protection import protected_condition, protection
from rollbackd.views.status import recorded_status

_IDLE = "the agent is idle, so its next work will confirm the recovery"


def status_of(driver: Driver) -> Status:
    sidecar, journal, gate, life = driver.sidecar, driver.journal, driver.gate, driver.sidecar.life
    setup, blank = sidecar.setup, Status(agent=sidecar.setup.name, phase="Starting")
    recorded = recorded_status(setup.name, journal.history, time.time()) if journal.loaded else blank
    unconfirmed = _IDLE if life and life.idle and journal.history.incident else ""
    plain = f"restarting the agent: {sidecar.recovery.plain.reason}" if sidecar.recovery.plain else ""
    kubelet_readiness = life is not None and len(life.probes) > len(life.start.probes)
    back_to = pending.back_to if driver.wants_new_pod and (pending := sidecar.recovery.pending) else None
    status = recorded.model_copy(
        update=protection(sidecar.policy, driver.watch.signals, setup.probes, kubelet_readiness)
        | {
            "phase": _phase(driver),
            "message": str(gate.obstacle or "") or recorded.message or plain or unconfirmed,
            "paths": sidecar.checkpoints.state.scope.paths,
            "history_known": journal.loaded,
            "journal": journal.head if journal.loaded else None,
            "held": recorded.held or gate.other_files,
            "waiting_for": gate.waiting_for,
            "started": driver.started,
            "alive": driver.alive,
            "ready": driver.ready,
            "working": life is not None and life.confirmed,
            "replace": driver.wants_new_pod and not back_to,
            "revert_to": back_to.template if back_to else None,
            "store_error": sidecar.store_error,
            "checkpoint_error": sidecar.checkpoint_error,
        }
    )
    return status.model_copy(update={"conditions": _conditions(driver, status) if journal.loaded else ()})


def counts_of(driver: Driver) -> Counts:
    sidecar, response = driver.sidecar, driver.response
    return Counts(
        checkpoint_failures=sidecar.checkpoint_failures,
        upkeep_failures=sidecar.upkeep_failures,
        hook_failures=response.hooks.failures,
        unchecked=driver.validation.judge.failures,
        dependencies_down=len(response.dependencies.down),
        effects_in_doubt=len(driver.effects.in_doubt),
        unconfirmed_work=_unconfirmed_work(driver),
        objective=sidecar.policy.recover.objective,
    )


def _unconfirmed_work(driver: Driver) -> float:
    """For how long there has been work that no good checkpoint has."""
    sidecar, life, history, now = driver.sidecar, driver.sidecar.life, driver.journal.history, time.time()
    if not life:
        return 0
    if good := history.last_good():
        seconds = history.loss(history.head or 0, good.number, now)
    else:
        seconds = now - min((checkpoint.time for checkpoint in history.lineage(history.head)), default=now)
    # While captures fail, anything may have changed since the last, unless the agent has been idle throughout.
    looked = sidecar.checkpoints.at_head_since or wall(life.began)
    worked = not life.idle or (life.last_progress is not None and wall(life.last_progress) > looked)
    return max(seconds, now - looked) if sidecar.checkpoint_error and worked else seconds


def _phase(driver: Driver) -> Phase:
    journal, history = driver.journal, driver.journal.history
    if journal.fenced:
        return "Fenced"
    if driver.stopping.is_set():
        return "Stopping"
    if driver.gate.other_files or (history.held and journal.claimed and not driver.running):
        return "Held"
    if journal.claimed and (history.incident or history.pending or history.open_drill or driver.recovery.plain):
        return "Recovering"
    return "Running" if driver.running else "Starting"


def _conditions(driver: Driver, status: Status) -> tuple[Condition, ...]:
    errors = {f"log pattern {name}": log.error for name, log in driver.sidecar.setup.logs.items() if log.error}
    errors |= driver.response.hooks.errors | driver.validation.judge.unchecked
    listed = "; ".join(f"{check}: {error}" for check, error in list(errors.items())[:5])
    held = status.held
    return (
        protected_condition(status.protected, status.armed, status.missing, driver.sidecar.policy.recover.observe_only),
        Condition(type="Held", status=held, reason="Held" if held else "NotHeld", message=status.message * held),
        Condition(type="ChecksRun", status=not errors, reason="CheckFailed" if errors else "NoErrors", message=listed),
        effects_condition(driver.effects.in_doubt),
        *status.conditions,
    )
