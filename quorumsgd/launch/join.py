"""`quorumsgd.join`: a site that trains with its own code.

The site's worker is a process of its own (`joined_worker.py`), since an RPC agent can neither end nor start twice, and
gRPC does not survive a DataLoader's fork. This process only runs the user's functions, when that worker asks.
"""

import inspect
import socket
from collections.abc import Callable
from contextlib import suppress
from numbers import Integral
from typing import Any

from torch import nn

from quorumsgd.config.load import load_config
from quorumsgd.errors import InputError, RunError, shown
from quorumsgd.launch.fresh_interpreter import interpreter
from quorumsgd.launch.loop_calls import answer_calls
from quorumsgd.plan.own_loop import bare_learner, layout_of
from quorumsgd.registry.table import is_importing
from quorumsgd.system.processes import how_it_ended
from quorumsgd.transport.gateways.channel import Channel
from quorumsgd.worker.own_loop import OwnLoop, takes_round


def join(
    config: Any,
    *,
    rank: int,
    model: nn.Module,
    train: Callable[..., Any],
    evaluate: Callable[[Any], Any] | None = None,
    samples: int | None = None,
) -> None:
    """Take part in a job as one site that trains with its own code, and return when the job has ended.

    The job must have `method: own_loop`. In each round, `join` loads the server's weights into `model`, calls `train`,
    and sends the change to the server. When `join` returns, `model` holds the final weights. `train` and `evaluate`
    run on the thread that has called `join`. [The guide](own-loop.md) has a whole example.

    Args:
        config: The job, as the path of a YAML file, a mapping or a `Config`.
        rank: This site's number, counted from 0.
        model: A module that is built like the job's model, on any device. Its weights are replaced by the server's.
        train: Your function `train(model)`, which trains the model in place for one round, and may return its loss.
            If it has a parameter named `round`, that parameter gets the round's number, counted from 1.
        evaluate: Your function `evaluate(model)`, which returns the loss on this site's held-out data, or a dict of
            scores. It is required when the sites [vote](defences.md#two-models-and-a-vote).
        samples: How many samples this site trains on. It is required, and sent to the server, only when the job has
            `weigh_sites: size`.

    Raises:
        QuorumError: The site does not fit the job, one of your functions has failed, or the server cannot be reached.
            You can then call `join` again.

    Example:
        quorumsgd.join("job.yaml", rank=0, model=model, train=lambda model: train_one_epoch(model, loader))
    """
    if is_importing():
        raise InputError(
            "the file of the job's model calls join when it is imported. "
            'Put that call under `if __name__ == "__main__":`, or the model in a file of its own.'
        )
    _check_arguments(rank, model, train, evaluate)
    job, learner = load_config(config), bare_learner(model, "passed to join")
    if job.weigh_sites == "size" and not (_is_whole(samples) and (samples or 0) > 0):
        raise InputError(
            f"weigh_sites is size, and samples is {shown(samples)}. Pass join how many samples this site trains on."
        )
    ours, theirs = socket.socketpair()
    arguments = int(rank), layout_of(learner), int(samples or 0) if job.weigh_sites == "size" else None
    with ours, theirs, interpreter("quorumsgd.launch.joined_worker", theirs.fileno(), job, *arguments) as worker:
        theirs.close()
        if not answer_calls(Channel(ours), lambda terms: OwnLoop(learner, train, evaluate, terms)):
            raise RunError(f"the process of worker {rank} {how_it_ended(worker.wait())}. Join again.")


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _check_arguments(rank: Any, model: Any, train: Any, evaluate: Any) -> None:
    if not _is_whole(rank):
        raise InputError(f"rank is {shown(rank)}. Pass this site's number, as an int.")
    if not isinstance(model, nn.Module):
        raise InputError(f"model is {shown(model)}. Pass the torch.nn.Module that train trains, already built.")
    _check_function("train", train, {"round": 1} if callable(train) and takes_round(train) else {})
    if evaluate is not None:
        _check_function("evaluate", evaluate, {})


def _check_function(name: str, function: Any, keywords: dict[str, int]) -> None:
    if not callable(function):
        raise InputError(f"{name} is {shown(function)}. Pass the function itself, without calling it.")
    try:
        with suppress(ValueError):  # it has no signature
            inspect.signature(function).bind(None, **keywords)
    except TypeError as error:
        raise InputError(
            f"join calls {name}(model), and yours does not take that: {error}.\n"
            f"Wrap it, as in {name}=lambda model: my_{name}(model, loader)."
        ) from None
