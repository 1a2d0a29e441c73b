"""Hosts in network namespaces of their own, and a link between them that goes down and comes back."""

import psutil

from tests.commands import events, metrics, reach, until
from tests.hosts import address, ip
from tests.runs.jobs import ENDLESS, replies_become, start_server, start_workers


def test_a_partition_heals_and_leaves_no_socket_behind(hosts, commands, tmp_path):
    out, addresses = tmp_path / "out", [f"{address(1 + rank)}:29501" for rank in range(3)]
    commands.config(
        workers=3,
        f=1,
        min_f=0,
        steps=ENDLESS,
        deadline=2,
        checkpoint_every=0,
        keys="keys",
        cluster={"workers": addresses},
    )
    commands.start("keys", "job.yaml").succeeds()
    for rank in range(3):
        start_workers(commands, [rank], namespace=hosts[1 + rank])
    server = psutil.Process(start_server(commands, namespace=hosts[0]).pid)
    replies_become(out, 3)
    reach(out, 20)
    descriptors = server.num_fds()  # at most one too many, for a message on its way to the gateways
    ip("-n", hosts[2], "link", "set", "eth0", "down")
    until(lambda: events(out, "lost", 1))
    assert metrics(out)[-1]["replies"] == 2
    ip("-n", hosts[2], "link", "set", "eth0", "up")
    replies_become(out, 3)
    assert len(events(out, "joined", 1)) == 2
    until(lambda: server.num_fds() <= descriptors)


def test_a_host_that_lacks_its_listed_address_is_told_of_interface(hosts, commands):
    commands.config(workers=1, insecure=True, cluster={"workers": [f"{address(3)}:29501"]})
    (worker,) = start_workers(commands, [0], namespace=hosts[0])
    assert worker.wait() == 2 and "set interface to the one on which it arrives: lo, eth0" in worker.output
