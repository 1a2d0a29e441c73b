"""Combines the nodes' metrics so that f liars can move none beyond the range of the others."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from flwr.app import MetricRecord, RecordDict
from numpy.typing import NDArray

from quorumsgd.aggregators.base import Shape
from quorumsgd.errors import shown

MetricsFunction = Callable[[list[RecordDict], str], MetricRecord]
Warn = Callable[[str], None]


def trimmed_mean(values: NDArray[np.float64], trim: int) -> NDArray[np.float64]:
    """Average along the first axis, without the `trim` highest and the `trim` lowest."""
    kept = np.sort(values, axis=0)[trim : len(values) - trim]
    return np.asarray((kept / len(kept)).sum(axis=0))  # divided first, so that the sum does not overflow


def robust_metrics(replies: Mapping[int, RecordDict], f: int, count_key: str, warn: Warn) -> MetricRecord:
    """Return the trimmed mean of each metric that 2f + 1 nodes report with one length."""
    claims: dict[str, dict[Shape, list[NDArray[np.float64]]]] = defaultdict(lambda: defaultdict(list))
    for node, reply in replies.items():
        own = {name: _finite(value) for record in reply.metric_records.values() for name, value in record.items()}
        own.pop(count_key, None)
        if unusable := [name for name, values in own.items() if values is None]:
            warn(f"node {node}'s metrics {shown(unusable)} are not finite, and are left out")
        for name, values in own.items():
            if values is not None:
                claims[name][values.shape].append(values)
    combined, rare = MetricRecord(), []
    for name, by_shape in claims.items():
        agreeing = max(by_shape.values(), key=len)
        if len(agreeing) > 2 * f:
            combined[name] = trimmed_mean(np.stack(agreeing), f).tolist()
        else:
            rare.append(name)
    if rare:
        warn(f"metrics {shown(rare)} are left out, since fewer than {2 * f + 1} nodes (2f + 1) report them")
    return combined


def counted_alike(reply: RecordDict, count_key: str) -> RecordDict:
    """Return the reply with a sample count of 1, for the user's own function."""
    result = RecordDict(dict(reply))
    for name, record in reply.metric_records.items():
        result[name] = MetricRecord({**record, count_key: 1})
    return result


def _finite(value: Any) -> NDArray[np.float64] | None:
    try:
        values = np.array(value, np.float64)
    except OverflowError:
        return None
    return values if np.isfinite(values).all() else None
