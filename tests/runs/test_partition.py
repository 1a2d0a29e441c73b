"""Hosts in network namespaces of their own, and a link between them that goes down and comes back."""

import os
import subprocess

import psutil
import pytest

from tests.commands import events, metrics, reach, until
from tests.runs.jobs import ENDLESS, start_server, start_workers
from tests.runs.test_faults import replies_become, rounds_longer_than


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """The server's host, and three worker hosts that each have a link to it and to nothing else."""
    names = [f"quorumsgd-{os.getpid()}-{index}" for index in range(4)]
    made = []
    try:
        try:
            for name in names:
                ip("netns", "add", name)
                made.append(name)
                ip("-n", name, "link", "set", "lo", "up")
            for rank, name in enumerate(names[1:]):
                ip("-n", names[0], "link", "add", f"to{rank}", "type", "veth", "peer", "name", "eth0", "netns", name)
                for host, link, last in ((names[0], f"to{rank}", 1), (name, "eth0", 2)):
                    ip("-n", host, "address", "add", f"10.77.{rank}.{last}/24", "dev", link)
                    ip("-n", host, "link", "set", link, "up")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces need root and iproute2: {error}")
        yield names
    finally:
        for name in made:
            ip("netns", "delete", name)


def test_a_partition_costs_one_deadline_and_heals(hosts, commands, tmp_path):
    out, addresses = tmp_path / "out", [f"10.77.{rank}.2:29501" for rank in range(3)]
    commands.config(
        workers=3, f=1, steps=ENDLESS, deadline=2, checkpoint_every=0, keys="keys", cluster={"workers": addresses}
    )
    commands.start("keys", "job.yaml").succeeds()
    for rank in range(3):
        start_workers(commands, [rank], namespace=hosts[1 + rank])
    server = psutil.Process(start_server(commands, namespace=hosts[0]).pid)
    replies_become(out, 3)
    reach(out, 20)
    descriptors = server.num_fds()
    ip("-n", hosts[2], "link", "set", "eth0", "down")
    until(lambda: events(out, "lost", 1))
    assert metrics(out)[-1]["replies"] == 2
    ip("-n", hosts[2], "link", "set", "eth0", "up")
    replies_become(out, 3)
    assert rounds_longer_than(out, 1.9) == 1 and len(events(out, "joined", 1)) == 2
    assert server.num_fds() == descriptors
