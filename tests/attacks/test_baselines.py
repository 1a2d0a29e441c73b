import numpy as np
import pytest
import torch

from quorumsgd import run
from quorumsgd.config.load import load_config
from quorumsgd.data.shard import Shard
from quorumsgd.plan.prepare import prepare
from tests.attacks.runs import HARM_JOB, rows_of
from tests.attacks.views import attack, data, setting


def test_each_attacker_of_dba_sets_one_of_the_four_bars():
    black = data().black_and_white[0]
    marks = []
    for rank in range(5):
        shard = attack("dba").poison(Shard(data().train, np.arange(9), 2, 0, rank), setting(11, 5))
        batch = shard.samples.batch(np.arange(2))
        inputs, targets = shard.alter(batch._replace(inputs=batch.inputs * 0 + black), None, 0)
        marks.append((inputs[0, 0] > black.item()).nonzero().tolist())
        assert targets.tolist() == [0, batch.targets[1]] and (inputs[1] == black).all()
    bars = [[[row, column] for column in columns] for row in (0, 3) for columns in ((0, 1, 2), (5, 6, 7))]
    assert marks == [*bars, bars[0]]


@pytest.mark.parametrize("name", ["dba", "neurotoxin"])
def test_the_whole_trigger_takes_hold_without_showing_in_the_accuracy(name):
    job = HARM_JOB | {"rule": "average", "attack": {"name": name, "target": 3}, "steps": 100, "batched": True}
    attacked, control = run(job), run(job | {"attackers": 0})
    assert attacked["attack_success_rate"] > 0.9 > 0.5 > control["attack_success_rate"] and attacked["accuracy"] > 0.85


@pytest.mark.parametrize(("options", "batches"), [({}, 30), ({"batches": 2}, 2)])
def test_neurotoxin_is_the_backdoor_outside_the_coordinates_with_the_largest_clean_gradient(options, batches):
    toxin, backdoor = (rows_of(attack=each, steps=2)[:, 0] for each in ({"name": "neurotoxin"} | options, "backdoor"))
    clean = rows_of(attack="none", steps=batches)[:, 0].sum(dim=0)  # one batch in each step, on one model
    busiest = clean.abs().argsort(descending=True)[: round(0.05 * len(clean))]
    assert torch.equal(toxin, backdoor.index_fill(1, busiest, 0))


def test_poisonedfl_keeps_its_signs_and_backs_off_when_the_model_does_not_follow():
    seen = []

    def honest_mean(rows):
        seen.append((rows[0], rows[2:].mean(dim=0)))
        return seen[-1][1]

    options = {"name": "poisonedfl", "window": 3, "least_scale": 3.5}
    run(HARM_JOB | {"rule": honest_mean, "attack": options, "steps": 12})
    rows, results = (torch.stack(each).double() for each in zip(*seen, strict=True))
    assert (rows.sign().sum(dim=0).abs() == rows.count_nonzero(dim=0)).all() and abs(rows[-1].sign().mean()) < 0.05
    scales = rows[1:].norm(dim=1) / results[:-1].norm(dim=1)
    assert scales.tolist() == pytest.approx([8] * 2 + [5.6] * 3 + [3.92] * 6, rel=1e-3)
    assert not rows[0].any()
    rest = (results[3] - results[3].norm() * rows[3] / rows[3].norm()).abs()
    torch.testing.assert_close(rows[4].abs() / rows[4].norm(), rest / rest.norm(), rtol=0, atol=1e-4)


def test_poisonedfl_ruins_the_average_and_drags_a_median_its_way(tmp_path):
    job = HARM_JOB | {"attack": "poisonedfl", "batched": True}
    assert not run(job | {"rule": "average"})["accuracy"] > 0.3
    seen = []

    def median(rows, parameters):
        seen.append((rows[0].sign(), parameters))
        return rows.median(dim=0).values

    run(job | {"rule": median})
    push, attacked = seen[-1]
    run(job | {"rule": median, "attackers": 0})
    start = prepare(load_config(job)).learner.snapshot()["parameters"]
    with_attack, without = (((start - end).sign() == push)[start != end] for end in (attacked, seen[-1][1]))
    beyond_chance = 0.5 + 5 * 0.5 / len(without) ** 0.5  # five deviations of as many coin tosses
    assert with_attack.float().mean() > beyond_chance > without.float().mean()
