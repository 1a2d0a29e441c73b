from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.base import Aggregate, Bound, Context, Rule
from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.aggregators.rows import SHORTEST, Rows
from quorumsgd.errors import InputError
from quorumsgd.registry import RULES
from quorumsgd.registry.options import Positive

LARGEST_SUM = 1e30  # so that no worker can make its history overflow
MOST_TRUST = 0.99  # keeps the logit finite


@RULES.register("foolsgold")
@dataclass(frozen=True, kw_only=True)
class FoolsGold(Rule):
    """Gives little weight to a worker whose updates, summed over all rounds, point the same way as another worker's.

    A worker's trust is 1 minus its highest cosine with any other worker. Each cosine is first scaled down if the other
    worker is even more similar to a third. The trusts are divided by the highest trust, passed through a logit of slope
    `kappa`, and clamped between 0 and 1. The result is the mean with these weights, while the authors' code divides the
    weighted sum by n.

    The cosines cover only the weights of the output layer, and the rule stores their sum for each worker. It takes that
    layer to be the last parameter with two or more dimensions, which in the authors' networks is the last parameter but
    one. If it does not know the layers' shapes, as with flat vectors, the cosines cover the whole update.

    The rule ignores f, and sets no limit on the harm that an attacker can do. It is designed against several attackers
    with one goal on non-IID data, and gives a lone attacker the most weight.

    Cost: one pass to add up those coordinates, their inner products and a weighted sum.
    Source: Fung et al. 2020, [The Limitations of Federated Learning in Sybil
    Settings](https://www.usenix.org/conference/raid2020/presentation/fung).
    """

    kappa: Positive = 1.0

    bound = Bound(0, 1)
    keeps_state = True
    follows_workers = True
    unsliceable = "it keeps every worker's whole history"

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        assert context.ranks is not None
        compared, names = _output_weights(context, rows.d), [f"history.{rank}" for rank in context.ranks]
        part, state = rows.within(compared), context.state
        histories = {name: _history_at(state[name], compared, rows.d) for name in names if name in state}
        if len(histories) < len(names):
            histories = dict.fromkeys(names, torch.zeros(part.d, dtype=rows.dtype, device=rows.device)) | histories
        sums = part.added_to(list(histories.values()), LARGEST_SUM)
        likeness = _pardoned(_cosines(Rows.of(sums, checked=True))).max(axis=1)
        weights = self._weights(np.clip(1 - likeness, 0, 1))
        is_everyone = state.keys() <= set(names)  # or else one absent worker would keep a whole matrix alive
        own = {name: total if is_everyone else total.clone() for name, total in zip(names, sums, strict=True)}
        return Aggregate(rows.weighted_sum(weights), weights, likeness, {**state, **own})

    def _weights(self, trust: Floats) -> Floats:
        relative = trust / trust.max() if trust.any() else np.ones_like(trust)
        relative = np.where(relative < 1, relative, MOST_TRUST)
        with np.errstate(divide="ignore"):
            confidence = np.clip(self.kappa * (np.log(relative / (1 - relative)) + 0.5), 0, 1)
        return np.asarray(confidence / confidence.sum())


def _output_weights(context: Context, d: int) -> slice:
    if context.layers is None or context.shapes is None:
        return slice(0, d)
    matrices = [context.layers[name] for name, shape in context.shapes.items() if len(shape) > 1 and all(shape)]
    return matrices[-1] if matrices else slice(0, d)


def _history_at(history: Tensor, compared: slice, d: int) -> Tensor:
    """A stored state may hold whole rows."""
    if len(history) == d:
        return history[compared]
    if len(history) != len(range(d)[compared]):
        raise InputError("foolsgold remembers another output layer. Pass the same layers in every call.")
    return history


def _cosines(rows: Rows) -> Floats:
    """A row has the cosine 0 with itself, as does a row of zeros with any."""
    gram = rows.gram()
    lengths = np.sqrt(gram.diagonal())
    lengths = np.where(lengths > SHORTEST, lengths, np.inf)
    return np.asarray(gram / lengths / lengths[:, None] * (1 - np.eye(len(rows))))


def _pardoned(cosines: Floats) -> Floats:
    highest = cosines.max(axis=1)
    own, other = highest[:, None], highest[None, :]
    return np.asarray(cosines * np.divide(own, other, out=np.ones_like(cosines), where=own < other))
