"""A checkpoint's files and folders: a flat mapping in memory, and listings in the store."""

import json
from collections import defaultdict
from typing import Any, Literal, NamedTuple

from rollbackd.checkpoint.blobs import HASH_SIZE, PIECE_SIZE, SQLITE_PIECE_SIZE, Blob, BlobReader, store_blob
from rollbackd.checkpoint.errors import Damaged
from rollbackd.checkpoint.pieces import Pieces
from rollbackd.checkpoint.scope import Role, Scope, database_of, name_of, parent_of
from rollbackd.journal.slots import FORMAT, NewerFormat

NO_BLOB = Blob(0, 0, b"")
_FIELD_TYPES = [str, str, int, int, int, int, int, int, str]


class Entry(NamedTuple):
    type: Literal["file", "folder", "symlink"]
    mode: int
    uid: int
    gid: int
    mtime: int = 0
    blob: Blob = NO_BLOB
    link: str | None = None
    """A symlink's target, or the first of a file's hard links, relative to its state path."""


class Tree(NamedTuple):
    scope: Scope
    entries: dict[str, Entry]
    """By the path at which the agent sees them."""

    def role(self, path: str, scope: Scope) -> Role:
        database = database_of(path)
        if not (database and self.is_database(database)):
            database = None
        return scope.role(path, self.entries[path].type == "folder", database)

    def is_database(self, path: str) -> bool:
        return path in self.entries and self.entries[path].blob.piece == SQLITE_PIECE_SIZE


def store_tree(pieces: Pieces, tree: Tree) -> str:
    """Returns its root hash."""
    listings: dict[str, list[list[Any]]] = defaultdict(list)
    roots = {}
    for path in sorted(tree.entries, reverse=True):  # what is in a folder comes before the folder
        entry = tree.entries[path]
        blob = store_blob(pieces, _json(listings.pop(path, [])[::-1])) if entry.type == "folder" else entry.blob
        row = [name_of(path), *entry[:5], blob.size, blob.piece, blob.digest.hex(), entry.link]
        if path in tree.scope.paths:
            roots[path] = ["", *row[1:]]
        else:
            listings[parent_of(path)].append(row)
    patterns = {name: getattr(tree.scope, name) for name in ("exclude", "transient", "preserve")}
    return pieces.add(_json({"format": FORMAT, "folders": roots, **patterns})).hex()


def read_manifest(reader: BlobReader, sha256: str) -> tuple[Scope, list[Entry]]:
    """The checkpoint's scope, and an entry for each of its paths."""
    try:
        manifest = json.loads(reader.piece(bytes.fromhex(sha256)))
        if manifest["format"] != FORMAT:
            raise NewerFormat(f"a checkpoint in format {manifest['format']!r}")
        folders = dict(sorted(manifest["folders"].items()))
        roots = [_entry(row) for row in folders.values()]
        for path, root in zip(folders, roots, strict=True):
            if path != "".join(f"/{_check_name(name)}" for name in path[1:].split("/")) or root.type != "folder":
                raise ValueError(path)
        return Scope(tuple(folders), *(tuple(manifest[name]) for name in ("exclude", "transient", "preserve"))), roots
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Damaged("its manifest is malformed") from None


def read_tree(reader: BlobReader, sha256: str, paths: tuple[str, ...] = ()) -> Tree:
    """A checkpoint of one folder follows it to where it is now, if `paths` names just one."""
    scope, roots = read_manifest(reader, sha256)
    if len(paths) == len(scope.paths) == 1:
        scope = Scope(paths, scope.exclude, scope.transient, scope.preserve)
    entries: dict[str, Entry] = {}
    level = dict(zip(scope.paths, roots, strict=True))
    while level:
        folders = {path: entry.blob for path, entry in level.items() if entry.type == "folder"}
        listings = reader.contents(folders.values())
        entries |= level | {path: level[path]._replace(blob=NO_BLOB) for path in folders}
        level = {f"{path}/{name}": entry for path, blob in folders.items() for name, entry in _listing(listings[blob])}
    return Tree(scope, entries)


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _listing(data: bytes) -> list[tuple[str, Entry]]:
    try:
        return [(_check_name(row[0]), _entry(row)) for row in json.loads(data)]
    except (ValueError, LookupError, TypeError):
        raise Damaged("a folder's listing is malformed") from None


def _check_name(name: str) -> str:
    if name in ("", ".", "..") or "/" in name or "\0" in name:
        raise ValueError(name)
    return name


def _entry(row: list[Any]) -> Entry:
    _, kind, mode, uid, gid, mtime, size, piece, digest, link = row
    if list(map(type, row[:9])) != _FIELD_TYPES or not isinstance(link, str | None):
        raise ValueError(row)
    blob = Blob(size, piece, bytes.fromhex(digest))
    has_blob = size >= 0 and piece in (PIECE_SIZE, SQLITE_PIECE_SIZE) and len(blob.digest) == HASH_SIZE
    if not (link if kind == "symlink" else kind in ("file", "folder") and has_blob):
        raise ValueError(row)
    return Entry(kind, mode & 0o7777, uid, gid, mtime, blob, link)
