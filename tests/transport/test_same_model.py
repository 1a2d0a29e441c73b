"""gRPC and gateways carry the same messages as one process passes, so each job ends with the same model."""

import os
import signal

import psutil
import pytest

from tests.commands import alive, events, metrics, pids, reach, summary, until
from tests.runs.jobs import ENDLESS, replies_become, undisturbed

TRANSPORTS = [{"transport": "grpc"}, {"isolate": True}]
JOB = {"workers": 4, "f": 1, "steps": 4, "checkpoint_every": 2, "min_f": 0}
GAN = {"model": "mlp_gan", "steps": 2, "attack": "reverse"}
JOBS = [
    {"attack": "optimal_shift", "rule": "reputation", "model": {"name": "mlp", "hidden": 5000}},  # several pieces
    {"attack": "wrong_shape", "method": "sampa", "wire": "bfloat16"},
    {"attack": "alie", "method": "cd_grab", "batch": 4},
    {"attack": "spread", "method": {"name": "diloco", "local_steps": 2}, "compress": "int4"},
    {"attack": "reverse", "method": "local_sgd", "servers": 4, "f_servers": 1, "server_attack": "reverse"},
]
GANS = [GAN | {"method": {"name": name, "eval_samples": 20}} for name in ("md_gan", "fegan")]


@pytest.mark.parametrize(
    ("transport", "keys"),
    [
        *((transport, keys) for transport in TRANSPORTS for keys in JOBS),
        *((TRANSPORTS[0], keys) for keys in GANS),
        ({"transport": "rpc"}, {"attack": "reverse", "compress": "top_k"}),
    ],
    ids=lambda keys: "-".join(map(str, keys.values()))[:40],
)
def test_a_job_with_a_resume_ends_with_the_model_of_one_process(commands, tmp_path, transport, keys):
    job = JOB | keys
    commands.start("run", commands.config(**job | transport), "--out", "out").succeeds()
    resumed = commands.start("run", "--out", "out", "--resume", "--set", f"steps={job['steps'] + 1}").succeeds()
    assert f"resuming after step {job['steps']}." in resumed.output and not events(tmp_path / "out", "lost")
    assert summary(tmp_path / "out")["model_sha256"] == undisturbed(job, steps=job["steps"] + 1)


@pytest.mark.parametrize("transport", TRANSPORTS, ids=str)
def test_a_server_that_was_frozen_takes_the_others_state(commands, tmp_path, transport):
    out, job = tmp_path / "out", {"workers": 2, "servers": 4, "f_servers": 1, "steps": ENDLESS, "deadline": 2}
    commands.start("run", commands.config(**job | transport, optimizer="adam"), "--out", "out")
    reach(out, 3)
    os.kill(frozen := pids(out)["server", 1], signal.SIGSTOP)
    reach(out, len(metrics(out)) + 10)
    os.kill(frozen, signal.SIGCONT)
    until(lambda: any(record.get("caught_up") for record in metrics(out / "server-1")))


def test_a_gateway_that_dies_is_logged_under_its_rank_and_replaced_and_none_outlives_the_server(commands, tmp_path):
    out = tmp_path / "out"
    command = commands.start("run", commands.config(workers=3, f=1, steps=ENDLESS, isolate=True), "--out", "out")
    reach(out, 3)
    server = psutil.Process(pids(out)["server", 0])
    assert not server.net_connections("tcp")
    (fork_server,) = server.children()
    fork_server.children()[0].kill()
    (lost,) = until(lambda: events(out, "lost"))
    assert "its gateway has died" in lost["detail"]
    until(lambda: len(events(out, "joined", lost["worker"])) == 2)
    replies_become(out, 3)
    gateways = fork_server.children()
    assert len(gateways) == 3
    command.kill()
    until(lambda: not any(map(alive, (each.pid for each in (fork_server, *gateways)))))
