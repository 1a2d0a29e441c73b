"""`scale_targets`: whether a regression needs it, and whether its model and its loss allow it."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from quorumsgd.compute.learner import Learner
from quorumsgd.compute.output_scale import OutputScale
from quorumsgd.config.schema import Config, Resolved
from quorumsgd.config.values import TargetScale
from quorumsgd.data.samples import Batch, Data
from quorumsgd.data.user import UserSamples
from quorumsgd.errors import InputError
from quorumsgd.plan.loss import Loss, value_of
from quorumsgd.streams import user_stream

log = logging.getLogger("quorumsgd")

LARGE, SMALL = 10.0, 0.2  # a size of the targets beyond which, and a deviation below which, the usual steps do not suit
HOPELESS = 100.0  # a size that is worth a warning, where the targets stay as they are
WIDEST = 1e16  # a deviation beyond which the sum of a batch's squared errors overflows in float32
HEADS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Unfit(Exception):
    """It says why the targets cannot be scaled."""


def with_scaled_targets(
    given: Config, config: Resolved, data: Data, learner: Learner, loss: Loss
) -> tuple[Resolved, Learner]:
    """Return the config with the scale that holds, or false, and the learner that has it."""
    unscaled = config.model_copy(update={"scale_targets": False}), learner
    try:
        scale = _wanted_scale(given, config, data, loss)
        if scale is None:
            return unscaled
        with torch.no_grad(), user_stream(0):
            scaled = _scaled(learner, scale, data.trial_batch(config.batch))
    except Unfit as reason:
        if config.scale_targets != "auto":
            raise InputError(f"scale_targets is set, but {reason}. Set it to false.") from None
        size = _size(TargetScale.model_validate(data.target_moments)) if data.target_moments else 0
        if size > HOPELESS:
            log.warning(f"the targets are about {size:,.0f} in size, and are not scaled, since {reason}.")
        return unscaled
    return config.model_copy(update={"scale_targets": scale}), scaled


def _wanted_scale(given: Config, config: Config, data: Data, loss: Loss) -> TargetScale | None:
    setting = config.scale_targets
    if setting is False:
        return None
    if isinstance(setting, TargetScale):
        return setting
    if loss.task != "regression" or data.target_moments is None:
        raise Unfit("the job is no regression with one tensor of targets")
    scale = TargetScale.model_validate(data.target_moments)
    if setting is True:
        return scale
    if _size(scale) <= LARGE and max(scale.std) >= SMALL:
        return None
    has_own_optimizer = not given.optimizer.is_named("auto") or given.optimizer.options
    if isinstance(data.test, UserSamples) and ":" in config.model.name and has_own_optimizer:
        raise Unfit("your own model, data and optimizer train as in your own loop, unless scale_targets is true")
    return scale


def _size(scale: TargetScale) -> float:
    return max(map(math.hypot, scale.mean, scale.std))


def _scaled(learner: Learner, scale: TargetScale, batch: Batch) -> Learner:
    if max(scale.std, default=0) > WIDEST:
        raise InputError(
            f"the targets vary by {max(scale.std):.3g}, so their loss would overflow.\n"
            "Give them in larger units, or for a table set data.standardise_targets to true."
        )
    trial = learner.copy(learner.device)
    trial.model.eval()
    outputs, targets = trial.forward(batch)
    if not isinstance(outputs, Tensor) or not isinstance(targets, Tensor) or outputs.numel() != targets.numel():
        raise Unfit("the model does not return one number for each target")
    if len(scale.mean) != len(scale.std) or targets.shape[1:] != (len(scale.mean),) and len(scale.mean) != 1:
        raise Unfit("it has not one mean and one std, nor one of each for each column of the targets")
    mean, std = torch.tensor([scale.mean, scale.std], dtype=learner.dtype)
    centre = mean.expand(targets.shape)
    head = _head(trial, batch, centre + std, len(mean))
    output_scale = OutputScale(head, scale.mean, scale.std, _loss_unit(trial, outputs, centre, std))

    scaled = learner.copy(learner.device)
    weights = scaled.model.get_submodule(head).state_dict()
    output_scale.attach(scaled.model)
    if _predicts_already(outputs.reshape(targets.shape), targets, mean, std):
        scaled.model.get_submodule(head).load_state_dict(weights)  # which keeps its predictions
    build = learner.rebuild
    return scaled if build is None else replace(scaled, rebuild=lambda: output_scale.attach(build()))


def _predicts_already(outputs: Tensor, targets: Tensor, mean: Tensor, std: Tensor) -> bool:
    """Whether the outputs are clearly in the targets' units, as those of a trained model are."""
    as_they_are, scaled = ((each - targets).nan_to_num(0).norm() for each in (outputs, outputs * std + mean))
    return bool(2 * as_they_are < scaled)


def _head(trial: Learner, batch: Batch, typical: Tensor, columns: int) -> str:
    """Name the last layer, if the model returns what that gives when it is of the targets' size."""
    layers: dict[str, nn.Module] = {name: layer for name, layer in trial.model.named_modules() if type(layer) in HEADS}
    called: list[str] = []
    for name, layer in layers.items():
        layer.register_forward_hook(_noting(called, name))
    trial.forward(batch)
    unfit = Unfit("the model does not end in a trained linear layer with a bias, in float32 or float64")
    if not called or called.count(name := called[-1]) > 1 or not _is_plain(layers[name], trial.model):
        raise unfit
    if columns > 1 and getattr(layers[name], "out_features", None) != columns:
        raise unfit

    def give_typical(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if output.numel() != typical.numel():
            raise unfit
        return typical.reshape(output.shape).to(output.dtype, copy=True)

    layers[name].register_forward_hook(give_typical)
    if not trial.forward(batch)[0].reshape(typical.shape).to(typical.dtype).allclose(typical, rtol=1e-3, atol=0):
        raise unfit
    return name


def _noting(called: list[str], name: str) -> Callable[..., None]:
    return lambda *_: called.append(name)


def _is_plain(layer: nn.Module, model: nn.Module) -> bool:
    """Whether it has a weight and a bias of its own, which can take up a scale."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    own = dict(layer.named_parameters())
    return own.keys() == {"weight", "bias"} and all(
        each.requires_grad and each.itemsize >= 4 and uses[id(each)] == 1 for each in own.values()
    )


def _loss_unit(trial: Learner, outputs: Tensor, centre: Tensor, std: Tensor) -> float:
    """Return what an error of one deviation adds to the loss. It takes one sample, as workers' batches differ."""
    targets = centre[:1].contiguous()

    def loss_at(error: Tensor) -> float:
        return value_of(trial.loss_of, (targets + error).reshape(1, *outputs.shape[1:]), targets)

    least = loss_at(0 * std)
    if not (loss_at(std) > least and loss_at(-std / 10) > least):
        raise Unfit("the loss is not least where the outputs equal the targets")
    return loss_at(std) - least
