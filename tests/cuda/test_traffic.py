"""What crosses between host and GPU, and how often the host waits, as the stand-in counts it."""

from dataclasses import asdict
from itertools import cycle, product

import pytest
import torch

from quorumsgd import run
from quorumsgd.aggregators.base import Context
from quorumsgd.aggregators.chain import Chain
from quorumsgd.attacks.base import Setting, View
from quorumsgd.config.plugin import Plugin
from quorumsgd.data.digits import digits
from quorumsgd.messages import ROW, Message
from quorumsgd.ps.replies import Gathered
from quorumsgd.task import Form, Result
from quorumsgd.transport.frames import encode
from tests.attacks.views import attack

# The size of the standard test's model: 65 * 254 + 255 * 10 = 19,060 parameters.
JOB = {"workers": 15, "f": 3, "model": {"hidden": 254}, "device": "cuda", "transport": "inprocess", "batched": True}
JOB |= {"eval_every": 0, "checkpoint_every": 0}
MODEL_BYTES = 4 * 19_060


def counts_of_a_step(stand_in, **keys):
    """Whatever a run does once is in both of these."""
    totals = []
    for steps in (1, 2, 3):  # the first fills caches
        with stand_in.counting() as counts:
            summary = run(JOB | keys | {"steps": steps})
        totals.append(asdict(counts))
    assert summary["workers"][-1]["replies"] == 3
    return {name: totals[2][name] - totals[1][name] for name in totals[2]}


@pytest.mark.parametrize(
    ("rule", "attack"),
    [
        *[("scaled_caf", each) for each in ("none", "nan", "gaussian", "label_flip", "min_max", "slow_flip")],
        ("scaled_caf", {"name": "stale", "lag": 1}),
        *[("scaled_caf", each) for each in ("optimal_alie", "optimal_ipm", "optimal_shift")],
        *[(each, "optimal_alie") for each in ("median", "krum", "nnm+trimmed_mean", "flag", "centered_clipping")],
        ("reputation", "optimal_shift"),
        ("krum", "fang"),
    ],
)
def test_a_batched_step_moves_under_one_model_and_waits_at_most_20_times(stand_in, rule, attack):
    counts = counts_of_a_step(stand_in, rule=rule, attack=attack)
    assert 0 < counts["to_device"] + counts["to_host"] <= MODEL_BYTES
    assert 0 < counts["waits"] <= 20


@pytest.mark.parametrize("keys", [{}, {"method": "sampa", "optimizer": "adam"}, {"method": "local_sgd"}])
def test_without_batching_only_the_batches_cross(stand_in, keys):
    counts = counts_of_a_step(stand_in, batched=False, batch=2, attack="alie", audit=False, **keys)
    assert counts["to_device"] + counts["to_host"] <= MODEL_BYTES


def test_a_verified_step_with_one_audit_keeps_to_the_same_bounds(stand_in, monkeypatch):
    chances = cycle([1] + [0] * 14)
    monkeypatch.setattr("quorumsgd.ps.verify.spot_checks.CLOSING_STEPS", 0)
    monkeypatch.setattr("quorumsgd.ps.verify.spot_checks.chance_of_audit", lambda *_: next(chances))
    counts = counts_of_a_step(stand_in)
    assert 0 < counts["to_device"] + counts["to_host"] <= MODEL_BYTES
    assert 0 < counts["waits"] <= 20, counts


def test_rows_cross_the_wire_through_pinned_memory(stand_in):
    gathered = Gathered(Form({ROW: 1000}), {ROW: torch.zeros(2, 1000, device="cuda")}, quorum=1)
    with stand_in.counting() as counts:
        gathered.store({1: Result({ROW: torch.ones(1000)})})
        assert (counts.to_device, counts.waits) == (4000, 0)
        (sent,) = encode(Message("grad", 2, {"parameters": gathered.matrices[ROW][1]})).tensors
    assert (counts.to_host, counts.pageable) == (4000, 0) and sent.tolist() == [1] * 1000


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        *product(
            ["optimal_alie", "optimal_ipm", "optimal_shift"], ["auto", "reputation", "nnm+median", "centered_clipping"]
        ),
        *product(["optimal_alie"], ["arc+caf", "monna", "flag"]),
        *product(["optimal_alie", "fang"], ["multi_krum"]),
    ],
)
def test_a_search_on_a_gpu_does_the_damage_that_it_does_on_the_cpu(name, rule):
    generator, chain, state = torch.Generator().manual_seed(0), Chain.build([Plugin(rule)], 2), {}
    centres = 1 + torch.randn(9, 2500, generator=generator)
    for _ in range(25):  # a past, so that a rule with state uses it
        rows = centres + 0.3 * torch.randn(9, 2500, generator=generator) + 0.2 * torch.randn(2500, generator=generator)
        past, state = state, chain(rows, 2, Context(state=state)).state

    def damage(device):
        """Where a rule clips, many strengths do the same damage, and rounding picks among them."""
        own = rows.to(device)
        kept = {key: value.to(device) if key in ("sample", "centre") else value for key, value in past.items()}
        view, attacked = View(Setting(9, 2, 2, chain, digits()), 0, 25, own[0], own[2:], kept, own[:2]), rows.clone()
        attacked[:2], later = attack(name).forge(view).cpu(), past
        for _ in range(3 if name == "optimal_shift" else 1):
            result = chain(attacked, 2, Context(state=later))
            later = result.state
        return (result.vector - rows[2:].mean(dim=0)).norm().item()

    assert damage("cuda") == pytest.approx(damage("cpu"), rel=1e-3)
