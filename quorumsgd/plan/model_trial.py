"""Tries a model and its loss on a batch: in training, in evaluation and in saving. Backward is tried in `trial.py`."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from quorumsgd.compute.calling import logits_of
from quorumsgd.compute.evaluate import evaluate
from quorumsgd.compute.learner import Learner, checksum
from quorumsgd.data.samples import IGNORED, Batch, Data
from quorumsgd.errors import InputError, QuorumError, cause
from quorumsgd.models.pretrained import is_causal_model
from quorumsgd.plan.buffers import buffers_of, with_buffers
from quorumsgd.plan.loss import Loss, value_of
from quorumsgd.plan.scoring import find_scoring, layouts
from quorumsgd.record.model_file import stored_parts

log = logging.getLogger("quorumsgd")

PENALTY = "For a penalty on the weights, set optimizer.weight_decay, or add it in the model and set loss to model."


@dataclass(frozen=True)
class ModelTrial:
    name: str  # the model's
    data_name: str
    loss_name: str
    data: Data
    loss: Loss
    batch: Batch
    originals: Sequence[nn.Parameter] = ()  # of the user's own object, of which the learners are copies

    def size_lazy_layers(self, learner: Learner) -> None:
        learner.model.eval()
        with torch.no_grad():
            self._forward(learner)
        for name, parameter in learner.model.named_parameters():
            if nn.parameter.is_lazy(parameter):
                raise InputError(f"model {self.name} has a lazy {name} that a batch does not reach. Give it a size.")

    def run(self, initial: Learner, spare: Learner) -> Learner:
        """Return the initial learner with all that was found out. The spare one, its equal, is used up."""
        saved, frozen = self._saved_state(spare), _marks_of_frozen(spare.model)
        spare, outputs, targets = self._first_pass(spare)
        first_buffers, first_attributes = buffers_of(spare.model), counters_of(spare.model)
        self._adopt_parameters(initial, spare)
        loss = self._checked_loss(spare, outputs, targets)
        spare = replace(spare, scoring=find_scoring(spare, self.loss, self.batch, outputs, targets, self.data))
        self._check_targets(spare, loss, targets)
        del outputs
        with torch.no_grad():
            self._forward(spare)
        self._check_hidden_state(spare, saved, first_attributes)
        written = [name for name, mark in _marks_of_frozen(spare.model).items() if frozen.get(name, mark) != mark]
        if written:
            raise InputError(
                f"model {self.name} writes to its frozen parameter {written[0]} in a pass, and that would never reach "
                "the saved model. Make it a buffer."
            )
        late = spare.model.state_dict().keys() - initial.model.state_dict().keys()
        if late:
            raise InputError(f"model {self.name} makes its {min(late)} in a pass. Make it in __init__.")
        found = replace(initial, calling=spare.calling, scoring=spare.scoring)
        found = with_buffers(found, first_buffers, buffers_of(spare.model), self.name)
        found = replace(found, draws_in_evaluation=self._try_evaluation(spare))
        self._try_training_samples(spare)
        return found

    @property
    def _misfit(self) -> str:
        return f"model {self.name} does not fit data {self.data_name}"

    def _forward(self, learner: Learner) -> tuple[Any, Any]:
        try:
            return learner.forward(self.batch)
        except Exception as error:
            inputs = self.batch.inputs
            shape = f" of shape {tuple(inputs.shape[1:])}" if isinstance(inputs, Tensor) else ""
            raise InputError(
                f"{self._misfit}: on {self.batch.size} samples{shape} it fails with {cause(error)}.\n"
                "Change model, data or batch."
            ) from error

    @torch.enable_grad()
    def _first_pass(self, learner: Learner) -> tuple[Learner, Any, Any]:
        """The user's loss gets all outputs if it can take them, and otherwise the logits."""
        learner.model.train()
        whole = replace(learner, calling=replace(learner.calling, whole_outputs=True))
        outputs, targets = self._forward(whole)
        logits = outputs if learner.calling.whole_outputs else logits_of(outputs)
        if logits is not outputs and not self.loss.is_torchs and _takes(whole, outputs, targets):
            return whole, outputs, targets
        if self.loss.is_torchs and self.loss.task == "classification":
            learner = self._as_classifier(learner, logits, targets)
        if learner.calling.real_targets and not _takes(learner, logits, targets):
            as_given = replace(learner, calling=replace(learner.calling, real_targets=False, column_targets=False))
            learner = as_given if _takes(as_given, logits, targets) else learner
        return learner, logits, targets

    def _as_classifier(self, learner: Learner, outputs: Any, targets: Any) -> Learner:
        loss, data = self.loss_name, self.data
        if not isinstance(outputs, Tensor):
            raise InputError(
                f"{self._misfit}: it returns a {type(outputs).__name__}. "
                "Return a tensor, or set loss to model or yours."
            )
        if not isinstance(targets, Tensor):
            has = "no targets" if targets is None else "several targets"
            raise InputError(
                f"loss {loss} needs classes, and data {self.data_name} has {has}. Set loss to model or yours."
            )
        if targets.is_floating_point() and (targets.ndim == 1 or targets.shape[1] == 1):
            raise InputError(
                f"loss {loss} needs classes, and the targets of data {self.data_name} are real numbers.\n"
                "Set loss to mse for regression, or store the labels as integers."
            )
        layout = next(iter(layouts(outputs, targets, learner.model, data)), None)
        if data.classes is not None and (layout is None or (layout.count or 0) < data.classes):
            if data.classes == 1:
                raise InputError(f"data {self.data_name} has only one class. Check where its labels come from.")
            several = " For several labels a sample, set loss to torch.nn:BCEWithLogitsLoss." * (targets.ndim == 2)
            raise InputError(
                f"{self._misfit}: labels run up to {data.classes - 1}, and its output has the shape "
                f"{tuple(outputs.shape)}.\nGive the model {data.classes} outputs, or mend the labels.{several}"
            )
        if (
            is_causal_model(learner.model)
            and not data.is_causal
            and outputs.ndim == 3
            and self._repeats_inputs(targets)
        ):
            raise InputError(
                f"the labels of data {self.data_name} are its inputs, and loss {loss} does not shift them. "
                "Set loss to model."
            )
        are_last = layout is not None and layout.are_last and not layout.are_one_hot
        if self.loss.needs_log_probabilities and outputs.logsumexp(dim=-1 if are_last else 1).abs().max() > 1e-3:
            raise InputError(
                f"loss {loss} needs log-probabilities, and model {self.name} gives none. Use cross_entropy."
            )
        return replace(learner, calling=replace(learner.calling, flattens=are_last))

    def _repeats_inputs(self, targets: Tensor) -> bool:
        tokens = (leaf for leaf in tree_leaves(self.batch.inputs) if isinstance(leaf, Tensor))
        return any(each.shape == targets.shape and ((each == targets) | (targets == IGNORED)).all() for each in tokens)

    @torch.enable_grad()
    def _checked_loss(self, learner: Learner, outputs: Any, targets: Any) -> float:
        name = self.loss_name
        try:
            loss = learner.loss_of(outputs, targets)
        except Exception as error:
            problem = cause(error.__cause__ or error if isinstance(error, QuorumError) else error)
            raise InputError(f"{self._misfit} under loss {name}: {problem}.\nChange model or loss.") from error
        if not isinstance(loss, Tensor) or loss.ndim or not loss.requires_grad:
            maker = f"with loss model, model {self.name}" if self.loss.task == "own" else f"loss {name}"
            raise InputError(f"{maker} must return one number, as a tensor that depends on the model.")
        self._check_reach(learner, loss, outputs)
        return loss.item()

    def _check_reach(self, learner: Learner, loss: Tensor, outputs: Any) -> None:
        """A copy whose code still calls a layer outside it would leave its own untrained."""
        own = {
            id(each)
            for module in (learner.model, learner.loss)
            if isinstance(module, nn.Module)
            for each in module.parameters()
        }
        strangers = [each for each in _leaves(loss) if isinstance(each, nn.Parameter) and id(each) not in own]
        if strangers:
            reached = set(map(id, strangers)) & set(map(id, self.originals))
            if reached:
                tensors = [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)]
                if tensors and not any(id(each) in reached for tensor in tensors for each in _leaves(tensor)):
                    raise InputError(f"loss {self.loss_name} uses the model, and workers train copies.\n{PENALTY}")
                raise InputError(
                    f"model {self.name} reaches its layers through a global name, so a copy of it cannot train them.\n"
                    "Pass a class, or a function that builds a new model each time."
                )
            log.warning(
                f"the loss depends on a parameter of the shape {tuple(strangers[0].shape)} that is none of model "
                f"{self.name}'s, and is not trained. Keep layers in attributes or in a ModuleList."
            )

    def _check_targets(self, learner: Learner, loss: float, targets: Any) -> None:
        name, classes = self.loss_name, self.data.notes.get("classes") or []
        if not math.isfinite(loss) and not learner.has_no_label(targets):
            raise InputError(f"the initial model's loss is {loss}. Check the data, model and start_from for NaN.")
        are_renumbered = any(not isinstance(label, str) and label != place for place, label in enumerate(classes))
        if learner.scoring is None and are_renumbered:
            log.warning(
                f"loss {name} gets the labels {classes[:3]} as the class numbers 0, 1 and so on. "
                "If they are quantities, use a loss that takes fractions."
            )

    def _saved_state(self, learner: Learner) -> tuple[dict[str, Tensor], dict[str, str] | None]:
        """Return what the model saves besides its parameters and buffers."""
        try:
            tensors, metadata = stored_parts(learner.model.state_dict())
        except Exception as error:
            raise InputError(
                f"model {self.name} cannot be saved: {cause(error)}. Keep its extra state to a tensor, or to JSON."
            ) from error
        return {name: value.clone() for name, value in tensors.items() if name.endswith("_extra_state")}, metadata

    def _check_hidden_state(self, learner: Learner, saved: tuple[Any, Any], counters: Mapping[str, float]) -> None:
        """Only parameters and buffers reach the server."""
        tensors, metadata = self._saved_state(learner)
        if metadata != saved[1] or not are_close(tensors, saved[0]):
            raise InputError(f"model {self.name} changes its extra state in training. Keep that in a buffer instead.")
        changed = [name for name, value in counters_of(learner.model).items() if counters.get(name, value) != value]
        if changed:
            log.warning(
                f"model {self.name} changes its attribute {changed[0]} in each pass, and every worker has its own. "
                "If training depends on it, keep it in a buffer."
            )

    @torch.no_grad()
    def _adopt_parameters(self, initial: Learner, tried: Learner) -> None:
        """A first pass may set parameters from the data, as ActNorm does."""
        own = dict(initial.model.named_parameters())
        for name, parameter in tried.model.named_parameters():
            if parameter.requires_grad and name in own and not parameter.allclose(own[name], 0, 0, equal_nan=True):
                own[name].copy_(parameter)
                log.warning(
                    f"model {self.name} writes to its parameter {name} in a pass. Only the optimizer's changes are "
                    "kept, so it trains otherwise than in a plain loop."
                )

    @torch.no_grad()
    def _try_training_samples(self, learner: Learner) -> None:
        """All else is tried on test samples, which every process has."""
        train = self.data.train
        if not train or train is self.data.test:
            return
        batch = train.batch(np.arange(self.batch.size) % len(train))
        try:
            learner.model.train()
            learner.loss_of(*learner.forward(batch))
        except Exception as error:
            problem = cause(error.__cause__ or error if isinstance(error, QuorumError) else error)
            raise InputError(
                f"model {self.name} takes the test samples, but on training samples it fails with {problem}.\n"
                "Give both one form, as single samples and not as batches."
            ) from error

    def _try_evaluation(self, learner: Learner) -> bool:
        """Return whether it draws random numbers."""
        before = torch.get_rng_state()
        try:
            evaluate(learner, [self.batch])
        except Exception as error:
            problem = cause(error.__cause__ or error if isinstance(error, QuorumError) else error)
            raise InputError(
                f"model {self.name} trains, but fails in evaluation with {problem}.\n"
                "Have it return in eval mode what the loss takes."
            ) from error
        return not torch.get_rng_state().equal(before)


def are_close(one: Any, other: Any) -> bool:
    tensors = [[leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)] for nest in (one, other)]
    return all(a.shape == b.shape and a.allclose(b, equal_nan=True) for a, b in zip(*tensors, strict=True))


def _takes(learner: Learner, outputs: Any, targets: Any) -> bool:
    return value_of(lambda *pair: learner.loss_of(*pair).nan_to_num(), outputs, targets) > -torch.inf


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def counters_of(model: nn.Module) -> dict[str, float]:
    attributes = ((prefix, *item) for prefix, module in model.named_modules() for item in vars(module).items())
    return {f"{prefix}.{name}".lstrip("."): value for prefix, name, value in attributes if type(value) in (int, float)}


def _marks_of_frozen(model: nn.Module) -> dict[str, str]:
    """A write changes the version, or through `.data` the first values. An embedding's `max_norm` does no harm."""
    return {
        name: f"{parameter._version} {checksum(parameter.detach().to_dense().flatten()[:4096])}"
        for prefix, module in model.named_modules()
        for name, parameter in module.named_parameters(prefix, recurse=False)
        if not parameter.requires_grad and getattr(module, "max_norm", None) is None
    }
