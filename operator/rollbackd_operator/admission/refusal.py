"""Pods that rollbackd cannot protect, whatever their policy says."""

from rollbackd.errors import UsageError
from rollbackd.protocol.pod import PORT, SHARED_FOLDER
from rollbackd_operator.injection import SIDECAR
from rollbackd_operator.kube.objects import Object

SHARED_VOLUME = "rollbackd-shared"
PRIVATE_VOLUME = "rollbackd-private"


class Refusal(UsageError):
    """The pod is not admitted. The message says what to change."""


def check_pod(spec: Object) -> None:
    for field in ("shareProcessNamespace", "hostPID"):
        if spec.get(field):
            raise Refusal(f"{field} would let the agent read the store's credentials. Remove it from the pod.")
    for volume in spec.get("volumes", ()):
        _check_volume_name(volume["name"])
    for container in (*spec.get("initContainers", ()), *spec["containers"]):
        _check_container(container)


def _check_container(container: Object) -> None:
    name = container["name"]
    if name == SIDECAR:
        raise Refusal(f"the container name {SIDECAR} is the sidecar's. Rename that container.")
    for port in container.get("ports", ()):
        if port.get("containerPort") == PORT and port.get("protocol", "TCP") == "TCP":
            raise Refusal(f"container {name} uses port {PORT}, which is the sidecar's. Move it to another port.")
    for mount in container.get("volumeMounts", ()):
        _check_volume_name(mount["name"])
        if mount["mountPath"].rstrip("/") == SHARED_FOLDER:
            raise Refusal(f"container {name} has a mount at {SHARED_FOLDER}, which is the sidecar's. Move that mount.")


def _check_volume_name(name: str) -> None:
    if name in (SHARED_VOLUME, PRIVATE_VOLUME):
        raise Refusal(f"the volume name {name} is the sidecar's. Rename that volume.")
