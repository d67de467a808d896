"""Runs every case under every supervisor, all side by side, and plays the chat servers' customers."""

import json
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from benchmarks.real_faults import agent
from benchmarks.real_faults.cases import Case
from benchmarks.real_faults.outcome import Outcome, outcome_of
from benchmarks.real_faults.supervisors import LOG, SUPERVISORS, Supervisor

POLL = 0.05
START_TIMEOUT = 120
ANSWER_TIMEOUT = 60


def run_cases(cases: Sequence[Case], logs: Path) -> dict[str, dict[str, Outcome]]:
    """The outcomes by the case's name and then the supervisor's. Each run's log and events are copied to `logs`."""
    logs.mkdir(parents=True, exist_ok=True)
    runs = [_Run(case, kind, logs) for case in cases for kind in SUPERVISORS]
    with ThreadPoolExecutor(len(runs)) as pool:
        try:
            futures = []
            for run in runs:
                futures.append(pool.submit(run.measure))
                run.started.wait()  # one at a time, so that the sidecars' own starts do not slow the cases
            for future in as_completed(futures):
                future.result()
        finally:
            for run in runs:
                run.over.set()
    outcomes: dict[str, dict[str, Outcome]] = {case.name: {} for case in cases}
    for run, future in zip(runs, futures, strict=True):
        outcomes[run.case.name][run.kind.name] = future.result()
    return outcomes


class _Run:
    """One case under one supervisor. `measure` has a thread to itself, and any other may set `over` to end it."""

    def __init__(self, case: Case, kind: type[Supervisor], logs: Path) -> None:
        self.case, self.kind, self._logs = case, kind, logs
        self.started, self.over = threading.Event(), threading.Event()

    def measure(self) -> Outcome:
        try:
            with tempfile.TemporaryDirectory(prefix="rollbackd-bench-") as name:
                return self._measure_in(Path(name).resolve())
        finally:
            self.started.set()

    def _measure_in(self, folder: Path) -> Outcome:
        (folder / "state").mkdir()
        (folder / agent.CASE).write_text(json.dumps(asdict(self.case)))
        with ThreadPoolExecutor(1) as pool, closing(self.kind(self.case, folder)) as supervisor:
            try:
                origin = self._first_start(folder, supervisor)
                self.started.set()
                answered = pool.submit(self._send_messages, folder, origin)
                while time.monotonic() < origin + self.case.end and not (supervisor.finished or self.over.wait(POLL)):
                    supervisor.step()
            finally:
                self.over.set()
            end = time.monotonic()
        for name in (LOG, agent.EVENTS):
            shutil.copy(folder / name, self._logs / f"{self.case.name}.{self.kind.__name__}.{name}")
        events, memory = agent.read_lines(folder / agent.EVENTS), agent.read_lines(folder / agent.MEMORY)
        return outcome_of(self.case, events, memory, answered.result(), end)

    def _first_start(self, folder: Path, supervisor: Supervisor) -> float:
        deadline = time.monotonic() + START_TIMEOUT
        while not any(event["kind"] == "ready" for event in agent.read_lines(folder / agent.EVENTS)):
            if self.over.wait(POLL) or time.monotonic() > deadline:
                raise RuntimeError(f"in {self.case.name}, the agent did not start under {self.kind.name}")
            supervisor.step()
        return float(agent.read_lines(folder / agent.EVENTS)[0]["time"])

    def _send_messages(self, folder: Path, origin: float) -> list[bool]:
        """Whether each was answered. One that fails is not sent again."""
        return [
            not self.over.wait(origin + moment - time.monotonic()) and _is_answered(folder, number)
            for number, moment in enumerate(self.case.messages, 1)
        ]


def _is_answered(folder: Path, message: int) -> bool:
    try:
        with socket.socket(socket.AF_UNIX) as server:
            server.settimeout(ANSWER_TIMEOUT)
            server.connect(str(folder / agent.SOCKET))
            server.sendall(str(message).encode())
            return bool(server.recv(100))
    except OSError:
        return False
