"""Start-up and one checkpoint with a short journal, and with a long one."""

import os
from contextlib import ExitStack
from random import Random

from benchmarks import workloads
from benchmarks.long_journal import lengthen
from benchmarks.report import Report, Sample, Table, duration, medians, outcome
from benchmarks.setting import Setting
from benchmarks.tools.ours import Rollbackd, open_rollbackd

LENGTHS = (100, 100_000)
MEASURES = {"start": "From launching `run` to the agent's process", "checkpoint": "`rollbackd checkpoint`"}
TARGET = 2


def measure(setting: Setting) -> Report:
    with ExitStack() as stack:
        agents = {length: _small_agent(setting, stack) for length in LENGTHS}
        journals = {length: lengthen(ours.folder / "store", length) for length, ours in agents.items()}
        samples: dict[int, list[Sample]] = {length: [] for length in LENGTHS}
        for number in range(setting.rounds):
            for length, ours in agents.items():
                samples[length].append(_round(ours, number))
    return Report({"journals": journals, "samples": samples}, [_table(journals, samples)])


def _small_agent(setting: Setting, stack: ExitStack) -> Rollbackd:
    folder = stack.enter_context(setting.folder())
    ours = stack.enter_context(open_rollbackd(setting, folder, url=str(folder / "store")))
    ours.state.mkdir()
    _write_note(ours, "first")
    ours.first_checkpoint()
    return ours


def _write_note(ours: Rollbackd, name: str) -> None:
    (ours.state / f"{name}.md").write_text(workloads.text(Random(name), 4 * workloads.KB))


def _round(ours: Rollbackd, number: int) -> Sample:
    os.sync()
    with ours.running({}) as sidecar:
        start = sidecar.wait_for_start() - sidecar.launched
        sidecar.require_undisturbed()
    _write_note(ours, f"round{number}")
    return {"start": start, "checkpoint": ours.checkpoint_command().seconds}


def _table(journals: dict[int, dict[str, int]], samples: dict[int, list[Sample]]) -> Table:
    lengths = [f"{found['records']:,} records, {found['checkpoints']} checkpoints" for found in journals.values()]
    table = Table(["Measure", *lengths, "Ratio", "Target", "Result"])
    short, long = (medians(samples[length]) for length in LENGTHS)
    for name, label in MEASURES.items():
        ratio = long[name] / short[name]
        table.add(label, duration(short[name]), duration(long[name]), f"{ratio:.2f}", TARGET, outcome(ratio, TARGET))
    table.note = (
        "Medians, on a folder store and not on S3. The records are checkpoints, their promotions and prunes. "
        "They all repeat one small checkpoint's hash, so the number of packs does not grow with them."
    )
    return table
