"""By default any worker computes any shard, so no fault of a worker changes the model."""

import json
import os
import signal

import pytest

from tests.commands import events, metrics, pids, reach, summary, until
from tests.fail_safe.faults import in_workers, recorded_steps, without_restarts
from tests.runs.jobs import ENDLESS, cluster, replies_become, start_server, start_workers, undisturbed


def status(commands):
    told = json.loads(commands.start("status", "out", "--json").succeeds().output)
    return [worker["state"] for worker in told["workers"]], told["waiting"]


def note_steps(path, rank, server, request, answer):
    if request.op == "grad":
        with path.open("a") as file:
            print(request.step, file=file)
    return answer()


@pytest.mark.parametrize(("transport", "f"), [("rpc", 3), ("grpc", 3), ("grpc", 0)])
def test_workers_are_killed_frozen_evicted_and_added_and_the_model_stays_the_same(commands, tmp_path, transport, f):
    out, asked = tmp_path / "out", tmp_path / "asked.txt"
    job = {"workers": 4, "f": f, "optimizer": "adam", "worker_momentum": 0.9, "deadline": 2}
    cluster(commands, **job, steps=ENDLESS, transport=transport, keys="keys")
    commands.start("keys", "job.yaml").succeeds()
    killed, frozen, evicted = start_workers(commands, range(3))
    server = start_server(commands)
    replies_become(out, 3)
    killed.kill()
    replies_become(out, 2)
    frozen.signal(signal.SIGSTOP)
    until(lambda: events(out, "late", 1))
    replies_become(out, 1)
    (joiner,) = start_workers(commands, [3], prelude=in_workers(note_steps, asked))
    replies_become(out, 2)
    assert int(asked.read_text().split()[0]) <= events(out, "joined", 3)[0]["step"] + 1
    commands.start("evict", "out", 2).succeeds()
    until(lambda: events(out, "evicted", 2))
    replies_become(out, 1)
    server.signal(signal.SIGTERM)
    assert server.wait() == 130

    steps = len(metrics(out)) + 3
    start_server(commands, "--resume", "--set", f"steps={steps}").succeeds()
    assert summary(out)["model_sha256"] == undisturbed(job, steps=steps, f=0)
    assert recorded_steps(out) == list(range(1, steps + 1)) and metrics(out)[-1]["replies"] == 1
    assert not events(out, "banned") and not events(out, "rejected") and summary(out)["undone_steps"] == 0
    assert joiner.wait() == 0


def test_status_says_who_computes_and_that_the_job_waits_when_nobody_can(commands, tmp_path):
    out, job = tmp_path / "out", {"workers": 4, "f": 1, "attack": "reverse", "deadline": 600, "patience": 600}
    running = commands.start("run", commands.config(**job, steps=ENDLESS), "--out", "out", prelude=without_restarts)
    reach(out, 3)
    assert status(commands) == (["banned", "connected", "connected", "connected"], None)

    os.kill(pids(out)["worker", 1], signal.SIGSTOP)
    until(lambda: status(commands) == (["banned", "late", "connected", "connected"], None))
    os.kill(pids(out)["worker", 1], signal.SIGKILL)
    for rank in (2, 3):
        commands.start("evict", "out", rank).succeeds()
    until(lambda: status(commands)[1])
    assert status(commands) == (["banned", "absent", "evicted", "evicted"], "no worker can take a task")

    commands.start("admit", "out", 3).succeeds()
    replies_become(out, 1)
    assert status(commands) == (["banned", "absent", "evicted", "connected"], None)
    running.signal(signal.SIGTERM)
    assert running.wait() == 130
    steps = len(metrics(out)) + 3
    commands.start("run", "--out", "out", "--resume", "--set", f"steps={steps}").succeeds()
    assert summary(out)["model_sha256"] == undisturbed(job, steps=steps, attack="none")
