"""Inputs and checks that the tests of rules share."""

import numpy as np
import torch

from quorumsgd.aggregators.base import Context
from quorumsgd.aggregators.chain import Chain


def sample(n, d, f, seed=0):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(n, d)) * rng.uniform(0.5, 2, (n, 1)) + rng.normal(size=d)
    rows[rng.permutation(n)[:f]] *= -7
    return torch.from_numpy(rows)


ATTACKERS = [1, 4, 6]


def nobody(rows, step, rng):
    pass


def echo(rows, step, rng):
    """Near copies, which drift apart until they are echoes no more."""
    rows[ATTACKERS] = rows[1] + 0.005 * (1 + step) * rng.normal(size=rows[ATTACKERS].shape)


def rounds(attack, together=0.2, n=13, d=40, steps=50):
    """Yield f, the present workers and all rows. Honest ones mix four classes, and change together and alone."""
    rng = np.random.default_rng(0)
    offsets = rng.dirichlet(np.ones(4), n) @ rng.normal(size=(4, d))
    for step in range(steps):
        rows = offsets + together * rng.normal(size=d) + 0.15 * rng.normal(size=(n, d))
        if not together:  # changes that cancel, as at an optimum, make the typical cosine negative
            rows += offsets.mean(0) - rows.mean(0)
        attack(rows, step, rng)
        joined = n - 2 if step < 6 else n  # so the state has to grow
        absent = [n - 1] if 20 <= step < 28 else rng.choice(n, rng.integers(3))
        f = {9: 0, 10: 1, 11: 2, 33: 4, 34: 0, 35: 2, 36: 1}.get(step, 3)
        yield f, rng.permutation(np.setdiff1d(np.arange(joined), absent)), rows


def assert_follows(plugin, expected, rounds, dtype=torch.float64, tolerance=1e-9):
    chain, state = Chain.build([plugin], 3), {}
    for step, (f, present, rows) in enumerate(rounds):
        matrix = torch.from_numpy(rows[present]).to(dtype)
        result = chain(matrix, f, Context(state=state, ranks=present))
        state = result.state
        vector = expected.step(dict(zip(present.tolist(), matrix.double().numpy(), strict=True)), f)
        np.testing.assert_allclose(result.vector, vector, rtol=0, atol=tolerance, err_msg=f"step {step}")
        result.vector.zero_()  # as an optimizer may; the state must not notice
    return state
