"""How soon a failed agent is started again on an older state: in place, in a new pod, and by the kubelet alone.

    tests/cluster/run --benchmark [--runs N] [--trials N]

The agent has the session workload. The times come from the journal and the agent's log, both by the node's clock.
The first table times one restore. The second times a whole trial, with the default policy.
"""

import argparse
import statistics
import time
from datetime import datetime
from itertools import pairwise
from pathlib import Path

from rollbackd_operator.kube.objects import PODS, Object
from tests.cluster.agent import Agent, status_of
from tests.cluster.cluster import AGENTS, Cluster, until

# The shell is the agent's process, and says first when it began. $0 is workloads.py, which is not to run as a script.
SHELL = 'echo "started $(date +%s.%N)"; exec python -u -c "__name__ = None; $0$1"'
TURNS = """
import itertools, os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
state = Path("/data/session")
if not state.exists():
    make("session", state)
for turn in itertools.count(time.time_ns()):
    if os.path.exists("/data/poison"):
        sys.exit(1)
    if os.path.exists("/data/deadlock"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.pause()
    step("session", state, turn)
    Path(os.environ["ROLLBACKD_HEARTBEAT"]).touch()
    print("turn")
    time.sleep(0.5)
"""
# More than five times confirmAfter, or a failure would be taken for a relapse after the last rollback.
TURNS_IN_A_RUN = 11
KUBELET_RESTARTS = 4

SCENARIOS = {
    "In place, crash": ("inPlace", "poison"),
    "In place, deadlock": ("inPlace", "deadlock"),
    "Replace, crash": ("replace", "poison"),
}
SPANS = [
    ("The failed state is saved, and the rollback decided", "Failed", "RollingBack"),
    ("From there to the state restored", "RollingBack", "Restored"),
    ("From there to the agent's process", "Restored", "started"),
    ("**Detection, to the agent's process**", "Failed", "started"),
]

Times = dict[str, float]


def session_agent(cluster: Cluster, name: str, policy: Object) -> Agent:
    agent = Agent(cluster, name)
    agent.policy |= policy
    workloads = Path(__file__).with_name("workloads.py").read_text()
    agent.container["command"] = [word.replace("$", "$$") for word in ("sh", "-c", SHELL, workloads, TURNS)]
    agent.start()
    return agent


def starts(log: str) -> list[float]:
    return [float(line.split()[1]) for line in log.splitlines() if line.startswith("started ")]


def work_and_checkpoint(agent: Agent) -> None:
    until("it has worked", lambda: agent.log().rpartition("started")[2].count("turn") >= TURNS_IN_A_RUN)
    agent.checkpoint()


def latest_times(agent: Agent) -> Times:
    events = agent.rollbackd("status")["events"]
    times = {event["reason"]: datetime.fromisoformat(event["time"]).timestamp() for event in events}
    return times | {"started": starts(agent.log())[-1]}


def recover(agent: Agent, file: str) -> Times:
    work_and_checkpoint(agent)
    before = agent.state()["recoveries"]
    agent.ruin(file)
    agent.recovered(before + 1)
    return latest_times(agent)


def remove(agent: Agent) -> None:
    agent.remove()
    until("its pod has gone", lambda: not agent.pods())


def measure(cluster: Cluster, mode: str, count: int) -> dict[str, list[Times]]:
    policy = {
        "checkpoint": {"interval": "1h", "confirmAfter": "1s"},
        "detect": {"heartbeatTimeout": "3s"},
        "recover": {"mode": mode, "actions": {"crash": "rollback", "hang": "rollback"}},
    }
    agent = session_agent(cluster, mode.lower(), policy)
    files = {name: file for name, (its_mode, file) in SCENARIOS.items() if its_mode == mode}
    results = {name: [recover(agent, file) for _ in range(count)] for name, file in files.items()}
    remove(agent)
    return results


def whole_trial(cluster: Cluster, mode: str, number: int) -> Times:
    """From the poison to the agent's process after the rollback."""
    agent = session_agent(cluster, f"trial{number}-{mode.lower()}", {"checkpoint": {}, "recover": {"mode": mode}})
    work_and_checkpoint(agent)
    agent.ruin("poison")
    poisoned = time.time()
    until("it is rolled back", lambda: agent.state().get("lastRollback"))
    agent.ready_pod()
    until("it works again", lambda: "turn" in agent.log().rpartition("started")[2])
    times = latest_times(agent) | {"poisoned": poisoned}
    remove(agent)
    return times


def start_crashing(cluster: Cluster) -> None:
    """A container with no sidecar that exits as it starts. After its first restart it mostly waits, beside the rest."""
    command = ["sh", "-c", 'echo "started $$(date +%s.%N)" >>/data/starts; cat /data/starts; exit 1']
    mounts = {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}
    cluster.apply(cluster.pod("crashing", command, mounts, volumes=[{"name": "data", "emptyDir": {}}]))
    until("it has been restarted", lambda: status_of(cluster.get(PODS, AGENTS, "crashing"), "main").get("restartCount"))


def kubelet_restarts(cluster: Cluster) -> list[float]:
    def look() -> list[float]:
        times = starts(cluster.read(PODS.path(AGENTS, "crashing") + "/log") or "")
        return times[: KUBELET_RESTARTS + 1] if len(times) > KUBELET_RESTARTS else []

    return [later - earlier for earlier, later in pairwise(until("the kubelet has restarted it enough", look))]


def cell(runs: list[Times], start: str, end: str) -> str:
    spans = [times[end] - times[start] for times in runs]
    return f"{statistics.median(spans):.2f} ({min(spans):.2f} to {max(spans):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--trials", type=int, default=3, help="how many whole trials to time in each mode")
    arguments, cluster = parser.parse_args(), Cluster()
    count = arguments.runs
    start_crashing(cluster)
    results = measure(cluster, "replace", count) | measure(cluster, "inPlace", count)
    print(f"| Seconds: median (range) of {count} | {' | '.join(SCENARIOS)} |\n|---|{'---|' * len(SCENARIOS)}")
    for name, start, end in SPANS:
        print(f"| {name} | {' | '.join(cell(results[scenario], start, end) for scenario in SCENARIOS)} |")
    gaps = ", ".join(f"{seconds:.1f}" for seconds in kubelet_restarts(cluster))
    print(f"\nThe kubelet's own first {KUBELET_RESTARTS} restarts of a crashing container, with no restore: {gaps} s.")
    print(f"\n| A whole trial | Seconds from the poison to the last start: median (range) of {arguments.trials} |")
    print("|---|---|")
    for mode in ("inPlace", "replace"):
        runs = [whole_trial(cluster, mode, number) for number in range(arguments.trials)]
        print(f"| {mode} | {cell(runs, 'poisoned', 'started')} |")


if __name__ == "__main__":
    main()
