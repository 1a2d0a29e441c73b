import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quorumsgd import aggregate
from quorumsgd.registry import RULES
from tests.aggregators.checks import sample

N, F, D = 11, 2, 70
SINGLE = [entry.name for entry in RULES.entries() if entry.built_in and entry.factory.kind == "rule"]
SINGLE.remove("zeno")  # it needs a model
ALL = [*SINGLE, "arc+caf", "nnm+trimmed_mean", "nnm+krum", "bucketing+median", "clipping+geometric_median"]
USES_THE_ORIGIN = ("cge", "flag", "fltrust", "sign_majority", "centered_clipping", "arc", "clipping")
USES_THE_ORIGIN += ("reputation", "scaled_caf", "guarded", "foolsgold", "flame", "signguard", "robust_lr", "lasa")
UNBOUNDED = ("average", "foolsgold", "robust_lr")
TRUSTS_A_ROW = ("monna", "condense")
seeds = st.integers(0, 10**6)


def without(*names):
    return [rule for rule in ALL if not set(rule.split("+")) & set(names)]


def run(rule, rows, **options):
    options |= {"noise": 0} if rule == "flame" else {}
    return aggregate(rows, rule, f=F, **options, **({"root": torch.ones(D)} if rule == "fltrust" else {}))


@pytest.mark.parametrize("rule", without("bucketing", *TRUSTS_A_ROW))
@given(seed=seeds, order=st.permutations(range(N)))
def test_the_order_of_rows_does_not_matter(rule, seed, order):
    rows = sample(N, D, F, seed)
    if rule == "bulyan":  # its last pick is a tie between two rows, so only the picks before it are free of order
        selected = [run(rule, each, report=True).weights > 0 for each in (rows[list(order)], rows)]
        assert (selected[0] & selected[1][list(order)]).sum() >= N - 2 * F - 1
    else:
        torch.testing.assert_close(run(rule, rows[list(order)]), run(rule, rows))


@pytest.mark.parametrize("rule", without(*USES_THE_ORIGIN))
@given(seed=seeds)
def test_moving_all_rows_moves_the_result(rule, seed):
    rows, shift = sample(N, D, F, seed), sample(1, D, 0, seed + 1)[0] * 30
    torch.testing.assert_close(run(rule, rows + shift), run(rule, rows) + shift)


@pytest.mark.parametrize("rule", without("clipping", "foolsgold"))  # both have a length of their own
@given(seed=seeds, exponent=st.sampled_from([-100, -3, 7, 100]))
def test_scaling_all_rows_scales_the_result_or_leaves_it(rule, seed, exponent):
    rows, scale = sample(N, D, F, seed).float(), 2.0**exponent
    options = {"nu": 1e-300} if rule == "geometric_median" else {}
    factor = 1 if rule in ("flag", "sign_majority", "fltrust") else scale
    torch.testing.assert_close(run(rule, rows * scale, **options) / factor, run(rule, rows, **options))


@pytest.mark.parametrize("rule", without(*UNBOUNDED))
@given(
    seed=seeds,
    victims=st.lists(st.integers(0, N - 2), max_size=F, unique=True),
    poisons=st.lists(
        st.sampled_from([math.nan, math.inf, -math.inf, 1e36, -1e36, 3e38, 0, "copy"]), min_size=F, max_size=F
    ),
    whole=st.booleans(),
)
def test_f_bad_rows_leave_a_robust_rule_near_the_honest_rows(rule, seed, victims, poisons, whole):
    rows = sample(N, D, 0, seed).float()
    bound = 3 * rows.abs().max()
    for victim, poison in zip(victims, poisons, strict=False):
        where = slice(None) if whole else seed % D
        rows[victim, where] = rows[-1, where] if poison == "copy" else poison
    before = rows.clone()
    result = run(rule, rows)
    assert result.isfinite().all()
    assert rule == "dnc" or result.abs().max() <= bound  # dnc looks along one direction, and two rows can span two
    torch.testing.assert_close(rows, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rule", ALL)
@pytest.mark.parametrize("column", [0, D - 1])
def test_a_non_finite_row_is_as_good_as_absent(rule, column):
    rows = sample(N, D, 1).float()
    spoilt = torch.cat([rows[:4], rows[:1], rows[4:]])
    spoilt[4, column] = math.nan
    root = {"root": torch.ones(D)} if rule == "fltrust" else {}
    assert torch.equal(aggregate(spoilt, rule, f=2, **root), aggregate(rows, rule, f=1, **root))


@pytest.mark.parametrize("rule", ["krum", "multi_krum", "bulyan", "aksel", "monna", "mda", "smea", "dnc", "nnm+krum"])
@given(seed=seeds)
def test_a_common_offset_changes_no_selection(rule, seed):
    rows = (sample(N, D, F, seed) * 32).round().float() / 32  # float32 holds these exactly beside 500,000
    assert torch.equal(run(rule, rows + 500_000, report=True).weights, run(rule, rows, report=True).weights)


@pytest.mark.parametrize("rule", ALL)
@pytest.mark.parametrize("value", [0.0, 0.125])
def test_equal_rows_give_a_finite_result_that_is_not_a_view_of_them(rule, value):
    rows = torch.full((N, D), value)
    result = run(rule, rows)
    assert result.isfinite().all()
    if rule not in ("flag", "sign_majority", "fltrust"):
        torch.testing.assert_close(result, rows[0])
    result += 1
    assert (rows == value).all()


@pytest.mark.parametrize("rule", without(*UNBOUNDED))
def test_a_float64_row_too_large_to_square_does_no_harm(rule):
    rows = sample(N, D, 0)
    rows[2] = 1.7e308
    assert run(rule, rows).abs().max() < 20


@pytest.mark.parametrize("rule", ALL)
def test_every_rule_reports_on_every_row(rule):
    rows = sample(N, D, 0).float()
    rows[5] = -50 * rows[5].flip(0)
    vector, weights, scores = run(rule, rows, report=True)
    assert scores.shape == (N,) and (rule in ("flag", "foolsgold", "flame", "fldetector") or scores.argmax() == 5)
    if weights is not None and rule not in (
        "bulyan",
        "fltrust",
        "scaled_caf",
        "guarded",
        "lasa",
        "fldetector",
    ):  # their weights are not factors
        torch.testing.assert_close((weights @ rows.double()).float(), vector)
