"""The test node enforces no NetworkPolicy, so a rule in its firewall drops the packets that one would."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from rollbackd.protocol.pod import PORT
from rollbackd_operator.kube.objects import PODS, Resource
from tests.cluster.cluster import RELEASE, STORE, until


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def is_on_test_node(cluster):
    """Whether this process has the private network that ./testcluster made, and the cluster's only node is in it."""
    first = Path("/proc/1")
    if not first.exists() or not (first / "cmdline").read_bytes().endswith(b"/testcluster\0_node\0"):
        return False
    [node] = cluster.list(Resource("v1", "nodes"), "")
    [address] = [each["address"] for each in node["status"]["addresses"] if each["type"] == "InternalIP"]
    same_network = os.path.samefile(first / "ns/net", "/proc/self/ns/net")
    return same_network and f" {address}/" in run("ip", "-oneline", "address", "show", "node0")


@pytest.fixture
def blocked(cluster):
    if not is_on_test_node(cluster):
        pytest.skip("it adds a firewall rule, and does so only on the node of tests/cluster/testcluster")

    @contextmanager
    def block(callers, called, port):
        sources = ",".join(pod["status"]["podIP"] for pod in callers)
        rule = [
            "FORWARD",
            "-s",
            sources,
            "-d",
            called["status"]["podIP"],
            "-p",
            "tcp",
            "--dport",
            str(port),
            "-j",
            "DROP",
        ]
        run("iptables", "--wait", "--insert", *rule)
        try:
            yield
        finally:
            run("iptables", "--wait", "--delete", *rule)

    return block


def false_paths(agent):
    paths = [each for each in agent.state().get("conditions", ()) if each["type"] in ("Checkpointing", "Connected")]
    return {each["type"]: each["reason"] for each in paths if each["status"] == "False"}


def wait_until_both_are_open(agent):
    until(
        "both paths are open",
        lambda: all(agent.condition(each).get("status") == "True" for each in ("Checkpointing", "Connected")),
    )


def assert_undisturbed(agent, pod):
    agent.assert_same_container(pod)
    assert (agent.log().split(), agent.state()["recoveries"]) == (["working"], 0)


def test_a_blocked_store_is_named_until_the_path_opens(cluster, blocked, new_agent):
    agent = new_agent("blocked-store")
    pod = agent.start()
    wait_until_both_are_open(agent)

    with blocked([pod], cluster.get(PODS, RELEASE, f"{STORE}-0"), 8333):
        assert until("a condition tells", lambda: false_paths(agent)) == {"Checkpointing": "StoreUnreachable"}
        head = agent.state().get("head")

    wait_until_both_are_open(agent)
    until("checkpoints go on", lambda: agent.state().get("head") != head)
    assert_undisturbed(agent, pod)


def test_a_blocked_sidecar_is_named_until_the_path_opens(cluster, blocked, new_agent):
    agent = new_agent("blocked-sidecar")
    pod = agent.start()
    wait_until_both_are_open(agent)

    with blocked(cluster.list(PODS, RELEASE, labelSelector="rollbackd.io/component=operator"), pod, PORT):
        assert until("a condition tells", lambda: false_paths(agent)) == {"Connected": "SidecarUnreachable"}
        assert str(PORT) in agent.condition("Connected")["message"]

    wait_until_both_are_open(agent)
    assert_undisturbed(agent, pod)
