"""d_rr and cd_grab."""

import logging

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from benchmarks.herding import herding_bound, reordered, unit_vectors
from quorumsgd import run
from quorumsgd.config.load import load_config
from quorumsgd.methods.cd_grab import balanced, first_state
from quorumsgd.plan.prepare import prepare
from tests.runs.training import JOB

SCALARS = np.array([[4.0, 1, 2, 7], [5, 3, 0, 6]])[:, :, None]


def test_one_pass_over_two_workers_scalars():
    assert reordered(SCALARS, 1).tolist() == [[0, 2, 3, 1], [1, 3, 2, 0]]
    assert reordered(SCALARS, 1, coordinated=False).tolist() == [[0, 2, 3, 1]] * 2


def test_the_herding_bound_falls_tenfold():
    vectors = unit_vectors(0)
    assert herding_bound(vectors, reordered(vectors, 10)) == pytest.approx(2.2392, abs=1e-4)
    assert 3 < herding_bound(vectors, reordered(vectors, 10, coordinated=False)) < 6
    assert 16 < herding_bound(vectors, np.random.default_rng(1).permuted(np.tile(np.arange(1000), (4, 1)), axis=1)) < 31


def test_a_liar_spoils_a_shared_sum_only():
    vectors = unit_vectors(0)
    with_liar = np.concatenate([vectors, np.random.default_rng(1).normal(0, 1000, (1, 1000, 16))])
    shared, own = (herding_bound(vectors, reordered(with_liar, 10, each)[:4]) for each in (True, False))
    assert own < 6 and shared > 16


@given(seed=st.integers(0, 10**6), scale=st.sampled_from([0, 1, 3e38]), ranks=st.sets(st.integers(0, 2)))
def test_whatever_comes_each_example_keeps_one_place(seed, scale, ranks):
    generator = torch.Generator().manual_seed(seed)
    state = first_state(torch.stack([torch.randperm(12, generator=generator) for _ in range(3)]), 5, True)
    before = state["order"]
    for start in (0, 4, 8):
        state = balanced(state, start, 4, {rank: scale * torch.rand(2, 5, generator=generator) for rank in ranks})
    assert state["order"].sort().values.tolist() == [list(range(12))] * 3 and not state["sums"].any()
    for absent in set(range(3)) - ranks:
        assert state["order"][absent].tolist() == before[absent, ::2].tolist() + before[absent, 1::2].tolist()[::-1]


def test_each_epoch_of_d_rr_visits_the_same_cut_shard_in_a_new_order(caplog):
    with caplog.at_level(logging.INFO, "quorumsgd"):
        plan = prepare(load_config(JOB | {"method": "d_rr"}))
    assert "cut to 256 examples, which drops 157 of 1,437" in caplog.text
    shard = plan.method.cut(plan.job, plan.shard(0))
    first, second = (np.concatenate([shard.batch_indices(8 * epoch + n) for n in range(8)]) for epoch in (0, 1))
    assert (
        len(set(first)) == 256 and set(first) == set(second) <= set(plan.shard(0).indices) and (first != second).any()
    )


def test_a_run_orders_by_the_gradients_that_plain_torch_gives(tmp_path):
    """At a rate of 0 the model stands still, so each example has one gradient for the whole epoch."""
    keys = JOB | {"method": "cd_grab", "workers": 2, "batch": 100, "optimizer": {"lr": 0}, "checkpoint_every": 6}
    keys["model"] = lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10)).double()
    run(keys | {"steps": 7}, tmp_path)
    during, after = (load_file(tmp_path / f"checkpoint/step-0000000{step}/server.safetensors") for step in (6, 7))
    plan = prepare(load_config(keys))
    model, total, fronts, backs = plan.learner.model, 0, [[], []], [[], []]
    shards = [plan.method.cut(plan.job, plan.shard(rank)) for rank in range(2)]

    def gradient(shard, place):
        images, labels = shard.samples.batch(shard.indices[[place]])
        loss = torch.nn.functional.cross_entropy(model(images.double()), labels)
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])

    for pair in during["method.order"].view(2, -1, 2).transpose(0, 1).tolist():
        for rank, (a, b) in enumerate(pair):
            difference = gradient(shards[rank], a) - gradient(shards[rank], b)
            if (total * difference).sum() > 0:
                a, b, difference = b, a, -difference
            total = total + difference
            fronts[rank].append(a)
            backs[rank].insert(0, b)
    assert after["method.order"].tolist() == [front + back for front, back in zip(fronts, backs, strict=True)]
