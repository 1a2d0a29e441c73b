"""The plan of a job whose sites bring their own loop: it has a model, and no data, loss or optimizer."""

from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import nn

from quorumsgd.aggregators.chain import Chain
from quorumsgd.compute.calling import Sizes
from quorumsgd.compute.copies import deep_copy
from quorumsgd.compute.learner import Learner
from quorumsgd.compute.optimizer import Schedule
from quorumsgd.config.schema import Config, Resolved
from quorumsgd.data.fingerprint import digest_of
from quorumsgd.data.none import none
from quorumsgd.errors import InputError, shown
from quorumsgd.methods.base import Job, Method
from quorumsgd.plan.buffers import can_travel
from quorumsgd.plan.chosen_plugin import ChosenPlugin
from quorumsgd.plan.model import check_parameters, new_model
from quorumsgd.record.best import Goal
from quorumsgd.record.model_file import load_model, unwrapped
from quorumsgd.streams import derive_seed, user_stream

Layout = list[tuple[str, str]]  # each tensor's name, and what else two models must agree on

# What each site's code decides, so that these keys would change nothing.
OF_THE_SITES = (
    *("data", "split", "validation", "balance_classes", "scale_targets", "batch", "accumulate", "epochs", "loaders"),
    *("loss", "metrics", "eval_batch", "optimizer", "schedule", "clip_grad_norm", "precision", "compile", "batched"),
)
UNKNOWN = Sizes(are_known=False)
HOW_TO_START = "Start `quorumsgd server` with this job, and call quorumsgd.join at each site."


def keys_of_the_sites(config: Config) -> dict[str, Any]:
    """Return the keys that the sites' code decides, which must be off or as they are by default."""
    usual = Config(method=config.method.name)
    for key in OF_THE_SITES:
        if getattr(config, key) not in (getattr(usual, key), False):
            raise InputError(
                f"the job sets {key}, and with method {config.method.name} each site's own code decides that.\n"
                f"Remove {key}, or use another method."
            )
    return {key: getattr(usual, key) for key in OF_THE_SITES}


def refuse_own_loop(config: Config, method: Method) -> None:
    if method.is_joined:
        raise InputError(f"method is {config.method.name}, so the sites bring their own code and data.\n{HOW_TO_START}")


def own_loop_job(config: Resolved, chain: Chain, model: ChosenPlugin, method: Method) -> Job:
    with user_stream(derive_seed(config.seed, "model")):
        learner = bare_learner(method.adopt(_built(model), config.model.name, config.method.name), config.model.name)
    check_parameters(config, learner)
    if config.start_from is not None:
        load_model(learner.model, config.start_from, "start_from")
    return Job(config, chain, none(), [], learner, _unused_optimizer, Schedule(lambda _: 1.0), dict)


def bare_learner(model: nn.Module, name: str) -> Learner:
    """With no batch to try, any saved buffer may change in training. So all of them travel that can."""
    for tensor, value in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(value):
            raise InputError(f"model {name} has a lazy {tensor}, and join has no batch to size it by. Give it a size.")
    learner, saved = Learner(model, _no_loss), {id(each) for each in model.state_dict(keep_vars=True).values()}
    buffers = (name for name, each in model.named_buffers() if id(each) in saved and can_travel(each, learner.dtype))
    travelling = tuple(buffers)
    return replace(learner, buffer_names=travelling, statistics=travelling, sizes=UNKNOWN)


def goal_at_sites(config: Config) -> Goal | None:
    """Of a site's own scores, only these two are known to be better when lower or when higher."""
    if config.keep_best is None:
        return None
    name = config.keep_best.strip().lower()
    if name not in ("loss", "test_loss", "accuracy"):
        raise InputError(
            f"keep_best is {shown(config.keep_best)}, and the sites have their own loop. Set it to loss or accuracy."
        )
    is_loss = name != "accuracy"
    return Goal("test_loss" if is_loss else name, is_loss, config.early_stop, config.eval_every)


def layout_of(learner: Learner) -> Layout:
    frozen, layout = learner.frozen(), Layout()
    for name, tensor in (*learner.model.named_parameters(), *learner.model.named_buffers()):
        facts = f"{str(tensor.dtype).removeprefix('torch.')} of the shape {tuple(tensor.shape)}"
        if name in frozen:
            layout.append((unwrapped(name), f"frozen {facts}, {digest_of({'': tensor})}"))
        elif tensor.requires_grad or name in learner.buffer_names:
            layout.append((unwrapped(name), facts))
    return layout


def check_layout(own: Layout, jobs: Layout, model_name: str) -> None:
    ours, theirs = dict(own), dict(jobs)
    problems = [f"it lacks {name}" for name in theirs if name not in ours]
    problems += [f"the job's has no {name}" for name in ours if name not in theirs]
    problems += [
        f"its {name} is {facts}, and the job's is {theirs[name]}"
        for name, facts in ours.items()
        if theirs.get(name, facts) != facts
    ]
    if not problems and own != jobs:
        problems = ["its layers are made in another order"]
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise InputError(
            f"the model passed to join is not the job's {model_name}: {'; '.join(problems[:3])}{more}.\n"
            "Build it with the job's code and options, and load the same frozen weights."
        )


def _built(chosen: ChosenPlugin) -> nn.Module:
    entry = chosen.entry
    for name, parameter in entry.parameters.items():
        if name in entry.supplied and parameter.default is parameter.empty:
            raise InputError(
                f"model {entry.name} takes {name} from the job's data, and sites with their own loop show it none.\n"
                "Set model to a class or function that knows its sizes, as in `model: net.py:Net`."
            )
    return deep_copy(new_model(chosen, UNKNOWN, none())).cpu()  # the plug-in may be one object, which is the user's


def _unused_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=1.0)


def _no_loss(outputs: Any, targets: Any) -> NoReturn:
    raise InputError("this needs a loss, and the job has none: each site's own loop has it.")
