"""How a batch is handed to a model, and the model's outputs to the loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from quorumsgd.data.samples import IGNORED


class Sizes(NamedTuple):
    """What a model was built for."""

    input_shape: tuple[int, ...] | None = None  # of one sample, if that is a single tensor
    outputs: int = 1
    takes_reals: bool = False  # whether that tensor holds floats
    are_known: bool = True  # not where the sites bring their own loop, and the job has no data


@dataclass(frozen=True)
class Calling:
    spreads: bool = True  # whether a list or mapping of inputs is the model's arguments, and not its one argument
    targets_as: str | None = None  # the name under which a model that computes its own loss takes the targets
    shifts_itself: bool = False  # a causal model of Hugging Face takes each label at the place of its own token
    has_cache: bool = False  # whether it takes `use_cache`, which serves only to generate text
    whole_outputs: bool = False  # whether the loss gets all that the model returns, and not just the logits
    real_targets: bool = False  # whether the loss takes them in the outputs' dtype
    column_targets: bool = False  # and a single one as a column, since it would otherwise broadcast
    flattens: bool = False  # whether outputs have their classes last, and the loss wants them on axis 1

    def outputs(self, model: Callable[..., Any], inputs: Any, targets: Any) -> Any:
        named: dict[str, Any] = {"use_cache": False} if self.has_cache else {}
        if self.targets_as:
            labels = functional.pad(targets[:, :-1], (1, 0), value=IGNORED) if self.shifts_itself else targets
            named[self.targets_as] = labels
        if isinstance(inputs, Mapping):
            outputs = model(**inputs, **named) if self.spreads else model({**inputs, **named})
        elif self.spreads and isinstance(inputs, list | tuple) and not isinstance(inputs, PackedSequence):
            outputs = model(*inputs, **named)
        else:
            outputs = model(inputs, **named)
        return outputs if self.whole_outputs else logits_of(outputs)

    def for_the_loss(self, outputs: Any, targets: Any) -> tuple[Any, Any]:
        if not isinstance(outputs, Tensor) or not isinstance(targets, Tensor):
            return outputs, targets
        if self.flattens:
            return outputs.flatten(0, -2), targets.flatten()
        if self.column_targets and outputs.shape == (*targets.shape, 1):
            targets = targets.unsqueeze(-1)
        return outputs, targets.to(outputs.dtype) if self.real_targets else targets


def logits_of(outputs: Any) -> Any:
    if isinstance(outputs, Mapping) and "logits" in outputs:
        return outputs["logits"]
    return getattr(outputs, "logits", outputs)


def predictions_of(outputs: Any) -> Any:
    """Return the logits, also from a pair of them and a loss."""
    outputs = logits_of(outputs)
    if isinstance(outputs, tuple | list) and len(outputs) == 2:
        arrays = [part for part in outputs if isinstance(part, Tensor) and part.ndim]
        return arrays[0] if len(arrays) == 1 else outputs
    return outputs
