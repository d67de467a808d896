"""What the journal's records add up to. No I/O."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer

from rollbackd.journal.records import (
    Armed,
    Checkpoint,
    Claim,
    Closed,
    Damage,
    Decision,
    Failure,
    Good,
    Pack,
    Pin,
    Prune,
    Record,
    Restart,
    Restore,
    Retention,
    Started,
    Unchanged,
)
from rollbackd.protocol.calls import Verdict

RECENT = 20

# JSON has no tuples for keys, so a summary holds these as pairs.
_Counts = Annotated[
    Counter[tuple[str, str]],
    BeforeValidator(lambda pairs: {tuple(key): count for key, count in pairs}),
    PlainSerializer(lambda counts: list(counts.items())),
]


@dataclass
class Incident:
    """The recoveries since a first failure, none of them confirmed yet."""

    first: Failure
    failed_state: int | None = None
    """The first failed state that could be saved."""
    failures: list[Failure] = field(default_factory=list)
    resumed: bool = False
    tries: list[Decision] = field(default_factory=list)
    marked: set[int] = field(default_factory=set)
    worked: list[int] = field(default_factory=list)
    """While the failed state is tried again: the state that was working, then its newest good ancestor."""


@dataclass
class History:
    owner: str | None = None
    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)
    newest: int = 0
    head: int | None = None
    good: set[int] = field(default_factory=set)
    bad: set[int] = field(default_factory=set)
    damaged: set[int] = field(default_factory=set)
    pinned: set[int] = field(default_factory=set)
    replaced: dict[int, float] = field(default_factory=dict)
    """When a restore took head away from each of these."""
    started_from: int | None = None
    """The last checkpoint that the agent started from and went on working."""
    retention: Retention | None = None
    prunes: int = 0
    packs: dict[str, Pack] = field(default_factory=dict)
    damaged_packs: set[str] = field(default_factory=set)
    volumes: dict[str, str] = field(default_factory=dict)
    """The ids of the volumes that head was last captured from or restored to, by path."""
    armed_revision: str | None = None
    incident: Incident | None = None
    decision: Decision | None = None
    """The latest decision, until its incident closes."""
    pending: Decision | None = None
    """That decision, until it has been carried out."""
    failure_key: str | None = None
    restored_keys: list[str] = field(default_factory=list)
    recoveries: _Counts = field(default_factory=Counter)
    unsaved_failures: int = 0
    last_rollback: float | None = None
    events: list[tuple[int, Record]] = field(default_factory=list)

    @property
    def held(self) -> bool:
        return self.decision is not None and self.decision.action == "hold"

    def verdict(self, number: int) -> Verdict:
        return "bad" if number in self.bad else "good" if number in self.good else "candidate"

    def lineage(self, number: int | None) -> Iterator[Checkpoint]:
        """That checkpoint, then its ancestors."""
        checkpoints = self.checkpoints
        while checkpoint := checkpoints.get(number or 0):
            yield checkpoint
            number = checkpoint.parent

    def last_good(self) -> Checkpoint | None:
        lineage = self.lineage(self.head)
        return next((c for c in lineage if self.verdict(c.number) == "good" and c.number not in self.damaged), None)

    def apply(self, sequence: int, owner: str, record: Record) -> None:
        match record:
            case Claim():
                self.owner, self.retention = owner, record.retention or self.retention
            case Checkpoint() | Unchanged():
                self._captured(record)
            case Good():
                self.good.update(self.checkpoints.keys() & record.checkpoints)
                self.bad.difference_update(record.checkpoints)
            case Started():
                self.started_from = record.checkpoint
            case Pin():
                (self.pinned.add if record.pinned else self.pinned.discard)(record.checkpoint)
            case Prune():
                self._pruned(record)
            case Armed():
                self.armed_revision = record.revision
            case Failure():
                self._failed(record)
            case Decision():
                self._decided(record)
            case Restore():
                self._restored(record)
            case Restart():
                self.recoveries[record.cause, record.action] += 1
                self._drop_pending()
            case Closed():
                self._closed(record)
            case Damage():
                self._found_damage(record)
        if isinstance(record, Failure | Decision | Restore | Closed | Damage):
            self.events = [*self.events, (sequence, record)][-RECENT:]

    def _captured(self, record: Checkpoint | Unchanged) -> None:
        self.packs.update((pack.name, pack) for pack in record.packs)
        self.volumes = record.volumes or self.volumes
        if isinstance(record, Checkpoint):
            self.checkpoints[record.number] = record
            self.newest = record.number
            if not record.aside:
                self.head = record.number
            if record.kind == "adopted":
                self.pinned.add(record.number)

    def _pruned(self, prune: Prune) -> None:
        gone, checkpoints = set(prune.checkpoints), dict(self.checkpoints)
        for number, checkpoint in checkpoints.items():
            if checkpoint.parent in gone and (parent := checkpoints.get(checkpoint.parent)):
                # It takes its parent's place, and so the time of the first change after that one's parent.
                above = checkpoints.get(parent.parent or 0)
                since = checkpoint.since if above and above.sha256 == parent.sha256 else parent.since
                checkpoints[number] = checkpoint.model_copy(update={"parent": parent.parent, "since": since})
        self.checkpoints = {number: checkpoint for number, checkpoint in checkpoints.items() if number not in gone}
        for numbers in (self.good, self.bad, self.damaged, self.pinned):
            numbers.difference_update(gone)
        self.replaced = {number: time for number, time in self.replaced.items() if number not in gone}
        retired = set(prune.retired)
        self.packs = {pack.name: pack for pack in (*self.packs.values(), *prune.packs) if pack.name not in retired}
        self.damaged_packs -= retired
        self.prunes += 1

    def _failed(self, failure: Failure) -> None:
        self.incident = incident = self.incident or Incident(failure)
        incident.failures = [*incident.failures, failure][-RECENT:]
        incident.failed_state = incident.failed_state or failure.checkpoint
        self.failure_key = failure.key or self.failure_key
        self.unsaved_failures += failure.checkpoint is None

    def _decided(self, decision: Decision) -> None:
        self._drop_pending()
        self.decision = self.pending = decision
        if decision.cause == "manual":
            self.incident = None
        if not (incident := self.incident):
            return
        if decision.bad is not None:
            self.bad.add(decision.bad)
            incident.marked.add(decision.bad)
        incident.resumed |= decision.action == "resume"
        if decision.rung in (1, 2):
            incident.tries.append(decision)
        if decision.rung == 4:
            self.bad -= incident.marked

    def _restored(self, restore: Restore) -> None:
        if decision := self.pending:
            self.recoveries[decision.cause, decision.action] += 1
            if decision.action in ("rollback", "return"):
                self.last_rollback = restore.time
            if self.incident:
                self.incident.worked = self._worked(self.incident, decision)
            if decision.key:
                self.restored_keys = [*self.restored_keys, decision.key][-RECENT:]
        if self.head and self.head != restore.checkpoint:
            self.replaced[self.head] = restore.time
        self.head, self.pending = restore.checkpoint, None
        self.volumes = restore.volumes
        self.damaged.discard(restore.checkpoint)

    def _worked(self, incident: Incident, decision: Decision) -> list[int]:
        if decision.action == "return":
            return [number for number in incident.worked if number != decision.checkpoint]
        if decision.action != "retest":
            return []
        # Being stopped in the middle of a turn may itself have ruined head.
        good = self.last_good()
        return list(dict.fromkeys(filter(None, (self.head, good.number if good else None))))

    def _drop_pending(self) -> None:
        """A restore that was never carried out is no try, so its checkpoint is not blamed for what follows."""
        if self.pending and self.pending.checkpoint and not self.held:
            self.decision = None
            if self.incident and self.incident.tries[-1:] == [self.pending]:
                self.incident.tries.pop()
        self.pending = None

    def _found_damage(self, damage: Damage) -> None:
        self.damaged_packs.update(damage.packs)
        if damage.checkpoint is not None:
            self.damaged.add(damage.checkpoint)

    def _closed(self, closed: Closed) -> None:
        if closed.confirmed and self.incident and self.decision and self.decision.action == "retest":
            self.bad -= self.incident.marked
        self.incident = self.decision = self.pending = None
