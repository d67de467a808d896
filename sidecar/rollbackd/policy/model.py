"""Every setting, with its default and its meaning."""

from typing import Annotated, Literal, Self

from pathspec import GitIgnoreSpec
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from rollbackd.policy.duration import Duration, PositiveDuration
from rollbackd.policy.size import Size

DEFAULT_HEARTBEAT_TIMEOUT = 30.0
DEFAULT_TRANSIENT = ("*.pid", "*.json.lock", "*.jsonl.lock", "**/.git/**/*.lock")

Action = Literal["resume", "rollback", "hold", "ignore"]


def _pattern(text: str) -> str:
    try:
        GitIgnoreSpec.from_lines([text])
    except ValueError:
        raise ValueError(f"{text!r} is not a .gitignore pattern") from None
    return text


Patterns = tuple[Annotated[str, AfterValidator(_pattern)], ...]


class Section(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
    )


class StatePolicy(Section):
    paths: tuple[Annotated[str, Field(min_length=1)], ...] = Field(
        (), description="The folders that hold the agent's state."
    )
    exclude: Patterns = Field(
        (), description=".gitignore patterns for caches: not stored, and left alone by a restore."
    )
    transient: Patterns = Field(
        DEFAULT_TRANSIENT,
        description=".gitignore patterns for PID files and locks: not stored, and removed by a restore.",
    )
    preserve: Patterns = Field(
        (), description=".gitignore patterns for rotating tokens and cursors: stored, and never rewound."
    )

    @model_validator(mode="after")
    def _patterns_can_match(self) -> Self:
        """A `preserve` that silently matched nothing would rewind the very token that it names."""
        prefixes = ["./", "../", "~/", *(f"/{path.strip('/')}/" for path in self.paths if path.startswith("/"))]
        for pattern in (*self.exclude, *self.transient, *self.preserve):
            if prefix := next(filter(pattern.removeprefix("!").startswith, prefixes), None):
                instead = pattern.replace(prefix, "/", 1)
                raise ValueError(
                    f"{pattern!r} would match nothing, as patterns begin at the state folder; write {instead!r}"
                )
        return self


class StorePolicy(Section):
    url: str | None = Field(
        None,
        min_length=1,
        description="s3://bucket/prefix or, outside a pod, a folder. By default the chart's, or in $XDG_STATE_HOME.",
    )
    secret_name: str | None = Field(
        None, description="A Secret in the pod's namespace that holds the AWS_* variables for this store."
    )
    assume_single_writer: bool = Field(
        False, description="Accept a store that ignores If-None-Match. Two pods with one name could then both commit."
    )


class KeepPolicy(Section):
    last: int = Field(
        360, ge=1, description="The newest checkpoints to keep. One from each of as many intervals is kept too."
    )
    hourly: int = Field(24, ge=0, description="The hours to keep one checkpoint from.")
    daily: int = Field(7, ge=0, description="The days to keep one checkpoint from.")
    failed: Duration = Field(
        7 * 86400, description="How long failed states are kept, and others that a restore replaced."
    )


class CheckpointPolicy(Section):
    interval: PositiveDuration = Field(
        10, description="The time between periodic checkpoints. Unchanged state makes none."
    )
    confirm_after: PositiveDuration = Field(
        30, description="How long the agent must go on working before a checkpoint is good, or a recovery is confirmed."
    )
    max_pause: Duration = Field(
        0.25,
        description="The longest that the agent is paused so that a checkpoint is one instant. With 0 it never is.",
    )
    max_defer: Duration = Field(60, description="The longest that the agent may put off a periodic checkpoint.")
    scratch_size: Size = Field(
        "1Gi",
        validate_default=True,
        description="The most local disk for files copied during a pause, or for the copy of a live database.",
    )
    cache_size: Size = Field(
        "128Mi",
        validate_default=True,
        description="The local disk for packs that were recently uploaded to S3, which a rollback then need not fetch.",
    )
    scrub_interval: Duration = Field(
        86400, description="The time in which every stored byte is read back and checked. With 0 none is."
    )
    keep: KeepPolicy = Field(KeepPolicy(), description="Which checkpoints retention keeps.")


class DetectPolicy(Section):
    startup_timeout: PositiveDuration = Field(
        300, description="How long an agent that sends heartbeats may take to send the first one after a start."
    )
    heartbeat_timeout: PositiveDuration | None = Field(
        None, description="The silence that counts as a hang. If unset, it is 30s from the agent's first heartbeat on."
    )


class Actions(Section):
    crash: Action = Field("resume", description="What to do after an exit code other than 0.")
    oom: Action = Field("resume", description="What to do after Kubernetes reports an out-of-memory kill.")
    hang: Action = Field("rollback", description="What to do when heartbeats stop.")


class RecoverPolicy(Section):
    mode: Literal["auto", "replace"] = Field(
        "auto", description="How an agent in a pod is recovered. Both values replace the pod."
    )
    actions: Actions = Field(
        Actions(), description="Per cause: resume (restart once, then roll back), rollback, hold or ignore."
    )
    attempts: int = Field(10, ge=1, le=1000, description="The tries in one incident before the agent is held.")
    delay: Duration = Field(1, description="The wait before the second try. The first is at once.")
    backoff: float = Field(2, ge=1, le=100, description="Each wait is this many times the one before.")
    max_delay: Duration = Field(60, description="The longest wait between tries.")
    max_loss: Duration = Field(4 * 3600, description="The most work that an automatic rollback may discard.")
    hold_retry: PositiveDuration = Field(300, description="The time between plain starts of a held agent.")

    @model_validator(mode="after")
    def _delays_agree(self) -> Self:
        if self.max_delay < self.delay:
            raise ValueError("maxDelay is shorter than delay; raise maxDelay or lower delay")
        return self


class Requirement(Section):
    key: str = Field(description="The label.")
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"] = Field(
        description="How the label is compared with the values."
    )
    values: tuple[str, ...] = Field((), description="The values for In and NotIn.")


class Selector(Section):
    match_labels: dict[str, str] = Field(default_factory=dict, description="Labels that a pod must have.")
    match_expressions: tuple[Requirement, ...] = Field((), description="Requirements that a pod's labels must meet.")


class Policy(Section):
    """The `spec` of a RollbackPolicy."""

    container: str | None = Field(
        None, description="The agent's container. The default is the one that mounts the state."
    )
    selector: Selector | None = Field(
        None,
        description="Pods that get this policy without its label, in a namespace labelled rollbackd.io/inject=enabled.",
    )
    state: StatePolicy = Field(StatePolicy(), description="What is checkpointed.")
    store: StorePolicy = Field(StorePolicy(), description="Where checkpoints go.")
    checkpoint: CheckpointPolicy = Field(CheckpointPolicy(), description="When checkpoints are taken and trusted.")
    detect: DetectPolicy = Field(DetectPolicy(), description="How a failure is noticed.")
    recover: RecoverPolicy = Field(RecoverPolicy(), description="What is done about a failure.")
