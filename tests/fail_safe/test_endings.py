"""How a run ends when numbers overflow, and what it says."""

import math

import pytest
import torch
from torch import nn

from quorumsgd import QuorumError, run
from tests.commands import events

JOB = {"workers": 3, "steps": 1, "transport": "inprocess", "batch": 1}


def samples(spoilt_train=(), spoilt_test=()):
    def part(count, spoilt):
        return [(torch.eye(3)[index % 3] * (math.nan if index in spoilt else 1), index % 3) for index in range(count)]

    return lambda: (part(30, spoilt_train), part(9, spoilt_test))


def test_a_model_that_overflows_in_its_last_step_has_diverged():
    assert run(JOB | {"optimizer": {"lr": 1e30}})["status"] == "diverged"


def test_a_nan_in_the_test_data_is_no_divergence():
    result = run(JOB | {"data": samples(spoilt_test=[8])})
    assert (result["status"], result["test_loss"]) == ("finished", None)


def test_a_nan_batch_that_the_quorum_needs_points_to_the_data():
    with pytest.raises(QuorumError, match=r"(?s)no quorum.*NaN.*The same batches would overflow again"):
        run(JOB | {"data": samples(spoilt_train=[7]), "steps": 10})


def test_a_step_with_two_exchanges_lowers_f_in_one_event(tmp_path):
    run(JOB | {"f": 1, "min_f": 0, "attack": "crash", "method": "sam", "steps": 3, "audit": False}, tmp_path)
    assert len(events(tmp_path, "lowered_f")) == 1


def test_a_resume_refuses_another_constant_buffer_but_not_one_that_is_rounded_otherwise(tmp_path):
    factors = [1.1]

    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(64, 10)
            self.register_buffer("factor", torch.tensor(factors[-1]), persistent=False)

        def forward(self, images):
            return super().forward(self.factor * images.flatten(1))

    run(JOB | {"model": Scaled}, tmp_path)
    factors.append(1.1000002)
    run(JOB | {"model": Scaled, "steps": 2}, tmp_path, resume=True)
    factors.append(-1.1)
    with pytest.raises(QuorumError, match="buffers outside the state_dict"):
        run(JOB | {"model": Scaled, "steps": 3}, tmp_path, resume=True)
