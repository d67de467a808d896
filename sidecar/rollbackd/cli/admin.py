"""Calls the sidecar that is running on this machine, if there is one."""

import http.client
import json
import socket
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from rollbackd.errors import RollbackdError, UsageError
from rollbackd.protocol.calls import Message
from rollbackd.supervisor.place import ADMIN_SOCKET_NAME

M = TypeVar("M", bound=Message)


def ask_sidecar(folder: Path, route: str, call: Message, answer: type[M]) -> M | None:
    with closing(http.client.HTTPConnection("sidecar")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        try:
            connection.sock.connect(str(folder / ADMIN_SOCKET_NAME))
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        try:
            connection.request("POST", route, call.model_dump_json().encode())
            response = connection.getresponse()
            body = response.read()
        except (OSError, http.client.HTTPException):
            raise RollbackdError(
                "the sidecar stopped before it answered. 'rollbackd status' shows where it got to."
            ) from None
    if response.status == 200:
        return answer.model_validate_json(body)
    if response.status == 500:
        raise RollbackdError("the sidecar failed while doing that. Its log says why.")
    raise (UsageError if response.status == 400 else RollbackdError)(json.loads(body)["error"])
