"""`protect` as a callback of transformers' Trainer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from quorumsgd.ddp.api import protect
from quorumsgd.ddp.guard import Guard
from quorumsgd.errors import InputError, needs_extra

with needs_extra("transformers", "the Trainer's callback"):
    from transformers import TrainerCallback
    from transformers.trainer_callback import ExportableState


class Protect(TrainerCallback, ExportableState):  # type: ignore[misc]
    """A callback for the `Trainer` of transformers, which calls `quorumsgd.protect` on the model.

    It repairs the ranks' weights before each save and at the end, and keeps the guard's state in the Trainer's
    checkpoints. It needs the extra `transformers`. [The guide](trainers.md) has a whole script.

    Args:
        f: How many ranks may be faulty. The job needs at least 2f + 1 ranks.
        rule: `"auto"` for the screen, or a rule, as in `protect`.
        options: The rule's own options, and `seed` for a rule that draws at random.

    Attributes:
        guard: The `Guard` that `protect` has returned, or `None` before the first step.

    Example:
        Trainer(model, arguments, train_dataset=samples, callbacks=[Protect(f=1)]).train()
    """

    def __init__(self, f: int = 1, rule: Any = "auto", **options: Any) -> None:
        self._arguments = {"f": f, "rule": rule, **options}
        self._stored: dict[str, Any] = {}
        self._waiting: Any = None
        self._protected: Any = None
        self.guard: Guard | None = None

    def state(self) -> dict[str, Any]:
        """The Trainer stores it as JSON."""
        tensors = self.guard.state_dict() if self.guard else {}
        return {
            "args": self._arguments,
            "attributes": {"_stored": {name: _listed(each) for name, each in tensors.items()}},
        }

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        if args.world_size == 1:
            raise InputError("Protect needs a rank in each of three or more processes. Start them with torchrun.")
        stored = state.stateful_callbacks.get(type(self).__name__) if state.global_step else None
        self._stored = stored["attributes"]["_stored"] if stored else {}
        if any(isinstance(each, FSDPModule) for each in model.modules()):
            self._protect(model)
        else:
            self._waiting = getattr(model, "_orig_mod", model).register_forward_pre_hook(self._protect_the_wrapper)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._waiting is not None:
            raise InputError(
                "Protect has found no DDP or FSDP2 around the model. Leave out DeepSpeed, or set fsdp_version to 2."
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The Trainer saves the weights of rank 0."""
        if self.guard and (control.should_save or control.should_training_stop):
            self.guard.repair()

    on_epoch_end = on_step_end

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _protect_the_wrapper(self, *_: Any) -> None:
        """A callback gets only the inner model, and the wrapper shows itself as it calls that."""
        wrapper = DistributedDataParallel._get_active_ddp_module()
        if wrapper is not None:
            self._waiting.remove()
            self._waiting = None
            self._protect(wrapper)

    def _protect(self, model: nn.Module) -> None:
        if model is not self._protected:  # a second `train` may have the same
            self.guard, self._protected = protect(model, **self._arguments), model
        if self.guard and self._stored:
            self.guard.load_state_dict({name: _tensor(*each) for name, each in self._stored.items()})


def _listed(tensor: Tensor) -> list[Any]:
    return [str(tensor.dtype).removeprefix("torch."), list(tensor.shape), tensor.flatten().tolist()]


def _tensor(dtype: str, shape: list[int], numbers: list[Any]) -> Tensor:
    return torch.tensor(numbers, dtype=getattr(torch, dtype)).view(shape)
