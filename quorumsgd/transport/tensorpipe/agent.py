"""This process's TensorPipe agent. Every private name of torch that the project uses is in this file.

Stock RPC groups hang or block new members after a crash, and they unpickle whatever arrives. So each process is a
group of one that adds its peers by hand, and frames take the place of pickles in both directions.
"""

import importlib
import os
import sys
import threading
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from quorumsgd.errors import InputError
from quorumsgd.transport.frames import Frame

MOST_IDS = 32_767  # a peer's id is 16 bits, and a broken pipe stays broken under its id
NOTHING = Frame(b"", [])

_NEEDED_NAMES = (
    "rpc.TensorPipeAgent._update_group_membership",
    "rpc.TensorPipeRpcBackendOptions",
    "rpc.WorkerInfo",
    "rpc.api._init_rpc_states",
    "rpc.api._invoke_rpc_python_udf",
    "rpc.internal._internal_rpc_pickler",
    "rpc.internal.PythonUDF",
    "autograd._init",
)


def missing_from_torch() -> str | None:
    """Name a part of torch that the agent needs and cannot find. Torch has deprecated its RPC since 2.16."""
    if not torch.distributed.is_available():
        return "torch.distributed"
    for name in _NEEDED_NAMES:
        module, *attributes = name.split(".")
        try:
            reduce(getattr, attributes, importlib.import_module(f"torch.distributed.{module}"))
        except (ImportError, AttributeError):
            return f"torch.distributed.{name}"
    return None


def check_torch() -> None:
    if sys.platform != "linux":
        raise InputError("transport rpc needs Linux. Set transport to inprocess.")
    if missing := missing_from_torch():
        raise InputError(f"torch {torch.__version__} lacks {missing}. Set transport to grpc.")


class Agent:
    """It lasts as long as the process: torch allows only one, and its shutdown waits for peers that may be frozen."""

    def __init__(self, name: str, interface: str, threads: int) -> None:
        check_torch()
        from torch.distributed import autograd, rpc

        self._rpc: Any = rpc
        self._lock = threading.Lock()
        self._last_id = 0
        self.answer: Callable[[Frame], Frame] = lambda frame: NOTHING
        os.environ["TP_SOCKET_IFNAME"] = interface
        self._rpc.internal._internal_rpc_pickler = self
        # The other transports and channels spin a core while idle.
        options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=threads, _transports=["uv"], _channels=["basic"])
        self._store = torch.distributed.HashStore()  # type: ignore[attr-defined]
        autograd._init(0)  # type: ignore[attr-defined]
        self._agent = self._rpc.TensorPipeAgent(self._store, name, 0, None, options, {}, [])
        self._rpc.api._init_rpc_states(self._agent)
        ip, _, port = self._store.get(f"addrs/{name}").decode().removeprefix("uv://").rpartition(":")
        self.ip, self.port = ip, int(port)

    def add_peer(self, ip: str, port: int) -> Any:
        with self._lock:
            self._last_id += 1
            peer = self._rpc.WorkerInfo(f"peer{self._last_id}", self._last_id)
            self._store.set(f"addrs/{peer.name}", f"uv://{ip}:{port}")
            self._agent._update_group_membership(peer, [], {}, True)
        return peer

    def remove_peer(self, peer: Any) -> None:
        with self._lock:
            self._agent._update_group_membership(peer, [], {}, False)
            self._store.delete_key(f"addrs/{peer.name}")

    def call(self, peer: Any, frame: Frame, done: Callable[[Frame | None], None]) -> None:
        """Send a frame. `done` gets the reply, or None if the pipe broke. The caller keeps its own deadline."""

        def finish(future: Any) -> None:
            try:
                reply = future.wait().args[0]
            except Exception:  # also a reply of a kind that did not pass through `deserialize`
                reply = None
            done(reply if isinstance(reply, Frame) else None)

        try:
            with self._lock:  # with no timeout, which would fail the future but leave the send in the queue
                future = self._rpc.api._invoke_rpc_python_udf(peer, *frame, 0, False)
        except RuntimeError:
            done(None)
        else:
            future.add_done_callback(finish)

    def serialize(self, value: Any) -> tuple[bytes, list[Tensor]]:
        """Torch calls this in place of pickle, for a result or an exception."""
        return value if isinstance(value, Frame) else NOTHING

    def deserialize(self, data: bytes, tensors: list[Tensor]) -> Any:
        """Whatever the bytes are, they become the argument of the one function that can be called."""
        return self._rpc.internal.PythonUDF(self._receive, (Frame(data, tensors),), {})

    def _receive(self, frame: Frame) -> Frame:
        return self.answer(frame)
