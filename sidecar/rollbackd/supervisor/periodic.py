"""The task that takes periodic checkpoints."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from rollbackd.checkpoint.errors import Unwanted
from rollbackd.errors import RollbackdError
from rollbackd.journal.records import Checkpoint
from rollbackd.supervisor.sidecar import Sidecar

DEFERRED_POLL = 0.05


async def take_periodic(sidecar: Sidecar, due: Callable[[], bool]) -> None:
    deferral = sidecar.deferral

    def save() -> Checkpoint | None:
        # A turn that begins during the capture may be half in it.
        began = time.monotonic()
        return sidecar.checkpoints.save("periodic", wanted=lambda: deferral.allows(began, time.monotonic()))

    while True:
        await asyncio.sleep(sidecar.policy.checkpoint.interval)
        while due() and not sidecar.journal.fenced:
            if deferral.allows(now := time.monotonic(), now):
                with suppress(Unwanted):
                    with suppress(RollbackdError):  # logged and counted
                        await sidecar.take_checkpoint(save)
                    break
            await asyncio.sleep(DEFERRED_POLL)
        deferral.checkpointed()
