"""The herding bound of CD-GraB's orders against random ones, on 4 workers' 1,000 unit vectors each."""

import numpy as np
import torch

from benchmarks.table import Table
from quorumsgd.methods.cd_grab import balanced, first_state


def unit_vectors(seed: int) -> np.ndarray:
    vectors = np.random.default_rng(seed).standard_normal((4, 1000, 16))
    vectors /= np.linalg.norm(vectors, axis=2, keepdims=True)
    return vectors - vectors.mean(axis=(0, 1))


def reordered(vectors: np.ndarray, passes: int, coordinated: bool = True) -> np.ndarray:
    workers, length, size = vectors.shape
    state = first_state(torch.arange(length).repeat(workers, 1), size, coordinated)
    for _ in range(passes):
        ordered = [torch.from_numpy(own)[order] for own, order in zip(vectors, state["order"], strict=True)]
        state = balanced(state, 0, length, {rank: own[::2] - own[1::2] for rank, own in enumerate(ordered)})
    return state["order"].numpy()


def herding_bound(vectors: np.ndarray, orders: np.ndarray) -> float:
    """The largest coordinate of any partial sum, taken position by position and by rank within a position."""
    ordered = np.take_along_axis(vectors - vectors.mean(axis=(0, 1)), orders[:, :, None], axis=1)
    return float(np.abs(ordered.transpose(1, 0, 2).reshape(-1, vectors.shape[2]).cumsum(axis=0)).max())


def main() -> int:
    table, in_order = Table("order", "herding bound, mean of 5 seeds"), np.tile(np.arange(1000), (4, 1))
    orders = {
        "random": lambda vectors, seed: np.random.default_rng(seed).permuted(in_order, axis=1),
        "10 passes, coordinated": lambda vectors, seed: reordered(vectors, 10),
        "10 passes, each worker alone": lambda vectors, seed: reordered(vectors, 10, coordinated=False),
    }
    for name, order in orders.items():
        bounds = [herding_bound(vectors := unit_vectors(seed), order(vectors, seed)) for seed in range(5)]
        table.row(name, f"{np.mean(bounds):.1f}")
    return table.missed


if __name__ == "__main__":
    raise SystemExit(main())
