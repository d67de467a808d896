"""Version 2 migrates the database and fails, and version 1 refuses the migrated one."""

from tests.cluster.cluster import until
from tests.cluster.upgrading import assert_reverted, database, roll_out, versioned


def test_a_canary_goes_back_with_its_state_and_the_other_replica_is_never_touched(new_agent):
    agent = versioned(new_agent("canary"))
    agent.workload = {"replicas": 2, "updateStrategy": {"rollingUpdate": {"partition": 1}}}
    agent.apply()
    other, canary = agent.replica(0), agent.replica(1)
    untouched = other.ready_pod()
    canary.ready_pod()
    canary.good_checkpoint()
    turns = len(database(canary)[1])
    roll_out(agent, "crash")
    assert_reverted(canary, turns)
    other.assert_same_container(untouched)
    assert other.state()["recoveries"] == 0


def test_a_deployment_goes_back_after_its_init_container_has_migrated_again(new_agent):
    agent = versioned(new_agent("migrating", kind="Deployment"))
    migrate = agent.container | {"name": "migrate", "args": ["migrate"]}
    agent.spec["initContainers"] = [migrate]
    agent.start()
    agent.good_checkpoint()
    turns = len(database(agent)[1])
    roll_out(agent, "crash")
    assert_reverted(agent, turns)
    assert [event["reason"] for event in agent.events()].count("PodReplaced") == 1
    until("only version 1's pod is left", lambda: len(agent.pods()) == 1)
