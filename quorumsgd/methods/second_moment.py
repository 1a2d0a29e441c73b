"""The second moment of Adam or RMSprop, in a form that is small enough to travel in every round.

As in Adafactor, a matrix has a root mean square for each row and each column. A vector has a single one.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from quorumsgd.compute.learner import Learner, flat
from quorumsgd.compute.optimizer import FlatOptimizer, OptimizerFactory, Schedule
from quorumsgd.hardware.devices import move
from quorumsgd.methods.base import Replies

SECOND_MOMENT = "second_moment"  # its name in a task, in a reply and in the server's state
MOST_CHANGE = 2.0  # the factor by which a round may raise or lower each number
LEAST_CEILING = 1e-8  # so that a zero can grow again

_OPTIMIZERS = (torch.optim.Adam, torch.optim.AdamW, torch.optim.NAdam, torch.optim.RAdam, torch.optim.RMSprop)
_STATE_NAMES = (".exp_avg_sq", ".square_avg")


def has_second_moment(build: OptimizerFactory, model: nn.Module) -> bool:
    return type(build(model)) in _OPTIMIZERS


def moment_length(learner: Learner) -> int:
    return sum(sum(_lengths(parameter)) for parameter in learner.parameters)


def moment_of(optimizer: FlatOptimizer, dtype: torch.dtype) -> Tensor:
    means = []
    for square in _squares(optimizer.state_dict()):
        if square.ndim > 1:
            means += [_as_matrix(square).mean(dim=dim, dtype=dtype) for dim in (1, 0)]
        else:
            means.append(square.mean(dtype=dtype))
    return flat(means, dtype).sqrt_()


def optimizer_at(
    moment: Tensor, done: int, learner: Learner, build: OptimizerFactory, schedule: Schedule
) -> FlatOptimizer:
    """Return an optimizer with this second moment and no momentum, as if it had made `done` steps.

    It changes the learner's parameters, so load them afterwards.
    """
    betas = build(learner.model).defaults.get("betas")
    if betas is not None:
        schedule = _with_unbiased_momentum(schedule, betas, done)
    optimizer = FlatOptimizer(learner.model, build, schedule)
    optimizer.apply_parts([torch.zeros_like(each) for each in learner.parameters], done + 1)  # torch makes its state
    state = optimizer.state_dict()
    for name, tensor in state.items():
        tensor.fill_(done if name.endswith(".step") else 0)
    squares = _squares(state)
    means = move(moment, learner.device).to(learner.dtype).square()
    for square, part in zip(squares, means.split([sum(_lengths(each)) for each in squares]), strict=True):
        if square.ndim > 1:
            rows, columns = part.split(_lengths(square))
            overall = columns.mean().clamp(min=torch.finfo(columns.dtype).tiny)
            square.copy_(rows.outer(columns / overall).view_as(square))
        else:
            square.fill_(part[0])
    optimizer.load_state_dict(state)
    return optimizer


def next_moment(last: Tensor | None, replies: Replies, is_plain_mean: bool) -> Tensor:
    """Follow the workers only so far, so that one round of lies can neither stall the next nor blow it up.

    The mean serves skewed shards better than the median, but steady liars could push it anywhere.
    """
    if last is None:
        return replies.rows(SECOND_MOMENT).median().abs()
    if is_plain_mean:
        proposed = replies.rows(SECOND_MOMENT).columns(slice(None)).square().mean(dim=0).sqrt()
    else:
        proposed = replies.rows(SECOND_MOMENT).median()
    last = move(last, proposed.device)
    return proposed.clamp(last / MOST_CHANGE, last * MOST_CHANGE + LEAST_CEILING)


def _with_unbiased_momentum(schedule: Schedule, betas: tuple[float, float], start: int) -> Schedule:
    """Adam corrects a momentum of zero only in its first steps, so each round would begin with short ones.

    With this beta1, the momentum is at once the weighted mean of the gradients since `start`.
    """

    def settings(done: int) -> Mapping[str, Any]:
        scheduled = schedule.settings(done)
        beta1, beta2 = scheduled.get("betas", betas)
        newest_weight = (1 - beta1) / (1 - beta1 ** (done - start + 1))
        return {**scheduled, "betas": (1 - newest_weight, beta2)}

    return Schedule(schedule.factor, settings)


def _squares(state: dict[str, Tensor]) -> list[Tensor]:
    return [tensor for name, tensor in state.items() if name.endswith(_STATE_NAMES) and tensor.numel()]


def _lengths(parameter: Tensor) -> list[int]:
    if not parameter.numel():
        return []
    return list(_as_matrix(parameter).shape) if parameter.ndim > 1 else [1]


def _as_matrix(parameter: Tensor) -> Tensor:
    """A kernel has a row for each output channel. Leading sizes of 1, as a table of positions has, do not count."""
    while parameter.ndim > 2 and len(parameter) == 1:
        parameter = parameter[0]
    return parameter.flatten(1)
