"""Sharded jobs in real processes, against the same jobs on one server."""

import pytest
import torch

from quorumsgd import load
from quorumsgd.config.load import load_config
from quorumsgd.errors import InputError
from quorumsgd.plan import sharding
from quorumsgd.plan.prepare import prepare
from quorumsgd.ps.shards.keeper import Keeper
from tests.commands import events, metrics, summary
from tests.shards.jobs import JOB, assert_same_to_rounding, on_one_server, sharded

NORMED = "tests.shards.jobs:normed"
ADAMW = {"name": "adamw", "lr": 0.01, "weight_decay": 0.1, "no_decay": ["bias"]}
BYTES = 4 * (65 * 600 + 601 * 10)


@pytest.mark.parametrize(
    "keys",
    [
        {"shards": 3, "attack": {"name": "alie", "start": 3}, "steps": 25},
        {"shards": 2, "attack": "nan", "transport": "grpc", "wire": "bfloat16"},
        {"shards": 3, "attack": {"name": "reverse", "start": 3}, "compress": "int4", "isolate": True},
    ],
    ids=["informed", "nan", "int4"],
)
def test_under_attack_the_default_defence_gives_the_bits_of_one_clean_server(commands, tmp_path, keys):
    job = JOB | {"f": 1} | keys
    sharded(commands, job).succeeds()
    ours = summary(tmp_path / "out")
    assert ours["model_sha256"] == on_one_server(job, tmp_path, attack="none")["model_sha256"]
    assert len(events(tmp_path / "out", "banned", 0)) == (keys["attack"] != "nan") and ours["defence"] == "verified"
    assert not any(worker["banned"] for worker in ours["workers"][1:])


@pytest.mark.parametrize(
    "keys",
    [
        {"shards": 3, "model": NORMED, "optimizer": ADAMW, "clip_grad_norm": 0.5, "weigh_sites": "size", "steps": 4},
        {"shards": 2, "f": 1, "method": {"name": "diloco", "local_steps": 2}, "compress": "int8", "steps": 4},
        {"shards": 2, "f": 1, "rule": "nnm+centered_clipping", "audit": 3, "attack": "sign_flip", "transport": "grpc"},
        {"shards": 2, "f": 1, "workers": 5, "rule": "median", "method": {"name": "fedavg", "fraction": 0.6}},
    ],
    ids=["clipped", "diloco", "rule", "drawn"],
)
def test_the_model_and_the_tallies_are_those_of_one_server(commands, tmp_path, keys):
    job = JOB | keys
    if job["model"] == NORMED:  # Adam would magnify the rounding of the first bias's gradient, which is zero
        job["optimizer"] = job["optimizer"] | {"eps": 1e-3}
    sharded(commands, job).succeeds()
    theirs = on_one_server(job, tmp_path)
    assert_same_to_rounding(tmp_path / "out", tmp_path)
    for own, other in zip(summary(tmp_path / "out")["workers"], theirs["workers"], strict=True):
        for name in ("replies", "banned", "suspicion", "weight"):
            assert own[name] == pytest.approx(other[name], abs=1e-4), name


def test_the_sites_vote_between_two_sharded_models(commands, tmp_path):
    job = JOB | {"shards": 3, "f": 1, "audit": False, "attack": "ipm", "eval_every": 7, "workers": 4}
    sharded(commands, job).succeeds()
    ours, theirs = summary(tmp_path / "out"), on_one_server(job, tmp_path)
    assert (ours["defence"], ours["chosen"], ours["vetoed_by"]) == ("voted", theirs["chosen"], theirs["vetoed_by"])
    for name in ("guarded", "plain"):
        assert_same_to_rounding(tmp_path / "out", tmp_path, name)


def test_a_resume_may_change_the_number_of_shards(commands, tmp_path):
    job, out = JOB | {"f": 1, "optimizer": ADAMW, "compress": "int4"}, tmp_path / "out"
    for steps, shards in enumerate((1, 3, 2, 1), 1):
        sharded(commands, job | {"steps": 2 * steps, "shards": shards}, "--resume").succeeds()
        if shards == 2:
            assert len(list(out.glob("**/parts/*"))) == 3 + 2  # of the two checkpoints that are kept
            commands.start("export", "out", "--step", 4, "--out", "exported").succeeds()
    assert summary(out)["model_sha256"] == on_one_server(job, tmp_path, steps=8)["model_sha256"]
    assert [record["step"] for record in metrics(out)] == list(range(1, 9))
    assert len(list(out.glob("**/parts/*"))) == 2  # of step 6
    on_one_server(job, tmp_path / "early", steps=4)
    earlier, expected = (load(tmp_path / name).state_dict() for name in ("exported", "early/whole"))
    torch.testing.assert_close(earlier, expected, rtol=0, atol=0)


def test_a_damaged_part_is_named_and_nothing_is_overwritten(commands, tmp_path):
    job = JOB | {"shards": 2, "steps": 2}
    sharded(commands, job).succeeds()
    (part,) = (tmp_path / "out/server-1/parts").iterdir()
    sound = part.read_bytes()
    part.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    refused = sharded(commands, job | {"steps": 4}, "--resume")
    assert refused.wait() == 2 and f"copy server-1/parts/{part.name}" in refused.output
    part.write_bytes(sound)
    sharded(commands, job | {"steps": 4}, "--resume").succeeds()
    assert summary(tmp_path / "out")["model_sha256"] == on_one_server(job, tmp_path, steps=4)["model_sha256"]


def count_what_each_spread_sends():
    """Also take this small model for a large one."""
    sharding.LARGE_MODEL_BYTES, spread = 0, Keeper.spread

    def counted(*arguments, **more):
        report = spread(*arguments, **more)
        print(f"spread {report.facts['sent']}", flush=True)
        return report

    Keeper.spread = counted


def test_a_lone_server_adds_a_large_models_rows_up_as_they_come_and_sends_the_next_model_meanwhile(commands, tmp_path):
    job = JOB | {"f": 1, "optimizer": ADAMW, "audit": {"by": "server"}}
    command = sharded(commands, job, prelude=count_what_each_spread_sends).succeeds()
    assert summary(tmp_path / "out")["model_sha256"] == on_one_server(job, tmp_path)["model_sha256"]
    sent = [int(line.split()[1]) for line in command.output.splitlines() if line.startswith("spread ")]
    # Of 11 pieces, at most the last 3 are summed after a worker's last request.
    assert sent[:2] == [3 * BYTES] * 2 and max(sent[2:]) <= 3 * BYTES * 3 / 10 and len(sent) == 14
    total = sum(record["bytes_sent"] for record in metrics(tmp_path / "out"))
    assert 14 * 3 * BYTES <= total < 15 * 3 * BYTES  # so each guess was right


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"transport": "inprocess"}, "Set transport to rpc or grpc, or set shards to 1"),
        ({"servers": 3}, "shards needs a single server, but servers is 3"),
        ({"method": "sam"}, "method is sam: its server works on whole updates"),
        ({"rule": "fltrust"}, "rule is fltrust: it needs a server's trusted gradient"),
        ({"compress": "top_k"}, "its code depends on the whole update"),
        ({"optimizer": "adafactor"}, "it may look at a whole layer at once"),
        ({"shards": 8}, "the model trains only 1,810.\nSet shards to 7 or less"),
        ({"rule": "centered_clipping", "f": 1, "attack": "alie"}, "Set shards to 1, which gives the same result"),
        ({"transport": "grpc", "cluster": {"servers": ["a:1"]}}, "shards is 2, but cluster.servers lists 1"),
    ],
)
def test_check_says_what_shards_do_not_combine_with(keys, words):
    with pytest.raises(InputError) as refusal:
        prepare(load_config({"shards": 2} | keys))
    assert words in str(refusal.value)
