"""f finite rows of any size, from the smallest number of a dtype to its largest, must not carry a rule away."""

import zlib

import numpy as np
import pytest
import torch

from quorumsgd import aggregate
from quorumsgd.aggregators.base import Context
from quorumsgd.aggregators.chain import Chain
from quorumsgd.config.plugin import Plugin
from quorumsgd.registry import RULES

pytestmark = pytest.mark.filterwarnings("error")  # numpy only warns of an overflow

BUILT_IN = [entry for entry in RULES.entries() if entry.built_in]
ROBUST = [entry.name for entry in BUILT_IN if entry.factory.kind == "rule" and not entry.factory.is_plain_mean]
BEFORE = [entry.name for entry in BUILT_IN if entry.factory.kind == "pre-aggregator"]
SHUFFLE_BREAKS = {"bucketing+reputation", "bucketing+monna", "bucketing+condense"}  # they must know who is who
SHUFFLE_BREAKS |= {"bucketing+foolsgold", "bucketing+fldetector"}
CHAINS = [name for name in (f"{before}+{rule}" for before in BEFORE for rule in ROBUST) if name not in SHUFFLE_BREAKS]
F, D = 2, 6


def magnitude(rng, dtype):
    """Draw any size, and often one near a limit: where a value, a square or a fourth power overflows or vanishes."""
    info = torch.finfo(dtype)
    smallest = info.tiny * info.eps
    if rng.random() < 0.3:
        return 2.0 ** rng.uniform(np.log2(smallest), np.log2(info.max))
    limit = [info.max, info.max**0.5, info.max**0.5, info.max**0.25, info.tiny**0.5, info.tiny][rng.integers(6)]
    return min(limit * 2.0 ** rng.uniform(-8, 2), info.max)


def spoilt(rng, honest):
    """Put up to F rows of any size in place of honest ones. The last row, which some rules trust, stays."""
    rows, (n, d) = honest.clone(), honest.shape
    size = magnitude(rng, rows.dtype)
    for victim in rng.choice(n - 1, rng.integers(1, F + 1), replace=False):
        size = size if rng.random() < 0.6 else magnitude(rng, rows.dtype)
        shape = [np.ones(d), rng.choice([-1.0, 1.0], d), rng.uniform(-1, 1, d)][rng.integers(3)]
        columns = slice(None) if rng.random() < 0.7 else rng.integers(2)
        rows[victim, columns] = torch.from_numpy(rng.choice([-1, 1]) * size * shape).to(rows.dtype)[columns]
    return rows


def is_within_bound(name, vector, honest):
    """Most rules stay by the honest mean. Those that see only lengths or directions stay as short as they claim."""
    stages = set(name.split("+"))
    longest, offset = honest.norm(dim=1).max(), vector - honest.mean(dim=0)
    if stages & {"foolsgold", "robust_lr", "fldetector"}:  # their papers claim no bound
        return vector.isfinite().all()
    if "sign_majority" in stages:
        return (vector == 1).all()
    if "flag" in stages:
        return vector.norm() <= 2  # n / r, and r is over n / 2
    if "dnc" in stages:  # see the test of absurdly long rows
        return vector.norm() <= 1e6 * longest
    if stages & {"flame", "lasa", "signguard", "zeno"}:
        return vector.norm() <= 1.25 * longest
    if stages & {"cge", "fltrust", "centered_clipping"}:
        return vector.norm() <= 1.001 * longest
    return offset.norm() <= (longest if stages & {"arc", "clipping", "reputation", "nnm"} else longest / 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
@pytest.mark.parametrize("name", ROBUST + CHAINS)
def test_f_finite_rows_of_any_size_leave_a_rule_within_its_bound(name, dtype):
    chain, rng, state = Chain.build([Plugin(name)], F), np.random.default_rng(zlib.crc32(name.encode())), {}
    n = max(7, chain.min_rows(F))
    for step in range(100 if name in ROBUST else 12):  # on one state, so that a rule's memory must survive them too
        honest = torch.from_numpy(rng.uniform(0.45, 0.55, (n, D))).to(dtype)
        context = Context(step, state, root=honest.mean(dim=0), loss_after=lambda row, _: float((row - 0.5).norm()))
        result = chain(spoilt(rng, honest), F, context)
        state = result.state
        assert all(kept.isfinite().all() for kept in state.values()), f"step {step}"
        assert is_within_bound(name, result.vector, honest), f"step {step}: {result.vector}"


def ones(n=7, d=D):
    return torch.ones(n, d, dtype=torch.float64)


@pytest.mark.parametrize("far", [(1e200, 1), (1e200, -1.7e308), (1e30, 1e12), (1e140, 1e7)])
def test_dnc_drops_absurdly_long_rows_even_if_one_hides_behind_the_other(far):
    rows = ones()
    rows[0], rows[1] = far
    assert aggregate(rows, "dnc", f=2).tolist() == pytest.approx([1] * D)


def test_dnc_drops_an_absurdly_long_row_whose_long_column_it_did_not_draw():
    rows = ones(d=1000)
    rows[0, 500] = 1e30
    vector, weights, scores = aggregate(rows, "dnc", f=1, coordinates=1, report=True)
    assert vector.max() == pytest.approx(1) and weights[0] == 0 and scores[0] == np.inf


@pytest.mark.parametrize("rule", ["krum", "bulyan", "caf", "smea"])
def test_squared_distances_that_fit_in_float64_but_whose_sum_does_not(rule):
    rows = ones(n=11, d=1)
    rows[0] = 1.3e154  # its square is 1.69e308
    assert aggregate(rows, rule, f=2).item() == pytest.approx(1)


@pytest.mark.parametrize("rule", ["flag", "fltrust"])
def test_a_row_whose_squares_underflow_counts_as_zero(rule):
    # Only the first square is not rounded to 0, so the row seems 68 times shorter than it is.
    rows, root = ones(d=10_000), {"root": torch.ones(10_000)} if rule == "fltrust" else {}
    rows[0] = 0
    expected = aggregate(rows, rule, f=1, **root)
    rows[0], rows[0, 0] = 1.5e-162, 2e-162
    torch.testing.assert_close(aggregate(rows, rule, f=1, **root), expected)


def test_a_change_whose_squares_underflow_has_no_cosine():
    chain, rows = Chain.build([Plugin("reputation")], 1), ones(d=2000)
    state = chain(0 * rows, 1, Context()).state
    rows[0], rows[0, 0] = 1.5e-162, 2e-162
    assert not chain(rows, 1, Context(state=state)).state["cosines"][0].any()
