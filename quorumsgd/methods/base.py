"""A training method is a server half and a worker half. The runtime gives both deadlines, checks and attacks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Protocol, Self, TypeVar

from pydantic import Field
from torch import Tensor, nn

from quorumsgd.aggregators.chain import Chain
from quorumsgd.aggregators.kernels.plain import Floats, Indices
from quorumsgd.aggregators.rows import Rows
from quorumsgd.compute.evaluate import Meter, evaluate
from quorumsgd.compute.fleet import Fleet
from quorumsgd.compute.learner import Gradient, Learner, flat
from quorumsgd.compute.optimizer import FlatOptimizer, OptimizerFactory, Schedule
from quorumsgd.config.schema import Resolved
from quorumsgd.data.samples import Batch, Data
from quorumsgd.data.shard import Shard
from quorumsgd.errors import InputError
from quorumsgd.messages import ROW, Scalar, Tensors
from quorumsgd.models.gan import Gan
from quorumsgd.streams import numpy_stream
from quorumsgd.task import Form, Result, State, Task
from quorumsgd.traits import Trait, Traits

Fraction = Annotated[float, Field(gt=0, le=1)]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Job:
    """What both halves know before training."""

    config: Resolved
    chain: Chain
    data: Data
    shares: list[Indices]  # each shard's samples, unless each worker has its own data
    initial: Learner  # on the CPU; it gives sizes and first values, and is never trained
    optimizer: OptimizerFactory
    schedule: Schedule
    meters: Callable[[], Mapping[str, Meter]]  # new ones for each evaluation

    def gradient_form(self, segment: str = ROW, buffers: bool = True) -> Form:
        """A gradient of the whole model, with momentum, and the model's buffers beside it."""
        return Form({segment: self.initial.size}, (segment,), self.initial.buffer_lengths if buffers else {})

    def drawn_ranks(self, step: int) -> list[int]:
        """Return all ranks in this step's random order."""
        return list(map(int, numpy_stream(self.config.seed, "picks", 0, step).permutation(self.config.workers)))

    def rate(self, step: int) -> dict[str, Scalar]:
        """Return the values of a question that has workers step an optimizer."""
        return {"lr_factor": self.schedule(step - 1)}


@dataclass(frozen=True)
class Question:
    op: str
    payload: Tensors = field(default_factory=dict)  # a model travels under names that start with `parameters`
    values: Mapping[str, Scalar] = field(default_factory=dict)
    ranks: Sequence[int] | None = None  # None asks all workers
    spares: Sequence[int] = ()  # who stands in, in this order, if too few of `ranks` answer
    own: Mapping[int, Tensors] = field(default_factory=dict)  # more payload, by rank
    optional: bool = False  # whether it does without a quorum
    # Returns each reply's share of a plain mean, which `aggregate` then takes, or None to leave it to the rule.
    shares: "Callable[[Replies], Floats | None]" = lambda replies: None


class Replies(Protocol):
    """The checked replies to one question. They last until that op is asked again."""

    @property
    def ranks(self) -> Indices: ...

    def median(self, name: str) -> float:
        """Combine a number that each worker reported."""

    def numbers(self, name: str) -> Floats:
        """Return one of the form's numbers, in the order of `ranks`."""

    def median_tensors(self) -> dict[str, Tensor]:
        """Combine, coordinate by coordinate, each tensor that came beside the row."""

    def rows(self, name: str) -> Rows:
        """Return a segment or a tensor beside the row, in the order of `ranks`."""

    def matrix(self, name: str) -> Tensor:
        """Return a segment or a tensor beside the row, with a row for each rank. Only those of `ranks` are valid."""


class RoundContext(Protocol):
    """What the runtime does for the server half."""

    job: Job
    learner: Learner
    optimizer: FlatOptimizer
    state: State

    def live(self) -> set[int]: ...

    def ask(self, step: int, *questions: Question) -> Sequence[Replies]:
        """Put questions to disjoint sets of workers at once, and wait until each has a quorum."""

    def aggregate(self, replies: Replies, step: int, segment: str = ROW, weights: Floats | None = None) -> Tensor:
        """Apply the configured rule to a segment, with the f that holds for it, or else take this weighted mean."""

    def sizes(self, replies: Replies) -> Floats | None:
        """Return what each of `ranks` weighs in a plain mean, unless all weigh the same."""

    def update(self, vector: Tensor, step: int) -> None:
        """Step the optimizer with the vector as the gradient."""

    def subtract(self, change: Tensor, rate: float) -> None:
        """Move the model by this multiple of a change, past the optimizer."""

    def count_release(self) -> None:
        """Count a private method's noisy model on disk. Call it before the model changes."""


@dataclass(frozen=True)
class Site:
    """What a worker has to work with. Workers in one process share the learner, so load it before each use."""

    job: Job
    rank: int
    learner: Learner
    shard: Shard
    fleet: Fleet | None = None  # computes all workers' gradients at once, with `batched`

    def at(self, step: int) -> "Site":
        """An attacker's data may be poisoned only at some steps."""
        shard = self.shard.at(step)
        if shard.clean is not None and self.job.config.pools_shards:  # the fleet has only the clean shards then
            return replace(self, fleet=None)
        return self if shard is self.shard else replace(self, shard=shard)

    def gradient(self, model: Tensors, number: int) -> Gradient:
        """Load the given parts of a snapshot, and take the gradient on the shard's draw with this number, from 1."""
        if self.fleet is not None:
            return self.fleet.gradient(self.rank, model, number)
        accumulate = self.job.config.accumulate
        batches = [self.shard.batch((number - 1) * accumulate + part) for part in range(accumulate)]
        self.learner.load(model)
        row, loss = self.learner.gradient(batches, self.shard.dropout_seed(number), self.shard.log_prior)
        counts = [self.learner.labels_in(batch.targets) or 0.0 for batch in batches]
        return Gradient(row, loss, self.learner.buffers(), labels=sum(counts) if self.learner.counts_labels else None)

    def local_change(self, task: Task, numbers: range, proximal: float) -> Gradient:
        """Step a new optimizer on these draws, from the task's model. The row is that model less the last one.

        `proximal` times the way back to the start is added to each gradient.
        """
        if self.fleet is not None:
            optimizer_for = partial(self.optimizer, task=task)
            return self.fleet.local_change(self.rank, task, numbers, proximal, optimizer_for)
        learner, loss = self.learner, 0.0
        learner.load(task.tensors)
        start, optimizer = flat(learner.parameters, learner.dtype), self.optimizer(learner, task)
        for number in numbers:
            gradient = self.gradient({}, number)
            if proximal:
                gradient.row.add_(flat(learner.parameters, learner.dtype).sub_(start), alpha=proximal)
            optimizer.apply(gradient.row, task.step, self.shard.dropout_seed(number))
            loss += gradient.loss / len(numbers)
        return Gradient(start.sub_(flat(learner.parameters, learner.dtype)), loss, learner.buffers())

    def optimizer(self, learner: Learner, task: Task, state: Tensors | None = None) -> FlatOptimizer:
        """Build the configured optimizer, at the rate that the server has scheduled."""
        optimizer = FlatOptimizer(
            learner.model, self.job.optimizer, Schedule(lambda _: float(task.values["lr_factor"] or 0))
        )
        if state:
            optimizer.load_state_dict(state)
        return optimizer


def by_columns(round_: Function) -> Function:
    """Mark a `round` that shards can serve, and that a server can serve without keeping the rows.

    It asks once, with the learner's snapshot. It reads neither the rows nor the parameters, and hands the result of
    `aggregate` to `update` or `subtract` as it is.
    """
    round_.by_columns = True  # type: ignore[attr-defined]
    return round_


class Method(ABC):
    """Its fields are its options. Only `round` and `handle` must be written."""

    defaults: ClassVar[Mapping[str, Any]] = {}  # for config keys, in place of the usual ones
    # A method is REPEATABLE if `handle` keeps no state, and follows from the task and the shard. It has ONE_POINT if
    # all workers start from one model, and leave the computing to `Site.gradient` or `Site.local_change`.
    traits: ClassVar[Traits] = Traits(
        lacks={
            Trait.REPEATABLE: "a reply may depend on what the worker has kept from earlier steps",
            Trait.ONE_POINT: "each worker computes from a state of its own",
        }
    )
    workers_optimize: ClassVar[bool] = False  # whether the workers step `optimizer` themselves
    is_joined: ClassVar[bool] = False  # whether the sites bring their own code and data, by `quorumsgd.join`
    serves_vote: ClassVar[bool] = False  # whether it can train two models side by side: a round asks once
    loss_score: ClassVar[str] = "test_loss"  # the score of `evaluate` that overflows when the model has diverged

    @abstractmethod
    def round(self, context: RoundContext, step: int) -> dict[str, float]:
        """Make one update on the server, changing nothing before the last `ask`. Return `loss` and other scalars."""

    @abstractmethod
    def handle(self, site: Site, task: Task, state: State) -> Result:
        """Answer on a worker, in the op's form. The row has the sign of a gradient."""

    def forms(self, job: Job) -> dict[str, Form]:
        return {"grad": job.gradient_form()}

    def adopt(self, model: nn.Module, model_name: str, method_name: str) -> nn.Module:
        """Return the module to train, or raise an InputError if the model does not suit."""
        if isinstance(model, Gan):
            raise InputError(
                f"model {model_name} is a GAN, and method is {method_name}. Set method to md_gan or fegan."
            )
        return model

    def settle(self, job: Job) -> Self:
        """Raise an InputError if the job does not suit, and return the method with its `auto` options decided."""
        return self

    @property
    def works_by_columns(self) -> bool:
        """The mark is on the function, so that a subclass with a round of its own does not inherit it."""
        return hasattr(self.round, "by_columns")

    @property
    def ranks_per_shard(self) -> int:
        return 1

    def rows_per_round(self, workers: int) -> int:
        """How many workers' rows the rule gets."""
        return workers // self.ranks_per_shard

    def draws_workers(self, workers: int) -> bool:
        """Whether a round asks only some, with the same chance for all. It then reads replies only by `rows`."""
        return False

    def shards_in(self, job: Job, step: int) -> Sequence[int]:
        """Return the shards that a round asks first."""
        return range(job.config.workers)

    def batches_per_round(self, workers: int) -> int:
        """How many different batches a step trains on."""
        return self.rows_per_round(workers)

    def step_size(self, job: Job) -> Callable[[int], float]:
        """Return, for each step, about how far the model moves along the rule's result."""
        return FlatOptimizer(job.initial.model, job.optimizer, job.schedule).rate

    def own_rates(self, job: Job, done: int) -> dict[str, Iterable[float]]:
        """Return, for each option that is a schedule, its factors in `done` steps. A resume must keep only those."""
        return {}

    def kept_numbers(self, job: Job) -> int:
        """How many numbers a worker may keep in its state."""
        return 0

    def cut(self, job: Job, shard: Shard) -> Shard:
        return shard

    def root(self, trusted: Site, model: Tensors, step: int) -> Tensor:
        """Return the row that a worker with the server's trusted samples would send. `model` also holds the state."""
        return trusted.gradient(model, step).row

    def evaluate(
        self, job: Job, learner: Learner, held_out: Iterator[Batch], step: int, folder: Path | None
    ) -> dict[str, float]:
        """Return scores. It runs beside training, so it must leave torch's generator alone."""
        return evaluate(learner, held_out, job.meters())

    def notes(self, job: Job) -> dict[str, Any]:
        """Return what `summary.json` should say besides the scores."""
        return {}


class PrivateMethod(Method):
    """It calls `count_release` for each noisy model."""

    @abstractmethod
    def privacy(self, rounds: int) -> dict[str, Any]:
        """Return what `summary.json` should say of the privacy that so many rounds spend."""


def share_of(fraction: float, workers: int) -> int:
    return max(1, math.ceil(round(fraction * workers, 9)))  # 0.28 * 25 is a little over 7 in floating point
