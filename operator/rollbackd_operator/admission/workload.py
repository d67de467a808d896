"""The workload that would replace a pod, and the name that it gives the agent."""

import re
from dataclasses import dataclass

from rollbackd.policy.names import check_name
from rollbackd_operator.admission.refusal import Refusal
from rollbackd_operator.injection import NAME_ANNOTATION, WorkloadKind
from rollbackd_operator.kube.client import Kube
from rollbackd_operator.kube.objects import REPLICA_SETS, WORKLOADS, Object, controller_of, dig

INDEX = "{index}"


@dataclass(frozen=True)
class Workload:
    kind: WorkloadKind
    namespace: str
    name: str
    replicas: int


async def find_workload(kube: Kube, namespace: str, pod: Object) -> Workload:
    owner, kind = controller_of(pod), "a bare pod"
    if owner and _kind(owner) == "ReplicaSet":
        replica_set = await kube.get(REPLICA_SETS, namespace, owner["name"])
        owner, kind = controller_of(replica_set or {}), "a pod of a bare ReplicaSet"
    if owner is None or _kind(owner) not in WORKLOADS:
        kind = f"a pod of {owner['kind']} {owner['name']} ({owner['apiVersion']})" if owner else kind
        raise Refusal(
            f"an agent is recovered by replacing its pod, which rollbackd cannot do for {kind}. "
            "Run the agent in a StatefulSet, or in a Deployment of one replica."
        )
    found = await kube.get(WORKLOADS[owner["kind"]], namespace, owner["name"])
    if found is None:
        raise Refusal(f"the pod's {owner['kind']} {owner['name']} does not exist. Create pods through their workload.")
    return Workload(owner["kind"], namespace, owner["name"], found["spec"]["replicas"])


def _kind(owner: Object) -> str | None:
    """Other projects have kinds of these names too, with other rules."""
    return owner["kind"] if owner["apiVersion"] == "apps/v1" else None


def agent_name(workload: Workload, pod: Object) -> str:
    chosen = dig(pod, "metadata", "annotations", NAME_ANNOTATION)
    default = f"{workload.namespace}/{workload.kind.lower()}/{workload.name}"
    if workload.kind == "Deployment":
        if workload.replicas > 1:
            raise Refusal(
                f"Deployment {workload.name} has {workload.replicas} replicas, which would share one history. "
                "Set replicas to 1, or use a StatefulSet."
            )
        return check_name(chosen or default)
    if chosen and INDEX not in chosen and workload.replicas > 1:
        raise Refusal(f"{NAME_ANNOTATION} gives all replicas one history. Put {INDEX} in it, as in {chosen}/{INDEX}.")
    return check_name((chosen or f"{default}/{INDEX}").replace(INDEX, str(ordinal(pod))))


def agent_state_name(workload: Workload, pod: Object) -> str:
    """The pod's name in a StatefulSet, and the Deployment's, unless that could be taken for such a pod's."""
    if workload.kind == "StatefulSet":
        return f"{workload.name}-{ordinal(pod)}"
    return f"{workload.name}.deployment" if re.search(r"-\d+(\.deployment)*$", workload.name) else workload.name


def ordinal(pod: Object) -> int:
    return int(pod["metadata"]["name"].rpartition("-")[2])
