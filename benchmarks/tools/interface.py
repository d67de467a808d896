"""What each tool is asked to do to its own copy of a workload, in this order."""

from pathlib import Path
from typing import Protocol

from benchmarks.command import Timed


class Tool(Protocol):
    name: str
    state: Path
    prefix: str

    def first_checkpoint(self) -> Timed: ...

    def restore(self, empty: Path) -> Timed:
        """Writes the first checkpoint into that folder, with no cache."""

    def turn_checkpoint(self) -> float: ...

    def rollback(self) -> float:
        """Saves the state as it is, then puts the last turn's checkpoint back."""
