"""An attack plug-in that fails must end the run, and nobody else may end one that way."""

import sys

import pytest

from quorumsgd import QuorumError, run
from tests.commands import events, summary
from tests.runs.jobs import ENDLESS, cluster, start_server, start_workers, undisturbed

JOB = {"workers": 3, "f": 1, "rule": "scaled_caf", "steps": 5}
FAILS_AT_3 = "def attack(gradient, step):\n    return -gradient * (1 / (step != 3))\n"


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        (lambda gradient: 1 / 0, "ZeroDivisionError"),
        (lambda honest: honest[99], "IndexError"),
        (lambda gradient: sys.exit("stop"), "SystemExit: stop"),
        (lambda gradient: None, "returned a NoneType"),
    ],
)
def test_each_way_of_failing_ends_the_run(tmp_path, attack, message):
    with pytest.raises(QuorumError, match=f"the attack of worker 0 failed at step 1 with .*{message}"):
        run(JOB | {"attack": attack, "transport": "inprocess"}, tmp_path)
    assert not (tmp_path / "summary.json").exists()


def test_over_rpc_the_step_before_is_saved_and_the_mended_attack_goes_on_from_it(commands, tmp_path):
    (tmp_path / "own.py").write_text(FAILS_AT_3)
    failed = commands.start("run", commands.config(**JOB, attack="own.py:attack"), "--out", "out")
    assert failed.wait() == 1 and "failed at step 3 with ZeroDivisionError" in failed.output
    assert "own.py, line 2" in failed.output
    (tmp_path / "own.py").write_text(FAILS_AT_3.replace("(step != 3)", "1"))
    assert "resuming after step 2." in commands.start("run", "--out", "out", "--resume").succeeds().output
    assert summary(tmp_path / "out")["model_sha256"] == undisturbed(JOB, attack="sign_flip")


def test_an_attack_that_fails_only_after_the_deadline_ends_the_run_too(commands, tmp_path):
    (tmp_path / "own.py").write_text("import time\ndef attack(gradient):\n    time.sleep(1.5)\n    return 1 / 0\n")
    config = commands.config(**JOB | {"steps": ENDLESS}, attack="own.py:attack", deadline=1)
    failed = commands.start("run", config, "--out", "out")
    assert failed.wait() == 1 and "the attack of worker 0 failed" in failed.output


def test_a_worker_that_the_server_did_not_make_an_attacker_is_only_rejected(commands, tmp_path):
    (tmp_path / "own.py").write_text(FAILS_AT_3)
    cluster(commands, **JOB, min_f=0)
    start_workers(commands, [0], "--set", "attack=own.py:attack"), start_workers(commands, [1, 2])
    start_server(commands).succeeds()
    assert [event["step"] for event in events(tmp_path / "out", "rejected", 0)] == [3]
