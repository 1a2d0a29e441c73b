"""The strong attacks hurt training, and a robust rule withstands them."""

from functools import cache

import pytest

from quorumsgd import run
from tests.attacks.runs import HARM_JOB


@cache
def clean(rule, split="iid"):
    return run(HARM_JOB | {"rule": rule, "split": split})


@pytest.mark.parametrize(
    "attack",
    ["reverse", "gaussian", {"name": "ipm", "epsilon": 5}, {"name": "alie", "z": 30}, "optimal_ipm", "optimal_alie"],
)
def test_unbounded_attacks_ruin_the_average_but_not_the_default(attack):
    assert run(HARM_JOB | {"attack": attack, "rule": "average"})["accuracy"] < 0.5 < 0.9 < clean("average")["accuracy"]
    assert run(HARM_JOB | {"attack": attack})["accuracy"] > 0.8


@pytest.mark.parametrize(
    ("attack", "rule"),
    [
        *[(attack, "median") for attack in ("min_max", "min_sum", "fang", "sign_flip", "label_flip", "optimal_alie")],
        *[(attack, "krum") for attack in ("fang", "optimal_ipm")],
    ],
)
def test_subtle_attacks_raise_the_test_loss_under_a_robust_rule(attack, rule):
    attacked = run(HARM_JOB | {"attack": attack, "rule": rule, "split": "dirichlet"})
    assert attacked["test_loss"] > 1.15 * clean(rule, "dirichlet")["test_loss"]


def test_mimic_hurts_where_the_workers_data_differ():
    job = HARM_JOB | {"rule": "krum", "split": "label_sorted"}
    assert run(job | {"attack": "mimic"})["accuracy"] < 0.35 < 0.8 < run(job | {"rule": "average"})["accuracy"]


def test_a_backdoor_takes_hold_under_the_average_without_showing_in_the_accuracy():
    job = HARM_JOB | {"rule": "average", "attack": {"name": "backdoor", "target": 3}}
    attacked, control = run(job), run(job | {"attackers": 0})
    assert attacked["attack_success_rate"] > 0.9 and attacked["accuracy"] > 0.85
    assert control["attack_success_rate"] < 0.5


@pytest.mark.parametrize("attack", ["nan", "inf"])
def test_a_non_finite_row_never_reaches_the_model(attack):
    summary = run(HARM_JOB | {"attack": attack, "rule": "average"})
    assert summary["accuracy"] > 0.9
    assert [(w["rejected"], w["replies"]) for w in summary["workers"]] == [(60, 0)] * 2 + [(0, 60)] * 5
