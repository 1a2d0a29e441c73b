"""Rounds that draw a few of many workers, FedProx, a server optimizer and differential privacy."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from scipy.optimize import brentq
from scipy.stats import hypergeom, norm
from torch import nn
from torch.nn.utils import parameters_to_vector

from quorumsgd import QuorumError, run
from quorumsgd.compute.privacy import epsilon
from quorumsgd.config.load import load_config
from quorumsgd.plan.prepare import prepare
from quorumsgd.plan.round_f import chances_of_more
from tests.commands import events, metrics
from tests.runs.training import with_batch_norm

HERE = {"transport": "inprocess", "device": "cpu", "checkpoint_every": 0}
TENTH = HERE | {"workers": 100, "f": 20, "batch": 8, "method": {"name": "local_sgd", "fraction": 0.1, "local_steps": 1}}


@given(st.integers(2, 10_000), st.floats(0, 0.49), st.floats(0.001, 1))
def test_the_chances_are_hypergeometric(workers, faulty_share, drawn_share):
    faulty, drawn = int(faulty_share * workers), math.ceil(drawn_share * min(workers, 300))
    expected = hypergeom.sf(np.arange(drawn + 1), workers, faulty, drawn)
    np.testing.assert_allclose(chances_of_more(workers, faulty, drawn), expected, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize(
    ("keys", "round_f", "warning"),
    [
        ({"rule": "average"}, 4, None),
        ({"rule": "median"}, 4, "2.5% of the rounds"),  # 5 would do, and ten rows allow 4
        ({"rule": "krum"}, 3, "11.0% of the rounds"),
        ({"f": 5}, 2, None),  # more than 1: 7.7%; more than 2: 0.66%
        ({"f": 4}, None, None),
        ({"round_f": 1}, 1, "63.7% of the rounds"),
    ],
)
def test_a_rounds_f_is_the_least_that_one_draw_in_a_hundred_exceeds(keys, round_f, warning, caplog):
    assert prepare(load_config(TENTH | {"audit": False} | keys)).config.round_f == round_f
    assert warning in caplog.text if warning else "of the rounds" not in caplog.text


def test_the_verified_mean_has_no_f_of_a_round_and_takes_a_draw_of_attackers_alone():
    job = TENTH | {"workers": 10, "steps": 12, "method": TENTH["method"] | {"fraction": 0.2}}
    attacked = run(job | {"f": 9, "attack": "sign_flip"})
    assert attacked["model_sha256"] == run(job | {"f": 0})["model_sha256"] and not attacked.get("steps_over_f")


def test_rounds_with_more_attackers_than_f_are_reported_also_across_a_resume(tmp_path):
    drawn = []

    def median(rows, ranks, f):
        drawn.append((int((ranks < 20).sum()), len(rows), f))
        return rows.median(dim=0).values

    job = TENTH | {"rule": median, "attack": "sign_flip", "round_f": 2, "steps": 30}
    whole, over = run(job), [step for step, (attackers, _, _) in enumerate(drawn, 1) if attackers > 2]
    assert {each[1:] for each in drawn} == {(10, 2)} and 3 < len(over) < 20
    run(job | {"steps": 15}, tmp_path)
    result = run(job, tmp_path, resume=True)
    assert [line["attackers"] for line in metrics(tmp_path)] == [each[0] for each in drawn[:30]]
    assert [event["step"] for event in events(tmp_path, "over_f")] == over
    assert (result["round_f"], result["steps_over_f"], result["steps_below_f"]) == (2, len(over), 0)
    assert result["model_sha256"] == whole["model_sha256"] and not list(tmp_path.glob("checkpoint/*/worker-*"))


@pytest.mark.parametrize("keys", [{"attack": "nan"}, {"attack": "crash"}, {"attack": "reverse", "audit": 3}])
def test_a_draw_with_too_many_faulty_workers_calls_others(keys, tmp_path):
    result = run(TENTH | keys | {"round_f": 1, "steps": 30, "rule": "median"}, tmp_path)
    assert result["status"] == "finished" and min(line["replies"] for line in metrics(tmp_path)) >= 7


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"round_f": 5}, "with round_f=5 needs 11"),
        ({"round_f": 21}, "round_f is 21, but f is 20"),
        ({"round_f": 2, "method": "sgd"}, "draws no random share"),
        ({"min_f": 5}, "a round's f is 4"),
        ({"rule": "fldetector"}, "asks only some workers"),
        ({"method": {"name": "local_sgd", "server_lr": 2, "server_optimizer": "adam"}}, "both server_lr and"),
        ({"method": "dp_fedavg", "rule": "median"}, "Set rule to average"),
        ({"method": "dp_fedavg", "model": with_batch_norm}, "cannot hide the model's buffers"),
    ],
)
def test_what_cannot_work_is_refused(keys, message):
    with pytest.raises(QuorumError, match=message):
        prepare(load_config(TENTH | {"audit": False} | keys))


def local_change(plan, model, rank, step, steps, proximal=0.0):
    own = copy.deepcopy(model)
    optimizer = torch.optim.SGD(own.parameters(), lr=0.1)
    for number in range(steps):
        images, labels = plan.shard(rank).batch(step * steps + number)
        change = parameters_to_vector(model.parameters()).detach() - parameters_to_vector(own.parameters())
        optimizer.zero_grad()
        (nn.functional.cross_entropy(own(images), labels) + proximal / 2 * change.square().sum()).backward()
        optimizer.step()
    return (parameters_to_vector(model.parameters()) - parameters_to_vector(own.parameters())).detach()


def trained(job, out):
    result, model = run(job, out), prepare(load_config(job)).learner.model
    start = parameters_to_vector(model.parameters()).detach()
    model.load_state_dict(load_file(out / "model.safetensors"))
    return result, start - parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("batched", [False, True])
def test_fedprox_with_adam_on_the_server_is_the_plain_loop(tmp_path, batched):
    server = {"name": "adam", "lr": 0.01, "eps": 1e-3}
    method = {"name": "fedprox", "local_steps": 3, "proximal": 2.0, "server_optimizer": server}
    job = HERE | {"workers": 3, "steps": 4, "method": method, "batched": batched}
    plan = prepare(load_config(job))
    model = copy.deepcopy(plan.learner.model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3)
    for step in range(4):
        mean = sum(local_change(plan, model, rank, step, 3, proximal=2.0) for rank in range(3)) / 3
        for parameter, part in zip(
            model.parameters(), mean.split([each.numel() for each in model.parameters()]), strict=True
        ):
            parameter.grad = part.view_as(parameter)
        optimizer.step()
    run(job, tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), model.state_dict(), rtol=0, atol=1e-5)


def test_the_private_sum_clips_each_worker_and_divides_by_the_expected_number(tmp_path):
    method = {"name": "dp_fedavg", "fraction": 0.5, "local_steps": 1, "clip": 0.01, "noise": 0, "secret": False}
    job = HERE | {"workers": 9, "steps": 1, "method": method}
    (result, moved), plan = trained(job, tmp_path / "exact"), prepare(load_config(job))
    changes = [local_change(plan, plan.learner.model, w["rank"], 0, 1) for w in result["workers"] if w["replies"]]
    assert min(change.norm() for change in changes) > 0.01 and result["epsilon"] is None
    torch.testing.assert_close(moved, sum(0.01 * change / change.norm() for change in changes) / 4.5, rtol=0, atol=1e-7)
    _, noisy = trained(job | {"method": method | {"noise": 3}}, tmp_path / "noisy")
    assert (noisy - moved).std() == pytest.approx(3 * 0.01 / 4.5, rel=0.05)


def test_rounds_that_draw_nobody_still_add_noise(tmp_path):
    method = {"name": "dp_fedavg", "fraction": 0.001, "noise": 2, "clip": 0.001, "secret": False}
    _, moved = trained(HERE | {"workers": 4, "steps": 1, "method": method}, tmp_path)
    assert [line["replies"] for line in metrics(tmp_path)] == [0]
    assert moved.std() == pytest.approx(2 * 0.001 / 0.004, rel=0.05)


def test_a_private_run_ends_when_no_worker_answers_any_more():
    job = HERE | {
        "workers": 6,
        "attackers": 5,
        "attack": "wrong_shape",
        "method": {"name": "dp_fedavg", "fraction": 0.3, "secret": False},
    }
    with pytest.raises(QuorumError, match="no quorum"):
        run(job | {"steps": 40})


def test_epsilon_is_the_gaussian_mechanisms_where_everyone_is_drawn():
    # 25 rounds with noise 5 are one with noise 1, whose exact curve is in Balle and Wang 2018, arXiv 1805.06530.
    exact = brentq(lambda e: norm.cdf(0.5 - e) - math.exp(e) * norm.cdf(-0.5 - e) - 1e-5, 0, 20)
    assert exact <= epsilon(1.0, 5.0, 25, 1e-5) <= exact * 1.02


@pytest.mark.parametrize("attack", ["ipm", "optimal_ipm"])
def test_attackers_that_are_drawn_alone_go_by_their_own_rows(attack):
    seen = {}

    def still(rows, ranks, step):
        if len(rows) == 1:  # or else it is an attacker's trial
            seen[step, int(ranks)] = rows[0]
        return rows.mean(dim=0) * 0

    job = TENTH | {"workers": 10, "f": 4, "steps": 8, "rule": still, "attack": attack}
    run(job | {"attackers": 0})
    clean = dict(seen)
    seen.clear()
    run(job)
    cosines = {key: round(torch.cosine_similarity(row, clean[key], dim=0).item(), 3) for key, row in seen.items()}
    assert cosines == {key: -1 if key[1] < 4 else 1 for key in clean} and -1 in cosines.values()
