"""From the moment that a failure is detected to the agent's process being started again, under `run`.

These are the failures that need no trial. `real_faults` measures those that do.
"""

import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from benchmarks import states
from benchmarks.report import Report, Table, duration, outcome
from benchmarks.setting import Setting
from benchmarks.sidecar import Sidecar, busy_agent
from benchmarks.slow_store import DELAY, slow_store
from benchmarks.tools.ours import open_rollbackd

WORKLOAD, TARGET = "session", 0.5
# Ten times the pace of an agent that takes a turn a second under the default policy, so a rollback undoes as much.
PERIOD, POLICY = 0.1, {"checkpoint": {"interval": 1, "confirmAfter": 3}}
LIFE = 5 * 3 + 1  # long enough for the next failure to be no relapse
DOCUMENT = "settings.json"
_STAMPED = 'echo "$$ $(date +%s.%N)" >> "$0"; exec "$@"'


def measure(setting: Setting) -> Report:
    samples, table = {}, Table(["Failure", "Store", "Median", "Longest", "Target", ""])
    for store, far in (("loopback", False), (f"{DELAY * 1000:g} ms away", True)):
        for name, times in _recoveries(setting, far).items():
            samples[f"{name}, {store}"], median = times, sorted(times)[len(times) // 2]
            judged = ("", "") if far else (duration(TARGET), outcome(median, TARGET))
            table.add(name, store, duration(median), duration(max(times)), *judged)
    table.note = f"On {WORKLOAD}, {setting.rounds} of each. The failed state is saved first in every case."
    return Report(samples, [table])


def _crash(sidecar: Sidecar, folder: Path) -> None:
    os.kill(int(_last(folder / "stamps")[0]), signal.SIGKILL)


def _report(sidecar: Sidecar, folder: Path) -> None:
    sidecar.report_failure()


def _crash_in_a_write(sidecar: Sidecar, folder: Path) -> None:
    os.truncate(folder / "state" / DOCUMENT, 10)
    _crash(sidecar, folder)


FAILURES: dict[str, Callable[[Sidecar, Path], None]] = {
    "A crash, restarted": _crash,
    "A reported failure, rolled back": _report,
    "A crash that cuts a JSON file short, rolled back": _crash_in_a_write,
}


def _recoveries(setting: Setting, far: bool) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in FAILURES}
    with ExitStack() as stack:
        endpoint = stack.enter_context(slow_store(setting.bucket.endpoint)).endpoint if far else None
        folder = stack.enter_context(setting.folder(WORKLOAD))
        ours, stamps = stack.enter_context(open_rollbackd(setting, folder, endpoint)), folder / "stamps"
        (ours.state / DOCUMENT).write_text('{"model": "large", "temperature": 0.2}')
        states.settle(time.monotonic())
        agent = ["sh", "-c", _STAMPED, str(stamps), *busy_agent(folder, WORKLOAD, PERIOD)]
        sidecar = stack.enter_context(ours.running(POLICY, agent))
        sidecar.wait_for_start()
        for start, name in enumerate(list(FAILURES) * setting.rounds, 2):
            time.sleep(LIFE)
            FAILURES[name](sidecar, folder)
            sidecar.wait_for_start(start)
            times[name].append(float(_last(stamps)[1]) - sidecar.detected(rolled_back="rolled back" in name))
    return times


def _last(stamps: Path) -> list[str]:
    return stamps.read_text().splitlines()[-1].split()
