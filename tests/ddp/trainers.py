"""Runs the trainers' examples on ranks that are up already, as under torchrun."""

import io
import os
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch.distributed as dist

EXAMPLES = Path(__file__).parents[2] / "examples/protect"


def example(rank, library, folder):
    """Return what it has printed, and its names."""
    count = str(dist.get_world_size())
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "GROUP_RANK": "0", "TORCHELASTIC_RUN_ID": "test"}
    os.chdir(folder)
    sys.path.insert(0, str(EXAMPLES))
    with redirect_stdout(io.StringIO()) as printed:
        names = runpy.run_path(str(EXAMPLES / f"with_{library}.py"))
    return printed.getvalue().strip().rpartition("\n")[2], names


def last_line(rank, library, folder):
    return example(rank, library, folder)[0]
