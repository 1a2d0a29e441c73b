"""Audits of compressed replies, under a named rule."""

import random

import pytest
import torch

from quorumsgd import run
from quorumsgd.compute.rounding import Rounding
from quorumsgd.link.ef21 import Ef21Link
from quorumsgd.ps.verify import audit

JOB = {"workers": 5, "f": 2, "steps": 8, "transport": "inprocess", "checkpoint_every": 0, "rule": "average"}
EVERY_REPLY = JOB | {"audit": {"replies": 5, "tolerance": 1e-3}}
every_codec = pytest.mark.parametrize("codec", ["int8", "int4", "sign", {"name": "top_k", "share": 0.1}], ids=str)


@pytest.fixture(autouse=True)
def seeded_draws(monkeypatch):
    monkeypatch.setattr(audit, "SECRET", random.Random(0))


def bans(result):
    return {worker["rank"]: worker["banned"] for worker in result["workers"] if worker["banned"] is not None}


def lies_from_step_4(gradient, step, rank, factor: float):
    return gradient * factor if step >= 4 + rank else gradient


def rounds_otherwise(gradient, generator):
    return gradient * (1 + 5e-4 * torch.randn(gradient.shape, generator=generator))


@every_codec
def test_honest_codes_pass_with_no_tolerance_and_train_the_model_that_they_would_without_audits(codec):
    job = JOB | {"compress": codec, "worker_momentum": 0}
    audited = run(job | {"audit": {"replies": 5, "tolerance": 0}})
    assert not bans(audited) and audited["model_sha256"] == run(job)["model_sha256"]


@every_codec
def test_a_lie_of_five_percent_is_found_at_once_and_never_reaches_the_model(codec):
    slight, gross = (
        run(EVERY_REPLY | {"compress": codec, "attack": {"name": lies_from_step_4, "factor": factor}})
        for factor in (1.05, -50)
    )
    assert bans(slight) == bans(gross) == {0: 4, 1: 5}
    assert slight["model_sha256"] == gross["model_sha256"]


@every_codec
def test_attackers_who_know_the_honest_updates_are_banned(codec):
    assert bans(run(EVERY_REPLY | {"compress": codec, "attack": "alie"})) == {0: 1, 1: 1}


@every_codec
def test_workers_whose_rounding_tips_their_codes_are_not_banned(codec, monkeypatch):
    def noting(self, task, row):
        def measure(honest):
            tipped.append(bool(gap(honest).any()))
            return gap(honest)

        gap = gap_of(self, task, row)
        return measure

    tipped, gap_of = [], Ef21Link.gap
    monkeypatch.setattr(Ef21Link, "gap", noting)
    monkeypatch.setattr(Rounding, "is_shared_by", lambda *_: False)  # as on other hardware
    assert not bans(run(EVERY_REPLY | {"compress": codec, "attack": rounds_otherwise}))
    assert sum(tipped) >= 8  # of their 16 replies
