"""A model and its loss on a device, seen as flat vectors: parameters in, a gradient out."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from quorumsgd.compute.calling import Calling, Sizes
from quorumsgd.compute.copies import deep_copy, rebuilt
from quorumsgd.compute.scoring import Classes, Scoring
from quorumsgd.data.class_balance import with_prior
from quorumsgd.data.samples import Batch
from quorumsgd.errors import RunError
from quorumsgd.hardware.devices import all_finite, move
from quorumsgd.hardware.plugin_devices import host_tensors_follow
from quorumsgd.messages import ROW, Tensors
from quorumsgd.streams import global_stream
from quorumsgd.task import Result

FLOAT16_LOSS_SCALES = (1024.0, 32.0, 1.0)  # tried in turn until the gradient is finite, so that no state is needed


class Gradient(NamedTuple):
    row: Tensor
    loss: float
    buffers: Tensors
    finite: bool | None = None  # whether the row is, if that is known without another look
    labels: float | None = None  # that the loss is the mean over, if their number may differ between batches

    def result(self, buffers: bool = True) -> Result:
        tensors = {ROW: self.row, **(self.buffers if buffers else {})}
        return Result(tensors, {"loss": self.loss, "finite": self.finite})


@dataclass(frozen=True)
class Learner:
    model: nn.Module
    loss: Callable[[Any, Any], Tensor]
    buffer_names: tuple[str, ...] = ()  # the buffers that travel with the parameters
    statistics: tuple[str, ...] = ()  # those of them that training was seen to change, such as BatchNorm's
    constants: Mapping[str, float] = field(default_factory=dict)  # the sum of each saved buffer that cannot travel
    precision: str = "float32"
    device: torch.device = torch.device("cpu")
    compiles: bool = False  # whether gradients go through `torch.compile`
    calling: Calling = Calling()
    sizes: Sizes = Sizes()
    scoring: Scoring | None = None
    counts_labels: bool = False  # whether its loss is a mean over labels, whose number may differ between batches
    draws_in_evaluation: bool = False
    rebuild: Callable[[], nn.Module] | None = None  # without it, a copy is a deep one
    _checked: dict[str, tuple[int, int]] = field(default_factory=dict, init=False)  # each constant's id and version

    @cached_property
    def parameters(self) -> list[nn.Parameter]:
        """The trainable parameters; a tied one occurs once."""
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    @cached_property
    def dtype(self) -> torch.dtype:
        """Of the flat vectors. It holds each parameter exactly."""
        return torch.float64 if any(each.dtype == torch.float64 for each in self.parameters) else torch.float32

    @cached_property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters)

    @cached_property
    def buffer_lengths(self) -> dict[str, int]:
        return {"buffers": sum(buffer.numel() for buffer in self.buffer_tensors())} if self.buffer_names else {}

    def numbers_with_optimizer(self) -> int:
        """A bound on a snapshot together with an optimizer's state, of at most three tensors and some counters each."""
        return 4 * self.size + sum(self.buffer_lengths.values()) + 16 * len(self.parameters)

    def copy(self, device: torch.device, may_share: bool = True) -> "Learner":
        """Return an independent learner. On the same device it may share the frozen parameters."""
        shares = may_share and device == self.device
        model = deep_copy(self.model, shares) if self.rebuild is None else rebuilt(self.model, self.rebuild, shares)
        loss = copy.deepcopy(self.loss).to(device) if isinstance(self.loss, nn.Module) else self.loss
        return replace(self, model=model.to(device), loss=loss, device=device)

    def snapshot(self) -> dict[str, Tensor]:
        """Return a copy of all that training changes."""
        return {"parameters": flat(self.parameters, self.dtype), **self.buffers()}

    def frozen(self) -> dict[str, Tensor]:
        """Return the part of the `state_dict` that is not known to change, so that every process must have the same."""
        trained = {id(tensor) for tensor in (*self.parameters, *self.buffer_tensors(self.statistics))}
        stored = self.model.state_dict(keep_vars=True).items()
        dense = {name: value for name, value in stored if isinstance(value, Tensor) and value.layout == torch.strided}
        return {name: value.detach() for name, value in dense.items() if id(value) not in trained and value.numel()}

    def unsaved_buffers(self) -> dict[str, Tensor]:
        """Return those that neither travel nor are saved, such as a table of positions."""
        known = {*self.model.state_dict(), *self.buffer_names}
        unsaved = {name: buffer for name, buffer in self.model.named_buffers() if name not in known}
        return {name: (buffer.real if buffer.is_complex() else buffer).to_dense() for name, buffer in unsaved.items()}

    def buffer_tensors(self, names: Sequence[str] | None = None) -> list[Tensor]:
        names = self.buffer_names if names is None else names
        buffers = dict(self.model.named_buffers()) if names else {}  # anew, since a module may replace its buffer
        return [buffers[name] for name in names]

    def buffers(self) -> dict[str, Tensor]:
        return {"buffers": flat(self.buffer_tensors(), self.dtype)} if self.buffer_names else {}

    def load(self, tensors: Tensors) -> None:
        """Take over the parts of a snapshot that are given."""
        if "parameters" in tensors:
            _copy_all(self.parameters, self.parts_of(tensors["parameters"], self.parameters))
        if "buffers" in tensors:
            buffers = self.buffer_tensors()
            _copy_all(buffers, list(map(_rounded_for, buffers, self.parts_of(tensors["buffers"], buffers))))

    def parts_of(self, vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
        """Return a flat vector on this device, as views in the shapes of these tensors."""
        parts = move(vector, self.device).split_with_sizes([each.numel() for each in like])
        return [part if each.ndim == 1 else part.view_as(each) for part, each in zip(parts, like, strict=True)]

    def subtract(self, change: Tensor) -> None:
        self.load({"parameters": flat(self.parameters, self.dtype).sub_(change)})

    def gradient(self, batches: Sequence[Batch], seed: int, log_prior: Tensor | None = None) -> tuple[Tensor, float]:
        """Return the gradient of the loss that the batches have as one, and that loss. Dropout depends on the seed."""
        if self.precision != "float16":
            return self._gradient(batches, seed, log_prior, 1.0)
        buffers = self.buffers()
        for scale in FLOAT16_LOSS_SCALES:
            self.load(buffers)
            gradient, loss = self._gradient(batches, seed, log_prior, scale)
            if all_finite(gradient):
                break
        return gradient, loss

    def set_training_mode(self) -> None:
        """Torch's own `train` takes as long as a small model's forward pass, so it is spared where it does nothing."""
        if not self._plain_modules or not all(module.training for module in self._plain_modules):
            self.model.train()

    def forward(self, batch: Batch, call: Callable[..., Any] | None = None) -> tuple[Any, Any]:
        """Return the model's outputs, and the targets on its device. `call` stands in for the model."""
        inputs, targets = self.on_device(batch.inputs, self._input_dtype), self.on_device(batch.targets)
        return self.calling.outputs(self.model if call is None else call, inputs, targets), targets

    def loss_of(self, outputs: Any, targets: Any, log_prior: Tensor | None = None) -> Tensor:
        if log_prior is not None:
            outputs = with_prior(outputs, move(log_prior, self.device))
        with host_tensors_follow(self.device):  # such as class weights that a loss function has closed over
            return self.loss(*self.calling.for_the_loss(outputs, targets))

    def has_no_label(self, targets: Any) -> bool:
        """Then the mean loss is 0 / 0, and there is nothing to learn."""
        return isinstance(self.scoring, Classes) and self.scoring.has_no_label(targets)

    def labels_in(self, targets: Any) -> float | None:
        """Return their number, or under class weights their weight, if batches may differ in that."""
        if self.counts_labels and isinstance(self.scoring, Classes):
            return float(self.scoring.total_weight(targets))
        return None

    def _relative_weights(self, batches: Sequence[Batch]) -> list[float]:
        """Their mean is 1."""
        counts = [self.labels_in(batch.targets) or 0.0 for batch in batches] if len(batches) > 1 else []
        if len(set(counts)) < 2:
            return [1.0] * len(batches)
        return [count * len(counts) / sum(counts) for count in counts]

    def _gradient(
        self, batches: Sequence[Batch], seed: int, log_prior: Tensor | None, scale: float
    ) -> tuple[Tensor, float]:
        self.set_training_mode()
        total, mean_loss = None, 0.0
        with global_stream(seed, self.device), torch.enable_grad(), self._without_callers_autocast():
            for batch, weight in zip(batches, self._relative_weights(batches), strict=True):
                with self._in_own_precision():
                    loss = self.loss_of(*self.forward(batch, self._training_model), log_prior)
                gradient, value = self._backward(loss * scale if scale != 1 else loss), loss.item()
                if math.isnan(value) and self.has_no_label(batch.targets):
                    gradient, value = gradient.zero_(), 0.0
                if weight != 1:
                    gradient.mul_(weight)
                total = gradient if total is None else total.add_(gradient)
                mean_loss += weight * value / len(batches)
        assert total is not None
        self._check_constants()
        return total if scale * len(batches) == 1 else total.div_(scale * len(batches)), mean_loss

    def _in_own_precision(self) -> AbstractContextManager[Any]:
        if self.precision == "float32":
            return nullcontext()
        return torch.autocast(self.device.type, getattr(torch, self.precision))

    def _without_callers_autocast(self) -> AbstractContextManager[Any]:
        kind = self.device.type
        return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()

    def _backward(self, loss: Tensor) -> Tensor:
        """As a plain loop does it, since `autograd.grad` cannot pass a reentrant checkpoint."""
        try:
            loss.backward()
            parts = [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in self.parameters]
            return flat(parts, self.dtype)
        finally:
            for parameter in self.parameters:
                parameter.grad = None

    def _check_constants(self) -> None:
        for name, buffer in zip(self.constants, self.buffer_tensors(tuple(self.constants)), strict=True):
            seen = id(buffer), buffer._version
            if self._checked.get(name) != seen:
                if not math.isclose(checksum(buffer), self.constants[name], rel_tol=1e-9):
                    raise RunError(
                        f"the model has changed its buffer {name}, which was taken for a constant, since the trial "
                        "batches left it alone. Have each training pass write to it, and keep its values finite."
                    )
                self._checked[name] = seen

    @cached_property
    def _plain_modules(self) -> list[nn.Module]:
        """All of the model's, or none if any has a `train` of its own."""
        modules = list(self.model.modules())
        return modules if all(getattr(each.train, "__func__", None) is nn.Module.train for each in modules) else []

    @cached_property
    def _input_dtype(self) -> torch.dtype:
        return self.parameters[0].dtype if self.parameters else torch.float32

    @cached_property
    def _training_model(self) -> Callable[..., Any]:
        # With `fallback_random`, dropout draws the masks that it would draw uncompiled.
        return torch.compile(self.model, options={"fallback_random": True}) if self.compiles else self.model

    def on_device(self, value: Any, dtype: torch.dtype | None = None) -> Any:
        dtype = dtype or self.dtype
        if isinstance(value, Tensor):
            return move(value.to(dtype) if value.is_floating_point() else value, self.device)
        if isinstance(value, PackedSequence):
            cast = value.to(dtype) if value.data.is_floating_point() else value
            return cast.to(self.device)  # type: ignore[arg-type]  # torch annotates only the form with a dtype
        if isinstance(value, Mapping):
            return {key: self.on_device(item, dtype) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [self.on_device(item, dtype) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else items
        return value.to(self.device) if hasattr(value, "to") else value  # such as a batch of graphs


def checksum(buffer: Tensor) -> float:
    dense = buffer.to_dense().cpu()
    return float((torch.view_as_real(dense) if dense.is_complex() else dense).double().nan_to_num(0, 1, -1).sum())


def flat(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    parts = [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]
    return torch.cat([(part if part.dtype == dtype else part.to(dtype)).flatten() for part in parts])


def _copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    with torch.set_grad_enabled(False):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def _rounded_for(buffer: Tensor, values: Tensor) -> Tensor:
    is_whole = not buffer.is_floating_point() and buffer.numel() > 1  # a merge may leave 2.9999
    return values.round() if is_whole else values
