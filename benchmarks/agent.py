"""An agent that takes a workload's turns: `python -m benchmarks.agent WORKLOAD FOLDER PERIOD`."""

import os
import sys
import time
from pathlib import Path

from benchmarks import workloads

LIFETIME = 600
MAX_TURNS = 1_000_000


def work(workload: str, folder: Path, period: float) -> None:
    workloads.phrases()  # slow the first time, and no part of a turn
    with (folder / "starts").open("a") as starts:
        print(os.environ["ROLLBACKD_SOCKET"], file=starts)
    began = time.monotonic()
    with (folder / "turns").open("ab", buffering=0) as turns:
        for turn in range(1, MAX_TURNS):
            workloads.step(workload, folder / "state", turn)
            turns.write(b".")
            if (elapsed := time.monotonic() - began) > LIFETIME:
                return
            time.sleep(max(0, turn * period - elapsed))


if __name__ == "__main__":
    work(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))
