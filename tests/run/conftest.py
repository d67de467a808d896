import pytest

from tests.run.chat import Chat


@pytest.fixture
def chat(benches):
    return benches(kind=Chat)
