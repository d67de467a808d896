"""Plays the agent's customer, and tells each event only once the journal or the agent has shown it."""

import time
from typing import TypeVar

from rollbackd.demo.agent import Turn
from rollbackd.demo.narration import Narration
from rollbackd.demo.running import RunningAgent
from rollbackd.journal.records import Closed, Failure, Record, Restore

R = TypeVar("R", bound=Record)

OPENING = ("What is in order 1042?", "Set the colour to green.", "Set the city to Oslo.")
AFTER_CHECKPOINT = "Set the delivery to express."
TOO_LONG = "Set the note to Happy birthday, and many bright evenings of reading."
AFTER_ROLLBACK = "What do you have so far?"
READING_PAUSE = 0.6


def tell(agent: RunningAgent, narration: Narration) -> None:
    narration.opening()
    _work(agent, narration)
    answered = len(agent.answers())
    crash = _poison(agent, narration)
    answer = _recover(agent, narration, answered)
    assert crash.checkpoint
    failed, restored = agent.turns_in(crash.checkpoint), agent.finish()
    lost = [turn for turn in failed if turn not in restored]
    if answer not in restored or answer.answered is None or not lost or lost == failed:
        raise agent.surprise("the agent's database is not an earlier part of the failed one")
    narration.outcome(lost, len(failed), answer.answered - crash.time, crash.checkpoint)


def _work(agent: RunningAgent, narration: Narration) -> None:
    narration.works()
    for question in OPENING:
        _converse(agent, narration, question)

    def good_checkpoint() -> int | None:
        good = agent.history.last_good()
        return good.number if good and agent.turns_in(good.number) == agent.answers() else None

    narration.good(agent.wait_for("a good checkpoint", good_checkpoint))
    _converse(agent, narration, AFTER_CHECKPOINT)


def _converse(agent: RunningAgent, narration: Narration, question: str) -> None:
    answered = len(agent.answers())
    agent.ask(question)
    narration.turn(_answer(agent, answered))
    time.sleep(READING_PAUSE)


def _poison(agent: RunningAgent, narration: Narration) -> Failure:
    agent.ask(TOO_LONG)
    agent.ask(AFTER_ROLLBACK)  # now, so that the time to its answer holds none of our own pauses
    crash = _recorded(agent, Failure, "a crash")
    if not crash.checkpoint:
        raise agent.surprise("the failed state was not saved")
    narration.poisoned(agent.turns_in(crash.checkpoint)[-1], _error(agent, 0))
    time.sleep(READING_PAUSE)
    _recorded(agent, Failure, "a crash after the restart", earlier=1)
    narration.restarted(_error(agent, 1))
    time.sleep(READING_PAUSE)
    return crash


def _recover(agent: RunningAgent, narration: Narration, answered: int) -> Turn:
    narration.rolled_back(_recorded(agent, Restore, "a rollback").checkpoint)
    answer = _answer(agent, answered)
    narration.turn(answer)
    if not _recorded(agent, Closed, "a confirmed recovery").confirmed:
        raise agent.surprise("the recovery was not confirmed")
    return answer


def _answer(agent: RunningAgent, earlier: int) -> Turn:
    return agent.wait_for("an answer", lambda: agent.answers()[earlier:])[0]


def _error(agent: RunningAgent, earlier: int) -> str:
    return agent.wait_for("the agent's error", lambda: agent.errors()[earlier:])[0]


def _recorded(agent: RunningAgent, kind: type[R], what: str, earlier: int = 0) -> R:
    return agent.wait_for(what, lambda: [r for _, r in agent.history.events if isinstance(r, kind)][earlier:])[0]
