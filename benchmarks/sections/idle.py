"""The sidecar's share of a core beside an idle agent, at default settings."""

import time
from contextlib import ExitStack

from benchmarks import states
from benchmarks.report import Report, Table, duration, outcome, size
from benchmarks.setting import Setting
from benchmarks.sidecar import Sidecar
from benchmarks.tools.ours import open_rollbackd

WINDOW = 40
TARGET = 0.01


def measure(setting: Setting) -> Report:
    with ExitStack() as stack:
        sidecars = _start(setting, stack)
        before = {workload: sidecar.processor_seconds() for workload, sidecar in sidecars.items()}
        time.sleep(WINDOW)
        figures = {
            workload: {"used": sidecar.processor_seconds() - before[workload], "memory": sidecar.peak_memory()}
            for workload, sidecar in sidecars.items()
        }
        for sidecar in sidecars.values():
            sidecar.require_undisturbed()
    table = Table(["Workload", "Processor time", "Share of a core", "Target", "Result", "Peak memory"])
    for workload, found in figures.items():
        share = found["used"] / WINDOW
        shares = f"{share:.2%}", f"{TARGET:.0%}", outcome(share, TARGET)
        table.add(workload, duration(found["used"]), *shares, size(found["memory"]))
    table.note = f"Over {WINDOW} s, from when all the agents had started. The memory includes the first checkpoint."
    return Report(figures, [table])


def _start(setting: Setting, stack: ExitStack) -> dict[str, Sidecar]:
    folders = {workload: stack.enter_context(setting.folder(workload)) for workload in setting.workloads}
    states.settle(time.monotonic())
    sidecars = {}
    for workload, folder in folders.items():
        ours = stack.enter_context(open_rollbackd(setting, folder))
        sidecars[workload] = stack.enter_context(ours.running({}))
    for sidecar in sidecars.values():
        sidecar.wait_for_start()
    return sidecars
