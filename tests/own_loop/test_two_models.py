"""However a loop keeps its state, each model of a vote gets the updates that it would get alone."""

import itertools
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from quorumsgd.errors import InputError
from quorumsgd.plan.own_loop import bare_learner
from quorumsgd.task import Task
from quorumsgd.worker.loop_state import MOST_ROUNDS_ALONE
from quorumsgd.worker.own_loop import OwnLoop, Terms

INPUTS = torch.arange(1.0, 13).view(6, 2) / 10
OPS = ("train", "plain.train")


def descend(model, optimizer, inputs=INPUTS):
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    optimizer.step()


def adam_and_a_scheduler(net):
    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)
    return lambda model: descend(model, optimizer) or scheduler.step()


def globals_of_a_script(net):
    script = {"net": net, "torch": torch, "descend": descend, "__name__": "__main__"}
    code = """
optimizer, done = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9), 0
def train(model):
    global done
    done += 1
    optimizer.param_groups[0]["lr"] = 0.1 / done
    descend(model, optimizer)
"""
    exec(code, script)
    return script["train"]


def an_optimizer_made_at_first_use(net):
    def train(model):
        if not hasattr(model, "optimizer"):
            model.optimizer = torch.optim.Adam(model.parameters(), 0.1)
        descend(model, model.optimizer)

    return train


def a_loader_that_starts_again(net):
    loader = DataLoader(INPUTS, batch_size=3)
    batches = iter(loader)

    @torch.enable_grad()
    def train(model):
        nonlocal batches
        inputs = next(batches, None)
        if inputs is None:
            batches = iter(loader)
            inputs = next(batches)
        descend(model, torch.optim.SGD(model.parameters(), 0.1), inputs)

    return train


def iterators_as_arguments(net):
    def train(scales, model, *, optimizer, batches):
        descend(model, optimizer, next(scales) * next(batches[0]))

    optimizer = torch.optim.SGD(net.parameters(), 0.01, momentum=0.5)
    bound = partial(train, itertools.count(1), optimizer=optimizer, batches=[itertools.cycle(INPUTS.split(3))])
    return lambda model, skipped=iter(range(9)): [bound(model) for _ in range(1 + next(skipped))] and None  # noqa: B008


def a_momentum_by_hand(net):
    weights = [each.data for each in net.parameters()]
    momenta = [torch.zeros_like(each) for each in weights]

    def train(model):
        gradients = torch.autograd.grad(model(INPUTS).square().mean(), list(model.parameters()))
        for weight, momentum, gradient in zip(weights, momenta, gradients, strict=True):
            weight -= 0.1 * momentum.mul_(0.9).add_(gradient)

    return train


def a_head_that_stays_at_the_site(net):
    head = nn.Linear(1, 3)
    optimizer = torch.optim.SGD([*net.parameters(), *head.parameters()], 0.1)
    return lambda model: descend(nn.Sequential(model, head), optimizer)


def loop_with(new_train, votes=True):
    torch.manual_seed(0)
    net = nn.Linear(2, 1)
    return OwnLoop(bare_learner(net, "net"), new_train(net), lambda model: 0.0, Terms(9, votes, None))


def row_of(loop, op, step):
    model = {"parameters": torch.tensor([1.0, 2, 3]) * (step if op == "train" else -1 / step)}
    return loop.run(Task(op, step, 0, model), {})[0].tensors["row"].tolist()


@pytest.mark.parametrize(
    "new_train",
    [
        *(adam_and_a_scheduler, globals_of_a_script, an_optimizer_made_at_first_use, a_loader_that_starts_again),
        *(iterators_as_arguments, a_momentum_by_hand, a_head_that_stays_at_the_site),
    ],
)
def test_the_models_do_not_mix_through(new_train):
    def rows(loop, ops):
        return {(op, step): row_of(loop, op, step) for step in range(1, 5) for op in ops}

    alone = rows(loop_with(new_train, votes=False), OPS[:1]) | rows(loop_with(new_train, votes=False), OPS[1:])
    assert rows(loop_with(new_train), OPS) == alone


@pytest.mark.parametrize(("chosen", "firsts"), [("guarded", [1, 2]), ("plain", [-1, -0.5])])
def test_the_variables_end_as_the_chosen_models(chosen, firsts):
    seen = []

    def train(model):
        seen.append(model.weight[0, 0].item())
        model.weight.data += 1

    loop = loop_with(lambda net: train)
    for step, op in itertools.product((1, 2), OPS):
        row_of(loop, op, step)
    loop.finish(chosen, {"parameters": torch.tensor([7.0, 8, 9])})
    assert seen == firsts and loop.learner.model.bias.item() == 9


def test_batches_do_not_pile_up_for_a_plain_model_that_has_stopped():
    made = []

    def batches():
        while True:
            batch = INPUTS.clone()
            made.append(weakref.ref(batch))
            yield batch

    stream = batches()
    loop = loop_with(lambda net: lambda model: descend(model, torch.optim.SGD(net.parameters(), 0.1), next(stream)))
    for step in range(1, MOST_ROUNDS_ALONE + 100):  # Python frees a branched iterator's items in blocks of 57
        row_of(loop, "train", step)
    assert made[0]() is None
    assert any(row_of(loop, "plain.train", 1))  # as after a resume from before it stopped


def test_an_optimizer_out_of_reach_is_refused():
    def hidden_in_a_library(net):
        holder = itertools.repeat(torch.optim.Adam(net.parameters()))
        return lambda model: descend(model, next(holder))

    loop = loop_with(hidden_in_a_library)
    row_of(loop, "train", 1)
    with pytest.raises(InputError, match="one Adam for both models"):
        row_of(loop, "plain.train", 1)
