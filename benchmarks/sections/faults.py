"""Plain restarts, rollbackd and an oracle on the same seeded faults, in virtual time through the real lifecycle."""

from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from statistics import mean

from benchmarks.report import Report, Table
from benchmarks.setting import Setting
from benchmarks.simulation.cases import FAMILIES
from benchmarks.simulation.targets import BLAMELESS, Result, judged, result_of, time_down
from benchmarks.simulation.world import Outcome

CASES = 10_000
COLUMNS: dict[str, Callable[[Sequence[Outcome]], str]] = {
    "Works again": lambda outcomes: f"{mean(each.works for each in outcomes):.1%}",
    "Work lost": lambda outcomes: f"{mean(each.lost + each.set_aside for each in outcomes):.3g}",
    "Effects repeated": lambda outcomes: f"{mean(each.repeated for each in outcomes):.3g}",
    "Messages failed": lambda outcomes: f"{mean(each.failed_messages for each in outcomes):.3g}",
    "Seconds down": lambda outcomes: f"{mean(each.down for each in outcomes):.0f}",
}


def measure(_: Setting | None = None) -> Report:
    with ProcessPoolExecutor() as pool:
        results = list(pool.map(result_of, range(1, CASES + 1), chunksize=50))
    missed = {target.words: target.missed for target in judged(results)}
    return Report({"seeds that miss a target": missed}, [_means(results), _targets(results)])


def _means(results: Sequence[Result]) -> Table:
    table = Table(["Fault", *COLUMNS], note="Each cell is the mean for plain restarts / rollbackd / the oracle.")
    for family in FAMILIES:
        sides = list(zip(*(each[1:] for each in results if each.case.family == family), strict=True))
        table.add(family, *(" / ".join(map(column, sides)) for column in COLUMNS.values()))
    return table


def _targets(results: Sequence[Result]) -> Table:
    table = Table(["Target", "Needs", "Cases that meet it", ""])
    for target in judged(results):
        meeting = f"{target.cases - len(target.missed):,} of {target.cases:,}"
        table.add(target.words, f"{target.share:.1%}", meeting, "met" if target.met else "MISSED")
    downs = [time_down(results, {family}) for family in BLAMELESS]
    sooner = sum(ours <= plain for plain, ours in downs)
    words = "State not the cause: on average down no longer than under plain restarts"
    table.add(words, "each fault", f"{sooner} of {len(downs)} faults", "met" if sooner == len(downs) else "MISSED")
    return table
