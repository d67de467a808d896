"""Which checkpoint an incident should try next. No I/O."""

from itertools import pairwise

from rollbackd.journal.history import History, Incident
from rollbackd.journal.records import Checkpoint


def in_reach(history: History, incident: Incident, max_loss: float) -> list[Checkpoint]:
    """The failed state's ancestors that may be restored, newest first."""
    reachable, first_change = [], incident.first.time
    for child, checkpoint in pairwise(history.lineage(incident.failed_state)):
        if child.sha256 != checkpoint.sha256:
            first_change = child.since
        if incident.first.time - first_change > max_loss:
            break
        verdict = history.verdict(checkpoint.number)
        trusted = verdict == "good" or (verdict == "candidate" and checkpoint.kind != "failed")
        usable = checkpoint.files > 0 and checkpoint.number not in history.damaged
        if trusted and usable and checkpoint.time <= incident.first.onset:
            reachable.append(checkpoint)
    return reachable


def next_to_try(history: History, onset: float, reachable: list[Checkpoint], tried: list[Checkpoint]) -> int | None:
    """The newest good one. After a try, one at least twice as far before the onset, so that ten tries span hours."""
    failed = {checkpoint.sha256 for checkpoint in tried}
    left = [c for c in reachable if c.sha256 not in failed and (not tried or c.number < tried[-1].number)]
    left = [c for c in left if history.verdict(c.number) == "good"] or left
    if not left:
        return None
    distance = 2 * (onset - tried[-1].time) if tried else 0
    return next((c for c in left if onset - c.time >= distance or c.kind == "requested"), left[-1]).number
