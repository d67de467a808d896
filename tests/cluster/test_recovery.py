"""An agent that fails comes back on its last good state."""

from rollbackd_operator.kube.objects import PODS
from tests.cluster.agent import status_of, uid
from tests.cluster.cluster import RELEASE, STORE, until


def assert_works(agent):
    turns = int(agent.sh("wc -l </data/turns"))
    until("the agent takes another turn", lambda: int(agent.sh("wc -l </data/turns")) > turns)


def test_a_crash_on_poisoned_state_is_rolled_back_and_the_failed_state_kept(new_agent):
    agent = new_agent("poisoned")
    first = agent.start()
    agent.sh("echo remembered >/data/memory")
    agent.good_checkpoint()

    agent.ruin("poison")
    agent.ready_pod(after=first)

    assert agent.sh("cat /data/memory; test ! -e /data/poison") == "remembered"
    assert_works(agent)
    assert agent.metric("rollbackd_recoveries_total", cause="crash", action="resume") == 1
    assert agent.metric("rollbackd_recoveries_total", cause="crash", action="rollback") == 1
    failed = [each["number"] for each in agent.rollbackd("history") if each["kind"] == "failed"]
    agent.sh(f"rollbackd restore {failed[-1]} --to /var/lib/rollbackd/copy", "rollbackd")
    assert agent.sh("find /var/lib/rollbackd/copy -name poison", "rollbackd")

    until("the recovery is confirmed", lambda: agent.state().get("lastRollback") and agent.state()["tries"] == 0)
    events = [(event["reason"], event["message"], event["firstTimestamp"]) for event in agent.events()]
    assert len(events) == len(set(events))
    reasons = [reason for reason, _, _ in events]
    assert [reasons.count(each) for each in ("Failed", "RollingBack", "PodReplaced", "Restored")] == [2, 1, 1, 1]


def test_a_deadlock_is_rolled_back(new_agent):
    agent = new_agent("deadlocked", kind="Deployment")
    agent.policy["detect"] = {"heartbeatTimeout": "6s"}
    first = agent.start()
    agent.sh("echo remembered >/data/memory")
    agent.good_checkpoint()

    agent.ruin("deadlock")
    agent.ready_pod(after=first)

    assert agent.sh("cat /data/memory; test ! -e /data/deadlock") == "remembered"
    assert_works(agent)
    assert agent.metric("rollbackd_recoveries_total", cause="hang", action="rollback") == 1


def test_p8_the_time_of_a_rollback_outlives_its_pod(new_agent):
    agent = new_agent("p8")
    agent.policy["recover"] = {"actions": {"crash": "rollback"}}
    first = agent.start()
    agent.good_checkpoint()
    assert agent.metric("rollbackd_last_rollback_timestamp_seconds") == 0
    agent.ruin("poison")
    agent.ready_pod(after=first)
    rolled_back = agent.metric("rollbackd_last_rollback_timestamp_seconds", agent=agent.state()["agent"])
    assert rolled_back > 0

    agent.replace_pod()

    assert agent.metric("rollbackd_last_rollback_timestamp_seconds") == rolled_back
    assert agent.metric("rollbackd_recoveries_total", action="rollback") == 1


def test_s13_preserved_files_stay_new_when_the_pod_and_its_volume_are_replaced(new_agent):
    agent = new_agent("s13")
    agent.policy["state"]["preserve"] = ["token", "cursor"]
    agent.policy["checkpoint"]["interval"] = "1h"
    first = agent.start()
    agent.sh("cd /data; echo spent >token; echo 10 >cursor; echo old >memory")
    agent.good_checkpoint()

    agent.sh("cd /data; echo rotated >token; echo 15 >cursor; echo new >memory")
    agent.ruin("poison")
    agent.ready_pod(after=first)

    assert agent.sh("cd /data; cat token cursor memory").split() == ["rotated", "15", "old"]


def test_p11_a_fixed_image_rolls_out_past_a_held_pod(cluster, new_agent):
    agent = new_agent("p11")
    agent.policy["recover"] = {"attempts": 1, "holdRetry": "1h", "actions": {"crash": "rollback"}}
    agent.container["env"] = [{"name": "NEEDS", "value": "python"}]
    first = agent.start()
    agent.sh("echo remembered >/data/memory")
    agent.good_checkpoint()

    agent.container["image"] = cluster.get(PODS, RELEASE, f"{STORE}-0")["spec"]["containers"][0]["image"]  # no Python
    agent.apply()

    def held_back():
        pod = agent.pod()
        waiting = pod["status"]["phase"] == "Pending" and status_of(pod, "rollbackd").get("state", {}).get("running")
        return waiting and agent.state()["phase"] == "Held" and agent.metric("rollbackd_held") == 1 and pod

    held = until("a pod is held", held_back)
    assert uid(held) != uid(first)
    assert agent.condition("Held")["status"] == "True"

    agent.container["image"] = cluster.image
    agent.apply()

    assert agent.ready_pod(after=held)["spec"]["containers"][0]["image"] == cluster.image
    assert agent.sh("cat /data/memory") == "remembered"
    assert "PodOutdated" in [event["reason"] for event in agent.events()]
    until("the hold has ended", lambda: agent.condition("Held")["status"] == "False")


def test_a_rollback_object_restores_a_checkpoint_and_can_be_undone(new_agent):
    agent = new_agent("manual")
    agent.start()
    agent.sh("echo old >/data/memory")
    number = agent.checkpoint()
    agent.sh("echo new >/data/memory")

    missing = agent.request_rollback("manual-missing", 99999)
    assert missing["phase"] == "Failed"
    assert "99999" in missing["message"]

    done = agent.request_rollback("manual-back", number)
    assert (done["phase"], done["checkpoint"]) == ("Succeeded", number)
    agent.ready_pod()
    assert agent.sh("cat /data/memory") == "old"

    assert agent.request_rollback("manual-undo", done["undo"])["phase"] == "Succeeded"
    agent.ready_pod()
    assert agent.sh("cat /data/memory") == "new"
