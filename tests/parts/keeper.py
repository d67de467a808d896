"""A state folder and its history, driven in this process."""

import secrets

from rollbackd.checkpoint.checkpoints import Checkpoints
from rollbackd.checkpoint.state import local_state
from rollbackd.journal.writer import Journal
from rollbackd.policy.model import StatePolicy
from rollbackd.store.agents import AgentStore, open_store


def checkpoints_of(root, url, state=None, **patterns):
    """A new owner, with nothing cached."""
    journal = Journal(AgentStore(open_store(str(url)), "agent"), secrets.token_hex(4), "here")
    journal.claim()
    return Checkpoints(journal, state or local_state(StatePolicy(paths=[str(root)], **patterns)), "revision", None)


def packs_of(store, checkpoint):
    return [store / "agent" / "packs" / pack.name for pack in checkpoint.packs]
