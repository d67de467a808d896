"""How long checkpoints stop a working agent, and whether the probes are answered during a large one."""

import time
from random import Random
from typing import Any

from benchmarks import states
from benchmarks.probes import ANSWERS, probe_first_checkpoint
from benchmarks.report import Report, Table, duration, outcome, p99, size
from benchmarks.setting import Setting
from benchmarks.sidecar import Sidecar, busy_agent
from benchmarks.tools.ours import ONLY_ON_REQUEST, open_rollbackd

STEADY, FLAT_OUT = "a turn a second", "flat out"
PERIODS = {STEADY: 1.0, FLAT_OUT: 0.0}
WINDOWS = {STEADY: 30, FLAT_OUT: 15}
MAX_CHECKPOINTS = 1000
MAX_OFFSET = 0.05
PAUSE_TARGET, MAX_PAUSE, PROBE_TARGET = 0.05, 0.25, 0.05


def measure(setting: Setting) -> Report:
    runs = [_run(setting, workload, pace) for pace in PERIODS for workload in setting.among("session", "workspace")]
    probed = {workload: probe_first_checkpoint(setting, workload) for workload in setting.among("index")}
    probes = {workload: {"latencies": found, "memory": memory} for workload, (found, memory) in probed.items()}
    return Report({"runs": runs, "probes": probes}, [_pauses(runs), _probes(probes)])


def _run(setting: Setting, workload: str, pace: str) -> dict[str, Any]:
    with setting.folder(workload) as folder, open_rollbackd(setting, folder) as ours:
        states.settle(time.monotonic())
        with ours.running(ONLY_ON_REQUEST, busy_agent(folder, workload, PERIODS[pace])) as sidecar:
            sidecar.wait_for_start()
            checkpoints = _request_checkpoints(sidecar, WINDOWS[pace])
            sidecar.require_undisturbed()
            if (turns := sidecar.turns) < 2:
                raise RuntimeError(f"the agent took only {turns} turns")
    return {"workload": workload, "pace": pace, "turns": turns, "checkpoints": checkpoints}


def _request_checkpoints(sidecar: Sidecar, window: float) -> list[dict[str, Any]]:
    rng, deadline = Random("offsets"), time.monotonic() + window
    checkpoints: list[dict[str, Any]] = []
    while time.monotonic() < deadline and len(checkpoints) < MAX_CHECKPOINTS:
        time.sleep(rng.uniform(0, MAX_OFFSET))
        answer = sidecar.checkpoint()
        if "paused" not in answer:
            raise RuntimeError("this rollbackd does not say how long a checkpoint paused the agent")
        checkpoints.append({"paused": answer["paused"], "consistency": answer["consistency"]})
    return checkpoints


def _pauses(runs: list[dict[str, Any]]) -> Table:
    counts = ["Workload", "Pace", "Turns", "Checkpoints", "Paused", "Instant"]
    targets = [f"p99 ≤ {PAUSE_TARGET * 1000:g} ms", f"Longest ≤ {MAX_PAUSE * 1000:g} ms"]
    table = Table([*counts, "p99 of all", "p99 of paused", "Longest", *targets])
    for run in runs:
        pauses = [checkpoint["paused"] for checkpoint in run["checkpoints"]]
        paused = [seconds for seconds in pauses if seconds]
        instant = sum(checkpoint["consistency"] == "instant" for checkpoint in run["checkpoints"])
        table.add(
            *(run["workload"], run["pace"], run["turns"], len(pauses)),
            *(f"{count / len(pauses):.1%}" for count in (len(paused), instant)),
            *(duration(p99(pauses)), duration(p99(paused)) if paused else "-", duration(max(pauses))),
            outcome(p99(pauses), PAUSE_TARGET) if run["pace"] == STEADY else "no target",
            outcome(max(pauses), MAX_PAUSE),
        )
    table.note = (
        f"Each checkpoint is requested up to {MAX_OFFSET * 1000:g} ms after the last, for {WINDOWS[STEADY]} s "
        f"({WINDOWS[FLAT_OUT]} s flat out). Pauses are as the sidecar reports them. The target is for the p99 of all. "
        "The p99 of fewer than 100 values is their maximum."
    )
    return table


def _probes(probes: dict[str, dict[str, Any]]) -> Table:
    table = Table(["First checkpoint of", "Probe", "Count", "p99", "Longest", "Target", "Result", "Peak memory"])
    for workload, found in probes.items():
        for route in ANSWERS:
            times = found["latencies"][route]
            shown = map(duration, (p99(times), max(times), PROBE_TARGET))
            table.add(workload, route, len(times), *shown, outcome(p99(times), PROBE_TARGET), size(found["memory"]))
    table.note = "From when the port opens until the agent starts, each on a new connection."
    return table
