"""The memory that replies go into: for each tensor of each op a matrix that later rounds reuse."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.kernels.cpu import padded_matrix
from quorumsgd.messages import ROW
from quorumsgd.ps.replies import Gathered
from quorumsgd.task import Spec


@dataclass
class ReplyMatrices:
    spec: Spec
    device: torch.device
    only_asked: bool = False  # whether a round has rows only for the workers that it asks, or else for all ranks
    _made: dict[str, dict[str, Tensor]] = field(default_factory=dict)

    def empty(self, op: str, asked: Collection[int]) -> Gathered:
        """Return the place for the results of these ranks. It takes the memory of that op's earlier ones."""
        form = self.spec.forms[op]
        rows = max(1, len(asked)) if self.only_asked else self.spec.workers
        if op not in self._made or any(len(matrix) < rows for matrix in self._made[op].values()):
            self._made[op] = {
                name: new_matrix(rows, length, self.spec.dtype, self.device) for name, length in form.lengths.items()
            }
        if not self.only_asked:
            return Gathered(form, self._made[op])
        matrices = {name: matrix[:rows] for name, matrix in self._made[op].items()}
        return Gathered(form, matrices, owners=np.array(sorted(asked), np.intp))

    def row(self, op: str, rank: int) -> Tensor:
        assert not self.only_asked
        return self._made[op][ROW][rank]


def new_matrix(rows: int, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return padded_matrix(rows, length, dtype)
    return torch.empty(rows, length, dtype=dtype, device=device)
