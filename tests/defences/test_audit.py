"""Audits beside a named rule find liars, and a ban spends one of f for good."""

import json
import random

import pytest
import torch

from quorumsgd import run
from quorumsgd.errors import InputError, RunError
from quorumsgd.ps.verify import audit
from tests.commands import events, metrics, reach, summary
from tests.defences.claims import SMOOTH
from tests.runs.jobs import ENDLESS, cluster, start_server, start_workers

PLAIN = {"workers": 5, "f": 1, "rule": "scaled_caf", "steps": 12, "transport": "inprocess", "checkpoint_every": 0}
EVERY_REPLY = PLAIN | {"audit": 5}
METHODS = ["sgd", "sam", {"name": "local_sgd", "local_steps": 2}]


@pytest.fixture(autouse=True)
def seeded_draws(monkeypatch):
    monkeypatch.setattr(audit, "SECRET", random.Random(0))


def bans(result):
    return {worker["rank"]: worker["banned"] for worker in result["workers"] if worker["banned"] is not None}


def lies_from(gradient, step, rank, first: int = 4, factor: float = -1.0):
    return gradient * factor if step >= first + rank else gradient


def one_huge_lie(gradient, step):
    return torch.full_like(gradient, 1e15) if step == 2 else gradient


@pytest.mark.parametrize("method", [*METHODS, "sampa", "d_rr", "cd_grab"], ids=str)
def test_honest_workers_train_the_model_that_they_would_without_audits(method):
    job = PLAIN | {"method": method, "rule": "median"}
    audited = run(job | {"audit": 2})
    assert not bans(audited) and audited["model_sha256"] == run(job)["model_sha256"]


@pytest.mark.parametrize(
    "keys", [*({"method": each} for each in METHODS), {"batched": True}, {"wire": "bfloat16"}], ids=str
)
def test_a_lie_of_five_percent_is_found_and_never_reaches_the_model(keys, tmp_path):
    job = EVERY_REPLY | keys | {"rule": "average"}
    slight = run(job | {"attack": {"name": lies_from, "factor": 1.05}}, tmp_path)
    assert bans(slight) == {0: 4}
    assert [(event["step"], event["worker"]) for event in events(tmp_path, "banned")] == [(4, 0)]
    assert [record["replies"] for record in metrics(tmp_path)] == [5] * 3 + [4] * 9
    assert slight["model_sha256"] == run(job | {"attack": {"name": lies_from, "factor": -50}})["model_sha256"]


def test_a_suspect_is_audited_in_every_round_until_its_drift_bans_it(monkeypatch, tmp_path):
    draws = iter([[0]] * 4)
    monkeypatch.setattr(audit.SECRET, "sample", lambda ranks, count: next(draws, ranks[-1:]))
    job = PLAIN | {"model": SMOOTH, "attack": "within_tolerance", "audit": {"tolerance": 0.02}, "steps": 20}
    assert bans(run(job, tmp_path)).keys() == {0} and "in one direction" in events(tmp_path, "banned")[0]["detail"]


def test_a_difference_within_the_tolerance_passes():
    attack = {"name": lies_from, "factor": 1.05}
    assert not bans(run(PLAIN | {"attack": attack, "audit": {"replies": 5, "tolerance": 0.06}}))


@pytest.mark.parametrize("attack", ["label_flip", "backdoor", "alie", "mimic", "stale", "slow_flip", "pair"])
def test_attackers_are_banned_and_nobody_else(attack):
    result = run(PLAIN | {"workers": 7, "f": 2, "attackers": 1, "audit": 2, "attack": attack, "steps": 40})
    assert bans(result).keys() == {0}


def normalised(input_shape, classes):
    layers = [torch.nn.Flatten(), torch.nn.Linear(64, 16), torch.nn.BatchNorm1d(16), torch.nn.Linear(16, classes)]
    return torch.nn.Sequential(*layers)


def test_false_statistics_beside_a_true_gradient_are_found(tmp_path):
    assert bans(run(EVERY_REPLY | {"model": normalised, "attack": "poison_buffers"}, tmp_path)) == {0: 1}
    assert "its buffers" in events(tmp_path, "banned")[0]["detail"]


def test_a_ban_spends_one_of_f_and_of_min_f_and_lowers_neither(tmp_path):
    # Five workers are the fewest for f = 2, so after a ban the median can go on only if min_f is spent too.
    job = EVERY_REPLY | {"f": 2, "min_f": 2, "quorum": 5, "rule": "median", "attack": lies_from}
    result = run(job, tmp_path)
    assert bans(result) == {0: 4, 1: 5}
    assert [(r["f"], r["banned"]) for r in metrics(tmp_path)] == [(2, 0)] * 3 + [(2, 1)] + [(2, 2)] * 8
    assert (result["lowest_f"], result["steps_below_f"]) == (2, 0) and not events(tmp_path, "lowered_f")


@pytest.mark.parametrize("rule", ["scaled_caf", "trimmed_mean", "arc+caf"])
def test_once_f_are_banned_the_rule_filters_nothing(rule):
    job = EVERY_REPLY | {"attack": "reverse"}
    assert run(job | {"rule": rule})["test_loss"] == pytest.approx(run(job | {"rule": "average"})["test_loss"], 1e-5)


def test_one_huge_lie_that_no_audit_meets_does_not_stay_in_the_momentum(monkeypatch):
    monkeypatch.setattr(audit.SECRET, "sample", lambda ranks, count: ranks[-count:])
    job = PLAIN | {"audit": 1, "rule": "average", "steps": 60}
    assert run(job | {"attack": one_huge_lie})["accuracy"] > run(job)["accuracy"] - 0.03 > 0.7


def test_more_than_f_liars_stop_the_run_and_a_wider_tolerance_resumes_it(tmp_path):
    job = EVERY_REPLY | {"attackers": 2, "attack": {"name": lies_from, "factor": 1.05}}
    with pytest.raises(
        RunError, match="(?s)step 5, more than f=1 .* own result is in doubt.*worker 0: banned.*worker 1:"
    ):
        run(job, tmp_path)
    assert not (tmp_path / "summary.json").exists()
    assert bans(run(job | {"audit": {"replies": 1, "tolerance": 0.1}}, tmp_path, resume=True)) == {0: 4}


def test_a_server_whose_own_result_is_wrong_bans_nobody(monkeypatch, tmp_path):
    result = audit.Recomputer.result

    def on_another_shard(self, task):
        return result(self, task._replace(shard=(task.shard + 1) % 5))

    monkeypatch.setattr(audit.Recomputer, "result", on_another_shard)
    with pytest.raises(RunError, match="at step 1, more than f=2 .* own result is in doubt"):
        run(PLAIN | {"f": 2, "audit": 1}, tmp_path)
    assert not events(tmp_path, "banned") and not (tmp_path / "bans.json").exists()


def test_the_draw_does_not_follow_from_the_seed(monkeypatch):
    monkeypatch.undo()
    job = PLAIN | {"audit": 1, "attack": "reverse", "steps": 10}
    # A ban comes at step 1 with the chance 1/5, at step 2 with 4/25, and so on: 12 alike have a chance below 1e-8.
    assert len({bans(run(job)).get(0) for _ in range(12)}) > 1


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_a_resume_ends_with_the_same_model(method, tmp_path):
    job = PLAIN | {"audit": 1, "method": method}
    run(job | {"steps": 5}, tmp_path)
    assert run(job | {"audit": 2}, tmp_path, resume=True)["model_sha256"] == run(job)["model_sha256"]


@pytest.mark.parametrize(("before", "after"), [(0, 1), (1, 0)])
def test_a_resume_cannot_switch_audits_on_or_off(before, after, tmp_path):
    run(PLAIN | {"audit": before}, tmp_path)
    with pytest.raises(InputError, match="audit was o(n|ff) and is now o(n|ff)"):
        run(PLAIN | {"audit": after}, tmp_path, resume=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is damaged"),
        ('{"format": 3}', "has format 3"),
        ('{"format": 1, "bans": [{"worker": 5, "step": 1}]}', "of the workers 0 to 4"),
        ('{"format": 1, "bans": [{"worker": 0, "step": 1}, {"worker": 1, "step": 1}]}', "at most f=1"),
    ],
)
def test_a_list_of_bans_that_cannot_be_used_is_refused_and_nothing_is_lost(text, message, tmp_path):
    run(EVERY_REPLY, tmp_path)
    (tmp_path / "bans.json").write_text(text)
    with pytest.raises(InputError, match=message):
        run(EVERY_REPLY, tmp_path, resume=True)
    assert summary(tmp_path)["steps"] == 12


def test_a_ban_outlives_a_server_that_is_killed_before_any_checkpoint_and_shows_everywhere(commands, tmp_path):
    out = tmp_path / "out"
    cluster(commands, workers=3, f=1, audit=3, attack="reverse", steps=ENDLESS, checkpoint_every=0, deadline=60)
    liar, *_ = start_workers(commands, range(3))
    first = start_server(commands)
    reach(out, 2)
    first.kill()
    liar.kill()
    assert "worker 0 failed an audit at step 1, and is banned" in first.output
    assert json.loads((out / "bans.json").read_text())["bans"] == [{"worker": 0, "step": 1, "back_to": None}]
    second = start_server(commands, "--resume", "--set", "steps=5").succeeds()
    assert bans(summary(out)) == {0: 1} and summary(out)["workers"][0]["replies"] == 0
    assert "starting without" not in second.output
    assert "banned: 0" in second.output and "audits banned worker 0 at step 1" in second.output
    commands.start("report", "out").succeeds()
    assert "audits banned worker 0 at step 1" in (out / "report.html").read_text()


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_each_of_several_servers_bans_the_liar_and_no_honest_worker(method, tmp_path):
    servers = {"servers": 4, "f_servers": 1, "server_attack": "reverse", "agree_every": 3}
    run(PLAIN | servers | {"method": method, "audit": 2, "attack": "sign_flip", "steps": 40}, tmp_path)
    for folder in (tmp_path, tmp_path / "server-1", tmp_path / "server-2"):
        assert bans(summary(folder)).keys() == {0}


def test_over_rpc_it_trains_the_model_of_one_process(commands, tmp_path):
    job = PLAIN | {"audit": 5, "attack": "reverse", "balance_classes": True, "loaders": 1}
    commands.start("run", commands.config(**job | {"transport": "rpc"}), "--out", "out").succeeds()
    assert bans(summary(tmp_path / "out")) == {0: 1}
    assert summary(tmp_path / "out")["model_sha256"] == run(job | {"loaders": 0})["model_sha256"]


def test_a_burst_that_never_comes_is_warned_of(caplog):
    run(PLAIN | {"attack": {"name": "cheat", "burst_start": 13}})
    assert "Set attack.burst_start to 12 or less" in caplog.text
