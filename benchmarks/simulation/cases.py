"""Seeded cases, in families: each family is one kind of fault, over a spread of agents, lengths and modes."""

import math
import random
from collections.abc import Callable
from dataclasses import replace

from benchmarks.simulation.world import Agent, Case, Fault

LOUD = "openai.InternalServerError: Error code: 503 - {'error': {'message': 'The server is overloaded'}}"
AFTERWARDS = 1200
"""The seconds for which a case goes on after its fault, so that a wrong decision has time to show."""

Made = tuple[Agent, Fault, float]
"""With the time at which the fault is over."""


def _between(chance: random.Random, low: float, high: float) -> float:
    """Spread evenly over the orders of magnitude."""
    return math.exp(chance.uniform(math.log(low), math.log(high)))


def _agent(chance: random.Random, serves: bool | None = None) -> Agent:
    serves = chance.random() < 0.5 if serves is None else serves
    return Agent(
        serves=serves,
        gap=_between(chance, 5, 300) if serves else _between(chance, 1, 5),
        regular=chance.random() < 0.3 or not serves,
        startup=chance.choice([0.2, 0.2, 1, 4, 10]),
        reports=chance.choice(["nothing", "heartbeats", "progress"]),
        saves_request=chance.random() < 0.5,
    )


def _onset(chance: random.Random, agent: Agent) -> float:
    """Late enough for there to be a history to lose."""
    return chance.uniform(300, 600) + 8 * agent.gap


def _outage(chance: random.Random, error: str) -> Made:
    agent = _agent(chance)
    begins = _onset(chance, agent)
    ends = begins + _between(chance, 2, 3600)
    return agent, Fault((begins, ends), outage_on_use=agent.serves and chance.random() < 0.6, error=error), ends


def _idle_in_outage(chance: random.Random) -> Made:
    agent = _agent(chance, serves=True)
    idle = _onset(chance, agent)
    begins = idle + _between(chance, 10, 1800)
    ends = begins + _between(chance, 2, 3600)
    return replace(agent, idle=(idle, ends + 600)), Fault((begins, ends)), ends + 600


def _flaky(chance: random.Random) -> Made:
    agent = _agent(chance)
    begins = _onset(chance, agent)
    return agent, Fault(killed_at=begins, flaky=0.5), begins


def _leak(chance: random.Random) -> Made:
    return _agent(chance), Fault(lifetime=_between(chance, 10, 600)), 600


def _random_crashes(chance: random.Random) -> Made:
    return _agent(chance), Fault(lifetime=_between(chance, 120, 1200), random_lifetime=True), 2400


def _fresh_poison(chance: random.Random) -> Made:
    agent = _agent(chance)
    begins = _onset(chance, agent)
    return agent, Fault(poison_at=begins), begins + 10 * agent.gap


def _dormant_poison(chance: random.Random) -> Made:
    agent = _agent(chance)
    begins = _onset(chance, agent)
    shows = begins + _between(chance, 60, 3.5 * 3600)
    if agent.serves and chance.random() < 0.2:  # nobody comes for longer than maxLoss, and then it shows
        agent, shows = replace(agent, idle=(shows, shows + 5 * 3600)), shows + 5 * 3600 - 1
    return agent, Fault(poison_at=begins, killed_at=shows), shows + 600


def _poison_on_use(chance: random.Random, accuses: bool) -> Made:
    agent = replace(_agent(chance, serves=True), gap=60, regular=True)
    begins = _onset(chance, agent)
    return agent, Fault(poison_at=begins, poison_on_use=True, accuses=accuses), begins


def _irregular_poison_on_use(chance: random.Random) -> Made:
    agent = replace(_agent(chance, serves=True), regular=False)
    begins = _onset(chance, agent)
    return agent, Fault(poison_at=begins, poison_on_use=True), begins + 20 * agent.gap


def _poison_in_outage(chance: random.Random) -> Made:
    agent = _agent(chance, serves=False)
    poisoned = _onset(chance, agent)
    begins = poisoned + chance.uniform(10, 60)
    ends = begins + _between(chance, 2, 3600)
    fault = Fault((begins, ends), error=chance.choice(["", LOUD]), poison_at=poisoned, killed_at=begins)
    return agent, fault, ends + max(900, ends - begins)


FAMILIES: dict[str, Callable[[random.Random], Made]] = {
    "An outage that the error names": lambda chance: _outage(chance, LOUD),
    "A silent outage": lambda chance: _outage(chance, ""),
    "A silent outage, with the agent idle": _idle_in_outage,
    "Half of all starts fail": _flaky,
    "A leak": _leak,
    "Crashes at random": _random_crashes,
    "Fresh poison that kills at the start": _fresh_poison,
    "Dormant poison that kills at the start": _dormant_poison,
    "Poison on use, a message a minute": lambda chance: _poison_on_use(chance, accuses=False),
    "The same, reported by the agent": lambda chance: _poison_on_use(chance, accuses=True),
    "Poison on use, at any pace": _irregular_poison_on_use,
    "Poison during an outage": _poison_in_outage,
}


def case(seed: int) -> Case:
    """The seeds take the families in turn."""
    family, chance = list(FAMILIES)[seed % len(FAMILIES)], random.Random(seed)
    agent, fault, over = FAMILIES[family](chance)
    return Case(family, seed, agent, fault, chance.choice(["run", "in place", "replace"]), over + AFTERWARDS)
