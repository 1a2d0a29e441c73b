"""Tells a model whose loss has exploded from workers that only say so."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from quorumsgd.compute.learner import Learner
from quorumsgd.errors import Diverged
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.reply_checks import ABSURD

NEARLY = 1e-3  # of an absurd loss: the mean of a model on which some batches' losses are absurd
MOST_GROWTH = 1000  # of the loss over a run


@dataclass
class DivergenceCheck:
    """Each check raises `Diverged`, with what shows it."""

    f: int
    learner: Learner
    own_loss: Callable[[int], float]  # of the model after that many steps, which is the current one
    absurd: float = ABSURD  # the loss that counts as an overflow
    _initial_loss: float = field(default=math.nan, init=False)

    def at_start(self) -> None:
        self._initial_loss = self.own_loss(0)

    def at_stall(self, step: int, short: Gathered) -> None:
        """A loss that is merely large decides nothing, since the model may yet recover."""
        overflows = sum(failure.overflow for failure in short.failures.values())
        if step == 1 or not overflows:
            return
        loss = self.own_loss(step - 1)
        if not abs(loss) < self.absurd * (NEARLY if overflows > self.f else 1):
            raise Diverged("its loss has overflowed")
        if overflows == short.asked:  # as in float16, or in local steps, which the server does not make
            though = f", though the server's own score is {loss:.3g}" if loss else ""  # it may have no samples
            raise Diverged(
                f"every worker's next update overflows{though}. "
                "Look for NaN in the training data, or lower the learning rate"
            )

    def at_end(self, done: int) -> None:
        """No worker has seen the last model."""
        loss = self.own_loss(done)
        if abs(loss) >= self.absurd or math.isnan(loss) and self._is_to_blame_for_nan():
            raise Diverged("its loss has overflowed")
        self.check_growth(self._initial_loss, loss)

    def check_growth(self, initial: float, last: float) -> None:
        if last > MOST_GROWTH * max(abs(initial), 1):
            raise Diverged(f"its loss has grown from {initial:.3g} to {last:.3g}")

    def _is_to_blame_for_nan(self) -> bool:
        """A NaN that was there from the start, beside ordinary parameters, comes from the test data."""
        largest = self.learner.snapshot()["parameters"].abs().max()
        return not math.isnan(self._initial_loss) or not largest < ABSURD**0.5
