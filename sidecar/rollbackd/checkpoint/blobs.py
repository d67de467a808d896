"""Runs of bytes as Merkle trees of pieces."""

from collections.abc import Iterable
from typing import NamedTuple

from rollbackd.checkpoint.errors import Damaged
from rollbackd.checkpoint.pieces import Pieces

PIECE_SIZE = 64 << 10
SQLITE_PIECE_SIZE = 16 << 10
FAN_OUT = 64
HASH_SIZE = 32


class Blob(NamedTuple):
    size: int
    piece: int
    digest: bytes

    def length_of(self, index: int) -> int:
        return min(self.piece, self.size - index * self.piece)

    def widths(self) -> list[int]:
        """The number of pieces at each level, from the root down to the leaves."""
        widths = [max(1, -(-self.size // self.piece))]
        while widths[0] > 1:
            widths.insert(0, -(-widths[0] // FAN_OUT))
        return widths


def cut(data: bytes, length: int) -> list[bytes]:
    return [data[at : at + length] for at in range(0, len(data) or 1, length)]


def blob_of(pieces: Pieces, size: int, piece: int, leaves: bytes) -> Blob:
    """Stores the levels above `leaves`, which are the joined hashes of the blob's own pieces."""
    while len(leaves) > HASH_SIZE:
        leaves = b"".join(pieces.add_all(cut(leaves, FAN_OUT * HASH_SIZE)))
    return Blob(size, piece, leaves)


def store_blob(pieces: Pieces, data: bytes) -> Blob:
    return blob_of(pieces, len(data), PIECE_SIZE, b"".join(pieces.add_all(cut(data, PIECE_SIZE))))


class BlobReader:
    """Reads many blobs a level at a time, so that requests are few. It keeps what it reads: use it for one job."""

    def __init__(self, pieces: Pieces, cached: bool = True) -> None:
        self._pieces, self._cached = pieces, cached
        self._read: dict[bytes, bytes] = {}

    def piece(self, digest: bytes) -> bytes:
        self.fetch([digest])
        return self._read[digest]

    def leaves(self, blobs: Iterable[Blob]) -> dict[Blob, list[bytes]]:
        levels = {blob: [blob.digest] for blob in blobs}
        below = {blob: blob.widths()[1:] for blob in levels if blob.size > blob.piece}
        while below:
            self.fetch(digest for blob in below for digest in levels[blob])
            for blob, widths in below.items():
                levels[blob] = cut(self._joined(levels[blob], widths.pop(0) * HASH_SIZE), HASH_SIZE)
            below = {blob: widths for blob, widths in below.items() if widths}
        return levels

    def contents(self, blobs: Iterable[Blob]) -> dict[Blob, bytes]:
        leaves = self.leaves(blobs)
        self.fetch(digest for digests in leaves.values() for digest in digests)
        return {blob: self._joined(digests, blob.size) for blob, digests in leaves.items()}

    def fetch(self, digests: Iterable[bytes]) -> None:
        unread = (digest for digest in digests if digest not in self._read)
        self._pieces.fetch(
            unread, lambda found: self._read.update((d, bytes(p)) for d, p in found.items()), self._cached
        )

    def _joined(self, digests: list[bytes], size: int) -> bytes:
        if sum(len(self._read[digest]) for digest in digests) != size:
            raise Damaged("a list of pieces has the wrong length")
        return b"".join(self._read[digest] for digest in digests)
