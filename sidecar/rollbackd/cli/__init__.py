"""The `rollbackd` command."""

import atexit
import gc
import logging
import sys

from rollbackd.errors import RollbackdError


def main() -> None:
    # Start-up makes many objects and no garbage, and a capture makes many without cycles.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # spares the exit a last walk over them all
    from rollbackd.cli.commands import app

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("rollbackd: %(message)s"))
    logger = logging.getLogger("rollbackd")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        app(prog_name="rollbackd")
    except RollbackdError as error:
        logger.error("%s", error)
        sys.exit(error.exit_code)
