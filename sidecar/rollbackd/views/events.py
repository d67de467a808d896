"""The journal's notable records, in words. The log, `status` and Kubernetes Events all use these."""

from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import groupby

from rollbackd.journal.records import (
    Closed,
    Damage,
    Decision,
    Drilled,
    Erased,
    Failure,
    Forked,
    Invalid,
    Primary,
    Record,
    Restore,
    Shrank,
    Unreverted,
)
from rollbackd.policy.duration import format_duration
from rollbackd.protocol.signals import one_line
from rollbackd.protocol.status import Event

_STEPS = {
    "resume": ("Resuming", "restarting the agent, not rolled back"),
    "restart": ("Restarting", "restarting the agent, not rolled back"),
    "trial": ("Trying", "trying checkpoint {}"),
    "rollback": ("RollingBack", "rolling back to checkpoint {}"),
    "retest": ("Retesting", "putting the newest state, checkpoint {}, back"),
    "return": ("RollingBack", "returning to checkpoint {}, which worked"),
    "drill": ("Drilling", "restoring checkpoint {} for a drill"),
}


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def describe_failure(failure: Failure) -> str:
    who = f"fallback {failure.fallback}: " if failure.fallback else ""
    where = f" in session {one_line(failure.session)!r}" if failure.session else ""
    step = f", at step {failure.step!r}" if failure.step else ""
    return f"{who}{failure.cause}{where}: {failure.detail}{step}"


def describe_decision(decision: Decision) -> str:
    wait = decision.start_at - decision.time
    if decision.action == "hold":
        state = f" on its newest state, checkpoint {decision.checkpoint}" if decision.checkpoint else ""
        return (
            f"holding the agent{state}: {decision.reason}. It is started again in {format_duration(wait)}; "
            "to start it now, fix the cause and run 'rollbackd resume'"
        )
    after = f"; the agent starts in {format_duration(wait)}" if wait > 0 else ""
    return f"{_step(decision)[1]}: {decision.reason}{after}"


def _step(decision: Decision) -> tuple[str, str]:
    if decision.action == "hold":
        return "Held", ""
    if decision.back_to:
        return "Reverting", f"going back to {decision.back_to.template} and its checkpoint {decision.checkpoint}"
    if decision.fallback:
        state = f"checkpoint {decision.checkpoint}" if decision.checkpoint else "the current state"
        return "FallingBack", f"starting fallback {decision.fallback} on {state}"
    if decision.session and decision.checkpoint:
        return "RollingBack", f"rolling session {one_line(decision.session)!r} back to checkpoint {decision.checkpoint}"
    reason, words = _STEPS[decision.action]
    return reason, words.format(decision.checkpoint)


def describe_shrink(shrank: Shrank) -> str:
    pins = " and ".join(map(str, shrank.pins))
    return (
        f"the state shrank at checkpoint {shrank.checkpoint}: {shrank.detail}. What it held is pinned as {pins}. "
        f"If that was a mistake, run 'rollbackd restore {shrank.pins[0]}'; if not, 'rollbackd unpin {shrank.pins[0]}'"
    )


def runs_of(numbers: Iterable[int]) -> str:
    """As in "1-4, 7"."""
    groups = groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in groups]
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs) or "none"


def _describe_erasure(erased: Erased) -> str:
    parts = {
        "the whole history": erased.everything,
        f"checkpoints {one_line(runs_of(erased.checkpoints))}": erased.checkpoints,
        f"the results of {one_line(', '.join(map(repr, erased.effects)))}": erased.effects,
        "earlier results": erased.results_before,
        "earlier failures' reasons": erased.reasons_before,
    }
    return (
        f"erased {'; '.join(part for part, given in parts.items() if given) or 'what was left of dropped checkpoints'}"
    )


def event_of(sequence: int, record: Record) -> Event:
    match record:
        case Failure(spared=str()):
            reason = "FailureObserved" if record.spared == "observed" else "FailureExcused"
            message = f"the agent failed ({describe_failure(record)}), and is not rolled back: {record.note}"
        case Failure():
            saved = f"is saved as checkpoint {record.checkpoint}" if record.checkpoint else "could not be saved"
            reason, message = "Failed", f"the agent failed ({describe_failure(record)}); its state {saved}"
            message += ", and 'rollbackd status --stacks' shows where it was" if record.stacks else ""
        case Decision():
            reason, message = _step(record)[0], describe_decision(record)
        case Restore():
            reason, message = "Restored", f"restored checkpoint {record.checkpoint}, verified"
        case Closed():
            reason, message = "Recovered" if record.confirmed else "IncidentClosed", record.reason
        case Damage():
            what = f"checkpoint {record.checkpoint}" if record.checkpoint else "the store"
            reason, message = "Damaged", f"{what} is damaged: {record.detail}"
        case Invalid():
            reason, message = "Invalid", f"checkpoint {record.checkpoint} will never be good: {record.detail}"
        case Shrank():
            reason, message = "StateShrank", describe_shrink(record)
        case Primary():
            reason, message = "FallbackEnded", f"going back to the primary agent: {record.reason}"
        case Forked():
            mode = "; it replays recorded effects, and makes no others" if record.replay else ""
            reason, message = "Forked", f"forked from checkpoint {record.checkpoint} of {record.agent}{mode}"
        case Unreverted():
            reason, message = "NotReverted", f"the upgrade is not reverted: {record.reason}"
        case Drilled():
            worked = f"the agent was up in {format_duration(record.seconds)}"
            reason, message = "Drilled", f"the drill is over: {record.error or worked}"
        case Erased():
            reason, message = "Erased", _describe_erasure(record)
        case _:
            raise TypeError(f"{record.type} is not an event")
    warning = not isinstance(record, Restore | Closed | Primary | Forked | Erased)
    return Event(sequence=sequence, time=moment(record.time), reason=reason, message=message, warning=warning)
