import math

import numpy as np
import pytest
import torch

from quorumsgd import QuorumError, aggregate, register_rule

ROWS = torch.arange(20.0).view(10, 2)


def with_nan(count):
    rows = ROWS.clone()
    rows[:count, 1] = math.nan
    return rows


@pytest.mark.parametrize(
    ("rows", "rule", "options", "message"),
    [
        ([[1, 2], [3]], "median", {}, "row 1 has shape"),
        ([], "median", {}, "no rows"),
        (torch.empty(0, 3), "median", {}, r"shape \(0, 3\)"),
        (torch.ones(3), "median", {}, r"shape \(n, d\)"),
        ("rows", "median", {}, "not a tensor"),
        (ROWS.to_sparse(), "median", {}, "not a dense tensor"),
        (ROWS.to(torch.complex64), "median", {}, "complex64"),
        (ROWS, "median", {"f": -1}, "f cannot be -1"),
        (ROWS, "median", {"f": 1.5}, "whole number"),
        (ROWS, "bulyan", {"f": 2}, r"bulyan with f=2 needs at least 11 rows \(4f \+ 3\), but n is 10"),
        (ROWS, "bucketing+krum", {"f": 2}, "needs at least 13 rows"),
        (ROWS, "krun", {}, "Did you mean krum"),
        (ROWS, "flag", {"lamda": 1}, "Did you mean lambda"),
        (ROWS, "flag", {"lambda": 1, "lambda_": 1}, "given twice"),
        (ROWS, "flag", {"r": 0}, "rule.r cannot be 0"),
        (ROWS, "median", {"root": [1, 1]}, "no option 'root'"),
        (ROWS, "arc+caf", {"z": 1}, "no option 'z'"),
        (ROWS, "multi_krum", {"f": 1, "m": 10}, "Set m from 1 to 9"),
        (ROWS, "monna", {"pivot": 10}, "Set pivot from -10 to 9"),
        (ROWS, "nnm", {}, "End the chain in a rule"),
        (ROWS, "median+krum", {}, "must come last"),
        (ROWS, "fltrust", {}, "Pass root"),
        (with_nan(3), "median", {"f": 2}, "3 of 10 rows that are non-finite"),
        (with_nan(1), "krum", {}, "1 of 10 rows that are non-finite"),
        (with_nan(10), "average", {}, "at least one finite row"),
        (torch.ones(60, 2), "mda", {"f": 12}, "Use caf or multi_krum"),
        (torch.ones(60, 2), "smea", {"f": 12}, "Use caf or multi_krum"),
        (torch.ones(1000, 2), "smea", {"f": 2}, "Use caf or multi_krum"),
    ],
)
def test_one_clear_error(rows, rule, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        aggregate(rows, rule, **options)
    assert isinstance(caught.value, QuorumError)


def test_average_drops_any_number_of_non_finite_rows():
    assert aggregate(with_nan(9), "average").tolist() == [18, 19]


def test_rows_may_be_arrays_lists_or_tensors_that_need_a_gradient():
    array = ROWS.numpy()
    frozen = array.copy()
    frozen.flags.writeable = False
    forms = [array, array[::-1], frozen, array.astype(">f4"), list(array), tuple(ROWS), ROWS.tolist(), ROWS.long()]
    for rows in (*forms, ROWS.clone().requires_grad_()):
        assert aggregate(rows, "Trimmed-Mean", f=np.int64(1)).tolist() == [9, 10]


def test_a_chain_takes_options_by_keyword_or_as_a_list():
    assert aggregate(ROWS, "bucketing+median", size=10).tolist() == [9, 10]
    assert aggregate(ROWS, [{"name": "bucketing", "size": 10}, "median"]).tolist() == [9, 10]


def test_a_registered_rule_gets_options_a_bound_and_finite_rows_of_its_own():
    @register_rule("top_scaled", min_rows=lambda f: 3 * f + 1)
    def top_scaled(rows, f, scale: float = 1.0):
        return rows.mul_(scale).amin(dim=0) + f

    rows = with_nan(1)
    assert aggregate(rows, "top_scaled", f=2, scale="2").tolist() == [5, 7]  # row (2, 3), doubled, plus the f left
    assert rows[1].tolist() == [2, 3]
    with pytest.raises(ValueError, match="needs at least 13 rows"):
        aggregate(ROWS, "top_scaled", f=4)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda rows: rows, r"returned shape \(10, 2\)"),
        (lambda rows: rows[0] / 0, "NaN or Inf"),
        (lambda rows: rows[99], r"failed with IndexError.*test_bad_input.py, line"),
    ],
)
def test_a_faulty_rule_of_the_users_is_named(rule, message):
    with pytest.raises(ValueError, match=message):
        aggregate(ROWS, rule)


def test_a_built_in_rule_cannot_be_replaced():
    with pytest.raises(ValueError, match="taken by median"):
        register_rule("Median")(lambda rows: rows[0])
