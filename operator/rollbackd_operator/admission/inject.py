"""A pod as it is with its sidecar. No I/O."""

import copy

from rollbackd.policy.model import Policy
from rollbackd.protocol.pod import (
    AGENT_SOCKET_NAME,
    CONFIG_VARIABLE,
    HEARTBEAT_NAME,
    HEARTBEAT_VARIABLE,
    SHARED_FOLDER,
    SOCKET_VARIABLE,
    Mount,
    PodConfig,
)
from rollbackd_operator.admission.mounts import agent_container, state_mounts, volume_names
from rollbackd_operator.admission.policies import resolve_policy
from rollbackd_operator.admission.refusal import PRIVATE_VOLUME, SHARED_VOLUME, check_pod
from rollbackd_operator.admission.sidecar import sidecar_container
from rollbackd_operator.admission.workload import Workload, agent_name, agent_state_name
from rollbackd_operator.injection import (
    INJECTED_LABEL,
    INJECTION_ANNOTATION,
    SIDECAR,
    Injection,
    policy_hash,
    short_hash,
)
from rollbackd_operator.kube.objects import Object
from rollbackd_operator.settings import Settings

_AGENT_VARIABLES = {
    SOCKET_VARIABLE: f"{SHARED_FOLDER}/{AGENT_SOCKET_NAME}",
    HEARTBEAT_VARIABLE: f"{SHARED_FOLDER}/{HEARTBEAT_NAME}",
}


def inject(pod: Object, resource: Object, workload: Workload, settings: Settings, public_key: str) -> Object:
    """`resource` is the pod's RollbackPolicy. Raises a `UsageError` for a pod that has to be refused."""
    pod = _without_sidecar(pod)
    spec, policy = pod["spec"], resolve_policy(resource, settings)
    check_pod(spec)
    agent = agent_container(spec, policy)
    _connect(agent)
    config = _config(pod, agent, policy, workload, public_key)
    injection = Injection(
        agent=config.name,
        agent_state=agent_state_name(workload, pod),
        workload_kind=workload.kind,
        workload=workload.name,
        container=agent["name"],
        init_containers=_init_containers_on(config.mounts, spec),
        policy=resource["metadata"]["name"],
        policy_hash=policy_hash(policy),
    )
    _add_sidecar(spec, sidecar_container(config, spec, agent, settings), settings.image_pull_secrets)
    pod["metadata"].setdefault("labels", {})[INJECTED_LABEL] = "true"
    pod["metadata"].setdefault("annotations", {})[INJECTION_ANNOTATION] = injection.model_dump_json()
    return pod


def _config(pod: Object, agent: Object, policy: Policy, workload: Workload, public_key: str) -> PodConfig:
    environment = [variable for variable in agent["env"] if variable["name"] not in _AGENT_VARIABLES]
    revision = [agent.get("image"), agent.get("command"), agent.get("args"), environment, agent.get("envFrom")]
    return PodConfig(
        name=agent_name(workload, pod),
        revision=short_hash(revision),
        policy=policy,
        mounts=state_mounts(pod["spec"], agent, policy.state.paths),
        public_key=public_key,
    )


def _connect(agent: Object) -> None:
    """Our variables go first, so that the user's own can refer to them."""
    ours = [{"name": name, "value": value} for name, value in _AGENT_VARIABLES.items()]
    agent["env"] = ours + _except(agent.get("env", []), *_AGENT_VARIABLES)
    agent.setdefault("volumeMounts", []).append({"name": SHARED_VOLUME, "mountPath": SHARED_FOLDER})


def _init_containers_on(mounts: tuple[Mount, ...], spec: Object) -> tuple[str, ...]:
    return tuple(
        container["name"]
        for container in spec.get("initContainers", ())
        if any(mount["name"] in volume_names(mounts) for mount in container.get("volumeMounts", ()))
    )


def _add_sidecar(spec: Object, sidecar: Object, pull_secrets: tuple[str, ...]) -> None:
    spec.setdefault("initContainers", []).insert(0, sidecar)
    spec.setdefault("volumes", []).extend({"name": name, "emptyDir": {}} for name in (SHARED_VOLUME, PRIVATE_VOLUME))
    for name in pull_secrets:
        if {"name": name} not in spec.setdefault("imagePullSecrets", []):
            spec["imagePullSecrets"].append({"name": name})


def _without_sidecar(pod: Object) -> Object:
    """A copy of the pod with an earlier injection undone: it may carry another agent's name, or an old policy."""
    pod = copy.deepcopy(pod)
    spec = pod["spec"]
    if any(_is_sidecar(container) for container in spec.get("initContainers", ())):
        spec["initContainers"] = _except(spec["initContainers"], SIDECAR)
        spec["volumes"] = _except(spec.get("volumes", []), SHARED_VOLUME, PRIVATE_VOLUME)
        for container in spec["containers"]:
            if "volumeMounts" in container:
                container["volumeMounts"] = _except(container["volumeMounts"], SHARED_VOLUME)
    return pod


def _is_sidecar(container: Object) -> bool:
    return container["name"] == SIDECAR and any(each["name"] == CONFIG_VARIABLE for each in container.get("env", ()))


def _except(items: list[Object], *names: str) -> list[Object]:
    return [item for item in items if item["name"] not in names]
