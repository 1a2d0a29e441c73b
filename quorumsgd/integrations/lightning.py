"""`protect` as a callback of Lightning's Trainer."""

from typing import Any

from torch import Tensor

from quorumsgd.ddp.api import protect
from quorumsgd.ddp.guard import Guard
from quorumsgd.errors import needs_extra

with needs_extra("lightning", "Lightning's callback"):
    from lightning.pytorch import Callback


class Protect(Callback):  # type: ignore[misc]
    """A callback for Lightning's `Trainer`, which calls `quorumsgd.protect` on the model when training begins.

    It repairs the ranks' weights at the end of each epoch, and keeps the guard's state in Lightning's checkpoints.
    It needs the extra `lightning`. [The guide](trainers.md) says which strategies it works with.

    Args:
        f: How many ranks may be faulty. The job needs at least 2f + 1 ranks.
        rule: `"auto"` for the screen, or a rule, as in `protect`.
        options: The rule's own options, and `seed` for a rule that draws at random.

    Attributes:
        guard: The `Guard` that `protect` has returned, or `None` until training has begun.

    Example:
        Trainer(strategy="ddp", devices=4, callbacks=[Protect(f=1)]).fit(module, loader)
    """

    def __init__(self, f: int = 1, rule: Any = "auto", **options: Any) -> None:
        self._arguments = {"f": f, "rule": rule, **options}
        self._stored: dict[str, Tensor] = {}
        self._protected: Any = None
        self.guard: Guard | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """The strategy's own `ddp_comm_hook` would be skipped without a word where there is no CUDA."""
        model = trainer.strategy.model
        if model is not self._protected:  # a second `fit` may have the same
            self.guard, self._protected = protect(model, **self._arguments), model
        if self.guard and self._stored:
            self.guard.load_state_dict(self._stored)
        self._stored = {}

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        """Lightning saves the weights of rank 0, after the other callbacks."""
        if self.guard:
            self.guard.repair()

    def state_dict(self) -> dict[str, Tensor]:
        return self.guard.state_dict() if self.guard else self._stored

    def load_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        self._stored = state_dict
