"""The launcher of a local run restarts a worker that dies. Unless shards are pooled, the round waits for it."""

import os
import signal

import pytest

from tests.commands import events, metrics, summary
from tests.fail_safe.faults import die, in_workers
from tests.runs.jobs import undisturbed

POOLED = {"workers": 4, "f": 1, "steps": 6}
JOB = POOLED | {"audit": False}


def die_once(mark, victim, rank, server, request, answer):
    if (rank, request.op, request.step) == (victim, "grad", 3) and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return answer()


def per_worker(out, field):
    return [worker[field] for worker in summary(out)["workers"]]


@pytest.mark.parametrize(
    "keys",
    [{}, {"f": 0, "isolate": True}, {"transport": "grpc"}, {"servers": 3}],
    ids=["rpc", "gateways without f", "grpc", "servers"],
)
def test_a_killed_worker_without_a_state_leaves_the_model_as_it_would_have_been(commands, tmp_path, keys):
    out, job = tmp_path / "out", JOB | {"worker_momentum": 0} | keys
    prelude = in_workers(die_once, tmp_path / "died", 2)
    command = commands.start("run", commands.config(**job), "--out", "out", prelude=prelude).succeeds()
    assert "worker 2 was killed by SIGKILL, and is restarted" in command.output
    assert summary(out)["model_sha256"] == undisturbed(job, isolate=None)
    assert per_worker(out, "missed") == per_worker(out, "afresh") == [0] * 4


def test_the_summary_says_that_a_restart_has_cost_a_worker_its_momentum(commands, tmp_path):
    config, out = commands.config(**JOB, worker_momentum=0.9), tmp_path / "out"
    commands.start("run", config, "--out", "out", prelude=in_workers(die_once, tmp_path / "died", 2)).succeeds()
    assert (per_worker(out, "replies"), per_worker(out, "afresh")) == ([6] * 4, [0, 0, 1, 0])


def test_a_worker_that_dies_each_time_is_given_up_and_the_summary_counts_the_steps_that_it_missed(commands, tmp_path):
    out = tmp_path / "out"
    command = commands.start("run", commands.config(**JOB), "--out", "out", prelude=in_workers(die, 2, 3)).succeeds()
    assert command.output.count("and is restarted") == 5
    assert [record["replies"] for record in metrics(out)] == [4, 4, 3, 3, 3, 3]
    assert per_worker(out, "missed") == [0, 0, 4, 0]


def test_a_crashing_attacker_stays_dead(commands, tmp_path):
    out, config = tmp_path / "out", commands.config(**JOB, attack={"name": "crash", "start": 3, "stop": 3})
    assert "restarted" not in commands.start("run", config, "--out", "out").succeeds().output
    assert len(events(out, "joined", 0)) == 1 and per_worker(out, "missed") == [4, 0, 0, 0]


@pytest.mark.parametrize("keys", [{}, {"servers": 3}], ids=["one server", "servers"])
def test_by_default_a_worker_that_dies_each_time_costs_the_model_nothing(commands, tmp_path, keys):
    out, job = tmp_path / "out", POOLED | {"worker_momentum": 0.9} | keys
    commands.start("run", commands.config(**job), "--out", "out", prelude=in_workers(die, 2, 3)).succeeds()
    assert events(out, "lost", 2) and per_worker(out, "afresh") == [0] * 4
    assert summary(out)["model_sha256"] == undisturbed(job)


def test_by_default_the_only_worker_is_restarted_and_waited_for(commands, tmp_path):
    out, job = tmp_path / "out", {"workers": 1, "steps": 6, "worker_momentum": 0.9}
    prelude = in_workers(die_once, tmp_path / "died", 0)
    command = commands.start("run", commands.config(**job), "--out", "out", prelude=prelude).succeeds()
    assert "worker 0 was killed by SIGKILL, and is restarted" in command.output
    assert summary(out)["model_sha256"] == undisturbed(job)
