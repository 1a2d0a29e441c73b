"""The estimates under `compress`: the model as the workers have it, and each worker's row as the server has it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from quorumsgd.compute.learner import Learner
from quorumsgd.hardware.devices import copy_into, move
from quorumsgd.messages import Form, Tensors, prefixed, section


class Estimates:
    def __init__(self, workers: int, forms: Mapping[str, Form], learner: Learner) -> None:
        self._device = learner.device
        self.rows: dict[str, Tensor] = {
            op: torch.zeros(workers, form.length, dtype=learner.dtype, device=learner.device)
            for op, form in forms.items()
            if form.segments
        }
        self.models: dict[str, Tensors] = {op: {} for op in self.rows}  # they are sent, so never changed in place
        self.loads = 0  # after each, no worker is known to have them

    def state_dict(self) -> Tensors:
        state = {f"{op}.rows": matrix.to("cpu", copy=True) for op, matrix in self.rows.items()}
        for op, model in self.models.items():
            state |= prefixed(f"{op}.model", {name: each.to("cpu", copy=True) for name, each in model.items()})
        return state

    def load_state_dict(self, state: Tensors) -> None:
        self.loads += 1
        for op, matrix in self.rows.items():
            stored = state[f"{op}.rows"]
            copy_into(matrix.zero_()[: len(stored)], stored)  # a resume may add workers
            model = section(f"{op}.model", state)
            self.models[op] = {name: move(each, self._device).clone() for name, each in model.items()}
