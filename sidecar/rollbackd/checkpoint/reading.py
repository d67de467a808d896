"""Reads the state's files into pieces."""

import os
import sqlite3
import stat
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rollbackd.checkpoint.blobs import PIECE_SIZE, SQLITE_PIECE_SIZE, Blob, blob_of, cut
from rollbackd.checkpoint.errors import StateError
from rollbackd.checkpoint.pieces import Pieces
from rollbackd.checkpoint.scope import name_of, parent_of
from rollbackd.checkpoint.sqlite import copy_database, has_header
from rollbackd.checkpoint.threads import Meter, Progress, in_threads
from rollbackd.checkpoint.volume import READ_FLAGS, Volume, opened
from rollbackd.checkpoint.walk import GONE, Stamp, file_stamp

READERS = 4
BATCH_SIZE = 8 << 20
BATCH_FILES = 256
READ_SIZE = 1 << 20


class Content(NamedTuple):
    blob: Blob
    leaves: bytes


class _Part(NamedTuple):
    path: str
    start: int
    length: int


class _Read(NamedTuple):
    size: int
    piece: int
    leaves: bytes


def read_files(pieces: Pieces, volume: Volume, sizes: dict[str, int], progress: Progress) -> dict[str, Content]:
    """Reads in parallel, so the result for a file that moves meanwhile is worthless, or absent."""
    meter = Meter(progress, "Reading", sum(sizes.values()))

    def read_batch(batch: list[_Part]) -> list[_Read | None]:
        reads = [_read_part(pieces, volume, part) for part in batch]
        meter.advance(sum(part.length for part in batch))
        return reads

    batches = list(_batches(sizes))
    by_file: dict[str, list[_Read]] = defaultdict(list)
    for batch, reads in zip(batches, in_threads(read_batch, batches, READERS), strict=True):
        for part, read in zip(batch, reads, strict=True):
            if read:
                by_file[part.path].append(read)
    return {
        path: _content(pieces, reads) for path, reads in by_file.items() if sum(r.size for r in reads) == sizes[path]
    }


def read_moving_file(pieces: Pieces, volume: Volume, path: str, scratch: Path | None) -> tuple[Stamp, Content] | None:
    """The best that can be had of a file that will not keep still. None if it has gone."""
    try:
        with volume.folder(parent_of(path)) as folder, opened(name_of(path), READ_FLAGS, folder) as file:
            stamp = file_stamp(os.fstat(file))
            if not stat.S_ISREG(stamp.mode):
                return None
            if not has_header(file):
                return stamp, _content(pieces, [_read(pieces, file, 0, stamp.size)])
        with tempfile.TemporaryDirectory(dir=scratch, prefix="rollbackd-") as copies:
            copy_database(volume.local(path), copy := Path(copies, "copy"))
            with copy.open("rb") as copied:
                return stamp, _content(pieces, [_read(pieces, copied.fileno(), 0, copy.stat().st_size)])
    except sqlite3.Error as error:
        raise StateError(
            f"the database {path!r} keeps changing, and cannot be read in one transaction ({error}). "
            "The next checkpoint tries again; if this lasts, have the agent ask for checkpoints between its writes."
        ) from None
    except OSError as error:
        if error.errno in GONE:
            return None
        raise StateError.at("read", path, error) from None


def _batches(sizes: dict[str, int]) -> Iterator[list[_Part]]:
    """Small files together and large ones in parts, so that each thread gets work worth handing over."""
    batch: list[_Part] = []
    batch_size = 0
    for path, size in sizes.items():
        for start in range(0, size or 1, BATCH_SIZE):
            batch.append(_Part(path, start, min(BATCH_SIZE, size - start)))
            batch_size += batch[-1].length
            if batch_size >= BATCH_SIZE or len(batch) >= BATCH_FILES:
                yield batch
                batch, batch_size = [], 0
    if batch:
        yield batch


def _read_part(pieces: Pieces, volume: Volume, part: _Part) -> _Read | None:
    try:
        with volume.folder(parent_of(part.path)) as folder, opened(name_of(part.path), READ_FLAGS, folder) as file:
            return _read(pieces, file, part.start, part.length)
    except OSError as error:
        if error.errno in GONE:
            return None
        raise StateError.at("read", part.path, error) from None


def _read(pieces: Pieces, file: int, start: int, length: int) -> _Read:
    piece = SQLITE_PIECE_SIZE if has_header(file) else PIECE_SIZE
    digests: list[bytes] = []
    size = 0
    while data := os.pread(file, min(READ_SIZE, length - size), start + size):
        digests += map(pieces.add, cut(data, piece))
        size += len(data)
        if len(data) % piece or size == length:
            break
    return _Read(size, piece, b"".join(digests) or pieces.add(b""))


def _content(pieces: Pieces, reads: list[_Read]) -> Content:
    leaves = b"".join(read.leaves for read in reads)
    return Content(blob_of(pieces, sum(read.size for read in reads), reads[0].piece, leaves), leaves)
