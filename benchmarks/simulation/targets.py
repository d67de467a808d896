"""Runs a case under each supervisor, and judges the results against the targets of recovery."""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import mean
from typing import NamedTuple

from benchmarks.simulation.cases import FAMILIES, case
from benchmarks.simulation.rivals import Oracle, PlainRestarts
from benchmarks.simulation.sidecar import INTERVAL, POLICY, Sidecar
from benchmarks.simulation.world import Case, Outcome, World

LOUD, SILENT, IDLE, FLAKY, LEAK, RANDOM, FRESH, DORMANT, ON_USE, REPORTED, ANY_PACE, IN_OUTAGE = FAMILIES
BLAMELESS = (LOUD, SILENT, IDLE, FLAKY, LEAK, RANDOM)
POISONED = (FRESH, DORMANT, ON_USE, REPORTED, ANY_PACE, IN_OUTAGE)
MOST_FAILED_MESSAGES = 5


class Result(NamedTuple):
    case: Case
    plain: Outcome
    ours: Outcome
    oracle: Outcome


class Target(NamedTuple):
    words: str
    share: float
    """Of the cases, that must meet it."""
    cases: int
    missed: list[int]
    """The seeds of those that do not."""

    @property
    def met(self) -> bool:
        return self.cases > 0 and len(self.missed) <= (1 - self.share) * self.cases


def result_of(seed: int) -> Result:
    made = case(seed)
    worlds = [World(made) for _ in range(3)]
    return Result(made, *(w.run(kind(w)) for w, kind in zip(worlds, (PlainRestarts, Sidecar, Oracle), strict=True)))


def judged(results: Sequence[Result]) -> Iterator[Target]:
    def target(words: str, families: set[str], holds: Callable[[Result], bool | None], share: float = 1) -> Target:
        """`holds` gives None for a case that the target does not cover."""
        verdicts = {each.case.seed: holds(each) for each in results if each.case.family in families}
        covered = [seed for seed, verdict in verdicts.items() if verdict is not None]
        return Target(words, share, len(covered), [seed for seed in covered if not verdicts[seed]])

    blameless = set(BLAMELESS) - {FLAKY}
    yield target("State not the cause: no earlier work lost", blameless, lambda r: not r.ours.lost, 0.999)
    yield target("Half of all starts fail: no earlier work lost", {FLAKY}, lambda r: not r.ours.lost, 0.99)
    yield target("Named outage: no work at all lost", {LOUD}, lambda r: not (r.ours.lost or r.ours.set_aside))
    yield target("Silent outage: at most one later answer lost", {SILENT, IDLE}, lambda r: r.ours.set_aside <= 1)
    at_start = {FRESH, DORMANT, IN_OUTAGE}
    yield target("Poison at the start: cured", at_start, lambda r: r.ours.works)
    yield target("Poison at the start: the oracle's loss, plus an interval or 10%", at_start, _loses_little)
    yield target("Fresh poison, 0.2 s to start, not by replacement: ready within 30 s", {FRESH}, _is_prompt)
    on_use = {ON_USE, REPORTED}
    yield target("Poison on use: cured with at most 5 failed messages", on_use, _fails_few)
    yield target("Poison on use: the oracle's loss, plus an interval", on_use, _loses_little)


def time_down(results: Sequence[Result], families: set[str]) -> tuple[float, float]:
    """The mean seconds down under plain restarts, and under rollbackd."""
    chosen = [each for each in results if each.case.family in families]
    return mean(each.plain.down for each in chosen), mean(each.ours.down for each in chosen)


def _loses_little(result: Result) -> bool:
    """Work is counted in units, as seconds mean little for an agent that is mostly idle."""
    agent, least = result.case.agent, result.oracle.lost
    in_interval = math.ceil(INTERVAL / agent.gap) if agent.regular else 1 + math.ceil(3 * INTERVAL / agent.gap)
    return result.ours.lost <= least + max(in_interval - (agent.gap > INTERVAL and agent.regular), least / 10)


def _is_prompt(result: Result) -> bool | None:
    if result.case.agent.startup > 0.2 or result.case.mode == "replace":
        return None
    return result.ours.works and result.ours.back - result.ours.first_failure <= POLICY.recover.objective


def _fails_few(result: Result) -> bool:
    return result.ours.works and result.ours.failed_messages <= MOST_FAILED_MESSAGES
