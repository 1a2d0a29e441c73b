"""Forks gateways. A server that has threads or CUDA cannot, so it forks this process first."""

import os
import resource
import signal
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import psutil
import torch

from quorumsgd.errors import RunError
from quorumsgd.system.processes import STOP_SIGNALS, fork, ignore_signals, share_objects_with_children
from quorumsgd.transport.gateways.channel import Channel, Note

Gateway = Callable[[Channel, Note], object]  # runs until the server hangs up

HEADROOM_BYTES = 1 << 27
STACK_BYTES = 1 << 20


class ForkServer:
    def __init__(self, kinds: Mapping[str, Gateway]) -> None:
        ours, theirs = socket.socketpair()
        share_objects_with_children()
        fork(partial(_serve, Channel(theirs), kinds, ours))
        theirs.close()
        self._channel = Channel(ours)

    def start(self, order: Note) -> Channel:
        """Return the channel to a new gateway of the `kind` in the order."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                self._channel.send(order, [theirs.fileno()])
            except OSError:
                ours.close()
                raise RunError("the process that starts gateways is gone. Restart the server with --resume") from None
        return Channel(ours)


class MemoryCap:
    """For a gateway that has started its agent. TensorPipe allocates whatever a peer announces, and now dies of it."""

    def __init__(self) -> None:
        self._at_start = psutil.Process().memory_info().data
        self._soft, self._hard = resource.getrlimit(resource.RLIMIT_DATA)
        self._cap = 0

    def allow(self, nbytes: int) -> None:
        """Set the cap, or raise it, to hold messages of that size twice."""
        self._cap = max(self._cap, self._at_start + 2 * nbytes + HEADROOM_BYTES)
        if self._soft != resource.RLIM_INFINITY:
            self._cap = min(self._cap, self._soft)
        resource.setrlimit(resource.RLIMIT_DATA, (self._cap, self._hard))


def _serve(channel: Channel, kinds: Mapping[str, Gateway], servers_end: socket.socket) -> None:
    servers_end.close()
    # A signal to the whole job must leave the gateways to a server that saves. SIGCHLD, ignored, leaves no zombies.
    ignore_signals(*STOP_SIGNALS, signal.SIGCHLD)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    threading.stack_size(STACK_BYTES)
    if not os.environ.get("QUORUMSGD_DEBUG"):  # a peer's bytes would reach the log through torch's last words
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)

    def run_gateway(order: Note, descriptor: int) -> None:
        channel.connection.close()
        kinds[order["kind"]](Channel(socket.socket(fileno=descriptor)), order)

    while True:
        order, (descriptor,) = channel.receive(1)
        with suppress(OSError):  # the server sees a gateway that has died, and asks again
            fork(partial(run_gateway, order, descriptor))
        os.close(descriptor)
