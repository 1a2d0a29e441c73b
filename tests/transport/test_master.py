"""Several gRPC servers in a cluster that knows only its master's address."""

import json
from contextlib import ExitStack

import pytest

from quorumsgd.config.cluster import Address, Peer
from quorumsgd.transport import sockets
from quorumsgd.transport.frames import Refused
from quorumsgd.transport.grpc.directory import HINTS, ServerDirectory
from tests.commands import events, metrics, reach, summary, until
from tests.hosts import address
from tests.runs.jobs import ENDLESS, start_server, start_workers, undisturbed

JOB = {"workers": 2, "servers": 4, "f_servers": 1, "steps": 4, "batch": 4}
MASTER = Address("node0", 29500)


@pytest.fixture
def port():
    """The first of four ports in a row on loopback, which are held until the test ends."""
    while True:
        with ExitStack() as held:
            first = held.enter_context(sockets.reserve("127.0.0.1", 0)).getsockname()[1]
            try:
                for rank in range(1, 4):
                    held.enter_context(sockets.reserve("127.0.0.1", first + rank))
            except (ValueError, OverflowError):
                continue
            yield first
            return


def configure(commands, port, **keys):
    commands.config(**JOB | keys, transport="grpc", keys="keys", cluster={"master": f"127.0.0.1:{port}"})
    commands.start("keys", "job.yaml").succeeds()


def goes_on(folder):
    reach(folder, len(metrics(folder)) + 3)


def test_one_address_gives_the_model_of_one_process_also_to_workers_without_test_data(commands, port, tmp_path):
    rows = "".join(f"{index % 7},{index % 5},{index % 2}\n" for index in range(24))
    for name in ("site-0", "site-1", "test"):
        (tmp_path / f"{name}.csv").write_text(f"a,b,label\n{rows}{len(name)},1,0\n")
    data = {"name": "csv", "path": f"{tmp_path}/site-{{rank}}.csv", "test": f"{tmp_path}/test.csv", "label": "label"}
    configure(commands, port, data=data)
    workers = start_workers(commands, range(2), "--set", "data.test=absent")
    servers = [start_server(commands, rank=rank) for rank in (3, 2, 1, 0)]
    for command in servers + workers:
        command.succeeds()
    assert "asks the server for the classes" in workers[0].output
    models = {summary(tmp_path / "out" / name)["model_sha256"] for name in ("", "server-1", "server-2", "server-3")}
    assert models == {undisturbed(JOB, data=data)}


def test_the_job_outlasts_its_master_and_a_server_restarts_without_it(commands, port, tmp_path):
    out = tmp_path / "out"
    configure(commands, port, steps=ENDLESS, deadline=2, patience=600, checkpoint_every=5)
    master, replica, *_ = [start_server(commands, rank=rank) for rank in range(4)]
    worker, _ = start_workers(commands, range(2))
    until(lambda: all(len(events(out / f"server-{rank}", "joined")) >= 2 for rank in (1, 2, 3)))
    reach(out, 6)
    reach(out / "server-1", 6)
    master.kill()
    goes_on(out / "server-2")
    replica.kill()  # two servers are no quorum, so each further step needs this one back
    start_server(commands, "--resume", rank=1)
    goes_on(out / "server-2")
    start_server(commands, "--resume")
    joins = len(events(out / "server-3", "joined", 0))
    worker.kill()
    start_workers(commands, [0])  # it can learn of the others only from the master, which has had to learn anew
    until(lambda: len(events(out / "server-3", "joined", 0)) > joins)
    goes_on(out)


def swap_two_servers():
    """Stands for a wrong hint: where this process looks for server 1, server 2 answers."""
    locate = ServerDirectory.locate
    ServerDirectory.locate = lambda self, server: locate(self, Peer("server", 2) if server.rank == 1 else server)


def test_a_wrong_hint_cannot_make_one_server_pass_for_another(commands, port):
    configure(commands, port)
    for rank in (0, 2):
        start_server(commands, rank=rank)
    (worker,) = start_workers(commands, [0], prelude=swap_two_servers)
    until(lambda: f"server 1 at 127.0.0.1:{port + 2}: it holds the certificate of another server" in worker.output)


def test_hints_name_hosts_and_outlive_the_master_s_restart():
    master, worker = ServerDirectory(MASTER, 5), ServerDirectory(MASTER, 5)
    for rank, ip in ((1, "10.0.0.1"), (2, "127.0.0.1"), (3, "fd00::3")):
        master.note(rank, ip)
    worker.take_hints(master.hints())
    restarted = ServerDirectory(MASTER, 5)
    restarted.note(1, "10.0.0.9")
    worker.take_hints(restarted.hints())
    found = [str(worker.locate(Peer("server", rank))) for rank in range(5)]
    assert found == ["node0:29500", "10.0.0.9:29501", "node0:29502", "[fd00::3]:29503", "None"]


@pytest.mark.parametrize("listed", [{"1": "example.org"}, {"1": ["10.0.0.1"]}, {"1": 7}, [], None])
def test_a_hint_that_is_no_ip_address_is_refused(listed):
    with pytest.raises(Refused):
        ServerDirectory(MASTER, 2).take_hints(HINTS + json.dumps(listed).encode())


def test_a_master_s_port_must_leave_room_for_the_other_servers(commands):
    configure(commands, 65534)
    server = start_server(commands, rank=3)
    assert server.wait() == 2 and "Choose one up to 65532" in server.output


def test_servers_on_several_hosts_find_each_other(commands, hosts, tmp_path):
    commands.config(**JOB, transport="grpc", keys="keys", cluster={"master": f"{address(0)}:29500"})
    commands.start("keys", "job.yaml").succeeds()
    servers = [start_server(commands, rank=rank, namespace=hosts[host]) for rank, host in enumerate((0, 0, 1, 2))]
    for command in servers + start_workers(commands, range(2), namespace=hosts[3]):
        command.succeeds()
    assert summary(tmp_path / "out/server-3")["model_sha256"] == undisturbed(JOB)
