"""A learner's gradient is a plain backward pass's, in whatever mode it finds the model and the caller."""

import pytest
import torch
from torch import nn

from quorumsgd.compute.learner import Learner
from quorumsgd.data.samples import Batch


class FrozenNorm(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


def network(kind):
    torch.manual_seed(0)
    return kind(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 2))


def one_batch():
    inputs = torch.randn(8, 3, generator=torch.Generator().manual_seed(1))
    return Batch(inputs, inputs[:, 0].gt(0).long())


def by_hand(model, batch):
    torch.manual_seed(5)
    loss = nn.functional.cross_entropy(model.train()(batch.inputs), batch.targets)
    return nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))


@pytest.mark.parametrize("kind", [nn.Sequential, FrozenNorm])
def test_a_gradient_is_taken_in_the_models_own_training_mode(kind):
    learner, expected = Learner(network(kind), nn.functional.cross_entropy), by_hand(network(kind), one_batch())
    for change_mode in (lambda: None, learner.model.eval, learner.model[2].eval, learner.model[1].train):
        change_mode()
        assert learner.gradient([one_batch()], seed=5)[0].equal(expected)


def test_a_callers_autocast_does_not_reach_a_float32_gradient():
    learner = Learner(network(nn.Sequential), nn.functional.cross_entropy)
    with torch.autocast("cpu", torch.bfloat16):
        row, _ = learner.gradient([one_batch()], seed=5)
    assert row.equal(by_hand(network(nn.Sequential), one_batch()))
