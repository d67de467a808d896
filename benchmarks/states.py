"""Makes and copies workloads, and checks restored ones."""

import hashlib
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random

from benchmarks import workloads

AGE = 3600
SETTLE = 2.1

Digest = dict[str, str]


def make(workload: str, state: Path, scale: int = 1) -> None:
    """Each further part has its own seed, so that none is stored for free. The index stays one file."""
    workloads.make(workload, state)
    for part in range(1, scale):
        rng = Random(f"{workload}/part{part}")
        if workload == "index":
            _extend(state / "index.bin", rng, 512)
        else:
            (state / f"part{part}").mkdir()
            workloads.MAKE[workload](state / f"part{part}", rng)
    then = time.time() - AGE  # a live agent's state is mostly old
    for path in entries(state):
        os.utime(path, (then, then))


def _extend(path: Path, rng: Random, megabytes: int) -> None:
    with path.open("ab") as file:
        for _ in range(megabytes):
            file.write(rng.randbytes(workloads.MB))


def copy(source: Path, state: Path) -> None:
    subprocess.run(["cp", "-a", "--reflink=never", source, state], check=True, timeout=600)


def settle(since: float) -> None:
    """A ctime cannot be set back, so files written at `since` must be left to become old."""
    os.sync()
    time.sleep(max(0, since + SETTLE - time.monotonic()))


def entries(state: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(state):
        folders[:] = [name for name in folders if name != ".rollbackd"]
        yield from (Path(parent, name) for name in folders + files)


def digest(state: Path) -> Digest:
    start = len(str(state)) + 1
    return {str(path)[start:]: _sha256(path) for path in entries(state)}


def _sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except IsADirectoryError:
        return "folder"


def require_equal(state: Path, expected: Digest, what: str) -> None:
    if differing := sorted({path for path, _ in digest(state).items() ^ expected.items()}):
        raise RuntimeError(f"{what} differs from the source in {len(differing)} paths, such as {differing[0]}")
