import os

import pytest

from tests.cluster.agent import Agent
from tests.cluster.cluster import Cluster


@pytest.fixture(scope="session")
def cluster():
    if "ROLLBACKD_TEST_KUBECONFIG" not in os.environ:
        pytest.exit("run these tests with tests/cluster/run, which makes a cluster for them", returncode=2)
    return Cluster()


@pytest.fixture
def new_agent(cluster, request):
    agents, failures = [], request.session.testsfailed

    def make(name, **options):
        agents.append(Agent(cluster, name, **options))
        return agents[-1]

    yield make
    for agent in agents:
        if request.session.testsfailed > failures:
            print(agent.story())
        agent.remove()
