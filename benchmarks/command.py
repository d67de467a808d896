"""Times a whole command."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

TIMEOUT = 900
_STOPWATCH = [sys.executable, "-I", "-S", str(Path(__file__).with_name("stopwatch.py"))]


@dataclass(frozen=True)
class Timed:
    seconds: float
    memory: int
    output: str


def timed(command: Sequence[str | Path], variables: Mapping[str, str] | None = None, cwd: Path | None = None) -> Timed:
    with subprocess.Popen(
        [*_STOPWATCH, *command],
        env={**os.environ, **(variables or {})},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=TIMEOUT)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} exited {process.returncode}: {errors.strip()}")
    output, _, figures = output.rstrip().rpartition("\n")
    seconds, memory = figures.split()
    return Timed(float(seconds), int(memory), output)
