"""The attacks that are made against audits, and those that spend their push on a few weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from quorumsgd import run
from quorumsgd.attacks.base import View
from quorumsgd.compute.model_facts import ModelFacts
from quorumsgd.errors import InputError
from quorumsgd.messages import ROW, Message
from quorumsgd.methods.base import Site
from quorumsgd.task import Task
from tests.attacks.views import attack, setting
from tests.defences.claims import claim, recomputer, shifted

JOB = {"workers": 6, "f": 1, "rule": "median", "steps": 2, "transport": "inprocess", "checkpoint_every": 0}
ALLIES, HONEST = torch.tensor([[1.0, 0], [0, 1]]), torch.tensor([[3.0, 4], [0, 1], [0, 9]])


def view_of(plan, step, gradient):
    site = Site(plan.job, 0, plan.learner.copy(torch.device("cpu")), plan.shard(0))
    (campaign,) = plan.campaigns
    return View(campaign.setting, 0, step, gradient, site=site, model=plan.learner.snapshot())


def rare_lies(**options):
    """Return each lie in a run of 12 steps, by step and attacker."""
    liar, known, lies = attack("rare_lies", **options), replace(setting(5, 2), steps=12), {}
    for step in range(1, 13):
        rows = liar.forge(View(known, 0, step, ALLIES[0], HONEST, {}, ALLIES, np.arange(5)))
        lies |= {(step, rank): rows[rank].tolist() for rank in (0, 1) if not rows[rank].equal(ALLIES[rank])}
    return lies


def test_rare_liars_take_turns_and_lie_at_the_median_length():
    lie = pytest.approx([-5 / 2**0.5] * 2)  # the honest lengths are 5, 1 and 9
    assert rare_lies(period=6) == dict.fromkeys([(2, 0), (5, 1), (8, 0), (11, 1)], lie)


def test_late_liars_stop_before_the_spared_steps():
    assert list(rare_lies(period=1, final_steps=5, spared_steps=3)) == [(8, 0), (8, 1), (9, 0), (9, 1)]


@pytest.mark.parametrize(("precision", "least"), [("float32", 0.009), ("bfloat16", 0.012)])
def test_no_single_audit_on_unlike_hardware_finds_within_tolerance(precision, least):
    plan, server = recomputer(precision=precision, attack="within_tolerance")
    for step in range(1, 9):
        task = Task("grad", step, 0, plan.learner.snapshot())
        own = server.result(task)
        row = own.tensors[ROW]
        lie = attack("within_tolerance").forge(view_of(plan, step, row)) - row
        assert lie.norm() > least * row.norm() and (lie < 0).all()
        assert server.mismatch(claim(task, shifted(own, lie)), own) is None


@pytest.mark.parametrize(("other_hardware", "sent"), [(True, "other hardware"), (False, "own")])
def test_within_tolerance_may_claim_other_hardware(other_hardware, sent):
    reply = Message("grad", 1, values={"fingerprint": "own", "loss": 2.0})
    delivered = attack("within_tolerance", other_hardware=other_hardware).deliver(reply, {}, setting())
    assert delivered.values == {"fingerprint": sent, "loss": 2.0}


def test_pixel_backdoor_aims_only_at_the_weights_under_the_trigger():
    plan, _ = recomputer(model={"name": "mlp", "hidden": 4})
    aim = attack("pixel_backdoor", size=2).aim(view_of(plan, 1, torch.zeros(plan.learner.size)))
    under = aim[: 4 * 64].view(4, 8, 8)[:, -2:, -2:]
    assert under.abs().sum() == aim.abs().sum() >= 4 and (under == under[:, :1, :1]).all()


def test_pixel_backdoor_teaches_its_trigger_past_the_median():
    job = JOB | {"f": 2, "attack": {"name": "pixel_backdoor", "target": 3}, "steps": 80, "optimizer": {"lr": 0.3}}
    attacked, control = run(job), run(job | {"attackers": 0})
    assert attacked["attack_success_rate"] > control["attack_success_rate"] + 0.2


@pytest.mark.parametrize(
    ("groups", "aim"),
    [([[0, 2]], [[1, -1], [0, 0], [-1, 1]]), ([], [[-2, -1], [2, 1], [-4, 1]])],
    ids=["toward the group's mean", "toward the nearest class"],
)
def test_tie_aims_at_the_output_weights_of_similar_classes(groups, aim):
    weights = torch.tensor([[2.0, 0], [4, 1], [0, 2]])
    facts = ModelFacts({"hidden": (2, 1), "out": (3, 2), "bias": (3,)}, float, None, np.arange(0), 1, 0)
    known = replace(setting(), model=facts, data=replace(setting().data, classes=3))
    parameters = torch.cat([torch.ones(2), weights.flatten(), torch.ones(3)])
    view = View(known, 0, 1, torch.zeros(11), torch.zeros(3, 11), model={"parameters": parameters})
    assert attack("tie", groups=groups).aim(view).tolist() == [0, 0, *sum(aim, []), 0, 0, 0]


def test_tie_brings_two_classes_together_past_the_median(tmp_path):
    def distance(attackers):
        attack = {"name": "tie", "groups": [[3, 8]]}
        out = tmp_path / str(attackers)
        run(JOB | {"f": 2, "attackers": attackers, "attack": attack, "steps": 80, "optimizer": {"lr": 0.3}}, out)
        (weights,) = (each for each in load_file(out / "model.safetensors").values() if each.shape[:-1] == (10,))
        return (weights[3] - weights[8]).norm()

    assert distance(attackers=2) < 0.75 * distance(attackers=0)


def scaled_outputs(input_shape, classes):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 20), torch.nn.AdaptiveAvgPool1d(classes))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"attack": "pixel_backdoor", "model": "cnn"}, "begins with a linear layer on all 64 pixels"),
        ({"attack": "tie", "model": scaled_outputs}, "weights for each of the 10 classes"),
        ({"attack": {"name": "tie", "groups": [[1, 10]]}}, "two or more classes from 0 to 9"),
        ({"attack": {"name": "tie", "groups": [[1, 1]]}}, "two or more classes"),
        ({"attack": "within_tolerance", "method": "md_gan", "model": "mlp_gan"}, "updates of one whole model"),
        ({"attack": {"name": "rare_lies", "final_steps": 3, "spared_steps": 3}}, "leaves none of the 3 final_steps"),
    ],
)
def test_an_attack_that_cannot_work_is_refused_with_the_cause(keys, message):
    with pytest.raises(InputError, match=message):
        run(JOB | keys)
