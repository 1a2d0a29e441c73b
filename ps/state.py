"""All the tensors that a server carries from step to step, under the names that a checkpoint gives them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from quorumsgd.compute.learner import Learner
from quorumsgd.compute.optimizer import FlatOptimizer
from quorumsgd.messages import ROW, Form, Stateful, Tensors, prefixed, section
from quorumsgd.ps.estimates import Estimates
from quorumsgd.ps.momenta import Momenta


@dataclass
class Kept:
    """What a method or a rule has asked the server to keep."""

    tensors: dict[str, Tensor] = field(default_factory=dict)

    def state_dict(self) -> Tensors:
        return self.tensors

    def load_state_dict(self, state: Tensors) -> None:
        self.tensors = {name: tensor.clone() for name, tensor in state.items()}


class ServerState:
    def __init__(
        self, learner: Learner, optimizer: FlatOptimizer, forms: Iterable[Form], momenta: Momenta, estimates: Estimates
    ) -> None:
        self.learner, self.optimizer, self.method, self.momenta = learner, optimizer, Kept(), momenta
        self.rules = {segment: Kept() for form in forms for segment in form.segments}
        self._parts: dict[str, Stateful] = {"optimizer": optimizer, "method": self.method, "momenta": momenta}
        self._parts["estimates"] = estimates
        self._parts |= {"rule" if segment == ROW else f"rule-{segment}": kept for segment, kept in self.rules.items()}

    def state_dict(self) -> Tensors:
        """Return it on the CPU. Later steps do not change it. It is not pinned, since torch never frees such memory."""
        state = self.learner.snapshot()
        for name, part in self._parts.items():
            state |= prefixed(name, part.state_dict())
        return {name: tensor.cpu() for name, tensor in state.items()}

    def load_state_dict(self, state: Tensors) -> None:
        self.learner.load(state)
        for name, part in self._parts.items():
            part.load_state_dict(section(name, state))
