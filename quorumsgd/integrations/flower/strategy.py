"""The strategy: it decides which replies count, and whether a round does."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from logging import INFO, WARNING
from numbers import Real
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from torch import Tensor

from quorumsgd.aggregators.api import whole_number
from quorumsgd.errors import InputError, cause, printable, shown
from quorumsgd.integrations.flower.memory import RuleMemory
from quorumsgd.integrations.flower.metrics import MetricsFunction, Warn, counted_alike, robust_metrics
from quorumsgd.integrations.flower.rules import check_suits_flower, chosen_chain, least_replies, trim_of
from quorumsgd.integrations.flower.updates import Malformed, Overflowed, SentModel, Updates


class RobustStrategy(FedAvg):
    """A Flower strategy that samples nodes as `FedAvg` does, and combines their updates with a robust rule.

    It needs the extra `flower`. [The guide](flower.md) says what happens to bad and missing replies.

    Args:
        rule: A [rule's name](catalogue.md#rules), a chain such as `"nnm+median"`, or a list of plug-ins. `"auto"` is
            `guarded`, or the plain mean when `f` is 0.
        f: How many of the nodes in one round may be faulty.
        step_size: The factor by which the combined update is multiplied before it is applied. `None` means 1.
        seed: The seed for a rule that draws at random.
        fraction_train: The fraction of the connected nodes that train in each round.
        fraction_evaluate: The fraction of the connected nodes that evaluate in each round.
        min_train_nodes: The fewest nodes that train in a round. It is raised to the number that the rule needs.
        min_evaluate_nodes: The fewest nodes that evaluate in a round. With a robust rule it is raised to 2f + 1.
        min_available_nodes: How many nodes must be connected before a round begins.
        weighted_by_key: The name of the metric in which a node reports its number of samples. That number is ignored,
            since a node can claim any number.
        arrayrecord_key: The key of the model's arrays in a message to a node.
        configrecord_key: The key of the round's config in a message to a node.
        train_metrics_aggr_fn: Your function that combines the nodes' training metrics. It gets the replies, with
            every sample count set to 1, and `weighted_by_key`. By default each metric is averaged without its f
            highest and f lowest values.
        evaluate_metrics_aggr_fn: The same as `train_metrics_aggr_fn`, for the metrics of an evaluation.
        options: The rule's own options, such as `m` for `multi_krum`.

    Attributes:
        weights: A dict from each node's id to its weight in the last round's update. It is `None` if the rule gives no
            weights, or the round was skipped.

    Example:
        strategy = RobustStrategy(rule="multi_krum", f=2)
        result = strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=10)
    """

    def __init__(
        self,
        rule: Any = "auto",
        f: int = 0,
        *,
        step_size: float | None = None,
        seed: int = 0,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_train_nodes: int = 2,
        min_evaluate_nodes: int = 2,
        min_available_nodes: int = 2,
        weighted_by_key: str = "num-examples",
        arrayrecord_key: str = "arrays",
        configrecord_key: str = "config",
        train_metrics_aggr_fn: MetricsFunction | None = None,
        evaluate_metrics_aggr_fn: MetricsFunction | None = None,
        **options: Any,
    ) -> None:
        self._f = whole_number("f", f)
        self._step_size = 1.0 if step_size is None else _checked_step_size(step_size)
        self._chain = chosen_chain(rule, self._f, options)
        check_suits_flower(self._chain, fraction_train, step_size is not None)
        self._least = least_replies(self._chain, self._f)
        super().__init__(
            fraction_train=fraction_train,
            fraction_evaluate=fraction_evaluate,
            min_train_nodes=max(min_train_nodes, self._least),
            min_evaluate_nodes=max(min_evaluate_nodes, 2 * trim_of(self._chain, self._f) + 1),
            min_available_nodes=min_available_nodes,
            weighted_by_key=weighted_by_key,
            arrayrecord_key=arrayrecord_key,
            configrecord_key=configrecord_key,
        )
        self._own_train_metrics, self._own_evaluate_metrics = train_metrics_aggr_fn, evaluate_metrics_aggr_fn
        self._memory = RuleMemory(self._chain, whole_number("seed", seed))
        self._sent: SentModel | None = None
        self._asked: set[int] = set()
        self._rows = torch.empty(0, 0)
        self.weights: dict[int, float] | None = None

    def summary(self) -> None:
        log(INFO, "\t├──> Rule %s with f=%d, which needs %d replies a round", self._chain.name, self._f, self._least)
        log(INFO, "\t│\t└── All nodes count alike, whatever their '%s'", self.weighted_by_key)
        if not trim_of(self._chain, self._f):
            log(WARNING, "RobustStrategy is not set to withstand any liar. Set f above 0, with a robust rule.")
        super().summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._sent = SentModel(arrays, self._memory.layout)
        messages = list(super().configure_train(server_round, arrays, config, grid))
        self._asked = {message.metadata.dst_node_id for message in messages}
        if messages:
            self._chain.check(len(messages), self._f)  # a rule that tries all subsets has a most, too
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Return the next global arrays and the metrics. For a skipped round both are None, and Flower goes on."""
        if self._sent is None:
            raise InputError("the strategy does not know which arrays were sent. Call configure_train first.")
        self.weights = None
        if not self._asked:
            return None, None
        warn, replies = partial(_warn, server_round), list(replies)
        if silent := self._asked - {reply.metadata.src_node_id for reply in replies}:
            warn(f"no reply from nodes {sorted(silent)}")
        contents = _contents_by_node(replies, self._asked, warn)
        self._rows = self._sent.room_for(len(self._asked), self._rows)
        updates = Updates(self._sent, self._rows)
        usable, malformed = _read_into(updates, contents, warn)
        f = self._f_for(len(usable), malformed, warn)
        if f is None:
            return None, None
        result = self._memory.reduce(updates.matrix, list(usable), f, self._sent, self._step_size)
        try:
            arrays = updates.applied(result.vector, self._step_size, trim_of(self._chain, f))
        except Overflowed as fault:
            warn(f"skipped, since {fault}")
            return None, None
        self._memory.commit(result, self._sent)
        if result.weights is not None:
            self.weights = dict(zip(usable, result.weights.tolist(), strict=True))
        if result.flagged:
            warn(f"rule {self._chain.name} leaves out nodes {self._memory.flagged_nodes(result)} from now on")
        log(INFO, "aggregate_train: %s combined %d of %d nodes", self._chain.name, len(usable), len(self._asked))
        return arrays, self._metrics(usable, f, self._own_train_metrics, warn)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        warn = partial(_warn, server_round)
        contents = _contents_by_node(replies, None, warn)
        return self._metrics(contents, self._f, self._own_evaluate_metrics, warn) if contents else None

    def state_dict(self) -> dict[str, Tensor]:
        """Copy what the rule remembers, for a checkpoint.

        Returns:
            A dict that holds only tensors, so you can store it with safetensors or `torch.save`.
        """
        return self._memory.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what the rule remembered.

        Args:
            state: What `state_dict` of a strategy with the same rule has returned.
        """
        self._memory.load_state_dict(state)
        self.weights = None

    def _f_for(self, usable: int, malformed: int, warn: Warn) -> int | None:
        """Return the round's f, or None to skip it. Only a malformed reply shows that its sender is one of the f."""
        for f in range(self._f, max(self._f - malformed, 0) - 1, -1):
            if usable > 2 * trim_of(self._chain, f) and self._chain.accepts(usable, f):
                if f < self._f:
                    warn(f"f is {f}, not {self._f}, since {usable} replies are usable and {malformed} are malformed")
                return f
        warn(
            f"skipped, since rule {self._chain.name} with f={self._f} needs {self._least} usable replies and got "
            f"{usable}. Sample more nodes, or lower f"
        )
        return None

    def _metrics(
        self, contents: Mapping[int, RecordDict], f: int, own: MetricsFunction | None, warn: Warn
    ) -> MetricRecord | None:
        key = self.weighted_by_key
        if own is None:
            return robust_metrics(contents, trim_of(self._chain, f), key, warn) or None
        try:
            return own([counted_alike(content, key) for content in contents.values()], key)
        except Exception as error:  # a liar chooses its input
            warn(f"no metrics, since your function failed with {printable(cause(error))}")
            return None


def _contents_by_node(replies: Iterable[Message], asked: set[int] | None, warn: Warn) -> dict[int, RecordDict]:
    """Take one reply from each node, in the order of their ids, so that the order of arrival changes nothing."""
    contents: dict[int, RecordDict] = {}
    for reply in sorted(replies, key=lambda each: each.metadata.src_node_id):
        node = reply.metadata.src_node_id
        if reply.has_error():
            warn(f"node {node} is left out: it failed with {printable(str(reply.error.reason))}")
        elif asked is not None and node not in asked:
            warn(f"node {node} is left out: it was not asked")
        elif node in contents:
            warn(f"node {node} replied again, and only its first reply counts")
        else:
            contents[node] = reply.content
    return contents


def _read_into(updates: Updates, contents: Mapping[int, RecordDict], warn: Warn) -> tuple[dict[int, RecordDict], int]:
    """Return the usable replies in the order of their rows, and the number of malformed ones."""
    usable, malformed = {}, 0
    for node, content in contents.items():
        try:
            updates.add(content)
        except (Malformed, Overflowed) as fault:
            warn(f"node {node} is left out: {fault}")
            malformed += isinstance(fault, Malformed)
        else:
            usable[node] = content
    return usable, malformed


def _checked_step_size(value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"step_size cannot be {shown(value)}. It should be a number above 0.")
    return float(value)


def _warn(server_round: int, text: str) -> None:
    log(WARNING, "Round %d: %s.", server_round, text)
