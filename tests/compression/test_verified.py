"""Under the default rule, a compressed run ends on the same bits whoever lies, crashes or stands in."""

import random
from functools import cache

import pytest

from quorumsgd import run
from quorumsgd.errors import Interrupted
from quorumsgd.link.ef21 import Ef21Link
from quorumsgd.ps.verify import audit
from quorumsgd.ps.verify.spot_checks import SpotChecks
from tests.commands import events, metrics

JOB = {"workers": 5, "steps": 16, "model": {"hidden": 10}, "transport": "inprocess", "device": "cpu"}
CODECS = {"int8": "int8", "int4": "int4", "sign": "sign", "top_k": {"name": "top_k", "share": 0.1}}
DILOCO = {"name": "diloco", "local_steps": 2}


@pytest.fixture(autouse=True)
def seeded_draws(monkeypatch):
    monkeypatch.setattr(audit, "SECRET", random.Random(0))


@cache
def clean(codec):
    return run(JOB | {"compress": CODECS[codec]})["model_sha256"]


def banned(result):
    return [worker["rank"] for worker in result["workers"] if worker["banned"] is not None]


def stretched(gradient, step, first: int):
    """It is too short to draw an audit."""
    return gradient * 1.2 if step >= first else gradient


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("attack", ["none", "spread"])
def test_three_liars_of_five_leave_the_clean_model(codec, attack):
    result = run(JOB | {"compress": CODECS[codec], "f": 3, "attack": attack})
    assert result["model_sha256"] == clean(codec)
    assert banned(result) == ([] if attack == "none" else [0, 1, 2])


@pytest.mark.parametrize(
    "attack", ["sign_flip", "cheat", "nan", "wrong_shape", "silent", {"name": "crash", "start": 3}], ids=str
)
def test_workers_that_give_a_false_code_or_none_leave_the_clean_model(attack):
    assert run(JOB | {"compress": "int4", "f": 3, "attack": attack})["model_sha256"] == clean("int4")


def audits_skip(monkeypatch, steps):
    """In these steps nobody is drawn, and in all others everyone."""

    def verdicts(self, step, *arguments):
        monkeypatch.setattr(audit.SECRET, "random", lambda: 0.999 if step in steps else 0.0)
        return drawing(self, step, *arguments)

    drawing = SpotChecks.verdicts
    monkeypatch.setattr(SpotChecks, "verdicts", verdicts)


@pytest.mark.parametrize(
    ("codec", "attack", "by"),
    [
        ("top_k", {"name": stretched, "first": 61}, "peers"),
        ("sign", {"name": "alie", "z": 0.5, "start": 61}, "server"),
    ],
    ids=["top_k by peers", "sign with an informed liar"],
)
def test_lies_that_have_reached_the_estimates_are_undone(codec, attack, by, tmp_path, monkeypatch):
    audits_skip(monkeypatch, range(61, 65))
    job = JOB | {"compress": CODECS[codec], "steps": 74, "workers": 3}
    result = run(job | {"f": 1, "attack": attack, "audit": {"by": by}}, tmp_path)
    assert result["workers"][0]["banned"] == 65 and 4 <= result["undone_steps"] < 60  # not back to the start
    assert (result["model_sha256"], banned(result)) == (run(job)["model_sha256"], [0])


def test_diloco_under_attack_ends_on_its_clean_model():
    job = JOB | {"compress": "int4", "method": DILOCO, "steps": 6}
    attacked = run(job | {"f": 2, "attack": {"name": "spread", "start": 3}})
    assert (attacked["model_sha256"], banned(attacked)) == (run(job)["model_sha256"], [0, 1])


def test_a_resumed_run_undoes_the_lies_from_before_it_was_interrupted(tmp_path, monkeypatch):
    def interrupted_at_step_6(self, tasks, replies):
        if any(task.step == 6 for task in tasks.values()):
            raise Interrupted("in mid-round")
        return receive(self, tasks, replies)

    audits_skip(monkeypatch, range(3, 7))
    job, receive = JOB | {"compress": "int4", "f": 2, "attack": {"name": stretched, "first": 3}}, Ef21Link.receive
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Ef21Link, "receive", interrupted_at_step_6)
        run(job, tmp_path)
    assert len(metrics(tmp_path)) == 5 and not events(tmp_path, "banned")
    resumed = run(job, tmp_path, resume=True)
    assert (resumed["model_sha256"], banned(resumed)) == (clean("int4"), [0, 1])


def test_standing_in_costs_one_whole_estimate_for_each_shard(tmp_path):
    run(JOB | {"compress": "int4", "f": 3, "attack": {"name": "crash", "start": 3}}, tmp_path)
    whole, code = 4 * 760, 12 * 34  # 64 x 10 + 10 + 10 x 10 + 10 parameters fill 12 blocks
    records = metrics(tmp_path)
    assert {record["bytes_received"] for record in records} == {5 * code}
    assert 3 * whole < records[2]["bytes_sent"] < 4 * whole
    # Each of the two that are left gets the model's code once, and lists of the shards that it keeps.
    assert all(2 * code <= record["bytes_sent"] <= 2 * code + 5 * 16 for record in records[3:])


@pytest.mark.parametrize(
    ("transport", "attack", "by"),
    [("grpc", {"name": "spread", "start": 3}, "peers"), ("rpc", {"name": "crash", "start": 3}, "server")],
)
def test_over_a_network(transport, attack, by):
    job = JOB | {"compress": "int4", "workers": 3, "steps": 14}
    result = run(job | {"transport": transport, "f": 1, "attack": attack, "audit": {"by": by}})
    assert result["model_sha256"] == run(job)["model_sha256"]
    assert not any(worker["rejected"] or worker["banned"] for worker in result["workers"][1:])
