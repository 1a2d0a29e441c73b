import pytest

from quorumsgd import Config, QuorumError
from quorumsgd.config.cluster import Address, Cluster, Peer
from quorumsgd.deploy.hosts import read_hosts, seats_of, with_ports
from quorumsgd.launch.addresses import own_ip
from quorumsgd.transport import sockets

TEXT = "# the rack\r\nnode1\r\n\r\n  ada@node1:29500  # a comment\r\n10.0.0.7\r\nnode1"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_host_file_has_one_process_a_line(tmp_path, encoding):
    (tmp_path / "workers").write_bytes(TEXT.encode(encoding))
    seats = read_hosts(tmp_path / "workers")
    assert [seat.login for seat in seats] == ["node1", "ada@node1", "10.0.0.7", "node1"]
    addresses = with_ports([(seat.host, seat.port) for seat in seats])
    assert addresses == ["node1:29501", "node1:29500", "10.0.0.7:29500", "node1:29502"]


@pytest.mark.parametrize("line", ["a b", "a;touch x", "$(id)", "-oProxyCommand=x", "a:0", "a:port", "@a", "-x@a"])
def test_a_line_that_is_no_host_is_named(tmp_path, line):
    (tmp_path / "workers").write_text(f"good\n{line}\n")
    with pytest.raises(QuorumError, match="line 2 of"):
        read_hosts(tmp_path / "workers")


def test_an_mpi_host_file_has_a_process_for_each_slot(tmp_path):
    (tmp_path / "workers").write_text("a slots=2 max_slots=8\nb:4000\tSlots = 2 # big\nc slots=0\nd max-slots=4\n")
    seats = [(seat.host, seat.port) for seat in read_hosts(tmp_path / "workers")]
    assert with_ports(seats) == ["a:29500", "a:29501", "b:4000", "b:4001", "d:29500"]


def test_the_hosts_must_match_the_counts(tmp_path):
    (tmp_path / "hosts").write_text("a\n")
    with pytest.raises(QuorumError, match="workers is 3, but .* lists 1.* --set workers=1"):
        seats_of(Config(workers=3), {"servers": tmp_path / "hosts", "workers": tmp_path / "hosts"})


def test_a_name_that_leads_to_loopback_gives_way_to_the_route_to_the_peers(monkeypatch):
    monkeypatch.setattr(sockets, "resolve", lambda address: {"me": "127.0.1.1"}.get(address.host, "192.0.2.9"))
    monkeypatch.setattr(sockets, "route_source", {"192.0.2.9": "192.0.2.1"}.get)
    monkeypatch.setattr(sockets, "first_addresses", lambda: {"eth0": "192.0.2.9", "ib0": "198.51.100.1"})
    cluster = Cluster(workers=(Address("me", 1), Address("other", 1)))
    assert own_ip(cluster, Peer("worker", 0), None) == "192.0.2.1"
    assert own_ip(cluster, Peer("worker", 0), "ib0") == "198.51.100.1"
    for interface, message in (("ib0", "is listed at other:1"), ("eht0", "Did you mean eth0")):
        with pytest.raises(QuorumError, match=message):
            own_ip(cluster, Peer("worker", 1), interface)
