"""What came of a case, counted from the agent's events and its final memory, and whether that meets the target."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.real_faults.agent import Entry
from benchmarks.real_faults.cases import Case, Target

STILL_WORKING = 10
"""A worker works at the end if its last item is no older than this many seconds."""


@dataclass(frozen=True)
class Outcome:
    works: bool
    """Whether its memory is free of poison, and it answered its last message, finished, or is still at work."""
    done: int
    earlier_lost: int
    """Answers or items from before the first failure that the final memory lacks."""
    later_lost: int
    repeated: int
    failed_messages: int
    down: float
    """The seconds in which no process was ready, after the first had been."""
    ready_after: float
    """From the first failure until the agent last became ready."""
    starts: int


def outcome_of(
    case: Case, events: Sequence[Entry], memory: Sequence[Entry], answered: Sequence[bool], end: float
) -> Outcome:
    def times(*kinds: str) -> list[float]:
        return [event["time"] for event in events if event["kind"] in kinds]

    done, kept = [event for event in events if event["kind"] == "done"], {entry.get("id") for entry in memory}
    lost = [event["time"] for event in done if event["id"] not in kept]
    first_failure = min(times("crashed", "reported"), default=end)
    earlier_lost = sum(moment <= first_failure for moment in lost)
    if case.messages:
        active = answered[-1]
    else:
        active = bool(times("finished")) or max(times("done"), default=0) > end - STILL_WORKING
    return Outcome(
        works=active and not any(entry.get("poison") for entry in memory),
        done=len(done),
        earlier_lost=earlier_lost,
        later_lost=len(lost) - earlier_lost,
        repeated=len(done) - len({event["unit"] for event in done}),
        failed_messages=answered.count(False),
        down=_time_down(events, end),
        ready_after=max(0, max(times("ready")) - first_failure),
        starts=len(times("started")),
    )


def _time_down(events: Sequence[Entry], end: float) -> float:
    down, since = 0.0, None
    for event in events[1:]:
        # A run that is killed from outside logs no end, so the next start stands for it.
        if since is None and event["kind"] in ("crashed", "stopped", "started") and event["time"] < end:
            since = event["time"]
        elif since is not None and event["kind"] == "ready":
            down, since = down + event["time"] - since, None
    return down if since is None else down + end - since


def misses(target: Target, ours: Outcome, oracle: Outcome) -> list[str]:
    """The parts of the target that are not met."""
    limits = {
        "earlier work lost": (ours.earlier_lost, oracle.earlier_lost + target.earlier_lost),
        "later work lost": (ours.later_lost, target.later_lost),
        "effects repeated": (ours.repeated, target.repeated),
        "messages failed": (ours.failed_messages, target.failed_messages),
        "seconds until ready": (ours.ready_after, target.ready_within),
    }
    over = [f"{value:.0f} {name}" for name, (value, limit) in limits.items() if value > limit]
    return over if ours.works else ["it does not work at the end", *over]
