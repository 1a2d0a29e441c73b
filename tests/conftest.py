import os

import pytest
from hypothesis import settings

from quorumsgd.runtime.process import ENVIRONMENT
from tests.commands import Commands
from tests.hosts import network

os.environ.update(ENVIRONMENT)
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture
def commands(tmp_path):
    """Starts `quorumsgd` commands as real processes in the test's folder, and ends those that are left."""
    started = Commands(tmp_path)
    yield started
    started.close()


@pytest.fixture
def hosts():
    """The names of four network namespaces on one switch."""
    with network(4) as names:
        yield names
