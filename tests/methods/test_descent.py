"""Known answers of local_sgd, sam and sampa, on losses that can be followed on paper."""

import pytest
import torch

from quorumsgd import run
from tests.commands import metrics
from tests.methods.jobs import Point, centred_at, path
from tests.runs.training import JOB, trained, with_batch_norm


@pytest.mark.parametrize(
    ("method", "momentum", "expected"),
    [
        ("sgd", 0.9, [2.7, 2.16, 1.458]),
        ({"name": "sam", "rho": 0}, 0.9, [2.7, 2.16, 1.458]),
        ({"name": "sam", "rho": 0.1}, 0.9, [2.694, 2.1432, 1.42716]),
        ("sampa", 0.9, [2.7, 2.1666, 1.4789412]),
        ({"name": "sampa", "pairs": True}, 0.9, [2.7, 2.1666, 1.4789412]),
        ({"name": "sampa", "lambda": 0}, 0.9, [2.7, 2.154, 1.4412]),
        ("sampa", 0, [2.7, 2.4312, 2.18808]),
    ],
)
def test_the_way_down_a_bowl(tmp_path, method, momentum, expected):
    keys = {"model": lambda: Point(3, 4), "data": centred_at(0, 0), "optimizer": {"lr": 0.1, "momentum": momentum}}
    assert path(tmp_path, 3, method=method, **keys) == pytest.approx(expected, abs=1e-9)


def test_local_steps_towards_two_centres(tmp_path):
    # Two steps at 0.1 go 19% of the way, and the mean centre is 2: 0.38, and then 0.38 + 0.19 · 1.62.
    keys = {"model": lambda: Point(0), "data": centred_at(1, 3), "method": {"name": "local_sgd", "local_steps": 2}}
    assert path(tmp_path, 2, **keys) == pytest.approx([0.38, 0.6878], abs=1e-12)
    keys["method"] |= {"server_lr": 0.5}
    assert path(tmp_path, 1, **keys) == pytest.approx([0.19], abs=1e-12)


def test_one_local_step_is_sgd(tmp_path):
    keys = {"worker_momentum": 0, "model": with_batch_norm, "schedule": {"name": "exponential", "gamma": 0.9}}
    local = trained(tmp_path, method={"name": "local_sgd", "local_steps": 1}, **keys)[1]
    torch.testing.assert_close(local, trained(tmp_path, **keys)[1], rtol=0, atol=1e-5)


def test_a_fraction_of_the_workers_takes_part_and_all_get_a_turn(tmp_path):
    summary = run(JOB | {"workers": 25, "method": {"name": "local_sgd", "fraction": 0.28, "local_steps": 1}}, tmp_path)
    assert {record["replies"] for record in metrics(tmp_path)} == {7}
    assert sum(turns := [worker["replies"] for worker in summary["workers"]]) == 7 * 20 and min(turns) > 0


def test_pairs_of_workers_compute_what_single_workers_do(tmp_path):
    keys = {"model": with_batch_norm, "optimizer": "adam", "rule": "centered_clipping"}
    paired = trained(tmp_path, workers=6, method={"name": "sampa", "pairs": True}, **keys)[1]
    torch.testing.assert_close(paired, trained(tmp_path, workers=3, method="sampa", **keys)[1], rtol=0, atol=0)
    assert paired["2.num_batches_tracked"] == 20
