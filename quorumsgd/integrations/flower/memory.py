"""A rule with what it remembers from round to round, by node."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.base import Aggregate
from quorumsgd.aggregators.chain import Chain
from quorumsgd.aggregators.layout import Layout
from quorumsgd.aggregators.reducer import Reducer
from quorumsgd.aggregators.stamp import check_stamp, owner_of, stamp
from quorumsgd.integrations.flower.updates import SentModel
from quorumsgd.messages import prefixed, section

FORMAT = 1


class RuleMemory:
    def __init__(self, chain: Chain, seed: int) -> None:
        self._chain = chain
        self._reducer = Reducer(chain, seed)
        self._steps = 0
        self._ranks: dict[int, int] = {}  # a node's id has 64 bits, and rules index their state by small numbers
        self.layout: Layout | None = None  # of the model that the state is about

    def reduce(self, matrix: Tensor, nodes: Sequence[int], f: int, sent: SentModel, step_size: float) -> Aggregate:
        """Combine finite rows. The rule's state changes only with `commit`."""
        context = replace(
            self._reducer.context(self._steps + 1),
            ranks=np.array([self._rank_of(node) for node in nodes], np.intp) if self._chain.follows_workers else None,
            layers=sent.layout.layers,
            shapes=sent.layout.shapes,
            parameters=sent.flat,
            step_size=step_size,
        )
        return self._reducer.reduce(matrix, f, context, checked=True)

    def commit(self, result: Aggregate, sent: SentModel) -> None:
        self._reducer.commit(result)
        self._steps += 1
        self.layout = sent.layout if result.state else None

    def flagged_nodes(self, result: Aggregate) -> list[int]:
        return [node for node, rank in self._ranks.items() if rank in result.flagged]

    def state_dict(self) -> dict[str, Tensor]:
        nodes = np.array(list(self._ranks), np.uint64).view(np.int64)  # not every loader takes uint64
        own = {"steps": torch.tensor(self._steps), "nodes": torch.from_numpy(nodes)}
        if self.layout is not None:
            own["layout"] = self.layout.as_tensor()
        return stamp(FORMAT, owner_of(self._chain)) | own | prefixed("rule", self._reducer.state_dict())

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        check_stamp(state, FORMAT, owner_of(self._chain), "RobustStrategy", {"steps", "nodes"})
        nodes = state["nodes"].cpu().numpy().view(np.uint64).tolist()
        self._reducer.load_state_dict(section("rule", state))
        self._steps = int(state["steps"])
        self._ranks = {node: rank for rank, node in enumerate(nodes)}
        self.layout = Layout.from_tensor(state["layout"]) if "layout" in state else None

    def _rank_of(self, node: int) -> int:
        return self._ranks.setdefault(node, len(self._ranks))
