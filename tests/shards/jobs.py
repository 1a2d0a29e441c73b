"""Small sharded jobs, and what a single server makes of them."""

import torch
from safetensors.torch import load_file
from torch import nn

from quorumsgd import run

JOB = {"workers": 3, "steps": 14, "model": {"name": "mlp", "hidden": 600}, "threads": 1}  # several pieces on each shard


def normed(input_shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 300), nn.BatchNorm1d(300), nn.ReLU(), nn.Linear(300, classes))


def on_one_server(job, folder, **changes):
    """Return the summary. The run has neither processes nor pieces."""
    whole = {key: value for key, value in job.items() if key not in ("shards", "cluster", "isolate")}
    return run(whole | {"transport": "inprocess"} | changes, out=folder / "whole")


def assert_same_to_rounding(out, folder, name="model"):
    ours, theirs = (load_file(each / f"{name}.safetensors") for each in (out, folder / "whole"))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-6)


def sharded(commands, job, *arguments, **options):
    return commands.start("run", commands.config(**job), "--out", "out", *arguments, **options)
