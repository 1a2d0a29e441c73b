import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quorumsgd import aggregate
from quorumsgd.registry import RULES
from tests.aggregators import reference
from tests.aggregators.checks import sample
from tests.aggregators.reference_baselines import BASELINES

CASES = [
    *[(name, {}) for name in ("average", "median", "trimmed_mean", "meamed", "phocas", "sign_majority", "krum")],
    *[(name, {}) for name in ("multi_krum", "aksel", "cge", "monna", "mda", "smea", "dnc", "bulyan", "caf", "flag")],
    *[(name, {}) for name in ("geometric_median", "centered_clipping", "arc+caf", "nnm+trimmed_mean", "nnm+krum")],
    *[(name, {}) for name in ("clipping+median", "arc+nnm+meamed", "arc+bulyan", "nnm+cge", "arc+dnc", "arc+flag")],
    *[(name, {}) for name in ("reputation", "scaled_caf", "nnm+scaled_caf", "guarded")],
    ("scaled_caf", {"clip": 0.5, "trim": 2}),
    ("multi_krum", {"m": 2}),
    ("flag", {"r": 3, "lambda_": 1.0}),
    ("flag", {"r": 2, "scale": "median_norm", "iterations": 2}),
    ("centered_clipping", {"tau": 3.0, "iterations": 3}),
]


def assert_agrees(rule, rows, f, tolerance, **options):
    expected = reference.chain(rule, rows.double().numpy(), f, **options)
    result = aggregate(rows, rule, f=f, **options)
    assert result.dtype == rows.dtype
    np.testing.assert_allclose(
        result.double().numpy(), expected, rtol=0, atol=tolerance * max(1e-3, abs(expected).max())
    )


def test_every_rule_has_a_reference():
    drawn_at_random = {"bucketing", "condense"}  # see test_known_answers
    names = {entry.name for entry in RULES.entries() if entry.built_in} - drawn_at_random
    assert names <= {stage for rule, _ in CASES for stage in rule.split("+")} | {"fltrust", *BASELINES}


@pytest.mark.parametrize(("rule", "options"), CASES)
@pytest.mark.parametrize(("n", "d", "f"), [(3, 5, 0), (8, 64, 1), (11, 203, 2)])
def test_each_dtype_agrees(rule, options, n, d, f):
    for dtype, tolerance in (
        (torch.float64, 1e-7),
        (torch.float32, 1e-5),
        (torch.float16, 2e-3),
        (torch.bfloat16, 1e-2),
    ):
        assert_agrees(rule, sample(n, d, f).to(dtype), f, tolerance, **options)


@pytest.mark.parametrize("rule", sorted({rule for rule, _ in CASES if "flag" not in rule}))
def test_one_column_agrees(rule):
    assert_agrees(rule, sample(7, 1, 1), 1, 1e-5)


@pytest.mark.parametrize(
    "rule", ["median", "multi_krum", "geometric_median", "flag", "arc+caf", "nnm+trimmed_mean", "aksel", "scaled_caf"]
)
def test_long_rows_agree_in_any_layout(rule):
    rows = sample(7, 330_001, 1).float()  # several spans and blocks, and a tail
    for layout in (rows, rows.T.contiguous().T, rows.repeat_interleave(2, dim=1)[:, ::2], rows.repeat(2, 1)[::2]):
        assert_agrees(rule, layout, 1, 1e-5)


@pytest.mark.parametrize(
    "rule", ["median", "trimmed_mean", "meamed", "cge", "centered_clipping", "dnc", "monna", "scaled_caf"]
)
def test_a_thousand_rows_agree(rule):
    assert_agrees(rule, sample(1000, 9, 100).float(), 100, 1e-5)


@pytest.mark.parametrize("rule", ["krum", "bulyan", "arc+caf", "nnm+median", "geometric_median", "flag", "mda"])
def test_a_thousand_rows_leave_out_the_far_ones(rule):
    rows = 1 + torch.randn(1000, 8, generator=torch.Generator().manual_seed(0)) / 100
    rows[:2] = -1e6
    result = aggregate(rows, rule, f=2)
    assert (result / result.mean() - 1).abs().max() < 0.05 and 0.5 < result.mean() < 1.05


@pytest.mark.parametrize(
    "rule", ["median", "meamed", "phocas", "krum", "multi_krum", "bulyan", "aksel", "cge", "monna", "mda"]
)
@given(seed=st.integers(0, 10**6), size=st.sampled_from([(7, 1), (8, 1), (11, 2)]), d=st.sampled_from([1, 2, 70]))
def test_ties_are_settled_as_defined(rule, seed, size, d):
    rows = torch.from_numpy(np.random.default_rng(seed).integers(-2, 3, (size[0], d))).float()
    assert_agrees(rule, rows, size[1], 1e-6)


@pytest.mark.parametrize(
    "rule", ["krum", "bulyan", "geometric_median", "caf", "flag", "arc+caf", "nnm+median", "smea", "scaled_caf"]
)
@pytest.mark.parametrize("far", [1e4, 1e12, 1e36])
def test_far_rows_are_ordinary_rows(rule, far):
    rows = sample(11, 70, 0).float()
    rows[3] *= far
    rows[6] = -far / 3
    assert_agrees(rule, rows, 2, 1e-5)


def test_fltrust_agrees():
    rows, root = sample(9, 70, 2).float(), sample(10, 70, 0)[0].numpy()
    rows[0] *= 1e35
    assert_agrees("fltrust", rows, 2, 1e-5, root=root)
