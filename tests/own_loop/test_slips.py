"""What a site's functions may return, and what it is told when they or its model do not fit."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from quorumsgd import join
from quorumsgd.errors import InputError, RunError
from quorumsgd.plan.own_loop import bare_learner, check_layout, layout_of
from quorumsgd.task import Task
from quorumsgd.worker.own_loop import OwnLoop, Terms
from tests.own_loop.sites import JOB, build

VOTE = Terms(9, True, None)


def nudge(model):
    model[0].weight.data += 1


def loop_of(train=nudge, evaluate=lambda model: 0.0, terms=VOTE, net=None):
    return OwnLoop(bare_learner(net or build(), "net"), train, evaluate, terms)


def play(loop, step=1):
    return loop.run(Task("train", step, 0, loop.learner.snapshot()), {})[0]


@pytest.mark.parametrize(
    ("returned", "loss"),
    [
        (None, None),
        (2, 2),
        (np.float32(2), 2),
        (torch.ones(1, requires_grad=True) * 2, 2),
        ({"loss": 2}, 2),
        ([1, 3], 2),
    ],
)
def test_train_may_return(returned, loss):
    assert play(loop_of(lambda model: nudge(model) or returned)).values == {"loss": loss}


def test_train_gets_the_round_if_it_asks():
    assert play(loop_of(lambda model, round: nudge(model) or round), step=7).values == {"loss": 7}


@pytest.mark.parametrize(
    ("returned", "described"),
    [("done", "'done'"), ((0.5, 32), r"\(0.5, 32\)"), (build(), "another model"), (build().state_dict(), "a dict")],
)
def test_train_may_not_return(returned, described):
    with pytest.raises(InputError, match=f"train returned {described}.* Return its loss, or nothing"):
        play(loop_of(lambda model: nudge(model) or returned))


def test_an_error_in_train_names_the_round_and_the_line():
    with pytest.raises(RunError, match=r"train failed in round 3 with ZeroDivisionError.*test_slips.py, line") as error:
        play(loop_of(lambda model: 1 / 0), step=3)
    assert isinstance(error.value.__cause__, ZeroDivisionError)


def test_a_train_that_changes_nothing_is_refused_at_its_second_round_or_the_last():
    loop = loop_of(lambda model: nudge(copy.deepcopy(model)))
    play(loop)
    for loop_, step in ((loop, 2), (loop_of(lambda model: None), VOTE.steps)):
        with pytest.raises(InputError, match=f"train has not changed the model, up to round {step}"):
            play(loop_, step)


def test_a_warm_up_from_0_and_a_decay_to_0_are_no_slips():
    loop = loop_of(lambda model, round: nudge(model) if round == 2 else None)
    assert [play(loop, step).tensors["row"].any() for step in (1, 2, 8, 9)] == [False, True, False, False]


def test_train_may_not_replace_a_layer():
    with pytest.raises(InputError, match="replaced or added parameters"):
        play(loop_of(lambda model: model.add_module("3", nn.Linear(4, 1))))


def test_train_may_reload_a_frozen_weight_but_not_change_it():
    net = build()
    net[3].requires_grad_(False)
    play(loop_of(lambda model: model.load_state_dict(copy.deepcopy(model.state_dict())) and nudge(model), net=net))
    with pytest.raises(InputError, match="train has changed 3.bias, which is frozen"):
        play(loop_of(lambda model: nn.init.ones_(model[3].bias), net=net))


@pytest.mark.parametrize(
    ("returned", "scores"),
    [
        (torch.tensor(0.5), {"test_loss": 0.5}),
        ({"Val_Loss": 0.5, "acc": np.float64(1), "Dice": 3}, {"test_loss": 0.5, "accuracy": 1, "Dice": 3}),
    ],
)
def test_evaluate_may_return(returned, scores):
    assert loop_of(evaluate=lambda model: returned).marks("plain", {}) == (scores, [])


def test_scores_by_sample_give_the_vote_their_noise():
    scores = {"loss": torch.tensor([[1.0], [3]]), "accuracy": torch.tensor([True, False]), "dice": 7}
    whole, folds = loop_of(evaluate=lambda model: scores).marks("plain", {})
    assert whole == {"test_loss": 2, "accuracy": 0.5, "dice": 7}
    assert folds == [{"test_loss": 1, "accuracy": 1}, {"test_loss": 3, "accuracy": 0}]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, "evaluate returned None. Return the loss, or a dict"),
        ((0.5, 0.9), r"evaluate returned \(0.5, 0.9\)"),
        (torch.ones(5, 3), r"a tensor of the shape \(5, 3\)"),
        ({"loss": "low"}, "'low' as loss"),
        ({"accuracy": 92}, "an accuracy of 92. Return a share"),
        ({"dice": 0.9}, "neither a loss nor an accuracy"),
        ({"loss": 1, "val_loss": 2}, "val_loss beside another name"),
        ({3: 1}, "a score named 3"),
        ({}, "0 scores"),
    ],
)
def test_evaluate_may_not_return(returned, message):
    with pytest.raises(InputError, match=message):
        loop_of(evaluate=lambda model: returned).marks("guarded", {})


def test_scoring_leaves_the_mode_and_the_generator_as_they_were():
    loop = loop_of(evaluate=lambda model: {"loss": torch.rand(()), "mode": int(model.training)})
    loop.learner.model[1].eval()
    before = torch.get_rng_state()
    assert loop.marks("guarded", {}).whole["mode"] == 0
    assert [layer.training for layer in loop.learner.model] == [True, False, True, True]
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize(("terms", "reason"), [(VOTE, "votes"), (Terms(9, False, "accuracy"), "keep_best")])
def test_evaluate_is_needed_for(terms, reason):
    with pytest.raises(InputError, match=f"join has no evaluate, .*{reason}"):
        loop_of(evaluate=None, terms=terms)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net: net[:3], "it lacks 3.weight; it lacks 3.bias"),
        (lambda net: net[:3].append(nn.Linear(4, 2)), r"its 3.weight is float32 of the shape \(2, 4\), .* \(1, 4\)"),
        (lambda net: net.double(), "its 0.weight is float64"),
        (lambda net: net[0].requires_grad_(False) and net, "its 0.weight is frozen"),
    ],
)
def test_another_model_is_refused_with_the_difference(change, message):
    own, jobs = (layout_of(bare_learner(net, "net")) for net in (change(build()), build()))
    with pytest.raises(InputError, match=message):
        check_layout(own, jobs, "net.py:build")


def test_a_wrapped_model_fits():
    assert layout_of(bare_learner(nn.DataParallel(build()), "net")) == layout_of(bare_learner(build(), "net"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rank": "2"}, "rank is '2'. Pass this site's number"),
        ({"model": build}, "Pass the torch.nn.Module"),
        ({"train": 0.5}, "train is 0.5. Pass the function itself"),
        ({"evaluate": lambda model, loader: 0}, r"join calls evaluate\(model\), .* 'loader'"),
        ({"config": JOB | {"weigh_sites": "size"}}, "weigh_sites is size, and samples is None"),
        ({"config": "absent.yaml"}, "cannot read the config absent.yaml"),
    ],
)
def test_join_checks_its_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        join(**{"config": JOB, "rank": 0, "model": build(), "train": nudge} | arguments)
