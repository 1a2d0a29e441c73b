"""The top eigenpair of a large symmetric matrix by the Lanczos iteration, which needs only products with it."""

from collections.abc import Callable

import numpy as np

from quorumsgd.aggregators.kernels.plain import Floats

TOLERANCE = 1e-10  # of the residual, relative to the eigenvalue


def top_eigenpair(times: Callable[[Floats], Floats], start: Floats) -> tuple[float, Floats]:
    """`times` multiplies the matrix with a vector. `start` must not be orthogonal to the eigenvector."""
    n = len(start)
    basis, diagonal, beside = np.empty((n, n)), np.empty(n), np.empty(n)
    following, steps, next_check, largest = start / np.linalg.norm(start), 0, 6, 0.0
    while True:
        basis[steps] = following
        known, following = basis[: steps + 1], times(following)
        shares = known @ following
        following -= shares @ known
        following -= (known @ following) @ known  # once more, for what rounding has left
        diagonal[steps], beside[steps] = shares[-1], np.linalg.norm(following)
        largest, remainder = max(largest, abs(shares[-1])), beside[steps]
        steps += 1
        is_exhausted = steps == n or not remainder > TOLERANCE * largest
        if is_exhausted or steps == next_check:
            values, vectors = np.linalg.eigh(np.diag(diagonal[:steps]) + np.diag(beside[: steps - 1], -1))
            if is_exhausted or remainder * abs(vectors[-1, -1]) <= TOLERANCE * values[-1]:
                return float(values[-1]), vectors[:, -1] @ known
            next_check += min(steps, max(12, steps // 4))
        following /= remainder
