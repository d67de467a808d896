"""An agent's pieces in the store: where each is, adding new ones, and fetching them verified."""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from rollbackd.checkpoint import packs
from rollbackd.checkpoint.errors import Damaged
from rollbackd.checkpoint.threads import in_threads
from rollbackd.journal.history import History
from rollbackd.journal.records import Pack
from rollbackd.store.interface import Store

PACK_SIZE = 4 << 20
MAX_GAP = 256 << 10  # reading past this much costs less than another request
FETCHERS = 6


class _Place(NamedTuple):
    pack: str
    offset: int
    length: int
    digest: bytes


class Pieces:
    def __init__(self, store: Store) -> None:
        self.uncommitted: list[Pack] = []
        """Packs that are uploaded, and that the next record must name."""
        self.damaged: dict[str, str] = {}
        """What is wrong with each pack that new checkpoints must not rely on."""
        self._store = store
        self._known: set[str] = set()
        self._places: dict[bytes, tuple[_Place, ...]] = {}
        self._lock = threading.Lock()
        self._unsent: set[bytes] = set()
        self._frames: dict[bytes, bytes] = {}
        self._frames_size = 0

    def learn(self, history: History) -> None:
        """Reads the tables of the history's packs that are new to us."""

        def read_table(pack: Pack) -> None:
            table = self._store.get(f"packs/{pack.name}", pack.table, pack.size - pack.table)
            if table is not None and packs.table_is_intact(pack, table):
                self._index(pack, table)
            else:
                self.damaged[pack.name] = "is missing" if table is None else "is cut short or has a wrong table"
                self._known.add(pack.name)

        in_threads(read_table, [history.packs[name] for name in history.packs.keys() - self._known], 16)
        for name in history.damaged_packs:
            self.damaged.setdefault(name, "is damaged")
        self.uncommitted = [pack for pack in self.uncommitted if pack.name not in history.packs]

    def add(self, piece: bytes) -> bytes:
        """Returns the piece's hash. It is in the store after `flush`. Safe across threads."""
        digest = hashlib.sha256(piece).digest()
        with self._lock:
            if digest in self._unsent or any(p.pack not in self.damaged for p in self._places.get(digest, ())):
                return digest
            self._unsent.add(digest)
        frame = packs.compress(piece)
        with self._lock:
            self._frames[digest] = frame
            self._frames_size += len(frame)
        self.flush(at_least=PACK_SIZE)
        return digest

    def flush(self, at_least: int = 1) -> None:
        """If this raises, the pieces added since the last flush may be lost, and must be added again."""
        with self._lock:
            if self._frames_size < at_least:
                return
            frames, self._frames, self._frames_size = self._frames, {}, 0
        try:
            pack, data = packs.build_pack(frames)
            self._store.put(f"packs/{pack.name}", data)
            self._index(pack, data[pack.table :])
            self.uncommitted.append(pack)
        finally:
            with self._lock:
                self._unsent.difference_update(frames)

    def fetch(self, digests: Iterable[bytes], deliver: Callable[[bytes, bytes], None]) -> None:
        """Calls `deliver(hash, piece)` once for each, from several threads, with verified bytes only."""
        wanted = set(digests)
        tried: set[_Place] = set()

        def read(span: list[_Place]) -> None:
            pack, start = span[0].pack, span[0].offset
            data = self._store.get(f"packs/{pack}", start, span[-1].offset + span[-1].length - start)
            for _, offset, length, digest in span:
                piece = packs.verified(digest, (data or b"")[offset - start : offset - start + length])
                if piece is None:
                    self.damaged[pack] = "is missing" if data is None else "does not match its SHA-256"
                else:
                    deliver(digest, piece)
                    wanted.remove(digest)

        while wanted:
            places = sorted(self._best_place(digest, tried) for digest in wanted)
            tried.update(places)
            in_threads(read, list(_spans(places)), FETCHERS)

    def _best_place(self, digest: bytes, tried: set[_Place]) -> _Place:
        places = self._places.get(digest, ())
        if untried := [place for place in places if place not in tried]:
            return min(untried, key=lambda place: place.pack in self.damaged)
        if places:
            raise Damaged(f"packs/{places[0].pack} {self.damaged[places[0].pack]}")
        suspects = "".join(f"; packs/{name} {fault}" for name, fault in list(self.damaged.items())[-3:])
        raise Damaged(f"piece {digest.hex()[:12]} is in no readable pack{suspects}")

    def _index(self, pack: Pack, table: bytes) -> None:
        with self._lock:
            for digest, offset, length in packs.table_rows(table):
                self._places[digest] = (_Place(pack.name, offset, length, digest), *self._places.get(digest, ()))
            self._known.add(pack.name)


def _spans(places: list[_Place]) -> Iterator[list[_Place]]:
    """Groups sorted places into runs that are each worth one request."""
    span: list[_Place] = []
    for place in places:
        if span and (place.pack != span[-1].pack or place.offset - span[-1].offset - span[-1].length > MAX_GAP):
            yield span
            span = []
        span.append(place)
    yield span
