"""Models that several tests compare with a plain loop."""

from torch import nn
from torch.nn import functional


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.out = nn.Linear(6, 6), nn.Linear(6, 3)

    def forward(self, x):
        return self.out(self.first(x).tanh())


class WithExtraState(TwoLayers):
    def get_extra_state(self):
        return {"revision": 2}

    def set_extra_state(self, state):
        assert state == {"revision": 2}


def over_tokens(outputs, targets):
    return functional.cross_entropy(outputs.flatten(0, 1), targets.flatten())
