"""Forks gateways. A server that has threads or CUDA cannot, so it forks this process first."""

import os
import resource
import signal
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

import psutil
import torch

from quorumsgd.errors import RunError
from quorumsgd.system.processes import die_with, exit_now, flush_output, share_objects_with_children
from quorumsgd.transport.gateways.channel import Channel, Note

Gateway = Callable[[Channel, Note], object]  # runs until the server hangs up

HEADROOM_BYTES = 1 << 27
STACK_BYTES = 1 << 20


class ForkServer:
    def __init__(self, kinds: Mapping[str, Gateway]) -> None:
        ours, theirs = socket.socketpair()
        parent = os.getpid()
        flush_output()
        share_objects_with_children()
        if not os.fork():
            try:
                ours.close()
                die_with(parent)
                _serve(Channel(theirs), kinds)
            finally:
                os._exit(0)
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


def _serve(channel: Channel, kinds: Mapping[str, Gateway]) -> None:
    # A signal to the whole job must leave the gateways to a server that saves. SIGCHLD, ignored, leaves no zombies.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    threading.stack_size(STACK_BYTES)
    if not os.environ.get("QUORUMSGD_DEBUG"):  # a peer's bytes would reach the log through torch's last words
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    fork_server = os.getpid()
    while True:
        order, (descriptor,) = channel.receive(1)
        with suppress(OSError):  # the server sees a gateway that has died, and asks again
            if not os.fork():
                try:
                    channel.connection.close()
                    die_with(fork_server)
                    kinds[order["kind"]](Channel(socket.socket(fileno=descriptor)), order)
                finally:
                    exit_now(0)
        os.close(descriptor)
