"""A real Slurm, which slurm.sh starts on this host."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import pytest

from tests.commands import Commands, events, metrics, reach, summary, until
from tests.deploy import stragglers
from tests.runs.jobs import ENDLESS, undisturbed

JOB = {"workers": 3, "f": 1, "attack": "reverse", "steps": ENDLESS, "checkpoint_every": 0}
OUT = "a b %j $(touch hit)"


def use_slurm(conf):
    os.environ.update(SLURM_CONF=conf, PYTHONPATH=str(Path(__file__).parents[2]))


@pytest.fixture(scope="module")
def conf():
    if os.getuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "munged"))):
        pytest.skip("Slurm needs root, slurm-wlm and munge")
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:  # short, for the sockets' names
        reserved = Commands(Path(folder))
        ports = [address.partition(":")[2] for address in reserved.addresses(2)]
        with subprocess.Popen(
            [Path(__file__).with_name("slurm.sh"), folder, *ports], stdout=log, stderr=log
        ) as cluster:
            path = f"{folder}/slurm.conf"
            try:
                until(lambda: os.path.exists(f"{folder}/slurmd.pid") and "idle" in slurm(path, "sinfo"), 60)
                yield path
            finally:
                slurm(path, "scancel", "--partition=main")
                until(lambda: cluster.poll() is not None or not slurm(path, "squeue", "--noheader"))
                cluster.terminate()
                reserved.close()


def slurm(conf, *command):
    return subprocess.run(command, env=os.environ | {"SLURM_CONF": conf}, capture_output=True, text=True).stdout


@pytest.fixture
def deploy(commands, conf):
    return partial(commands.start, "deploy", prelude=partial(use_slurm, conf))


def test_a_job_is_preempted_runs_out_of_time_and_still_ends_with_the_same_model(commands, deploy, conf, tmp_path):
    out = tmp_path / OUT
    commands.config(**JOB)
    deploy("slurm", "job.yaml", "--out", OUT, "--detach").succeeds()
    job = json.loads((out / "deploy/job.json").read_text())["id"]

    def comes_back(times):
        until(lambda: slurm(conf, "squeue", "--noheader", "--format=%T").strip() == "PENDING")
        saved = len(metrics(out))
        until(lambda: len(events(out, "joined")) == 3 * times, 150)  # Slurm holds it back for cred_expire
        assert f"resuming after step {saved}." in (out / "deploy/server-0/log.txt").read_text()
        reach(out, saved + 10)

    reach(out, 10)
    slurm(conf, "scontrol", "requeue", job)  # as preemption does
    comes_back(2)
    slurm(conf, "scancel", "--batch", "--signal=USR1", job)  # as --signal does before the time limit
    comes_back(3)
    deploy("stop", OUT).succeeds()
    assert not slurm(conf, "squeue", "--noheader")
    steps = len(metrics(out)) + 10
    finished = deploy("slurm", "job.yaml", "--out", OUT, "--resume", "--set", f"steps={steps}").succeeds(200)
    assert f"[server 0] finished after {steps} steps" in finished.output
    assert summary(out)["model_sha256"] == undisturbed(JOB, steps=steps, attack="none")
    assert len(events(out, "banned", 0)) == 1
    assert [record["step"] for record in metrics(out)] == list(range(1, steps + 1)) and not list(tmp_path.rglob("hit"))


def test_a_dead_worker_does_not_end_the_job(commands, deploy, tmp_path):
    out = tmp_path / "out"
    commands.config(**JOB | {"attack": {"name": "crash", "start": 5}, "min_f": 0})
    deploy("slurm", "job.yaml", "--out", "out", "--detach").succeeds()
    reach(out, 20)
    os.kill(json.loads((out / "deploy/worker-2/state.json").read_text())["pid"], signal.SIGKILL)
    until(lambda: len(events(out, "joined", 2)) == 2)
    reach(out, len(metrics(out)) + 10)
    deploy("stop", "out").succeeds()
    assert [len(events(out, "joined", rank)) for rank in range(3)] == [1, 1, 2]
    steps = len(metrics(out)) + 10
    deploy("slurm", "job.yaml", "--out", "out", "--resume", "--set", f"steps={steps}").succeeds(200)
    assert summary(out)["steps"] == steps


def test_a_banned_worker_and_one_that_never_joins_end_with_the_job(commands, deploy, conf, tmp_path):
    deploy("slurm", stragglers.configure(commands), "--out", "out").succeeds(200)
    stragglers.assert_clean_ending(tmp_path / "out", tmp_path / "out/deploy")
    assert not slurm(conf, "squeue", "--noheader")


def test_a_diverged_job_ends_with_status_3(commands, deploy, tmp_path):
    diverged = deploy("slurm", commands.config(workers=1, steps=30, optimizer={"lr": 1e6}), "--out", "out")
    assert diverged.wait(200) == 3 and "its results are in" in diverged.output
    assert summary(tmp_path / "out")["status"] == "diverged"
    states = [line.rpartition(": ")[2] for line in deploy("status", "out").succeeds().output.splitlines()]
    assert states[0] == "diverged" and states[1] in ("finished", "stopped")


def test_a_dry_run_shows_the_request_and_a_refusal_leaves_nothing(commands, deploy, tmp_path):
    arguments = ["slurm", commands.config(**JOB), "--out", "out", "--gpus", 2, "--sbatch=--partition=absent"]
    shown = deploy(*arguments, "--dry-run").succeeds().output
    assert all(option in shown for option in ("--ntasks=4", "--gpus-per-task=2", "--partition=absent"))
    refused = deploy(*arguments)
    assert refused.wait() == 2 and "Slurm refused the job" in refused.output and not list(tmp_path.glob("out/*"))


def test_a_grid_runs_as_an_array_that_outlives_the_command(commands, conf, tmp_path):
    grid = {"base": {"workers": 5, "f": 1, "steps": 5}, "vary": {"rule": ["median", "bulyan", "krum"]}}
    arguments = ["bench", commands.config("grid.yaml", **grid), "--out", "a b $(touch hit)", "--slurm"]
    bench, out = partial(commands.start, *arguments, prelude=partial(use_slurm, conf)), tmp_path / arguments[3]
    refused = bench("--sbatch=--partition=absent")
    assert refused.wait() == 1 and "sbatch refused the array" in refused.output
    first = bench("--sbatch=--time=5")
    until((out / "slurm/array.txt").exists)
    first.kill()
    assert "2 finished, 1 infeasible; 0 to run" in bench().succeeds(200).output
    assert summary(next(out.glob("cells/krum*")))["model_sha256"] == undisturbed(grid["base"], rule="krum")
    assert (out / "report.html").exists() and not list(tmp_path.rglob("hit"))


@pytest.mark.parametrize("name", ["USR2", "TERM"])
def test_a_cell_that_runs_out_of_time_saves_and_goes_on_with_the_next_command(commands, conf, tmp_path, name):
    out, grid = tmp_path / "out", {"base": {"steps": ENDLESS, "checkpoint_every": 0}, "vary": {"seed": [1]}}
    arguments = ["bench", commands.config("grid.yaml", **grid), "--out", "out", "--slurm", "--sbatch=--time=120"]
    first = commands.start(*arguments, prelude=partial(use_slurm, conf))
    cell = until(lambda: next(out.glob("cells/*/metrics.jsonl"), None)).parent
    reach(cell, 5)
    assert slurm(conf, "squeue", "--noheader", "--format=%l").strip() == "2:00:00"
    slurm(conf, "scancel", "--full", f"--signal={name}", (out / "slurm/array.txt").read_text().strip())
    assert first.wait() == 1 and "Run the same command to go on" in first.output
    assert [path.name for path in (cell / "checkpoint").iterdir()] == [f"step-{len(metrics(cell)):08}"]


def test_several_servers_find_each_other_under_grpc(commands, deploy, tmp_path):
    job = {"workers": 1, "servers": 2, "steps": 5}
    deploy("slurm", commands.config(**job, transport="grpc"), "--out", "out").succeeds(200)
    assert summary(tmp_path / "out/server-1")["model_sha256"] == undisturbed(job)


def test_a_sharded_job_ends_with_one_servers_model(commands, deploy, tmp_path):
    job = {"workers": 1, "steps": 5}
    deploy("slurm", commands.config(**job, shards=2, transport="grpc"), "--out", "out").succeeds(200)
    assert summary(tmp_path / "out")["model_sha256"] == undisturbed(job)
    assert len(list(tmp_path.glob("out/server-1/parts/*"))) == 1
