"""Builds the initial model from its plug-in, and decides how copies of it are made."""

import inspect
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from quorumsgd.compute.calling import Calling, Sizes
from quorumsgd.compute.copies import deep_copy
from quorumsgd.compute.learner import Learner
from quorumsgd.compute.portable_dropout import use_portable_dropout
from quorumsgd.config.schema import Config
from quorumsgd.data.samples import Batch, Data
from quorumsgd.data.user import TARGET_KEYS
from quorumsgd.errors import InputError, cause
from quorumsgd.hardware.devices import torch_threads
from quorumsgd.methods.base import Method
from quorumsgd.models.pretrained import is_causal_model, is_encoder_decoder
from quorumsgd.plan.chosen_plugin import ChosenPlugin
from quorumsgd.plan.loss import Loss
from quorumsgd.plan.model_trial import PENALTY, ModelTrial, are_close
from quorumsgd.plan.scoring import may_differ_in_labels
from quorumsgd.record.migrations import counts_batches_alike
from quorumsgd.record.model_file import load_model
from quorumsgd.streams import derive_seed, user_stream

log = logging.getLogger("quorumsgd")

Result = TypeVar("Result")
TRIAL_SAMPLES = 4
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
TRAINABLE = {torch.bfloat16, torch.float32, torch.float64}


def build_learner(config: Config, data: Data, chosen: ChosenPlugin, loss: Loss, method: Method) -> Learner:
    if loss.task.startswith("binary") and (data.classes or 0) > 2:
        if loss.is_torchs:
            raise InputError(
                f"loss {config.loss.name} is for labels of 0 and 1, and there are {data.classes} classes. Change it."
            )
        loss = Loss(loss.function, "unclear")
    name = config.model.name
    batch = data.trial_batch(min(config.batch, TRIAL_SAMPLES))
    takes_reals = isinstance(batch.inputs, Tensor) and batch.inputs.is_floating_point()
    sizes = Sizes(_input_shape(batch), _outputs(data, batch, loss, chosen), takes_reals)
    trial = ModelTrial(name, config.data.name, config.loss.name, data, loss, batch)

    from_plugin = partial(new_model, chosen, sizes, data)

    def ready(model: nn.Module) -> Learner:
        model = method.adopt(model, name, config.method.name).cpu()
        if _needs_portable_dropout(config):
            use_portable_dropout(model)
        calling = _calling(model, batch, loss, data)
        learner = Learner(model, loss.function, precision=config.precision, compiles=config.compile, calling=calling)
        if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            with user_stream(derive_seed(config.seed, "lazy")):
                trial.size_lazy_layers(learner)
        if config.start_from is not None:
            load_model(model, config.start_from, "start_from")
        return replace(learner, sizes=sizes)  # without what it has cached of lazy parameters

    def seeded(task: Callable[[], Result]) -> Result:
        with user_stream(derive_seed(config.seed, "model")), torch_threads(1):
            return task()

    def tried() -> tuple[Learner, bool]:
        """Return also whether the plug-in gives one object each time, which is the user's and is left alone."""
        model = from_plugin()
        if other is None:
            spare = ready(model)
            check_parameters(config, spare)
            return trial.run(spare.copy(spare.device), spare), False
        is_one = _share_parameters(model, other)
        spare = ready(_copy_of(model, name) if is_one else model)
        check_parameters(config, spare)
        with user_stream(0):
            initial = ready(_copy_of(other, name) if is_one else other)
        return replace(trial, originals=list(model.parameters())).run(initial, spare), is_one

    other = None if chosen.entry.built_in else seeded(from_plugin)
    learner, is_one_object = seeded(tried)
    if not counts_batches_alike(config):
        learner = replace(learner, counts_labels=may_differ_in_labels(learner.scoring, data.train))
    if other is None or is_one_object:
        return learner
    rebuilding = replace(learner, rebuild=lambda: seeded(lambda: ready(from_plugin()).model))
    return rebuilding if _copies_are_true(rebuilding, batch) else learner


def new_model(chosen: ChosenPlugin, sizes: Sizes, data: Data) -> nn.Module:
    supplied = {"input_shape": sizes.input_shape, "classes": sizes.outputs, "data_set": data}
    model = chosen(**supplied) if sizes.are_known else chosen()
    if not isinstance(model, nn.Module):
        raise InputError(f"model {chosen.entry.name} gave a {type(model).__name__}. Return a torch.nn.Module.")
    return model


def _input_shape(batch: Batch) -> tuple[int, ...] | None:
    return tuple(batch.inputs.shape[1:]) if isinstance(batch.inputs, Tensor) else None


def _outputs(data: Data, batch: Batch, loss: Loss, chosen: ChosenPlugin) -> int:
    """How many the model needs: one for each class, or for each number in a target."""
    targets = batch.targets
    if not isinstance(targets, Tensor):
        return data.classes or 1
    is_by_target = loss.task.startswith("binary") and (targets.ndim > 1 or chosen.entry.built_in)
    return data.classes if data.classes and not is_by_target else math.prod(targets.shape[1:])


def _share_parameters(one: nn.Module, other: nn.Module) -> bool:
    known = set(map(id, one.parameters()))
    return any(id(parameter) in known for parameter in other.parameters() if parameter.requires_grad)


def _copy_of(model: nn.Module, name: str) -> nn.Module:
    try:
        return deep_copy(model)
    except Exception as error:
        raise InputError(
            f"model {name} is one object, which cannot be copied: {cause(error)}.\n"
            "Pass a class, or a function that builds a new model each time."
        ) from error


def _copies_are_true(learner: Learner, batch: Batch) -> bool:
    """A plug-in may build another model each time, as from a generator of its own."""

    def loss(model: Learner) -> Tensor:
        model.model.eval()
        with torch.no_grad(), user_stream(0):
            return model.loss_of(*model.forward(batch))

    with suppress(Exception):
        return are_close(*(loss(learner.copy(learner.device)) for _ in range(2)))
    return False


def _calling(model: nn.Module, batch: Batch, loss: Loss, data: Data) -> Calling:
    """Read from the signature of `forward` how it takes the inputs, and the targets if it computes the loss."""
    is_own = loss.task == "own"
    calling = Calling(whole_outputs=is_own, real_targets=loss.is_elementwise, column_targets=loss.takes_a_column)
    try:
        parameters = inspect.signature(getattr(model, "_orig_mod", model).forward).parameters
    except ValueError:  # TorchScript's
        return calling
    named = {name: each for name, each in parameters.items() if each.kind not in _VARIADIC}
    takes_any = len(named) < len(parameters)
    inputs, taken = batch.inputs, list(named)[:1]
    if isinstance(inputs, Mapping):
        if not takes_any and len(named) == 1 and not named.keys() & inputs.keys():
            return replace(calling, spreads=False, targets_as=data.test.target_key if is_own else None)
        taken = list(inputs)
    elif isinstance(inputs, list | tuple) and not isinstance(inputs, PackedSequence):
        takes_all = takes_any or len(inputs) <= len([name for name in named if not (is_own and name in TARGET_KEYS)])
        calling, taken = replace(calling, spreads=takes_all), list(named)[: len(inputs) if takes_all else 1]
    has_keywords = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if is_causal_model(model) or is_encoder_decoder(model):
        calling = replace(calling, has_cache=(has_keywords or "use_cache" in named) and "use_cache" not in taken)
    if batch.targets is None or not (is_own or is_encoder_decoder(model)):  # which feeds its decoder the labels
        return calling
    free = [name for name in named if name not in taken]
    required = [name for name in free if named[name].default is inspect.Parameter.empty]
    known = [name for name in (data.test.target_key, *TARGET_KEYS) if name in free]
    name = next(iter([*known, *required]), (data.test.target_key or "labels") if has_keywords else None)
    return replace(calling, targets_as=name, shifts_itself=data.is_causal and is_causal_model(model))


def check_parameters(config: Config, learner: Learner) -> None:
    name = config.model.name
    if not learner.parameters:
        raise InputError(f"model {name} has nothing to train. Leave at least one parameter unfrozen.")
    unfit = {parameter.dtype for parameter in learner.parameters} - TRAINABLE
    if unfit:
        raise InputError(
            f"model {name} trains parameters of {' and '.join(sorted(map(str, unfit)))}. "
            "Make them float32 or bfloat16, and set precision to compute in float16."
        )
    if isinstance(learner.loss, nn.Module):
        _check_loss_module(config, learner.loss, learner.parameters)
    for prefix, parent in learner.model.named_modules():
        for child, layer in parent.named_children() if parent.training else ():
            if not layer.training and getattr(layer, "track_running_stats", False) and _thaws(learner.model, layer):
                log.warning(
                    f"layer {f'{prefix}.{child}'.lstrip('.')} of model {name} is in eval mode, and training starts "
                    "with model.train(). To keep its statistics frozen, override the model's train()."
                )
                return


def _thaws(model: nn.Module, layer: nn.Module) -> bool:
    model.train()
    return layer.training


def _check_loss_module(config: Config, loss: nn.Module, trained: list[nn.Parameter]) -> None:
    name, own = config.loss.name, [each for each in loss.parameters() if each.requires_grad]
    drawn = [each for each in own if each.numel() > 1 and each.min() != each.max()]
    if any(each.dtype == twin.dtype and each.equal(twin) for each in drawn for twin in trained):
        raise InputError(f"loss {name} holds the model's weights, and only the model's own are trained.\n{PENALTY}")
    if own:
        log.warning(f"loss {name} has parameters, and only the model's are trained. Move them there.")
    if getattr(loss, "reduction", None) == "sum" and config.workers > 1:
        log.warning(
            f"loss {name} sums over one worker's batch, and the rule averages those sums. So a step is "
            f"{config.workers} times shorter than a plain loop's on all their batches. Set its reduction to mean."
        )


def _needs_portable_dropout(config: Config) -> bool:
    """Batched workers need torch's dropout. The verified mean keeps it on one host, to match the run with f = 0."""
    return bool(config.audits) and not config.batched and (config.cluster is not None or not config.pools_shards)
