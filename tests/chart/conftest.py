import shutil
import subprocess

import pytest


def program(name):
    if shutil.which(name) is None:
        pytest.skip(f"{name} IS NOT ON THE PATH, so this part of the chart is untested")
    return lambda *arguments: subprocess.run([name, *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture
def helm(monkeypatch):
    monkeypatch.setenv("KUBECONFIG", "/dev/null")
    return program("helm")


@pytest.fixture
def promtool():
    return program("promtool")
