import random

import pytest


@pytest.fixture(autouse=True)
def seeded_draws(monkeypatch):
    monkeypatch.setattr("quorumsgd.ps.verify.audit.SECRET", random.Random(0))
