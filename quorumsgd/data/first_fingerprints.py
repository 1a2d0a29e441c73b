"""The data's fingerprints as the first releases stored them, in checkpoints and in the names of grid cells."""

import hashlib

import numpy as np

from quorumsgd.data.samples import Data, Labelled, Samples


def first_fingerprints(data: Data) -> dict[str, str]:
    """They cover the targets and about 32 rows, and of a user's data set only the labels."""

    def of(samples: Samples) -> str:
        if isinstance(samples, Labelled):
            some = samples.stored(np.arange(0, len(samples), max(1, len(samples) // 32)))
            content = samples.targets.tobytes() + some.numpy().tobytes()
        else:
            content = b"" if samples.labels is None else samples.labels.tobytes()
        return f"{len(samples)} samples, {hashlib.sha256(content).hexdigest()[:12]}"

    return {"training data": "each worker's own" if data.train is None else of(data.train), "test data": of(data.test)}
