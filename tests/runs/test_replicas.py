"""Several servers, of which some lie, die or fall behind."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from quorumsgd import run
from quorumsgd.aggregators.chain import Chain
from quorumsgd.aggregators.copies import merge_copies
from quorumsgd.attacks import server_attacks
from quorumsgd.config.plugin import Plugin
from quorumsgd.messages import Message
from quorumsgd.system.clock import Clock
from quorumsgd.worker.server_vote import NoMajority, ServerVote
from tests.commands import metrics, pids, reach, summary, until
from tests.runs.jobs import ENDLESS, cluster, start_server, start_workers, undisturbed

ALONE = {"workers": 3, "f": 1, "steps": 25, "attack": {"name": "ipm"}, "rule": "centered_clipping", "optimizer": "adam"}
FOUR = ALONE | {"servers": 4, "f_servers": 1, "server_attack": "reverse"}
X = torch.tensor([1.0, -2])


def merged(copies, rule="median"):
    return merge_copies([{"x": copy} for copy in copies], Chain.build([Plugin(rule)], 1), 1)["x"].tolist()


def test_merging_copies():
    assert merged([X, X, X, server_attacks.reverse(X)], "average") == (-24.25 * X).tolist()
    for bad in (server_attacks.reverse(X), X[:1], X.double(), X * torch.nan):
        assert merged([bad, X, X]) == merged([X, X, X, bad]) == X.tolist()


def test_drop_zeroes_three_tenths():
    served = server_attacks.drop(torch.ones(20_000), torch.Generator().manual_seed(0))
    assert served.mean() == pytest.approx(0.7, abs=0.01)


def test_one_server_cannot_make_a_worker_act_however_often_it_asks():
    vote, started = ServerVote(3, 1, 0.4, min, Clock()), threading.Barrier(3)

    def ask(server):
        started.wait()
        return vote.cast(server, Message("grad", 99))

    with ThreadPoolExecutor(3) as pool:
        assert all(isinstance(job.exception(), NoMajority) for job in [pool.submit(ask, 3) for _ in range(3)])


@pytest.mark.parametrize("attack", ["random", "reverse", "drop"])
@pytest.mark.parametrize("agree_every", [1, 4])
def test_four_servers_with_a_liar_give_the_single_servers_model(attack, agree_every):
    assert undisturbed(FOUR, server_attack=attack, agree_every=agree_every) == undisturbed(ALONE)


def test_without_a_robust_merge_the_liar_wins():
    assert run(FOUR | {"model_rule": "average", "transport": "inprocess", "deadline": 4})["accuracy"] < 0.3


def test_the_run_survives_the_loss_of_a_server_and_resumes_as_a_whole(commands, tmp_path):
    out = tmp_path / "out"
    config = commands.config(**FOUR | {"steps": 200, "checkpoint_every": 10})
    first = commands.start("run", config, "--out", "out")
    reach(out, 35)
    first.signal(signal.SIGTERM)
    assert first.wait() == 130
    second = commands.start("run", config, "--out", "out", "--resume")
    reach(out, 70)
    os.kill(pids(out)["server", 1], signal.SIGKILL)
    second.succeeds()
    assert "resuming after step" in second.output and "server 1 was lost" in second.output
    assert summary(out)["model_sha256"] == summary(out / "server-2")["model_sha256"] == undisturbed(ALONE, steps=200)
    assert [(record["step"], record["drift"]) for record in metrics(out)] == [(step, 0) for step in range(1, 201)]


def test_server_processes_with_a_liar_stop_early_as_one_server_does_also_across_a_resume(commands, tmp_path):
    stopping = {"steps": 2000, "eval_every": 5, "keep_best": "accuracy", "early_stop": 3}
    alone = run(ALONE | stopping | {"transport": "inprocess"}, tmp_path / "alone")
    assert alone["stopped_early"]
    best = (tmp_path / "alone/best.safetensors").read_bytes()
    config, out = commands.config(**FOUR | stopping | {"agree_every": 4}), tmp_path / "out"
    commands.start("run", config, "--out", "out", "--set", "early_stop=1").succeeds()
    assert summary(out)["steps"] < alone["steps"]
    commands.start("run", config, "--out", "out", "--resume").succeeds()
    for folder in (out, out / "server-1", out / "server-2"):
        for key in ("steps", "stopped_early", "best", "model_sha256"):
            assert summary(folder)[key] == alone[key]
        assert (folder / "best.safetensors").read_bytes() == best


def test_a_restarted_and_a_thawed_server_catch_up(commands, tmp_path):
    out = tmp_path / "out"
    cluster(commands, **FOUR | {"steps": ENDLESS, "deadline": 3, "attack": "reverse", "min_f": 0, "keys": "keys"})
    commands.start("keys", "job.yaml").succeeds()
    start_workers(commands, range(3))
    servers = [start_server(commands, rank=rank) for rank in range(4)]

    def falls_behind_and_returns(leave, come_back):
        leave()
        reach(out, len(metrics(out)) + 30)
        come_back()
        seen = len(metrics(out / "server-1"))

        def in_step():
            """Under `min_f: 0` it may make a step without a worker's reply, which gives it another Adam state."""
            losses = {record["step"]: record["loss"] for record in metrics(out)}
            records = [record for record in metrics(out / "server-1")[seen + 20 :] if "caught_up" not in record]
            return any(r["drift"] < 1e-4 and r["loss"] == losses.get(r["step"]) for r in records)

        until(in_step)

    reach(out, 5)
    falls_behind_and_returns(lambda: servers[1].signal(signal.SIGSTOP), lambda: servers[1].signal(signal.SIGCONT))
    falls_behind_and_returns(servers[1].kill, lambda: servers.append(start_server(commands, "--resume", rank=1)))
    assert all("takes the others' state" in server.output for server in (servers[1], servers[-1]))
