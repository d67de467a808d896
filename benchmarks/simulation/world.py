"""A simulated agent: its files, its requests and its failures. A supervisor decides when and on what it starts."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

Reports = Literal["nothing", "heartbeats", "progress"]
Mode = Literal["run", "in place", "replace"]
TURN = 0.4
"""The seconds that a request or an item takes."""


@dataclass(frozen=True, eq=False)
class Files:
    """One version of the agent's state. Each version is the one before it and one more write."""

    parent: "Files | None" = None
    version: int = 0
    units: int = 0
    """How many answers or items it holds."""
    is_work: bool = False
    in_trial: bool = False
    """Whether the write was made on an older state that was being tried."""
    poisoned: bool = False
    time: float = 0

    def lineage(self) -> Iterator["Files"]:
        files: Files | None = self
        while files:
            yield files
            files = files.parent


@dataclass(frozen=True)
class Agent:
    serves: bool
    """Whether it answers requests, which fail while it is down. Otherwise it works through items at its own pace."""
    gap: float
    """The mean seconds between requests, or for each item."""
    regular: bool = True
    startup: float = 0.2
    reports: Reports = "nothing"
    saves_request: bool = True
    """Whether it writes a request to its state before it answers."""
    idle: tuple[float, float] = (0, 0)
    """A time in which it has nothing to do."""


@dataclass(frozen=True)
class Fault:
    outage: tuple[float, float] = (0, 0)
    outage_on_use: bool = False
    """Whether the outage kills the agent only when it has a request. Otherwise it also kills it at every start."""
    error: str = ""
    """What the agent writes to stderr as the outage kills it."""
    poison_at: float = math.inf
    """The first unit of work from then on poisons the state."""
    poison_on_use: bool = False
    accuses: bool = False
    """Whether the poisoned agent stays up and reports each failed turn, in place of crashing."""
    killed_at: float = math.inf
    """One kill, which is when dormant poison shows. With none, poison that kills at the start also kills at once."""
    flaky: float = 0
    """The share of starts that fail by chance."""
    lifetime: float = math.inf
    random_lifetime: bool = False


@dataclass(frozen=True)
class Case:
    family: str
    seed: int
    agent: Agent
    fault: Fault
    mode: Mode
    end: float


class Death(NamedTuple):
    error: str = ""
    by_poison: bool = False
    accusation: bool = False


@dataclass
class Outcome:
    works: bool = False
    lost: int = 0
    """Units of work that the final state lacks, other than those done in a trial."""
    lost_seconds: float = 0
    """From the first of those units to the last."""
    set_aside: int = 0
    """Answers that were given in a trial, and that the final state lacks."""
    repeated: int = 0
    """Items that were done more than once, each with its side effect."""
    failed_messages: int = 0
    down: float = 0
    first_failure: float = math.inf
    back: float = 0
    """When it last became ready."""
    done: list[Files] = field(default_factory=list, repr=False)


class Supervisor(Protocol):
    on_trial: bool
    ready: bool
    """Whether requests may reach an agent that is up."""
    next_look: float

    def start(self, now: float) -> None: ...

    def up(self, now: float) -> None: ...

    def turn(self, now: float, ended: bool) -> None:
        """A unit of work has begun, or has ended well."""

    def look(self, now: float) -> float | None:
        """Called at `next_look`. If it stops the agent, it returns when the agent starts again."""

    def failed(self, now: float, death: Death) -> float | None:
        """Returns when the agent starts again, or None if it is left running."""


class World:
    """Runs one case. The same seed gives every supervisor the same requests."""

    def __init__(self, case: Case) -> None:
        self.case, self.agent, self.fault = case, case.agent, case.fault
        self.files, self.outcome = Files(), Outcome()
        self._chance, self._arrivals = random.Random(case.seed), random.Random(-case.seed)
        self._versions = 0
        self._poison_left = self._kill_left = True
        self._request = self._after(0) if self.agent.serves else math.inf
        self._ready_since: float | None = None
        self._up_for = self._stopped = self._last_ready = 0.0

    def run(self, supervisor: Supervisor) -> Outcome:
        now = 0.0
        while now < self.case.end:
            now = self._one_run(supervisor, now)
            self._note_ready(False, min(self._stopped, self.case.end))
            self._drop_requests(min(now, self.case.end))
        # An agent with a leak works, though the end of the case may find it between two runs.
        came_back = self._last_ready >= self.fault.outage[1]
        self.outcome.works = came_back and not (self.files.poisoned or supervisor.on_trial)
        return self._counted()

    def _one_run(self, supervisor: Supervisor, began: float) -> float:
        """Returns when the next run begins."""
        supervisor.start(began)
        up, end = began + self.agent.startup * self._chance.uniform(0.75, 1.25), self.case.end
        now, is_up, item = began, False, up + self.agent.gap
        dies, death = self._death_of_run(up)
        while True:
            task = self._request if self.agent.serves else self._skipping_idle(item)
            self._stopped = now = max(now, min(dies, end, supervisor.next_look, task if is_up else up))
            restart = None
            if now >= end:
                return end
            if now >= dies:
                self._kill_left &= now < self.fault.killed_at
                restart = self._fail(supervisor, now, death)
            elif now >= supervisor.next_look:
                restart = supervisor.look(now)
            elif not is_up:
                is_up = True
                self._drop_requests(now)
                supervisor.up(now)
            elif self.agent.serves and not supervisor.ready:
                self._drop_requests(now + 1e-6)
            else:
                item, self._request = task + self.agent.gap, self._after(now) if self.agent.serves else math.inf
                self._stopped = now = now + min(TURN, self.agent.gap / 2)
                if failure := self._work(supervisor, task, now):
                    restart = self._fail(supervisor, now, failure)
            if restart is not None:
                return restart
            self._note_ready(is_up and supervisor.ready, now)

    def _death_of_run(self, up: float) -> tuple[float, Death]:
        """When this run will die if no request kills it first."""
        fault, (begins, ends) = self.fault, self.fault.outage
        if self.files.poisoned and not fault.poison_on_use:
            return up, Death(by_poison=True)
        if up > fault.killed_at and self._chance.random() < fault.flaky:
            return up, Death()
        lifetime = self._chance.expovariate(1 / fault.lifetime) if fault.random_lifetime else fault.lifetime
        deaths = [(up + lifetime, Death()), (fault.killed_at if self._kill_left else math.inf, Death())]
        if up < ends and not fault.outage_on_use:
            deaths.append((max(up, begins), Death(fault.error)))
        return min(deaths)

    def _work(self, supervisor: Supervisor, began: float, now: float) -> Death | None:
        fault = self.fault
        supervisor.turn(began, ended=False)
        if self.agent.serves and self.agent.saves_request:
            self._write(now, supervisor)
        if self.files.poisoned and fault.poison_on_use:
            death = Death(by_poison=True, accusation=fault.accuses)
        elif fault.outage[0] <= now < fault.outage[1]:
            death = Death(fault.error)
        else:
            poisons = self._poison_left and now >= fault.poison_at
            self._poison_left &= not poisons
            self._write(now, supervisor, is_work=True, poisons=poisons)
            supervisor.turn(now, ended=True)
            kills = poisons and not fault.poison_on_use and not now < fault.killed_at < math.inf
            return Death(by_poison=True) if kills else None
        self.outcome.failed_messages += self.agent.serves
        return death

    def _write(self, now: float, supervisor: Supervisor, is_work: bool = False, poisons: bool = False) -> None:
        self._versions += 1
        units, poisoned = self.files.units + is_work, self.files.poisoned or poisons
        self.files = Files(self.files, self._versions, units, is_work, supervisor.on_trial, poisoned, now)
        if is_work:
            self.outcome.done.append(self.files)

    def _fail(self, supervisor: Supervisor, now: float, death: Death) -> float | None:
        self.outcome.first_failure = min(self.outcome.first_failure, now)
        return supervisor.failed(now, death)

    def _after(self, now: float) -> float:
        gap = self.agent.gap if self.agent.regular else self._arrivals.expovariate(1 / self.agent.gap)
        return self._skipping_idle((self._request if now else 1) + gap)

    def _skipping_idle(self, moment: float) -> float:
        return self.agent.idle[1] if self.agent.idle[0] <= moment < self.agent.idle[1] else moment

    def _drop_requests(self, until: float) -> None:
        while self._request < until:
            self.outcome.failed_messages += self.outcome.first_failure < until
            self._request = self._after(until)

    def _note_ready(self, ready: bool, now: float) -> None:
        if ready and self._ready_since is None:
            self._ready_since = self.outcome.back = now
        elif not ready and self._ready_since is not None:
            self._up_for, self._ready_since = self._up_for + now - self._ready_since, None
            self._last_ready = now

    def _counted(self) -> Outcome:
        outcome, kept = self.outcome, {files.version for files in self.files.lineage()}
        missing = [files for files in outcome.done if files.version not in kept]
        lost = [files.time for files in missing if not files.in_trial]
        outcome.lost, outcome.lost_seconds = len(lost), max(lost, default=0) - min(lost, default=0)
        if self.agent.serves:
            outcome.set_aside = len(missing) - len(lost)
        else:
            outcome.repeated = len(outcome.done) - len({files.units for files in outcome.done})
        outcome.down, outcome.done = max(0, self.case.end - self.agent.startup - self._up_for), []
        return outcome
