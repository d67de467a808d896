"""Finds every piece that some checkpoints need, reading each listing and list of pieces once."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from rollbackd.checkpoint.blobs import HASH_SIZE, Blob, BlobReader, cut
from rollbackd.checkpoint.errors import Damaged
from rollbackd.checkpoint.pieces import Pieces
from rollbackd.checkpoint.threads import Steps, batches
from rollbackd.checkpoint.tree import parse_listing, read_manifest

T = TypeVar("T")
BATCH = 64
BATCH_SIZE = 1 << 20


class Marks:
    def __init__(self, pieces: Pieces) -> None:
        self.needed: set[bytes] = set()
        self.complete = True
        """False once damage has hidden some of what is needed."""
        self._pieces = pieces
        self._manifests: set[str] = set()
        self._listings: set[Blob] = set()
        self._lists: set[tuple[bytes, int]] = set()
        self._folders: list[Blob] = []
        self._unopened: list[tuple[bytes, int]] = []

    def add(self, sha256s: Iterable[str]) -> Steps[None]:
        new = sorted(set(sha256s) - self._manifests)
        self._manifests.update(new)
        self.needed.update(map(bytes.fromhex, new))
        yield from self._read(batches(new, BATCH), self._open_manifests)
        while self._folders:
            level, self._folders = self._folders, []
            yield from self._read(batches(level, BATCH, BATCH_SIZE, lambda blob: blob.size), self._open_listings)
        while self._unopened:
            lists, self._unopened = self._unopened, []
            yield from self._read(batches(lists, BATCH), self._open_lists)

    def _read(self, work: Iterator[list[T]], read: Callable[[list[T]], None]) -> Steps[None]:
        for batch in work:
            try:
                read(batch)
            except Damaged:
                if len(batch) > 1:
                    yield from self._read(batches(batch, 1), read)
                self.complete = False
            yield

    def _open_manifests(self, sha256s: list[str]) -> None:
        reader = BlobReader(self._pieces)
        reader.fetch(map(bytes.fromhex, sha256s))
        for sha256 in sha256s:
            for root in read_manifest(reader, sha256)[1]:
                self._note_folder(root.blob)

    def _open_listings(self, blobs: list[Blob]) -> None:
        for data in BlobReader(self._pieces).contents(blobs).values():
            for entry in parse_listing(data).values():
                if entry.type == "folder":
                    self._note_folder(entry.blob)
                elif entry.type == "file":
                    self._note(entry.blob.digest, len(entry.blob.widths()) - 1)

    def _open_lists(self, lists: list[tuple[bytes, int]]) -> None:
        reader = BlobReader(self._pieces)
        reader.fetch(digest for digest, _ in lists)
        for digest, height in lists:
            for below in cut(reader.piece(digest), HASH_SIZE):
                self._note(below, height - 1)

    def _note_folder(self, blob: Blob) -> None:
        if blob not in self._listings:
            self._listings.add(blob)
            self._folders.append(blob)
            self._note(blob.digest, len(blob.widths()) - 1)

    def _note(self, digest: bytes, height: int) -> None:
        # By height too: a file's own bytes may equal a list of pieces, and must not hide what that list needs.
        self.needed.add(digest)
        if height and (digest, height) not in self._lists:
            self._lists.add((digest, height))
            self._unopened.append((digest, height))
