"""Rules and losses that the GPU tests share."""

from quorumsgd.aggregators.base import PreAggregator
from quorumsgd.registry import RULES

# A pre-aggregator comes before the median.
EVERY_RULE = [
    f"{entry.name}+median" if issubclass(entry.factory, PreAggregator) else entry.name
    for entry in RULES.entries()
    if entry.built_in and entry.name != "zeno"  # which needs a model, and is tried in training
]


BREAKS_ONCE = """
import os, torch
from tests import stand_in

calls = []

def loss(outputs, targets):
    calls.append(outputs.is_cuda and outputs.requires_grad)
    if sum(calls) == 4 and os.path.exists({fuse!r}) and {where}:
        os.remove({fuse!r})
        stand_in.break_gpu()
    return torch.nn.functional.cross_entropy(outputs, targets)
"""


def breaking_loss(folder, where="True"):
    (folder / "fuse").touch()
    (folder / "breaks.py").write_text(BREAKS_ONCE.format(fuse=str(folder / "fuse"), where=where))
    return f"{folder}/breaks.py:loss"
