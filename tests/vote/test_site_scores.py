"""Sites score the model where the server has no samples, with or without a vote."""

import statistics

import pytest
import torch
from torch.utils.data import TensorDataset

from quorumsgd import run
from quorumsgd.config.load import load_config
from quorumsgd.errors import InputError
from quorumsgd.plan.prepare import prepare
from tests.commands import metrics
from tests.vote.jobs import JOB, ROWS, rows_of, weights


def without_central_test(rank):
    return (None, None) if rank is None else (TensorDataset(*rows_of(rank)), TensorDataset(*rows_of(rank, seed=1)))


def only_a_central_test(rank):
    return (None, TensorDataset(*rows_of(0, seed=1))) if rank is None else TensorDataset(*rows_of(rank))


SITES = JOB | {"data": without_central_test}


def errors(model, inputs, targets):
    return inputs @ model["weight"].T + model["bias"] - targets


@pytest.mark.parametrize("keys", [{"f": 0}, {"rule": "median"}, {}], ids=str)
def test_each_sites_scores_and_their_mean_are_those_of_the_delivered_model(keys, tmp_path):
    result = run(SITES | keys | {"metrics": "mae"}, tmp_path)
    by_site = [errors(weights(tmp_path), *rows_of(rank, seed=1)) for rank in range(5)]
    expected = [{"test_loss": each.square().mean().item(), "mae": each.abs().mean().item()} for each in by_site]
    assert [worker["scores"] for worker in result["workers"]] == [pytest.approx(each, rel=1e-5) for each in expected]
    losses = sorted(each["test_loss"] for each in expected)
    if keys.get("f", 1):
        losses[0], losses[-1] = losses[1], losses[-2]
    assert result["test_loss"] == pytest.approx(statistics.fmean(losses), rel=1e-5)
    assert result["initial"]["test_loss"] > 1.5  # the targets' variance is over 2


@pytest.mark.parametrize(("keys", "part", "count"), [({}, "test", 8), ({"validation": 0.25}, "validation", 20)])
def test_a_site_never_trains_on_the_rows_that_it_votes_on(keys, part, count):
    plan = prepare(load_config(JOB | {"data": only_a_central_test} | keys))
    for shard in (each.shard(3) for each in plan.for_each_model):
        held_out = shard.held_out[part].indices.tolist()
        assert len(held_out) == count and sorted([*held_out, *shard.indices]) == list(range(ROWS))


def test_a_site_with_test_rows_of_its_own_trains_on_all_the_others():
    assert len(prepare(load_config(SITES)).shard(3).indices) == ROWS


@pytest.mark.parametrize("keys", [{"f": 0}, {}], ids=str)
def test_the_best_model_and_the_early_stop_go_by_the_sites_validation_rows(keys, tmp_path):
    job = SITES | keys | {"validation": 0.25, "keep_best": "validation_loss", "early_stop": 3, "eval_every": 2}
    result = run(job | {"steps": 200}, tmp_path)
    scores = {record["step"]: record["validation_loss"] for record in metrics(tmp_path) if "validation_loss" in record}
    step = min(scores, key=scores.get)
    assert (result["best"]["step"], result["steps"], result["stopped_early"]) == (step, step + 6, True)

    plan, losses = prepare(load_config(job)), []
    for rank in range(5):
        rows = torch.from_numpy(plan.shard(rank).held_out["validation"].indices)
        losses.append(errors(weights(tmp_path, "best"), *rows_of(rank))[rows].square().mean().item())
    losses.sort()
    if keys.get("f", 1):
        losses[0], losses[-1] = losses[1], losses[-2]
    assert scores[step] == pytest.approx(statistics.fmean(losses), rel=1e-5)


def test_under_differential_privacy_no_score_leaves_a_site():
    job = JOB | {"f": 0, "method": "dp_fedavg", "steps": 1, "data": only_a_central_test}
    assert [worker["scores"] for worker in run(job)["workers"]] == [None] * 5
    with pytest.raises(InputError, match="under method dp_fedavg no site scores a model"):
        run(job | {"validation": 0.2})
