"""What a rule or an attack may know of the model: its layers, its parameters, and the loss after a step."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor, nn

from quorumsgd.aggregators.base import Context, LossAfter, Shape, slices_of
from quorumsgd.compute.evaluate import evaluate
from quorumsgd.compute.learner import Learner
from quorumsgd.data.samples import Batch, Indices, Samples, in_order
from quorumsgd.errors import InputError, shown
from quorumsgd.hardware.devices import move
from quorumsgd.messages import Tensors
from quorumsgd.streams import numpy_stream


@dataclass(frozen=True)
class ModelFacts:
    """It exists only for a method whose rows are updates of one whole model."""

    shapes: Mapping[str, Shape]  # of the trained parameters
    step_size: Callable[[int], float]  # at a step
    samples: Samples | None  # unaugmented
    validation: Indices
    batch: int
    seed: int
    embeddings: frozenset[str] = frozenset()

    @cached_property
    def layers(self) -> Mapping[str, slice]:
        return slices_of(self.shapes)

    def added_to(self, context: Context, model: Callable[[], Tensors], scratch: Callable[[], Learner]) -> Context:
        """`model` returns a snapshot, and `scratch` a learner that may be loaded. Most rules call neither."""
        model, step_size = cache(model), self.step_size(context.step)
        return replace(
            context,
            layers=self.layers,
            shapes=self.shapes,
            embeddings=self.embeddings,
            parameters=lambda: model()["parameters"].clone(),
            step_size=step_size,
            loss_after=self._loss_after(context.step, step_size, model, scratch) if len(self.validation) else None,
        )

    def _loss_after(
        self, step: int, step_size: float, model: Callable[[], Tensors], scratch: Callable[[], Learner]
    ) -> LossAfter:
        drawn: dict[int, list[Batch]] = {}

        def loss_after(vector: Tensor, samples: int | None = None) -> float:
            assert self.samples is not None
            learner = scratch()
            if not isinstance(vector, Tensor) or vector.shape != (learner.size,):
                raise InputError(f"loss_after takes one tensor of shape ({learner.size},). Call it for each row.")
            if samples is None:
                batches = in_order(self.samples, self.validation, self.batch)
            else:
                if samples not in drawn:
                    drawn[samples] = list(in_order(self.samples, self._drawn(step, samples), self.batch))
                batches = iter(drawn[samples])
            start = move(model()["parameters"], learner.device)
            moved = torch.sub(start, move(vector.detach(), learner.device).to(start.dtype), alpha=step_size)
            learner.load({**model(), "parameters": moved})
            loss = evaluate(learner, batches).get("test_loss", 0.0)
            return math.inf if math.isnan(loss) else loss

        return loss_after

    def _drawn(self, step: int, count: int) -> Indices:
        if not isinstance(count, int) or count < 1:
            raise InputError(f"loss_after cannot take {shown(count)} samples. Pass a whole number, 1 or more.")
        rng = numpy_stream(self.seed, "loss_after", 0, step)
        return np.sort(rng.choice(self.validation, min(count, len(self.validation)), replace=False))


def layers_of(learner: Learner) -> dict[str, Shape]:
    """Return the shape of each trained parameter, in the order of a row."""
    return {name: tuple(each.shape) for name, each in learner.model.named_parameters() if each.requires_grad}


def embeddings_of(learner: Learner) -> frozenset[str]:
    """Return the names of the embedding modules' parameters. A tied one goes by its first name."""
    tables = [module for module in learner.model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    weights = {id(weight) for table in tables for weight in table.parameters()}
    return frozenset(name for name, each in learner.model.named_parameters() if id(each) in weights)
