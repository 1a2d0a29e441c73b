"""`status`, `evict` and `admit`, on jobs that run and on jobs that have ended."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from quorumsgd import run
from quorumsgd.errors import RunError
from tests.commands import events, metrics, pids, reach, until
from tests.fail_safe.faults import without_restarts
from tests.runs.jobs import ENDLESS, replies_become

JOB = {"workers": 5, "f": 1, "steps": 4, "transport": "inprocess"}


def status(commands, out="out"):
    told = json.loads(commands.start("status", out, "--json").succeeds().output)
    return told["status"], told["step"], [worker["state"] for worker in told["workers"]]


@pytest.mark.parametrize("transport", ["rpc", "grpc"])
def test_a_worker_is_evicted_from_a_running_job_and_admitted_again(commands, tmp_path, transport):
    out = tmp_path / "out"
    config = commands.config(workers=3, steps=ENDLESS, transport=transport)
    job = commands.start("run", config, "--out", "out", prelude=without_restarts)
    reach(out, 3)
    assert status(commands)[::2] == ("running", ["connected"] * 3)
    commands.start("evict", "out", 1).succeeds()
    replies_become(out, 2)  # although the quorum was all three
    assert status(commands)[2] == ["connected", "evicted", "connected"]
    commands.start("admit", "out", 1).succeeds()
    replies_become(out, 3)
    assert [len(events(out, kind, 1)) for kind in ("joined", "evicted", "admitted")] == [1, 1, 1]
    os.kill(pids(out)["worker", 2], signal.SIGKILL)
    until(lambda: status(commands)[2] == ["connected", "connected", "absent"])
    job.signal(signal.SIGTERM)
    assert job.wait() == 130 and status(commands) == ("stopped", len(metrics(out)), ["ended"] * 3)


@pytest.mark.parametrize("servers", [1, 3])
def test_an_eviction_holds_for_a_resume_and_spends_no_f(commands, tmp_path, servers):
    out, job = tmp_path / "out", JOB | {"servers": servers}
    run(job, out)
    assert "once the job in this folder is resumed" in commands.start("evict", "out", 4).succeeds().output
    run(job | {"steps": 6}, out, resume=True)
    for folder in (out, *out.glob("server-*")):
        assert [(record["replies"], record["f"]) for record in metrics(folder)] == [(5, 1)] * 4 + [(4, 1)] * 2
    assert status(commands) == ("finished", 6, ["ended"] * 4 + ["evicted"])


def test_evictions_that_leave_the_rule_too_few_rows_do_not_go_unseen(commands, tmp_path):
    out, job = tmp_path / "out", JOB | {"workers": 3, "rule": "median"}
    run(job, out)
    commands.start("evict", "out", 0).succeeds()
    with pytest.raises(RunError, match="needs more with min_f=1.\n  worker 0: evicted"):
        run(job | {"steps": 6}, out, resume=True)
    assert run(job | {"steps": 6, "min_f": 0}, out, resume=True)["steps_below_f"] == 2


def test_a_run_of_the_first_release_has_a_status(commands, tmp_path):
    stored = next(Path(__file__).with_name("stored").rglob("summary.json")).parent
    shutil.copytree(stored, tmp_path / "out")
    assert status(commands)[:2] == ("finished", json.loads((stored / "summary.json").read_text())["steps"])


def test_what_cannot_be_done_is_refused_with_the_cause(commands, tmp_path):
    run(JOB | {"workers": 3, "audit": 3, "attack": "reverse"}, tmp_path / "out")
    commands.start("evict", "out", 1).succeeds()
    for arguments, message in [
        (["evict", "out", 3], "from 0 to 2"),
        (["evict", "out", 2], "the last that is not evicted or banned"),
        (["admit", "out", 0], "an audit has banned worker 0"),
        (["status", "nowhere"], "holds no run"),
    ]:
        command = commands.start(*arguments)
        assert command.wait() == 2 and message in command.output
    assert status(commands)[2] == ["banned", "evicted", "ended"]


def test_a_job_that_an_eviction_holds_up_says_so_and_a_stop_loses_no_step(commands, tmp_path):
    out, job = tmp_path / "out", {"workers": 3, "f": 1, "min_f": 1, "rule": "median", "checkpoint_every": 2}
    running = commands.start("run", commands.config(**job, steps=ENDLESS), "--out", "out")
    reach(out, 3)
    commands.start("evict", "out", "worker-2").succeeds()
    reason = "waits: 2 of 3 workers gave a valid reply, and rule median needs more with min_f=1"
    until(lambda: reason in commands.start("status", "out").succeeds().output)
    running.signal(signal.SIGTERM)
    assert running.wait() == 130 and running.output.count(reason) == 1
    done = len(metrics(out))
    resumed = commands.start("run", "--out", "out", "--resume", "--set", "min_f=0", "--set", f"steps={done + 1}")
    assert f"resuming after step {done}." in resumed.succeeds().output
