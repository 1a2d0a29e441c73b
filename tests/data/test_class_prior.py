import numpy as np
import pytest
import torch

from quorumsgd.data.class_balance import ClassBalance
from quorumsgd.data.class_prior import ClassPrior, agreed_prior

ONE_RARE_CLASS = [[90, 8, 2], [8, 90, 2], [50, 48, 2], [48, 50, 2]]


def test_a_class_that_is_rare_everywhere_stays_rare():
    # Without their largest claim the common classes have 106 each. The rare one has 8 at the very most.
    prior = agreed_prior(ONE_RARE_CLASS, f=1)
    assert prior.shares == pytest.approx(np.array([107, 107, 9]) / 223)
    assert prior.apart == 0


@pytest.mark.parametrize(
    ("counts", "f"),
    [
        ([[50, 30, 20], [52, 29, 19], [47, 31, 22]], 1),
        ([[99, 0, 0], [0, 99, 0], [0, 0, 99]], 1),
        (ONE_RARE_CLASS, 0),
        (ONE_RARE_CLASS, 4),
    ],
    ids=["one mix", "no classes meet", "no liars", "only liars"],
)
def test_there_is_no_prior_where_it_gains_nothing(counts, f):
    assert agreed_prior(counts, f) is None


def test_pairs_that_only_a_liar_may_hold_count_as_apart():
    counts = [[40, 40, 0], [40, 40, 0], [0, 40, 40], [0, 40, 40], [40, 0, 40]]
    # The classes have 80, 120 and 80 for certain, and only the last site holds the first with the third.
    assert agreed_prior(counts, f=1).apart == pytest.approx(81 * 81 / (81 * 81 + 2 * 81 * 121), abs=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_liars_cannot_make_a_common_class_rare_or_a_rare_class_the_commonest(seed):
    rng = np.random.default_rng(seed)
    honest = np.array([rng.multinomial(1000, [*rng.dirichlet([1] * 4) * 0.99, 0.01]) for _ in range(12)])
    false = 10 ** rng.uniform(0, 12, (3, 5)) * np.eye(5)[rng.integers(5)]
    shares = np.array(agreed_prior(np.vstack([false, honest]), f=3).shares)
    assert shares[:4].min() > 0.05
    assert shares[4] < 0.2 and shares[4] <= shares[:4].min()


def test_the_adjustment_of_the_logits_is_what_the_batches_lack_to_the_prior():
    labels = np.repeat([0, 1], [200, 15])
    balance = ClassBalance(np.arange(215), labels, 3, ClassPrior((0.5, 0.25, 0.25), 0.0))
    # The first class is capped at 30 x 3 x 0.5 = 45 samples, so a batch has it three times as often as the second.
    assert np.bincount(labels[balance.draw(40, np.random.default_rng(0))]).tolist() == [30, 10]
    assert torch.allclose(balance.log_prior.exp(), torch.tensor([1.5, 1, 0]), atol=1e-6)


@pytest.mark.parametrize(
    "told",
    [
        None,
        {"shares": [1.0], "apart": 0.0},
        {"shares": [1.5, -0.5], "apart": 0.0},
        {"shares": [0.5, 0.6], "apart": 0.0},
        {"shares": [0.5, float("nan")], "apart": 0.0},
        {"shares": [0.5, 0.5], "apart": 2.0},
    ],
)
def test_a_peer_cannot_describe_an_impossible_prior(told):
    with pytest.raises(ValueError, match="no prior over 2 classes"):
        ClassPrior.from_description(told, 2)
