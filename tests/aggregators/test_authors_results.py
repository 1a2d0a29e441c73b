"""The baselines give what their authors' code gave on the same rows. Each case credits that code as its `source`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from quorumsgd import Aggregator, aggregate
from quorumsgd.aggregators.fldetector_maths import hessian_times

CASES = json.loads(Path(__file__).with_name("authors_results.json").read_text())


def exact(values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("name", ["lasa_honest", "lasa_two_long_rows"])
def test_lasa(name):
    case = CASES[name]
    vector = Aggregator("lasa")(exact(case["rows"]), layers=case["shapes"])
    torch.testing.assert_close(vector, exact(case["authors_vector"]))


@pytest.mark.parametrize("name", ["signguard_0", "signguard_2"])
@pytest.mark.parametrize("share", [0.1, 1])
def test_signguard(name, share):
    case = CASES[name]
    rows = exact(case["rows"]).tile(10)  # so that every run of a tenth has the same signs
    vector, weights, _ = aggregate(rows, "signguard", f=2, share=share, report=True)
    assert weights.nonzero().flatten().tolist() == case["authors_kept"]
    torch.testing.assert_close(vector, exact(case["authors_vector"]).tile(10))


@pytest.mark.parametrize(("name", "options"), [("robust_lr_2", {"threshold": 2}), ("robust_lr_4", {})])
def test_robust_lr(name, options):
    case = CASES[name]
    vector = aggregate(exact(case["rows"]), "robust_lr", f=1, **options)
    torch.testing.assert_close(vector, exact(case["authors_vector"]))


@pytest.mark.parametrize("name", ["foolsgold_0", "foolsgold_1"])
def test_foolsgolds_weights_up_to_their_sum(name):
    rule = Aggregator("foolsgold")
    for rows, weights in zip(exact(CASES[name]["rounds"]), exact(CASES[name]["authors_weights"]), strict=True):
        rule(rows)
        torch.testing.assert_close(rule.weights, weights / weights.sum())


def test_fldetectors_product_with_the_hessian():
    case = CASES["fldetector_lbfgs"]
    product = hessian_times(exact(case["vector"]), exact(case["moves"]), exact(case["changes"]))
    torch.testing.assert_close(product, exact(case["authors_vector"]))


def test_flame_admits_whom_an_independent_implementation_does():
    case = CASES["flame_admitted"]
    weights = aggregate(exact(case["rows"]), "flame", f=3, noise=0, report=True).weights
    assert np.flatnonzero(weights).tolist() == case["authors_kept"]
