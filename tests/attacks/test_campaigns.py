"""When attacks run, and several at once."""

import pytest
import torch

from quorumsgd import Config, QuorumError, run
from quorumsgd.config.attackers import attack_counts
from tests.attacks.runs import JOB, rows_of
from tests.commands import events, metrics


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("name", ["reverse", "ipm", "backdoor", "lotka_volterra", "slow_flip", "stale"])
def test_an_attack_runs_from_start_to_stop_in_every_other_step(name, batched):
    attacked = rows_of(attack={"name": name, "start": 3, "stop": 7, "every": 2}, batched=batched)
    differs = (attacked != rows_of(batched=batched)).any(dim=2)
    assert differs.nonzero().tolist() == [[step - 1, rank] for step in (3, 5, 7) for rank in range(3)]


def test_a_worker_misbehaves_on_the_wire_only_in_its_window(tmp_path):
    run(JOB | {"f": 1, "attack": {"name": "wrong_shape", "start": 2, "stop": 3}}, tmp_path)
    assert [event["step"] for event in events(tmp_path, "rejected")] == [2, 3]


def test_several_attacks_take_the_ranks_in_turn_and_know_only_the_honest_rows():
    attacks = [
        {"name": "ipm", "epsilon": 2, "count": 1},
        {"name": "sign_flip", "count": 1},
        {"name": "mimic", "count": 2},
    ]
    rows, clean = rows_of(attack=attacks), rows_of()
    expected = [-2 * clean[:, 4:].mean(dim=1), -clean[:, 1], clean[:, 4], clean[:, 4], *clean[:, 4:].unbind(1)]
    torch.testing.assert_close(rows, torch.stack(expected, dim=1))


@pytest.mark.parametrize(
    ("keys", "counts"),
    [
        ({"attack": ["alie", "ipm"]}, [2, 1]),
        ({"attack": ["alie", {"name": "ipm", "Count": "2"}], "attackers": 5}, [3, 2]),
        ({"attack": [{"name": "ipm", "count": 2}]}, [2]),
        ({"attack": [{"name": "ipm", "count": 2}, "nan"], "attackers": 0}, [0, 0]),
    ],
)
def test_attacks_without_a_count_share_the_rest(keys, counts):
    assert attack_counts(Config(**JOB | keys)) == counts


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"attack": {"name": "ipm", "start": 5, "stop": 4}}, "attack.stop is 4, before its start at 5"),
        ({"attack": ["nan", {"name": "ipm", "every": 0}]}, "attack.1.every cannot be 0"),
        ({"attack": {"name": "ipm", "count": 2}}, "For one attack, set attackers"),
        ({"attack": [{"name": "ipm", "count": 2}], "attackers": 3}, "counts add up to 2"),
        ({"attack": [{"name": "ipm", "count": 3}, "nan"]}, "f is 3, but the listed attacks need 4"),
        ({"attack": ["none", "nan"]}, "lists none"),
    ],
)
def test_a_slip_is_named(keys, message):
    with pytest.raises(QuorumError, match=message):
        run(JOB | keys)


def test_a_function_keeps_an_option_called_start():
    def late(gradient, step, start=0):
        return gradient * start

    assert torch.equal(rows_of(attack={"name": late, "start": 5})[:, 0], 5 * rows_of()[:, 0])


@pytest.mark.parametrize(
    ("attack", "evaluated"),
    [
        ({"name": "backdoor", "stop": 7}, [7, 107, 110]),
        ([{"name": "backdoor", "stop": 7}, "sign_flip"], [7, 107, 110]),
        ([{"name": "backdoor", "stop": 7}, {"name": "sign_flip", "stop": 50}], [7, 107, 110]),
        ([{"name": "backdoor", "stop": 7}, {"name": "neurotoxin", "stop": 9}], [7, 9, 109, 110]),
    ],
)
def test_the_model_is_evaluated_when_an_attack_with_a_goal_stops_and_100_steps_later(tmp_path, attack, evaluated):
    run(JOB | {"steps": 110, "eval_every": 0, "batched": True, "attack": attack}, tmp_path)
    assert [line["step"] for line in metrics(tmp_path) if "attack_success_rate" in line] == evaluated
