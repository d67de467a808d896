"""The journal's records, as docs/format.md gives them."""

import time
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from rollbackd.protocol.calls import Consistency, Kind, Message

Cause = Literal["crash", "oom", "hang", "manual"]
Step = Literal["resume", "restart", "rollback", "retest", "return", "hold"]
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Pack(Message):
    name: str = Field(pattern="^[0-9a-f]{32}$")
    size: int = Field(gt=0)
    table: int = Field(ge=0)
    sha256: Sha256


class Retention(Message):
    """What a policy says about keeping checkpoints."""

    last: int
    hourly: int
    daily: int
    failed: float
    interval: float
    max_loss: float


class _Record(Message):
    model_config = ConfigDict(extra="forbid")

    time: float = Field(default_factory=time.time)


class Claim(_Record):
    type: Literal["claim"] = "claim"
    place: str
    retention: Retention | None = None


class Checkpoint(_Record):
    type: Literal["checkpoint"] = "checkpoint"
    number: int
    sha256: Sha256
    parent: int | None
    kind: Kind
    consistency: Consistency
    revision: str
    label: str | None = None
    since: float
    files: int
    size: int
    packs: tuple[Pack, ...] = ()
    volumes: dict[str, str] = Field(default_factory=dict)
    aside: bool = False
    paused: float = 0
    torn: dict[str, Sha256] = Field(default_factory=dict)


class Unchanged(_Record):
    type: Literal["unchanged"] = "unchanged"
    packs: tuple[Pack, ...] = ()
    volumes: dict[str, str] = Field(default_factory=dict)


class Good(_Record):
    type: Literal["good"] = "good"
    checkpoints: tuple[int, ...]


class Started(_Record):
    type: Literal["started"] = "started"
    checkpoint: int


class Pin(_Record):
    type: Literal["pin"] = "pin"
    checkpoint: int
    pinned: bool


class Prune(_Record):
    type: Literal["prune"] = "prune"
    checkpoints: tuple[int, ...] = ()
    packs: tuple[Pack, ...] = ()
    retired: tuple[str, ...] = ()


class Armed(_Record):
    type: Literal["armed"] = "armed"
    revision: str


class Failure(_Record):
    type: Literal["failure"] = "failure"
    cause: Cause
    detail: str
    onset: float
    revision: str
    checkpoint: int | None = None
    key: str | None = None


class Decision(_Record):
    type: Literal["decision"] = "decision"
    action: Step
    cause: Cause
    reason: str
    checkpoint: int | None = None
    rung: int | None = None
    bad: int | None = None
    start_at: float = 0
    key: str | None = None


class Restore(_Record):
    type: Literal["restore"] = "restore"
    checkpoint: int
    volumes: dict[str, str] = Field(default_factory=dict)


class Restart(_Record):
    type: Literal["restart"] = "restart"
    cause: Cause
    action: Literal["resume", "restart"]


class Closed(_Record):
    type: Literal["closed"] = "closed"
    confirmed: bool
    reason: str


class Damage(_Record):
    type: Literal["damage"] = "damage"
    packs: tuple[str, ...]
    checkpoint: int | None
    detail: str


Record = (
    Claim
    | Checkpoint
    | Unchanged
    | Good
    | Started
    | Pin
    | Prune
    | Armed
    | Failure
    | Decision
    | Restore
    | Restart
    | Closed
    | Damage
)
