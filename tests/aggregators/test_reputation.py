"""The default rule over time, on made-up workers whose honest mean is known."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quorumsgd import QuorumError, aggregate
from quorumsgd.aggregators.base import Context
from quorumsgd.aggregators.chain import Chain
from quorumsgd.config.plugin import Plugin

N, F, D = 15, 3, 3000
RULE = Chain.build([Plugin("reputation")], F)


def honest_rows(steps=60):
    """Each holds its own mix of four classes. All answer alike to the model's moves, and each has its own noise."""
    rng = np.random.default_rng(0)
    offsets = rng.dirichlet(np.ones(4), N) @ rng.normal(size=(4, D))
    for _ in range(steps):
        yield torch.from_numpy(offsets + 0.03 * rng.normal(size=D) + 0.05 * rng.normal(size=(N, D))).float()


def final_weights(alter, present=lambda step: np.arange(N)):
    state = {}
    for step, rows in enumerate(honest_rows()):
        alter(rows)
        result = RULE(rows, F, Context(state=state), present(step))
        state = result.state
    return result.weights * N


def echo(rows):
    rows[:F] = rows[F:].mean(0)


def contrary(rows):
    rows[:F] = 2 * MEAN - rows[:F]  # as far from the middle as before, and moving against it


def shifted(rows):
    rows[:F] += 0.6


def far(rows):
    rows[:F] *= 100


MEAN = torch.stack(list(honest_rows())).mean((0, 1))


def test_honest_workers_all_keep_their_say():
    weights = final_weights(lambda rows: None)
    assert weights.min() > 0.55 and weights.max() < 1.3


@pytest.mark.parametrize(("alter", "most"), [(echo, 0.06), (contrary, 0.01), (shifted, 0.3), (far, 0.001)])
def test_each_test_takes_the_attackers_credit(alter, most):
    weights = final_weights(alter)
    assert weights[:F].max() < most and weights[F:].min() > 0.5


def test_credit_stays_with_its_worker_while_others_come_and_go():
    def present(step):
        return np.delete(np.arange(N), 0 if step < 5 else N - 1 if step < 10 else F + step % 12)

    def echo_three(rows):
        rows[[1, 7, 13]] = rows[1].clone()

    weights = final_weights(echo_three, lambda step: present(step) if step < 59 else np.arange(N))
    assert sorted(weights.argsort()[:3]) == [1, 7, 13] and np.sort(weights)[2] < 0.15


@given(
    seed=st.integers(0, 10**6),
    size=st.sampled_from([(3, 1), (5, 2), (11, 2)]),
    d=st.sampled_from([1, 2, 70]),
    poisons=st.lists(st.sampled_from([0, 1, -1, 1e30, -3e37, "copy", "all equal"]), min_size=30, max_size=30),
)
def test_whatever_came_before_the_output_is_no_longer_than_an_honest_row(seed, size, d, poisons):
    (n, f), generator, state = size, torch.Generator().manual_seed(seed), {}
    for poison in poisons:
        rows = torch.randn(n, d, generator=generator)
        if poison == "all equal":
            rows[:] = seed % 2
        else:
            rows[:f] = rows[-1] if poison == "copy" else poison
        before = {name: tensor.clone() for name, tensor in state.items()}
        result = RULE(rows, f, Context(state=state))
        assert all(torch.equal(state[name], before[name]) for name in state)
        assert result.vector.norm() <= 1.0001 * rows[f:].norm(dim=1).max()
        state = result.state


def test_shuffled_rows_cannot_have_a_reputation():
    with pytest.raises(QuorumError, match="remembers each worker, and bucketing shuffles them"):
        aggregate(torch.ones(20, 2), "bucketing+reputation", f=1)
