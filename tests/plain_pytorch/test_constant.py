"""The scores of the best constant prediction, and the classes that a model never predicts, by hand."""

from math import log

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from quorumsgd.launch.constant import constant_scores
from quorumsgd.launch.scores import never_predicted
from tests.data.files import plan

INPUTS = torch.arange(8.0)[:, None]
LABELS = torch.tensor([0, 0, 0, 0, 0, 0, 1, 1])
ENTROPY = -(0.75 * log(0.75) + 0.25 * log(0.25))
NUMBERS = torch.tensor([1.0, 1, 1, 1, 1, 1, 1, 9])


def planned(targets, **keys):
    return plan((TensorDataset(INPUTS, targets),) * 2, batch=3, **keys)


@pytest.mark.parametrize(
    ("targets", "loss", "expected"),
    [
        (LABELS, "cross_entropy", {"accuracy": 0.75, "test_loss": ENTROPY}),
        (LABELS, {"weight": [1, 3]}, {"accuracy": 0.75, "test_loss": log(2)}),  # 6 x 1 and 2 x 3 weigh the same
        (torch.tensor([0, 0, 0, 1, -100, -100, -100, -100]), "cross_entropy", {"accuracy": 0.75, "test_loss": ENTROPY}),
        (LABELS.float(), "torch.nn:BCEWithLogitsLoss", {"accuracy": 0.75, "test_loss": ENTROPY}),
        (NUMBERS, "mse", {"test_loss": (7 * 1 + 49) / 8}),  # at the mean, 2
        (NUMBERS, lambda outputs, targets: (outputs[:, 0] - targets).square().mean(), {"test_loss": 7}),
        (NUMBERS, "l1", {"test_loss": 8 / 8}),  # at the median, 1
        (NUMBERS, "torch.nn:PoissonNLLLoss", {}),
    ],
)
def test_the_best_constant_has_these_scores(targets, loss, expected):
    assert constant_scores(planned(targets, loss=loss)) == pytest.approx(expected)


def test_there_is_no_constants_score_without_test_data():
    assert constant_scores(plan(TensorDataset(INPUTS, LABELS))) == {}


@pytest.mark.parametrize(("outputs", "loss"), [(2, "cross_entropy"), (1, "torch.nn:BCEWithLogitsLoss")])
@pytest.mark.parametrize(("threshold", "missed"), [(6.5, []), (7.5, [1]), (-1, [0])])
def test_a_class_that_no_test_sample_is_given_is_named(outputs, loss, threshold, missed):
    model = nn.Linear(1, outputs)  # it predicts 1 for the inputs above the threshold
    weight, bias = torch.tensor([[0.0], [1]]), torch.tensor([0, -threshold])
    model.load_state_dict({"weight": weight[-outputs:], "bias": bias[-outputs:]})
    job = planned(LABELS, model=model, loss=loss)
    assert never_predicted(job, job.learner) == missed
