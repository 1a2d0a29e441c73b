"""Samples that are kept on a GPU, so that a simulation uploads only the numbers of each batch."""

import numpy as np
import torch

from quorumsgd.data.samples import Batch, Images, Indices, Labelled, Samples
from quorumsgd.hardware.devices import move

MOST_BYTES = 1 << 30


class Resident(Labelled):
    def __init__(self, samples: Labelled, device: torch.device) -> None:
        super().__init__(samples.targets)
        self._inputs = samples.stored(np.arange(len(samples))).to(device)
        self._targets = torch.from_numpy(self.targets).to(device)

    def stored(self, indices: Indices) -> torch.Tensor:
        return self.batch(indices).inputs  # type: ignore[no-any-return]

    def batch(self, indices: Indices, seed: int = 0) -> Batch:
        chosen = move(torch.from_numpy(indices), self._inputs.device)
        return Batch(self._inputs[chosen], self._targets[chosen])


def resident(plain: Samples, device: torch.device) -> Samples:
    """Return plain samples as a copy on the device, if that is a GPU and they are small."""
    assert isinstance(plain, Labelled)
    if device.type == "cpu" or len(plain) * plain.stored(np.arange(1)).nbytes > MOST_BYTES:
        return plain
    return Images(Resident(plain, device), plain.pixels) if isinstance(plain, Images) else Resident(plain, device)
