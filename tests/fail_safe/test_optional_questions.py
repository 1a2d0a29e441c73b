"""`dp_fedavg` draws each worker on its own, so a round may have nobody to ask."""

import pytest

from quorumsgd import run
from quorumsgd.errors import RunError
from tests.commands import metrics

pytest.importorskip("prv_accountant", reason="install the privacy extra")

METHOD = {"name": "dp_fedavg", "fraction": 0.25, "local_steps": 1, "secret": False}
JOB = {"workers": 3, "f": 0, "method": METHOD, "steps": 2, "transport": "inprocess"}


def test_after_an_eviction_rounds_that_draw_nobody_or_only_the_evicted_worker_go_on(commands, tmp_path):
    run(JOB | {"steps": 40}, tmp_path / "whole")
    run(JOB, tmp_path / "out")
    commands.start("evict", "out", 1).succeeds()
    result = run(JOB | {"steps": 40}, tmp_path / "out", resume=True)
    pairs = [
        (a["replies"], b["replies"]) for a, b in zip(*map(metrics, [tmp_path / "whole", tmp_path / "out"]), strict=True)
    ]
    assert result["status"] == "finished" and {(0, 0), (1, 0), (1, 1)} <= set(pairs[2:])


def test_it_waits_for_a_draw_of_dead_workers_once_more_than_f_are_dead():
    with pytest.raises(RunError, match=r"0 of [12] workers gave a valid reply"):
        run(JOB | {"steps": 40, "attack": "crash", "attackers": 2})
