"""`rollbackd demo`: a real agent under the real `rollbackd run` poisons itself, and is rolled back."""

from rollbackd.demo.narration import Narration
from rollbackd.demo.running import running_agent
from rollbackd.demo.story import tell


def run_demo() -> None:
    with running_agent() as agent:
        tell(agent, Narration())
