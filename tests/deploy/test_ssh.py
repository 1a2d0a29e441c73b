"""A real sshd on each of four hosts in network namespaces."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import yaml

from tests.commands import alive, events, metrics, reach, summary, until
from tests.deploy import stragglers
from tests.hosts import address
from tests.runs.jobs import ENDLESS, replies_become, undisturbed
from tests.runs.training import FASHION, needs_fashion

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
AWKWARD = "a b;$(touch hit)'\""


@pytest.fixture
def sshds(hosts, tmp_path):
    if SSHD is None:
        pytest.skip("install openssh-server")
    os.makedirs("/run/sshd", exist_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True)
    client = [f"Host node{index}\n HostName {address(index)}" for index in range(len(hosts))]
    client.append(f"Host *\n IdentityFile {tmp_path}/key\n StrictHostKeyChecking no\n UserKnownHostsFile /dev/null")
    (tmp_path / "ssh_config").write_text("\n".join([*client, " LogLevel ERROR\n"]))
    options = [f"HostKey={tmp_path}/key", f"AuthorizedKeysFile={tmp_path}/key.pub", "StrictModes=no", "PidFile=none"]
    options += ["UsePAM=yes", f"SetEnv=PYTHONPATH={Path(__file__).parents[2]}"]
    with ExitStack() as stack:
        daemons = []
        for index, host in enumerate(hosts):
            command = [
                SSHD,
                "-D",
                "-f",
                "/dev/null",
                *(f"-o{each}" for each in (*options, f"ListenAddress={address(index)}")),
            ]
            daemons.append(stack.enter_context(psutil.Popen(["ip", "netns", "exec", host, *command])))
            stack.callback(daemons[-1].kill)
            port_22 = "004D0A:0016"  # on an address in 10.77.0.0/24
            until(lambda port=port_22: port in Path(f"/proc/{daemons[-1].pid}/net/tcp").read_text(), 10)
        yield daemons
        for state in tmp_path.glob("*/*/*/state.json"):  # the supervisors of a test that failed
            pid = json.loads(state.read_text())["supervisor"]
            if alive(pid) and str(state.parent) in psutil.Process(pid).cmdline():
                os.kill(pid, signal.SIGKILL)


@pytest.fixture
def deploy(commands, hosts, sshds, tmp_path):
    (tmp_path / "servers").write_text("node0\n")
    (tmp_path / "workers").write_bytes(b"# three\r\nnode1\r\nroot@node2:29600\r\n\r\nnode3\r\n")

    def start(action, *arguments):
        if action == "ssh":
            files = ["--servers", "servers", "--workers", "workers", "--ssh-config", "ssh_config"]
            arguments = ("job.yaml", *files, "--workdir", tmp_path / AWKWARD, "--out", "out", *arguments)
        return commands.start("deploy", action, *arguments, namespace=hosts[0])

    return start


def remote_folder(tmp_path):
    return Path(json.loads((tmp_path / "out/deploy/job.json").read_text())["folder"])


def processes(tmp_path):
    return {path.parent.name: json.loads(path.read_text()) for path in remote_folder(tmp_path).glob("*/state.json")}


@needs_fashion
def test_fashion_mnist_under_attack_ends_with_the_local_runs_model(commands, deploy, sshds, tmp_path):
    job = yaml.safe_load(FASHION.read_text()) | {"workers": 3, "f": 1, "steps": 300}
    commands.config(**job)
    assert "worker 1: ssh root@node2, at 10.77.0.3:29600" in deploy("ssh", "--dry-run").succeeds().output
    assert not (tmp_path / "out").exists() and not (tmp_path / AWKWARD).exists()
    command = deploy("ssh")
    until(lambda: "step 100/300" in command.output or not command.running, 200)
    for session in psutil.Process(command.pid).children():  # every ssh connection drops
        session.kill()
    command.succeeds(200)
    assert summary(tmp_path / "out")["model_sha256"] == undisturbed(job) and len(metrics(tmp_path / "out")) == 300
    assert command.output.count("[server 0] step 100/300") == command.output.count("[worker 2] worker 2 listens") == 1
    assert not list(remote_folder(tmp_path).glob("*/keys/*")) and not list(tmp_path.rglob("hit"))
    assert not any(alive(state["supervisor"]) for state in processes(tmp_path).values())


def test_what_dies_comes_back_and_stop_ends_only_this_job(commands, deploy, tmp_path):
    commands.config(workers=3, f=1, steps=ENDLESS, checkpoint_every=20)
    bystander = commands.start(
        "worker",
        commands.config("other.yaml", workers=1, patience=600, cluster={"workers": commands.addresses(1)}),
        "--rank",
        0,
    )
    deploy("ssh", "--detach").succeeds(200)
    remote = remote_folder(tmp_path)
    assert [path.name for path in (remote / "worker-1/keys").iterdir()] == ["worker-1.key"]
    reach(remote / "out", 30)
    os.kill(processes(tmp_path)["worker-1"]["pid"], signal.SIGKILL)
    until(lambda: len(events(remote / "out", "joined", 1)) == 2)
    replies_become(remote / "out", 3)
    os.kill(processes(tmp_path)["server-0"]["pid"], signal.SIGKILL)
    until(lambda: len(events(remote / "out", "joined", 1)) == 3)
    replies_become(remote / "out", 3)
    assert re.search(r"worker 1 on root@node2: running, pid \d+, restarts 1", deploy("status", "out").succeeds().output)
    logs = deploy("logs", "out", "--only", "server-0").succeeds().output
    assert "[server 0] resuming after step" in logs and "[worker" not in logs
    running = [state[key] for state in processes(tmp_path).values() for key in ("pid", "supervisor")]
    deploy("stop", "out").succeeds()
    until(lambda: not any(map(alive, running)), 5)
    assert bystander.running
    steps = [record["step"] for record in metrics(tmp_path / "out")]
    assert steps == list(range(1, len(steps) + 1)) and (tmp_path / f"out/checkpoint/step-{len(steps):08}").is_dir()


def test_a_banned_worker_and_one_that_never_joins_end_with_the_job(commands, deploy, tmp_path):
    stragglers.configure(commands)
    deploy("ssh").succeeds(200)
    stragglers.assert_clean_ending(tmp_path / "out", remote_folder(tmp_path))


def test_every_hosts_problems_are_reported_at_once_and_nothing_starts(commands, deploy, hosts, sshds, tmp_path):
    commands.config(workers=3, f=1)
    sshds[1].kill()
    squatter = commands.config("other.yaml", workers=1, insecure=True, cluster={"workers": [f"{address(2)}:29600"]})
    listening = commands.start("worker", squatter, "--rank", 0, namespace=hosts[2])
    until(lambda: "listens" in listening.output)
    python = tmp_path / "odd python"  # on the last host it runs a copy of the package with another version
    shutil.copytree(Path(__file__).parents[2] / "quorumsgd", tmp_path / "old/quorumsgd")
    (tmp_path / "old/quorumsgd/version.py").write_text('__version__ = "0.0.1"\n')
    python.write_text(
        f'#!/bin/sh\necho "a login banner"\n'
        f'case "$SSH_CONNECTION" in *" {address(3)} "*) export PYTHONPATH={tmp_path}/old;; esac\n'
        f'exec {sys.executable} "$@"\n'
    )
    python.chmod(0o700)
    command = deploy("ssh", "--python", python)
    assert command.wait() == 2
    for problem in (
        "node1: .*Connection refused",
        "root@node2: worker 1: .*already in use",
        "node3: it has quorumsgd 0.0.1",
    ):
        assert re.search(problem, command.output), command.output
    assert "node0" not in command.output and not (tmp_path / "out").exists() and not (tmp_path / AWKWARD).exists()


def test_a_job_under_grpc_leaves_no_certificate_behind(commands, deploy, tmp_path):
    job = {"workers": 3, "f": 1, "steps": 5}
    commands.config(**job, transport="grpc")
    assert "worker 2 dials 10.77.0.1:29500" in deploy("ssh").succeeds(200).output
    copy = summary(remote_folder(tmp_path) / "worker-2/model")
    assert summary(tmp_path / "out")["model_sha256"] == copy["model_sha256"] == undisturbed(job)
    assert not list(remote_folder(tmp_path).glob("*/keys/*"))


def test_a_killed_shard_comes_back_and_every_part_of_the_checkpoint_comes_home(commands, deploy, tmp_path):
    job = {"workers": 1, "steps": ENDLESS, "checkpoint_every": 10}
    (tmp_path / "servers").write_text("node0\nnode1\n")
    (tmp_path / "workers").write_text("node2\n")
    commands.config(**job, shards=2)
    deploy("ssh", "--detach").succeeds(200)
    remote = remote_folder(tmp_path) / "out"
    reach(remote, 15)
    os.kill(processes(tmp_path)["server-1"]["pid"], signal.SIGKILL)
    reach(remote, until(lambda: events(remote, "shard_lost"))[0]["step"] + 5)
    deploy("stop", "out").succeeds()
    steps = len(metrics(tmp_path / "out")) + 1
    here = commands.start("run", commands.config(**job | {"steps": steps}), "--out", "out", "--resume").succeeds()
    assert f"resuming after step {steps - 1}." in here.output
    assert summary(tmp_path / "out")["model_sha256"] == undisturbed(job, steps=steps)
