"""Opens a store by its URL, and one agent's part of it."""

import os
import re
from pathlib import Path

from rollbackd.errors import UsageError
from rollbackd.store.folder import FolderStore
from rollbackd.store.interface import NoConditionalWrites, Store


def store_url(url: str | None) -> str:
    """The one spelling of `url`, or of the default store."""
    if url is None:
        url = os.path.join(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "rollbackd")
    if not re.match(r"[A-Za-z0-9+]+:/", url):
        return os.path.realpath(os.path.expanduser(url))
    if not re.fullmatch(r"s3://[A-Za-z0-9._-]{3,255}(/.*)?", url):
        raise UsageError(
            f"{url!r} is not a store. Give a folder or s3://bucket/prefix, and a server's address in AWS_ENDPOINT_URL."
        )
    return "s3://" + "/".join(filter(None, url.removeprefix("s3://").split("/")))


def open_store(url: str) -> Store:
    if not url.startswith("s3://"):
        return FolderStore(Path(url))
    from rollbackd.store.s3 import S3Store  # importing boto3 takes longer than a small checkpoint

    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    return S3Store(bucket, prefix)


def agent_names(store: Store) -> list[str]:
    return [folder.replace("__", "/") for folder in store.children("")]


class AgentStore:
    """The objects of one agent."""

    def __init__(self, store: Store, name: str, assume_single_writer: bool = False) -> None:
        self.url = store.url
        self._store = store
        self._folder = name.replace("/", "__")
        self._assume_single_writer = assume_single_writer

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        return self._store.get(f"{self._folder}/{key}", start, length)

    def put(self, key: str, data: bytes) -> None:
        self._store.put(f"{self._folder}/{key}", data)

    def create(self, key: str, data: bytes) -> bool:
        if not self._assume_single_writer:
            return self._store.create(f"{self._folder}/{key}", data)
        if self.get(key) is not None:
            return False
        self.put(key, data)
        return True

    def delete(self, key: str) -> None:
        self._store.delete(f"{self._folder}/{key}")

    def children(self, folder: str, after: str = "") -> list[str]:
        return self._store.children(f"{self._folder}/{folder}", after)


def check_conditional_writes(store: Store) -> None:
    """Some stores ignore If-None-Match without a word, and fencing rests on it."""
    if all(store.create("format", b"rollbackd 1\n") for _ in range(2)):
        raise NoConditionalWrites(store.url)
