"""Each rule as its definition reads, on the rows themselves in float64. It shares no code with the package."""

import math
from itertools import combinations, permutations

import numpy as np


def first(count, keys):
    return sorted(range(len(keys)), key=lambda i: keys[i])[:count]  # sorted is stable, so ties go to the lower index


def squared(a, b):
    return float(((a - b) ** 2).sum())


def nearest_mean(x, centre, count):
    return np.array([column[first(count, abs(column - c))].mean() for column, c in zip(x.T, centre, strict=True)])


def krum_scores(x, neighbours):
    return [sum(sorted(squared(a, b) for j, b in enumerate(x) if j != i)[:neighbours]) for i, a in enumerate(x)]


def average(x, f):
    return x.mean(0)


def median(x, f):
    return np.median(x, 0)


def trimmed_mean(x, f):
    return np.sort(x, 0)[f : len(x) - f].mean(0)


def meamed(x, f):
    return nearest_mean(x, median(x, f), len(x) - f)


def phocas(x, f):
    return nearest_mean(x, trimmed_mean(x, f), len(x) - f)


def sign_majority(x, f):
    return np.sign(np.sign(x).sum(0))


def krum(x, f):
    return multi_krum(x, f, 1)


def multi_krum(x, f, m=None):
    return x[first(m or len(x) - f - 2, krum_scores(x, len(x) - f - 2))].mean(0)


def aksel(x, f):
    return x[first(math.ceil(len(x) / 2), [squared(row, median(x, f)) for row in x])].mean(0)


def cge(x, f):
    return x[first(len(x) - f, [squared(row, 0) for row in x])].mean(0)


def monna(x, f, pivot=-1):
    return x[first(len(x) - f, [squared(row, x[pivot]) for row in x])].mean(0)


def best_subset(x, f, badness):
    return x[list(min(combinations(range(len(x)), len(x) - f), key=lambda kept: badness(x[list(kept)])))].mean(0)


def mda(x, f):
    return best_subset(x, f, lambda rows: max(squared(a, b) for a in rows for b in rows))


def smea(x, f):
    return best_subset(x, f, lambda rows: np.linalg.svd(rows - rows.mean(0), compute_uv=False)[0])


def dnc(x, f):
    centred = x - x.mean(0)
    return x[first(len(x) - f, (centred @ np.linalg.svd(centred, full_matrices=False)[2][0]) ** 2)].mean(0)


def bulyan(x, f):
    pool, selected = list(range(len(x))), []
    while len(pool) > 2 * f:
        selected.append(pool.pop(first(1, krum_scores(x[pool], max(1, len(pool) - f - 2)))[0]))
    rows = x[sorted(selected)]
    return nearest_mean(rows, np.median(rows, 0), len(x) - 4 * f)


def geometric_median(x, f):
    half = len(x) // 2 + 1
    point = x[first(half, [sorted(squared(a, b) for b in x)[half - 1] for a in x])].mean(0)
    for _ in range(100):
        weights = 1 / np.maximum(1e-6, np.linalg.norm(x - point, axis=1))
        point = weights @ x / weights.sum()
    return point


def caf(x, f, credit=None):
    credit, least, best = np.ones(len(x)) if credit is None else credit, np.inf, x.mean(0)
    while f and credit.sum() > len(x) - 2 * f:
        alive = credit > 0
        weights = credit[alive] / credit.sum()
        mean = weights @ x[alive]
        _, values, directions = np.linalg.svd(np.sqrt(weights)[:, None] * (x[alive] - mean), full_matrices=False)
        if values[0] < least:
            least, best = values[0], mean
        tau = ((x[alive] - mean) @ directions[0]) ** 2
        if not tau.any():
            break
        factor = 1 - tau / tau.max()
        credit[alive] *= np.where(factor < 1e-6, 0, factor)
    return best


def flag(x, f, r=None, lambda_=0, iterations=5, scale="reference"):
    n = len(x)
    r = r or math.ceil((n + 1) / 2)
    units = np.array([row / np.linalg.norm(row) if row.any() else row for row in x])
    pairs = [a - b for a, b in permutations(units, 2)] if lambda_ else []
    terms = np.array([*units, *pairs])
    weights = factors = np.array([1.0] * n + [lambda_ / (n * (n - 1)) for _ in pairs])
    for _ in range(iterations):
        left, values, _ = np.linalg.svd((weights[:, None] * terms).T, full_matrices=False)
        basis = left[:, :r][:, values[:r] ** 2 > 1e-12 * values[0] ** 2]
        weights = factors * (abs(1 - ((terms @ basis) ** 2).sum(1)) + 1e-7) ** -0.25
    out = basis @ (basis.T @ units.sum(0)) / r
    return out if scale == "reference" else out * np.median(np.linalg.norm(x, axis=1)) / np.linalg.norm(out)


def clipped(row, radius):
    return row * min(1, radius / np.linalg.norm(row)) if row.any() else row


def centered_clipping(x, f, tau=None, iterations=1):
    centre = np.zeros(x.shape[1])
    for _ in range(iterations):
        radius = tau or np.median(np.linalg.norm(x - centre, axis=1))
        centre = centre + np.mean([clipped(row - centre, radius) for row in x], 0)
    return centre


def fltrust(x, f, root):
    units = x / np.linalg.norm(x, axis=1, keepdims=True)
    trust = np.maximum(0, units @ root / np.linalg.norm(root))
    return np.linalg.norm(root) * trust @ units / trust.sum() if trust.any() else 0 * root


def nnm(x, f):
    return np.array([x[first(len(x) - f, [squared(a, b) for b in x])].mean(0) for a in x])


def arc(x, f):
    longest_first = sorted(np.linalg.norm(x, axis=1), reverse=True)
    return np.array([clipped(row, longest_first[2 * f * (len(x) - f) // len(x)]) for row in x])


def reputation(x, f):
    """With no past; reference_over_time has the rest."""
    return caf(arc(x, f), f)


def scaled_caf(x, f, clip=0.35, trim=1):
    if not f:
        return x.mean(0)
    lengths = sorted(map(np.linalg.norm, x))
    short = np.array([clipped(row, lengths[max(f, int(clip * len(x)))]) for row in x])
    credit = np.array([min(1, lengths[-f - 1] / np.linalg.norm(row)) ** 2 if row.any() else 1 for row in x])
    stretch = (short.var(0) / short.var(0).mean() + 0.01) ** -0.25
    k, ranked = max(f, min(int(trim * f), len(x) // 3)), np.sort(x, 0)
    return np.clip(caf(short * stretch, f, credit.astype(float)) / stretch, ranked[k], ranked[-1 - k])


def guarded(x, f):
    """Without a model; test_guarded has the blocks."""
    return scaled_caf(x, f)


def clipping(x, f):
    return np.array([clipped(row, 2) for row in x])


def chain(name, x, f, **options):
    *before, rule = name.split("+")
    for stage in before:
        x = globals()[stage](x, f)
    return globals()[rule](x, f, **options)
