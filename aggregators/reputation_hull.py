"""`reputation`'s search for f rows that together stand off the affine hull of the other rows.

A row's residual is its offset from the nearest point of such a hull. All residuals follow from one n x n matrix, the
precision: the inverse of a group's block of it holds the inner products of that group's residuals. So one over a
diagonal entry is the squared residual of a row alone.
"""

import numpy as np

from quorumsgd.aggregators.base import lowest
from quorumsgd.aggregators.blas import one_blas_thread
from quorumsgd.aggregators.caf import centred_products
from quorumsgd.aggregators.kernels.plain import Floats, Indices

# The unit of squared length is a typical row's squared offset from the mean.
RIDGE = 0.02  # each row gets this much along an axis of its own, so that no residual is zero
MOST_BLAME = 2.0  # in one step
MOST_GROUPS = 32


@one_blas_thread
def blame_group_off_hull(distances: Floats, credit: Floats, f: int) -> Floats:
    """Blame the f rows that stand furthest off the others' hull, by how much further than a typical row alone."""
    blame = np.zeros(len(distances))
    if f < 2:  # one row is no group
        return blame
    products = centred_products(distances, credit / credit.sum())
    squared_offsets = products.diagonal()
    unit = np.median(squared_offsets)
    if not unit > 1e-9 * squared_offsets.max():  # most rows are one point
        return blame

    precision = _precision(products / unit)
    groups = _first_groups(precision, f)
    groups = _with_better_members(groups, precision)
    standoffs = _standoffs(groups, precision)
    typical_alone = np.median(1 / precision.diagonal())
    furthest = groups[standoffs.argmax()]
    blame[furthest] = np.clip(standoffs.max() - typical_alone, 0, MOST_BLAME)
    return blame


def _precision(products: Floats) -> Floats:
    """Invert the inner products, and take out the part that tells a linear span from an affine hull."""
    with_ridge = products + RIDGE * np.eye(len(products))
    inverse = np.linalg.inv(with_ridge)
    sums = inverse.sum(axis=0)
    return np.asarray(inverse - np.outer(sums, sums) / inverse.sum(), np.float64)


def _first_groups(precision: Floats, f: int) -> Indices:
    """Gather around each of the rows with the longest residuals the f - 1 others that explain it best."""
    diagonal = precision.diagonal()
    cosines = precision / np.sqrt(np.outer(diagonal, diagonal))  # of residuals; low if rows explain each other
    np.fill_diagonal(cosines, -np.inf)  # a row comes first in its own group
    founders = lowest(diagonal, MOST_GROUPS)
    return lowest(cosines[founders], f)


def _with_better_members(groups: Indices, precision: Floats) -> Indices:
    """Fill each place once more, with the row that makes the sum of the group's block of the precision least."""
    groups = groups.copy()
    each = np.arange(len(groups))
    is_member = np.zeros((len(groups), len(precision)))
    is_member[each[:, None], groups] = 1
    for place in range(groups.shape[1]):
        is_member[each, groups[:, place]] = 0
        growth = 2 * is_member @ precision + precision.diagonal()  # of that sum, if a row joins
        groups[:, place] = np.where(is_member, np.inf, growth).argmin(axis=1)
        is_member[each, groups[:, place]] = 1
    return groups


def _standoffs(groups: Indices, precision: Floats) -> Floats:
    """Return for each group the least inner product of a member's residual with the sum of the group's residuals."""
    blocks = precision[groups[:, :, None], groups[:, None, :]]
    ones = np.ones((*groups.shape, 1))
    along_sum = np.linalg.solve(blocks, ones)
    return np.asarray(along_sum.min(axis=(1, 2)), np.float64)
