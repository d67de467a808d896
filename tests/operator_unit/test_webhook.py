import base64
import json

import pytest
from aiohttp.test_utils import TestClient, TestServer

from rollbackd_operator.admission.webhook import Webhook
from rollbackd_operator.kube.objects import POLICIES, REPLICA_SETS, WORKLOADS
from tests.operator_unit.world import SETTINGS, ApiServer, injected, metadata, owned_by, pod, policy, stateful_set


def server_with(*policies):
    server = ApiServer()
    server.put(WORKLOADS["StatefulSet"], stateful_set())
    for each in policies:
        server.put(POLICIES, each)
    return server


async def review(server, item):
    async with server.kube() as kube, TestClient(TestServer(Webhook(kube, SETTINGS, "public").application())) as client:
        answer = await client.post("/pods", json={"request": {"uid": "1", "namespace": "team", "object": item}})
        return (await answer.json())["response"]


def labelled(**labels):
    plain = pod()
    plain["metadata"]["labels"] = labels
    return plain


async def test_the_patch_gives_the_injected_pod_and_is_empty_the_second_time():
    server, patched = server_with(policy()), pod()
    for step in json.loads(base64.b64decode((await review(server, patched))["patch"])):
        _, part, field = step["path"].split("/")
        patched[part][field] = step["value"]

    assert patched == injected()
    assert await review(server, patched) == {"uid": "1", "allowed": True}


@pytest.mark.parametrize(
    ("selector", "selected"),
    [
        (None, False),
        ({}, True),
        ({"matchLabels": {"app": "a"}}, True),
        ({"matchLabels": {"app": "a", "tier": "b"}}, False),
        ({"matchExpressions": [{"key": "app", "operator": "In", "values": ["a", "b"]}]}, True),
        ({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["a"]}]}, False),
        ({"matchExpressions": [{"key": "tier", "operator": "NotIn", "values": ["a"]}]}, True),
        ({"matchExpressions": [{"key": "tier", "operator": "Exists"}]}, False),
        ({"matchExpressions": [{"key": "tier", "operator": "DoesNotExist"}]}, True),
    ],
)
async def test_selectors(selector, selected):
    response = await review(server_with(policy(selector=selector)), labelled(app="a"))
    assert (response["allowed"], "patch" in response) == (True, selected)


async def test_a_wrong_policy_stops_only_its_own_pods():
    wrong = policy("wrong", selector={"matchLabels": {"app": "b"}}, checkpoint={"interval": "often"})
    server = server_with(wrong, policy("garbled", selector=7), policy(selector={"matchLabels": {"app": "a"}}))

    assert "patch" in await review(server, labelled(app="a"))
    assert "RollbackPolicy wrong" in (await review(server, labelled(app="b")))["status"]["message"]


async def test_two_policies_for_one_pod_are_refused():
    response = await review(server_with(policy("a", selector={}), policy("b", selector={})), labelled())
    assert "the policies a and b" in response["status"]["message"]


@pytest.mark.parametrize(
    ("owners", "words"),
    [
        ([], "a bare pod"),
        (owned_by("Job", "nightly", "batch/v1"), "Job nightly"),
        (owned_by("StatefulSet", "support", "apps.example.com/v1"), "apps.example.com"),
        (owned_by("ReplicaSet", "alone"), "a bare ReplicaSet"),
    ],
)
async def test_a_pod_that_nothing_would_replace_is_refused(owners, words):
    server, plain = server_with(policy()), pod()
    server.put(REPLICA_SETS, {"metadata": metadata("alone")})
    plain["metadata"]["ownerReferences"] = owners

    response = await review(server, plain)
    assert not response["allowed"]
    assert words in response["status"]["message"]


async def test_it_fails_closed():
    server = server_with(policy())
    assert not (await review(server, pod(containers=7)))["allowed"]
    server.failing.add(POLICIES.path("team", "support"))
    assert not (await review(server, pod()))["allowed"]
