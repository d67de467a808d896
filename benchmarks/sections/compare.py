"""rollbackd, restic and `tar | zstd`, taking turns at each step against one S3 server."""

import time
from contextlib import ExitStack

from benchmarks import states, trials
from benchmarks.chart import Bar, chart
from benchmarks.report import MEMORY_TARGET, Report, Sample, Table, duration, medians, outcome, size
from benchmarks.setting import Setting
from benchmarks.tools.interface import Tool
from benchmarks.tools.ours import Rollbackd, open_rollbackd
from benchmarks.tools.restic import Restic
from benchmarks.tools.tar import Tar

TOOLS = (Rollbackd.name, Restic.name, Tar.name)
MEASURES = {
    "first": "First checkpoint, whole command",
    "restore": "Restore to an empty folder, whole command",
    "turn_bytes": "Bytes stored for one turn",
    "turn": "One turn's checkpoint, running sidecar",
    "rollback": "Rollback of one turn, running sidecar",
}
TARGETS = {"first": 0.8, "restore": 1.25, "turn_bytes": 0.1, "turn": 0.15, "rollback": 0.25}
EXCEPTIONS = {("turn_bytes", "workspace"): 1.0, ("rollback", "index"): 0.4}

Samples = dict[str, dict[str, list[Sample]]]
"""By workload and tool, one for each round."""


def measure(setting: Setting) -> Report:
    samples: Samples = {}
    for workload in setting.workloads:
        expected = states.digest(setting.source(workload))
        rounds = [_round(setting, workload, expected, number) for number in range(setting.rounds)]
        samples[workload] = {tool: [found[tool] for found in rounds] for tool in TOOLS}
    bars = [_bar(samples, name, workload) for name in MEASURES for workload in samples]
    title = "rollbackd's time and bytes as a share of restic's (less is better)"
    (setting.output / "compare.svg").write_text(chart(title, bars), encoding="utf-8")
    return Report(samples, [_ratios(samples), _memory(samples)])


def _round(setting: Setting, workload: str, expected: states.Digest, number: int) -> dict[str, Sample]:
    with ExitStack() as stack:
        folders = [stack.enter_context(setting.folder(workload)) for _ in TOOLS]
        copied = time.monotonic()
        ours = stack.enter_context(open_rollbackd(setting, folders[0]))
        restic = Restic(folders[1], setting.bucket)
        tools: list[Tool] = [ours, restic, Tar(folders[2], setting.bucket)]
        tools = tools[number % 3 :] + tools[: number % 3]  # so that none always goes first
        states.settle(copied)
        found = {tool.name: trials.first_checkpoint(tool) for tool in tools}
        for tool in tools:
            found[tool.name] |= trials.restore(tool, expected)
        found[restic.name]["open"] = restic.open_repository()
        sidecar = stack.enter_context(ours.warm_sidecar())
        for tool in tools:
            found[tool.name] |= trials.turn_checkpoint(tool, workload, 2 * number + 1, setting.bucket)
        for tool in tools:
            found[tool.name] |= trials.rollback(tool, workload, 2 * number + 2)
        found[ours.name]["sidecar_memory"] = sidecar.peak_memory()
        return found


def _bar(samples: Samples, name: str, workload: str) -> Bar:
    ours, restic, _ = (medians(samples[workload][tool])[name] for tool in TOOLS)
    return Bar(MEASURES[name], workload, ours / restic, EXCEPTIONS.get((name, workload), TARGETS[name]))


def _ratios(samples: Samples) -> Table:
    table = Table(["Measure", "Workload", *TOOLS, "Of tar's", "Of restic's", "Target", "Result"])
    for name in MEASURES:
        for workload, tools in samples.items():
            bar, values = _bar(samples, name, workload), [medians(tools[tool])[name] for tool in TOOLS]
            shown = map(size if name == "turn_bytes" else duration, values)
            ratios = f"{values[0] / values[2]:.3g}", f"{bar.ratio:.3f}"
            table.add(bar.measure, workload, *shown, *ratios, bar.target, outcome(bar.ratio, bar.target))
    opening = medians([sample for tools in samples.values() for sample in tools[Restic.name]])["open"]
    table.note = (
        f"Medians. restic encrypts, and each of its commands spends {duration(opening)} opening the repository; "
        "its rollback is two commands. Every rollback saves the failed state first. The restore has no cache. "
        "tar stores a whole archive each time, and checks no hash but zstd's."
    )
    return table


def _memory(samples: Samples) -> Table:
    table = Table(["Peak memory", "First checkpoint", "Restore", "Sidecar", "Target", "Result", "restic's highest"])
    for workload, tools in samples.items():
        names = ("first_memory", "restore_memory", "sidecar_memory")
        peaks = [max(sample[name] for sample in tools[Rollbackd.name]) for name in names]
        restic = max(sample[name] for sample in tools[Restic.name] for name in names[:2])
        table.add(workload, *map(size, peaks), size(MEMORY_TARGET), outcome(max(peaks), MEMORY_TARGET), size(restic))
    table.note = "The highest resident size in any round. A megabyte is a million bytes."
    return table
