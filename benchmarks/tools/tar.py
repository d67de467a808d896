"""`tar | zstd`, streamed to and from the bucket by curl. Every checkpoint is a whole new archive."""

from pathlib import Path

from benchmarks.bucket import Bucket
from benchmarks.command import Timed, timed

_CURL = "curl --disable --silent --show-error --fail"
_SAVE = f'tar -C "$1" -c . | zstd -q -T0 | {_CURL} --upload-file - "$2"'
_LOAD = f'find "$1" -mindepth 1 -delete && {_CURL} "$2" | zstd -q -d | tar -C "$1" -x'


class Tar:
    name = "tar+zstd"

    def __init__(self, folder: Path, bucket: Bucket) -> None:
        self.state, self.prefix = folder / "state", folder.name
        self._bucket = bucket

    def first_checkpoint(self) -> Timed:
        return self._pipe(_SAVE, self.state, "put_object", "first")

    def restore(self, empty: Path) -> Timed:
        return self._pipe(_LOAD, empty, "get_object", "first")

    def turn_checkpoint(self) -> float:
        return self._pipe(_SAVE, self.state, "put_object", "turn").seconds

    def rollback(self) -> float:
        saved = self._pipe(_SAVE, self.state, "put_object", "failed")
        return saved.seconds + self._pipe(_LOAD, self.state, "get_object", "turn").seconds

    def _pipe(self, script: str, folder: Path, operation: str, archive: str) -> Timed:
        url = self._bucket.presigned(operation, f"{self.prefix}/{archive}.tar.zst")
        return timed(["bash", "-o", "pipefail", "-c", script, "bash", folder, url])
