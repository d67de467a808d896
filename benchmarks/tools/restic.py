"""restic at its default settings, with a cache for all but the restore to an empty folder."""

import json
from functools import cache
from pathlib import Path

from benchmarks.bucket import Bucket
from benchmarks.command import Timed, timed


def _repository(bucket: Bucket, prefix: str) -> str:
    return f"s3:{bucket.endpoint}/{bucket.name}/{prefix}"


@cache
def _empty_repository(bucket: Bucket) -> str:
    """`restic init` takes longer than all that is timed, so each round starts from a copy of one."""
    prefix = "restic-empty"
    timed(["restic", "init", "--no-cache", "--repo", _repository(bucket, prefix)])
    return prefix


class Restic:
    name = "restic"

    def __init__(self, folder: Path, bucket: Bucket) -> None:
        self.state, self.prefix = folder / "state", folder.name
        self._variables = {
            "RESTIC_REPOSITORY": _repository(bucket, self.prefix),
            "RESTIC_CACHE_DIR": str(folder / "cache"),
        }
        self._snapshot = ""
        bucket.copy(_empty_repository(bucket), self.prefix)

    def open_repository(self) -> float:
        return self._restic("cat", "config", "--no-lock").seconds

    def first_checkpoint(self) -> Timed:
        return self._backup()

    def restore(self, empty: Path) -> Timed:
        return self._restic("restore", self._snapshot, "--target", empty, "--no-cache")

    def turn_checkpoint(self) -> float:
        return self._backup().seconds

    def rollback(self) -> float:
        restore = ["restore", self._snapshot, "--target", self.state, "--delete", "--overwrite", "if-changed"]
        return self._backup().seconds + self._restic(*restore).seconds

    def _backup(self) -> Timed:
        backup = self._restic("backup", ".", "--json")
        self._snapshot = json.loads(backup.output.splitlines()[-1])["snapshot_id"]
        return backup

    def _restic(self, *arguments: str | Path) -> Timed:
        return timed(["restic", "--quiet", *arguments], self._variables, cwd=self.state)
