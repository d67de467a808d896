"""The agent's wish that no checkpoint catch it in the middle of a turn. Times are monotonic."""


class Deferral:
    def __init__(self, max_defer: float) -> None:
        self._max_defer = max_defer
        self._until = 0.0
        self._due: float | None = None

    def defer(self, seconds: float, now: float) -> None:
        """Replaces the last call, so that 0 ends it."""
        self._until = now + seconds if seconds else min(self._until, now)

    def allows(self, began: float, now: float) -> bool:
        """Whether a periodic checkpoint that began at `began` may stand. It is due from the first call on."""
        self._due = now if self._due is None else self._due
        return self._until <= began or began - self._due >= self._max_defer

    def checkpointed(self) -> None:
        self._due = None
