"""The demo's words. Every turn, error and figure in them is handed in."""

import sys
from collections.abc import Sequence
from textwrap import shorten

from rich.console import Console
from rich.text import Text

from rollbackd.demo.agent import Turn

QUESTION_WIDTH = 30
ANSWER_WIDTH = 37


class Narration:
    def __init__(self) -> None:
        self._console = Console(force_terminal=sys.stdout.isatty(), soft_wrap=True)

    def opening(self) -> None:
        self._say("A shop's agent, with its memory in SQLite, is starting under 'rollbackd run'.\n")

    def works(self) -> None:
        self._say(("1. It works, and rollbackd saves checkpoints of its memory.", "bold"))

    def turn(self, turn: Turn) -> None:
        self._row(f"turn {turn.number}", turn.question, turn.answer or "", "green")

    def good(self, checkpoint: int) -> None:
        self._say((f"   Checkpoint {checkpoint} is marked good, as the agent kept running after it.", "cyan"))

    def poisoned(self, turn: Turn, error: str) -> None:
        self._say(("2. It poisons itself: the model's tool call is cut short, and it saves that.", "bold"))
        self._row(f"turn {turn.number}", turn.question, _crash(error), "red")

    def restarted(self, error: str) -> None:
        self._say(("3. A restart does not help. Kubernetes alone would repeat this for ever.", "bold"))
        self._row("restart", "(loads the same memory)", _crash(error), "red")

    def rolled_back(self, checkpoint: int) -> None:
        self._say((f"4. rollbackd verifies and restores checkpoint {checkpoint}. The agent works again.", "bold"))

    def outcome(self, lost: Sequence[Turn], turns: int, seconds: float, failed_state: int) -> None:
        numbers = ", ".join(str(turn.number) for turn in lost)
        self._say()
        self._say(("Lost   ", "bold"), f"{len(lost)} of {turns} turns (turn{'s' if len(lost) > 1 else ''} {numbers}).")
        self._say(("Took   ", "bold"), f"{seconds:.2f} s from the first crash to the next answer.")
        self._say(
            ("Saved  ", "bold"), f"The failed state is checkpoint {failed_state} in the store, lost turns and all."
        )
        self._say(f"       'rollbackd restore {failed_state} --to DIR' reads it; the demo's store is temporary.\n")
        self._say("Try it on your own agent:  ", ("rollbackd run --state DIR -- COMMAND", "bold"))

    def _row(self, name: str, question: str, answer: str, style: str) -> None:
        asked = shorten(question, QUESTION_WIDTH, placeholder="...")
        self._say(f"   {name:<8}{asked:<{QUESTION_WIDTH}}  ", (shorten(answer, ANSWER_WIDTH, placeholder="..."), style))

    def _say(self, *parts: str | tuple[str, str]) -> None:
        self._console.print(Text.assemble(*parts))


def _crash(error: str) -> str:
    return f"crash: {error.partition(':')[0]}"
