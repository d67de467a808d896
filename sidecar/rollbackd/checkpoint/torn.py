"""Finds the JSON and JSON Lines files that a capture caught in the middle of a write. Their bytes are never altered."""

import json
from collections.abc import Iterator

from rollbackd.checkpoint.blobs import HASH_SIZE, Blob, BlobReader, cut
from rollbackd.checkpoint.capture import Capture
from rollbackd.checkpoint.contents import RECENT
from rollbackd.checkpoint.pieces import Pieces
from rollbackd.checkpoint.threads import batches
from rollbackd.checkpoint.tree import Tree

JSON_LINES = (".jsonl", ".ndjson")
SUFFIXES = (".json", *JSON_LINES)
MAX_PARSED = 4 << 20  # of a longer file or line, only the last character is looked at
_BATCH = 16 << 20


def torn_files(capture: Capture, head: Tree | None, torn_in_head: dict[str, str], pieces: Pieces) -> dict[str, str]:
    """The hash of each torn file, by path."""
    torn: dict[str, Blob] = {}
    documents: dict[str, tuple[Blob, Blob]] = {}
    for path in (path for path in capture.files if path.endswith(SUFFIXES)):
        stamp, (blob, leaves) = capture.files[path]
        before = head.entries.get(path) if head else None
        if before and before.blob == blob:
            torn |= {path: blob} if path in torn_in_head else {}
        elif not path.endswith(JSON_LINES):
            documents |= {path: (blob, before.blob)} if before and before.type == "file" else {}
        # With no head to compare with, an old file is as its writer left it.
        elif (head or capture.began - stamp.mtime / 1e9 < RECENT) and _ends_in_half_a_line(pieces, leaves):
            torn[path] = blob
    broken = set(_unparsed(pieces, [now for now, _ in documents.values()]))
    suspects = {path: blobs for path, blobs in documents.items() if blobs[0] in broken}
    never_parsed = set(_unparsed(pieces, [before for _, before in suspects.values()]))
    torn |= {
        path: now for path, (now, before) in suspects.items() if path in torn_in_head or before not in never_parsed
    }
    return {path: blob.digest.hex() for path, blob in torn.items()}


def _parses(text: bytes) -> bool:
    try:
        json.loads(text, parse_int=str)
    except ValueError:
        return False
    except RecursionError:
        pass
    return True


def _is_closed(text: bytes) -> bool:
    return text.rstrip().endswith((b"}", b"]"))


def _ends_in_half_a_line(pieces: Pieces, leaves: bytes) -> bool:
    reader, line = BlobReader(pieces), b""
    for digest in reversed(cut(leaves, HASH_SIZE)):
        _, newline, tail = reader.piece(digest).rpartition(b"\n")
        line = tail + line
        if newline:
            break
        if len(line) > MAX_PARSED:
            return not _is_closed(line)
    return bool(line.strip(b" \t\r\0")) and not _parses(line)


def _unparsed(pieces: Pieces, blobs: list[Blob]) -> Iterator[Blob]:
    for batch in batches((blob for blob in blobs if blob.size <= MAX_PARSED), len(blobs), _BATCH, lambda b: b.size):
        yield from (blob for blob, text in BlobReader(pieces).contents(batch).items() if not _parses(text))
    reader = BlobReader(pieces)
    for blob, leaves in reader.leaves(blob for blob in blobs if blob.size > MAX_PARSED).items():
        if not _is_closed(b"".join(map(reader.piece, leaves[-2:]))):
            yield blob
