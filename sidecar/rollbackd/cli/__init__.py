"""The `rollbackd` command."""

import logging
import sys

from rollbackd.errors import RollbackdError


def main() -> None:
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
