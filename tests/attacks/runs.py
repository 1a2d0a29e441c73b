"""Jobs under attack, and the rows that their rule gets."""

import torch

from quorumsgd import run

JOB = {"workers": 7, "f": 3, "steps": 9, "transport": "inprocess", "device": "cpu", "worker_momentum": 0}


def rows_of(**keys):
    """What the server has got: steps x workers x columns. The model never moves."""
    seen = []
    run(JOB | {"rule": lambda rows: seen.append(rows) or rows[0] * 0} | keys)
    return torch.stack(seen)


HARM_JOB = {
    "workers": 7,
    "f": 2,
    "steps": 60,
    "transport": "inprocess",
    "optimizer": {"lr": 0.3},
    "checkpoint_every": 0,
}
