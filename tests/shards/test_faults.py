"""Shards that die, and workers that treat the shards unequally."""

import os
import signal
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

from quorumsgd.launch import build_shard
from quorumsgd.link.piecework import GET, Piecework
from quorumsgd.messages import ROW, error_reply
from quorumsgd.ps.shards.keeper import Keeper
from tests.commands import events, metrics, reach, summary, until
from tests.runs.jobs import ENDLESS, start_server, start_workers
from tests.shards.jobs import JOB, assert_same_to_rounding, on_one_server, sharded


def die_once(deaths):
    """`deaths` has a shard, an order and a step for each."""

    def dying(order, name):
        def carried_out(keeper, **arguments):
            report, death = order(keeper, **arguments), (keeper.owner, name, arguments["step"])
            mark = "-".join(map(str, death))
            if death in deaths and not os.path.exists(mark):
                open(mark, "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            return report

        carried_out.__name__ = name
        return carried_out

    from quorumsgd.ps.shards import crew

    for name in {name for _, name, _ in deaths}:
        crew.ORDERS[name] = dying(getattr(Keeper, name), name)
        setattr(Keeper, name, crew.ORDERS[name])


@pytest.mark.parametrize(
    "keys", [{"optimizer": "adam"}, {"rule": "krum", "workers": 5, "transport": "grpc"}], ids=["verified", "rule"]
)
def test_killed_shards_come_back_and_the_model_has_the_same_bits(commands, tmp_path, keys):
    job = JOB | {"shards": 3, "f": 1, "checkpoint_every": 5} | keys
    deaths = {(1, "spread", 3), (2, "update", 8), (0, "reduce", 12)}
    command = sharded(commands, job, prelude=partial(die_once, deaths)).succeeds()
    out = tmp_path / "out"
    assert [event["step"] for event in events(out, "shard_lost")] == [3, 8]
    assert "the run goes on after step 5" in command.output and "resuming after step" in command.output
    assert [record["step"] for record in metrics(out)] == list(range(1, 15))
    assert summary(out)["model_sha256"] == on_one_server(job, tmp_path)["model_sha256"]


def treat_a_shard_badly(misdeed):
    """Worker 0 does it to shard 1, and is sound to shard 0."""
    handle = Piecework.handle

    def unequal(worker, server, request):
        answer = handle(worker, server, request)
        if worker.rank or server != 1 or GET not in request.values or request.step < 3:
            return answer
        if misdeed == "silent":
            time.sleep(1000)
        if misdeed == "refuses":
            return error_reply(request, "no")
        row = answer.tensors[ROW]
        return replace(answer, tensors={ROW: {"lies": row * 1.001, "short": row[1:]}[misdeed]})

    Piecework.handle = unequal


@pytest.mark.parametrize("misdeed", ["lies", "short", "silent"])
def test_a_worker_that_wrongs_one_shard_changes_no_bit(commands, tmp_path, misdeed):
    job = JOB | {"shards": 2, "f": 1, "steps": 8}
    sharded(commands, job, prelude=partial(treat_a_shard_badly, misdeed)).succeeds()
    out = tmp_path / "out"
    assert summary(out)["model_sha256"] == on_one_server(job, tmp_path)["model_sha256"]
    assert events(out, {"lies": "banned", "short": "rejected", "silent": "late"}[misdeed], 0)


def test_under_a_rule_no_shard_counts_a_reply_that_one_of_them_lacks(commands, tmp_path):
    job = JOB | {"shards": 2, "f": 1, "workers": 4, "rule": "median", "steps": 6}
    sharded(commands, job, prelude=partial(treat_a_shard_badly, "refuses")).succeeds()
    assert [record["replies"] for record in metrics(tmp_path / "out")] == [4, 4, 3, 3, 3, 3]
    on_one_server(job, tmp_path, attack={"name": "crash", "start": 3})
    assert_same_to_rounding(tmp_path / "out", tmp_path)


def test_shards_with_folders_of_their_own_save_at_a_signal_and_hand_their_parts_to_more_shards(commands, tmp_path):
    job = JOB | {"workers": 2, "f": 1, "steps": ENDLESS, "optimizer": "adam"}

    def start_all(shards, steps):
        commands.config(**job | {"steps": steps}, shards=shards, cluster={"master": commands.addresses(1)[0]})
        others = [
            commands.start("server", "job.yaml", "--rank", rank, "--out", f"host-{rank}", "--resume")
            for rank in range(1, shards)
        ]
        return [start_server(commands, "--resume"), *others], start_workers(commands, range(2), "--no-copy")

    shards, workers = start_all(2, ENDLESS)
    reach(tmp_path / "out", 3)
    for shard in reversed(shards):
        shard.signal(signal.SIGTERM)
    assert [shard.wait() for shard in shards] == [130, 130]
    for worker in workers:
        worker.kill()
    steps = len(metrics(tmp_path / "out"))
    shards, workers = start_all(3, steps + 2)
    for command in (*shards, *workers):
        command.succeeds()
    assert f"resuming after step {steps}." in shards[0].output
    assert summary(tmp_path / "out")["model_sha256"] == on_one_server(job, tmp_path, steps=steps + 2)["model_sha256"]


def start_from_other_weights():
    """As on a host whose torch draws them otherwise."""
    columns_of = build_shard._columns_of

    def shifted(whole, stripe):
        learner = columns_of(whole, stripe)
        learner.subtract(torch.ones(learner.size))
        return learner

    build_shard._columns_of = shifted


@pytest.mark.parametrize("transport", ["rpc", "grpc"])
def test_a_shard_that_would_train_otherwise_is_refused_and_all_start_from_the_first_ones_weights(
    commands, tmp_path, transport
):
    job = JOB | {"workers": 1, "steps": 3, "schedule": "cosine", "transport": transport}
    commands.config(**job, shards=2, cluster={"servers": commands.addresses(2), "workers": commands.addresses(1)})
    commands.start("keys", "job.yaml", "--out", "keys").succeeds()
    keys = "--set", "keys=keys"
    first = start_server(commands, *keys)
    wrong = start_server(commands, *keys, "--set", "optimizer.lr=0.5", "--set", "steps=2", rank=1)
    assert wrong.wait() == 2 and "optimizer.lr is" in wrong.output and "steps is" in wrong.output
    start_server(commands, *keys, rank=1, prelude=start_from_other_weights)
    start_workers(commands, [0], *keys, "--no-copy")
    first.succeeds()
    assert summary(tmp_path / "out")["model_sha256"] == on_one_server(job, tmp_path)["model_sha256"]


def test_a_shard_that_comes_back_with_the_wrong_folder_is_waited_for(commands, tmp_path):
    job = JOB | {"workers": 1, "steps": 4, "checkpoint_every": 2, "isolate": False}
    commands.config(**job, shards=2, cluster={"servers": commands.addresses(2), "workers": commands.addresses(1)})

    def start_second(out, **options):
        return commands.start("server", "job.yaml", "--rank", 1, "--out", out, "--resume", **options)

    first, second = start_server(commands), start_second("own", prelude=partial(die_once, {(1, "update", 3)}))
    start_workers(commands, [0], "--no-copy")
    assert second.wait() == -signal.SIGKILL
    misplaced = start_second("typo")
    until(lambda: "start it with the earlier one" in first.output)
    assert "waits: a shard was lost" in commands.start("status", "out").succeeds().output
    misplaced.kill()
    start_second("own")
    first.succeeds()
    assert summary(tmp_path / "out")["model_sha256"] == on_one_server(job, tmp_path)["model_sha256"]
    refused = commands.start("status", "own")
    assert refused.wait() == 2 and "Name that of shard 0" in refused.output
