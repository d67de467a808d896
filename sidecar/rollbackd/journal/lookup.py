"""Finds the checkpoint that a person means."""

from rollbackd.errors import RollbackdError
from rollbackd.journal.history import History
from rollbackd.journal.records import Checkpoint

MIN_PREFIX = 4


def find_checkpoint(history: History, text: str | int) -> Checkpoint:
    """By `head`, `good`, number, label or hash prefix, in that order. Of several that fit, the newest."""
    if isinstance(text, int):
        found = history.checkpoints.get(text)
    elif text == "head":
        found = next(history.lineage(history.head), None)
    elif text == "good":
        if not (found := history.last_good()):
            raise RollbackdError(
                "no checkpoint is good yet: one becomes good when the agent has gone on working after it. "
                "Choose another from 'rollbackd history'."
            )
    else:
        found = _by_number(history, text) or _by_label(history, text) or _by_hash(history, text)
    if found is None:
        raise RollbackdError(
            f"this agent has no checkpoint {str(text)!r}. 'rollbackd history' lists those that it has."
        )
    return found


def _by_number(history: History, text: str) -> Checkpoint | None:
    return history.checkpoints.get(int(text)) if text.isdecimal() and len(text) < 20 else None


def _by_label(history: History, text: str) -> Checkpoint | None:
    return next((c for c in reversed(history.checkpoints.values()) if c.label == text), None)


def _by_hash(history: History, text: str) -> Checkpoint | None:
    # A short run of digits is a mistyped number, and must not happen to match a hash.
    if len(text) < (8 if text.isdecimal() else MIN_PREFIX):
        return None
    matches = {c.sha256: c for c in history.checkpoints.values() if c.sha256.startswith(text.lower())}
    if len(matches) > 1:
        raise RollbackdError(f"{len(matches)} checkpoints' hashes begin with {text}. Give more digits, or a number.")
    return next(iter(matches.values()), None)
