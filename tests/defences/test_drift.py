"""On unlike hardware, gaps that keep one direction are a lie, however small each is. Rounding is none."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from quorumsgd import run
from quorumsgd.compute.rounding import Rounding, jittered
from quorumsgd.messages import ROW
from quorumsgd.ps.verify.drift import SKETCH_SIZE, Sketcher, Trend
from quorumsgd.task import Task
from tests.defences.claims import SMOOTH, claim, count_computations, recomputer, shifted

MODEL = {"model": {"name": "mlp", "hidden": 8}}


def training(plan, server, steps, lr=0.1):
    """Yield each task of a plain loop, with the server's result."""
    model = plan.learner.snapshot()
    for step in range(1, steps + 1):
        task = Task("grad", step, 0, model)
        own = server.result(task)
        yield task, own
        model = model | {"parameters": model["parameters"] - lr * own.tensors[ROW]}


def push(own, share, seed=0):
    row = own.tensors[ROW]
    direction = torch.randn(len(row), generator=torch.Generator().manual_seed(seed))
    return share * row.norm() * direction / direction.norm()


def first_mismatch(server, rounds, claimed):
    for task, own in rounds:
        mismatch = server.mismatch(claim(task, claimed(task, own)), own)
        if mismatch:
            return task.step, mismatch
    return None, None


@settings(max_examples=20)
@given(st.integers(1, 5000), st.integers(0, 1000))
def test_a_sketch_keeps_lengths_and_inner_products(size, seed):
    one, other = torch.randn(2, size, generator=torch.Generator().manual_seed(seed)) + 1
    sketcher = Sketcher(random.Random(seed))
    first, second = (sketcher({ROW: each}, {ROW: float(each.norm())}) for each in (one, other))
    # Each estimate has a deviation of at most √(2 / 1021) = 0.044.
    assert len(first) == SKETCH_SIZE and float(first @ first) == pytest.approx(1, abs=0.2)
    assert float(first @ second) == pytest.approx(float(torch.cosine_similarity(one, other, dim=0)), abs=0.2)


def test_the_score_is_the_sum_of_the_excesses_over_their_length():
    trend, axis = Trend(), torch.eye(SKETCH_SIZE, dtype=torch.float64)[0]
    for step, size in enumerate([2, 4, 5], start=7):
        trend.add(step, size * axis, allowed=1)
    assert (trend.score, trend.since) == (pytest.approx((3 + 4) / 5), 7)  # the first only sets the direction
    trend.add(10, -6 * axis, allowed=1)
    assert trend.score == 0


@pytest.mark.parametrize(
    ("precision", "share", "latest"),
    # A score of 4 takes 16 equal pushes. In bfloat16 the trial must also wait for its controls' noise to fall.
    [("float32", 0.002, 48), ("float32", 0.009, 48), ("bfloat16", 0.019, 150)],
)
def test_a_steady_lie_within_the_tolerance_is_found_and_dated(precision, share, latest):
    plan, server = recomputer(**MODEL, precision=precision, tolerance=max(0.01, 1.05 * share))

    def lying_from_step_30(task, own):
        return shifted(own, push(own, share * (task.step >= 30)))

    step, mismatch = first_mismatch(server, training(plan, server, latest, lr=0.01), lying_from_step_30)
    assert step >= 46 and 27 <= mismatch.since <= 30 and "in one direction" in mismatch.detail


def test_noise_does_not_hide_a_lie():
    plan, server = recomputer(**MODEL)

    def masked(task, own):
        return shifted(own, push(own, 0.003) + push(own, 0.009, seed=task.step))

    assert first_mismatch(server, training(plan, server, 80), masked)[1].since <= 5


def test_a_worker_is_a_suspect_after_four_such_audits_and_is_cleared_by_honest_ones():
    plan, server = recomputer(**MODEL)
    suspected = []
    for task, own in training(plan, server, 20):
        assert not server.mismatch(claim(task, shifted(own, push(own, 0.004 * (task.step <= 4)))), own)
        suspected.append(server.is_suspect(0))
    assert suspected[:4] == [False, False, False, True] and not suspected[-1] and not server.is_suspect(1)


def test_gaps_of_the_same_size_in_any_direction_cost_neither_a_ban_nor_a_computation():
    plan, server = recomputer(**MODEL)
    computed = count_computations(server)
    rounds = training(plan, server, 300)
    assert first_mismatch(server, rounds, lambda task, own: shifted(own, push(own, 0.009, task.step))) == (None, None)
    assert len(computed) == 300


def test_a_result_that_is_audited_again_after_rollbacks_counts_once():
    plan, server = recomputer(**MODEL)
    rounds = list(training(plan, server, 2)) * 30
    assert first_mismatch(server, rounds, lambda task, own: shifted(own, push(own, 0.009))) == (None, None)
    assert not server.is_suspect(0)


def test_gaps_to_peers_that_add_up_lead_to_disputes_and_count_as_no_evidence():
    plan, server = recomputer(**MODEL)
    agreed = []
    for task, own in training(plan, server, 60):
        agreed.append(server.agrees(claim(task, own), shifted(own, push(own, 0.009))))
        assert server.mismatch(claim(task, own), own) is None and not server.is_suspect(0)
    assert agreed == [True] * 3 + [False] * 57


def linear():
    return torch.nn.Linear(2, 1)


def line():
    inputs = torch.randn(64, 2, generator=torch.Generator().manual_seed(0))
    return [TensorDataset(inputs, inputs @ torch.tensor([[1.3], [-0.7]]) + 0.1 * inputs[:, :1].sin())] * 2


@pytest.mark.parametrize("secret", range(3))
@pytest.mark.parametrize(
    ("keys", "lr"),
    [(MODEL | {"batch": 400}, 1e-6), ({"data": line, "model": linear, "loss": "mse", "batch": 16}, 0.05)],
    ids=["a model that hardly moves", "three weights at their optimum"],
)
def test_weights_that_are_rounded_the_same_way_in_every_step_are_no_lie(keys, lr, secret):
    """The server rounds them to bfloat16, and the worker does not."""
    (plan, server), (_, worker) = recomputer(**keys, precision="bfloat16", secret=secret), recomputer(**keys)
    rounds = training(plan, server, 120, lr)
    assert first_mismatch(server, rounds, lambda task, own: worker.result(task)) == (None, None)


def test_a_trial_that_clears_a_worker_ends_and_spares_the_others():
    """The gap is what one fixed jitter gives, as a systematic rounding error would."""
    plan, server = recomputer(**MODEL, precision="bfloat16", tolerance=0.02, batch=400)
    _, worker = recomputer(**MODEL, precision="bfloat16", batch=400)
    suspected = []
    for task, own in training(plan, server, 100, lr=0.01):
        moved = jittered(task.tensors["parameters"], server.learner, seed=0)
        result = worker.result(task._replace(tensors={"parameters": moved}))
        assert server.mismatch(claim(task, result, worker=task.step // 70), own) is None
        suspected.append(server.is_suspect(task.step // 70))
    assert any(suspected[:20]) and not any(suspected[60:])


@pytest.mark.parametrize(
    "keys", [{}, {"compress": "int4", "steps": 80}, {"audit": {"replies": 3, "by": "peers"}}], ids=str
)
def test_the_verified_mean_undoes_a_whole_drift(keys, monkeypatch):
    monkeypatch.setattr(Rounding, "of", lambda *arguments: Rounding())
    job = {"model": SMOOTH, "workers": 3, "f": 1, "steps": 50, "audit": 3, "transport": "inprocess"} | keys
    attacked = run(job | {"attack": {"name": "within_tolerance", "start": 8}})
    assert [worker["banned"] is not None for worker in attacked["workers"]] == [True, False, False]
    assert attacked["undone_steps"] >= 16 and attacked["model_sha256"] == run(job)["model_sha256"]
