"""The rules with state against their references, step after step, while workers come and go and f changes."""

import numpy as np
import pytest
import torch

from quorumsgd.config.plugin import Plugin
from quorumsgd.registry import RULES
from tests.aggregators import reference_over_time as reference
from tests.aggregators.checks import ATTACKERS, assert_follows, echo, nobody, rounds


def contrary(rows, step, rng):
    """From changing against the others to barely with them."""
    rows[ATTACKERS] *= np.array([[-1], [-0.02], [0.02]])
    rows[ATTACKERS] += 0.2 * rng.normal(size=rows[ATTACKERS].shape)


def shifted(rows, step, rng):
    """Off the hull together, by more and more, and then not at all."""
    rows[ATTACKERS] += 0.03 * step * (step < 40)


def shifted_and_long(rows, step, rng):
    """The long row uses up part of the credit that f workers can lose, and later the echo uses up the rest."""
    rows[ATTACKERS] += 0.8
    rows[0] *= 6
    if step > 30:
        rows[[2, 3]] = rows[5] + 0.01 * rng.normal(size=rows[[2, 3]].shape)


def stuck(rows, step, rng):
    """A row that has not changed has no cosine with any other."""
    rows[1] = 0.3
    rows[4] = np.cos(step // 3 + np.arange(rows.shape[1]))


def assert_same_memory(state, expected):
    """Blame below 1 and most cosines leave no trace in the output, so they are compared as well."""
    workers = range(len(state["blame"]))
    cosines = [[expected.mean_cosine(a, b) for b in workers] for a in workers]
    np.testing.assert_allclose(state["cosines"], cosines, rtol=0, atol=1e-9)
    np.testing.assert_allclose(state["blame"], [expected.mean_blame(worker) for worker in workers], rtol=0, atol=1e-9)


def test_every_rule_with_state_has_a_reference():
    built_in = [entry for entry in RULES.entries() if entry.built_in]
    with_state = {entry.name for entry in built_in if getattr(entry.factory, "keeps_state", False)}
    assert with_state == {"reputation", "centered_clipping", "foolsgold", "fldetector"}  # see test_baselines too


@pytest.mark.parametrize("attack", [nobody, echo, contrary, shifted, shifted_and_long, stuck])
def test_reputation_follows_its_definition(attack):
    expected = reference.Reputation()
    assert_same_memory(assert_follows(Plugin("reputation"), expected, rounds(attack)), expected)


@pytest.mark.parametrize(("attack", "together"), [(nobody, 0), (nobody, 0.02), (echo, 5)])
def test_reputation_follows_it_when_honest_changes_oppose_barely_agree_or_are_nearly_equal(attack, together):
    expected = reference.Reputation()
    assert_same_memory(assert_follows(Plugin("reputation"), expected, rounds(attack, together, steps=25)), expected)


def test_reputation_follows_it_with_more_workers_than_groups_and_more_columns_than_it_samples():
    expected = reference.Reputation(columns=np.random.default_rng(0).choice(2100, 2048, replace=False))
    state = assert_follows(Plugin("reputation"), expected, rounds(shifted_and_long, n=38, d=2100, steps=3))
    assert_same_memory(state, expected)


def test_reputation_follows_it_in_float32():
    assert_follows(Plugin("reputation"), reference.Reputation(), rounds(shifted_and_long), torch.float32, 1e-4)


@pytest.mark.parametrize("options", [{}, {"iterations": 3}, {"tau": 0.5}, {"tau": 4.0, "iterations": 2}])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
def test_centered_clipping_follows_its_definition(options, dtype, tolerance):
    expected = reference.CenteredClipping(**options)
    assert_follows(Plugin("centered_clipping", options), expected, rounds(shifted_and_long), dtype, tolerance)
