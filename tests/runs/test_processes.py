"""The command line, with real processes and real RPC."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from quorumsgd import QuorumError, register_rule, run
from quorumsgd.registry import ATTACKS
from tests.commands import alive, events, metrics, pids, reach, summary, until
from tests.runs.jobs import ENDLESS, cluster, start_server, start_workers, undisturbed

EXAMPLES = Path(__file__).parents[2] / "examples"
JOB = {"workers": 5, "f": 1, "steps": 12, "rule": "arc+centered_clipping", "attack": {"name": "alie", "z": 1}}
NOT_WIRE = [entry.name for entry in ATTACKS.entries() if entry.built_in and entry.factory.kind != "wire"]


def test_every_way_of_running_gives_the_same_model(commands, tmp_path):
    job = cluster(commands, **JOB, model="cnn", batch=4, split="dirichlet", optimizer="adam") | {"steps": 3}
    commands.config(**job)
    side_by_side = [commands.start("run", "job.yaml", "--out", out) for out in ("one", "two")]
    early = start_workers(commands, [4, 1])
    server = start_server(commands)
    until(lambda: len(events(tmp_path / "out", "joined")) == 2)
    for command in (*start_workers(commands, [0, 3, 2]), *early, server, *side_by_side):
        command.succeeds()
    assert {summary(tmp_path / out)["model_sha256"] for out in ("one", "two", "out")} == {undisturbed(job)}
    assert not (tmp_path / "one/processes.json").exists()


@pytest.mark.parametrize("attack", NOT_WIRE)
def test_each_attack_gives_the_same_model_over_both_transports(commands, tmp_path, attack):
    job = JOB | {"f": 2, "steps": 5, "attack": attack, "wire": "bfloat16" if attack == "ipm" else "float32"}
    job["min_f"] = 0  # no row is to spare, and some attacks send unusable ones
    command = commands.start("run", commands.config(**job), "--out", "out")
    expected = undisturbed(job)
    command.succeeds()
    assert summary(tmp_path / "out")["model_sha256"] == expected
    assert attack == "none" or expected != undisturbed(job, attack="none")


@pytest.mark.parametrize(
    ("attack", "kind", "replies"),
    [
        ({"name": "silent"}, "late", 3),
        ({"name": "slow"}, "late", 3),
        ({"name": "slow", "delay": 0.05}, None, 12),
        ({"name": "crash"}, "lost", 3),
        ({"name": "wrong_shape"}, "rejected", 3),
        ({"name": "stale", "lag": 2}, None, 12),
        ({"name": "stale", "relabel": False}, "rejected", 3),
    ],
)
def test_misbehaviour_on_the_wire_has_one_outcome_on_both_transports(commands, tmp_path, attack, kind, replies):
    job = JOB | {"attack": attack | {"start": 4}, "deadline": 2}
    commands.start("run", commands.config(**job), "--out", "rpc").succeeds()
    run(job | {"transport": "inprocess"}, tmp_path / "inprocess")
    for out in (tmp_path / "rpc", tmp_path / "inprocess"):
        logged = [
            (e["step"], e["worker"], e["kind"]) for each in ("late", "lost", "rejected") for e in events(out, each)
        ]
        assert logged[:1] == ([(4, 0, kind)] if kind else [])
    over_rpc, in_process = summary(tmp_path / "rpc"), summary(tmp_path / "inprocess")
    for worker in (*over_rpc["workers"], *in_process["workers"]):
        assert worker.pop("seconds") > 0
    assert over_rpc["model_sha256"] == in_process["model_sha256"] and over_rpc["workers"] == in_process["workers"]
    assert over_rpc["workers"][0]["replies"] == replies
    assert (over_rpc["model_sha256"] == undisturbed(job, attack="none")) == ("delay" in attack)


@pytest.mark.parametrize(
    ("victim", "number", "status"),
    [
        ("group", signal.SIGINT, 130),
        ("launcher", signal.SIGTERM, 130),
        ("launcher", signal.SIGKILL, -9),
        ("server", signal.SIGKILL, 1),
    ],
)
def test_no_process_is_left_behind_not_even_a_frozen_one(commands, tmp_path, victim, number, status):
    command = commands.start("run", commands.config(workers=3, f=1, steps=ENDLESS), "--out", "out")
    reach(tmp_path / "out", 3)
    running = pids(tmp_path / "out")
    os.kill(running["worker", 1], signal.SIGSTOP)
    os.kill({"group": -command.pid, "launcher": command.pid, "server": running["server", 0]}[victim], number)
    assert command.wait(25) == status
    until(lambda: not any(map(alive, running.values())), 10)


def test_a_folder_in_use_cannot_be_resumed(commands, tmp_path):
    commands.start("run", commands.config(workers=1, steps=ENDLESS), "--out", "out")
    reach(tmp_path / "out", 1)
    second = commands.start("run", "--out", "out", "--resume")
    assert second.wait() == 2 and "still going" in second.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--set", "rule=krun"], "Did you mean krum"),
        (["run", "absent.yaml"], "cannot read the config"),
        (["run", "--out", "job.yaml"], "Choose another --out"),
        (["run", "--resume"], "Add --out"),
        (["worker", "job.yaml", "--rank", 1], "Give a rank from 0 to 0"),
        (["worker", "job.yaml", "--rank", 0], "Address already in use"),
        (["worker", "job.yaml", "--rank", 0, "--set", "keys=absent"], "quorumsgd keys"),
        (["worker", "job.yaml", "--rank", 0, "--set", "cluster.workers=[0.0.0.0:9]"], "set insecure to true"),
        (["server", "job.yaml", "--out", "out", "--set", "cluster=null"], "needs the key cluster"),
    ],
)
def test_bad_input_is_one_message_and_exit_status_2(commands, tmp_path, arguments, message):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        commands.config(workers=1, cluster={"workers": [f"127.0.0.1:{busy.getsockname()[1]}"]})
        command = commands.start(*arguments)
        assert command.wait() == 2
    assert command.output.startswith("error: ") and command.output.count("error:") == 1 and message in command.output
    assert not list(tmp_path.glob("runs/*")) and not (tmp_path / "out").exists()


def test_check_and_list_print_what_a_program_can_read(commands):
    voted = yaml.safe_load(commands.start("check", "--set", "f=1", "--set", "audit=false").succeeds().output)
    assert (voted["rule"], voted["audit"]) == ("auto", False)
    verified = yaml.safe_load(commands.start("check", "--set", "f=1").succeeds().output)
    assert (verified["rule"], verified["audit"]["replies"]) == ("auto", 1)
    for kind, name in (
        ("rules", "flag"),
        ("attacks", "ipm"),
        ("models", "vgg11"),
        ("datasets", "csv"),
        ("methods", "sgd"),
    ):
        assert name in [entry["name"] for entry in json.loads(commands.start("list", kind, "--json").succeeds().output)]
    assert "4f + 3" in commands.start("list", "rules").succeeds().output


def test_progress_is_plain_lines_in_a_file_and_live_on_a_terminal(commands, tmp_path):
    config = commands.config(workers=5, f=1, attack="reverse", steps=40, eval_every=20, rule="median")
    plain = commands.start("run", config).succeeds().output
    assert (
        "\x1b" not in plain and plain.count("workers 5/5") == 2 and len(list(tmp_path.glob("runs/*/summary.json"))) == 1
    )
    (tmp_path / "worker.py").write_text("raise SystemExit('the wrong module')")
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "PYTHONPATH": str(EXAMPLES.parent), "COLUMNS": "100"}
    process = subprocess.Popen(
        [sys.executable, "-m", "quorumsgd", "run", config], cwd=tmp_path, stdout=terminal, env=environment
    )
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    assert process.wait() == 0
    for part in (b"\x1b[2K", b"step 40/40", b"loss", b"accuracy", b"left", b"workers 5/5", b"suspects: 0"):
        assert part in shown


def test_own_rule_and_attack_work_by_file_and_by_decorator_in_worker_processes(commands, tmp_path):
    folder = EXAMPLES / "own_rule_and_attack"
    commands.start("run", folder / "job.yaml", "--out", "out").succeeds()
    environment = os.environ | {"PYTHONPATH": str(EXAMPLES.parent)}
    printed = subprocess.check_output([sys.executable, folder / "plugins.py"], text=True, env=environment)
    result = summary(tmp_path / "out")
    assert result["model_sha256"] in printed and result["accuracy"] > 0.85 and result["workers"][0]["suspicion"] > 0.9


def test_the_own_model_example_learns(commands, tmp_path):
    commands.start("run", EXAMPLES / "own_model/job.yaml", "--out", "out").succeeds()
    assert summary(tmp_path / "out")["test_loss"] < 0.02 < 0.5 < metrics(tmp_path / "out")[0]["loss"]


def test_the_text_example_learns_and_sends_only_what_it_trains(commands, tmp_path):
    hub = pytest.importorskip("huggingface_hub", reason="install the text extra")
    try:
        hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "config.json")
    except OSError as error:
        pytest.skip(f"the model hub is out of reach: {error}")
    commands.start("run", EXAMPLES / "text/job.yaml", "--out", "out").succeeds(300)
    assert summary(tmp_path / "out")["accuracy"] > 0.9
    assert metrics(tmp_path / "out")[0]["bytes_sent"] / 4 < (tmp_path / "out/model.safetensors").stat().st_size / 10


def test_a_notebooks_own_objects_reach_the_processes_and_errors_come_back(caplog):
    import torch

    width = 5

    @register_rule("last_row")
    def last_row(rows):
        return rows[-1]

    def model(classes):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, width), torch.nn.Linear(width, classes))

    job = JOB | {"model": model, "rule": "nnm+last_row", "attack": "optimal_ipm", "attackers": 2}
    assert run(job)["model_sha256"] == undisturbed(job)
    assert caplog.text.count("more than f=1") == 2
    with pytest.raises(QuorumError, match="Did you mean krum") as caught:
        run({"rule": "krun"})
    assert isinstance(caught.value, ValueError)


def test_a_job_needs_none_of_the_extras(tmp_path):
    extras = ["prometheus_client", "tensorboard", "transformers", "matplotlib", "triton"]
    script = f"import sys, quorumsgd.cli as c; sys.modules.update(dict.fromkeys({extras})); sys.exit(c.main())"
    subprocess.run(
        [sys.executable, "-c", script, "run", "--set=steps=2", "--out", tmp_path], check=True, cwd=EXAMPLES.parent
    )
    assert summary(tmp_path)["steps"] == 2
