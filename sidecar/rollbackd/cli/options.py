"""The flags that commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from rollbackd.errors import UsageError

State = Annotated[list[str] | None, Option("--state", metavar="DIR", help="The agent's state folder. May be repeated.")]
Config = Annotated[Path | None, Option("--config", metavar="FILE", help="A policy: a RollbackPolicy, or its spec.")]
Store = Annotated[
    str | None,
    Option("--store", metavar="URL", help="A folder or s3://bucket/prefix.", show_default="$XDG_STATE_HOME/rollbackd"),
]
Name = Annotated[
    str | None, Option("--name", help="The agent's name.", show_default="from --state, or the store's only agent")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def parse_address(text: str) -> tuple[str | None, int]:
    host, colon, port = text.rpartition(":")
    if not (colon and port.isdecimal() and len(port) < 6 and 0 < int(port) < 65536):
        raise UsageError(f"--listen {text!r} is not an address. Write HOST:PORT, such as 127.0.0.1:9797.")
    return host.strip("[]") or None, int(port)
