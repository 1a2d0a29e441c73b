"""A rule with its state and its random stream. The server, `Aggregator` and the DDP hook all use this one."""

from dataclasses import dataclass, field

from torch import Tensor

from quorumsgd.aggregators.base import Aggregate, Context
from quorumsgd.aggregators.chain import Chain
from quorumsgd.aggregators.kernels.plain import Indices
from quorumsgd.messages import Tensors
from quorumsgd.streams import derive_seed


@dataclass
class Reducer:
    chain: Chain
    seed: int
    stream: str = "rule"
    state: Tensors = field(default_factory=dict)

    def context(self, step: int) -> Context:
        """Return the context of a step, to which a caller adds what it knows of the rows and the model."""
        return Context(derive_seed(self.seed, self.stream, 0, step), self.state, step=step)

    def reduce(
        self, matrix: Tensor, f: int, context: Context, places: Indices | None = None, checked: bool = False
    ) -> Aggregate:
        """Combine the rows at these places, or all. `checked` rows are known to be finite. It changes nothing."""
        return self.chain(matrix, f, context, places, checked=checked)

    def commit(self, result: Aggregate) -> None:
        self.state = dict(result.state)

    def state_dict(self) -> dict[str, Tensor]:
        return _copy(self.state)

    def load_state_dict(self, state: Tensors) -> None:
        self.state = _copy(state)


def _copy(state: Tensors) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in state.items()}
