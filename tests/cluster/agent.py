"""One agent on the cluster, with its policy and workload, as a user would see and handle it."""

import json
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from rollbackd_operator.kube.objects import AGENT_STATES, EVENTS, PODS, ROLLBACKS, dig, is_deleted, true_condition
from tests.cluster.cluster import AGENTS, OPERATOR, RELEASE, until

SCRIPT = Path(__file__).with_name("agent.sh").read_text().replace("$", "$$")


def uid(item):
    return item["metadata"]["uid"]


def status_of(pod, container):
    statuses = pod["status"].get("containerStatuses", []) + pod["status"].get("initContainerStatuses", [])
    return next((status for status in statuses if status["name"] == container), {})


class Agent:
    """Change `policy`, `spec`, `container` and `labels` as the scenario needs, then `apply` or `start`."""

    def __init__(self, cluster, name, kind="StatefulSet", namespace=AGENTS):
        self.cluster, self.name, self.kind, self.namespace = cluster, name, kind, namespace
        self.state_name = f"{name}-0" if kind == "StatefulSet" else name
        self.policy = {"state": {"paths": ["/data"]}, "checkpoint": {"interval": "2s", "confirmAfter": "3s"}}
        self.labels = {"app": name, "rollbackd.io/policy": name}
        self.container = {
            "name": "agent",
            "image": cluster.image,
            "command": ["sh", "-c", SCRIPT],
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        }
        self.spec = {"containers": [self.container], "volumes": [{"name": "data", "emptyDir": {}}]}

    def apply(self):
        metadata = {"namespace": self.namespace, "name": self.name}
        template = {"metadata": {"labels": self.labels}, "spec": self.spec}
        spec = {"replicas": 1, "selector": {"matchLabels": {"app": self.name}}, "template": template}
        if self.kind == "StatefulSet":
            spec["serviceName"] = self.name
        self.cluster.apply(
            {
                "apiVersion": "rollbackd.io/v1alpha1",
                "kind": "RollbackPolicy",
                "metadata": metadata,
                "spec": self.policy,
            },
            {"apiVersion": "apps/v1", "kind": self.kind, "metadata": metadata, "spec": spec},
        )

    def start(self):
        self.apply()
        return self.ready_pod()

    def remove(self):
        self.kubectl("delete", f"{self.kind},rollbackpolicy", self.name, "--ignore-not-found", "--wait=false")

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("--namespace", self.namespace, *arguments, **options)

    def pods(self):
        return self.cluster.list(PODS, self.namespace, labelSelector=f"app={self.name}")

    def pod(self):
        return until("the agent has a pod", lambda: [pod for pod in self.pods() if not is_deleted(pod)])[0]

    def ready_pod(self, after=None):
        def look():
            live = [pod for pod in self.pods() if not is_deleted(pod) and true_condition(pod, "Ready")]
            return [pod for pod in live if after is None or uid(pod) != uid(after)]

        return until("a new pod is ready" if after else "a pod is ready", look)[0]

    def replace_pod(self):
        old = self.pod()
        self.kubectl("delete", "pod", old["metadata"]["name"], "--wait=false")
        return self.ready_pod(after=old)

    def sh(self, script, container="agent"):
        name = self.pod()["metadata"]["name"]
        return self.kubectl("exec", name, "--container", container, "--", "sh", "-ec", script).stdout.strip()

    def ruin(self, file):
        """From the sidecar's container, since the agent's may end before the command does."""
        self.sh(f"touch /rollbackd/volumes/data/{file}", "rollbackd")

    def rollbackd(self, command):
        return json.loads(self.sh(f"rollbackd {command} --json", "rollbackd"))

    def checkpoint(self):
        return self.rollbackd("checkpoint")["number"]

    def good_checkpoint(self):
        """Waits until the state as it is now is in a good checkpoint."""
        number = self.checkpoint()
        until(f"checkpoint {number} is good", lambda: (dig(self.state(), "lastGood", "number") or 0) >= number)

    def request_rollback(self, name, checkpoint):
        """Creates a Rollback, and returns its status once it has finished."""
        metadata = {"namespace": self.namespace, "name": name}
        spec = {"agent": self.state_name, "checkpoint": checkpoint}
        self.cluster.apply(
            {"apiVersion": "rollbackd.io/v1alpha1", "kind": "Rollback", "metadata": metadata, "spec": spec}
        )

        def look():
            status = self.cluster.get(ROLLBACKS, self.namespace, name).get("status", {})
            return status if status.get("phase") in ("Succeeded", "Failed") else None

        return until(f"Rollback {name} has finished", look)

    def state(self):
        return dig(self.cluster.get(AGENT_STATES, self.namespace, self.state_name), "status") or {}

    def condition(self, kind):
        return next((each for each in self.state().get("conditions", ()) if each["type"] == kind), {})

    def events(self, name=None, kind="AgentState"):
        about = f"involvedObject.kind={kind},involvedObject.name={name or self.state_name}"
        return self.cluster.list(EVENTS, self.namespace, fieldSelector=about)

    def metric(self, name, **labels):
        """The sum of the matching samples, scraped from the pod. None if it does not answer."""
        text = self.cluster.read(PODS.path(self.namespace, self.pod()["metadata"]["name"]) + ":9797/proxy/metrics")
        if text is None:
            return None
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    def story(self):
        """What to read when a test has failed."""
        logs = [
            "logs",
            "--selector",
            f"app={self.name}",
            "--all-containers",
            "--ignore-errors",
            "--timestamps",
            "--tail=60",
        ]
        results = [
            self.kubectl("describe", "agentstate", self.state_name, check=False),
            self.kubectl("get", "pods", "--selector", f"app={self.name}", check=False),
            self.kubectl("events", "--for", f"pod/{self.state_name}", check=False),
            self.kubectl(*logs, check=False),
            self.cluster.kubectl("logs", "--namespace", RELEASE, f"deployment/{OPERATOR}", "--tail=30", check=False),
        ]
        return "\n".join(result.stdout + result.stderr for result in results)
