"""What a detector finds, and the timer that most of them are. Times are monotonic."""

from dataclasses import dataclass
from typing import NamedTuple

from rollbackd.journal.records import Evidence
from rollbackd.policy.recover import Detected


class Finding(NamedTuple):
    cause: Detected
    detail: str
    onset: float
    session: str | None = None
    evidence: Evidence = "none"
    because: str = ""


@dataclass
class Timer:
    since: float
    limit: float
    rung: bool = False

    def restart(self, now: float, limit: float) -> None:
        self.since, self.limit, self.rung = now, limit, False

    def excuse(self, seconds: float, now: float) -> None:
        self.since = min(self.since + seconds, now)

    def hold(self, until: float) -> None:
        self.since = max(self.since, until)

    def used(self, now: float) -> float:
        return 0 if self.rung else (now - self.since) / self.limit

    def rings(self, now: float) -> bool:
        """Once, until it is restarted."""
        expired = self.used(now) > 1
        self.rung |= expired
        return expired
