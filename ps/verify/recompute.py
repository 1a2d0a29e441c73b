"""Repeats a worker's computation on the server, and tells a false result from one that was only rounded otherwise."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from quorumsgd.compute.learner import Learner
from quorumsgd.compute.rounding import Rounding, have_one_fingerprint, jitter_of
from quorumsgd.config.values import USUAL_TOLERANCE
from quorumsgd.hardware.gpus import use_device
from quorumsgd.link.plain import PlainLink
from quorumsgd.messages import ROW, Tensors
from quorumsgd.ps.verify.claim import Claim, Mismatch
from quorumsgd.ps.verify.compare import are_identical, differences, first_nonzero, gaps_of, lengths_of, parts_of
from quorumsgd.ps.verify.drift import Drift, Sketcher
from quorumsgd.ps.verify.rounding_allowance import Allowance
from quorumsgd.task import Executor, Result, Task

log = logging.getLogger("quorumsgd")

REPEATS = 2  # before a ban for a gap that might be rounding, since a kernel may vary only now and then
DRIFT_SHARE = 0.1  # of the tolerance, by which gaps may point one way for good
SHOWN_BY_A_CODE = 0.1  # about what a gap keeps of a small change, since most of that leaves the code as it is


@dataclass
class Recomputer:
    """A worker that rounds as the server does must give the same bits.

    Any other must stay within what rounding explains in each result, and its gaps must not add up.
    """

    executor: Executor  # of every shard
    learner: Learner  # on which that computes
    link: PlainLink
    tolerance: float
    rounding: Rounding = Rounding()  # the executor's
    has_codec: bool = False
    secret: random.Random = field(default_factory=random.SystemRandom)  # workers know the run's seed

    def __post_init__(self) -> None:
        self._may_ask_for_same_bits = self.tolerance <= USUAL_TOLERANCE  # a wider one is the user's way out
        self.first_excused: dict[int, int] = {}  # by worker, the first step whose gap only the allowance explained
        self._least_drift = max(DRIFT_SHARE * self.tolerance, jitter_of(self.learner) / 2)
        shown = SHOWN_BY_A_CODE if self.has_codec else 1
        self._drift, self._sketcher = Drift(shown * self._least_drift, self.secret), Sketcher(self.secret)

    def result(self, task: Task) -> Result:
        """Return the honest result, as it would arrive without a codec."""
        use_device(self.learner.device)  # it runs on a thread of its own
        tensors, values = self.executor.run(task, {})[0]
        row = self.link.encode_row(tensors[ROW], self.learner.device).to(self.learner.dtype)
        return Result({**tensors, ROW: row}, values)

    def is_suspect(self, worker: int) -> bool:
        """Whether its gaps have begun to add up, so that the server should audit each of its results."""
        return self._drift.is_suspect(worker)

    def agrees(self, claim: Claim, other: Result) -> bool:
        """Whether a peer's result bears the claim out. It computes nothing, and a no only starts a dispute."""
        gaps = gaps_of(claim, other, self._numbers(claim.task))
        if self._needs_same_bits(self.rounding.is_everyones or have_one_fingerprint(claim.result, other)):
            return first_nonzero(gaps) is None
        allowance = self._allowance(claim.task, other)
        if not self._are_within_tolerance(gaps, allowance):
            return False
        return not self._drift.calls_for_dispute(claim, self._sketch(gaps, allowance))

    def mismatch(self, claim: Claim, own: Result) -> Mismatch | None:
        """Say how a result differs from the honest one, unless rounding explains it."""
        gaps, allowance = gaps_of(claim, own, self._numbers(claim.task)), self._allowance(claim.task, own)
        if self._needs_same_bits(self.rounding.is_shared_by(claim.result)):
            name = first_nonzero(gaps)
            if name is None:
                return None
            if self._repeats_to_the_bit(allowance):
                return Mismatch(f"{_apart(name, gaps, allowance)} (both should have the same bits)")
        name = allowance.exceeded_by(lengths_of(gaps), self.secret)
        if name is not None:
            return Mismatch(_apart(name, gaps, allowance))
        if not self._are_within_tolerance(gaps, allowance):
            self.first_excused.setdefault(claim.worker, claim.task.step)

        def control(seed: int) -> Tensor:
            """Through the claim's gap too, since a codec hides most of a small change."""
            moved = gaps_of(claim, allowance.jittered(seed), allowance.numbers)
            return self._sketch(differences(gaps, moved), allowance)

        return self._drift.mismatch(claim, self._sketch(gaps, allowance), control)

    def _are_within_tolerance(self, gaps: Tensors, allowance: Allowance) -> bool:
        return all(gap <= self.tolerance * allowance.scales[name] for name, gap in lengths_of(gaps).items())

    def _needs_same_bits(self, are_alike: bool) -> bool:
        return self._may_ask_for_same_bits and (are_alike or self.tolerance == 0)

    def _repeats_to_the_bit(self, allowance: Allowance) -> bool:
        """If the server's own result varies, no worker is held to the bit again."""
        first = parts_of(allowance.honest, allowance.numbers)
        for _ in range(REPEATS):
            if not are_identical(parts_of(allowance.repeated(), allowance.numbers), first):
                self._may_ask_for_same_bits = False
                log.warning(
                    f"at step {allowance.task.step}, the server computed a result twice and got other bits, "
                    f"so from now on audits allow for rounding, with audit.tolerance at {self.tolerance:g}"
                )
                return False
        return True

    def _sketch(self, gaps: Tensors, allowance: Allowance) -> Tensor:
        """The reported numbers are left out, since they do not move the model."""
        shortest = allowance.negligible / self._least_drift
        return self._sketcher(gaps, {name: max(allowance.scales[name], shortest) for name in allowance.honest.tensors})

    def _allowance(self, task: Task, honest: Result) -> Allowance:
        return Allowance(task, honest, self._numbers(task), self.result, self.learner, self.tolerance)

    def _numbers(self, task: Task) -> Sequence[str]:
        return self.link.spec.forms[task.op].numbers


def _apart(name: str, gaps: Tensors, allowance: Allowance) -> str:
    length = float(parts_of(allowance.honest, allowance.numbers)[name].norm())
    what, gap = "update" if name == ROW else name, float(gaps[name].norm())
    return f"its {what} differs by {gap:.3g} from the server's, whose norm is {length:.3g}"
