"""An agent that has never worked under the launcher, whose init may insist on being PID 1. No I/O."""

from rollbackd.journal.history import History
from rollbackd.journal.records import Decision
from rollbackd.recovery.lifecycle import Rules, hold

NOT_PID_1 = "exit code 100"
"""How s6-overlay ends when it finds another process in its place."""

_CAUSE = "The launcher is PID 1 of the container, which an init such as s6 does not allow. If the image has one, "
_REPLACE = "set recover.mode: replace in the policy, and delete the pod"
_BYPASS = "set command to the program that it starts"


def under_launcher(decision: Decision, history: History, rules: Rules, replaceable: bool) -> Decision:
    """The lifecycle's decision, cut short where no restart can help, and with advice if it is a hold.

    Other failures keep their restarts: at an installation, what the agent needs is often not up yet.
    """
    incident = history.incident
    assert incident
    refused = all(failure.detail == NOT_PID_1 for failure in incident.failures)
    if history.good and not refused:
        return decision
    hopeless = refused and len(incident.failures) > 1 and not (history.good or rules.recover.fallbacks)
    if hopeless and decision.action != "hold":
        decision = hold(history, rules, decision.time, "it ends with exit code 100, and has never worked")
    if decision.action != "hold":
        return decision
    return decision.model_copy(update={"reason": f"{decision.reason}. {_CAUSE}{_REPLACE if replaceable else _BYPASS}"})


def suspects_launcher(history: History) -> bool:
    return bool(history.held and history.decision and _CAUSE in history.decision.reason)
