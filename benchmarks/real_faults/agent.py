"""A chat server or a worker that fails as its case says: `python -I -S agent.py FOLDER`.

It keeps its memory in FOLDER/state. What it does is also logged to FOLDER/events, which stands for the outside world
and is never rolled back. A case's times count from the agent's first start. It needs only the standard library, so
that dozens can run side by side.
"""

import json
import math
import os
import random
import select
import signal
import socket
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

STARTUP = 0.2
MODEL_CALL = 0.2
CASE, EVENTS, MEMORY, SOCKET = "case.json", "events", "state/memory.jsonl", "chat.sock"
POISONED = "a saved tool call has no result"

Entry = dict[str, Any]


def read_lines(path: Path) -> list[Entry]:
    """Whole lines only, as the last may be half written."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _append(path: Path, entry: Entry) -> None:
    with path.open("a") as file:
        file.write(json.dumps(entry) + "\n")


class Agent:
    """One run of the agent."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._case = SimpleNamespace(**json.loads((folder / CASE).read_text()))
        self._log("started")
        events = read_lines(folder / EVENTS)
        self._origin = events[0]["time"]
        self._starts = sum(event["kind"] == "started" for event in events)
        self._poison_is_to_come = not any(event.get("poison") for event in events)
        self._memory = read_lines(folder / MEMORY)
        kills = [moment for moment in self._case.kills if moment > self._now]
        self._killed_at = min([self._now + self._case.lifetime, *kills])

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._stop)
        self._start_up()
        if self._case.messages:
            self._serve()
        self._work()

    def _start_up(self) -> None:
        time.sleep(STARTUP)
        if self._case.calls_at_start:
            self._require_provider()
        if self._starts > 1 and random.Random(f"{self._case.seed}/{self._starts}").random() < self._case.failing_starts:
            self._crash()
        if self._case.poison_shows == "at start" and self._is_poisoned:
            self._crash_on_poison()

    def _work(self) -> None:
        self._log("ready")
        while (item := len(self._memory) + 1) <= self._case.items:
            self._wait(self._case.item_takes)
            self._require_provider()
            self._finish(item)
        self._log("finished")

    def _serve(self) -> NoReturn:
        (self._folder / SOCKET).unlink(missing_ok=True)
        listener = socket.create_server(str(self._folder / SOCKET), family=socket.AF_UNIX)
        self._log("ready")
        while True:
            self._wait(math.inf, listener)
            with listener.accept()[0] as customer:
                if self._answer(int(customer.recv(100))):
                    customer.sendall(b"answered")

    def _answer(self, message: int) -> bool:
        self._remember({"question": message})
        if self._case.poison_shows != "at start" and self._is_poisoned:
            if self._case.poison_shows == "on use":
                self._crash_on_poison()
            self._report_failure()
            return False
        self._heartbeat()
        self._wait(self._case.slow_call_takes if message == self._case.slow_message else MODEL_CALL)
        self._require_provider()
        self._finish(message)
        self._heartbeat()
        return True

    def _finish(self, unit: int) -> None:
        """Makes the side effect of an answer or an item, and then saves it."""
        poison = self._poison_is_to_come and self._now >= self._case.poison_at
        self._poison_is_to_come &= not poison
        work = {"id": f"{self._starts}/{unit}", "unit": unit, "poison": poison}
        self._log("done", **work)
        self._remember(work)
        if poison and self._case.poison_shows == "at start" and not self._case.poison_is_dormant:
            self._crash_on_poison()

    def _wait(self, seconds: float, listener: socket.socket | None = None) -> None:
        """Returns early when a customer comes, and never if the agent is killed first."""
        left = max(0, self._killed_at - self._now)
        timeout = min(seconds, left)
        customers = select.select([listener] if listener else [], [], [], None if timeout == math.inf else timeout)[0]
        if not customers and left <= seconds:
            self._log("crashed")
            os.kill(os.getpid(), signal.SIGKILL)

    def _require_provider(self) -> None:
        begins, ends = self._case.outage
        if begins <= self._now < ends:
            self._crash(self._case.outage_error)

    def _heartbeat(self) -> None:
        if self._case.heartbeats and (path := os.environ.get("ROLLBACKD_HEARTBEAT")):
            Path(path).touch()

    def _report_failure(self) -> None:
        self._log("reported", by_poison=True)
        if path := os.environ.get("ROLLBACKD_SOCKET"):
            body = json.dumps({"reason": POISONED})
            with socket.socket(socket.AF_UNIX) as sidecar:
                sidecar.connect(path)
                head = f"POST /v1/failures HTTP/1.1\r\nHost: sidecar\r\nContent-Length: {len(body)}"
                sidecar.sendall(f"{head}\r\n\r\n{body}".encode())
                sidecar.recv(1000)

    def _crash_on_poison(self) -> NoReturn:
        self._log("crashed", by_poison=True)
        raise ValueError(POISONED)

    def _crash(self, error: str = "") -> NoReturn:
        self._log("crashed")
        sys.exit(error or 1)

    def _stop(self, *_: object) -> NoReturn:
        self._log("stopped")
        sys.exit(128 + signal.SIGTERM)

    def _remember(self, entry: Entry) -> None:
        self._memory.append(entry)
        _append(self._folder / MEMORY, entry)

    def _log(self, kind: str, **fields: object) -> None:
        _append(self._folder / EVENTS, {"kind": kind, "time": time.monotonic(), **fields})

    @property
    def _is_poisoned(self) -> bool:
        return any(entry.get("poison") for entry in self._memory)

    @property
    def _now(self) -> float:
        return time.monotonic() - self._origin


if __name__ == "__main__":
    Agent(Path(sys.argv[1])).run()
