"""What an attack is, and what an attacker knows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.chain import Chain
from quorumsgd.aggregators.kernels.plain import Indices
from quorumsgd.aggregators.rows import Rows
from quorumsgd.compute.learner import Learner
from quorumsgd.compute.model_facts import ModelFacts
from quorumsgd.data.samples import Batch, Data
from quorumsgd.data.shard import Shard
from quorumsgd.errors import InputError
from quorumsgd.hardware.devices import move
from quorumsgd.messages import ROW, Answer, Message, Tensors
from quorumsgd.methods.base import Site
from quorumsgd.streams import derive_seed
from quorumsgd.task import State

Evaluate = Callable[[Iterator[Batch]], dict[str, float]]
# Whether the sites would veto the plain one of these models, with this share of their margin. It loads the learner.
Foresight = Callable[[Learner, Mapping[str, Tensors], float], bool]

NO_ROWS = torch.empty(0)
EXAGGERATION = 100  # of a false count


@dataclass(frozen=True)
class Setting:
    """What attackers know about the run."""

    workers: int
    attackers: int  # that run this attack
    f: int  # the rule's
    chain: Chain
    data: Data
    seed: int = 0
    deadline: float = 30.0
    has_buffers: bool = False
    rows_fit_model: bool = True  # whether each row has one number for each weight of a model with a loss
    steps: int = 0
    audit_tolerance: float = 0.0
    model: ModelFacts | None = None
    first: int = 0  # the lowest rank of the attackers
    batches_per_step: int = 1  # of one worker
    foresight: Foresight | None = None  # only against the plain model of a vote

    def model_facts(self, attack: str) -> ModelFacts:
        if self.model is None:
            raise InputError(
                f"attack {attack} needs rows that are updates of one whole model, and this method has others. "
                "Set another attack or method."
            )
        return self.model

    def image_shape(self, attack: str) -> tuple[int, ...]:
        inputs = self.data.test.batch(np.arange(1)).inputs
        if not isinstance(inputs, Tensor) or inputs.ndim != 4:
            raise InputError(
                f"attack {attack} alters images, and the data has no image shape. Set another attack or data."
            )
        return tuple(inputs.shape[1:])

    def classes(self, attack: str) -> int:
        if self.data.classes is None:
            raise InputError(f"attack {attack} alters class labels, and the data has none. Set another attack or data.")
        return self.data.classes


@dataclass(frozen=True)
class View:
    """What one attacker knows in one round."""

    setting: Setting
    rank: int
    step: int
    gradient: Tensor  # what it would send if it were honest
    honest: Tensor = NO_ROWS  # their rows in rank order, if it asks for them
    rule_state: Tensors = field(default_factory=dict)
    allies: Tensor = NO_ROWS  # what this round's attackers would honestly send
    ranks: Indices | None = None  # of the allies, and then of the honest
    segment: str = ROW
    site: Site | None = None  # with its unpoisoned shard, for gradients of its own
    model: Tensors = field(default_factory=dict)  # as the server sent it
    state: State = field(default_factory=dict)  # the attack's own for this segment, which it may fill

    @property
    def attackers(self) -> int:
        """How many take part in this round."""
        return len(self.allies) or self.setting.attackers

    @property
    def seed(self) -> int:
        purpose = "attack" if self.segment == ROW else f"attack.{self.segment}"
        return derive_seed(self.setting.seed, purpose, self.rank, self.step)

    @cached_property
    def mean(self) -> Tensor:
        return Rows.of(self.honest, checked=True).weighted_sum(np.full(len(self.honest), 1 / len(self.honest)))

    @cached_property
    def std(self) -> Tensor:
        total = torch.zeros_like(self.mean)
        for row in self.honest:  # far faster than std(dim=0), which walks down the columns
            total += (row - self.mean).square_()
        return total.div_(max(1, len(self.honest) - 1)).sqrt_()

    def parameters(self) -> Tensor:
        return move(self.model["parameters"], self.gradient.device).to(self.gradient.dtype)

    def clean_batches(self, numbers: range) -> list[Batch]:
        assert self.site is not None
        return [self.site.shard.load(number) for number in numbers]

    def gradient_on(self, batches: Sequence[Batch]) -> Tensor:
        assert self.site is not None
        self.site.learner.load(self.model)
        return self.site.learner.gradient(batches, self.seed)[0]

    def uniform(self) -> Tensor:
        """Draw a value in [0, 1) for each coordinate."""
        return self._draw(torch.rand)

    def normal(self) -> Tensor:
        return self._draw(torch.randn)

    def _draw(self, distribution: Callable[..., Tensor]) -> Tensor:
        device = self.gradient.device
        generator = torch.Generator(device).manual_seed(self.seed)
        return distribution(self.gradient.shape, generator=generator, device=device).to(self.gradient.dtype)


class Attack:
    """An attack overrides the hooks that it needs. Its fields are its options."""

    kind: ClassVar[str] = "gradient"
    needs_labels: ClassVar[bool] = False  # whether it works through the labels, which some methods ignore
    knows_honest: bool = False  # whether `forge` needs the honest rows, which a relay then brings
    spare_state_bytes: int = 0  # how much it may keep for each segment, beside its `state_rows`

    @property
    def has_goal(self) -> bool:
        """Whether `measure` reports a success rate."""
        return False

    def same_for_all(self, setting: Setting) -> bool:
        """Whether attackers that know the honest rows can leave `forge` to one of them."""
        return True

    @property
    def state_rows(self) -> int:
        """How many rows the attack keeps in the worker's state."""
        return 0

    def check(self, setting: Setting) -> str | None:
        """Raise an InputError if the attack cannot run. Return why, if it would change nothing."""
        return None

    def claimed_counts(self, counts: list[int]) -> list[int]:
        """Return what to say of one's samples of each class, from which the class prior is taken."""
        return counts

    def wants_plain(self, is_worse: bool) -> bool | None:
        """Return which model of a vote to speak for, given whether the plain one seems the worse. None is honest."""
        return self.has_goal or is_worse

    def poison(self, shard: Shard, setting: Setting) -> Shard:
        return shard

    def forge(self, view: View) -> Tensor:
        """Return the row to send. An attack that knows the honest rows may return one for each of `view.allies`."""
        return view.gradient

    def deliver(self, reply: Message, state: State, setting: Setting) -> Answer:
        """Return what travels. It sees every reply, and its answer counts only within the attack's window."""
        return reply

    def measure(self, evaluate: Evaluate, setting: Setting) -> dict[str, float]:
        """Return metrics of the attack's own success, for each evaluation."""
        return {}


class InformedAttack(Attack):
    knows_honest = True
    spare_state_bytes = 4096  # for the strengths that a search has found

    def claimed_counts(self, counts: list[int]) -> list[int]:
        return only_class(0, counts)


class WireAttack(Attack):
    kind = "wire"

    def deliver(self, reply: Message, state: State, setting: Setting) -> Answer:
        return self.misbehave(reply, setting)

    def misbehave(self, reply: Message, setting: Setting) -> Answer:
        raise NotImplementedError


def only_class(chosen: int, counts: list[int]) -> list[int]:
    """Claim far more samples, all of one class. That raises its prior, and makes the others seem to meet less."""
    return [EXAGGERATION * sum(counts) if number == chosen else 0 for number in range(len(counts))]
