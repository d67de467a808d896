"""How long a ruined agent takes to work again, beside the replacement of a pod with no sidecar.

    tests/cluster/run --benchmark [--runs N]

The times come from the journal, the containers' logs and a watch on the pods, so the node must share our clock.
"""

import argparse
import json
import os
import statistics
import subprocess
import threading
import time
from datetime import datetime

from rollbackd_operator.kube.objects import PODS, is_deleted
from tests.cluster.agent import Agent, uid
from tests.cluster.cluster import AGENTS, Cluster, until

# Runs in the new sidecar: when its process began, and when the latest record of each type was written.
SIDECAR_TIMES = """
import boto3, json, os, sys, time
ticks = int(open("/proc/1/stat").read().rpartition(")")[2].split()[19])
times = {"sidecar": time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")}
s3 = boto3.client("s3")
for slot in s3.list_objects_v2(Bucket="rollbackd", Prefix=sys.argv[1])["Contents"]:
    record = json.loads(s3.get_object(Bucket="rollbackd", Key=slot["Key"])["Body"].read().splitlines()[1])["record"]
    times[record["type"]] = record["time"]
print(json.dumps(times))
"""

SPANS = [
    ("State ruined, to the decision", "ruined", "decision"),
    ("Decision, to the pod's deletion", "decision", "deleted"),
    ("The old pod stops and is removed", "deleted", "gone"),
    ("A new pod, to the sidecar's process", "gone", "sidecar"),
    ("The sidecar starts and claims", "sidecar", "claim"),
    ("The restore", "claim", "restore"),
    ("The kubelet probes and starts the agent", "restore", "working"),
    ("Pod's deletion, to working", "deleted", "working"),
    ("**Decision, to working**", "decision", "working"),
    ("**State ruined, to working**", "ruined", "working"),
]


class PodWatch:
    """Notes when each pod is first seen deleted, and gone."""

    def __init__(self, cluster: Cluster) -> None:
        self.times: dict[str, dict[str, float]] = {}
        command = ["kubectl", "--kubeconfig", cluster.kubeconfig, "get", "--raw", PODS.path(AGENTS) + "?watch=true"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE)
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        for event in map(json.loads, self.process.stdout or ()):
            if is_deleted(event["object"]):
                moment = "gone" if event["type"] == "DELETED" else "deleted"
                self.times.setdefault(uid(event["object"]), {}).setdefault(moment, time.time())


def first_turn(agent: Agent) -> float:
    path = PODS.path(AGENTS, agent.state_name) + "/log"
    line = until("the agent works", lambda: agent.cluster.read(path, container="agent", timestamps="true"))
    return datetime.fromisoformat(line.split()[0]).timestamp()


def recover(agent: Agent, watch: PodWatch, file: str) -> dict[str, float]:
    if file == "deadlock":
        agent.policy["detect"] = {"heartbeatTimeout": "3s"}
    old = agent.start()
    agent.sh("head -c 10000000 /dev/urandom >/data/memory")
    agent.good_checkpoint()
    ruined = float(agent.sh(f"date +%s.%N; touch /rollbackd/volumes/data/{file}", "rollbackd"))
    agent.ready_pod(after=old)
    journal = f"agents/{agent.state()['agent'].replace('/', '__')}/journal/"
    command = ["exec", agent.state_name, "--container", "rollbackd", "--", "python", "-c", SIDECAR_TIMES, journal]
    times = json.loads(agent.kubectl(*command).stdout)
    return times | watch.times[uid(old)] | {"ruined": ruined, "working": first_turn(agent)}


def replace_bare(agent: Agent, watch: PodWatch) -> dict[str, float]:
    del agent.labels["rollbackd.io/policy"]
    agent.container["image"] = os.environ.get("ROLLBACKD_TEST_BUSYBOX_IMAGE", "busybox:1.37")
    agent.container["env"] = [{"name": "ROLLBACKD_HEARTBEAT", "value": "/data/heartbeat"}]
    old = agent.start()
    agent.replace_pod()
    return watch.times[uid(old)] | {"working": first_turn(agent)}


def measure(cluster: Cluster, watch: PodWatch, scenario: str, run: int) -> dict[str, float]:
    agent = Agent(cluster, f"{scenario}-{run}")
    times = replace_bare(agent, watch) if scenario == "busybox" else recover(agent, watch, scenario)
    agent.remove()
    until("its pod has gone", lambda: not agent.pods())
    return times


def cell(runs: list[dict[str, float]], start: str, end: str) -> str:
    spans = [times[end] - times[start] for times in runs if start in times and end in times]
    return f"{statistics.median(spans):.1f} ({min(spans):.1f} to {max(spans):.1f})" if spans else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    count, cluster = parser.parse_args().runs, Cluster()
    watch = PodWatch(cluster)
    results: dict[str, list[dict[str, float]]] = {"poison": [], "deadlock": [], "busybox": []}
    try:
        for run in range(count):
            for scenario, runs in results.items():
                runs.append(measure(cluster, watch, scenario, run))
    finally:
        watch.process.terminate()
    print(f"| Seconds: median (range) of {count} | Crash on poison | Deadlock | Bare busybox |\n|---|---|---|---|")
    for name, start, end in SPANS:
        print(f"| {name} | " + " | ".join(cell(runs, start, end) for runs in results.values()) + " |")


if __name__ == "__main__":
    main()
