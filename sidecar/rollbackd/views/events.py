"""The journal's notable records, in words. The log, `status` and Kubernetes Events all use these."""

from datetime import UTC, datetime

from rollbackd.journal.records import Closed, Damage, Decision, Failure, Record, Restore
from rollbackd.policy.duration import format_duration
from rollbackd.protocol.status import Event

_STEPS = {
    "resume": ("Resuming", "restarting the agent on its current state"),
    "restart": ("Restarting", "restarting the agent on its current state"),
    "rollback": ("RollingBack", "rolling back to checkpoint {}"),
    "retest": ("Retesting", "trying the failed state, checkpoint {}, once more"),
    "return": ("RollingBack", "returning to checkpoint {}, which worked"),
}


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def describe_failure(failure: Failure) -> str:
    return f"{failure.cause}: {failure.detail}"


def describe_decision(decision: Decision) -> str:
    wait = decision.start_at - decision.time
    if decision.action == "hold":
        state = f" on its first failed state, checkpoint {decision.checkpoint}" if decision.checkpoint else ""
        return (
            f"holding the agent{state}: {decision.reason}. It is started again in {format_duration(wait)}; "
            "to start it now, fix the cause and run 'rollbackd resume'"
        )
    after = f"; the agent starts in {format_duration(wait)}" if wait > 0 else ""
    return f"{_STEPS[decision.action][1].format(decision.checkpoint)}: {decision.reason}{after}"


def event_of(sequence: int, record: Record) -> Event:
    match record:
        case Failure():
            saved = f"is saved as checkpoint {record.checkpoint}" if record.checkpoint else "could not be saved"
            reason, message = "Failed", f"the agent failed ({describe_failure(record)}); its state {saved}"
        case Decision():
            reason, message = "Held" if record.action == "hold" else _STEPS[record.action][0], describe_decision(record)
        case Restore():
            reason, message = "Restored", f"restored checkpoint {record.checkpoint}, verified"
        case Closed():
            reason, message = "Recovered" if record.confirmed else "IncidentClosed", record.reason
        case Damage():
            what = f"checkpoint {record.checkpoint}" if record.checkpoint else "the store"
            reason, message = "Damaged", f"{what} is damaged: {record.detail}"
        case _:
            raise TypeError(f"{record.type} is not an event")
    warning = not isinstance(record, Restore | Closed)
    return Event(sequence=sequence, time=moment(record.time), reason=reason, message=message, warning=warning)
