"""How a method or a codec says what it combines with. `plan/requirements.py` holds the parts against each other."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum


class Trait(Enum):
    """Something that one part of a job may need of the others. Each value completes "it needs"."""

    REPEATABLE = "replies that the server can recompute"
    ONE_POINT = "workers that all compute at one point"
    ESTIMATES = "an estimate of each worker's update from the earlier ones"
    TRUSTED_UPDATE = "a trusted update that the server computes"
    WHOLE_MODEL = "updates of one whole model"
    EVERY_WORKER = "every worker in every round"
    LABELS = "a model that learns from labels"
    PLAIN_MEAN = "the plain mean"
    WEIGHTS = "a mean that can weigh the workers by their sizes"
    SERVER_DATA = "samples that the server can read by number"
    NUMBERED = "samples that can be read by number"
    DRAWS_BY_CLASS = "batches that are drawn by class"
    ANY_SIZES = "replies that mean the same with any batch and any number of workers"
    ONE_SERVER = "a single server"
    COLUMNS = "work that can be done on a part of the model's numbers"
    ONE_PROCESS = "all workers in one process"
    ONE_BATCH = "one batch for each gradient"
    NO_AUTOCAST = "gradients without autocast"
    UNCOMPILED = "an uncompiled model"
    NO_LOADERS = "batches that are not loaded ahead"
    NO_MOMENTUM = "updates without the workers' momentum"
    MODELS_LOSS = "the model's own loss"
    UNROUNDED_WIRE = "a wire that does not round"


@dataclass(frozen=True)
class Traits:
    """Two parts combine unless one needs a trait that the other lacks. A part offers all that it does not lack.

    Args:
        needs: each trait that the part needs, with a clause that says why, or "" where that is plain.
        lacks: each trait that the part takes from a job, likewise.
    """

    needs: Mapping[Trait, str] = field(default_factory=dict)
    lacks: Mapping[Trait, str] = field(default_factory=dict)

    def offers(self, trait: Trait) -> bool:
        return trait not in self.lacks

    def changed(
        self,
        needs: Mapping[Trait, str] | None = None,
        lacks: Mapping[Trait, str] | None = None,
        offers: Collection[Trait] = (),
    ) -> "Traits":
        """Return the traits of a subclass, which needs, lacks or offers more."""
        still_lacks = {trait: reason for trait, reason in self.lacks.items() if trait not in offers}
        return Traits({**self.needs, **(needs or {})}, {**still_lacks, **(lacks or {})})
