"""Compares each kernel with numpy."""

from itertools import product

import numpy as np
import torch

from quorumsgd.aggregators.kernels.cpu import CpuKernels
from tests.aggregators import reference


def check_against_numpy(kind, device="cpu", d=1131, dtypes=(torch.float32, torch.float64)):
    for dtype in dtypes:
        matrix = torch.randn(13, d, dtype=dtype, generator=torch.Generator().manual_seed(0))
        matrix[2] = torch.nan  # a row that is not taken
        matrix[5] = matrix[4]
        take = np.array([0, 1, *range(3, 12)])
        x, point = matrix.double().numpy()[take], matrix[12].to(device)
        kernels, p = kind(matrix.to(device), take), matrix[12].double().numpy()
        rng = np.random.default_rng(0)
        weights, scales = rng.random((3, 11)) * (rng.random((3, 11)) < 0.8), np.linspace(0.5, 1, 11)
        mixed = kernels.new_matrix(3, dtype)
        assert kernels.mix(weights, mixed)
        single = kernels.new_matrix(1, dtype)
        assert kernels.mix(weights[:1], single)
        trimmed, finite = kernels.rank_mean(2, 9, None, dtype)
        assert finite and kernels.distances(False)[3, 4] == 0
        scaled = x * scales[:, None]
        for result, expected in [
            (trimmed.cpu(), reference.trimmed_mean(x, 2)),
            (kernels.rank_mean(5, 6, 9, dtype)[0].cpu(), reference.meamed(x, 2)),
            (mixed.cpu(), weights @ x),
            (single.cpu(), weights[:1] @ x),
            (kernels.distances(False), ((x[:, None] - x) ** 2).sum(2)),
            (kernels.distances(True, scales), ((scaled[:, None] - scaled) ** 2).sum(2)),
            (kernels.distances(False, scales, point), (((scaled[:, None] - scaled) * p) ** 2).sum(2)),
            (kernels.variances(scales)[0].cpu(), scaled.var(0)),
            (kernels.clamped_sum(weights[0] / 3, 3)[0].cpu(), (weights[0] @ x / 3).clip(*np.sort(x, 0)[[3, 7]])),
            (kernels.sign_sums()[0].cpu(), np.sign(x).sum(0)),
            (kernels.added_to([-point, *[point] * 10], 2)[0].cpu(), (x + [-p, *[p] * 10]).clip(-2, 2)),
            (kernels.gram(True, 1), (x - x[1]) @ (x - x[1]).T),
            (kernels.distances_to(None), (x**2).sum(1)),
            (kernels.distances_to(point), ((x - p) ** 2).sum(1)),
            (kernels.dots(point), x @ p),
        ]:
            np.testing.assert_allclose(result, expected, rtol=1e-6, atol=2e-6)
        for column, value in product((0, d - 1), (torch.nan, -torch.inf)):
            spoilt = matrix.to(device, copy=True)
            spoilt[0, column] = value
            assert not kind(spoilt, take).rank_mean(5, 6, None, dtype)[1]
            assert not kind(spoilt, take).clamped_sum(np.zeros(11), 3)[1]
            assert not kind(spoilt, take).sign_sums()[1]
            assert not kind(spoilt, take).added_to([point] * 11, 2)[1]
            assert not kind(spoilt, take).variances(scales)[1]
            assert not kind(spoilt, take).mix(np.ones((1, 11)), single)
            assert not np.isfinite(kind(spoilt, take).distances(False)).all()


def check_sorts(values, kind=CpuKernels):
    """Compare the passes that sort with their definitions, and return the bytes of their results."""
    n, x, matrix = len(values), values.astype(np.float64), torch.from_numpy(values)
    kernels, f, ranked = kind(matrix, np.arange(n)), n // 5, np.sort(x, axis=0)
    middle, weights = ((n - 1) // 2, n // 2 + 1), np.linspace(-1, 1.1, n) / n**0.5
    nearest = np.abs(x - np.median(x, axis=0)).argsort(axis=0, kind="stable")
    results = []
    for (result, finite), expected in [
        (kernels.rank_mean(*middle, None, torch.float64), np.median(x, axis=0)),
        (kernels.rank_mean(f, n - f, None, matrix.dtype), ranked[f : n - f].mean(axis=0)),
        (kernels.rank_mean(*middle, n - f, matrix.dtype), np.take_along_axis(x, nearest[: n - f], 0).mean(axis=0)),
        (kernels.rank_mean(*middle, f + 3, matrix.dtype), np.take_along_axis(x, nearest[: f + 3], 0).mean(axis=0)),
        (kernels.clamped_sum(weights, f), (weights @ x).clip(ranked[f], ranked[-1 - f])),
    ]:
        assert finite
        np.testing.assert_allclose(result, expected, rtol=np.finfo(result.numpy().dtype).eps, atol=1e-13)
        results.append(result.numpy().tobytes())
    return results


def check_floors(kind, dtype=torch.float32):
    matrix = torch.randn(9, 30_011, dtype=dtype, generator=torch.Generator().manual_seed(0))
    matrix[1], matrix[2], matrix[3] = matrix[1].relu(), matrix[2].sign(), (3 * matrix[3]).round()
    matrix[4], matrix[5], matrix[6] = 0, torch.nan, matrix[6].sort().values
    take, layers = np.array([8, 0, 1, 2, 3, 4, 6, 7]), [slice(3, 9000), slice(9100, 9101), slice(10_000, 30_011)]
    kernels, x, weights = kind(matrix, take), matrix.numpy()[take], np.linspace(0, 1, 8)
    sizes = np.sort(np.abs(np.hstack([x[:, at] for at in layers])))
    for k in (1, 2, 300, 9000, 20_000, sizes.shape[1]):
        floors = kernels.floors(layers, k)
        assert (floors == np.nextafter(sizes[:, -k], sizes[:, -1])).all()
        kept = np.where(np.abs(x) >= floors[:, None], x, 0).astype(np.float64)
        counts = [(kept**2).sum(axis=1), np.sign(kept).sum(axis=1), (kept != 0).sum(axis=1)]
        np.testing.assert_allclose(kernels.census(floors), counts, rtol=1e-12)
        np.testing.assert_allclose(kernels.sparse_sum(weights, floors), weights @ kept, rtol=1e-7, atol=1e-14)
