"""What the webhook gives a sidecar, and what the operator tells it afterwards."""

from rollbackd.policy.model import Policy
from rollbackd.protocol.calls import Message
from rollbackd.protocol.status import Status

PORT = 9797
SYNC_WAIT = 10.0

CONFIG_VARIABLE = "ROLLBACKD_POD"
POD_UID_VARIABLE = "ROLLBACKD_POD_UID"
SOCKET_VARIABLE = "ROLLBACKD_SOCKET"
HEARTBEAT_VARIABLE = "ROLLBACKD_HEARTBEAT"

# An emptyDir that the agent's container mounts too, at the same path.
SHARED_FOLDER = "/var/run/rollbackd"
AGENT_SOCKET_NAME = "agent.sock"
HEARTBEAT_NAME = "heartbeat"

# An emptyDir on disk that only the sidecar mounts. Its preStop hook touches the draining file there.
PRIVATE_FOLDER = "/var/lib/rollbackd"
DRAINING_NAME = "draining"


class Mount(Message):
    """One of the agent container's mounts that holds a state folder, or lies inside one."""

    path: str
    """Where the agent sees it."""
    source: str | None
    """Where the sidecar sees the volume's root. None for what is not state, such as a ConfigMap."""
    sub_path: str = ""


class PodConfig(Message):
    """The JSON in `$ROLLBACKD_POD`."""

    name: str
    revision: str
    policy: Policy
    mounts: tuple[Mount, ...]
    public_key: str
    private_folder: str = PRIVATE_FOLDER
    shared_folder: str = SHARED_FOLDER
    host: str | None = None
    """The address to listen on. None means all of them."""
    port: int = PORT


class Exit(Message):
    container: str
    restart_count: int
    """Of the run that ended: 0 for the container's first."""
    code: int
    oom: bool = False
    time: float
    """When it ended, in seconds since the epoch."""


class Report(Message):
    """The pod as the API server shows it now."""

    running: bool = False
    """Whether the agent's container is running."""
    restart_count: int = 0
    exit: Exit | None = None
    """The latest exit of the agent's container or, before its first start, failure of an init container that
    mounts the state. The sidecar acts on each one once, however often it is reported."""
    terminating: bool = False


class SyncCall(Message):
    """POST /v1/sync. The answer waits until the status differs from `seen`, for `SYNC_WAIT` at most.

    The operator calls again at once: each report that says `running` is the sidecar's evidence of uptime.
    """

    report: Report
    seen: str | None = None


class SyncAnswer(Message):
    status: Status
    version: str
