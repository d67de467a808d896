"""Reads a recovery that was recorded in format 1, whose decisions have a `rung` and no `state`. No I/O."""

from rollbackd.journal.incident import Incident
from rollbackd.journal.records import Decision, RecoveryState


def state_after(decision: Decision, incident: Incident) -> RecoveryState:
    """The stage that such a decision leaves its incident in. A plain restart changes nothing."""
    state = incident.state
    failed = (*state.failed, decision.bad) if decision.bad else state.failed
    match decision.action:
        case "rollback" if decision.cause in ("violation", "alert"):
            return RecoveryState(stage="rolled_back", older=decision.checkpoint, failed=failed)
        case "rollback" | "fallback" if decision.checkpoint:  # made on no evidence, so it is an undecided trial
            return RecoveryState(stage="trying", older=decision.checkpoint, failed=failed)
        case "retest":
            return RecoveryState(failed=failed)
        case "return":
            return RecoveryState(stage="returned", older=decision.checkpoint, passed=decision.checkpoint, failed=failed)
        case "fallback":
            return RecoveryState(stage="on_fallback", gave_up=decision.time)
        case "revert":
            return RecoveryState(stage="reverted", older=decision.checkpoint, failed=failed)
        case "hold":
            return RecoveryState(stage="held", gave_up=state.gave_up or (decision.time if decision.rung else None))
    return state
