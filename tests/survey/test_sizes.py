"""`weigh_sites` and `epochs` on sites of unequal size."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from quorumsgd import run
from quorumsgd.aggregators.base import Context
from quorumsgd.aggregators.gross_clipping import ClippedMean
from quorumsgd.aggregators.rows import Rows
from quorumsgd.config.load import load_config
from quorumsgd.errors import InputError
from quorumsgd.plan.prepare import prepare
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.sizes import claimed_sizes

SIZES = [12, 12, 4, 2]  # each divides the batch, so that every step has a site's whole gradient
JOB = {"workers": 4, "steps": 15, "batch": 12, "transport": "inprocess", "loss": "mse", "scale_targets": False}
JOB |= {"worker_momentum": 0, "optimizer": {"name": "sgd", "lr": 0.1}, "weigh_sites": "size"}


def rows_of(rank):
    inputs = torch.randn(SIZES[rank], 2, generator=torch.Generator().manual_seed(rank))
    return inputs, inputs @ torch.tensor([[1.0], [rank - 2.0]]) + rank


def sites(rank):
    return None if rank is None else (TensorDataset(*rows_of(rank)),) * 2


def pooled():
    return (TensorDataset(*map(torch.cat, zip(*map(rows_of, range(4)), strict=True))),) * 2


def by_site(workers):
    return np.split(np.arange(sum(SIZES)), np.cumsum(SIZES)[:-1])


def line():
    model = nn.Linear(2, 1)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


def plain_loop():
    model, (inputs, targets) = line(), pooled()[0].tensors
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(JOB["steps"]):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    ("keys", "defence", "file"),
    [
        ({"data": sites}, "none", "model"),
        ({"data": sites, "rule": "average", "method": {"name": "local_sgd", "local_steps": 1}}, "none", "model"),
        ({"data": sites, "f": 1}, "voted", "plain"),
        ({"data": pooled, "split": by_site, "f": 1}, "verified", "model"),
    ],
)
def test_sites_that_are_weighed_by_size_train_as_their_pooled_rows_do(tmp_path, keys, defence, file):
    assert run(JOB | keys | {"model": line}, tmp_path)["defence"] == defence
    torch.testing.assert_close(load_file(tmp_path / f"{file}.safetensors"), plain_loop())


def test_sites_count_alike_by_default(tmp_path):
    run(JOB | {"data": sites, "model": line, "weigh_sites": "equal"}, tmp_path)
    assert (load_file(tmp_path / "model.safetensors")["bias"] - plain_loop()["bias"]).abs() > 0.2


@pytest.mark.parametrize(("claim", "weight"), [(10**15, 300), (200, 200), (-5, 1), ("many", 1), (None, 1), (True, 1)])
def test_a_liar_weighs_no_more_than_the_largest_honest_site(claim, weight):
    values = {rank: {"samples": samples} for rank, samples in {0: claim, 1: 300, 2: 300, 4: 20}.items()}
    assert claimed_sizes(Gathered(None, {}, values=values, f=1)).tolist() == [weight, 300, 300, 0, 20]


def test_a_small_site_may_be_as_much_longer_as_it_weighs_less():
    rows = Rows.of(torch.tensor([[1.0], [1.0], [-80.0]]), np.arange(3))
    context = Context(ranks=np.arange(3), sizes=np.array([40.0, 40, 1]))
    # At the weighted optimum: 40 + 40 - 80 = 0. Its radius is 81 times the second longest, so it is not cut.
    assert ClippedMean()(rows, 1, context).vector.item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("rule", ["median", "guarded", "nnm+average"])
def test_a_rule_that_cannot_weigh_is_refused(rule):
    with pytest.raises(InputError, match="weigh_sites needs a mean that can weigh .* counting every worker once"):
        prepare(load_config(JOB | {"data": sites, "f": 1, "rule": rule}))


def sized(rank, sizes: list[int]):
    return None if rank is None else TensorDataset(torch.zeros(sizes[rank], 2), torch.zeros(sizes[rank], 1))


@pytest.mark.parametrize(
    ("sizes", "keys", "steps"),
    [
        ([900, 100, 100, 100], {}, 60),  # 1,200 samples, 40 in a step, 2 epochs
        ([900, 100, 100, 100], {"f": 1}, 60),
        ([900, 100, 100, 100], {"validation": 0.5}, 30),
        ([10**5, 100, 100, 100], {"f": 1}, 66),  # the first counts as 1,000: 1,300 samples make 33 steps
    ],
)
def test_an_epoch_covers_what_the_sites_plausibly_have(sizes, keys, steps):
    data = {"name": f"{__name__}:sized", "sizes": sizes}
    job = {"workers": 4, "batch": 10, "epochs": 2, "loss": "mse", "data": data, "transport": "inprocess"}
    assert prepare(load_config(job | keys)).config.steps == steps
