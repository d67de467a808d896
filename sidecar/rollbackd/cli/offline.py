"""With no sidecar running, a command that changes things owns the agent for as long as it takes."""

import os
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rollbackd.checkpoint.blobs import BlobReader
from rollbackd.checkpoint.checkpoints import Checkpoints
from rollbackd.checkpoint.errors import Damaged
from rollbackd.checkpoint.pieces import Pieces
from rollbackd.checkpoint.scope import is_within
from rollbackd.checkpoint.state import State, local_state
from rollbackd.checkpoint.threads import Progress
from rollbackd.checkpoint.tree import read_manifest
from rollbackd.cli.target import Target
from rollbackd.errors import RollbackdError, UsageError
from rollbackd.journal.history import History
from rollbackd.journal.lease import RENEW_INTERVAL
from rollbackd.journal.writer import Journal
from rollbackd.policy.model import StatePolicy
from rollbackd.recovery.steps import Recovery
from rollbackd.supervisor.place import locked

_PATTERNS = ("exclude", "transient", "preserve")


def checked_state(policy: StatePolicy, url: str) -> State:
    if not policy.paths:
        raise UsageError("no state folder is named. Give --state DIR, or a --config file that sets state.paths.")
    for path in policy.paths:
        if os.path.exists(path) and not os.path.isdir(path):
            raise UsageError(f"the state {path} is not a folder. Give --state the folder that holds it.")
    state = local_state(policy)
    for path in state.scope.paths:
        if is_within(path, url) or (is_within(url, path) and state.scope.role(url, is_folder=True) != "excluded"):
            raise UsageError(f"the store {url} and the state {path} overlap. Give --store a folder outside the state.")
    return state


@contextmanager
def owning(target: Target, progress: Progress, new_agent: bool = False) -> Iterator[Recovery]:
    if target.pod:
        raise RollbackdError("this pod's sidecar is not answering. Try again when it has restarted.")
    if not target.policy.state.paths:
        checked_state(target.policy.state, target.url)
    with locked(target.folder) as (_, place):
        journal = Journal(target.store, f"command-{secrets.token_hex(6)}", place)
        journal.catch_up()
        journal.require_whole()
        history, pieces = journal.history, Pieces(target.store)
        if history.head is None and not new_agent:
            raise target.no_history()
        state = checked_state(_with_known_patterns(target.policy.state, history, pieces), target.url)
        revision = history.checkpoints[history.head].revision if history.head else ""
        journal.claim()
        with _leased(journal):
            yield Recovery(Checkpoints(journal, state, revision, None, progress, pieces), target.policy.recover)


def _with_known_patterns(policy: StatePolicy, history: History, pieces: Pieces) -> StatePolicy:
    """A forgotten --config must not store what is excluded, or rewind what is preserved."""
    if policy.model_fields_set.isdisjoint(_PATTERNS):
        pieces.learn(history)
        for checkpoint in reversed(history.checkpoints.values()):
            with suppress(Damaged):
                scope, _ = read_manifest(BlobReader(pieces), checkpoint.sha256)
                return policy.model_copy(update={name: getattr(scope, name) for name in _PATTERNS})
    return policy


@contextmanager
def _leased(journal: Journal) -> Iterator[None]:
    done = threading.Event()

    def renew() -> None:
        while not done.wait(RENEW_INTERVAL):
            with suppress(RollbackdError):  # the command's own next append reports it
                journal.renew()

    thread = threading.Thread(target=renew, name="lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with suppress(RollbackdError):  # the lease then expires
            journal.release()
