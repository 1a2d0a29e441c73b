"""The rules of the vote, on numbers that a reader can check."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from quorumsgd.attacks.ballot import claim_for
from quorumsgd.compute.ballots import Comparison, Criterion, Report, VoteRules, clamped_mean
from quorumsgd.compute.evaluate import Marks

RULES = VoteRules((Criterion("test_loss", True), Criterion("accuracy", False)), sites=5, f=1)


def report(guarded=1.0, plain=1.0, noise=0.0, folds=0, name="test_loss"):
    return Report(scores={}, comparisons={name: Comparison(guarded=guarded, plain=plain, noise=noise, folds=folds)})


@pytest.mark.parametrize(
    ("its_report", "ballot"),
    [
        (report(plain=1.09), "neutral"),
        (report(plain=1.11), "veto"),
        (report(plain=None), "veto"),
        (report(plain=0.99), "neutral"),
        (report(plain=0.97), "gain"),
        (report(guarded=-2, plain=-1.7), "veto"),
        # With 16 folds, t exceeds 1.753 with a chance of 5%. So the limit is 1.1 + 0.1753.
        (report(plain=1.27, noise=0.1, folds=16), "neutral"),
        (report(plain=1.28, noise=0.1, folds=16), "veto"),
        (report(plain=0.89, noise=0.1, folds=16), "neutral"),
        (report(plain=0.87, noise=0.1, folds=16), "gain"),
        (report(plain=9, folds=1), "neutral"),
        # A tenth of an error of 0.2, and at least a tenth of 0.05.
        (report(0.8, 0.781, name="accuracy"), "neutral"),
        (report(0.8, 0.779, name="accuracy"), "veto"),
        (report(1.0, 0.996, name="accuracy"), "neutral"),
        (report(1.0, 0.994, name="accuracy"), "veto"),
    ],
)
def test_a_site_vetoes_what_is_a_tenth_worse_beyond_noise(its_report, ballot):
    assert RULES.ballot_of(its_report) == ballot


def test_a_lower_loss_does_not_excuse_a_worse_accuracy():
    both = report(plain=0.5).comparisons | report(0.8, 0.7, name="accuracy").comparisons
    assert RULES.ballot_of(Report(scores={}, comparisons=both)) == "veto"


def test_the_noise_is_that_of_the_paired_differences():
    guarded = Marks({"test_loss": 20}, [{"test_loss": loss} for loss in (10, 20, 30)])
    plain = Marks({"test_loss": 22}, [{"test_loss": loss} for loss in (11, 22, 33)])
    (comparison,) = RULES.compare(guarded, plain).values()
    assert (comparison.guarded, comparison.plain, comparison.folds) == (20, 22, 3)
    assert comparison.noise == pytest.approx(1 / math.sqrt(3))  # of 1, 2 and 3


@pytest.mark.parametrize(
    ("losses", "chosen"),
    [([1, 1, 1, 1, 1], "guarded"), ([1, 1.05, 1, 1, 0.2], "plain"), ([1, 1.2, 1, 1, 0.2], "guarded")],
)
def test_the_plain_model_needs_a_gain_and_no_veto(losses, chosen):
    assert RULES.count({rank: report(plain=loss) for rank, loss in enumerate(losses)}).chosen == chosen


def test_sites_with_one_sample_each_veto_together_whatever_a_liar_claims():
    reports = {rank: report(plain=1.5, folds=1) for rank in range(1, 5)} | {0: claim_for("plain", RULES)}
    outcome = RULES.count(reports)
    assert (outcome.ranks_with("veto"), outcome.ranks_with("gain"), outcome.chosen) == ([], [0], "guarded")


def test_sites_that_agree_by_chance_do_not_veto_together():
    """The mean harm is 0.2, and its noise is 0.2 * 2 / 4. So the limit is 0.1 + 1.5 * 0.1."""
    assert not RULES.count({rank: report(plain=1.2, noise=0.2, folds=16) for rank in range(4)}).is_vetoed
    assert RULES.count({rank: report(plain=1.26, noise=0.2, folds=16) for rank in range(4)}).is_worse_overall


NUMBERS = st.floats(-1e100, 1e100)


@given(NUMBERS, NUMBERS, st.floats(0, 1e100), st.integers(0, 1000))
def test_no_report_of_a_liar_overcomes_a_veto(guarded, plain, noise, folds):
    reports = {0: report(guarded, plain, noise, folds), 1: report(plain=1.2), 2: report(plain=0.1)}
    assert RULES.count(reports).chosen == "guarded"


@given(st.lists(st.floats(0, 1), min_size=3, max_size=9), st.lists(NUMBERS, min_size=2, max_size=2))
def test_liars_cannot_take_the_sites_mean_out_of_the_honest_range(honest, lies):
    assert min(honest) - 1e-12 <= clamped_mean(honest + lies, f=2) <= max(honest) + 1e-12


@pytest.mark.parametrize(
    "text",
    [
        '{"scores": {"guarded": {"test_loss": NaN}}}',
        '{"scores": {"guarded": {"test_loss": 1e300}}}',
        '{"scores": {"guarded": {"\\u001b[2J": 1}}}',
        '{"scores": {"third": {}}}',
        '{"scores": {}, "comparisons": {"test_loss": {"guarded": 1, "plain": 1, "noise": -1}}}',
        "[" * 10_000,
    ],
    ids=lambda text: text[:50],
)
def test_a_malformed_report_is_refused(text):
    with pytest.raises(ValidationError):
        Report.model_validate_json(text)
