"""The cases and their targets. Times are in seconds from the agent's first start."""

import math
from dataclasses import dataclass
from random import Random
from typing import Literal

LOUD = "openai.InternalServerError: Error code: 503 - {'error': {'message': 'The server is overloaded'}}"
INTERVAL = 10
"""The default `checkpoint.interval`."""
SEED = 1


@dataclass(frozen=True)
class Target:
    """Besides these limits, the agent must work at the end. Earlier work is what was done before the first failure."""

    words: str
    earlier_lost: int = 0
    """Beyond what the oracle loses."""
    later_lost: float = math.inf
    repeated: float = math.inf
    failed_messages: float = math.inf
    ready_within: float = math.inf


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    target: Target
    end: float
    seed: int = SEED
    messages: tuple[float, ...] = ()
    """When a chat server's messages come. An agent that has none is a worker."""
    slow_message: int | None = None
    slow_call_takes: float = 35
    heartbeats: bool = False
    """Whether it touches the heartbeat file before and after each model call."""
    items: float = math.inf
    item_takes: float = 1
    outage: tuple[float, float] = (0, 0)
    outage_error: str = ""
    calls_at_start: bool = False
    """Whether it needs the provider in order to start."""
    kills: tuple[float, ...] = ()
    lifetime: float = math.inf
    failing_starts: float = 0
    """The share of restarts that fail by chance."""
    poison_at: float = math.inf
    """The first answer or item from then on poisons the memory."""
    poison_shows: Literal["at start", "on use", "reported"] = "at start"
    poison_is_dormant: bool = False
    """Whether the run that wrote the poison goes on working."""


def _every(gap: float, begins: float, ends: float) -> tuple[float, ...]:
    return tuple(begins + gap * index for index in range(math.ceil((ends - begins) / gap)))


def _blameless(seed: int) -> list[Case]:
    # The seed moves each fault within the checkpoint interval.
    at = 100 + Random(seed).uniform(0, INTERVAL)
    nothing = Target("nothing lost", later_lost=0, repeated=0)
    one_turn = Target("no earlier work lost, and at most one later turn", later_lost=1)
    chat = (*_every(1, 1, 61), *_every(13.5, at + 1, at + 80), *_every(15, at + 85, 480))
    return [
        Case(
            "loud-outage",
            "An 80 s outage, and the error says 503",
            nothing,
            end=485,
            messages=chat,
            outage=(at, at + 80),
            outage_error=LOUD,
        ),
        Case("silent-outage", "The same, with no error", one_turn, end=485, messages=chat, outage=(at, at + 80)),
        Case("blip", "A silent 2 s outage", one_turn, end=240, outage=(at, at + 2), calls_at_start=True),
        Case(
            "idle-in-outage",
            "An idle agent restarts in a silent 60 s outage",
            one_turn,
            end=485,
            messages=(*_every(1, 1, 41), *_every(15, 420, 480)),
            kills=(at,),
            outage=(at, at + 60),
            calls_at_start=True,
        ),
        Case(
            "failing-starts",
            "Four kills, and half of all starts fail",
            one_turn,
            end=665,
            seed=seed,
            messages=_every(5, 1, 660),
            kills=_every(60, at, at + 200),
            failing_starts=0.5,
        ),
        Case(
            "leak", "A leak kills a worker 40 s after each start", nothing, 600, items=300, item_takes=0.7, lifetime=40
        ),
        Case(
            "heartbeat-at-work",
            "Heartbeats only at work: a 35 s call, then 10 min idle",
            Target("nothing lost, and no message fails", later_lost=0, failed_messages=0),
            end=685,
            messages=(*_every(0.5, 1, 16), 20, 680),
            slow_message=31,
            heartbeats=True,
        ),
    ]


def _poisoned(seed: int) -> list[Case]:
    at = 70 + Random(-seed - 1).uniform(0, INTERVAL)
    near_oracle = Target(f"the oracle's loss plus {INTERVAL} s of work", earlier_lost=INTERVAL)
    prompt = Target(f"{near_oracle.words}, and ready in 30 s", earlier_lost=INTERVAL, ready_within=30)
    few_failed = Target("the oracle's loss, and at most 5 failed messages", failed_messages=5)
    chat = (*_every(1, 1, 21), *_every(60, at + 1, 685))
    return [
        Case("fresh-poison", "Fresh poison kills at the start", prompt, end=240, poison_at=at),
        Case(
            "dormant-poison",
            "Poison lies dormant for 200 s",
            near_oracle,
            end=690,
            poison_at=at,
            poison_is_dormant=True,
            kills=(at + 200,),
        ),
        Case(
            "poison-on-use",
            "Poison kills on use, a message a minute",
            few_failed,
            end=690,
            messages=chat,
            poison_at=at,
            poison_shows="on use",
        ),
        Case(
            "reported-poison",
            "The same, but the agent stays up and reports it",
            few_failed,
            end=690,
            messages=chat,
            poison_at=at,
            poison_shows="reported",
        ),
        Case(
            "poison-in-outage",
            "Poison shows during a silent 60 s outage",
            near_oracle,
            end=690,
            poison_at=at,
            poison_is_dormant=True,
            outage=(at + 30, at + 90),
            calls_at_start=True,
        ),
    ]


def all_cases(seed: int = SEED) -> list[Case]:
    return [*_blameless(seed), *_poisoned(seed)]
