"""How time and memory grow when the state is several times as large."""

import time
from pathlib import Path

from benchmarks import states, trials
from benchmarks.report import Report, Sample, Table, duration, medians, outcome, size
from benchmarks.setting import Setting
from benchmarks.tools.ours import open_rollbackd

TIMES = {"first": "First checkpoint", "turn": "One turn's checkpoint", "restore": "Restore"}
MEMORIES = {
    "first_memory": "Memory, first checkpoint",
    "sidecar_memory": "Memory, sidecar",
    "restore_memory": "Memory, restore",
}
NOISE = 0.1


def measure(setting: Setting) -> Report:
    samples = {
        workload: {scale: _rounds(setting, workload, scale) for scale in (1, setting.scale)}
        for workload in setting.among("workspace", "index") or setting.workloads
    }
    table = Table(["Workload", "Measure", "1x", f"{setting.scale}x", "Growth", "Target", "Result"])
    for workload, sizes in samples.items():
        _add_rows(table, workload, medians(sizes[1]), medians(sizes[setting.scale]))
    table.note = (
        "Medians. Time may grow as the data does, and memory as the entries (files and folders) do, "
        f"with {NOISE:.0%} more for noise. The turn is the same size at both scales, and taken by a running sidecar."
    )
    return Report(samples, [table])


def _rounds(setting: Setting, workload: str, scale: int) -> list[Sample]:
    with setting.folder() as folder:
        states.make(workload, source := folder / "source", scale)
        expected = states.digest(source)
        data = sum(path.stat().st_size for path in states.entries(source) if path.is_file())
        samples = []
        for _ in range(setting.rounds):
            samples.append(_round(setting, workload, source, expected) | {"data": data, "entries": len(expected)})
    return samples


def _round(setting: Setting, workload: str, source: Path, expected: states.Digest) -> Sample:
    with setting.folder() as folder, open_rollbackd(setting, folder) as ours:
        states.copy(source, ours.state)
        states.settle(time.monotonic())
        found = trials.first_checkpoint(ours) | trials.restore(ours, expected)
        with ours.warm_sidecar() as sidecar:
            found |= trials.turn_checkpoint(ours, workload, 1, setting.bucket)
            return found | {"sidecar_memory": sidecar.peak_memory()}


def _add_rows(table: Table, workload: str, small: Sample, large: Sample) -> None:
    growth = {name: large[name] / small[name] for name in small}
    for name, show in (("data", size), ("entries", "{:,.0f}".format)):
        table.add(workload, name.title(), show(small[name]), show(large[name]), f"{growth[name]:.2f}", "", "")
    for labels, show, target in ((TIMES, duration, growth["data"]), (MEMORIES, size, growth["entries"] * (1 + NOISE))):
        for name, label in labels.items():
            figures = show(small[name]), show(large[name]), f"{growth[name]:.2f}", f"{target:.2f}"
            table.add(workload, label, *figures, outcome(growth[name], target))
