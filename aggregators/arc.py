import numpy as np

from quorumsgd.aggregators.base import Context, PreAggregator, clipping_factors
from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES


@RULES.register("arc")
class AdaptiveRobustClipping(PreAggregator):
    """Scales the k = floor(2f (n - f) / n) longest updates down to the length of the next longest.

    Cost: the norms, and a scaling of the updates in each later pass.
    Source: Allouah et al. 2025, [Adaptive Gradient Clipping for Robust Federated
    Learning](https://arxiv.org/abs/2405.14432).
    """

    def __call__(self, rows: Rows, f: int, context: Context) -> Floats:
        return np.diag(arc_factors(rows.norms(), f))


def arc_factors(norms: Floats, f: int) -> Floats:
    n = len(norms)
    return clipping_factors(norms, np.sort(norms)[n - 1 - 2 * f * (n - f) // n])
