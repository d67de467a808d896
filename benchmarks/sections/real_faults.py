"""Recovery from a dozen faults with real processes and the default timers, beside plain restarts and an oracle.

It takes about 12 minutes. It needs no other program, and `python -m benchmarks.sections.real_faults` runs it alone.
"""

import argparse
import signal
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks.real_faults.cases import SEED, Case, all_cases
from benchmarks.real_faults.harness import run_cases
from benchmarks.real_faults.outcome import Outcome, misses
from benchmarks.real_faults.supervisors import Oracle, Rollbackd
from benchmarks.report import Report, Table
from benchmarks.setting import Setting


def measure(setting: Setting) -> Report:
    return _report(all_cases(), setting.output)


def _report(cases: Sequence[Case], output: Path) -> Report:
    outcomes = run_cases(cases, output / "real_faults")
    figures = {case: {name: asdict(each) for name, each in found.items()} for case, found in outcomes.items()}
    return Report(figures, [_comparison(cases, outcomes), _targets(cases, outcomes)])


def _comparison(cases: Sequence[Case], outcomes: dict[str, dict[str, Outcome]]) -> Table:
    table = Table(["Case", "Under", "Works again", "Work lost", "Effects repeated", "Messages failed", "Time down"])
    for case in cases:
        for index, (supervisor, outcome) in enumerate(outcomes[case.name].items()):
            table.add(
                "" if index else case.title,
                supervisor,
                "yes" if outcome.works else "no",
                f"{outcome.earlier_lost} + {outcome.later_lost}" if outcome.later_lost else outcome.earlier_lost,
                "" if case.messages else outcome.repeated,
                f"{outcome.failed_messages} of {len(case.messages)}" if case.messages else "",
                f"{outcome.down:.0f} s",
            )
    table.note = (
        "One run of each, all side by side, on a folder store. Work is answers, or a worker's items, which take a "
        'second each (0.7 s with the leak). "A + B" is work from before the first failure, and from after it. Each '
        "item has a side effect that is not recorded with rollbackd. A failed message is not sent again. Time down is "
        "time with no process ready, until the case ends; a trial on an older state counts as up."
    )
    return table


def _targets(cases: Sequence[Case], outcomes: dict[str, dict[str, Outcome]]) -> Table:
    table = Table(["Case", "Target", ""])
    for case in cases:
        ours, oracle = outcomes[case.name][Rollbackd.name], outcomes[case.name][Oracle.name]
        missed = misses(case.target, ours, oracle)
        timed = f" (ready in {ours.ready_after:.0f} s)" if case.target.ready_within < case.end else ""
        table.add(case.title, case.target.words, f"MISSED: {', '.join(missed)}" if missed else f"met{timed}")
    table.note = "Every target also requires that the agent works at the end."
    return table


def _main() -> None:
    names = [case.name for case in all_cases()]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sections.real_faults", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--output", type=Path, default=Path(".tools/results"), metavar="DIR", help="for the logs")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that what was started is stopped
    cases = [case for case in all_cases(arguments.seed) if case.name in arguments.cases]
    print(_report(cases, arguments.output).markdown())


if __name__ == "__main__":
    _main()
