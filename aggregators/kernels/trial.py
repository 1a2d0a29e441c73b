"""A trial of kernels on a tiny matrix, since much that they need shows only when they run."""

import numpy as np
import torch

from quorumsgd.aggregators.kernels.plain import Floats, Kernels

COLUMNS = 131  # more than a tile, and no multiple of one


def disagreements(kind: type[Kernels], device: torch.device) -> list[str]:
    """Run each program once, and return the passes whose results are not those of the plain kernels."""
    # Made on the device, and without a draw that would move the user's random stream.
    matrix = torch.arange(4 * COLUMNS, dtype=torch.float32, device=device).square().remainder(17).view(4, COLUMNS)
    take = np.array([3, 0, 2])
    found, expected = _results(kind(matrix, take)), _results(Kernels(matrix, take))
    return [name for name in expected if not np.allclose(found[name], expected[name], rtol=1e-6, atol=0)]


def _results(kernels: Kernels) -> dict[str, Floats]:
    median, median_finite = kernels.rank_mean(1, 2, None, torch.float32)
    mixed = kernels.new_matrix(1, torch.float32)
    mixed_finite = kernels.mix(np.array([[0.5, 0.25, 2.0]]), mixed)
    scales = np.array([1.0, 0.5, 2.0])
    clamped, clamped_finite = kernels.clamped_sum(scales / 4, 0)
    variances, variances_finite = kernels.variances(scales)
    return {
        "rank_mean": _checksum(median, bool(median_finite)),
        "mix": _checksum(mixed[0], bool(mixed_finite)),
        "distances": kernels.distances(False),
        "clamped_sum": _checksum(clamped, bool(clamped_finite)),
        "variances": _checksum(variances, bool(variances_finite)),
        "rescaled distances": kernels.distances(False, scales, kernels.matrix[1]),
        "centred gram": kernels.gram(True, 1),  # a far attacker may call for it in any round
        "distances_to": kernels.distances_to(None),
    }


def _checksum(vector: torch.Tensor, finite: bool) -> Floats:
    """Stand for a vector with two numbers, so that it need not leave the device."""
    places = torch.arange(1, len(vector) + 1, dtype=torch.float64, device=vector.device)
    return np.array([(vector * places).sum().item(), finite])
