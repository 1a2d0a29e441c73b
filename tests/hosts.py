"""Test hosts: network namespaces on a switch of their own, with no way out."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

import pytest


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


def address(index):
    return f"10.77.0.{index + 1}"


@contextmanager
def network(count):
    switch, *names = (f"quorumsgd-{os.getpid()}-{name}" for name in ("switch", *range(count)))
    with ExitStack() as stack:
        try:
            for name in (switch, *names):
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
                ip("-n", name, "link", "set", "lo", "up")
            ip("-n", switch, "link", "add", "hub", "up", "type", "bridge")
            for index, name in enumerate(names):
                ip("-n", switch, "link", "add", f"to{index}", "type", "veth", "peer", "name", "eth0", "netns", name)
                ip("-n", switch, "link", "set", f"to{index}", "master", "hub", "up")
                ip("-n", name, "address", "add", f"{address(index)}/24", "dev", "eth0")
                ip("-n", name, "link", "set", "eth0", "up")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces need root and iproute2: {error}")
        yield names


@contextmanager
def lone_host():
    """A namespace that has only loopback."""
    name = f"quorumsgd-{os.getpid()}-alone"
    with ExitStack() as stack:
        try:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
            ip("-n", name, "link", "set", "lo", "up")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces need root and iproute2: {error}")
        yield name
