"""Gloo ranks in real processes, which stay up and run one function after another."""

import os
import pickle
import traceback
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.commands import CONTEXT


def _serve(rank, count, store, line, backend):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if backend is None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    else:
        torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=120), count, rank)
    while True:
        function, arguments = line.recv()
        try:
            line.send_bytes(pickle.dumps((function(rank, *arguments), None)))
        except Exception:
            line.send_bytes(pickle.dumps((None, traceback.format_exc())))


@contextmanager
def gloo_ranks(count, folder, backend=None):
    """Yield a function that calls another on every rank, with the rank first, and returns their results.

    Name a backend to give the ranks GPUs.
    """
    lines, processes = [], []

    def on_all(function, *arguments):
        for line in lines:
            line.send((function, arguments))
        results, errors = zip(*(line.recv() for line in lines), strict=True)
        assert not any(errors), "\n".join(filter(None, errors))
        return results

    try:
        for rank in range(count):
            ours, theirs = CONTEXT.Pipe()
            processes.append(CONTEXT.Process(target=_serve, args=(rank, count, folder / "store", theirs, backend)))
            with theirs:
                processes[-1].start()
            lines.append(ours)
        yield on_all
    finally:
        for process in processes:
            process.kill()
            process.join()
