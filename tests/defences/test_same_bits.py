"""Where a worker rounds as the server does, an audit allows no difference at all."""

import math
import random
from dataclasses import replace

import pytest
import torch

from quorumsgd import run
from quorumsgd.compute.rounding import FINGERPRINT, Rounding, RoundingOptions
from quorumsgd.messages import ROW
from quorumsgd.task import Task
from tests.commands import events
from tests.defences.claims import SMOOTH, UNLIKE, claim, count_computations, recomputer, shifted
from tests.runs.jobs import cluster, start_server, start_workers

LOCAL, CLUSTER = Rounding(is_everyones=True), Rounding("ours")
ON_A_CLUSTER = RoundingOptions("cpu", threads=1, deterministic=False, compile=False, batch=8, cluster="some")


def audit(**keys):
    """Return a server, a task, its honest result, and that with the last bit of one number changed."""
    plan, server = recomputer(**keys)
    task = Task("grad", 1, 0, plan.learner.snapshot())
    own = server.result(task)
    row = own.tensors[ROW].clone()
    row[-1] = row[-1].nextafter(torch.tensor(math.inf))
    return server, task, own, own._replace(tensors={ROW: row})


def rounding(plan, **changes):
    learner = plan.learner.copy(torch.device("cpu"))
    return Rounding.of(learner, plan.learner, plan.data, replace(ON_A_CLUSTER, **changes))


@pytest.mark.parametrize(
    ("known", "tolerance", "fingerprint", "is_exact"),
    [
        (LOCAL, 0.01, None, True),
        (LOCAL, 0.01, "theirs", True),
        (LOCAL, 0.02, None, False),
        (CLUSTER, 0.01, "ours", True),
        (CLUSTER, 0.01, "theirs", False),
        (CLUSTER, 0.01, None, False),
        (CLUSTER, 0, "theirs", True),
        (UNLIKE, 0.01, None, False),
    ],
)
def test_one_bit_is_a_lie_only_where_the_same_bits_are_due(known, tolerance, fingerprint, is_exact):
    server, task, own, other = audit(rounding=known, tolerance=tolerance)
    honest, false = (claim(task, shifted(each, **{FINGERPRINT: fingerprint})) for each in (own, other))
    peers = shifted(own, **known.values)
    assert server.mismatch(honest, own) is None and server.agrees(honest, peers)
    assert bool(server.mismatch(false, own)) == is_exact
    assert server.agrees(false, peers) != is_exact


def test_two_peers_with_one_fingerprint_must_give_the_same_bits_though_the_server_has_another():
    server, task, own, other = audit(rounding=CLUSTER)
    claimed = claim(task, shifted(other, fingerprint="theirs"))
    assert not server.agrees(claimed, shifted(own, fingerprint="theirs"))
    assert server.mismatch(claimed, own) is None


@pytest.mark.parametrize(
    ("known", "factor", "is_false"), [(LOCAL, 1 + 1e-12, 1), (UNLIKE, 1.005, 0), (UNLIKE, 1.05, 1)]
)
def test_the_reported_loss_is_compared_too(known, factor, is_false):
    server, task, own, _ = audit(rounding=known)
    claimed = claim(task, shifted(own, loss=factor * own.values["loss"]))
    assert server.agrees(claimed, own) != is_false
    assert ("its loss" in str(server.mismatch(claimed, own))) == is_false


def test_a_server_whose_own_bits_vary_goes_by_the_tolerance_from_then_on_and_says_so_once(caplog):
    server, task, own, other = audit(rounding=LOCAL)
    results, compute = [other, own], server.result  # the second repeat differs
    server.result = lambda task: results.pop() if results else compute(task)
    assert [server.mismatch(claim(task, other), own) for _ in range(3)] == [None] * 3
    assert server.agrees(claim(task, other), own) and caplog.text.count("got other bits") == 1
    assert server.mismatch(claim(task, shifted(own, own.tensors[ROW])), own)


def test_a_finite_row_in_place_of_one_that_overflows_is_a_lie(caplog):
    server, task, own, _ = audit(rounding=LOCAL)
    task = task._replace(tensors={"parameters": task.tensors["parameters"] * math.inf})
    assert server.mismatch(claim(task, own), server.result(task)) and "other bits" not in caplog.text


def test_the_jitter_follows_neither_from_the_seed_nor_from_the_step():
    server, task, own, _ = audit()
    server = replace(server, secret=random.SystemRandom())
    computed = count_computations(server)
    for _ in range(2):
        assert server.mismatch(claim(task, shifted(own, own.tensors[ROW])), own)
    # The task's own model, and twice 16 that are moved.
    assert len({each.tensors["parameters"].numpy().tobytes() for each in computed}) == 33


def test_only_kernels_that_repeat_are_held_to_the_bit():
    plan, _ = recomputer()
    assert rounding(plan, cluster=None) == rounding(plan, cluster=None, threads=2, deterministic=True) == LOCAL
    assert rounding(plan, cluster=None, threads=2) == rounding(plan, compile=True) == UNLIKE


def test_the_fingerprint_changes_with_what_decides_the_rounding(monkeypatch):
    plan, _ = recomputer()
    seen = [rounding(plan)]
    assert seen[0] == rounding(plan) and not seen[0].is_everyones
    seen.append(rounding(plan, threads=2, deterministic=True))
    seen.append(rounding(recomputer(precision="bfloat16")[0]))  # which only the probe shows
    monkeypatch.setenv("MKL_CBWR", "COMPATIBLE")
    seen.append(rounding(plan))
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    seen.append(rounding(plan))
    assert len({each.fingerprint for each in seen} - {None}) == 5


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_local_run_believes_no_claim_of_other_hardware(precision):
    job = {"workers": 4, "f": 1, "rule": "median", "audit": 4, "steps": 2, "transport": "inprocess"}
    result = run(job | {"attack": "within_tolerance", "precision": precision})
    assert [worker["banned"] for worker in result["workers"]] == [1, None, None, None]


def test_on_a_cluster_each_worker_is_held_to_what_its_fingerprint_allows(commands, tmp_path, monkeypatch):
    """Both liars stay within the tolerance, and only worker 1 claims other hardware. Worker 3 has other kernels."""
    liars = [{"name": "within_tolerance", "other_hardware": claims, "count": 1} for claims in (False, True)]
    cluster(commands, workers=5, f=2, min_f=0, rule="median", audit=5, steps=25, model=SMOOTH, attack=liars)
    start_workers(commands, [0, 1, 2, 4])
    with monkeypatch.context() as other_host:
        other_host.setenv("ATEN_CPU_CAPABILITY", "default")
        start_workers(commands, [3])
    start_server(commands).succeeds()
    first, second = events(tmp_path / "out", "banned")
    assert (first["worker"], first["step"]) == (0, 1) and "the same bits" in first["detail"]
    assert second["worker"] == 1 and "since step 1, " in second["detail"]
