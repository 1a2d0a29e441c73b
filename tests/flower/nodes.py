"""Flower's real messages, passed without a network."""

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.supercore.task_identity import TaskIdentity


class Nodes:
    """As much of a Grid as a strategy needs to sample nodes."""

    def __init__(self, ids):
        self.ids = list(ids)
        TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1  # Flower's runtime sets these

    def get_node_ids(self):
        return self.ids


def record_of(arrays):
    return ArrayRecord({name: each if isinstance(each, Array) else Array(each) for name, each in arrays.items()})


def content_of(arrays, metrics=None):
    return RecordDict({"arrays": record_of(arrays), "metrics": MetricRecord({"num-examples": 1, **(metrics or {})})})


def reply_to(message, answer):
    """The answer is a dict of arrays, a whole RecordDict or an Error."""
    return Message(content_of(answer) if isinstance(answer, dict) else answer, reply_to=message)


def train_round(strategy, sent, answers):
    """Return the next arrays, or None, and the metrics. A node whose answer is None is silent."""
    answers = answers if isinstance(answers, dict) else dict(enumerate(answers))
    messages = strategy.configure_train(1, record_of(sent), ConfigRecord(), Nodes(answers))
    pairs = [(message, answers[message.metadata.dst_node_id]) for message in messages]
    replies = [reply_to(message, answer) for message, answer in pairs if answer is not None]
    arrays, metrics = strategy.aggregate_train(1, replies)
    return None if arrays is None else {name: array.numpy() for name, array in arrays.items()}, metrics
