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

    def outage(self) -> None:
        self._say(("2. The model's provider goes down. That is no fault of its memory.", "bold"))

    def crashed(self, name: str, question: str, error: str) -> None:
        self._row(name, question, f"crash: {_summary(error)}", "red")

    def not_rolled_back(self, reason: str) -> None:
        self._say((f"   Restarted, not rolled back: {reason}. Nothing is lost.", "cyan"))

    def poisoned(self) -> None:
        self._say(("3. It poisons itself: the model's tool call is cut short, and it saves that.", "bold"))

    def trial(self) -> None:
        self._say(("4. Kubernetes would repeat that for ever. rollbackd tries an older checkpoint.", "bold"))

    def convicted(self, passed: int, retests: int) -> None:
        self._say((f"   Checkpoint {passed} starts, and the newest state fails {retests} retests in a row.", "cyan"))

    def rolled_back(self, checkpoint: int) -> None:
        self._say((f"5. rollbackd verifies and restores checkpoint {checkpoint}. The agent works again.", "bold"))

    def outcome(self, lost: Sequence[Turn], turns: int, seconds: float, failed_state: int) -> None:
        numbers = ", ".join(str(turn.number) for turn in lost)
        self._say()
        self._say(("Lost   ", "bold"), f"{len(lost)} of {turns} turns (turn{'s' if len(lost) > 1 else ''} {numbers}).")
        self._say(("Took   ", "bold"), f"{seconds:.1f} s from the poison to the next answer.")
        self._say(
            ("Saved  ", "bold"), f"The failed state is checkpoint {failed_state} in the store, lost turn and all."
        )
        self._say("       On a store that is not temporary, 'rollbackd restore --undo' restores it.\n")
        self._say("Try it on your own agent:  ", ("rollbackd run --state DIR -- COMMAND", "bold"))

    def _row(self, name: str, question: str, answer: str, style: str) -> None:
        asked = shorten(question, QUESTION_WIDTH, placeholder="...")
        self._say(f"   {name:<8}{asked:<{QUESTION_WIDTH}}  ", (shorten(answer, ANSWER_WIDTH, placeholder="..."), style))

    def _say(self, *parts: str | tuple[str, str]) -> None:
        self._console.print(Text.assemble(*parts))


def _summary(error: str) -> str:
    """The error's message if it fits in the row, and otherwise its class."""
    kind, _, message = error.partition(": ")
    return message if message and len(f"crash: {message}") <= ANSWER_WIDTH else kind.rpartition(".")[2]
