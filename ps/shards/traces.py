"""What an audit needs of a row that nobody keeps: a hash for the same bits, and a sketch for the length of a gap."""

from collections.abc import Sequence

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor
from torch.nn.functional import pad

from quorumsgd.link.codecs.base import LEAST_GAP
from quorumsgd.link.columns import width_of
from quorumsgd.messages import Tensors
from quorumsgd.transport.pieces import bytes_of

# A sketch is so many signed sums of a row's blocks. It keeps a length to a few percent, and at worst to about a fifth.
DEPTH, WIDTH = 16, 64


class Projection:
    """Secret signs for the blocks of one shard's columns."""

    def __init__(self, secret: int, owner: int, columns: slice) -> None:
        shape = DEPTH, -(-width_of(columns) // WIDTH)
        bits = np.random.default_rng([secret, owner]).integers(2, size=shape, dtype=np.int8)
        self.columns, self._signs = columns, torch.from_numpy(2 * bits - 1)

    def __call__(self, numbers: Tensor, first_block: int) -> Tensor:
        blocks = (pad(numbers, (0, -len(numbers) % WIDTH)) if len(numbers) % WIDTH else numbers).view(-1, WIDTH)
        signs = self._signs[:, first_block : first_block + len(blocks)].to(numbers.dtype)
        return (signs @ blocks).view(-1).div_(DEPTH**0.5)


class Trace:
    def __init__(self, projection: Projection) -> None:
        self._projection, self._hash, self._blocks = projection, blake3(), 0
        self._sketch = torch.zeros(DEPTH * WIDTH, dtype=torch.float64)

    def add(self, numbers: Tensor) -> "Trace":
        """Take the row's next columns."""
        numbers = numbers.cpu().contiguous()
        self._hash.update(bytes_of(numbers))
        self._sketch += self._projection(numbers, self._blocks)
        self._blocks += len(numbers) // WIDTH
        return self

    def tensors(self) -> dict[str, Tensor]:
        return {"hash": torch.tensor(list(self._hash.digest()), dtype=torch.uint8), "sketch": self._sketch.float()}


def gap_to_traces(traces: Sequence[Tensors], projections: Sequence[Projection], honest: Tensor) -> Tensor:
    """Return a sketch of what must be added to the honest row to give the traced one. It is zero only if they agree."""
    gap = torch.zeros(DEPTH * WIDTH, dtype=torch.float64)
    for claimed, projection in zip(traces, projections, strict=True):
        own = Trace(projection).add(honest[projection.columns]).tensors()
        if not claimed["hash"].equal(own["hash"]):
            gap += (claimed["sketch"] - own["sketch"]).nan_to_num(torch.inf, torch.inf, torch.inf)
            if not gap.any():
                gap[0] = LEAST_GAP
    return gap.to(honest)
