"""Workers that need longer than the deadline and the patience together, to start or for a step."""

import os
import signal
import time
from functools import partial

import pytest

from tests.commands import events, metrics, summary, until
from tests.fail_safe.faults import in_workers, saved_steps, warnings_with
from tests.runs.jobs import undisturbed

JOB = {"workers": 2, "steps": 2, "deadline": 1, "patience": 2}


def long_second_step(ranks, done, rank, server, request, answer):
    if rank in ranks and (request.op, request.step) == ("grad", 2) and not done:
        done.append(True)
        time.sleep(4)
    return answer()


def endless_second_step(folder, rank, server, request, answer):
    from quorumsgd.worker import worker

    if (request.op, request.step) == ("grad", 2):
        with worker._COMPUTING:
            (folder / f"computing-{rank}").touch()
            time.sleep(600)
    return answer()


def before_worker_1_starts(action):
    from quorumsgd.launch import process

    open_shard = process.open_shard

    def delayed(plan, rank, workers_here):
        if rank == 1:
            action()
        return open_shard(plan, rank, workers_here)

    process.open_shard = delayed


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize("keys", [{}, {"isolate": True}, {"transport": "grpc"}], ids=["rpc", "gateways", "grpc"])
def test_a_worker_that_is_computing_is_waited_for(commands, tmp_path, keys):
    out, config = tmp_path / "out", commands.config(**JOB | keys, audit=False)
    command = commands.start("run", config, "--out", "out", prelude=in_workers(long_second_step, [1], [])).succeeds()
    assert summary(out)["model_sha256"] == undisturbed(JOB, audit=False)
    assert not events(out, "lost") and "step 2 takes longer than the deadline" in command.output


@pytest.mark.parametrize("transport", ["rpc", "grpc"])
def test_by_default_a_step_that_is_long_for_every_worker_is_waited_for(commands, tmp_path, transport):
    out, config = tmp_path / "out", commands.config(**JOB, transport=transport)
    commands.start("run", config, "--out", "out", prelude=in_workers(long_second_step, [0, 1], [])).succeeds()
    assert summary(out)["model_sha256"] == undisturbed(JOB) and not events(out, "lost")


@pytest.mark.parametrize(
    "keys",
    [{"deadline": 600}, {"deadline": 600, "audit": False}, {"transport": "grpc", "compress": "int8", "audit": False}],
    ids=["pooled", "rpc", "grpc"],
)
def test_a_signal_in_a_long_step_saves_the_workers_states_of_the_step_before(commands, tmp_path, keys):
    out, job = tmp_path / "out", JOB | {"steps": 4, "patience": 60} | keys
    prelude = in_workers(endless_second_step, tmp_path)
    command = commands.start("run", commands.config(**job), "--out", "out", prelude=prelude)
    until(lambda: len(list(tmp_path.glob("computing-*"))) == 2 and ("deadline" in keys or events(out, "late")))
    command.signal(signal.SIGINT)
    assert command.wait() == 130 and saved_steps(out) == [1] and not warnings_with("lacks", command.output)
    commands.start("run", "--out", "out", "--resume").succeeds()
    assert summary(out)["model_sha256"] == undisturbed(job)


@pytest.mark.parametrize("keys", [{}, {"workers": 4, "f": 1, "transport": "grpc"}], ids=["needed", "not needed"])
def test_a_local_worker_that_is_starting_is_waited_for(commands, tmp_path, keys):
    job, slowly = JOB | keys, partial(before_worker_1_starts, partial(time.sleep, 4))
    command = commands.start("run", commands.config(**job), "--out", "out", prelude=slowly).succeeds()
    assert not warnings_with("starting without", command.output)
    assert summary(tmp_path / "out")["model_sha256"] == undisturbed(job)


def test_one_that_freezes_while_it_starts_is_not(commands, tmp_path):
    config = commands.config(**JOB | {"workers": 4, "f": 1, "patience": 600})
    commands.start("run", config, "--out", "out", prelude=partial(before_worker_1_starts, freeze)).succeeds()
    assert [record["replies"] for record in metrics(tmp_path / "out")] == [3, 3]
    assert [worker["missed"] for worker in summary(tmp_path / "out")["workers"]] == [0, 2, 0, 0]
