"""Opens the applications on their port and sockets."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web

from rollbackd.errors import RollbackdError


@asynccontextmanager
async def on_port(app: web.Application, host: str | None, port: int) -> AsyncIterator[None]:
    async with _running(app) as runner:
        try:
            await web.TCPSite(runner, host, port).start()
        except (OSError, UnicodeError) as error:
            raise RollbackdError(f"cannot listen on {host or ''}:{port}: {error}. Choose another address.") from None
        yield


@asynccontextmanager
async def on_socket(app: web.Application, path: Path, mode: int) -> AsyncIterator[None]:
    async with _running(app) as runner:
        path.unlink(missing_ok=True)
        # Not chmod afterwards, which would follow a symlink that the agent had put there.
        umask = os.umask(0o777 & ~mode)
        try:
            await web.UnixSite(runner, str(path)).start()
        finally:
            os.umask(umask)
        yield


@asynccontextmanager
async def _running(app: web.Application) -> AsyncIterator[web.AppRunner]:
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.05)
    await runner.setup()
    try:
        yield runner
    finally:
        await runner.cleanup()
