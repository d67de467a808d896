"""Reads checkpoints back from the store and checks every byte, each piece once."""

from collections.abc import Iterable

from rollbackd.checkpoint.blobs import Blob, BlobReader
from rollbackd.checkpoint.pieces import Pieces
from rollbackd.checkpoint.tree import read_tree


class Verifier:
    def __init__(self, pieces: Pieces, reader: BlobReader | None = None) -> None:
        self.intact: set[bytes] = set()
        """The hashes of the pieces that need not be read again."""
        self._pieces = pieces
        self._reader = reader or BlobReader(pieces)
        self._intact_blobs: set[Blob] = set()

    def check(self, sha256: str) -> None:
        """Raises Damaged."""
        entries = read_tree(self._reader, sha256).entries.values()
        self.check_blobs(entry.blob for entry in entries if entry.type == "file")

    def check_blobs(self, blobs: Iterable[Blob]) -> None:
        leaves = self._reader.leaves(set(blobs) - self._intact_blobs)
        digests = {digest for digests in leaves.values() for digest in digests}
        self._pieces.fetch(digests - self.intact, lambda digest, _: self.intact.add(digest))
        self._intact_blobs.update(leaves)
