"""What rollbackd is compared with: the kubelet's plain restarts, and an oracle that knows when the state went bad."""

import math

from benchmarks.simulation.world import Death, World

FIRST_BACK_OFF, LONGEST_BACK_OFF, RESET_AFTER = 10, 300, 600


class BackOff:
    """The kubelet's: no wait before the first restart, then 10 s doubling to 5 min, until a run has lasted 10 min."""

    def __init__(self) -> None:
        self._next = 0.0

    def after(self, uptime: float) -> float:
        wait = 0 if uptime >= RESET_AFTER else self._next
        self._next = min(max(2 * wait, FIRST_BACK_OFF), LONGEST_BACK_OFF)
        return wait


class PlainRestarts:
    on_trial, ready, next_look = False, True, math.inf

    def __init__(self, world: World) -> None:
        self._world, self._back_off, self._began = world, BackOff(), 0.0

    def start(self, now: float) -> None:
        self._began = now

    def up(self, now: float) -> None:
        """The kubelet looks only at exits."""

    def turn(self, now: float, ended: bool) -> None:
        """The same."""

    def look(self, now: float) -> float | None:
        return None

    def failed(self, now: float, death: Death) -> float | None:
        return None if death.accusation else now + self._back_off.after(now - self._began)


class Oracle(PlainRestarts):
    """It restarts with no wait, as soon as that can help, and drops exactly the writes from the poison on."""

    def failed(self, now: float, death: Death) -> float | None:
        world = self._world
        if death.by_poison:
            world.files = next(files for files in world.files.lineage() if not files.poisoned)
        begins, ends = world.fault.outage
        return ends if begins <= now < ends and not world.fault.outage_on_use else now
