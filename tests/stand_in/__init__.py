"""A stand-in for two CUDA GPUs. It computes on the CPU, raises where CUDA does, and counts copies and waits.

Every tensor is a real CPU tensor, and a mark on its storage says which GPU it is "on". So views, autograd and vmap
work, and the product's branches for CUDA run. It shows nothing of streams, cuDNN, Triton, memory or speed: the plain
kernels take Triton's place, and `torch.compile` returns what it is given.

Fixtures, in tests/conftest.py:

    gpu         the real GPU if there is one, and else the stand-in. Every test in tests/cuda has it.
    stand_in    the stand-in, even beside a real GPU. Its value is this module.

While it is on, it reaches every thread and every Python process that starts, each process with a state of its own.

    with switched_on(**settings): ...
    restart(**settings)         go on as a process that has not used CUDA yet; later processes get the settings too
        gpus=2                  how many the host has. CUDA_VISIBLE_DEVICES picks among them, by number or by id
        old_driver=False        the GPUs are listed, but starting CUDA raises
        fused_dropout=False     dropout on a GPU draws other masks than `bernoulli_` would, as on CUDA
    with counting(this_thread=False) as counts: ...
        counts.to_device, counts.to_host, counts.between_gpus       bytes copied in this process
        counts.pageable         the bytes to or from the host whose memory there was not pinned
        counts.waits            how often the host waited: a copy to the host, an upload that is not both pinned and
                                non-blocking, `synchronize`, and `item`, `tolist`, `bool`, `nonzero`, a mask as an
                                index, `equal` and the like
    contexts(pid=None)          the GPUs, by the host's numbers, on which this process or another has made a context
    driver_started()            whether a child that is forked now could not use CUDA
    break_gpu()                 every later operation on a GPU in this process raises an illegal memory access.
                                To break a worker, call it from a plug-in that runs there.

It refuses tensors of two devices in one operation, `.numpy()` and `.pin_memory()` of a GPU tensor, a generator of the
wrong kind of device, a GPU tensor in an RPC message, and CUDA in a child that was forked after the driver started.
Under deterministic algorithms it refuses the commoner operators that have none on CUDA, such as a loss per pixel.
As in torch, the driver also starts with a backward pass on the CPU (after which a forked child can make none), with
`device_count` under a MIG id, and with `is_available` unless PYTORCH_NVML_BASED_CUDA_CHECK is 1.

Each thread has a current device, which is 0 at first. Each GPU has a default generator. Seeded alike, it gives the
same numbers as the CPU's, which a real one does not.
"""

from tests.stand_in.counts import Counts, counting
from tests.stand_in.driver import break_gpu, contexts, driver_started
from tests.stand_in.switch import follow_environment, restart, switched_on, unseen_by_children

__all__ = [
    "Counts",
    "break_gpu",
    "contexts",
    "counting",
    "driver_started",
    "follow_environment",
    "restart",
    "switched_on",
    "unseen_by_children",
]
