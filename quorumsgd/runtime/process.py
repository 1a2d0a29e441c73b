"""How the job's processes begin and end. This file must not import torch."""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

# Defaults for what torch reads as it loads.
ENVIRONMENT = {
    "OMP_WAIT_POLICY": "passive",  # idle threads would spin on the cores that other processes need
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # counts GPUs without starting CUDA, which would not survive a fork
    "TOKENIZERS_PARALLELISM": "false",  # Hugging Face's thread pool would not survive one either
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # a lost peer is reported once, under its rank
}
_PR_SET_PDEATHSIG = 1


def die_with(parent: int) -> None:
    """Have the kernel kill this process when its parent dies, even while this one is frozen."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def exit_now(status: int) -> NoReturn:
    """End a process that has an RPC agent, whose threads may be waiting for a frozen peer."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
