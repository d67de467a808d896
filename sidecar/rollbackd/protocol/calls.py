"""The bodies of calls to the sidecar, and of their answers."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

MAX_BODY_SIZE = 64 << 10
MAX_LABEL_LENGTH = 200

Kind = Literal["periodic", "requested", "final", "adopted", "failed"]
Verdict = Literal["candidate", "good", "bad"]
Consistency = Literal["instant", "per-file"]
Label = Annotated[str, Field(min_length=1, max_length=MAX_LABEL_LENGTH, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]


class Message(BaseModel):
    """Unknown fields are ignored, because an operator outlives the sidecars that an older one injected."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        frozen=True,
        defer_build=True,
    )


class CheckpointCall(Message):
    label: Label | None = None


class RestoreCall(Message):
    checkpoint: str = "head"
    """A number, a hash prefix, a label, `head` or `good`."""
    key: str | None = None
    """Names the request, so that repeating it restores nothing twice."""


class RestoreAnswer(Message):
    checkpoint: int
    undo: int | None
    """The checkpoint that holds the state as it was before."""
    done: bool
    """False while the restore waits for the pod to be replaced."""


class ResumeCall(Message):
    keep_disk: bool = False


class ResumeAnswer(Message):
    message: str
