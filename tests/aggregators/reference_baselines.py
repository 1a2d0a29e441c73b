"""The defences that papers compare with, in float64 and loop by loop, with scikit-learn for what they cluster."""

import math
import warnings
from statistics import median_low

import numpy as np
from sklearn.cluster import HDBSCAN, KMeans, MeanShift, estimate_bandwidth

BASELINES = ("foolsgold", "flame", "signguard", "robust_lr", "fldetector", "lasa", "zeno")
norm = np.linalg.norm


def cosine(one, other):
    return one @ other / norm(one) / norm(other)


def clipped(row, radius):
    return row * min(1, radius / norm(row))


class FoolsGold:
    def __init__(self):
        self.history = {}

    def step(self, rows, f):
        for rank, row in rows.items():
            self.history[rank] = self.history.get(rank, 0) + row
        alike = {i: {j: 0 if i == j else cosine(self.history[i], self.history[j]) for j in rows} for i in rows}
        most = {i: max(alike[i].values()) for i in rows}
        trust = {
            i: min(1, 1 - max(alike[i][j] * (most[i] / most[j] if most[j] > most[i] else 1) for j in rows))
            for i in rows
        }
        weights = {}
        for i in rows:
            share = min(0.99, trust[i] / max(trust.values()))
            weights[i] = min(1, max(0, math.log(share / (1 - share)) + 0.5)) if share > 0 else 0
        return sum(weights[i] * rows[i] for i in rows) / sum(weights.values())


def flame(rows, models):
    """Without the noise."""
    distances = np.array([[0 if one is other else 1 - cosine(one, other) for other in models] for one in models])
    options = {"min_samples": 1, "allow_single_cluster": True, "metric": "precomputed", "copy": True}
    labels = HDBSCAN(len(rows) // 2 + 1, **options).fit_predict(distances)
    radius = np.median([norm(row) for row in rows])
    return np.mean([clipped(row, radius) for row in rows[labels == 0]], axis=0)


def signguard(rows):
    """On all coordinates."""
    shares = np.array([[np.mean(row > 0), np.mean(row == 0), np.mean(row < 0)] for row in rows])
    shares /= shares.max(axis=0) + 1e-8
    bandwidth = estimate_bandwidth(shares, quantile=0.5)
    with warnings.catch_warnings(action="ignore"):  # it says when each point has a bin of its own
        labels = MeanShift(bandwidth=bandwidth, bin_seeding=True, cluster_all=False).fit_predict(shares)
    largest, median = np.bincount(labels[labels >= 0]).argmax(), np.median([norm(row) for row in rows])
    kept = [row for row, label in zip(rows, labels, strict=True) if label == largest and 0.1 < norm(row) / median < 3]
    return np.mean([clipped(row, median_low(map(norm, rows))) for row in kept], axis=0)


def robust_lr(rows, threshold):
    return np.array([column.mean() * (1 if abs(np.sign(column).sum()) >= threshold else -1) for column in rows.T])


def lasa(rows, layers, sparse_columns):
    radius = median_low(map(norm, rows))
    sparse, result = np.array([clipped(row, radius) for row in rows]), np.zeros(rows.shape[1])
    for row in sparse:
        part = row[sparse_columns]
        part[np.argsort(-abs(part))[int(0.7 * len(part)) - 1 :]] = 0  # the value at the cut goes too
    for at in layers.values():
        lengths = np.array([norm(row[at]) for row in sparse])
        purities = np.array([np.sum(row[at] > 0) / np.count_nonzero(row[at]) for row in sparse])
        scores = [abs(values - np.median(values)) / values.std() for values in (lengths, purities)]
        kept = (scores[0] < 1) & (scores[1] < 1)
        result[at] = (sparse[kept] if kept.any() else sparse)[:, at].mean(axis=0)
    return result


def zeno(rows, f, loss, point, rate, rho):
    descents = [loss(point) - loss(point - rate * row) - rho * np.mean(row**2) for row in rows]
    return rows[np.argsort(descents)[f:]].mean(axis=0)


class FLDetector:
    """With the Hessian as a whole matrix, from one BFGS update after another."""

    def __init__(self, window, start):
        self.window, self.start = window, start
        self.rounds, self.pairs, self.shares, self.last, self.flagged = 0, [], [], None, []

    def step(self, rows, point, rng):
        self.rounds += 1
        result = np.median(rows, axis=0)
        if self.last is not None and not self.flagged:
            last_rows, last_point, last_result = self.last
            if self.pairs:
                distances = norm(last_rows + self.hessian() @ (point - last_point) - rows, axis=1)
                self.shares.append(distances / distances.sum())
            self.pairs.append((point - last_point, result - last_result))
            if self.rounds >= self.start:
                self.flagged = higher_cluster(self.scores(), rng)
        self.last = rows, point, result
        return np.median(np.delete(rows, self.flagged, axis=0), axis=0)

    def scores(self):
        return np.mean(self.shares[-self.window :], axis=0)

    def hessian(self):
        move, change = self.pairs[-1]
        hessian = np.eye(len(move)) * (change @ move) / (move @ move)
        for move, change in self.pairs[-self.window :]:
            pushed = hessian @ move
            hessian = hessian - np.outer(pushed, pushed) / (move @ pushed) + np.outer(change, change) / (change @ move)
        return hessian


def higher_cluster(scores, rng):
    def fitted(values, k):
        """From each cut of the sorted values, so that one of the starts ends at the optimum."""
        ascending = np.sort(values)
        starts = [[[ascending[:cut].mean()], [ascending[cut:].mean()]] for cut in range(1, len(values))]
        best = min(starts, key=lambda start: np.min((values - np.array(start)) ** 2, axis=0).sum())
        return KMeans(k, init=np.array(best[:k]), n_init=1).fit(values[:, None])

    own, references = (scores - scores.min()) / np.ptp(scores), rng.random((10, len(scores)))
    logs = {k: np.log([fitted(each, k).inertia_ for each in references]) for k in (1, 2)}
    gaps = {k: math.log(np.exp(logs[k]).mean()) - math.log(fitted(own, k).inertia_) for k in (1, 2)}
    if gaps[1] >= gaps[2] - logs[2].std() * math.sqrt(1 + 1 / 10):
        return []
    split = fitted(own, 2)
    return np.flatnonzero(split.labels_ == split.cluster_centers_.argmax()).tolist()
