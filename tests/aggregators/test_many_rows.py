"""Above 128 rows the filter iterates for its top direction. The references take a whole SVD."""

import numpy as np
import pytest
import torch

from quorumsgd import aggregate
from quorumsgd.aggregators.lanczos import top_eigenpair
from tests.aggregators import reference


def attacked(kind, n=150, f=20, d=60):
    x = np.random.default_rng(0).standard_normal((n, d)) + 0.5
    if kind == "reversed":
        x[:f] *= -10
    elif kind == "equal and near":
        x[:f] = x[f:].mean(axis=0) + x[f:].std(axis=0)
    elif kind == "of all sizes":
        x[:f] *= np.logspace(1, 100, f)[:, None]
    return x


@pytest.mark.parametrize("kind", ["honest", "reversed", "equal and near", "of all sizes"])
@pytest.mark.parametrize("rule", ["caf", "scaled_caf"])
def test_the_filter_agrees_with_its_definition(rule, kind):
    x = attacked(kind)
    np.testing.assert_allclose(aggregate(x, rule, f=20), getattr(reference, rule)(x, 20), rtol=0, atol=1e-8)


@pytest.mark.parametrize("scale", [1e-120, 1e120])
def test_the_filter_does_not_depend_on_the_unit(scale):
    x = attacked("reversed")
    np.testing.assert_allclose(aggregate(x * scale, "caf", f=20) / scale, aggregate(x, "caf", f=20), rtol=0, atol=1e-8)


def test_equal_rows_have_no_direction():
    assert aggregate(torch.full((256, 3), 2.0), "caf", f=20).tolist() == [2, 2, 2]


@pytest.mark.parametrize("values", [[5.0], [0, 0, 3.0], [*np.linspace(0, 1, 99), 1.001]], ids=len)
def test_the_top_eigenpair_of_a_diagonal_matrix_is_its_last_axis(values):
    value, vector = top_eigenpair(lambda each: values * each, np.ones(len(values)))
    assert value == pytest.approx(values[-1], rel=1e-12)
    np.testing.assert_allclose(np.abs(vector), np.eye(len(values))[-1], atol=1e-7)
