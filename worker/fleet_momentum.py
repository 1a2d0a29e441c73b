"""The momentum stage of a batched simulation: one operation on the matrix of all workers' rows."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from quorumsgd.compute.fleet import Block, Fleet
from quorumsgd.hardware.devices import move
from quorumsgd.task import State
from quorumsgd.worker.stages import Momentum, RowContext, momentum_key


@dataclass
class FleetMomentum:
    """All workers share it. Each still keeps its own row of the result, or its earlier one if it fails."""

    alone: Momentum
    fleet: Fleet
    states: Callable[[], list[State]]  # by rank
    _smoothed: Block | None = None
    _last: dict[str, Tensor] = field(default_factory=dict)  # the matrices, by the key in a worker's state

    def __call__(self, row: Tensor, state: State, context: RowContext) -> tuple[Tensor, State]:
        block, form = self.fleet.latest, context.form
        if block is None or len(form.segments) > 1 or not form.smoothed or not self.alone.beta:
            return self.alone(row, state, context)
        key = momentum_key(context.task.op, form.smoothed[0])
        if block is not self._smoothed:
            if row._base is not block.matrix or len(set(self.fleet.asked.values())) > 1:
                return self.alone(row, state, context)
            self._smooth(block.matrix, key)
            self._smoothed = block
        return row, state | {key: row}

    def _smooth(self, matrix: Tensor, key: str) -> None:
        kept, earlier = [state.get(key) for state in self.states()], self._last.get(key)
        if earlier is None or not all(row is not None and row._base is earlier for row in kept):
            rows = [matrix.new_zeros(matrix.shape[1]) if row is None else move(row, matrix.device) for row in kept]
            earlier = torch.stack(rows)
        self._last[key] = matrix.mul_(1 - self.alone.beta).add_(earlier, alpha=self.alone.beta)
