"""Times `RobustStrategy` beside Flower's own robust strategies on ResNet-18, from the replies to the next arrays.

python -m benchmarks.flower
"""

import argparse
import logging
import os
import statistics
import sys
import time

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # idle threads spin, which would count as CPU time

import numpy as np
import torchvision
from flwr.app import Array, ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import Bulyan, FedMedian, FedTrimmedAvg, Krum

from benchmarks.table import Table
from quorumsgd.integrations.flower import RobustStrategy
from tests.flower.nodes import Nodes, content_of, reply_to

TARGET = 5


def trained(sent: ArrayRecord, random: np.random.Generator) -> ArrayRecord:
    record = ArrayRecord()
    for name, array in sent.items():
        values = array.numpy()
        change = 0.01 * random.standard_normal(values.shape, np.float32) if values.dtype.kind == "f" else 10
        record[name] = Array(np.asarray(values + change))
    return record


def cpu_seconds(strategy, sent: ArrayRecord, records: list[ArrayRecord]) -> float:
    messages = strategy.configure_train(1, sent, ConfigRecord(), Nodes(range(len(records))))
    # Each turn gets records of its own over the same bytes, since Flower's strategies empty them.
    replies = [reply_to(each, content_of(ArrayRecord(dict(records[each.metadata.dst_node_id])))) for each in messages]
    start = time.process_time()
    arrays, _ = strategy.aggregate_train(1, replies)
    seconds = time.process_time() - start
    assert arrays.keys() == sent.keys()
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=15)
    parser.add_argument("--f", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    n, f = arguments.nodes, arguments.f
    logging.getLogger("flwr").setLevel(logging.WARNING)
    sent = ArrayRecord(torchvision.models.resnet18().state_dict())
    records = [trained(sent, np.random.default_rng(node)) for node in range(n)]
    rivals = {
        "krum": Krum(num_malicious_nodes=f),
        "median": FedMedian(),
        "trimmed_mean": FedTrimmedAvg(beta=(f + 0.25) / n),  # it rounds beta times n down
        "bulyan": Bulyan(num_malicious_nodes=f),
        "auto": None,
    }
    table = Table("rule", "Flower's, CPU s", "ours, CPU s", "times as fast", "our first round, CPU s")
    for rule, rival in rivals.items():
        strategies = [RobustStrategy(rule, f), *filter(None, [rival])]
        first = cpu_seconds(strategies[0], sent, records)  # it compiles the kernels and allocates the matrix
        turns = [[cpu_seconds(each, sent, records) for each in strategies] for _ in range(arguments.repeats)]
        ours, *theirs = map(statistics.median, zip(*turns, strict=True))
        if theirs:
            speedup = table.against(theirs[0] / ours, TARGET, at_least=True, digits=1)
            table.row(rule, f"{theirs[0]:.2f}", f"{ours:.2f}", speedup, f"{first:.2f}")
        else:
            table.row(rule, "", f"{ours:.2f}", "", f"{first:.2f}")
    return 1 if table.missed else 0


if __name__ == "__main__":
    sys.exit(main())
