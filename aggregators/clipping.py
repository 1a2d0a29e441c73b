from dataclasses import dataclass

import numpy as np

from quorumsgd.aggregators.base import Bound, Context, PreAggregator, clipping_factors
from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES
from quorumsgd.registry.options import Positive


@RULES.register("clipping")
@dataclass(frozen=True, kw_only=True)
class Clipping(PreAggregator):
    """Scales each update that is longer than `radius` down to that length.

    Cost: the norms, and a scaling of the updates in each later pass.
    Source: Sun et al. 2019, [Can You Really Backdoor Federated Learning?](https://arxiv.org/abs/1911.07963)
    """

    radius: Positive = 2.0

    bound = Bound(0, 1)

    def __call__(self, rows: Rows, f: int, context: Context) -> Floats:
        return np.diag(clipping_factors(rows.norms(), self.radius))
