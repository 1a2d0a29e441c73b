"""A packet capture of a whole cluster, on the loopback of a network namespace of its own."""

import base64
import ctypes
import re
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from torch import nn

from tests.commands import CLONE_NEWNET, summary
from tests.hosts import network
from tests.runs.jobs import start_server, start_workers, undisturbed

IN_THE_MODEL, IN_A_GRADIENT, SEED = 5.4321, 1.2345, 918273645
ETH_P_ALL, SO_RCVBUFFORCE, SOL_PACKET, PACKET_STATISTICS = 3, 33, 263, 6
TENSORS = {"model": struct.pack("<f", IN_THE_MODEL) * 4, "gradient": struct.pack("<f", IN_A_GRADIENT) * 4}
TEXTS = {"header": b'"grad"', "loss": b'"loss', "config": str(SEED).encode(), "model's name": b"MarkedModel"}


class MarkedModel(nn.Linear):
    """Its mark gets no gradient, so it is in each model that a server sends to a worker or to another server."""

    def __init__(self):
        super().__init__(64, 10)
        self.mark = nn.Parameter(torch.full((64,), IN_THE_MODEL))

    def forward(self, inputs):
        return super().forward(inputs.flatten(1)) + 0 * self.mark.sum()


def marked_gradient(gradient):
    return torch.full_like(gradient, IN_A_GRADIENT)


def tap_in(namespace):
    def open_tap():  # in a thread of its own, which alone enters the namespace
        with open(f"/run/netns/{namespace}") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), CLONE_NEWNET) == 0
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ETH_P_ALL))
        tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 28)
        return tap

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(open_tap).result()


def all_packets(tap):
    packets = []
    tap.setblocking(False)
    with suppress(BlockingIOError):
        while True:
            packets.append(tap.recv(1 << 17))
    _, dropped = struct.unpack("II", tap.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))
    assert not dropped
    return b"".join(packets)


def capture_of_a_job(commands, servers, **keys):
    job = {"workers": 3, "f": 1, "rule": "median", "steps": 3, "seed": SEED, "servers": servers}
    job |= {"model": f"{__name__}:MarkedModel", "attack": f"{__name__}:marked_gradient"}
    commands.config(**job, **keys, cluster={"master": "127.0.0.1:29500"})
    if "keys" in keys:
        commands.start("keys", "job.yaml").succeeds()
    with network(1) as (host,), tap_in(host) as tap:
        started = [start_server(commands, rank=rank, namespace=host) for rank in range(servers)]
        for command in started + start_workers(commands, range(3), namespace=host):
            command.succeeds()
        seen = all_packets(tap)
    assert summary(commands.folder / "out")["model_sha256"] == undisturbed(job)
    return seen + b"".join(map(base64.b64decode, re.findall(rb'"sealed": "([\w+/=]+)"', seen)))


@pytest.mark.parametrize("isolate", [True, False], ids=["with gateways", "without"])
def test_with_keys_a_capture_holds_no_model_gradient_header_or_fact_of_the_job(commands, isolate):
    seen = capture_of_a_job(commands, servers=2, keys="keys", isolate=isolate)
    assert b'"name": "server-1"' in seen  # a handshake's first line
    assert [name for name, known in (TENSORS | TEXTS).items() if known in seen] == []


def test_without_keys_the_same_capture_holds_the_model_and_the_gradient(commands):
    seen = capture_of_a_job(commands, servers=1)
    assert [name for name, known in TENSORS.items() if known in seen] == ["model", "gradient"]
