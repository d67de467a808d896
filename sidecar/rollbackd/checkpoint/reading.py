"""Reads the state's files into pieces."""

import os
import sqlite3
import stat
from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import groupby
from typing import Generic, NamedTuple, TypeVar

from rollbackd.checkpoint.blobs import PIECE_SIZE, SQLITE_PIECE_SIZE, Blob, blob_of
from rollbackd.checkpoint.errors import StateError
from rollbackd.checkpoint.pieces import Pieces
from rollbackd.checkpoint.scope import name_of, parent_of
from rollbackd.checkpoint.scratch import Scratch
from rollbackd.checkpoint.sqlite import HEADER, copy_database, has_header
from rollbackd.checkpoint.threads import Meter, Progress, batches, in_threads
from rollbackd.checkpoint.volume import READ_FLAGS, Volume, opened
from rollbackd.checkpoint.walk import GONE, Stamp, stamp_of

K = TypeVar("K", bound=Hashable)

READERS = 3
BATCH_SIZE = 8 << 20
BATCH_FILES = 256
READ_SIZE = 256 << 10  # stays in the processor's cache between the read and the hash


class Content(NamedTuple):
    blob: Blob
    leaves: bytes


class _Part(NamedTuple, Generic[K]):
    file: K
    start: int
    length: int


class _Read(NamedTuple):
    size: int
    piece: int
    leaves: bytes


def read_files(pieces: Pieces, volume: Volume, sizes: dict[str, int], progress: Progress) -> dict[str, Content]:
    """Reads in parallel, so the result for a file that moves meanwhile is worthless, or absent."""
    meter = Meter(progress, "Reading", sum(sizes.values()))

    def read_batch(batch: list[_Part[str]]) -> list[tuple[str, _Read]]:
        reads = []
        for parent, parts in groupby(batch, lambda part: parent_of(part.file)):
            path = parent
            try:
                with volume.folder(parent) as folder:
                    for path, start, length in parts:
                        if read := _read_in(pieces, folder, name_of(path), start, length):
                            reads.append((path, read))
            except OSError as error:
                if error.errno not in GONE:
                    raise StateError.at("read", path, error) from None
        meter.advance(sum(part.length for part in batch))
        return reads

    return _in_parts(pieces, sizes, read_batch)


def read_copies(pieces: Pieces, scratch: int, spans: dict[K, range]) -> dict[K, Content]:
    """Reads files that lie one after another in a scratch file."""

    def read_batch(batch: list[_Part[K]]) -> list[tuple[K, _Read]]:
        return [(key, _read(pieces, scratch, start, length, spans[key].start)) for key, start, length in batch]

    return _in_parts(pieces, {key: len(span) for key, span in spans.items()}, read_batch)


def read_moving_file(pieces: Pieces, volume: Volume, path: str, scratch: Scratch) -> tuple[Stamp, Content] | None:
    """The best that can be had of a file that will not keep still. None if it has gone."""
    try:
        with volume.folder(parent_of(path)) as folder, opened(name_of(path), READ_FLAGS, folder) as file:
            stamp = stamp_of(os.fstat(file))
            if not stat.S_ISREG(stamp.mode):
                return None
            if not has_header(file):
                return stamp, _content(pieces, [_read(pieces, file, 0, stamp.size)])
    except OSError as error:
        if error.errno in GONE:
            return None
        raise StateError.at("read", path, error) from None
    return stamp, _read_database(pieces, volume.local(path), path, stamp, scratch)


def _read_database(pieces: Pieces, local: str, path: str, stamp: Stamp, scratch: Scratch) -> Content:
    def refusal(why: object, advice: str) -> StateError:
        return StateError(
            f"the database {path!r} keeps changing, and cannot be read in one transaction ({why}). {advice}"
        )

    # SQLite makes -wal and -shm if they are missing. Root gives them to the database's owner; others cannot.
    if os.geteuid() not in (0, stamp.uid):
        raise refusal("opening it could lock its owner out", f"Run rollbackd as its owner, user {stamp.uid}.")
    try:
        if stamp.size > scratch.room():
            raise refusal("there is no room for a copy", "Raise checkpoint.scratchSize, or free some local disk.")
        copy, copy_path = scratch.named_file()
        with copy:
            copy_database(local, copy_path)
            return _content(pieces, [_read(pieces, copy.fileno(), 0, os.fstat(copy.fileno()).st_size)])
    except (sqlite3.Error, OSError) as error:
        raise refusal(error, "If this lasts, have the agent ask for checkpoints between its writes.") from None


def _in_parts(
    pieces: Pieces, sizes: dict[K, int], read_batch: Callable[[list[_Part[K]]], list[tuple[K, _Read]]]
) -> dict[K, Content]:
    """Small files together and large ones in parts, so that each thread gets work worth handing over."""
    parts = (
        _Part(file, start, min(BATCH_SIZE, size - start))
        for file, size in sizes.items()
        for start in range(0, size or 1, BATCH_SIZE)
    )
    by_file: dict[K, list[_Read]] = defaultdict(list)
    for reads in in_threads(read_batch, list(batches(parts, BATCH_FILES, BATCH_SIZE, lambda p: p.length)), READERS):
        for file, read in reads:
            by_file[file].append(read)
    whole = {file: reads for file, reads in by_file.items() if sum(read.size for read in reads) == sizes[file]}
    return {file: _content(pieces, reads) for file, reads in whole.items()}


def _read_in(pieces: Pieces, folder: int, name: str, start: int, length: int) -> _Read | None:
    try:
        file = os.open(name, READ_FLAGS, dir_fd=folder)
    except OSError as error:
        if error.errno in GONE:
            return None
        raise
    try:
        return _read(pieces, file, start, length)
    finally:
        os.close(file)


def _read(pieces: Pieces, file: int, start: int, length: int, base: int = 0) -> _Read:
    """`base` is where the file begins in the descriptor."""
    data = os.pread(file, min(READ_SIZE, length), base + start)
    header = os.pread(file, len(HEADER), base) if start else data
    piece, size = SQLITE_PIECE_SIZE if header.startswith(HEADER) else PIECE_SIZE, 0
    digests: list[bytes] = []
    while data:
        view = memoryview(data)
        digests += [pieces.add(view[at : at + piece]) for at in range(0, len(data), piece)]
        size += len(data)
        if len(data) % piece or size == length:
            break
        data = os.pread(file, min(READ_SIZE, length - size), base + start + size)
    return _Read(size, piece, b"".join(digests) or pieces.add(b""))


def _content(pieces: Pieces, reads: list[_Read]) -> Content:
    leaves = b"".join(read.leaves for read in reads)
    return Content(blob_of(pieces, sum(read.size for read in reads), reads[0].piece, leaves), leaves)
